"""The one mechanism behind every weight average."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
from keras import ops

from kerasx._util import _variables
from kerasx._util._types import Tensor, Variables
from kerasx.backends import backend

# The fraction of the way that the average moves toward a sample, given how many came before.
Weighting = Callable[[Tensor], Tensor]
# A float32 mean of this many samples is within 4e-6 of the true one, however they round.
_BLOCK = 128
# Up to this size, NumPy folds a weight sooner than a backend can start the operations.
_SMALL = 2**16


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


def update_count(optimizer: keras.Optimizer) -> Tensor:
    """The optimizer's `iterations` as they are at this point of the step."""
    count = optimizer.iterations
    return backend.read(count) if isinstance(count, keras.Variable) else count


@contextlib.contextmanager
def stepping(
    optimizers: Sequence[keras.Optimizer], then: Callable[[Tensor], None]
) -> Iterator[None]:
    """Calls `then(stepped)` afterwards: whether an optimizer made an update in between.

    Accumulated micro-batches and overflows leave `iterations` as it was.
    """

    def count() -> Tensor:
        first, *rest = list(map(update_count, optimizers)) or [ops.zeros((), "int32")]
        return sum(rest, first)

    before = count()
    yield
    then(count() != before)  # A 32-bit counter may wrap around.


def _buffer(weight: keras.Variable, dtype: str) -> keras.Variable:
    shape, distribution = tuple(weight.shape), keras.distribution.distribution()
    like = {} if distribution is None else {"layout": distribution.get_variable_layout(weight)}
    return keras.Variable(
        "zeros", shape, dtype, trainable=False, aggregation="none", name="average", **like
    )


def _copy(source: keras.Variable, targets: Variables) -> None:
    for target in targets:
        target.assign(ops.cast(ops.copy(source.value), target.dtype))


def _folded(start: Tensor, recent: Tensor, share: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """The average as a mean, and a recent that holds its rounding error at the share `left`."""
    move = share * (recent - start)
    moved = start + move
    return moved, moved + (move - (moved - start)) / left


def _read_for_fold(buffer: keras.Variable) -> Tensor:
    is_small = math.prod(buffer.shape) <= _SMALL and not _variables.is_sharded(buffer)
    return _variables.to_numpy(buffer) if is_small else backend.read(buffer)


class Average:
    """A running average of `weights`, sampled every `period` updates.

    One float32 copy would stop moving once a sample's share falls below its last bit. So a step
    moves `recents`, the mean of the latest few samples, and now and then that is folded into
    `means`. The average is `mean + share * (recent - mean)`. What a fold rounds off stays in
    `recents`, and so is not lost.

    Swapping exchanges `means` with the weights. Only a weight of less than float32 needs a third
    place, since its average would be rounded on the way through.

    Attributes:
        variables: The state that checkpoints of the first release hold too.
        later_variables: The state that was added since. While it is zero, `means` is the average.
    """

    def __init__(
        self, weights: Variables, weighting: Weighting, period: int = 1, folds_in_step: bool = True
    ) -> None:
        """Without `folds_in_step` it is traced sooner, and is only as exact as one float32 copy."""
        self._folds_in_step = folds_in_step
        self.weighting, self.period, self.swapped = weighting, period, False
        self.active = _variables.new_variable(0, "int", "averaging")
        self.steps = _variables.new_variable(0, "int", "averaged_steps")  # Since the last block.
        self._blocks = _variables.new_variable(0, "int", "averaged_blocks")
        self._share = _variables.new_variable(0.0, "float32", "recent_share")
        self.variables: list[keras.Variable] = []
        self._buffers: dict[int, list[keras.Variable]] = {}
        self.cover(weights)

    def cover(self, weights: Variables) -> None:
        """Averages `weights` from now on. A weight that was frozen so far is its own mean."""
        known, self._buffers = self._buffers, {}
        for weight in weights:
            if id(weight) not in known:
                wide = keras.backend.result_type(weight.dtype, "float32")
                dtypes = [wide, *dict.fromkeys([wide, weight.dtype])]
                known[id(weight)] = [_buffer(weight, dtype) for dtype in dtypes]
                if self.variables:  # Not the first time, when a step may be being traced.
                    _copy(weight, known[id(weight)])
            self._buffers[id(weight)] = known[id(weight)]
        self.weights = weights
        self._recents, self._means, self._spares = (
            [buffers[index] for buffers in self._buffers.values()] for index in (0, 1, -1)
        )
        self.variables = _variables.unique([self.active, self.steps, *self._means, *self._spares])
        self.later_variables = [self._blocks, self._share, *self._recents]

    def by_role(self) -> dict[tuple[str, int | None], keras.Variable]:
        """`variables` and `later_variables`, by their job and the `id` of their weight."""
        roles: dict[int, tuple[str, int | None]] = {}
        for weight, buffers in self._buffers.items():
            names = zip(("recent", "mean", "spare"), buffers, strict=False)
            roles |= {id(buffer): (name, weight) for name, buffer in names}
        single = {"active": self.active, "steps": self.steps}
        single |= {"blocks": self._blocks, "share": self._share}
        roles |= {id(variable): (f"average {name}", None) for name, variable in single.items()}
        return {roles[id(v)]: v for v in (*self.variables, *self.later_variables)}

    def reset(self) -> None:
        self.swapped = False
        _variables.zero([*self.variables, *self.later_variables])

    @property
    def empty(self) -> bool:
        steps, blocks = map(_variables.to_numpy, (self.steps, self._blocks))
        return bool(steps < self.period and not blocks)

    @property
    def samples(self) -> int:
        steps, blocks = (_variables.to_numpy(v).item() for v in (self.steps, self._blocks))
        return int(blocks * _BLOCK + steps // self.period)

    def arrays(self) -> Iterator[np.ndarray]:
        """The average of each weight, while it is not swapped in. This changes no state."""
        share = _variables.to_numpy(self._share)
        for pair in zip(self._means, self._recents, strict=True):
            mean, recent = map(_variables.to_numpy, pair)
            yield recent if share == 1 else mean + share * (recent - mean)

    def update(self, stepped: Tensor = True) -> None:
        """Counts a step, and takes a sample if one is due."""
        counted = ops.cast(stepped, self.steps.dtype) * self.active.value
        due, earlier = counted, backend.read(self.steps)
        steps = earlier + counted
        if self.period > 1:
            due *= ops.cast(steps % self.period == 0, self.steps.dtype)
        # A fraction of zero in place of a branch, which XLA could not fuse with the update.
        fraction = ops.cast(due, "float32") * self._fraction(earlier)
        share = backend.read(self._share)
        share += fraction * (1 - share)
        backend.move_toward(self._recents, self.weights, fraction / (share + 1e-30))
        self._share.assign(share)
        if not self._folds_in_step:
            self.steps.assign(steps)
            return
        known, block = backend.read_count(self.steps), min(_BLOCK * self.period, 2**31 - 1)
        self.steps.assign(steps)
        if isinstance(known, int) and known + 1 < block:
            # An upper bound, since the step may not have counted. The device is asked at `block`.
            backend.note_count(self.steps, known + 1)
            return
        changed = [self.steps, self._blocks, self._share, *self._means, *self._recents]
        backend.assign_if(steps >= block, changed, self._after_block)

    def show(self, averaged: bool) -> None:
        """Puts the averaged or the raw weights in the model."""
        if averaged == self.swapped or self.empty:
            return
        if averaged:
            _variables.release_memory(self.weights)
            self._fold()
            _variables.release_memory(self.weights)
        for weight, mean, spare in zip(self.weights, self._means, self._spares, strict=True):
            # Always an exchange: JAX refuses a step whose variables share an array.
            leaving, coming = backend.read(weight), backend.read(mean if averaged else spare)
            weight.assign(coming if mean is spare else ops.cast(coming, weight.dtype))
            spare.assign(leaving)
        self.swapped = averaged
        _variables.release_memory(self.weights)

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
            self._fold()
            for weight, mean in zip(self.weights, self._means, strict=True):
                _copy(mean, [weight])

    def restart_from_model(self, weights: Variables | None = None) -> None:
        """Makes what is now in `weights`, or in all, both the raw weights and the average."""
        for weight in self.weights if weights is None else weights:
            _copy(weight, self._buffers[id(weight)])
        self.clear_if_empty()

    def clear_if_empty(self) -> None:
        """Zeroes an average with no samples: a step adds 0 x weight, which keeps a NaN."""
        if self.empty:
            _variables.zero([*self._means, *self._recents])

    def _fraction(self, steps: Tensor) -> Tensor:
        """How far the average moves toward the next sample."""
        samples = ops.cast(steps // self.period if self.period > 1 else steps, "float32")
        return self.weighting(ops.cast(self._blocks.value, "float32") * _BLOCK + samples)

    def _after_block(self) -> list[Tensor]:
        """The state after a fold in the step."""
        steps, share = backend.read(self.steps), backend.read(self._share)
        blocks = steps // self.period // _BLOCK  # More than one only in the first release's states.
        fraction = ops.convert_to_tensor(self._fraction(steps), "float32")
        # While each sample counts for much, `recents` can be the whole average.
        left, is_whole = ops.where(fraction > 2 / _BLOCK, 1.0, fraction), share == 1
        dtypes = {mean.dtype for mean in self._means}
        numbers = {dtype: [ops.cast(x, dtype) for x in (share, left)] for dtype in dtypes}

        def folded(mean: keras.Variable, recent: Tensor) -> tuple[Tensor, Tensor]:
            start = ops.where(is_whole, recent, backend.read(mean))
            return _folded(start, recent, *numbers[mean.dtype])

        pairs = list(map(folded, self._means, map(backend.read, self._recents)))
        counts = steps - blocks * _BLOCK * self.period, self._blocks.value + blocks
        return [*counts, left, *(mean for mean, _ in pairs), *(recent for _, recent in pairs)]

    @np.errstate(all="ignore")  # A weight may have diverged.
    def _fold(self) -> None:
        """Makes `means` the average between steps, where the host can choose what to compute."""
        fraction = float(self.weighting(np.float32(self.samples)))
        left = 1.0 if fraction > 2 / _BLOCK else fraction
        share = _variables.to_numpy(self._share).item()

        def folded(buffers: Variables) -> tuple[Tensor, Tensor]:
            mean, recent = map(_read_for_fold, buffers)
            return _folded(recent if share == 1 else mean, recent, share, left)

        def changes(buffers: Variables) -> bool:
            differs = folded(buffers)[0] != _read_for_fold(buffers[0])
            return bool(ops.any(differs) if ops.is_tensor(differs) else differs.any())

        pairs = list(zip(self._means, self._recents, strict=True))
        # Only if a mean would change, so that swapping back and forth changes no bit.
        if any(map(changes, pairs)):
            _variables.assign([self._share], [left])
            # One weight at a time, or the memory would hold two more copies of them all.
            for buffers in pairs:
                _variables.assign(buffers, folded(buffers))
