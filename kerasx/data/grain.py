"""A Grain dataset, to hand to Keras, whose batches come from a function."""

from collections.abc import Callable, Iterator
from typing import Any

import grain

from kerasx._util._types import Nested


class Dataset(grain.IterDataset):
    def __init__(self, read: Callable[[], Iterator[Nested]]) -> None:
        super().__init__()
        self._read = read

    def __iter__(self) -> Any:
        return _Iterator(self._read())


class _Iterator(grain.DatasetIterator):
    def __init__(self, batches: Iterator[Nested]) -> None:
        super().__init__()
        self._batches = batches

    def __next__(self) -> Nested:
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        return {}  # Keras keeps none, and the function's owner has the true one.

    def set_state(self, state: dict[str, Any]) -> None:
        pass
