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
        self._error: Exception | None = None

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
            self.batches = list(self._fetching())
            self.taken = len(self.batches)
        return self.batches

    def raise_if_failed(self) -> None:
        """Raises an error of the data that has waited for the batches before it to be run."""
        if self._error is not None:
            raise self._error

    def _fetching(self) -> Iterator[Nested]:
        has_begun = False
        try:
            for batch in itertools.islice(self.iterator, self.count):
                has_begun = True
                yield batch
        except Exception as error:
            if not (self.is_paced and has_begun):
                raise
            self._error = error
