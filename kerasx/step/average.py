"""The one mechanism behind every weight average."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
from keras import ops

from kerasx import _variables
from kerasx._types import Tensor, Variables
from kerasx.backends import backend

# The fraction of the way that the average moves toward a sample, given how many came before.
Weighting = Callable[[Tensor], Tensor]


def uniform(count: Tensor) -> Tensor:
    """The weighting of a plain mean."""
    return 1 / (count + 1)


def exponential(decay: float, warmup: bool) -> Weighting:
    """The weighting of a moving average that begins at its first sample."""

    def weighting(count: Tensor) -> Tensor:
        # 1 - decay is taken in Python: float32 cannot hold a decay near 1 closely enough.
        fraction = ops.maximum(9 / (count + 10), 1 - decay) if warmup else 1 - decay
        return ops.where(count == 0, 1.0, fraction)

    return weighting


@contextlib.contextmanager
def stepping(
    optimizers: Sequence[keras.Optimizer], then: Callable[[Tensor], None]
) -> Iterator[None]:
    """Calls `then(stepped)` afterwards: whether an optimizer made an update in between.

    Accumulated micro-batches and overflows leave `iterations` as it was.
    """

    def count() -> Tensor:
        return sum(ops.convert_to_tensor(optimizer.iterations) + 0 for optimizer in optimizers)

    before = count()
    yield
    then(count() > before)


def _buffer(weight: keras.Variable, dtype: str) -> keras.Variable:
    shape = tuple(weight.shape)
    return keras.Variable(
        "zeros", shape, dtype, trainable=False, aggregation="none", name="average"
    )


def _copy(source: keras.Variable, targets: Variables) -> None:
    for target in targets:
        target.assign(ops.cast(ops.copy(source.value), target.dtype))


class Average:
    """A running average of `weights`, sampled every `period` updates.

    It holds one copy of the weights: swapping exchanges the two. Only a weight of less than
    float32 needs a second place, since its average would be rounded on the way through.
    """

    def __init__(self, weights: Variables, weighting: Weighting, period: int = 1) -> None:
        self.weighting, self.period, self.swapped = weighting, period, False
        self.active = _variables.new_variable(0, "int", "averaging")
        self.steps = _variables.new_variable(0, "int", "averaged_steps")
        self.variables: list[keras.Variable] = []
        self._buffers: dict[int, list[keras.Variable]] = {}
        self.cover(weights)

    def cover(self, weights: Variables) -> None:
        """Averages `weights` from now on. A new one has stood still, so it is its own mean."""
        known, self._buffers = self._buffers, {}
        for weight in weights:
            if id(weight) not in known:
                dtypes = [keras.backend.result_type(weight.dtype, "float32"), weight.dtype]
                known[id(weight)] = [_buffer(weight, dtype) for dtype in dict.fromkeys(dtypes)]
                if self.variables:  # Not the first time, when a step may be being traced.
                    _copy(weight, known[id(weight)])
            self._buffers[id(weight)] = known[id(weight)]
        self.weights = weights
        self.means, self.spares = ([b[i] for b in self._buffers.values()] for i in (0, -1))
        self.variables = _variables.unique([self.active, self.steps, *self.means, *self.spares])

    def reset(self) -> None:
        self.swapped = False
        for variable in self.variables:
            variable.assign(ops.zeros(tuple(variable.shape), variable.dtype))

    @property
    def empty(self) -> bool:
        return bool(_variables.to_numpy(self.steps) < self.period)

    def update(self, stepped: Tensor = True) -> None:
        """Counts a step, and takes a sample if one is due."""
        counted = ops.cast(stepped, self.steps.dtype) * self.active.value
        due, earlier = counted, backend.read(self.steps)
        steps = earlier + counted
        if self.period > 1:
            due *= ops.cast(steps % self.period == 0, self.steps.dtype)
            earlier //= self.period
        # A fraction of zero in place of a branch, which XLA could not fuse with the update.
        fraction = ops.cast(due, "float32") * self.weighting(ops.cast(earlier, "float32"))
        backend.move_toward(self.means, self.weights, fraction)
        self.steps.assign(steps)

    def show(self, averaged: bool) -> None:
        """Puts the averaged or the raw weights in the model."""
        if averaged == self.swapped or self.empty:
            return
        for weight, mean, spare in zip(self.weights, self.means, self.spares, strict=True):
            # Always an exchange: JAX refuses a step whose variables share an array.
            leaving = backend.read(weight)
            weight.assign(ops.cast(backend.read(mean if averaged else spare), weight.dtype))
            spare.assign(leaving)
        self.swapped = averaged

    @contextlib.contextmanager
    def showing(self, averaged: bool) -> Iterator[None]:
        before = self.swapped
        self.show(averaged)
        try:
            yield
        finally:
            self.show(before)

    def overwrite_weights(self) -> None:
        """Puts the average in the model for good."""
        if not self.empty and not self.swapped:
            for weight, mean in zip(self.weights, self.means, strict=True):
                _copy(mean, [weight])

    def restart_from_model(self) -> None:
        """Makes the weights now in the model both the raw weights and the average."""
        if not self.empty:
            for weight in self.weights:
                _copy(weight, self._buffers[id(weight)])
