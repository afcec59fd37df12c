"""What the training loop hands to one call of a train function."""

import itertools
from collections.abc import Iterator
from typing import Any

from kerasx._util._types import Nested


class Portion:
    """The next `count` batches of an iterator, or as many as it has left.

    Attributes:
        steps: The `steps_per_execution` that the train function was made for, at least `count`.
        batches: Those that `read` has fetched. TensorFlow's functions fetch their own.
        taken: How many batches the iterator has given, once that is known.
    """

    def __init__(self, iterator: Iterator[Any], count: int, steps: int) -> None:
        self.iterator, self.count, self.steps = iterator, count, steps
        self.batches: list[Nested] = []
        self.taken: int | None = None

    def read(self) -> list[Nested]:
        if self.taken is None:
            self.batches = list(itertools.islice(self.iterator, self.count))
            self.taken = len(self.batches)
        return self.batches
