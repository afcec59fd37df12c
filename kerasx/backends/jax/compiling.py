"""Makes and calls JAX's train and test functions, which take the state and return the next."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import keras

from kerasx._keras import functions, jax_arrays
from kerasx._util import _variables
from kerasx._util._interrupts import uninterrupted
from kerasx._util._patching import patched
from kerasx._util._types import Function, Nested, Variables
from kerasx._util._variables import values_of
from kerasx.backends.base import StepHook
from kerasx.backends.jax import looping


def state_variables(model: keras.Model, training: bool = True) -> tuple[Variables, ...]:
    """The variables behind the `state` of a Keras step: 4 groups in training, and else 3."""
    optimizer = [model.optimizer.variables] if training else []
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        *optimizer,
        model.metrics_variables,
    )


def flat(groups: Sequence[Sequence[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


def trainer(model: keras.Model) -> Function:
    """See `Backend.trainer`."""
    groups = state_variables(model)
    variables, state = flat(groups), None

    def train(portion: looping.Portion) -> Nested:
        nonlocal state
        if not portion.read():
            return None
        arrays = jax_arrays.arrays_of(variables)
        if state is None or not all(map(operator.is_, arrays, flat(state))):
            state = tuple(map(values_of, groups))
        with uninterrupted:  # The call deletes the arrays that the variables hold.
            logs, state = model.train_function(state, portion)
            jax_arrays.set_arrays(variables, flat(state))
        return logs

    return train


def make_function(model: keras.Model, kind: str) -> Function:
    """See `Backend.make_function`."""
    step = getattr(model, f"{kind}_step")
    if looping.suits(model):
        return giving_back(model, looping.make_function(model, step))
    return giving_back(model, functions.made_by_keras(model, step, kind))


def hooked_function(
    model: keras.Model, hook: StepHook, make: Function, has_short_calls: bool
) -> Function:
    """See `Backend.hooked_function`. The hook's variables travel beside Keras's state."""
    inner, groups = model.train_step, state_variables(model)
    carried = _variables.without(_variables.unique(hook.variables), flat(groups))

    def step(both: Nested, data: Nested) -> Any:
        with (
            jax_arrays.holding([*flat(groups), *carried], [*flat(both[0]), *both[1]]),
            # In `train_on_batch`, a callback's `self.model` would fetch the step before's state.
            patched(model, state_sync=lambda: None, jax_state_sync=lambda: None),
        ):
            with hook.step():
                logs, state = inner(tuple(map(values_of, groups)), data)
                jax_arrays.set_arrays(flat(groups), flat(state))
            return logs, (tuple(map(values_of, groups)), values_of(carried))

    with jax_arrays.sharding_also(model, carried), jax_arrays.taking_own_step():
        function = functions.made_from(model, make, step)

    def carrying(state: Any, iterator: Any) -> Any:
        logs, (state, values) = function((state, values_of(carried)), iterator)
        jax_arrays.set_arrays(carried, values)
        return logs, state

    return giving_back(model, carrying)


def giving_back(model: keras.Model, function: Function) -> Function:
    """Wraps a train or test function to put the state back in the variables if it raises.

    Keras's loops empty the variables for a step, and an error in the first would leave them empty.
    """

    def call(state: Any, iterator: Any) -> Any:
        try:
            return function(state, iterator)
        except BaseException:
            if not any(array.is_deleted() for array in jax.tree.leaves(state)):
                jax_arrays.set_arrays(flat(state_variables(model, len(state) == 4)), flat(state))
            raise

    return call
