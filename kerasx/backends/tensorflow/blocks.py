"""Feeds `kerasx.data.batches` to TensorFlow as a `tf.data` pipeline.

Each call from TensorFlow into Python is slow, most of all into a generator. So one call fetches a
block of several batches, and the pipeline splits it.
"""

import keras
import numpy as np
import tensorflow as tf

from kerasx._util._types import Data, Function, Nested, Tensor

_PLANNED_AT_ONCE = 2**14  # The batches for which blocks are listed ahead.


def in_blocks(
    batches: keras.utils.PyDataset, blocks: Function, take: Function, size: int, even: bool
) -> Data:
    """See `Backend.in_blocks`."""
    spec = keras.tree.map_structure(
        lambda array: tf.TensorSpec((None, *array.shape[1:]), array.dtype), batches[0]
    )
    leaves = tf.nest.flatten(spec)
    count = len(batches)

    def planned(start: np.ndarray) -> np.ndarray:
        return np.asarray(blocks(int(start), min(int(start) + _PLANNED_AT_ONCE, count)))

    def rows(start: Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(
            tf.ensure_shape(tf.numpy_function(planned, [start], tf.int64), (None, None))
        )

    def arrays(row: np.ndarray) -> list[Tensor]:
        return list(tf.nest.flatten(take(*row.tolist())))

    def block(row: Tensor) -> Nested:
        made = tf.numpy_function(arrays, [row], [leaf.dtype for leaf in leaves])
        for tensor, leaf in zip(made, leaves, strict=True):
            tensor.set_shape(leaf.shape)
        return tf.nest.pack_sequence_as(spec, made)

    data = tf.data.Dataset.range(0, count, _PLANNED_AT_ONCE).flat_map(rows).map(block).prefetch(1)
    if even:
        data = data.rebatch(size)
    else:
        data = data.flat_map(lambda *block: tf.data.Dataset.from_tensors(block).rebatch(size))
    data = data.prefetch(2).apply(tf.data.experimental.assert_cardinality(count))
    options = tf.data.Options()
    # The tuner's thread can take as long to stop as the epoch took.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return data.with_options(options)
