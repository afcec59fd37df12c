"""Makes the train and test functions that run many steps in one TensorFlow call."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from kerasx._keras import functions, models
from kerasx._keras.functions import marked
from kerasx._util._patching import setting
from kerasx._util._types import Function, Nested, Tensor
from kerasx.backends.base import asked
from kerasx.backends.tensorflow import chunks, masks, operations, stretches
from kerasx.backends.tensorflow.feeding import portion_of

_CHUNK = 32  # The most batches that XLA loops over at once, unless the user has said.
# Whether the step that is being traced may be handed to XLA afterwards.
may_go_to_xla = contextvars.ContextVar("may_go_to_xla", default=False)
# The models whose latest train function was handed to it.
trained_by_xla = weakref.WeakSet[keras.Model]()


def is_eager(model: keras.Model) -> bool:
    """Whether the model's steps run eagerly, by its own setting or by TensorFlow's."""
    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


def is_distributed(batch: Nested) -> bool:
    """Whether a batch is split between replicas already."""
    return any(isinstance(x, tf.distribute.DistributedValues) for x in tf.nest.flatten(batch))


def on_one_device(model: keras.Model, step: Function) -> Function:
    """A train or test function with less work around each step than stock Keras's."""
    stock = functions.made_by_keras(model, step)
    if is_eager(model):
        return stock

    def compiled(step: Function) -> Any:
        plain = tf.autograph.experimental.do_not_convert(lambda data: step(data))
        return tf.function(plain, reduce_retracing=True, jit_compile=model.jit_compile)

    steps = asked(model, "steps_per_execution")
    if model.steps_per_execution > 1 or steps:
        flat = compiled(lambda data: flat_logs(step(data)))
        function = _for_any_shape(model, flat, stock, step != model.test_step)
        return marked(function) if steps == "auto" else function
    function = _as_stock(model, compiled(step), stock)
    return function if has_strategy(model) else marked(function)


def _for_any_shape(model: keras.Model, compiled: Any, stock: Function, trains: bool) -> Function:
    """One trace for all batches, in a loop even for one step, which then rounds the same."""
    is_auto = asked(model, "steps_per_execution") == "auto"
    strategy, most = model.distribute_strategy, _CHUNK if is_auto else model.steps_per_execution

    if trains:
        trained_by_xla.discard(model)

    def loop(iterator: Any, count: Tensor) -> tuple[Tensor, Nested]:
        spec = iterator.element_spec
        if (
            (model.jit_compile or _is_xla_open(model))
            and _is_plain(model, iterator)
            and chunks.can_stack(spec)
            and not tf.config.get_visible_devices("GPU")
        ):
            is_ours = not model.jit_compile
            masking = masks.as_without_xla() if is_ours else contextlib.nullcontext()
            with setting(may_go_to_xla, True), masking:
                trace = compiled.get_concrete_function(spec)
            keeps_draws = getattr(model, "_draws_as_stock", False)
            is_safe = not is_ours or operations.means_the_same_in_xla(trace, keeps_draws)
            if is_safe and operations.gains_from_xla(trace, spec):
                if trains:
                    trained_by_xla.add(model)
                return chunks.run(iterator, trace, count, most)
        return run_steps(iterator, lambda data: strategy.run(compiled, args=(data,)), count)

    run = as_function(model, loop)

    def function(data: Any) -> Nested:
        if (portion := portion_of(data, model.steps_per_execution)) is None:
            return stock(data)
        portion.taken, logs = run(portion.iterator, portion.count)
        return logs

    return function


def _as_stock(model: keras.Model, compiled: Any, stock: Function) -> Function:
    """With Keras's traces for single steps, which know the first batch's shape and round by it."""
    traces: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    loop_of = functools.cache(stretches.loop_of)

    def trace_for(iterator: Any, batch: Nested) -> Any:
        # A tf.function takes longer to find its trace than a small model takes to run it.
        known = traces.setdefault(iterator, {})
        shapes = tuple(tuple(leaf.shape) for leaf in tf.nest.flatten(batch))
        if shapes not in known:
            known[shapes] = compiled.get_concrete_function(batch)
        return known[shapes]

    def function(data: Any) -> Nested:
        if tf.inside_function():  # Only to trace it, as `Adapter.trace_on` does.
            return compiled(next(data))
        portion = portion_of(data, 1)
        if portion is None or not portion.is_paced:
            if not _is_plain(model, data):
                return stock(data)
            return trace_for(data, batch := next(data))(batch)
        iterator, portion.taken = portion.iterator, 0
        batch, is_plain = next(iterator), _is_plain(model, iterator)
        while batch is not None:
            trace = trace_for(iterator, batch) if is_plain else None
            if loop := trace and loop_of(trace):
                count, logs, batch = loop(iterator, batch, portion.count - portion.taken)
                portion.taken += count
            else:
                logs = trace(batch) if trace else stock(iter([batch]))
                portion.taken += 1
                batch = next(iterator, None) if portion.taken < portion.count else None
        return logs

    return function


def _is_xla_open(model: keras.Model) -> bool:
    """Whether the user has left it to kerasx to use XLA or not, as trainers do on one CPU."""
    is_open = asked(model, "jit_compile") == "auto"
    return is_open and all(layer.supports_jit for layer in models.all_layers(model))


def has_strategy(model: keras.Model) -> bool:
    """Whether a strategy is in scope, or `model` was made in the scope of one."""
    is_default = model.distribute_strategy is tf.distribute.get_strategy()
    return bool(tf.distribute.has_strategy() or not is_default)


def _is_plain(model: keras.Model, iterator: Any) -> bool:
    """Whether the batches are dense tensors, and no distribution strategy is involved."""
    return (
        isinstance(iterator, tf.data.Iterator)
        and not has_strategy(model)
        and all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(iterator.element_spec))
    )


def as_function(model: keras.Model, loop: Function) -> Function:
    """Compiles `loop(iterator, most steps) -> (steps, logs)`. With no batch left, it raises."""
    run = loop
    if not model.run_eagerly:
        run = tf.function(tf.autograph.experimental.do_not_convert(loop), reduce_retracing=True)

    def function(iterator: Any, most: int) -> tuple[int, Nested]:
        count, logs = run(iterator, tf.constant(most))
        if not (count := int(count)):
            raise StopIteration
        return count, logs

    return function


def run_steps(iterator: Any, step: Function, most: Tensor) -> tuple[Tensor, Nested]:
    """Runs `step` on up to `most` batches. Returns their count and last logs."""
    # The logs' structure is unknown until the step is traced, so they travel as one vector.
    traced: dict[str, Any] = {}

    def run(batch: Nested) -> Any:
        traced.update(flat_logs(step(_without_optionals(batch))))
        pieces = [tf.reshape(tf.cast(value, tf.float64), [-1]) for value in traced.values()]
        return tf.concat([*pieces, tf.zeros([0], tf.float64)], axis=0)

    def body(count: Tensor, more: Tensor, logs: Nested) -> tuple[Any, Any, Any]:
        batch = iterator.get_next_as_optional()
        more = batch.has_value()
        logs = tf.cond(more, lambda: run(batch.get_value()), lambda: logs)
        return count + tf.cast(more, tf.int32), more, logs

    count, _, vector = tf.while_loop(
        lambda count, more, logs: more & (count < most),
        body,
        (tf.constant(0), tf.constant(True), tf.zeros([0], tf.float64)),
        (tf.TensorShape([]), tf.TensorShape([]), tf.TensorShape([None])),
        parallel_iterations=1,
    )
    sizes = [value.shape.num_elements() for value in traced.values()]
    vector = tf.pad(vector, [[0, sum(sizes)]])  # In case no step ran.
    logs, start = {}, 0
    for (name, value), size in zip(traced.items(), sizes, strict=True):
        logs[name] = tf.cast(tf.reshape(vector[start : start + size], value.shape), value.dtype)
        start += size
    return count, logs


def flat_logs(logs: Mapping[str, Any] | None) -> dict[str, Tensor]:
    """A step's logs as tensors of fixed shape, with nested ones brought to the top as in `fit`."""
    flat: dict[str, Any] = {}
    for name, value in (logs or {}).items():
        if isinstance(value, Mapping):
            flat |= flat_logs(value)
        else:
            value = tf.identity(value)
            # One value for each example counts as its mean, as in the progress bar.
            flat[name] = value if value.shape.is_fully_defined() else tf.reduce_mean(value)
    return flat


def _without_optionals(batch: Nested) -> Nested:
    return keras.tree.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )
