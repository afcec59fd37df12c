"""The adapter for JAX, which turns code that assigns to variables into pure functions."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax
import keras

from kerasx import _variables
from kerasx._keras import models, optimizers
from kerasx._keras.fit import deals_stacks, is_list_of_batches
from kerasx._patching import patched
from kerasx._types import Context, Function, Nested, Tensor, Variables
from kerasx._variables import values_of
from kerasx.backends import jax_cluster, jax_loop, jax_shards, jax_stacks
from kerasx.backends.base import CHUNK_BYTES, Backend, StepHook

_ROWS = 256  # How many rows `update_rows` updates at once.


def _groups(model: keras.Model, training: bool = True) -> tuple[Variables, ...]:
    """The variables behind the `state` of a Keras step: 4 groups in training, and else 3."""
    optimizer = [model.optimizer.variables] if training else []
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        *optimizer,
        model.metrics_variables,
    )


def _flat(groups: Sequence[Sequence[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


def _noting(values: list[Tensor], note: Function) -> list[Tensor]:
    """Returns `values`, and calls `note` if a gradient reaches any of them.

    JAX by itself returns zeros for an unused value, where the other backends return None.
    """

    def backward(_: None, grads: list[Any]) -> tuple[list[Any]]:
        if not all(isinstance(grad, jax.custom_derivatives.SymbolicZero) for grad in grads):
            note()
        return (grads,)

    same = jax.custom_vjp(lambda values: values)
    same.defvjp(lambda values: ([x.value for x in values], None), backward, symbolic_zeros=True)
    return list(same(values))


def _giving_back(model: keras.Model, function: Function) -> Function:
    """Wraps a train or test function to put the state back in the variables if it raises.

    Keras empties the variables for a step, and an error in the first step would leave them empty.
    """

    def call(state: Any, iterator: Any) -> Any:
        try:
            return function(state, iterator)
        except BaseException:
            if not any(array.is_deleted() for array in jax.tree.leaves(state)):
                models.set_arrays(_flat(_groups(model, len(state) == 4)), _flat(state))
            raise

    return call


class Adapter(Backend):
    steps_per_call = 128
    cluster = jax_cluster.Cluster()
    _branching: Variables = ()

    def most_steps(self, model: keras.Model, batch_bytes: Function) -> int:
        with self.cluster.scope_of(model):  # `fit` has not entered it yet.
            loops = jax_loop.suits(model)
        # Keras holds a call's batches all at once, and refuses sparse ones.
        if not loops or (size := batch_bytes()) is None:
            return 1
        return max(min(CHUNK_BYTES // max(size, 1), self.steps_per_call), 1)

    def drop_batches(self, data: Any, count: int, iterator: Any) -> Any:
        if not deals_stacks(iterator):
            return super().drop_batches(data, count, iterator)
        stack = next(data)
        if count == iterator.steps_per_execution:
            return iter(())
        if is_list_of_batches(stack):
            return iter([type(stack)(stack[count:])] if stack[count:] else [])
        rest = jax.tree.map(lambda leaf: leaf[count:], stack)
        return iter([rest] if len(jax.tree.leaves(rest)[0]) else [])

    def checksum(self, variable: keras.Variable) -> int:
        if not _variables.is_spread(variable):
            return super().checksum(variable)
        return jax_shards.checksum(variable.value, self.cluster.workers(None))

    def shards(self) -> ModuleType:
        return jax_shards

    def reads_ahead(self) -> bool:
        return bool(jax.default_backend() != "cpu")

    def steered_function(self, model: keras.Model, hook: StepHook, make: Function) -> Function:
        inner, groups = model.train_step, _groups(model)
        carried = _variables.without(_variables.unique(hook.variables), _flat(groups))

        def step(both: Nested, data: Nested) -> Any:
            with models.holding([*_flat(groups), *carried], [*_flat(both[0]), *both[1]]):
                # A callback's `self.model` would fetch the state of the step before.
                with (
                    patched(model, state_sync=lambda: None, jax_state_sync=lambda: None),
                    hook.step(),
                ):
                    logs, state = inner(tuple(map(values_of, groups)), data)
                    models.set_arrays(_flat(groups), _flat(state))
                return logs, (tuple(map(values_of, groups)), values_of(carried))

        with (
            patched(model, train_step=step),
            models.sharding_also(model, carried),
            models.taking_own_step(),
        ):
            make(force=True)
        function = model.train_function

        def carrying(state: Any, iterator: Any) -> Any:
            logs, (state, values) = function((state, values_of(carried)), iterator)
            models.set_arrays(carried, values)
            return logs, state

        return _giving_back(model, carrying)

    def make_function(self, model: keras.Model, training: bool) -> Function:
        if not jax_loop.suits(model):
            return _giving_back(model, super().make_function(model, training))
        step = model.train_step if training else model.test_step
        return _giving_back(model, jax_loop.make_function(model, step))

    def stacked_function(
        self, model: keras.Model, rows: Function, step: Function, plain: Function
    ) -> Function:
        made: Function | None = None
        order: list[int] = []
        returned = None

        def function(state: Any, data: Any) -> Any:
            nonlocal made, order, returned
            # Keras has read the variables anew, and freezing may have changed their order.
            if made is not plain and state is not returned:
                variables = _flat(_groups(model))
                if order != (order := list(map(id, variables))):
                    with models.holding(variables, _flat(state)):
                        found = jax_loop.suits(model) and rows()
                    made = (
                        jax_stacks.make_function(model, variables, found, step) if found else plain
                    )
            if made is None or made is plain:
                return plain(state, data)
            logs, returned = _giving_back(model, made)(state, data)
            return logs, returned

        return function

    def run_step(self, model: keras.Model, step: Function, args: Sequence[Any]) -> Nested:
        state, data = args
        groups = _groups(model, training=len(state) == 4)
        with models.holding(_flat(groups), _flat(state)):
            return step(data), tuple(map(values_of, groups))

    def call_step(self, model: keras.Model, train_step: Function, data: Nested) -> Nested:
        groups = _groups(model)
        logs, state = train_step(tuple(map(values_of, groups)), data)
        models.set_arrays(_flat(groups), _flat(state))
        return logs

    def accept_as_tensor(self, cls: type[keras.Variable]) -> None:
        if not models.is_nnx_enabled():  # Flax has then registered it.
            jax.tree_util.register_pytree_node(cls, lambda v: ([v.value], None), lambda _, x: x[0])

    def gradients(
        self, model: keras.Model, forward: Function, groups: Sequence[Variables]
    ) -> tuple[list[list[Tensor]], Nested]:
        touched = [*model.variables, *model.metrics_variables]
        reached: set[int] = set()

        def pure(values: list[list[Any]]) -> Any:
            noted = [_noting(own, partial(reached.add, i)) for i, own in enumerate(values)]
            with models.holding(touched, values_of(touched)):
                models.set_arrays(_flat(groups), _flat(noted))
                losses, extra = forward()
                return list(losses), (extra, values_of(touched))

        values = list(map(values_of, groups))
        differentiate = jax.vjp if len(groups) == 1 else jax.linearize
        losses, linear, (extra, after) = differentiate(pure, values, has_aux=True)
        models.set_arrays(touched, after)

        def gradient(index: int) -> list[Tensor]:
            reached.clear()
            # To pull back zeros from the other losses would cost time, and spread their NaN.
            pull_back = (
                linear
                if len(groups) == 1
                else jax.linear_transpose(lambda tangents: [linear(tangents)[index]], values)
            )
            grads = pull_back([jax.numpy.ones_like(losses[index])])[0][index]
            return grads if index in reached else [None] * len(grads)

        return list(map(gradient, range(len(groups)))), extra

    def input_gradient(self, function: Function, x: Nested) -> Nested:
        return jax.grad(lambda x: function(x).sum())(x)

    def apply(
        self, optimizer: keras.Optimizer, grads: Sequence[Tensor], variables: Variables
    ) -> None:
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            optimizer.apply(grads, variables)
            return
        # Its `apply` assigns inside a branch, which leaks tracers.
        variables = optimizers.trained_variables(optimizer)
        results = optimizer.stateless_apply(
            values_of(optimizer.variables), grads, values_of(variables)
        )
        _variables.assign([*variables, *optimizer.variables], _flat(results))

    def branch(
        self, model: keras.Model, condition: Tensor, then: Function, otherwise: Function
    ) -> None:
        touched = [*_flat(_groups(model)), *self._branching]

        def pure(function: Function) -> Function:
            def run(values: list[Tensor]) -> list[Any]:
                with models.holding(touched, values):
                    function()
                    return values_of(touched)

            return run

        after = jax.lax.cond(condition, pure(then), pure(otherwise), values_of(touched))
        models.set_arrays(touched, after)

    def run_if(self, condition: Tensor, action: Function, variables: Variables) -> None:
        # An assignment could not leave a `cond`, so the action always runs. XLA fuses the `where`.
        before = values_of(variables)
        action()
        for variable, old in zip(variables, before, strict=True):
            variable.assign(jax.numpy.where(condition, variable.value, old))

    def update_rows(self, grad: Tensor, variables: Variables, compute: Function) -> None:
        grad = self.dense(grad, variables[0].dtype)
        count = len(grad)
        if count < 16 * _ROWS:
            super().update_rows(grad, variables, compute)
            return
        # Shapes must be static, so used rows go in chunks, padded with an index that is dropped.
        used = (grad.reshape(count, -1) != 0).any(1)
        (order,) = jax.numpy.nonzero(used, size=count + _ROWS, fill_value=count)

        def chunk(index: Tensor, arrays: list[Tensor]) -> list[Tensor]:
            rows = jax.lax.dynamic_slice(order, [index * _ROWS], [_ROWS])
            results = compute(grad[rows], *(array[rows] for array in arrays))
            return [a.at[rows].set(x, mode="drop") for a, x in zip(arrays, results, strict=True)]

        arrays = jax.lax.fori_loop(0, -(-used.sum() // _ROWS), chunk, list(values_of(variables)))
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)

    def through_branches(self, variables: Variables) -> Context:
        return patched(self, _branching=[*self._branching, *variables])

    def whole_gradients(self, model: keras.Model, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        # Without the barrier XLA fuses their uses with the update, which changes its rounding.
        return [None if grad is None else jax.lax.optimization_barrier(grad) for grad in grads]

    def assign_if(self, condition: Tensor, variables: Variables, compute: Function) -> None:
        if isinstance(condition, jax.core.Tracer):
            _variables.assign(
                variables, jax.lax.cond(condition, compute, lambda: values_of(variables))
            )
        else:  # `cond` would compile anew on each call.
            super().assign_if(condition, variables, compute)
