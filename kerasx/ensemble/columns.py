"""Holds DataFrames to the columns that an ensemble was trained on, as scikit-learn does."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from kerasx._util._types import Arguments, Function, Nested
from kerasx.data import frames
from kerasx.data.batching import Batches
from kerasx.loop.arguments import named_arguments


class Columns:
    """Checks the pandas data that `members` are given.

    Attributes:
        names: The columns of each DataFrame in the training data, by its place, such as `x`.
    """

    def __init__(self, members: Sequence[keras.Model]) -> None:
        self.members = members
        self.names: dict[str, list[str]] = {}

    def check(self, *data: Nested) -> None:
        """Checks `x, y, sample_weight`, or as many of these as the caller will read."""
        for place, frame in (found := _frames(data)).items():
            known = self.names.get(place, frame.columns)
            if frame.columns and frame.columns != known:
                raise ValueError(
                    f"`{place}` must have the columns that the ensemble was trained on, in the "
                    f"same order. {_difference(known, frame.columns)} To read the columns by "
                    'position, pass `.to_numpy("float32")`.'
                )
        for member in self.members:
            frames.check_text(found, member)

    def check_call(self, method: Function, args: Any, kwargs: Arguments) -> None:
        """Checks the arguments of a call of one of `keras.Model`'s methods."""
        self.check(*map(named_arguments(method, args, kwargs).get, frames.PARTS))

    def check_packed(self, data: Nested) -> None:
        """Checks a dataset or a tuple, as `validation_data` is given."""
        self.check(*(data if isinstance(data, tuple | list) else (data, None, None)))

    @contextlib.contextmanager
    def training(self, arguments: Arguments) -> Iterator[None]:
        """Checks the arguments of a `fit`, and keeps the names of its columns unless it fails."""
        data, before = [arguments.get(name) for name in frames.PARTS], self.names
        self.check(*data)
        self.names = before | {k: v.columns for k, v in _frames(data).items() if v.columns}
        try:
            self.check_packed(arguments.get("validation_data"))
            yield
        except Exception:  # The columns may be what is wrong.
            self.names = before
            raise


def _frames(data: Sequence[Nested]) -> dict[str, frames.Frame]:
    if not (data and isinstance(data[0], Batches)):
        return frames.described(data)
    return {k: v for k, v in data[0].frames.items() if len(data) > 1 or v.part == "x"}


def _difference(known: list[str], given: list[str]) -> str:
    missing, new = [x for x in known if x not in given], [x for x in given if x not in known]
    if missing or new:
        return f"Missing: {missing!r:.200}. New: {new!r:.200}."
    return f"Expected {known!r:.200}. Received {given!r:.200}."
