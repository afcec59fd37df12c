"""Lets Python wait for the batches that a train function would wait for inside its graph.

While a graph runs, nothing tells a wait for data from a step that is half done. So Python reads the
batches of a call first, and the graph gets them from a queue, through an iterator of the same type.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasx._keras import iterators, pipelines
from kerasx._util._types import Data, Nested


def install(model: keras.Model, iterator: Any) -> None:
    """Relays the data of Keras's epoch iterator, if Python makes its batches."""
    given = iterators.dataset(iterator)
    # A user's function may read any number of batches.
    if not type(model).make_train_function.__module__.startswith(("keras.", "kerasx.")):
        return
    if isinstance(given, tf.data.Dataset):
        if pipelines.inspect(given).calls_python:
            iterators.set_dataset(iterator, _Relayed(given, None))
    elif not iterators.reads_tf_data(iterator):  # A strategy may shard that by its files.
        whole = iterators.adapter(iterator).get_tf_dataset()
        iterators.set_dataset(iterator, _Relayed(whole, model.distribute_strategy, given))


class _Relayed:
    """Stands in the epoch iterator for its dataset, which `distributed` is if it has one."""

    def __init__(self, dataset: Data, strategy: Any, distributed: Data = None) -> None:
        self._dataset, self._strategy = dataset, strategy
        self.element_spec = (dataset if distributed is None else distributed).element_spec

    def __iter__(self) -> "Relay":
        return Relay(self._dataset, self._strategy)


class Relay:
    """One pass over a dataset, whose batches can be sent on to `receiver`."""

    def __init__(self, dataset: Data, strategy: Any) -> None:
        self._source, self._spec, self._strategy = iter(dataset), dataset.element_spec, strategy
        self._leaves = tf.nest.flatten(self._spec, expand_composites=True)
        with tf.device("CPU:0"):
            self._queue = tf.queue.FIFOQueue(-1, [tf.bool, *(leaf.dtype for leaf in self._leaves)])

    def __iter__(self) -> "Relay":
        return self

    def __next__(self) -> Nested:
        return next(self._source)

    @functools.cached_property
    def receiver(self) -> Any:
        queue, spec, leaves = self._queue, self._spec, self._leaves

        def batch(is_batch: Any, *parts: Any) -> Nested:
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
        return iter(
            self._strategy.experimental_distribute_dataset(data) if self._strategy else data
        )

    def send(self, batches: Sequence[Nested], is_last: bool) -> None:
        """With `is_last`, the receiver ends after these batches."""
        for batch in batches:
            parts = tf.nest.flatten(batch, expand_composites=True)
            self._queue.enqueue([True, *parts])
        if is_last:
            self._queue.enqueue([False, *parts])
