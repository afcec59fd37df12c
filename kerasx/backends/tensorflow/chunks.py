"""Runs many steps in one XLA call, on a CPU.

Each XLA call has a cost for every variable, which for small networks exceeds the arithmetic.
Batches of one size are therefore stacked into chunks, and XLA itself loops over a chunk.
"""

from typing import Any

import tensorflow as tf

from kerasx._util._types import Nested, Tensor
from kerasx.backends.base import CHUNK_BYTES, WHOLE


def can_stack(spec: Any) -> bool:
    """Whether batches of the dense tensors in `spec` differ at most in their number of rows."""
    return all(
        leaf.dtype != tf.string and leaf.shape.rank and leaf.shape[1:].is_fully_defined()
        for leaf in tf.nest.flatten(spec)
    )


def run(iterator: Any, step: Tensor, steps: Tensor, most: int) -> tuple[Tensor, Nested]:
    """Runs the traced `step` on up to `steps` batches, in chunks of at most `most`.

    Returns how many there were, and the last logs.
    """
    spec = _parted(iterator.element_spec)[0]
    no_logs = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), step.structured_outputs)

    @tf.function(jit_compile=True)
    @tf.autograph.experimental.do_not_convert
    def run_chunk(chunk: list[Any], whole: Nested, length: Tensor, logs: Nested) -> Nested:
        def body(index: Tensor, logs: Nested) -> tuple[Tensor, Nested]:
            batch = [
                tf.ensure_shape(stacked[index], leaf.shape)
                for stacked, leaf in zip(chunk, tf.nest.flatten(spec), strict=True)
            ]
            batch = tf.nest.pack_sequence_as(spec, batch)
            return index + 1, step((batch[0] | whole, *batch[1:]) if whole else batch)

        return tf.while_loop(lambda index, _: index < length, body, (0, logs))[1]

    def body(count: Tensor, coming: tf.experimental.Optional, logs: Nested) -> tuple[Any, Any, Any]:
        whole = _parted(coming.get_value())[1]
        chunk, length, coming = _gather(iterator, coming, steps - count, most)
        return count + length, coming, run_chunk(chunk, whole, length, logs)

    count, _, logs = tf.while_loop(
        lambda count, coming, logs: coming.has_value(),
        body,
        (0, iterator.get_next_as_optional(), no_logs),
        parallel_iterations=1,
    )
    return count, logs


def _parted(batch: Nested) -> tuple[Nested, dict[str, Nested]]:
    """Splits a batch into its own tensors and the `WHOLE` arrays, which are not stacked."""
    if not (isinstance(batch, tuple) and isinstance(batch[0], dict) and WHOLE in batch[0]):
        return batch, {}
    own = {key: value for key, value in batch[0].items() if key != WHOLE}
    return (own, *batch[1:]), {WHOLE: batch[0][WHOLE]}


def _leaves(coming: tf.experimental.Optional) -> list[Tensor]:
    return list(tf.nest.flatten(_parted(coming.get_value())[0]))


def _gather(
    iterator: Any, coming: tf.experimental.Optional, left: Tensor, most: int
) -> tuple[list[Any], Any, Any]:
    """Stacks `coming` and the batches of the same size after it, at most `left` of them.

    Returns the chunk, the number of batches in it, and the next batch. A chunk is padded to its
    full length, since XLA would compile again for each other length.
    """
    spec, first = iterator.element_spec, _leaves(coming)
    size = sum(tf.size(leaf, tf.int64) * leaf.dtype.size for leaf in first)
    room = tf.clip_by_value(tf.cast(CHUNK_BYTES // tf.maximum(size, 1), tf.int32), 1, most)

    def rows(leaves: list[Any]) -> Tensor:
        return tf.stack([tf.shape(leaf)[0] for leaf in leaves])

    def fits(length: Tensor, coming: tf.experimental.Optional, arrays: list[Any]) -> Tensor:
        return tf.cond(
            coming.has_value() & (length < room),
            lambda: tf.reduce_all(rows(_leaves(coming)) == rows(first)),
            lambda: False,
        )

    def add(
        length: Tensor, coming: tf.experimental.Optional, arrays: list[Any]
    ) -> tuple[Any, Any, list[Any]]:
        leaves = _leaves(coming)
        arrays = [array.write(length, leaf) for array, leaf in zip(arrays, leaves, strict=True)]
        coming = tf.cond(
            length + 1 < left,
            iterator.get_next_as_optional,
            lambda: tf.experimental.Optional.empty(spec),
        )
        return length + 1, coming, arrays

    empty = [tf.TensorArray(leaf.dtype, room, element_shape=leaf.shape) for leaf in first]
    length, coming, arrays = tf.while_loop(fits, add, (0, coming, empty), parallel_iterations=1)
    return [array.stack() for array in arrays], length, coming
