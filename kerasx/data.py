"""Input for `fit` in an order that can be reproduced."""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasx import _checks
from kerasx._private.fit import Loop
from kerasx.backends import backend

__all__ = ["batches"]

_BLOCK_BYTES = 2**21


def batches(
    arrays: Any, batch_size: int, seed: int = 0, *, drop_remainder: bool = False
) -> "Batches":
    """Shuffled batches whose order depends on `(seed, epoch)` alone.

    The epoch is `fit`'s own, so `initial_epoch` and `Resume` continue the same sequence, on any
    backend and any number of workers. `evaluate` and `predict` get the examples unshuffled.

    Args:
        arrays: `x`, `(x, y)` or `(x, y, sample_weight)`. Each may be a list or dict of arrays.
        batch_size: The size of a batch, over all replicas together.
        seed: Decides the orders.
        drop_remainder: Whether training leaves out each epoch's last, smaller batch.

    Returns:
        A `keras.utils.PyDataset`. Outside `fit`, set its `epoch` to choose an order.
    """
    return Batches(arrays, batch_size, seed, drop_remainder)


class Batches(keras.utils.PyDataset):
    """See `batches`."""

    def __init__(self, arrays: Any, batch_size: int, seed: int, drop_remainder: bool) -> None:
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
        self.arrays = keras.tree.map_structure(_to_numpy, keras.tree.lists_to_tuples(arrays))
        self.size = sizes[0]
        self.drop_remainder = _checks.boolean("drop_remainder", drop_remainder)
        most = self.size if drop_remainder else 2**31 - 1
        self.batch_size = _checks.integer("batch_size", batch_size, at_least=1, at_most=most)
        self.seed = _checks.integer("seed", seed, at_most=2**63 - 1)
        self.epoch = 0

    @property
    def epoch(self) -> int:
        """The epoch, from 0, whose order is being served."""
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = _checks.integer("epoch", epoch)
        # RandomState, since NumPy keeps only its streams the same from release to release.
        generator = np.random.RandomState(np.random.MT19937([self.seed, self._epoch]))
        self._order, self._shuffled = generator.permutation(self.size), True

    def __len__(self) -> int:
        # TensorFlow also asks from a thread of its own, which is in no loop.
        loop = Loop.innermost()
        if self.drop_remainder and (loop.name == "fit" if loop else self._shuffled):
            return self.size // self.batch_size
        return -(-self.size // self.batch_size)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index * self.batch_size < self.size:
            raise IndexError(f"Batch {index} is out of range: there are {len(self)}.")
        return self._take(index, index + 1)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def on_epoch_begin(self) -> None:
        loop = Loop.innermost()
        if loop is not None:
            loop.read_in_order(self)
            if loop.name == "fit":
                self.epoch = loop.epoch
            else:
                self._order, self._shuffled = np.arange(self.size), False
            split = functools.partial(backend.split_blocks, batch_size=self.batch_size)
            loop.read_through(self, _Blocks(self), split)

    def on_epoch_end(self) -> None:
        self.epoch = self.epoch if Loop.innermost() else self.epoch + 1

    def _take(self, first: int, last: int) -> Any:
        rows = self._order[first * self.batch_size : last * self.batch_size]

        def take(array: np.ndarray) -> Any:
            part = array.take(rows, axis=0)
            # Keras knows no NumPy type for text.
            return keras.ops.convert_to_tensor(part.tolist()) if part.dtype.kind in "OSU" else part

        return keras.tree.map_structure(take, self.arrays)


class _Blocks(keras.utils.PyDataset):
    """Many batches at a time, since TensorFlow pays dearly for each call into Python."""

    def __init__(self, batches: Batches) -> None:
        super().__init__()
        self.batches, self.count = batches, len(batches)
        size = sum(
            array[: batches.batch_size].nbytes for array in keras.tree.flatten(batches.arrays)
        )
        self.span = max(_BLOCK_BYTES // max(size, 1), 1)

    def __len__(self) -> int:
        return -(-self.count // self.span)

    def __getitem__(self, index: int) -> Any:
        return self.batches._take(index * self.span, min((index + 1) * self.span, self.count))


def _to_numpy(array: Any) -> np.ndarray:
    array = keras.ops.convert_to_numpy(array) if keras.ops.is_tensor(array) else np.asarray(array)
    # As `fit` does with arrays.
    return array.astype(keras.config.floatx(), copy=False) if array.dtype == float else array
