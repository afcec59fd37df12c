"""A feed whose position is saved and restored, as a part of the inventory.

A position is the start of a pass over the data, with what decided that pass's order, and how much
of it has been read. A resumed run begins the same pass and reads on without training, unless the
source has a state of its own.

A checkpoint holds the position under "data". Its main keys are:

- "passes": the finished passes. "epochs", "count": this pass's finished epochs, and their batches.
- "start": the random state at the start of this pass. "hooks": that of each call of a dataset's own
  epoch hooks. "seed": on TensorFlow, the seed of shuffled arrays.
- "batch_size", "pass_length": if they are known. "lead": what to subtract from the checkpoint's
  "batches" after a change of the batch size.
- "mark": the source's own state. "last_batch": a checksum of the last batch.
- "is_cut_short": whether a signal has cut a read short.
"""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import keras

from kerasx._keras import iterators
from kerasx._util._types import Arguments, State
from kerasx.backends import backend
from kerasx.data import rebatching, sources
from kerasx.data.batching import Reading
from kerasx.data.feed import Feed
from kerasx.data.randomness import Randomness
from kerasx.runs.encoding import Journal
from kerasx.runs.migrations import KERAS_ORDER
from kerasx.state import learned
from kerasx.state.inventory import RANDOM

# Data that a fit of this process has read. It has moved on by itself, and cannot go back.
_already_read = weakref.WeakValueDictionary[int, Any]()


class ResumableFeed(Feed):
    """Notes, as it reads, what a later process needs to get the same batches.

    Attributes:
        resume_at: How many batches of the coming epoch a checkpoint has trained on.
        is_verbose: Whether to show the progress of skipping them.
        on_skip: Called for each batch that is skipped.
    """

    def __init__(
        self, model: keras.Model, arguments: Arguments, reading: Reading, original: Arguments
    ) -> None:
        """`original` has the arguments as the user gave them, and `arguments` those to read."""
        data = self._original = original["x"]
        self._source = sources.of(original)
        if self._source.data is not data:
            arguments = type(arguments)(arguments | {"x": self._source.data})
        self._randomness = Randomness(model, data)
        before = self._randomness.get_state() if isinstance(self._source, sources.Grain) else {}
        super().__init__(model, arguments, reading)
        # Keras has now read Grain's first batches.
        self._draws = bool(before) and not learned.is_same(before, self._randomness.get_state())
        self.may_wait = sources.is_loader(data)
        self.resume_at, self.is_verbose = 0, False
        self.on_skip: Callable[[], object] = lambda: None
        self._is_fresh = _already_read.get(id(data)) is not data
        self._passes = 0  # The passes before this one.
        self._epochs = self._earlier = 0  # This pass's finished epochs, and their batches.
        self._start: State | None = None
        # The generators as they were when this pass was begun early, if it was.
        self._early_random: State | None = None
        self._hook_draws, self._hook_calls = Journal(), 0
        self._saved: State | None = None
        self._rows_done = 0  # Those of the next batch that were in earlier ones of another size.

    def doubt(self) -> str | None:
        """Why the order of the data cannot be reproduced, if that is known."""
        return self._source.doubt(self)

    def get_state(self) -> State:
        if self._saved is not None:  # No epoch has begun since.
            return self._saved
        count = self._trained()
        examples = self._source.examples(count)
        return {
            "passes": self._passes,
            "epochs": self._epochs,
            "count": self._earlier,
            "rows": self._rows_done,
            "examples": None if examples is None else examples + self._rows_done,
            "lead": self.lead * self.is_in_epoch,
            "steps": rebatching.steps_per_epoch(self, self._source),
            "batch_size": self._source.batch_size(self),
            "pass_length": self.pass_length,
            "stream": self._place_in_stream(),
            "start": self._start,
            "ahead": self._early_random,
            "hooks": self._hook_draws,
            "seed": self.seed,
            "source": type(self._source).__name__,
            "mark": self._source.mark(self, count) if count else None,
            "last_batch": self._source.checksum(count),
            "is_cut_short": self.is_cut_short,
        }

    def set_state(self, state: State) -> None:
        self._saved = state

    def assume(self, epochs: int) -> None:
        """Takes the position after `epochs` whole epochs, for a checkpoint that has none."""
        state = self.get_state() | {"seed": KERAS_ORDER}
        if not self._source.restarts or (self.epoch_length and not self.pass_length):
            state |= {"epochs": epochs, "count": epochs * (self.epoch_length or 0)}
        elif not self.epoch_length:
            state |= {"passes": epochs}
        self._saved = state

    def begin_epoch(self, epoch: int) -> None:
        saved, self._saved, self.lead = self._saved, None, 0
        with contextlib.suppress(TypeError):  # Not all data can be weakly referred to.
            _already_read[id(self._original)] = self._original
        if saved is not None:
            self._go_to(saved, epoch)
        else:
            if self._start is None:
                random, shuffles = self._randomness.get_state(), iterators.shuffles(self.iterator)
                self._start = {"random": random, "shuffles": shuffles, "hooks": self._hook_calls}
            super().begin_epoch(epoch)
        if self._rows_done and self.left:
            self._shorten_next_batch()

    def place(self, saved: State, batches: int) -> rebatching.Place:
        return rebatching.place(self, self._source, saved, batches)

    def advance(self, portion: Any) -> None:
        super().advance(portion)
        self._source.forget(self._trained())

    def end_epoch(self, is_stopped: bool = False) -> None:
        self._epochs, self._earlier = self._epochs + 1, self._trained()
        if self._source.restarts and (not self.epoch_length or self._is_pass_over()):
            self._passes, self._epochs, self._earlier = self._passes + 1, 0, 0
            self._rows_done *= isinstance(self._source, sources.Stream)
            self._start = self._early_random = None
        super().end_epoch(is_stopped)

    def _skip_pass(self) -> None:
        """Makes the iterators of one whole pass, for data that takes a new seed with each."""
        self._open(0)
        self._next_uncounted()
        if self.pass_length and not self.epoch_length:
            self._open(0)
        self.current_pass = None

    def _trained(self) -> int:
        """The batches of this pass that have been trained on."""
        return self._earlier + self.batches * self.is_in_epoch

    def _go_to(self, saved: State, epoch: int) -> None:
        """Begins `epoch` at a saved position, and leaves the generators as the save has them."""
        source, now = self._source, self._randomness.get_state()
        count, self._rows_done, _, done = self.place(saved, self.resume_at)
        self.lead, self.resume_at = self.resume_at - done, done
        if isinstance(source, sources.Stream) and saved["stream"]:
            self._rows_done = source.move(self, epoch, self.resume_at, saved["stream"])
        shuffles = iterators.shuffles(self.iterator)
        is_same_kind = saved["source"] == type(source).__name__
        is_same_kind &= saved["batch_size"] in (None, source.batch_size(self))
        # The saved generators are then past the last batch, and only reading puts them right.
        is_ahead = backend.reads_ahead() or saved["is_cut_short"]
        seek = None
        if is_same_kind and saved["mark"] is not None and not (is_ahead and self._draws):
            seek = source.seeker(self, saved["mark"], count)
        has_moved_on = sources.has_hooks(self._original) or source.has_moved_on(count)
        if has_moved_on and not self._is_fresh:
            warnings.warn(_MOVED_ON, stacklevel=2)
        self._return_to_start(saved, now, opens_early=seek is None)
        first = self._randomness.get_state()
        if seek is not None:
            seek(lambda: Feed.begin_epoch(self, epoch))
            self.batches, self._in_pass = self.resume_at, count
        else:
            self._read_again(epoch, count)
            checksums = {saved["last_batch"], source.checksum(count)} - {None}
            if is_same_kind and self._is_fresh and len(checksums) > 1:
                warnings.warn(_OTHER_BATCHES, stacklevel=2)
        if self._epochs and self._source.restarts and self._in_pass:
            iterators.set_shuffles(self.iterator, shuffles)
        if count:
            last = self._randomness.get_state() if is_ahead else dict(first)
            if not backend.reads_ahead():  # The global ones were noted before the last read.
                last |= {name: first[name] for name in RANDOM}
            self._randomness.set_state(
                {name: now[name] for name in now if learned.is_same(first[name], last[name])}
            )

    def _return_to_start(self, saved: State, now: State, opens_early: bool) -> None:
        """Brings the data, and what it draws from, to the start of the saved pass."""
        self._passes, self._epochs, self._earlier = saved["passes"], saved["epochs"], saved["count"]
        if self._source.restarts and not self.epoch_length:  # `steps_per_epoch` may be gone.
            self._epochs = 0
        self._has_ended_a_pass = self._passes > 0
        if None not in (self.seed, saved["seed"]):
            self.seed = saved["seed"]
        self._hook_draws.replace(saved["hooks"])
        hooks, shuffles = len(self._hook_draws), iterators.shuffles(self.iterator)
        start = saved["start"] or {"random": now, "shuffles": shuffles, "hooks": hooks}
        if self._is_fresh:
            for _ in range(self._passes if self._source.reshuffles else 0):
                self._skip_pass()
            if sources.has_hooks(self._original):
                for name, _ in self._hook_draws[: start["hooks"]]:
                    self._repeat_draws(name, getattr(self._original, name))
        iterators.set_shuffles(self.iterator, start["shuffles"])
        self._start, self._hook_calls, self._early_random = start, start["hooks"], saved["ahead"]
        if self._early_random is not None and opens_early:
            self._randomness.set_state(self._early_random)
            self._open(0)
        self._randomness.set_state(start["random"])

    def _read_again(self, epoch: int, count: int) -> None:
        """Reads `count` batches: the earlier epochs of this pass, and the beginning of `epoch`."""
        is_spent = isinstance(self._source, sources.Generator) and not self._is_fresh
        advance, unread = self._showing_progress(count), count
        # Earlier epochs may have had another length, but did not end the pass if it restarts.
        most = self.pass_length - 1 if self.pass_length and self._source.restarts else math.inf
        for earlier in range(epoch if is_spent else epoch - self._epochs, epoch):
            Feed.begin_epoch(self, earlier)
            self._skip_batches(min(unread, most - self._in_pass), advance)
            unread -= self.batches
            Feed.end_epoch(self)
        Feed.begin_epoch(self, epoch)
        steps, self.epoch_length = self.epoch_length, None
        self._skip_batches(self.resume_at if is_spent else unread, advance)
        self.epoch_length, self.batches = steps, self.resume_at
        self._earlier = count - self.batches

    def _shorten_next_batch(self) -> None:
        """Leaves out its first rows. Where that cannot be done, they are trained on again."""
        rows, self._rows_done = self._rows_done, 0
        is_split = backend.distributes_data(self.model) and backend.workers(self.model).count > 1
        # The workers of a strategy may each read other files of a pipeline.
        if is_split and isinstance(self._source, sources.Pipeline):
            return
        while rows and (batch := self._next_uncounted()) is not None:
            rest, rows = rebatching.without_rows(self.model, batch, rows)
            if rest is None:
                self._in_pass, self._earlier = self._in_pass + 1, self._earlier + 1
                self.on_skip()
            else:
                self._first_batch = [rest]

    def _place_in_stream(self) -> tuple[int, int] | None:
        if not isinstance(self._source, sources.Stream):
            return None
        passes, examples = self._source.place(self, self.reading.epoch, self.batches)
        return passes, examples + self._rows_done

    def _skip_batches(self, count: float, advance: Callable[[], object]) -> None:
        while count > 0 and self.left and (skipped := self.skip()):
            if self._in_pass == 1:
                backend.trace_on(self.model, skipped[0])
            count -= 1
            advance()
            self.on_skip()

    def _showing_progress(self, count: int) -> Callable[[], object]:
        if not (self.is_verbose and count):
            return lambda: None
        print(f"Skipping {count} batches that have been trained on.", flush=True)
        bar, done = keras.utils.Progbar(count, unit_name="batch"), iter(range(1, count + 1))
        return lambda: bar.update(next(done, count))

    def _open_early(self) -> None:
        # A `DataLoader` draws when its iterator is made.
        if self.epoch_length and self._start is None and keras.backend.backend() == "torch":
            self._early_random = self._randomness.get_state()
        super()._open_early()

    def _call_hook(self, name: str) -> None:
        hook = getattr(self._adapter, name)
        if sources.has_hooks(self._original):
            self._repeat_draws(name, hook)
        else:
            hook()

    def _repeat_draws(self, name: str, hook: Callable[[], None]) -> None:
        """Calls a dataset's hook with the random state that it had in the saved run, if any."""
        index, self._hook_calls = self._hook_calls, self._hook_calls + 1
        if index < len(self._hook_draws):
            self._randomness.set_state(self._hook_draws[index][1])
            hook()
            return
        before = self._randomness.get_state()
        hook()
        after = self._randomness.get_state()
        drawn = {n: state for n, state in before.items() if not learned.is_same(state, after[n])}
        self._hook_draws.append([name, drawn])


_OTHER_BATCHES = (
    "The data gives other batches than in the saved run, so this run is valid but not exact. Seed "
    "what it draws from, and keep its number of workers."
)
_MOVED_ON = (
    "An earlier `fit` has read this data, which cannot go back, so this run is valid but not "
    "exact. Build the data anew for each `fit` that resumes."
)
