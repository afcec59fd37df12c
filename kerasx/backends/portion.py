"""What the training loop hands to one call of a train function."""

import itertools
from collections.abc import Iterator
from typing import Any

from kerasx._util._types import Nested

# The most steps in a call, where the user leaves their number to kerasx.
MOST_STEPS = 256


class Portion:
    """The next `count` batches of an iterator, or as many as it has left.

    Attributes:
        full_count: The `steps_per_execution` that the train function was made for.
        is_paced: Whether `count` follows the clock. The function must then be one that
            `takes_any_count`, and must give the same bits however the batches are grouped.
        batches: Those that `read` has fetched. TensorFlow's functions fetch their own.
        taken: How many batches the iterator has given, once that is known.
        must_count: Whether `taken` must be right if the data ends. Keras's train function on
            TensorFlow does not tell, and is otherwise taken to have had a whole call.
    """

    def __init__(
        self, iterator: Iterator[Any], count: int, steps: int, is_paced: bool = False
    ) -> None:
        self.iterator, self.count, self.full_count = iterator, count, steps
        self.is_paced = is_paced
        self.batches: list[Nested] = []
        self.taken: int | None = None
        self.must_count = False

    def read_if_possible(self) -> None:
        """Reads the batches now, unless only the train function can."""
        self.read()

    def single(self, batch: Nested) -> "Portion":
        """A portion that runs one of the batches that this one has read. It serves one call."""
        one = type(self)(self.iterator, 1, self.full_count, self.is_paced)
        one.batches, one.taken = [batch], 1
        return one

    def read(self) -> list[Nested]:
        if self.taken is None:
            self.batches = list(itertools.islice(self.iterator, self.count))
            self.taken = len(self.batches)
        return self.batches
