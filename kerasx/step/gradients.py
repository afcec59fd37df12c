"""Hooks that look at the gradients inside the step: for their norm, and for NaN and infinity."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers
from kerasx._util._patching import PerThread, setting, together, wrapped
from kerasx._util._types import Context, Function, Tensor, Variables
from kerasx._util._variables import new_variable, to_numpy
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.schedules.base import float_dtype
from kerasx.step.average import update_count
from kerasx.step.rates import coming_rate

_EXACT = 2**24  # float32 holds every integer below it.
_MOST_ROWS = 2**17  # Each update rewrites them all.


class Update(NamedTuple):
    """One update of an optimizer. `step` counts them from 0."""

    step: int
    rate: float
    norm: float


class Ring:
    """The latest updates of one optimizer.

    Each `apply` writes the row of the coming update. If that is only accumulated, or skipped for
    overflow, the next writes the same row again. So nothing has to leave the optimizer's branches.
    """

    def __init__(self, optimizer: keras.Optimizer, at_least: int) -> None:
        # A power of two, so that the rows stay in turn when a 32-bit counter wraps around.
        self.optimizer, self._size = optimizer, min(2 ** at_least.bit_length(), _MOST_ROWS)
        self._rows = new_variable(np.full((self._size, 3), -1.0), float_dtype())
        # The optimizer's count, and one of its own that no rewind or resume moves.
        self._counts = new_variable(np.zeros(2, "int32"), "int")
        self.variables, self._taken = [self._rows, self._counts], 0

    def write(self, step: Tensor, rate: Tensor, norm: Tensor) -> None:
        row = ops.stack([ops.cast(x, self._rows.dtype) for x in (step % _EXACT, rate, norm)])
        here = ops.arange(self._size, dtype="int32") == ops.cast(step % self._size, "int32")
        self._rows.assign(ops.where(here[:, None], row[None], self._rows.value))

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        before = update_count(self.optimizer)
        yield
        after = update_count(self.optimizer)
        self._counts.assign(ops.stack([after, self._counts.value[1] + (after - before)]))

    def take(self) -> tuple[list[Update], int]:
        """The updates since the last call, and how many more there were that left no row."""
        count, made = to_numpy(self._counts).tolist()
        new, self._taken = (made - self._taken) % 2**32, made
        if not new:
            return [], 0
        rows, found = to_numpy(self._rows), []
        for step in range(count - min(new, self._size), count):
            mark, rate, norm = rows[step % self._size].tolist()
            if mark == step % _EXACT:
                found.append(Update(step if step >= 0 else step + 2**32, rate, norm))
        return found, new - len(found)


class _Onlooker(StepHook):
    """Looks at the gradients that a model's step hands to its optimizers, and changes nothing.

    `applied` must be the outermost ones, since on JAX no value can leave a loss scaler's branch.
    """

    rewinds = False

    def __init__(self, model: keras.Model, applied: Sequence[keras.Optimizer]) -> None:
        self._model, self._applied, self._has_seen = model, applied, PerThread(False)

    def installed(self) -> Context:
        return together(map(self._watching, self._applied))

    def step(self) -> Context:
        return backend.through_branches(self.variables)

    def _see(
        self,
        optimizer: keras.Optimizer,
        grads: Sequence[Tensor],
        variables: Variables | None,
        state: Sequence[Tensor] | None,
    ) -> None:
        """Gets the global batch's gradients, and the arguments of `apply` or `stateless_apply`."""
        raise NotImplementedError

    def _watching(self, optimizer: keras.Optimizer) -> Context:
        def apply(
            plain: Function, grads: Sequence[Tensor], trainable_variables: Any = None, **more: Any
        ) -> Any:
            variables = None if trainable_variables is None else list(trainable_variables)
            with self._seeing(optimizer, grads, variables, None):
                return plain(grads, variables, **more)

        def stateless_apply(
            stateless: Function, optimizer_variables: Any, grads: Any, trainable_variables: Any
        ) -> Any:
            with self._seeing(optimizer, grads, None, optimizer_variables):
                return stateless(optimizer_variables, grads, trainable_variables)

        return wrapped(optimizer, apply=apply, stateless_apply=stateless_apply)

    def _seeing(
        self,
        optimizer: keras.Optimizer,
        grads: Sequence[Tensor],
        variables: Variables | None,
        state: Sequence[Tensor] | None,
    ) -> Context:
        """Looks at the coming update, and returns a context in which it is not seen again.

        That is needed because `stateless_apply` may call `apply`.
        """
        if not self._has_seen.get() and any(grad is not None for grad in grads):
            if not optimizer.built and variables is not None:
                with backend.outside_step():
                    optimizer.build(variables)
            self._see(optimizer, backend.whole_gradients(self._model, grads), variables, state)
        return setting(self._has_seen, True)


class BadGradients(_Onlooker):
    """Counts, in its one variable, the batches whose gradient is not finite."""

    def __init__(self, model: keras.Model, applied: Sequence[keras.Optimizer]) -> None:
        super().__init__(model, applied)
        self.variables = [new_variable(0, "int")]

    def _see(self, optimizer: keras.Optimizer, grads: Sequence[Tensor], *_: Any) -> None:
        each = [ops.all(ops.isfinite(backend.entries(grad))) for grad in grads if grad is not None]
        (count,) = self.variables
        count.assign_add(1 - ops.cast(ops.all(ops.stack(each)), count.dtype))


class Recorder(_Onlooker):
    """Keeps the learning rate and gradient norm of every update in ring buffers.

    Attributes:
        rings: One for each optimizer that updates weights, by name.
    """

    def __init__(self, model: keras.Model, leaves: dict[str, keras.Optimizer], size: int) -> None:
        super().__init__(model, _optimizers.applied(model))
        self.rings = {name: Ring(leaf, size) for name, leaf in leaves.items()}
        self.variables = [variable for ring in self.rings.values() for variable in ring.variables]

    def step(self) -> Context:
        return together([super().step(), *(ring.counting() for ring in self.rings.values())])

    def _see(
        self,
        optimizer: keras.Optimizer,
        grads: Sequence[Tensor],
        variables: Variables | None,
        state: Sequence[Tensor] | None,
    ) -> None:
        leaves = list(_optimizers.leaves(optimizer).values())
        rings = [ring for ring in self.rings.values() if ring.optimizer in leaves]
        pairs = list(zip(variables or private.trained_variables(optimizer), grads, strict=False))
        with _showing(optimizer, state):
            scale = optimizer.scale_loss(ops.ones((), float_dtype()))
            rows = [
                (update_count(leaf), coming_rate(leaf), _norm(leaf, pairs, scale))
                for leaf in (ring.optimizer for ring in rings)
            ]
        for ring, row in zip(rings, rows, strict=True):
            ring.write(*row)


def _showing(optimizer: keras.Optimizer, state: Sequence[Tensor] | None) -> Context:
    if state is None:
        return contextlib.nullcontext()
    return keras.StatelessScope(list(zip(optimizer.variables, state, strict=False)))


def _norm(
    optimizer: keras.Optimizer, pairs: Sequence[tuple[keras.Variable, Tensor]], scale: Tensor
) -> Tensor:
    """The norm of what the optimizer would clip, if these gradients complete an update."""
    dtype, batches = float_dtype(), optimizer.gradient_accumulation_steps
    trained = private.trained_variables(optimizer) if optimizer.built else []
    places = {id(variable): index for index, variable in enumerate(trained)}
    if not all(isinstance(variable, keras.Variable) for variable, _ in pairs):
        places |= {id(variable.value): index for index, variable in enumerate(trained)}
    waiting = private.accumulators(optimizer) if batches and trained else []
    squares = []
    for variable, grad in pairs:
        # In float8 training some "gradients" are new values for their variables.
        is_value = getattr(variable, "overwrite_with_gradient", False)
        if grad is None or is_value or id(variable) not in places:
            continue
        grad = ops.convert_to_tensor(grad, sparse=False) if batches else backend.entries(grad)
        grad = ops.cast(grad, dtype) / scale
        if batches:
            grad = (grad + ops.cast(waiting[places[id(variable)]].value, dtype)) / batches
        squares.append(ops.sum(grad * grad))
    return ops.sqrt(ops.sum(ops.stack(squares))) if squares else ops.full((), math.nan, dtype)
