"""Undoing and replaying a step on TensorFlow."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasx._util._patching import wrapped
from kerasx._util._types import Function, Nested, Tensor, Variables
from kerasx.backends import replaying
from kerasx.backends.tensorflow import compiling

# What Keras draws with. From one seed, XLA makes other numbers than TensorFlow's own kernels.
_DRAWS = ("binomial", "categorical", "gamma", "normal", "truncated_normal", "uniform")


def _on_replicas(variable: keras.Variable) -> tuple[tf.Variable, ...]:
    strategy = getattr(variable.value, "distribute_strategy", None)
    return strategy.experimental_local_results(variable.value) if strategy else (variable.value,)


def _read(variable: tf.Variable) -> Tensor:
    with tf.device(variable.device):
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


class Keeper(replaying.Keeper):
    """A copy shares its variable's memory, until TensorFlow next writes to that."""

    def __init__(self, variables: Variables, screened: Variables) -> None:
        self._raw = list(map(_on_replicas, variables))
        flat, added = [x for own in self._raw for x in own], list(map(_on_replicas, screened))

        def total(own: tuple[tf.Variable, ...]) -> Tensor:
            return tf.add_n([tf.cast(tf.reduce_sum(_read(x)), tf.float32) for x in own])

        self._copy, self._sums = (
            tf.function(function, autograph=False).get_concrete_function()
            for function in (lambda: list(map(_read, flat)), lambda: tf.stack([*map(total, added)]))
        )

    def copy(self) -> list[Nested]:
        copies = iter(self._copy())
        return [[next(copies) for _ in own] for own in self._raw]

    def restore(self, copies: list[Nested]) -> None:
        for own, values in zip(self._raw, copies, strict=True):
            for variable, value in zip(own, values, strict=True):
                variable.assign(value, read_value=False)

    def sums(self) -> np.ndarray:
        return np.asarray(self._sums().numpy())


class Replays(replaying.Replays):
    keeper = Keeper

    def obstacle(self, model: keras.Model) -> str | None:
        if isinstance(model.distribute_strategy, tf.distribute.TPUStrategy):
            return "a TPU cannot run a step layer by layer"
        if not type(model).make_train_function.__module__.startswith(("keras.", "kerasx.")):
            return "its own `make_train_function` may read any number of batches"
        return None

    @contextlib.contextmanager
    def eagerly(self, model: keras.Model) -> Iterator[None]:
        is_xla = model.jit_compile or getattr(model, "_asks_for_xla", False)
        with contextlib.ExitStack() as stack:
            if (is_xla or model in compiling.trained_by_xla) and not compiling.is_eager(model):
                draws = {f"stateless_{name}": _with_xla for name in _DRAWS}
                stack.enter_context(wrapped(tf.random, **draws))
            if is_xla and not compiling.is_eager(model):  # Else `masks.py` has kept them.
                stack.enter_context(wrapped(tf.nn.experimental, stateless_dropout=_with_xla))
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            yield

    def parts(self, model: keras.Model, batch: Nested) -> list[Nested]:
        strategy = model.distribute_strategy
        if strategy.num_replicas_in_sync == 1:
            return [batch]
        if not compiling.is_distributed(batch):  # `relay.py` reads whole batches.
            whole = tf.data.Dataset.from_tensors(batch)
            batch = next(iter(strategy.experimental_distribute_dataset(whole)))
        return list(strategy.experimental_local_results(batch))

    def joined(self, model: keras.Model, parts: list[Nested]) -> Nested:
        if (strategy := model.distribute_strategy).num_replicas_in_sync == 1:
            return parts[0]
        each = iter(parts)
        return strategy.experimental_distribute_values_from_function(lambda _: next(each))

    def replica(self) -> int:
        if (
            context := tf.distribute.get_replica_context()
        ) is None or not tf.distribute.has_strategy():
            return 0
        # Replicas are numbered worker by worker.
        return int(context.replica_id_in_sync_group) % len(context.strategy.extended.worker_devices)

    def seen(self, x: Any) -> np.ndarray | None:
        is_float = isinstance(x, tf.Tensor) and x.dtype.is_floating
        return np.asarray(x) if is_float and not tf.is_symbolic_tensor(x) else None

    def on_gradient(self, x: Tensor, change: Function) -> Tensor:
        same = tf.custom_gradient(lambda x: (tf.identity(x), change))(x)
        vars(same).update(vars(x))  # Keras leaves the logits of a softmax there, for the loss.
        return same


def _with_xla(draw: Function, *args: Any, **kwargs: Any) -> Tensor:
    """Compiles one random operation, although functions run eagerly."""
    leaves = tf.nest.flatten([args, kwargs])
    floats = [x for x in leaves if tf.is_tensor(x) and x.dtype.is_floating]

    def run(*given: Tensor) -> Tensor:  # As arguments, so that a gradient reaches them.
        inside = dict(zip(map(id, floats), given, strict=True))
        own = tf.nest.pack_sequence_as([args, kwargs], [inside.get(id(x), x) for x in leaves])
        return draw(*own[0], **own[1])

    function = tf.function(run, jit_compile=True, autograph=False)
    return function.get_concrete_function(*floats)(*floats)
