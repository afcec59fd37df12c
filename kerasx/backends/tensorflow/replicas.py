"""Runs a step written for one device on several replicas, with one device's result.

Each replica computes the mean loss of its own examples. Its gradients are weighted by its share
of the global batch and summed before the optimizer sees them. Clipping, accumulation and the
overflow check then act on the whole gradient, and every replica makes the same update.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasx._keras import guard, losses, models, optimizers
from kerasx._keras.functions import marked
from kerasx._util import _optimizers, _variables
from kerasx._util._patching import setting, together, wrapped
from kerasx._util._types import Context, Function, Nested, Tensor, Variables
from kerasx.backends.base import NO_GLOBAL_BATCH, SEED_STRIDE, HookedStep, StepHook, asked
from kerasx.backends.tensorflow import cluster, compiling, xla
from kerasx.backends.tensorflow.feeding import Portion, portion_of


@dataclasses.dataclass
class _Place:
    """A replica's part of the global batch."""

    offset: Tensor
    total: Tensor
    share: Tensor
    is_gathered: bool = False


# Each replica has a thread, and so a value, of its own.
_place = contextvars.ContextVar[Any]("place", default=None)


def make_function(model: keras.Model, step: Function, training: bool) -> Function:
    """The train or test function that runs `step` on every replica."""
    strategy = model.distribute_strategy
    _check_keras(strategy)
    steered = step if isinstance(step, HookedStep) else HookedStep(step, StepHook())
    places: list[_Place] = []  # The latest that was traced.

    @tf.autograph.experimental.do_not_convert
    def on_replica(data: Nested) -> dict[str, Tensor]:
        data = tf.nest.map_structure(_copied, data) if _is_on_cpus(strategy) else data
        places[:] = [place := _find_place(data)]
        with (
            setting(_place, place),
            _own_seeds(model),
            _own_losses(model),
            _sharing_gradients(place),
            steered.hook.step(),  # So that an average sees the pooled statistics.
            _consistent_state(model),
        ):
            logs = xla.run_step(model, steered.inner, data, training)
            return {name: _weighted(tf.cast(value, tf.float32)) for name, value in logs.items()}

    def on_all(data: Nested) -> dict[str, Tensor]:
        logs = strategy.run(on_replica, args=(data,))
        return {name: strategy.reduce("SUM", value, axis=None) for name, value in logs.items()}

    def with_global_metrics(logs: dict[str, Any]) -> dict[str, Tensor]:
        # A metric such as AUC is not the mean of its replicas' values.
        with strategy.scope():
            results = model.get_metrics_result()
            if "loss" in logs:  # A user's step may log a loss that it does not track.
                own = [m for m in model.metrics if m.name == "loss"][-1]
                results["loss"] = tf.where(own.variables[-1] > 0, results["loss"], logs["loss"])
        return {name: results.get(name, value) for name, value in logs.items()}

    def steps(iterator: Any, most: Tensor) -> tuple[Tensor, Nested]:
        count, logs = compiling.run_steps(iterator, on_all, most)
        return count, with_global_metrics(logs)

    loop = compiling.as_function(model, steps)
    is_auto = asked(model, "steps_per_execution") == "auto" and not model.run_eagerly

    def one_step(batch: Nested) -> Nested:
        return with_global_metrics(on_all(batch))

    if not model.run_eagerly:
        one_step = tf.function(one_step, autograph=False, reduce_retracing=True)

    def on_each(batches: Iterator[Nested]) -> Nested:
        """Runs batches that Python has read from a distributed iterator."""
        summing = (_summing(optimizer, False) for optimizer in _optimizers.applied(model))
        with losses.unscaled(), together(summing):
            return list(map(one_step, itertools.islice(batches, model.steps_per_execution)))[-1]

    def function(data: Nested) -> Any:
        if (portion := portion_of(data, model.steps_per_execution)) is None:
            if compiling.is_distributed(first := next(data)):
                return on_each(itertools.chain([first], data))
            parts = keras.utils.pack_x_y_sample_weight(*keras.tree.lists_to_tuples(first))
            batch = tf.data.Dataset.from_tensors(parts)
            portion = Portion(iter(strategy.experimental_distribute_dataset(batch)), 1, 1)
        # A collective in a loop needs one shape throughout, so sparse gradients are made dense.
        dense = (model.steps_per_execution > 1 or is_auto) and _uses_collectives(strategy)
        summing = (_summing(optimizer, dense) for optimizer in _optimizers.applied(model))
        # `global_batch` varies in shape too. If the step uses it, or is not traced yet, each call
        # runs one step.
        each = 1 if dense and not (places and not places[0].is_gathered) else portion.count
        with losses.unscaled(), together(summing):
            portion.taken, logs = loop(portion.iterator, each)
            with contextlib.suppress(StopIteration):
                for _ in range(portion.count - each):
                    logs = loop(portion.iterator, 1)[1]
                    portion.taken += 1
        return logs

    return marked(function) if is_auto else function


def _check_keras(strategy: tf.distribute.Strategy) -> None:
    """Raises unless kerasx can turn off Keras's own scaling of losses and sum of gradients."""
    with strategy.scope():
        weight, layer = _variables.new_variable(0.0), keras.Layer(name="probe")
        optimizer = keras.optimizers.SGD(1.0, name="probe")
        optimizer.build([weight])

    def step() -> None:
        with models.keeping_added_losses(layer):
            layer.add_loss(tf.ones(()))
        # Squared, so that a division by the replicas and a sum over them cannot cancel out.
        loss = keras.losses.MeanSquaredError()(tf.zeros((1, 1)), tf.ones((1, 1))) ** 2
        optimizer.apply([loss + len(layer.losses)], [weight])

    with losses.unscaled(), optimizers.updating_locally(optimizer):
        tf.function(lambda: strategy.run(step), autograph=False)()
    if (moved := -_variables.to_numpy(weight)) != 1:
        raise guard.changed("train on several replicas", f"a test update was {moved}, not 1")


def check_activity_regularizers(model: keras.Model) -> None:
    """Refuses them if this Keras sums them over the batch: a replica's loss must be a mean."""
    for layer in models.all_layers(model):
        if layer.activity_regularizer is not None:
            probe = keras.layers.ActivityRegularization(l1=1.0)
            probe(tf.ones((2, 1)))
            if float(probe.losses[0]) > 1:
                raise ValueError(
                    f"Keras {keras.__version__} sums the activity regularizer of '{layer.name}' "
                    "over the batch, which cannot be right on several replicas. Upgrade Keras."
                )
            return


def branch(condition: Tensor, then: Function, otherwise: Function) -> None:
    """One `tf.cond` for all replicas, which could not synchronize inside separate ones."""
    place = _place.get()

    def placed(function: Function) -> Function:
        def run() -> None:
            with setting(_place, place):
                function()

        return run

    def across(strategy: tf.distribute.Strategy, condition: Tensor, *functions: Any) -> None:
        def each(function: Any) -> Function:
            def run() -> None:
                strategy.extended.call_for_each_replica(lambda f: f(), args=(function,))

            return run

        tf.cond(strategy.experimental_local_results(condition)[0], *map(each, functions))

    if isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy):
        tf.cond(condition, then, otherwise)  # There one program is traced for all replicas.
    else:
        context = tf.distribute.get_replica_context()
        context.merge_call(across, args=(condition, placed(then), placed(otherwise)))


def batch_offset() -> Tensor:
    """The place of this replica's first example in the global batch."""
    return _place.get().offset if _place.get() else 0


def summed(value: Tensor) -> Tensor:
    """The sum of every replica's `value`."""
    return _sum(value) if _place.get() else value


def sum_gradients(grads: Sequence[Tensor]) -> list[Tensor]:
    """The sum of each gradient over the replicas. One that is None stays None."""
    sums = iter(_sum([grad for grad in grads if grad is not None]))
    return [None if grad is None else next(sums) for grad in grads]


def pooled(grads: Sequence[Tensor]) -> Sequence[Tensor]:
    """See `Backend.pooled`. A stock model has divided its loss by the replicas already."""
    return list(_sum([_weighted(grad) if _place.get() else grad for grad in grads]))


def batch_share() -> Tensor | None:
    return _place.get().share if _place.get() else None


def global_batch(x: Tensor) -> Tensor:
    if (place := _place.get()) is None:
        context = tf.distribute.get_replica_context()
        if context is not None and context.num_replicas_in_sync > 1:
            raise ValueError(NO_GLOBAL_BATCH)
        return x
    place.is_gathered = True
    if x.dtype.is_complex:
        return tf.complex(global_batch(tf.math.real(x)), global_batch(tf.math.imag(x)))
    # Scattered, since XLA can pad only by constants, and the offset is the sum of an exchange.
    rows = place.offset + tf.range(tf.shape(x)[0])

    def gather(x: Tensor) -> Tensor:
        shape = tf.concat([[place.total], tf.shape(x)[1:]], 0)
        return tf.ensure_shape(_sum(tf.scatter_nd(rows[:, None], x, shape)), (None, *x.shape[1:]))

    def backward(grad: Tensor) -> Tensor:
        own = tf.gather(_sum(_weighted(tf.convert_to_tensor(grad))), rows)
        # What follows from here is weighted by this replica's share once more.
        return tf.math.divide_no_nan(own, tf.cast(place.share, own.dtype))

    if x.dtype.is_floating:
        return tf.custom_gradient(lambda x: (gather(tf.stop_gradient(x)), backward))(x)
    # A TPU sums no int64, and a GPU not always int32. Floats hold 16 bits at a time exactly.
    shifts = tf.range(0, 8 * x.dtype.size, 16, tf.int64)
    pieces = tf.bitwise.right_shift(tf.cast(x, tf.int64)[..., None], shifts) & 0xFFFF
    pieces = tf.cast(gather(tf.cast(pieces, tf.float32)), tf.int64)
    return tf.cast(tf.reduce_sum(tf.bitwise.left_shift(pieces, shifts), -1), x.dtype)


def _sum(values: Any) -> Nested:
    context = tf.distribute.get_replica_context()
    if _uses_collectives(context.strategy):
        return context.all_reduce("SUM", values)

    def total(strategy: tf.distribute.Strategy, values: Any) -> Nested:
        return tf.nest.map_structure(lambda value: strategy.reduce("SUM", value, axis=None), values)

    return context.merge_call(total, args=(values,))


def _uses_collectives(strategy: tf.distribute.Strategy) -> bool:
    """False for logical CPUs: they need none, and those of two strategies would collide."""
    local = isinstance(strategy, tf.distribute.MirroredStrategy)
    return not (local and _is_on_cpus(strategy))


def _is_on_cpus(strategy: tf.distribute.Strategy) -> bool:
    return all("CPU" in device for device in strategy.extended.worker_devices)


def _copied(leaf: Any) -> Any:
    """A replica's rows may be a view of the user's NumPy array, which TensorFlow would write to."""
    is_dense = isinstance(leaf, tf.Tensor) and leaf.dtype.is_numeric
    return tf.ensure_shape(tf.raw_ops.DeepCopy(x=leaf), leaf.shape) if is_dense else leaf


def _replica_id() -> Tensor:
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def _find_place(data: Nested) -> _Place:
    """Exchanges the replicas' batch sizes, to find this one's part of the global batch."""
    first = next(leaf for leaf in keras.tree.flatten(data) if leaf is not None)
    strategy = tf.distribute.get_strategy()
    replicas, hosts = strategy.num_replicas_in_sync, cluster.count_hosts(strategy)
    # Replicas are numbered host by host, but the hosts take the parts of a batch in turn.
    turn = _replica_id() % (replicas // hosts) * hosts + _replica_id() // (replicas // hosts)
    own, turns = tf.cast(tf.shape(first)[0], tf.float32), tf.range(replicas)
    counts = _sum(tf.where(turns == turn, own, 0.0))
    offset, total = tf.reduce_sum(tf.where(turns < turn, counts, 0.0)), tf.reduce_sum(counts)
    share = tf.math.divide_no_nan(own, total)
    if isinstance(strategy, tf.distribute.TPUStrategy) and first.shape[0] is not None:
        total = first.shape[0] * replicas  # All run one program, and XLA needs constant shapes.
    return _Place(tf.cast(offset, tf.int32), tf.cast(total, tf.int32), share)


def _weighted(value: Tensor) -> Tensor:
    """`value` times this replica's share. An empty replica's NaN counts as zero."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(_weighted(value.values), value.indices, value.dense_shape)
    return tf.math.multiply_no_nan(value, tf.cast(_place.get().share, value.dtype))


@contextlib.contextmanager
def _own_seeds(model: keras.Model) -> Iterator[None]:
    """Gives each replica its own random numbers, leaving the stored state equal on all."""
    states = models.seed_states(model)
    shift = tf.cast(_replica_id(), tf.int64) * tf.constant([SEED_STRIDE, 0], tf.int64)
    for state in states:
        state.assign_add(shift)
    yield
    for state in states:
        state.assign_sub(shift)


def _own_losses(model: keras.Model) -> Context:
    """A context that keeps this replica's `add_loss` values while the others run.

    Replicas share the layers and take turns at each `merge_call`, so they would overwrite them.
    """

    def merge_call(meet: Function, *args: Any, **kwargs: Any) -> Any:
        with models.keeping_added_losses(model):
            return meet(*args, **kwargs)

    return wrapped(tf.distribute.get_replica_context(), merge_call=merge_call)


def _sharing_gradients(place: _Place) -> Context:
    """A context that weights gradients through a layer's `all_reduce` by each replica's share."""

    def times(factor: Tensor, x: Tensor) -> Tensor:
        def backward(grad: Tensor) -> Tensor:
            return tf.math.multiply_no_nan(grad, tf.cast(factor, grad.dtype))

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(x)

    def all_reduce(reduce: Function, reduce_op: Any, value: Nested, options: Any = None) -> Nested:
        if not (isinstance(value, tf.Tensor) and value.dtype.is_floating):
            return reduce(reduce_op, value, options)
        own = times(tf.math.reciprocal_no_nan(place.share), value)
        return times(place.share, reduce(reduce_op, own, options))

    return wrapped(tf.distribute.get_replica_context(), all_reduce=all_reduce)


@contextlib.contextmanager
def _consistent_state(model: keras.Model) -> Iterator[None]:
    """Keeps BatchNorm statistics equal on all replicas, and an empty one's NaN out of metrics."""
    statistics = [
        weight
        for layer in models.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for weight in layer.non_trainable_weights
    ]
    totals = list(filter(_variables.is_float, model.metrics_variables))
    statistics_before = [tf.identity(variable.value) for variable in statistics]
    totals_before = [tf.identity(variable.value) for variable in totals]
    yield
    if statistics:
        # Changes are pooled, not values, so that statistics which did not move stay exact.
        pairs = list(zip(statistics, statistics_before, strict=True))
        changes = _sum([_weighted(variable - before) for variable, before in pairs])
        for (variable, before), change in zip(pairs, changes, strict=True):
            variable.assign(before + change)
    for variable, before in zip(totals, totals_before, strict=True):
        spoiled = (_place.get().share == 0) & ~tf.math.is_finite(variable.value)
        variable.assign(tf.where(spoiled, before, variable.value))


@contextlib.contextmanager
def _summing(optimizer: keras.Optimizer, dense: bool) -> Iterator[None]:
    """A context in which `optimizer.apply` sums the replicas' gradients first, and only then."""

    def sum_and_apply(
        apply: Function, grads: Sequence[Tensor], trainable_variables: Variables | None = None
    ) -> Any:
        if dense:
            grads = [None if grad is None else tf.convert_to_tensor(grad) for grad in grads]
        weighted = [None if grad is None else _weighted(grad) for grad in grads]
        return apply(sum_gradients(weighted), trainable_variables)

    leaves = _optimizers.leaves(optimizer).values()
    with (
        wrapped(optimizer, apply=sum_and_apply),
        together(map(optimizers.updating_locally, leaves)),
    ):
        yield
