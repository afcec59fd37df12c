"""Lets Python wait for the batches that a train function would wait for inside its graph.

While a graph runs, nothing tells a wait for data from a step that is half done. So Python reads the
batches of a call first, and the graph gets them from a queue, through an iterator of the same type.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasx._keras import iterators, pipelines
from kerasx._util._types import Data, Nested, Tensor


@contextlib.contextmanager
def relaying(model: keras.Model, iterator: Any) -> Iterator[None]:
    """A context in which the data of Keras's epoch iterator is relayed, if Python makes it."""
    given = iterators.dataset(iterator)
    is_plain = isinstance(given, tf.data.Dataset)
    # A strategy may shard a user's pipeline by its files.
    suits = (
        pipelines.inspect(given).calls_python if is_plain else not iterators.reads_tf_data(iterator)
    )
    # A user's function may read any number of batches.
    if not (suits and type(model).make_train_function.__module__.startswith(("keras.", "kerasx."))):
        yield
        return
    whole = given if is_plain else iterators.adapter(iterator).get_tf_dataset()
    queue = Queue(whole.element_spec, None if is_plain else model.distribute_strategy)
    iterators.set_dataset(iterator, _Relayed(whole, queue, given.element_spec))
    try:
        yield
    finally:
        queue.end()


@dataclasses.dataclass
class _Relayed:
    """Stands in the epoch iterator for its dataset."""

    dataset: Data
    queue: "Queue"
    element_spec: Nested

    def __iter__(self) -> "Pass":
        return Pass(iter(self.dataset), self.queue)


@dataclasses.dataclass
class Pass:
    """One pass over a dataset, whose batches are to be sent through `queue`."""

    source: Iterator[Nested]
    queue: "Queue"

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Nested:
        return next(self.source)


class Queue:
    """Carries batches of the type `spec` to an iterator, which `strategy` distributes if given."""

    def __init__(self, spec: Nested, strategy: Any) -> None:
        self._spec, self._strategy = spec, strategy
        self._leaves = tf.nest.flatten(spec, expand_composites=True)
        with tf.device("CPU:0"):
            self._yes, self._no = tf.constant(True), tf.constant(False)
        self._last_sent: list[Tensor] | None = None

    @property
    def is_distributed(self) -> bool:
        return self._strategy is not None

    def send(self, batches: Sequence[Nested]) -> Any:
        """Returns the iterator that gives these batches next."""
        if self._last_sent is None:
            with tf.device("CPU:0"):
                self._queue = tf.queue.FIFOQueue(-1, [tf.bool, *(x.dtype for x in self._leaves)])
            self._receiver = iter(self._dataset())
        for batch in batches:
            parts = tf.nest.flatten(batch, expand_composites=True)
            self._last_sent = [part for part in parts if part is not None]  # As in the spec.
            self._enqueue(self._yes, self._last_sent)
        return self._receiver

    def end(self) -> None:
        """Ends the iterator after the batches that have been sent. The next `send` makes another.

        A strategy reads ahead, and Python would crash at its exit while that waits for a batch.
        """
        if self._last_sent is not None:
            self._enqueue(self._no, self._last_sent)
            self._last_sent = None

    def _enqueue(self, is_batch: Tensor, parts: list[Tensor]) -> None:
        # The queue's own method takes several times as long.
        tf.raw_ops.QueueEnqueueV2(handle=self._queue.queue_ref, components=[is_batch, *parts])

    def _dataset(self) -> Data:
        queue, spec, leaves = self._queue, self._spec, self._leaves

        def batch(is_batch: Tensor, *parts: Tensor) -> Nested:
            shaped = [tf.ensure_shape(x, leaf.shape) for x, leaf in zip(parts, leaves, strict=True)]
            return tf.nest.pack_sequence_as(spec, shaped, expand_composites=True)

        plain = tf.autograph.experimental.do_not_convert
        data = tf.data.Dataset.from_tensors(0).repeat().map(plain(lambda _: tuple(queue.dequeue())))
        data = data.take_while(plain(lambda is_batch, *_: tf.reshape(is_batch, ())))
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.DATA
        )
        data = data.map(plain(batch)).with_options(options)
        return self._strategy.experimental_distribute_dataset(data) if self._strategy else data
