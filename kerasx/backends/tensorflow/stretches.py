"""Runs one of Keras's traces of a single step on a stretch of batches that have one shape.

A trace rounds by the shapes that it knows, so a batch of another shape goes back to Python, which
finds the trace that Keras would use for it.
"""

from typing import Any

import tensorflow as tf

from kerasx._util._types import Function, Nested, Tensor


def loop_of(trace: Any) -> Function | None:
    """A function of an iterator, the batch last taken from it, and the most steps to run.

    It returns the steps that it ran, their last logs, and the batch of another shape that ended the
    stretch, or None. There is no such function unless the logs are tensors of fixed shapes.
    """
    logged = tf.nest.flatten(trace.structured_outputs)
    if not all(isinstance(x, tf.Tensor) and x.shape.is_fully_defined() for x in logged):
        return None
    (spec,), _ = trace.structured_input_signature

    @tf.function(autograph=False, reduce_retracing=True)
    def run(iterator: Any, first: Nested, most: Tensor) -> Nested:
        def shapes(batch: tf.experimental.Optional) -> Tensor:
            return tf.concat([tf.shape(leaf) for leaf in tf.nest.flatten(batch.get_value())], 0)

        def body(count: Tensor, _: Tensor, coming: Any, logs: Nested) -> Nested:
            leaves = zip(tf.nest.flatten(coming.get_value()), tf.nest.flatten(spec), strict=True)
            batch = [tf.ensure_shape(leaf, own.shape) for leaf, own in leaves]
            logs = trace(tf.nest.pack_sequence_as(spec, batch))
            coming = tf.cond(count + 1 < most, iterator.get_next_as_optional, empty)
            fits = tf.cond(
                coming.has_value(), lambda: tf.reduce_all(shapes(coming) == usual), lambda: False
            )
            return count + 1, fits, coming, logs

        def empty() -> tf.experimental.Optional:
            return tf.experimental.Optional.empty(iterator.element_spec)

        pairs = zip(tf.nest.flatten(first), tf.nest.flatten(iterator.element_spec), strict=True)
        loose = [tf.compat.v1.placeholder_with_default(leaf, own.shape) for leaf, own in pairs]
        coming = tf.experimental.Optional.from_value(
            tf.nest.pack_sequence_as(iterator.element_spec, loose)
        )
        usual = shapes(coming)
        logs = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), trace.structured_outputs)
        start = 0, True, coming, logs
        count, _, coming, logs = tf.while_loop(
            lambda _, fits, *rest: fits, body, start, parallel_iterations=1
        )
        return count, logs, coming, coming.has_value()

    def loop(iterator: Any, first: Nested, most: int) -> tuple[int, Nested, Nested]:
        count, logs, coming, has_more = run(iterator, first, tf.constant(most))
        return int(count), logs, coming.get_value() if has_more else None

    return loop
