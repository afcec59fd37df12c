"""The adapter for JAX, which turns code that assigns to variables into pure functions."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax
import keras

from kerasx._keras import iterators, jax_arrays, optimizers
from kerasx._util import _variables
from kerasx._util._patching import setting
from kerasx._util._types import Context, Function, Nested, Tensor, Variables
from kerasx._util._variables import values_of
from kerasx.backends.base import Backend
from kerasx.backends.jax import cluster, compiling, looping, replaying, shards
from kerasx.backends.jax.compiling import flat, state_variables

_ROWS = 256  # How many rows `update_rows` updates at once.
_branching = contextvars.ContextVar[Variables]("branching", default=())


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


class Adapter(Backend):
    loops = True
    cluster = cluster.Cluster()
    replays = replaying.Replays()

    def checksum(self, variable: keras.Variable) -> int:
        if not _variables.is_sharded(variable):
            return super().checksum(variable)
        return shards.checksum(variable.value, self.cluster.workers(None))

    def shards(self) -> ModuleType:
        return shards

    def open_pass(self, model: keras.Model, iterator: Any, seed: int | None) -> Iterator[Nested]:
        return iter(iterators.adapter(iterator).get_jax_iterator())

    def source_of_steps(self, model: keras.Model, iterator: Any, given: Any) -> Iterator[Nested]:
        return self.open_pass(model, iterator, None)  # Keras's sends each batch to the device.

    portion = staticmethod(looping.Portion)
    looped = staticmethod(compiling.looped)
    trainer = staticmethod(compiling.trainer)
    keeping_state = staticmethod(compiling.keeping_state)
    hooked_function = staticmethod(compiling.hooked_function)
    make_function = staticmethod(compiling.make_function)

    def run_step(self, model: keras.Model, step: Function, args: Sequence[Any]) -> Nested:
        state, data = args
        groups = state_variables(model, training=len(state) == 4)
        with jax_arrays.holding(flat(groups), flat(state)):
            return step(data), tuple(map(values_of, groups))

    def accept_as_tensor(self, cls: type[keras.Variable]) -> None:
        if not jax_arrays.is_nnx_enabled():  # Flax has then registered it.
            jax.tree_util.register_pytree_node(cls, lambda v: ([v.value], None), lambda _, x: x[0])

    def gradients(
        self, model: keras.Model, forward: Function, groups: Sequence[Variables]
    ) -> tuple[list[list[Tensor]], Nested]:
        touched = [*model.variables, *model.metrics_variables]
        reached: set[int] = set()

        def pure(values: list[list[Any]]) -> Any:
            noted = [_noting(own, partial(reached.add, i)) for i, own in enumerate(values)]
            with jax_arrays.holding(touched, values_of(touched)):
                jax_arrays.set_arrays(flat(groups), flat(noted))
                losses, extra = forward()
                return list(losses), (extra, values_of(touched))

        values = list(map(values_of, groups))
        differentiate = jax.vjp if len(groups) == 1 else jax.linearize
        losses, linear, (extra, after) = differentiate(pure, values, has_aux=True)
        jax_arrays.set_arrays(touched, after)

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

    @contextlib.contextmanager
    def forward_pass(self, model: keras.Model) -> Iterator[None]:
        # A variable that the model does not list is not in the state, and would keep a tracer.
        listed = [*model.variables, *model.metrics_variables]
        pairs = list(zip(listed, values_of(listed), strict=True))
        with keras.StatelessScope(pairs, collect_losses=True) as scope:
            yield
        for variable, before in pairs:
            if (value := scope.get_current_value(variable)) is not before:
                variable.assign(value)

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
        _variables.assign([*variables, *optimizer.variables], flat(results))

    def branch(
        self, model: keras.Model, condition: Tensor, then: Function, otherwise: Function
    ) -> None:
        touched = [*flat(state_variables(model)), *_branching.get()]

        def pure(function: Function) -> Function:
            def run(values: list[Tensor]) -> list[Any]:
                with jax_arrays.holding(touched, values):
                    function()
                    return values_of(touched)

            return run

        after = jax.lax.cond(condition, pure(then), pure(otherwise), values_of(touched))
        jax_arrays.set_arrays(touched, after)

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
        return setting(_branching, [*_branching.get(), *variables])

    def is_carried(self, variable: keras.Variable) -> bool:
        return _variables.overlap([variable], _branching.get())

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
