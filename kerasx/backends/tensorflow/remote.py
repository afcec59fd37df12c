"""Batches for devices on another machine, which cannot call back into the client's Python."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasx._keras import pipelines
from kerasx._util._types import Nested, Tensor

# A dataset travels to its worker as one protocol buffer, which ends at 2 GiB.
_MOST_BYTES = 2**31 - 2**24


def as_dataset(batches: keras.utils.PyDataset) -> tf.data.Dataset:
    """The next epoch as a dataset that holds its own data, with a static batch size if it can."""
    batches.on_epoch_begin()
    parts: list[Nested] = []
    size = 0
    for index in range(len(batches)):
        parts.append(keras.tree.map_structure(np.asarray, batches[index]))
        size += sum(x.nbytes for x in keras.tree.flatten(parts[-1]))
        # Only the last batch of a pass is small, so the mean is at least half of the mean so far.
        if max(size, size / (index + 1) / 2 * len(batches)) > _MOST_BYTES:
            raise ValueError(
                "An epoch of `kerasx.data.batches` is sent to a remote worker whole, and must be "
                f"under 2 GiB, but its {len(batches)} batches are more. Set `steps_per_epoch` "
                "lower, or use a `tf.data` pipeline that reads files."
            )
    sizes = [len(keras.tree.flatten(part)[0]) for part in parts]
    joined = keras.tree.map_structure(lambda *same: np.concatenate(same), *parts)

    def batch(whole: Nested, start: Tensor, end: Tensor) -> Nested:
        return tf.nest.map_structure(lambda array: array[start:end], whole)

    if len(set(sizes)) == 1:
        data = tf.data.Dataset.from_tensor_slices(joined).batch(sizes[0], drop_remainder=True)
    else:  # Not by `rebatch`: a strategy would mistake that for its own, and remove it.
        ends = np.cumsum(sizes)
        bounds = map(tf.data.Dataset.from_tensor_slices, (ends - sizes, ends))
        data = tf.data.Dataset.zip(tf.data.Dataset.from_tensors(joined).repeat(), *bounds).map(
            batch
        )
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return data.with_options(options)


class Epochs(pipelines.distributed_dataset_class()):  # type: ignore[misc]
    """Distributes each epoch of `batches` anew. Keras would do so once for a whole `fit`."""

    def __init__(self, strategy: tf.distribute.Strategy, batches: keras.utils.PyDataset) -> None:
        self._to, self._batches = strategy, batches
        self._sent: tuple[Any, tf.distribute.DistributedDataset] | None = None

    @property
    def cardinality(self) -> int:
        return len(self._batches)

    @property
    def element_spec(self) -> Nested:
        return self._current().element_spec

    def __iter__(self) -> Any:
        return iter(self._current())

    def _current(self) -> tf.distribute.DistributedDataset:
        self._batches.on_epoch_begin()
        reading = getattr(self._batches, "_reading", None)
        epoch = getattr(self._batches, "epoch", None), reading and reading.shift
        if self._sent is None or self._sent[0] != epoch:
            self._sent = None  # So that the worker holds one epoch at a time.
            self._sent = epoch, self._to.experimental_distribute_dataset(as_dataset(self._batches))
        return self._sent[1]
