"""Hands batches to TensorFlow's train functions, which read from the iterator themselves."""

import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from kerasx._keras import iterators
from kerasx._util._interrupts import uninterrupted
from kerasx._util._patching import setting
from kerasx._util._types import Data, Function, Nested
from kerasx.backends import portion
from kerasx.backends.base import Driven
from kerasx.backends.tensorflow import relay

# For each epoch iterator of shuffled arrays, the variable that seeds their order.
_seeds = weakref.WeakKeyDictionary[Any, tf.Variable]()


class Portion(portion.Portion):
    """It is also a Python iterator, from which Keras's train function runs one step at a time."""

    def read_if_possible(self) -> None:
        if isinstance(self.iterator, relay.Pass):
            self.read()

    def __iter__(self) -> "Portion":
        return self

    def __next__(self) -> Nested:
        self.taken = self.taken or 0
        if self.taken == self.count or (batch := next(self.iterator, None)) is None:
            # Keras's function cannot do without a batch.
            raise StopIteration if self.taken else tf.errors.OutOfRangeError(None, None, "No data")
        self.taken += 1
        return batch


_current = contextvars.ContextVar[Portion | None]("portion", default=None)


def portion_of(data: Any, steps: int) -> Portion | None:
    """What a train or test function was given, or None if a graph cannot read from that."""
    if not isinstance(data, Portion):
        current = _current.get()
        data = current if current and current.iterator is data else Portion(data, steps, steps)
    in_graph = isinstance(data.iterator, tf.data.Iterator | tf.distribute.DistributedIterator)
    return data if in_graph else None


def trainer(model: keras.Model) -> Function:
    """See `Backend.trainer`."""

    is_driven, own_queue = isinstance(model, Driven), None

    def queue_for(source: Any) -> relay.Queue | None:
        nonlocal own_queue
        if isinstance(source, relay.Pass):
            return source.queue
        if not isinstance(source, tf.data.Iterator):
            return None
        own_queue = own_queue or relay.Queue(source.element_spec, None)
        return own_queue

    def train(portion: Portion) -> Nested:
        if portion.taken is None and not isinstance(portion.iterator, relay.Pass):
            return call(portion)
        if not portion.batches:  # Python has read them.
            return None
        queue = queue_for(portion.iterator)
        # With one step a call, Keras's function reads outside its graph in any case.
        is_single = portion.full_count == 1 and not (is_driven or portion.is_paced)
        if queue is None or (is_single and not queue.is_distributed):
            with uninterrupted:
                return model.train_function(iter(portion.batches))
        receiver = queue.send(portion.batches)
        if len(portion.batches) < portion.count:
            queue.end()
        return call(Portion(receiver, portion.count, portion.full_count, portion.is_paced))

    def call(portion: Portion) -> Nested:
        # Any train function takes TensorFlow's own iterator, but only for a call of full length.
        is_whole = portion.count == portion.full_count and not (
            portion.must_count and portion.full_count > 1
        )
        data = portion.iterator if is_whole else portion
        try:
            with uninterrupted, setting(_current, portion):
                logs = model.train_function(data)
        except (StopIteration, tf.errors.OutOfRangeError):
            portion.taken = 0
            return None
        portion.taken = portion.taken or portion.count  # Keras's own function does not tell.
        return logs

    return train


def open_pass(model: keras.Model, iterator: Any, seed: int | None) -> Iterator[Nested]:
    """See `Backend.open_pass`. Keras's dataset has the seed of its shuffling as a constant."""
    if seed is not None and iterator not in _seeds:
        is_distributed = isinstance(iterators.dataset(iterator), tf.distribute.DistributedDataset)
        iterators.set_dataset(iterator, None)  # It holds a copy of the arrays.
        if is_distributed:  # The pipeline may run on another machine, which cannot read a variable.
            data = _with_seed(iterator, seed)
            data = model.distribute_strategy.experimental_distribute_dataset(data)
        else:
            with tf.device("CPU"):
                _seeds[iterator] = tf.Variable(0, dtype=tf.int64, trainable=False)
            data = _with_seed(iterator, _seeds[iterator])
        iterators.set_dataset(iterator, data)
    if iterator in _seeds:
        _seeds[iterator].assign(seed)
    return iter(iterators.dataset(iterator))


def _with_seed(iterator: Any, seed: int | tf.Variable) -> Data:
    count = iterators.shuffles(iterator)
    iterators.set_shuffles(iterator, seed)
    try:
        return iterators.adapter(iterator).get_tf_dataset()
    finally:
        iterators.set_shuffles(iterator, count)
