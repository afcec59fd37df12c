"""Makes and calls JAX's train and test functions, which take the state and return the next."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from kerasx._keras import functions, jax_arrays
from kerasx._keras.functions import marked
from kerasx._util import _variables
from kerasx._util._interrupts import uninterrupted
from kerasx._util._patching import patched, wrapped
from kerasx._util._types import Function, Nested, Variables
from kerasx._util._variables import values_of
from kerasx.backends.base import StepHook, asked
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
    jax_arrays.note_shardings(model)
    groups = state_variables(model)
    variables, state = flat(groups), None

    def train(portion: looping.Portion) -> Nested:
        nonlocal state
        logs = None
        for piece in portion.pieces():
            arrays = jax_arrays.arrays_of(variables)
            if state is None or not all(map(operator.is_, arrays, flat(state))):
                state = tuple(map(values_of, groups))
            with uninterrupted:  # The call deletes the arrays that the variables hold.
                logs, state = model.train_function(state, piece)
                jax_arrays.set_arrays(variables, flat(state))
        return logs

    return train


def make_function(model: keras.Model, kind: str) -> Function:
    """See `Backend.make_function`."""
    single = functions.made_by_keras(model, getattr(model, f"{kind}_step"), kind)
    return looped(model, single, kind)


def looped(model: keras.Model, function: Function, kind: str) -> Function:
    """See `Backend.looped`."""
    suits = (
        model.steps_per_execution == 1
        and asked(model, "steps_per_execution") != 1
        and model.jit_compile
        and not model.run_eagerly
        and keras.distribution.distribution() is None
        and not jax_arrays.is_nnx_enabled()
    )
    return looping.looped(function) if suits else function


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
    if functions.is_keras_own(make):
        function = looped(model, function, "train")

    def carrying(state: Any, iterator: Any) -> Any:
        logs, (state, values) = function((state, values_of(carried)), iterator)
        jax_arrays.set_arrays(carried, values)
        return logs, state

    return marked(carrying, like=function)


@contextlib.contextmanager
def keeping_state(model: keras.Model, kind: str) -> Iterator[None]:
    """See `Backend.keeping_state`."""
    name = f"{kind}_function"
    if isinstance(getattr(model, name), _Storing):  # A callback of such a loop has begun another.
        yield
        return

    def make_function(make: Function, *args: Any, **kwargs: Any) -> None:
        make(*args, **kwargs)
        if not isinstance(function := getattr(model, name), _Storing):
            setattr(model, name, _Storing(function, state_variables(model, training=False)))

    try:
        with jax_arrays.never_emptied(model), wrapped(model, **{f"make_{name}": make_function}):
            yield
    except BaseException:
        # Keras may hold an older state, which it would write back at the next `callback.model`.
        variables = flat(state_variables(model, getattr(model, "optimizer", None) is not None))
        arrays = jax_arrays.arrays_of(variables)
        with contextlib.suppress(RuntimeError):
            model.jax_state_sync()
        jax_arrays.set_arrays(variables, arrays)
        raise
    finally:
        if isinstance(function := getattr(model, name), _Storing):
            setattr(model, name, function.inner)


class _Storing:
    """A test or predict function that stores its new state in the variables at once."""

    def __init__(self, inner: Function, groups: Sequence[Variables]) -> None:
        self.inner, self._groups = inner, groups
        marked(self, like=inner)

    def __call__(self, state: Any, data: Any) -> Any:
        is_ours = isinstance(data, looping.Portion)
        for piece in data.pieces() if is_ours else [data]:
            with uninterrupted:
                result, state = self.inner(state, piece)
                jax_arrays.set_arrays(flat(self._groups[: len(state)]), flat(state))
        if is_ours and not data.taken:
            raise StopIteration
        return result, state
