"""The adapter for TensorFlow and tf.distribute."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

import keras
import tensorflow as tf

from kerasx._keras import functions, models, pipelines
from kerasx._keras import optimizers as private_optimizers
from kerasx._keras.seeds import global_seed_state, tensorflow_generator
from kerasx._util import _variables
from kerasx._util._constants import LazyArray
from kerasx._util._patching import wrapped
from kerasx._util._types import Context, Data, Function, Nested, Part, State, Tensor, Variables
from kerasx.backends.base import WHOLE, Backend, Driven, HookedStep, StepHook, asked
from kerasx.backends.cluster import REFUSED
from kerasx.backends.tensorflow import (
    blocks,
    cluster,
    compiling,
    feeding,
    relay,
    replaying,
    replicas,
    saving,
    xla,
)

# Arrays that steps gather from are copied first, and larger ones may not fit in memory twice.
_MOST_COPIED = 2**30
_LOOPED = "kerasx_looped"


def _has_replicas(strategy: tf.distribute.Strategy) -> bool:
    return bool(strategy.num_replicas_in_sync > 1)


def _summed_rows(grad: tf.IndexedSlices) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted rows of the slices, the place of each in the sums, and the sums of equal rows."""
    # XLA cannot know the shapes of `tf.unique`.
    order = tf.argsort(grad.indices)
    rows = tf.gather(grad.indices, order)
    places = tf.cumsum(tf.cast(rows != tf.concat([rows[:1], rows[:-1]], 0), tf.int32))
    sums = tf.math.unsorted_segment_sum(tf.gather(grad.values, order), places, tf.size(rows))
    return rows, places, sums


class Adapter(Backend):
    loops = True
    cluster = cluster.Cluster()
    replays = replaying.Replays()

    def scope(self, model: keras.Model) -> Context:
        return nullcontext() if tf.distribute.has_strategy() else model.distribute_strategy.scope()

    def apply_outside_step(
        self, model: keras.Model, optimizer: keras.Optimizer, grads: Nested, variables: Variables
    ) -> None:
        strategy, apply = model.distribute_strategy, super().apply_outside_step
        shares = [grad / strategy.num_replicas_in_sync for grad in grads]  # Keras sums them.

        @tf.autograph.experimental.do_not_convert
        def update() -> None:
            apply(model, optimizer, shares, variables)

        tf.function(lambda: strategy.run(update), autograph=False)()

    def outside_step(self) -> Context:
        return tf.init_scope()

    def check(self, model: keras.Model, optimizers: Sequence[keras.Optimizer]) -> None:
        strategy = model.distribute_strategy
        for name, reason in REFUSED.values():
            if type(strategy).__name__.startswith(name):
                raise ValueError(
                    f"kerasx does not train under {name}: {reason}. Use MirroredStrategy, "
                    "MultiWorkerMirroredStrategy or TPUStrategy."
                )
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            private_optimizers.prepare_saving()
        if _has_replicas(strategy):
            replicas.check_activity_regularizers(model)
            for weight in model.weights:
                if not strategy.extended.variable_created_in_scope(weight.value):
                    raise ValueError(
                        f"The weight '{weight.path}' of '{model.name}' was made outside the scope "
                        f"of its {type(strategy).__name__}. Build the model inside "
                        "`with strategy.scope():`."
                    )
        for optimizer in optimizers:
            own = getattr(optimizer.variables[0].value, "distribute_strategy", None)
            if own is not strategy and any(s and _has_replicas(s) for s in (own, strategy)):
                raise ValueError(
                    f"The optimizer '{optimizer.name}' and the model '{model.name}' were not made "
                    "in the same strategy's scope. Make both inside `with strategy.scope():`, or "
                    "pass a factory such as `lambda: keras.optimizers.Adam()`."
                )

    def builds_before_training(self, model: keras.Model) -> bool:
        return compiling.has_strategy(model)

    def gathers_in_step(self, model: keras.Model, arrays: Nested) -> bool:
        # tf.data copies each batch four times, which is slow compared with a dense network's step.
        leaves = keras.tree.flatten(arrays)
        return (
            not compiling.has_strategy(model)
            and not tf.config.get_visible_devices("GPU")
            and all(leaf.dtype.kind in "biuf" for leaf in leaves)
            and sum(leaf.nbytes for leaf in leaves) <= _MOST_COPIED
        )

    def with_whole(self, data: Data, arrays: Nested) -> Data:
        whole = tf.nest.map_structure(tf.convert_to_tensor, arrays)
        return data.map(lambda x, *rest: (x | {WHOLE: whole}, *rest))

    def trace_on(self, model: keras.Model, batch: Nested) -> None:
        def call(batch: Nested) -> None:
            model.train_function(iter([batch]))

        loops = model.steps_per_execution > 1 or asked(model, "steps_per_execution")
        if not (loops or compiling.is_eager(model) or compiling.has_strategy(model)):
            tf.function(call, autograph=False).get_concrete_function(batch)

    def reads_ahead(self) -> bool:
        return True

    def distributes_data(self, model: keras.Model) -> bool:
        return compiling.has_strategy(model)

    def local_parts(self, model: keras.Model, batch: Nested) -> Sequence[Nested] | None:
        is_split = compiling.is_distributed(batch)
        return model.distribute_strategy.experimental_local_results(batch) if is_split else None

    def copy(self, value: Tensor) -> LazyArray:
        return saving.held(value) or super().copy(value)

    def running_sums(self, model: keras.Model) -> Part:
        if not _has_replicas(model.distribute_strategy):
            return super().running_sums(model)
        return saving.running_sums(model)

    def get_random(self) -> State:
        generator = tensorflow_generator()
        if generator is None:
            return {}
        return {"tensorflow": [_variables.to_numpy(generator.state), int(generator.algorithm)]}

    def set_random(self, state: State) -> None:
        if "tensorflow" in state:
            if (generator := tensorflow_generator()) is None:
                tf.random.set_global_generator(tf.random.Generator.from_state(*state["tensorflow"]))
            else:  # In place, since a traced function may have captured this generator.
                generator.reset(state["tensorflow"][0])

    def state_of(self, value: object) -> Part | None:
        return self.buffers(value.state)[""] if isinstance(value, tf.random.Generator) else None

    def buffers(self, value: object) -> dict[str, Part]:
        if isinstance(value, tf.Variable) and (value.dtype.is_numeric or value.dtype.is_bool):
            return {"": Part(lambda: _variables.to_numpy(value), value.assign)}
        return {}

    def noticing_lost_randomness(self, model: keras.Model, notice: Function) -> Context:
        def looking(step: Function, *args: Any) -> Nested:
            result = step(*args)
            if not tf.executing_eagerly():
                nodes = pipelines.nodes_of(tf.compat.v1.get_default_graph().as_graph_def())
                random = pipelines.RANDOM_OPERATIONS
                if names := sorted({node.op for node in nodes if random.fullmatch(node.op)}):
                    notice(names)
            return result

        return wrapped(model, train_step=looking)

    def hooked_function(
        self, model: keras.Model, hook: StepHook, make: Function, has_short_calls: bool
    ) -> Function:
        step = inspect.unwrap(model.train_step, stop=inspect.ismethod)
        is_stock_step = getattr(step, "__func__", None) is keras.Model.train_step
        may_replace = functions.is_keras_own(make) and not _has_replicas(model.distribute_strategy)
        if may_replace and (is_stock_step or has_short_calls or model.steps_per_execution == 1):
            # It takes any number of steps, and the time that it saves offsets the hooks' cost.
            return compiling.on_one_device(model, HookedStep(model.train_step, hook))
        return super().hooked_function(model, hook, make, has_short_calls)

    def looped(self, model: keras.Model, function: Function, kind: str) -> Function:
        if (
            model.steps_per_execution > 1
            or compiling.is_eager(model)
            or compiling.has_strategy(model)
        ):
            return function
        if _LOOPED not in vars(function):  # Kept there, so that it goes when that one is outdated.
            vars(function)[_LOOPED] = compiling.on_one_device(model, getattr(model, f"{kind}_step"))
        return cast(Function, vars(function)[_LOOPED])

    def make_function(self, model: keras.Model, kind: str) -> Function:
        step = getattr(model, f"{kind}_step")
        if _has_replicas(model.distribute_strategy):
            return replicas.make_function(model, step, kind == "train")
        return compiling.on_one_device(model, step)

    def gradients(
        self, model: keras.Model, forward: Function, groups: Sequence[Variables]
    ) -> tuple[list[list[Tensor]], Nested]:
        def forward_and_back() -> tuple[list[list[Tensor]], Nested]:
            with tf.GradientTape(len(groups) > 1, watch_accessed_variables=False) as tape:
                tape.watch([variable.value for group in groups for variable in group])
                losses, extra = forward()
            return [
                tape.gradient(loss, [variable.value for variable in group])
                for loss, group in zip(losses, groups, strict=True)
            ], extra

        grads, extra = self.compiled(forward_and_back)
        return grads, extra

    def input_gradient(self, function: Function, x: Nested) -> Nested:
        x = tf.nest.map_structure(tf.identity, x)  # `function` may also use the originals.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            y = function(x)
        found = tape.gradient(y, x, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        return tf.nest.map_structure(tf.convert_to_tensor, found)

    def branch(
        self, model: keras.Model, condition: Tensor, then: Function, otherwise: Function
    ) -> None:
        if _has_replicas(model.distribute_strategy):
            replicas.branch(condition, then, otherwise)
        else:
            tf.cond(condition, then, otherwise)

    def run_if(self, condition: Tensor, action: Function, variables: Variables) -> None:
        branch = replicas.branch if tf.distribute.has_strategy() else tf.cond
        branch(condition, action, lambda: None)

    def without_summing(self, optimizer: keras.Optimizer) -> Context:
        # On one device too: inside a branch, Keras's sum refuses tensors from outside it.
        return private_optimizers.updating_locally(optimizer)

    def pooled(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        strategy = tf.distribute.get_strategy()
        return replicas.pooled(grads) if _has_replicas(strategy) else grads

    def global_seeds(self) -> Variables:
        if tf.distribute.has_strategy():  # All replicas would share the one state.
            return ()
        with tf.init_scope():
            return [global_seed_state()]

    def dense(self, x: Tensor, dtype: str) -> Tensor:
        x = tf.convert_to_tensor(x.value if isinstance(x, keras.Variable) else x)
        return x if x.dtype == dtype else tf.cast(x, dtype)

    def update_rows(self, grad: Tensor, variables: Variables, compute: Function) -> None:
        if not isinstance(grad, tf.IndexedSlices):
            super().update_rows(grad, variables, compute)
            return
        rows, places, sums = _summed_rows(grad)
        raw = [v.value if isinstance(v, keras.Variable) else v for v in variables]
        # A row that was used twice is written twice, with the same values.
        with tf.control_dependencies([sums]):  # Or the table, still in use, would be copied.
            results = compute(tf.gather(sums, places), *(tf.gather(v, rows) for v in raw))
        for variable, result in zip(raw, results, strict=True):
            variable.scatter_update(tf.IndexedSlices(result, rows))
        if not models.traces_for_xla():
            # After a scatter each read would copy the table, and Keras reads it whole to look up.
            tf.raw_ops.DisableCopyOnRead(resource=raw[0].handle)

    def whole_gradients(self, model: keras.Model, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        if not _has_replicas(model.distribute_strategy) or isinstance(model, Driven):
            return grads
        # A stock optimizer sums them only after it has clipped them.
        return replicas.sum_gradients(grads)

    def entries(self, grad: Tensor) -> Tensor:
        return _summed_rows(grad)[2] if isinstance(grad, tf.IndexedSlices) else grad

    def assign_if(self, condition: Tensor, variables: Variables, compute: Function) -> None:
        def once(_: Tensor) -> list[bool]:
            _variables.assign(variables, compute())
            return [False]

        # In a `cond`, XLA copies even the variables that it skips.
        if models.traces_for_xla() or compiling.may_go_to_xla.get():
            tf.while_loop(lambda due: due, once, [condition], parallel_iterations=1)
        else:
            tf.cond(condition, lambda: _variables.assign(variables, compute()), lambda: None)

    def read(self, variable: keras.Variable) -> Tensor:
        return tf.convert_to_tensor(variable.value)

    def move_toward(self, variables: Variables, targets: Variables, fraction: Tensor) -> None:
        if tf.distribute.has_strategy():  # A raw kernel knows nothing of replicas.
            super().move_toward(variables, targets, fraction)
            return
        for variable, target in zip(variables, targets, strict=True):
            # One kernel multiplies and subtracts in place, which saves a pass over the weights.
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.value.handle,
                alpha=tf.cast(fraction, variable.dtype),
                delta=variable.value - tf.cast(target.value, variable.dtype),
            )

    open_pass = staticmethod(feeding.open_pass)
    reading_in_python = staticmethod(relay.relaying)
    portion = staticmethod(feeding.Portion)
    trainer = staticmethod(feeding.trainer)
    in_blocks = staticmethod(blocks.in_blocks)
    iterator_state = staticmethod(saving.iterator_state)
    set_iterator_state = staticmethod(saving.set_iterator_state)
    batch_offset = staticmethod(replicas.batch_offset)
    batch_share = staticmethod(replicas.batch_share)
    summed = staticmethod(replicas.summed)
    global_batch = staticmethod(replicas.global_batch)
    compiles_passes = staticmethod(xla.is_on)
    compiled = staticmethod(xla.compiled)
