"""Batches in which each member has examples of its own.

A joint batch holds, for each member, the very batch that it would get if it were trained alone.
They lie side by side on the second axis, since a backend pays for each array that it is handed.
"""

import copy
import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._util._types import Data, Nested, Tensor
from kerasx.backends import backend
from kerasx.backends.base import WHOLE
from kerasx.data.arrays import permutation, take, to_arrays
from kerasx.data.batching import Batches, FromArrays, Reading
from kerasx.ensemble.bagging import weighted

_EACH, _PRESENT = "member_batches", "members_present"


def unpack(batch: Nested) -> tuple[Sequence[Nested] | None, Tensor]:
    """Each member's batch, if they have their own, and in validation which members it is for."""
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    if not (isinstance(x, dict) and _EACH in x):
        return None, None

    def of(member: int) -> Nested:
        # A copy, since torch would give a view with gaps, which some of its functions refuse.
        own, *rest = keras.tree.map_structure(lambda array: ops.copy(array[:, member]), x[_EACH])
        if WHOLE in x:
            return keras.tree.map_structure(lambda a: ops.take(a, own, axis=0), x[WHOLE]), *rest
        return own, *rest

    return list(map(of, range(keras.tree.flatten(x[_EACH])[0].shape[1]))), x.get(_PRESENT)


@dataclasses.dataclass
class Selection:
    """What one member trains on.

    Attributes:
        order: Members with the same number have the same order.
        kept: Whether it trains on each example.
        draws: How often each example counts, under bagging.
    """

    order: int
    kept: np.ndarray
    draws: np.ndarray | None


class MemberBatches(Batches):
    """The training batches of one member, or with `member=None` of all.

    A pass is as long as the largest selection, so that all members take the same steps. The batch
    in which a smaller one ends is filled up with examples of weight 0, and then it begins again.
    """

    _last_pass: tuple[int, np.ndarray, np.ndarray | None] | None = None

    def __init__(self, data: Batches, selections: Sequence[Selection], member: int | None) -> None:
        super().__init__(data.arrays, data.batch_size, data.seed, data.drop_remainder, data.shuffle)
        sizes = [int(selection.kept.sum()) for selection in selections]
        self.size, self._uneven, self._joint = max(sizes), len(set(sizes)) > 1, member is None
        self._check_size()
        self._selections = selections if member is None else [selections[member]]
        # For `Resume` to compare.
        self.selections = [vars(selection) for selection in self._selections]
        self.folds_left_out = [
            f"a fold of {(~each.kept).sum()} examples (checksum {zlib.crc32(each.kept.tobytes())})"
            for each in self._selections
            if not each.kept.all()
        ]

    def view(
        self, model: keras.Model, reading: Reading, steps: int | None, class_weight: Any = None
    ) -> tuple[Data, int | None]:
        x, *rest = self.arrays
        if not (self._joint and backend.gathers_in_step(model, x)):
            return super().view(model, reading, steps, class_weight)
        numbers = copy.copy(self)
        numbers.arrays = (np.arange(len(self._selections[0].kept), dtype="int32"), *rest)
        data, steps = Batches.view(numbers, model, reading, steps, class_weight)
        return backend.with_whole(data, to_arrays(x)), steps

    def _bytes(self) -> int:
        return super()._bytes() * len(self._selections)

    def _take(self, number: int, first: int, count: int) -> Nested:
        if (known := self._last_pass) is None or known[0] != number:
            rows, weights = zip(*(self._pass(s, number) for s in self._selections), strict=True)
            known = self._last_pass = number, self._together(rows), self._together(weights)
        part = slice(first * self.batch_size, (first + count) * self.batch_size)
        batch = take(self.arrays, known[1][part])
        if known[2] is not None and len(batch) > 1:
            x, y, given = keras.utils.unpack_x_y_sample_weight(batch)
            batch = x, y, weighted(given, known[2][part])
        return ({_EACH: batch},) if self._joint else batch

    def _together(self, each: Sequence[Any]) -> Any:
        return np.stack(each, axis=1) if self._joint and each[0] is not None else each[0]

    def _pass(self, selection: Selection, number: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The member's examples in one pass, and their weights if they need any."""
        total = len(selection.kept)
        key = [self.seed, number, *[selection.order] * bool(selection.order)]
        order = permutation(key, total) if self.shuffle else np.arange(total)
        order = order[selection.kept[order]]
        rows, weights = np.resize(order, self.size), np.ones(self.size, "float32")
        if real := len(order) % self.batch_size:
            start = len(order) - real
            last = weights[start : start + self.batch_size]
            last[:real], last[real:] = len(last) / real, 0  # The loss is a mean over the real ones.
        if selection.draws is not None:
            return rows, weights * selection.draws[rows]
        return rows, weights if self._uneven else None


class LeftOutBatches(FromArrays):
    """For all members at once, the batches of the examples that each has left out.

    Metrics must count each example once, so nothing is filled up. Members whose batches differ in
    size take turns, and each batch tells which members it is for.
    """

    def __init__(self, arrays: Nested, rows: Sequence[np.ndarray], batch_size: int) -> None:
        super().__init__()
        self._arrays, self._steps = arrays, []
        for start in range(0, max(map(len, rows)), batch_size):
            parts = [own[start : start + batch_size] for own in rows]
            self._steps += [(parts, size) for size in sorted(set(map(len, parts)) - {0})[::-1]]

    def settings(self) -> Nested:
        return self._arrays, self._steps[:1]

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Nested:
        parts, size = self._steps[index]
        present = [len(part) == size for part in parts]
        filler = parts[present.index(True)]
        rows = [part if len(part) == size else filler for part in parts]
        each = take(self._arrays, np.stack(rows, axis=1))
        return ({_EACH: each, _PRESENT: np.tile(np.array(present, "float32"), (size, 1))},)
