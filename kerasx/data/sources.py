"""What each kind of data can do to get back to a position.

A *mark* is a source's own state after some batches, such as that of a Grain iterator.

If another kind of data can return to a position faster than by reading, add a `Source` for it.
"""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasx._keras import iterators, pipelines
from kerasx._util import _constants, _walk
from kerasx._util._types import Arguments, Data, Nested
from kerasx.backends import backend
from kerasx.data.batching import Batches, FromArrays
from kerasx.data.feed import Feed
from kerasx.data.marks import as_text, from_text
from kerasx.runs import contents
from kerasx.state.inventory import Stateful

_MOST_STATE_BYTES = 2**28
_MOST_AHEAD = 2**14
_HOOKS = ("on_epoch_begin", "on_epoch_end")
_HAVE_COMPLETE_STATE = {"builtins.NoneType", "torch.SequentialSampler"} | {
    f"torchdata.{name}" for name in ("BatchSampler", "RandomSampler", "StatefulDataLoader")
}
# Begins a pass by calling its argument, and moves that pass to a mark.
Seek = Callable[[Callable[[], None]], None]


def of(arguments: Arguments) -> "Source":
    """The source of the training data among the arguments of `fit`."""
    data = arguments["x"]
    packages = {cls.__module__.partition(".")[0] for cls in type(data).__mro__}
    if inspect.isgenerator(data):
        return Generator(data)
    if "grain" in packages:
        return Grain(data)
    if "torch" in packages and hasattr(data, "sampler"):
        return StatefulLoader(data) if hasattr(data, "load_state_dict") else Loader(data)
    if "tensorflow" in packages and hasattr(data, "element_spec"):
        return Pipeline(data)
    if isinstance(data, Batches):
        return Stream(data) if (arguments["steps_per_epoch"] or 0) > 0 else Source(data)
    if hasattr(keras.tree.flatten(data)[0], "shape"):
        return Arrays(data, arguments["shuffle"])
    return Source(data)


def of_data(data: Data, steps: int | None = None) -> "Source":
    """The source of data that is read in its own order, such as that of validation."""
    return of({"x": data, "shuffle": False, "steps_per_epoch": steps})


def is_loader(data: Data) -> bool:
    """Whether reading `data` runs other code than Keras's and kerasx's, and so may hang."""
    return contents.is_dataset(data) and not isinstance(data, FromArrays)


def has_hooks(data: Data) -> bool:
    """Whether a user's dataset may keep an order that it makes between epochs, and cannot save."""
    stock = keras.utils.PyDataset
    if not isinstance(data, stock) or not _walk.is_users(data) or isinstance(data, Stateful):
        return False
    return any(getattr(type(data), name) is not getattr(stock, name) for name in _HOOKS)


def validation_doubt(data: Data, steps: int | None) -> str | None:
    """Validation data has no position: it starts over in a resumed run."""
    if inspect.isgenerator(data):
        return "`validation_data` is a generator, which will start over"
    source = of_data(data, steps) if steps and data is not None else None
    if source and (has_hooks(data) or (isinstance(source, Pipeline) and source.has_moved_on(1))):
        return "`validation_steps` takes a part of shuffled `validation_data`. Do not shuffle that"
    return None


class Source:
    """Data whose passes do not depend on each other. A position in one is found by reading.

    Attributes:
        data: What Keras is to read.
        restarts: False if a pass depends on all reading before it.
        reshuffles: Whether each new iterator takes the next of a series of seeds.
    """

    restarts, reshuffles = True, False

    def __init__(self, data: Data) -> None:
        self.data = data

    def doubt(self, feed: Feed) -> str | None:
        """Why its order cannot be reproduced, if that is known."""
        has_workers = getattr(iterators.adapter(feed.iterator), "enqueuer", None) is not None
        if (
            has_workers
            and feed.epoch_length
            and feed.pass_length
            and feed.epoch_length < feed.pass_length
        ):
            return "Keras restarts a PyDataset's workers in each epoch. Leave out `steps_per_epoch`"
        return None

    def has_moved_on(self, count: int) -> bool:
        """Whether, once read, it can no longer give what follows `count` batches of a pass."""
        return not self.restarts

    def batch_size(self, feed: Feed) -> int | None:
        """The examples in a full batch, if that can be told without reading one."""
        size = getattr(self.data, "batch_size", None)
        return int(size) if isinstance(size, int | np.integer) else None

    def examples(self, count: int) -> int | None:
        """Those in the first `count` batches of this pass, if it counts them."""
        return None

    def mark(self, feed: Feed, count: int) -> Any:
        """The source's own state after `count` batches of this pass, or None."""
        return None

    def seeker(self, feed: Feed, mark: Any, count: int) -> Seek | None:
        """How to go to a mark without reading, or None if that would not be exact or fails."""
        return None

    def checksum(self, count: int) -> int | None:
        """That of the last of `count` batches that have been read, if it is known."""
        return None

    def forget(self, count: int) -> None:
        """No mark before `count` batches will be asked for."""


class Stream(Source):
    """`Batches` with `steps_per_epoch`, whose epochs run on through the passes over the data."""

    def place(self, feed: Feed, epoch: int, batches: int) -> tuple[int, int]:
        """After `batches` of `epoch`: the finished passes, and the examples since."""
        steps = feed.pass_length or 0
        total = epoch * steps + min(batches, steps) + feed.reading.shift
        passes, count = divmod(total, self._in_pass())
        return passes, count * self.data.batch_size

    def move(self, feed: Feed, epoch: int, batches: int, place: tuple[int, int]) -> int:
        """Makes `place` come after `batches` of `epoch`. Returns the rows that it is into one."""
        steps, (count, rows) = feed.pass_length or 0, divmod(place[1], self.data.batch_size)
        if count >= self._in_pass():
            count, rows = self._in_pass(), 0
        feed.reading.shift = (
            place[0] * self._in_pass() + count - epoch * steps - min(batches, steps)
        )
        return rows

    def _in_pass(self) -> int:
        size, batch_size = self.data.size, self.data.batch_size
        return int(size // batch_size if self.data.drop_remainder else -(-size // batch_size))


class Arrays(Source):
    def __init__(self, data: Data, shuffle: bool | str) -> None:
        super().__init__(data)
        self._shuffle = shuffle

    def doubt(self, feed: Feed) -> str | None:
        # On the other backends, older releases draw from a generator that is kept.
        is_unseeded = self._shuffle and iterators.shuffles(feed.iterator) is None
        if is_unseeded and keras.backend.backend() == "tensorflow":
            return (
                f"Keras {keras.__version__} shuffles arrays with no seed. Use `kerasx.data.batches`"
            )
        return None

    def batch_size(self, feed: Feed) -> int | None:
        return int(iterators.adapter(feed.iterator).batch_size)


class Loader(Source):
    """A torch `DataLoader`, whose workers are seeded from torch's generator at each pass."""

    def doubt(self, feed: Feed) -> str | None:
        if self.data.persistent_workers:
            return "persistent workers keep random state of their own. Turn them off"
        if not getattr(self.data, "in_order", True):
            return "the DataLoader has in_order=False"
        return None

    def batch_size(self, feed: Feed) -> int | None:
        return Source(self.data.batch_sampler).batch_size(feed)


class Pipeline(Source):
    """A `tf.data` dataset. Its shuffles take their next seed with each new iterator."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._facts = pipelines.inspect(data)
        self.restarts, self._saves = not self._facts.draws_on, not self._facts.is_opaque
        self.reshuffles = self._facts.shuffles

    def doubt(self, feed: Feed) -> str | None:
        return self._facts.doubt

    def batch_size(self, feed: Feed) -> int | None:
        return self._facts.batch_size

    def has_moved_on(self, count: int) -> bool:
        return self._facts.draws_on or (self._facts.shuffles and count > 0)

    def mark(self, feed: Feed, count: int) -> Any:
        if (
            not self._saves or feed.pass_length
        ):  # Reading a part of one pass beats a shuffle buffer.
            return None
        # A shuffle that has run out is not saved, and would lose count of its seeds.
        may_run_out = self.restarts and not self._facts.is_endless
        if self._facts.shuffles and (may_run_out or not feed.epoch_length):
            return None
        state = backend.iterator_state(feed.current_pass)
        self._saves = state is not None and sum(x.nbytes for x in state) <= _MOST_STATE_BYTES
        return state

    def seeker(self, feed: Feed, mark: Any, count: int) -> Seek | None:
        def seek(begin: Callable[[], None]) -> None:
            begin()
            backend.set_iterator_state(feed.current_pass, mark)

        is_plain = keras.backend.backend() == "tensorflow" and not backend.distributes_data(
            feed.model
        )
        return seek if is_plain and not self._facts.is_opaque else None


class _Watched(Source):
    """Data that is read through Python. Keras reads ahead, so each batch leaves a note."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._notes: dict[int, tuple[int, Any]] = {}  # A checksum and a state, by count.
        self._first_rows: int | None = None

    def batch_size(self, feed: Feed) -> int | None:
        return self._first_rows  # Keras has looked at the first batch.

    def mark(self, feed: Feed, count: int) -> Any:
        return as_text(self._notes.get(count, (None, None))[1])

    def checksum(self, count: int) -> int | None:
        return self._notes.get(count, (None, None))[0]

    def forget(self, count: int) -> None:
        for old in [old for old in list(self._notes) if old < count]:
            del self._notes[old]

    def _watching(
        self, batches: Iterable[Nested], state: Callable[[], Any], count: int = 0
    ) -> Iterator[Nested]:
        self._notes = notes = {}
        for number, batch in enumerate(batches, count + 1):
            if number == 1 and self._first_rows is None:
                self._first_rows = _rows(batch)
            notes[number] = _checksum(batch), state()
            notes.pop(number - _MOST_AHEAD, None)  # Nobody calls `forget` during a long skip.
            yield batch


class Generator(_Watched):
    """It has one pass, which is read again from its start."""

    restarts = False

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._examples = 0
        self.data = self._watching(self._counting(data), lambda: self._examples)

    def examples(self, count: int) -> int | None:
        return self._notes.get(count, (None, None))[1] if count else 0

    def mark(self, feed: Feed, count: int) -> Any:
        return None

    def _counting(self, batches: Iterable[Nested]) -> Iterator[Nested]:
        for batch in batches:
            self._examples += _rows(batch) or 0
            yield batch


class Grain(_Watched):
    def __init__(self, data: Data) -> None:
        from kerasx.data.grain import Dataset  # Grain is the user's, and may be missing.

        super().__init__(data)
        self._original, self.data = data, Dataset(self._read)
        self._next_start: tuple[Any, int] | None = None

    def seeker(self, feed: Feed, mark: Any, count: int) -> Seek | None:
        iterator = iter(self._original)
        try:
            iterator.set_state(from_text(mark))
        except Exception:  # Its `DataLoader` wants the same workers, and the same `repr` of all.
            return None

        def seek(begin: Callable[[], None]) -> None:
            self._next_start = iterator, count
            begin()

        return seek

    def _read(self) -> Iterator[Nested]:
        (iterator, count), self._next_start = self._next_start or (iter(self._original), 0), None
        return self._watching(iterator, iterator.get_state, count)


class StatefulLoader(Loader):
    """torchdata's `StatefulDataLoader`. Its state is used only where it is known to be complete.

    It lacks the random state of workers and of torch's samplers, and a stream's state may lack its
    shuffle buffer.
    """

    def mark(self, feed: Feed, count: int) -> Any:
        # The loader's own method tells of its latest iterator, which may be the validation's.
        has_state = hasattr(feed.current_pass, "state_dict") and not feed.is_cut_short
        iterator: Any = feed.current_pass
        return as_text(iterator.state_dict()) if has_state and self._is_complete() else None

    def seeker(self, feed: Feed, mark: Any, count: int) -> Seek | None:
        def seek(begin: Callable[[], None]) -> None:
            self.data.load_state_dict(from_text(mark))
            self.data.state_dict()  # Makes the iterator now, while its draws are yet to be undone.
            begin()

        return seek if self._is_complete() and not backend.reads_ahead() else None

    def _is_complete(self) -> bool:
        parts = self.data, self.data.sampler, self.data.batch_sampler
        names = {f"{type(x).__module__.partition('.')[0]}.{type(x).__name__}" for x in parts}
        return not self.data.num_workers and names <= _HAVE_COMPLETE_STATE


def _rows(batch: Nested) -> int | None:
    shapes: Iterator[Any] = (getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(batch))
    return next((int(shape[0]) for shape in shapes if len(shape)), None)


def _checksum(batch: Nested) -> int:
    """A checksum of only a few numbers of each array, so that it costs next to nothing."""
    found = 0
    for leaf in keras.tree.flatten(batch):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            found = zlib.crc32(_constants.to_bytes(leaf.flat[:: leaf.size // 61 + 1]), found)
    return found
