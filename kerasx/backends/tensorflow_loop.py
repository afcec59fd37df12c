"""The loop that runs `steps_per_execution` steps in one TensorFlow call."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from kerasx._private import models
from kerasx.backends import tensorflow_chunks
from kerasx.backends.base import Function

_untouched = tf.autograph.experimental.do_not_convert


def is_iterator(data: Any) -> bool:
    """Whether `data` comes from `fit` or `evaluate`. `train_on_batch` passes a generator."""
    return isinstance(data, tf.data.Iterator | tf.distribute.DistributedIterator)


def on_one_device(model: keras.Model, step: Function) -> Function:
    """A train or test function with less work around each step than stock Keras's."""
    compiled = tf.function(
        _untouched(lambda data: flat_logs(step(data))),
        reduce_retracing=True,
        jit_compile=model.jit_compile,
    )

    def loop(iterator: Any) -> tuple[Any, Any]:
        if tensorflow_chunks.suits(model, iterator.element_spec):
            return tensorflow_chunks.run(iterator, compiled, model.steps_per_execution)
        strategy = model.distribute_strategy
        return run_steps(model, iterator, lambda data: strategy.run(compiled, args=(data,)))

    many, single = as_function(model, loop), models.tensorflow_function(model, step)
    return lambda data: many(data) if is_iterator(data) else single(data)


def as_function(model: keras.Model, loop: Function) -> Function:
    """What `fit` and `evaluate` call, from `loop(iterator) -> (count of steps, logs)`."""
    run = loop if model.run_eagerly else tf.function(_untouched(loop), reduce_retracing=True)

    def function(iterator: Any) -> Any:
        count, logs = run(iterator)
        if not count.numpy():
            raise StopIteration
        return logs

    return function


def run_steps(model: keras.Model, iterator: Any, step: Function) -> tuple[Any, Any]:
    """Runs `step` on up to `steps_per_execution` batches. Returns their count and last logs."""
    # The logs' structure is unknown until the step is traced, so they travel as one vector.
    traced: dict[str, Any] = {}

    def run(batch: Any) -> Any:
        traced.update(flat_logs(step(_without_optionals(batch))))
        pieces = [tf.reshape(tf.cast(value, tf.float32), [-1]) for value in traced.values()]
        return tf.concat([*pieces, []], axis=0)

    def body(count: Any, more: Any, logs: Any) -> tuple[Any, Any, Any]:
        batch = iterator.get_next_as_optional()
        more = batch.has_value()
        logs = tf.cond(more, lambda: run(batch.get_value()), lambda: logs)
        return count + tf.cast(more, tf.int32), more, logs

    count, _, vector = tf.while_loop(
        lambda count, more, logs: more & (count < model.steps_per_execution),
        body,
        (tf.constant(0), tf.constant(True), tf.zeros([0])),
        (tf.TensorShape([]), tf.TensorShape([]), tf.TensorShape([None])),
        parallel_iterations=1,
    )
    sizes = [value.shape.num_elements() for value in traced.values()]
    vector = tf.concat([vector, tf.zeros([sum(sizes)])], axis=0)  # In case no step ran.
    logs, start = {}, 0
    for (name, value), size in zip(traced.items(), sizes, strict=True):
        logs[name] = tf.reshape(vector[start : start + size], value.shape)
        start += size
    return count, logs


def flat_logs(logs: Mapping[str, Any] | None) -> dict[str, Any]:
    """A step's logs as tensors, with nested ones brought to the top as `fit` does."""
    flat: dict[str, Any] = {}
    for name, value in (logs or {}).items():
        flat |= flat_logs(value) if isinstance(value, Mapping) else {name: tf.identity(value)}
    return flat


def _without_optionals(batch: Any) -> Any:
    return keras.tree.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )
