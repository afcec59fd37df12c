"""Which examples each member leaves out."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from kerasx._util import _checks
from kerasx._util._types import Nested
from kerasx._util._variables import as_array
from kerasx.data.arrays import permutation, to_arrays

_ROWS_AT_ONCE, _ROWS_SAMPLED = 4096, 1024
_BY_CHANCE = 0.01  # The share of rows whose checksums may be those of other rows.
T = TypeVar("T")


class Folds:
    """Member `i` leaves out fold `i % count`.

    Attributes:
        count: How many folds there are.
        of_example: The fold of each training example, once they are made.
        checksum: Of the training inputs, to recognize them later.
        sample: The `row_checksums` of the inputs, to recognize them in any order or form. A file of
            an earlier release has those of evenly spaced rows only.
        earlier: The checksums and the folds of the rows of any earlier training, as two rows.
        are_given: Whether the user chose each example's fold.
        used: Whether members may have been trained on these folds.
    """

    def __init__(self, given: bool | int, members: int, seed: int) -> None:
        self.count = members if given is True else _checks.integer("folds", given, at_least=2)
        if members < 2 or members % self.count:
            rule = f"True with two or more members, or a divisor of their number, {members}"
            _checks.refuse("folds", rule, given)
        self.seed, self.checksum, self.used = seed, 0, False
        self.sample = np.zeros(0, "uint32")
        self.of_example: np.ndarray | None = None
        self.are_given, self.earlier = False, np.zeros((2, 0), "uint32")
        self._remake: Callable[[int], np.ndarray] | None = None

    def make(
        self, x: Nested, stratify: Any = None, groups: Any = None, given: Any = None
    ) -> np.ndarray:
        size, remake = _size(x), None
        if given is not None:
            if stratify is not None or groups is not None:
                _checks.refuse("folds", "None with `stratify` or `groups`", given)
            made = _numbered("folds", given, size).astype("int32")
            if made.max() + 1 != self.count:
                rule = f"made of {self.count} different numbers, one for each fold of the ensemble"
                _checks.refuse("folds", rule, np.unique(as_array(given)))
        else:
            classes = (
                np.zeros(size, int) if stratify is None else _numbered("stratify", stratify, size)
            )
            groups = np.arange(size) if groups is None else _numbered("groups", groups, size)
            remake = functools.partial(_drawn, classes, groups, self.count)
            made = remake(self.seed)
        rows = row_checksums(x)
        before = self.finder()(rows) if self.used else made
        if ((before >= 0) & (before != made)).sum() > _BY_CHANCE * min(size, len(self.sample)):
            raise ValueError(
                "The members were trained on other folds, and have seen examples that they would "
                "now leave out. Make a new ensemble, or pass `folds` to keep each example's fold."
            )
        if self.used:
            self.earlier = np.unique(self._known(), axis=1)
        self.of_example, self.checksum, self.sample = made, _checksum(x), rows
        self._remake, self.are_given = remake, given is not None
        return made.copy()

    def follow_seed(self, seed: int) -> None:
        """Takes the seed of a saved run, and makes the folds that it gave."""
        self.seed = seed
        if self._remake is not None and not self.used:
            self.of_example = self._remake(seed)

    def finder(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function from `row_checksums` to their folds: -1 for a new row, or one in several."""
        if self.of_example is None or not len(self.sample):
            return lambda rows: np.full(len(rows), -1)
        rows, folds = self._known()
        folds = folds.astype(int)
        known, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
        found = folds[first]
        found[inverse[folds != found[inverse]]] = -1

        def find(rows: np.ndarray) -> np.ndarray:
            places = np.searchsorted(known, rows).clip(max=len(known) - 1)
            return np.where(known[places] == rows, found[places], -1)

        return find

    def check_recognized(self, recognized: int, size: int) -> None:
        """Raises if `size` rows, of which `finder` knew some, hold training rows that it missed."""
        if recognized * (self._spacing() - 1) > size / 10:
            raise ValueError(
                "`x` holds training examples, which the members have seen. This ensemble's file "
                "can tell their folds only if you give those arrays whole and in their order."
            )

    def _known(self) -> np.ndarray:
        """The checksums and the folds of all rows that members may have been trained on."""
        assert self.of_example is not None
        folds = self.of_example[:: self._spacing()][: len(self.sample)]
        return np.hstack([self.earlier, np.array([self.sample, folds], "uint32")])

    def _spacing(self) -> int:
        size = 0 if self.of_example is None else len(self.of_example)
        return 1 if len(self.sample) == size else size // _ROWS_SAMPLED + 1

    def is_for(self, x: Nested) -> bool:
        """Whether `x` is what the folds were made of."""
        made = self.of_example
        return made is not None and len(made) == _size(x) and self.checksum == _checksum(x)

    def check(self, x: Nested) -> None:
        if self.of_example is None:
            raise ValueError("The ensemble has no folds yet. Train it, or call `make_folds`.")
        if not self.is_for(x):
            raise ValueError(
                f"`x` must be the {len(self.of_example)} examples that the folds were made of, in "
                f"the same order. Received {_size(x)} that are not. For other examples, call "
                "`make_folds` first."
            )

    def left_out(self, member: int) -> np.ndarray:
        """For each example, whether the member never trains on it."""
        assert self.of_example is not None
        return self.of_example == member % self.count

    def parts(self, per_member: Sequence[T]) -> Iterator[tuple[np.ndarray, Sequence[T]]]:
        """Each fold's rows, with the entries of `per_member` for the members that leave it out."""
        for fold in range(self.count):
            yield np.flatnonzero(self.left_out(fold)), per_member[fold :: self.count]


def _drawn(classes: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Random folds that keep groups together, and share out each class evenly."""
    if groups.max() + 1 < count:
        raise ValueError(
            f"{count} folds need at least as many examples or groups. There are {groups.max() + 1}."
        )
    order = permutation([seed, 2**32 - 1], groups.max() + 1)  # No epoch's order.
    if len(order) < len(groups):
        return _by_group(groups, classes, order, count)
    made = np.empty(len(groups), "int32")
    made[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(groups)) % count
    return made


def _by_group(groups: np.ndarray, classes: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Largest group first, each goes to the fold that has least of the group's classes."""
    sizes, totals = np.bincount(groups), np.bincount(classes)
    classes_of = np.split(classes[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    held, filled = np.zeros((count, len(totals))), np.zeros(count, int)
    folds = np.empty(len(sizes), "int32")
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        own, counts = np.unique(classes_of[group], return_counts=True)
        share = counts / totals[own]
        fold = folds[group] = np.lexsort((filled, held[:, own] @ share))[0]
        held[fold, own] += share
        filled[fold] += sizes[group]
    return folds[groups]


def _numbered(name: str, labels: Any, size: int) -> np.ndarray:
    """The same number, from 0, for examples with the same label or row of labels."""
    array = as_array(labels)
    fractions = array.dtype.kind == "f" and (array != np.round(array)).any()
    if array.ndim not in (1, 2) or len(array) != size or fractions:
        _checks.refuse(name, f"{size} whole numbers, names or one-hot rows, one an example", labels)
    array = array.astype(str) if array.dtype.hasobject else array
    return np.unique(array, axis=0, return_inverse=True)[1].reshape(size)


def _size(x: Nested) -> int:
    return len(keras.tree.flatten(x)[0])


def row_checksums(x: Nested) -> np.ndarray:
    found = np.zeros(_size(x), "uint32")
    for array in keras.tree.flatten(x):
        for start in range(0, len(found), _ROWS_AT_ONCE):
            rows, so_far = _comparable(array[start : start + _ROWS_AT_ONCE]), found[start:]
            each = [ascii(row).encode() for row in rows] if isinstance(rows, list) else rows
            so_far[: len(each)] = list(map(zlib.crc32, each, so_far[: len(each)].tolist()))
    return found


def _checksum(x: Nested) -> int:
    """Saved ensembles hold this checksum, so the way it is computed must not change."""
    found = 0
    for array in keras.tree.flatten(x):
        for start in range(0, len(array), _ROWS_AT_ONCE):
            rows = _comparable(array[start : start + _ROWS_AT_ONCE])
            found = zlib.crc32(ascii(rows).encode() if isinstance(rows, list) else rows, found)
    return found


def _comparable(array: Any) -> Any:
    """The same rows, whatever type of array or number holds them. Text comes as a list."""
    rows = to_arrays(array)
    if rows.dtype.kind in "OSU":
        return rows.tolist()
    return np.ascontiguousarray(rows, "<f4").reshape(len(rows), -1)
