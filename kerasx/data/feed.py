"""Gives the training loop its batches, and counts them.

A *pass* is one reading of the data from its start. Without `steps_per_epoch` it is an epoch, and
with it an epoch goes on where the last one stopped.

Beginning a pass may draw random numbers or advance a shuffle, and a dataset may shuffle itself in
its hooks. So passes begin, and hooks are called, at the same moments as in Keras's loop.
That includes iterators that Keras makes and never reads: a new `DataLoader` iterator draws from the
generator that an unseeded `Dropout` uses, and a new `tf.data` iterator takes the next shuffle.

On TensorFlow, Keras shuffles arrays in one and the same order in every epoch, so there the feed
gives Keras's adapter a new seed for each pass. On JAX and torch the order stays Keras's.
"""

import contextlib
import math
import warnings
import zlib
from collections.abc import Callable, Iterator

import keras

from kerasx._keras import fit as private
from kerasx._keras import iterators
from kerasx._keras.seeds import default_seed
from kerasx._util._types import Arguments, Context, Nested
from kerasx.backends import backend
from kerasx.backends.portion import Portion
from kerasx.data.arrays import is_arrays
from kerasx.data.batching import Reading
from kerasx.data.randomness import Randomness
from kerasx.runs.migrations import KERAS_ORDER

_ARGUMENTS = ("x", "y", "sample_weight", "batch_size", "steps_per_epoch", "shuffle", "class_weight")
_TORCH = keras.backend.backend() == "torch"


class Feed:
    """The training data of one `fit`.

    Attributes:
        iterator: Keras's epoch iterator, which converts the data and builds the model.
        unit: The model's `steps_per_execution`. Calls begin at its multiples, and as in Keras,
            `steps_per_epoch` is rounded up to one.
        epoch_length: The batches in an epoch, if `steps_per_epoch` limits them.
        pass_length: The batches in a pass, if the data tells.
        current_pass: The backend's iterator over the pass in progress.
        batches: How many this epoch has given, or else the last one.
        lead: How many more it had had before the batch size changed. With them, the count in the
            names of checkpoints never goes back.
        total: How many all epochs have given.
        seed: If kerasx chooses the order of shuffled arrays, the seed of that.
        may_wait: Whether `Resume` must allow for a read that never returns.
        waiting: Gives the context in which it waits for the batches of a call.
        is_cut_short: Whether a signal has ended the run while it read those.
    """

    may_wait = is_cut_short = False

    def __init__(self, model: keras.Model, arguments: Arguments, reading: Reading) -> None:
        self.model, self.reading, self._data = model, reading, arguments["x"]
        self.waiting: Callable[[], Context] = contextlib.nullcontext
        self.iterator = iterators.make(model, **{name: arguments[name] for name in _ARGUMENTS})
        self._adapter = iterators.adapter(self.iterator)
        self.unit = int(model.steps_per_execution)
        asked = self._asked = iterators.steps_per_epoch(self.iterator) or 0
        self.epoch_length = math.ceil(asked / self.unit) * self.unit if asked > 0 else None
        self.pass_length: int | None = None
        self.batches = self.lead = self.total = 0
        self.is_in_epoch = self._ran_out = self._has_ended_a_pass = False
        self.current_pass: Iterator[Nested] | None = None
        self._in_pass = 0  # The batches that `current_pass` has given.
        self._first_batch: list[Nested] = []  # One that is due before the rest of `current_pass`.
        self._shapes: Nested = None
        self._is_arrays = is_arrays([x for x in keras.tree.flatten(self._data) if x is not None])
        repeats_order = keras.backend.backend() == "tensorflow" and self._is_arrays
        self.seed: int | None = None
        if repeats_order and arguments["shuffle"] and iterators.shuffles(self.iterator) is not None:
            self.seed = backend.workers(model).numbers(default_seed())[0]

    def build_model(self, peek: bool = False) -> None:
        """Builds the model as Keras's `fit` does. With `peek`, it reads a batch in any case."""
        if peek:
            next(iter(self.iterator))
        private.build(self.model, iterator=self.iterator)
        self.iterator.reset()
        iterators.drop_prefetched(self.iterator)
        # `steps_per_epoch=-1` reads on until the data ends.
        self.pass_length = self._adapter.num_batches if self._asked >= 0 else None

    def build_model_again(self) -> None:
        """Builds a model that has been compiled anew."""
        private.build(self.model, data_batch=self.shapes())

    def shapes(self) -> Nested:
        """A batch as symbolic tensors. Asking takes no batch away, and changes no order."""
        if self._shapes is None and keras.backend.backend() == "tensorflow":
            self._shapes = iterators.batch_spec(self.iterator)
        elif self._shapes is None and hasattr(self._data, "element_spec"):
            self._shapes = iterators.batch_spec(batch=self._adapter.get_tf_dataset().element_spec)
        elif self._shapes is None:  # No batch has been read yet.
            randomness = Randomness(self.model, self._data)
            before = randomness.get_state()
            self._shapes = iterators.batch_spec(self.iterator)
            iterators.drop_prefetched(self.iterator)
            randomness.set_state(before)
        return self._shapes

    @property
    def announced_steps(self) -> int | None:
        """The length of an epoch that callbacks are told, as in Keras."""
        return self._asked or self.pass_length

    @property
    def left(self) -> float:
        """How many more batches this epoch has at most."""
        if self._ran_out or not self.is_in_epoch:
            return 0
        in_pass = math.inf if self.pass_length is None else self.pass_length - self._in_pass
        return max(min((self.epoch_length or math.inf) - self.batches, in_pass), 0)

    def begin_epoch(self, epoch: int) -> None:
        self.reading.epoch, self.batches = epoch, 0
        self.is_in_epoch, self._ran_out = True, False
        self._call_hook("on_epoch_begin")
        if self.current_pass is None:
            self._open(epoch)

    def steps_in_next_call(self, wanted: int) -> int:
        """`wanted` counts only if the user has left `steps_per_execution` at 1."""
        if not self.left:
            return 0
        if self._first_batch:
            return 1
        # Keras lets a call of the user's length run into the end of the data, and numbers it so.
        is_users = self.unit > 1
        return self.unit - self.batches % self.unit if is_users else int(min(wanted, self.left))

    def take(self, count: int, must_count: bool, is_paced: bool) -> Portion:
        """The next batches, for `advance` after the call. `Portion` explains the arguments."""
        batches = iter([self._first_batch.pop()]) if self._first_batch else self.current_pass
        assert batches is not None
        with self.waiting():
            portion = backend.portion(batches, count, self.unit, is_paced)
            if self.may_wait:  # So that no callback has begun a step for which no batch comes.
                portion.read_if_possible()
        portion.must_count = must_count and self.pass_length is None
        return portion

    def advance(self, portion: Portion) -> None:
        self.total += self._count(portion)

    def skip(self) -> list[Nested]:
        """Reads the next batch, which does not count towards `total`. The list is empty if none."""
        assert self.current_pass is not None
        portion = Portion(self.current_pass, 1, 1)
        portion.read()
        self._count(portion)
        return portion.batches

    def end_epoch(self, is_stopped: bool = False) -> None:
        """As in Keras, the data is not told of the end of an epoch that a callback has stopped."""
        self.is_in_epoch, is_over = False, self._is_pass_over()
        if is_over and not is_stopped:
            if self.batches < self._asked:
                warnings.warn(_RAN_OUT.format(self.batches, self._asked), stacklevel=2)
            self._end_pass()
        elif is_over:
            self.current_pass = None
        if not is_stopped:
            self._call_hook("on_epoch_end")
        if not self.epoch_length:
            self.current_pass = None

    def _is_pass_over(self) -> bool:
        if self._is_used_up():
            return True
        # Except on torch, Keras finds the end of the data only by a call that gets nothing. If the
        # epoch's last call is merely short, that call is the next epoch's first.
        is_last_call = math.ceil(self.batches / self.unit) * self.unit == self.epoch_length
        return self._ran_out and (_TORCH or not is_last_call)

    def _is_used_up(self) -> bool:
        return self.pass_length is not None and self._in_pass >= self.pass_length

    def _end_pass(self) -> None:
        """Does to the data what Keras does when a pass is over."""
        opens_next = self._is_used_up()
        if self._in_pass % self.unit:  # A whole call would have run into the end.
            self._next_uncounted()
            if _TORCH:  # There Keras then ends the epoch twice, and learns the length.
                self._call_hook("on_epoch_end")
                opens_next |= self._asked > 0 or (self._has_ended_a_pass and not self._asked)
        self.current_pass, self._has_ended_a_pass = None, True
        if opens_next and (_TORCH or not self._is_arrays):  # For arrays it has no other effect.
            self._open_early()

    def _count(self, portion: Portion) -> int:
        if self._shapes is None and portion.batches and keras.backend.backend() != "tensorflow":
            self._shapes = iterators.batch_spec(batch=portion.batches[0])
        taken = int(min(portion.taken or 0, self.left))
        self._ran_out |= (portion.taken or 0) < portion.count
        self.batches, self._in_pass = self.batches + taken, self._in_pass + taken
        return taken

    def _next_uncounted(self) -> Nested:
        assert self.current_pass is not None
        return next(self.current_pass, None)

    def _open(self, epoch: int) -> None:
        """Begins a pass, whose first epoch is `epoch`."""
        is_ours = self.seed not in (None, KERAS_ORDER)
        seed = zlib.crc32(f"{self.seed} {epoch}".encode()) >> 1 if is_ours else None
        self.current_pass, self._in_pass = backend.open_pass(self.model, self.iterator, seed), 0

    def _open_early(self) -> None:
        """Keras begins a pass as soon as the last is used up, even if it then drops that one."""
        self._open(self.reading.epoch + 1)

    def _call_hook(self, name: str) -> None:
        getattr(self._adapter, name)()


_RAN_OUT = (
    "The input ran out of data, so this epoch has {} batches and not steps_per_epoch={}. The next "
    "epoch reads the data from its start. For epochs of one length, repeat the data."
)
