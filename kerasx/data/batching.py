"""`kerasx.data.batches`, and the view of it that one call of `fit` or `evaluate` reads."""

import contextvars
import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasx._keras.seeds import Seeded
from kerasx._util import _checks
from kerasx._util._types import Data, Nested
from kerasx._util._variables import narrowed
from kerasx.backends import backend
from kerasx.data import frames
from kerasx.data.arrays import (
    class_weights,
    in_place,
    permutation,
    take,
)

_BLOCK_BYTES = 2**21
_MOST_STEPS = 10**8  # On JAX and torch, Keras lists the indices of an epoch, at 40 bytes each.
_NO_PASS = -1  # The pass number outside training, where nothing is shuffled.


def batches(
    arrays: Nested,
    batch_size: int,
    seed: int | None = None,
    *,
    drop_remainder: bool = False,
    shuffle: bool = True,
) -> "Batches":
    """Splits arrays into shuffled batches whose order depends only on the seed and the epoch.

    Pass the result to `fit` in place of `x` and `y` to make a run reproducible. The epoch is taken
    from `fit`, so a run that is continued with `initial_epoch` or `Resume` sees the same batches
    as an uninterrupted one, on any backend and with any number of workers. `evaluate` and
    `predict` get every example, unshuffled.

    If `fit` is given `steps_per_epoch`, which may be at most 10**8, each epoch has exactly that
    many batches, whatever `steps_per_execution` is, and continues where the last one ended. The
    examples are reshuffled whenever all of them have been used.

    Each call of `fit`, `evaluate` or `predict` keeps track of its own order, so fits on several
    threads can share one dataset. With several workers, all must hold the same arrays. If you wrap
    the dataset in a `PyDataset` of your own, forward `on_epoch_begin` to it, so that it still
    follows the epoch.

    Args:
        arrays: `x`, `(x, y)` or `(x, y, sample_weight)`. Each part may be a list or dict of arrays,
            so several inputs without targets are `([x1, x2],)`. They are read in place, also if
            they are slices, windows or memory maps. So is a DataFrame, unless pandas must join its
            columns, which it then does once. float64 becomes `floatx`, batch by batch. On
            TensorFlow, arrays may hold strings.
        batch_size: The number of examples in a batch, over all replicas together.
        seed: The seed of the shuffling, an integer of at least 0. By default it is the one given to
            `keras.utils.set_random_seed`, or else 0.
        drop_remainder: Whether training leaves out the last, smaller batch of each pass over the
            data. Use it where shapes must be static, as on a TPU.
        shuffle: Whether to shuffle in training. False keeps the order of the arrays.

    Returns:
        A `keras.utils.PyDataset`. Outside `fit`, set its `epoch` attribute, counted from 0, to
            choose an epoch's order.

    Raises:
        ValueError: If the arrays are empty or differ in length, or an argument is out of range.
            With `drop_remainder`, `batch_size` must not exceed the number of examples. Also if a
            DataFrame mixes text and numbers. `fit` refuses a DataFrame or Series of text where the
            model's inputs or loss take only numbers.

    Examples:
        >>> x, y = np.zeros((5, 3)), np.arange(5)
        >>> dataset = kerasx.data.batches((x, y), batch_size=2, seed=0)
        >>> [labels.tolist() for _, labels in dataset]
        [[3, 0], [2, 1], [4]]
        >>> dataset.epoch = 1
        >>> [labels.tolist() for _, labels in dataset]
        [[1, 0], [3, 4], [2]]
    """
    if getattr(batch_size, "shape", ()) != ():
        raise ValueError(
            f"`batch_size` must be an integer. Received an array of shape {np.shape(batch_size)}. "
            "Pass inputs and targets as one tuple: `batches((x, y), batch_size)`."
        )
    return Batches(arrays, batch_size, seed, drop_remainder, shuffle)


@dataclasses.dataclass
class Reading:
    """Whether a call trains on its data, and in which epoch. Keras tells its datasets neither.

    With `steps_per_epoch`, `Batches` are read `shift` batches further on than the epoch alone says.
    """

    trains: bool = False
    epoch: int = 0
    shift: int = 0


# That of this thread's innermost call, for `Batches` inside a user's dataset.
current_reading = contextvars.ContextVar[Reading | None]("reading", default=None)


class FromArrays(keras.utils.PyDataset):
    """A dataset that kerasx slices from arrays, and so can convert for any kind of worker."""

    def view(
        self, model: keras.Model, reading: Reading, steps: int | None, class_weight: Any = None
    ) -> tuple[Data, int | None]:
        """The data and step count for Keras's adapters to use, independent of other calls."""
        return backend.cluster.as_remote_input(model, self) or self, steps

    def settings(self) -> Nested:
        """The arrays and numbers that decide the batches."""
        raise NotImplementedError


class Batches(Seeded, FromArrays):
    """The dataset that `batches` returns."""

    # A view belongs to one call of `fit`, `evaluate` or `predict`. The original, which a user's
    # dataset may wrap, follows whichever call is running.
    _reading: Reading | None = None
    _steps: int | None = None
    _last_order: tuple[tuple[int, int], np.ndarray] | None = None

    def __init__(
        self,
        arrays: Nested,
        batch_size: int,
        seed: int | None,
        drop_remainder: bool,
        shuffle: bool = True,
    ) -> None:
        super().__init__()
        arrays = arrays if isinstance(arrays, tuple | list) else (arrays,)
        leaves = keras.tree.flatten(arrays)
        if not 1 <= len(arrays) <= 3 or not all(getattr(a, "shape", ()) != () for a in leaves):
            _checks.refuse(
                "arrays", "x, (x, y) or (x, y, sample_weight), all of them arrays", arrays
            )
        sizes = [len(array) for array in leaves]
        if len(set(sizes)) != 1 or not sizes[0]:
            raise ValueError(f"`arrays` must all have one length above 0. Received lengths {sizes}")
        self.frames = frames.described(arrays)
        self.arrays = in_place(keras.tree.lists_to_tuples(arrays))
        self.size = sizes[0]
        self.drop_remainder = _checks.boolean("drop_remainder", drop_remainder)
        self.batch_size = batch_size
        self._check_size()
        self._choose_seed(seed, at_most=2**63 - 1)
        self.shuffle = _checks.boolean("shuffle", shuffle)
        self.epoch = 0

    @property
    def epoch(self) -> int:
        """The epoch, from 0, whose order is being served."""
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = _checks.integer("epoch", epoch)
        self._trains = True

    def view(
        self, model: keras.Model, reading: Reading, steps: int | None, class_weight: Any = None
    ) -> tuple[Data, int | None]:
        read = {k: v for k, v in self.frames.items() if reading.trains or v.part == "x"}
        frames.check_text(read, model)
        view = copy.copy(self)
        view._reading = reading
        if class_weight is not None:
            if len(self.arrays) != 2 or keras.tree.is_nested(self.arrays[1]):
                rule = "None for data with sample weights, several targets or none"
                _checks.refuse("class_weight", rule, class_weight)
            view.arrays = (*self.arrays, class_weights(self.arrays[1], class_weight))
        if steps is not None and 0 < steps <= (math.inf if reading.trains else len(view)):
            if steps > _MOST_STEPS and reading.trains:
                rule = f"at most {_MOST_STEPS} with `kerasx.data.batches`"
                _checks.refuse("steps_per_epoch", rule, steps)
            view._steps, steps = steps, None  # Keras would keep one iterator for all epochs.
        if remote := backend.cluster.as_remote_input(model, view):
            return remote, steps
        # Only if a pass ends within an epoch can a smaller batch be followed by others.
        even = view._steps is None or view.drop_remainder or not self.size % self.batch_size
        return backend.in_blocks(view, view._blocks, view._take, self.batch_size, even), steps

    def settings(self) -> Nested:
        return self.arrays, self.batch_size, self.seed, self.shuffle, self.drop_remainder

    def __len__(self) -> int:
        return self._steps or self._in_pass()

    def __getitem__(self, index: int) -> Nested:
        if not 0 <= index < (self._steps or -(-self.size // self.batch_size)):
            raise IndexError(f"Batch {index} is out of range: there are {len(self)}.")
        return self._take(*self._place(index), 1)

    def __iter__(self) -> Iterator[Nested]:
        return (self[index] for index in range(len(self)))

    def on_epoch_begin(self) -> None:
        if (reading := self._reading or current_reading.get()) is not None and reading.trains:
            self.epoch = reading.epoch
        elif reading is not None:
            self._trains = False

    def on_epoch_end(self) -> None:
        if not (self._reading or current_reading.get()):
            self.epoch += 1

    def _check_size(self) -> None:
        most = self.size if self.drop_remainder else 2**31 - 1
        self.batch_size = _checks.integer("batch_size", self.batch_size, at_least=1, at_most=most)

    def _bytes(self) -> int:
        """The size of a full batch, in bytes."""
        return sum(narrowed(a[: self.batch_size]).nbytes for a in keras.tree.flatten(self.arrays))

    def _in_pass(self) -> int:
        """The number of batches in one pass over the examples."""
        # TensorFlow also asks from a thread of its own, which is in no call.
        reading = self._reading or current_reading.get()
        whole = self.drop_remainder and (reading.trains if reading else self._trains)
        return self.size // self.batch_size if whole else -(-self.size // self.batch_size)

    def _place(self, index: int) -> tuple[int, int]:
        """The pass that a batch of this epoch belongs to, and its number there."""
        if self._steps is None or not self._trains:
            return self.epoch if self._trains else _NO_PASS, index
        shift = self._reading.shift if self._reading else 0
        number, first = divmod(self.epoch * self._steps + index + shift, self._in_pass())
        return max(number, _NO_PASS), first  # A resumed run only skips those before the first.

    def _order(self, number: int) -> np.ndarray:
        """The order of the examples in the pass of that number."""
        known = self._last_order
        if known is None or known[0] != (self.seed, number):
            order = permutation([self.seed, number], self.size)
            known = self._last_order = (self.seed, number), order
        return known[1]

    def _blocks(self, start: int, stop: int) -> np.ndarray:
        """Splits a range of this epoch's batches into blocks, each as the arguments of `_take`.

        Only the last batch of a block can be smaller than `batch_size`.
        """
        epoch, index, blocks = copy.copy(self), start, []
        epoch.on_epoch_begin()
        span = max(_BLOCK_BYTES // max(self._bytes(), 1), 1)
        while index < stop:
            number, first = epoch._place(index)
            count = min(span, stop - index, self._in_pass() - first)
            blocks.append((number, first, count))
            index += count
        return np.array(blocks, "int64")

    def _take(self, number: int, first: int, count: int) -> Nested:
        """The examples of `count` batches of the pass `number`, starting at batch `first`."""
        start, stop = first * self.batch_size, min((first + count) * self.batch_size, self.size)
        shuffled = self.shuffle and number != _NO_PASS
        rows = self._order(number)[start:stop] if shuffled else np.arange(start, stop)
        return take(self.arrays, rows)
