"""State that TensorFlow keeps in its own way: of iterators, and of each replica's metrics."""

import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasx import _variables
from kerasx._constants import Constant
from kerasx._types import Part, Tensor

_FILES = ("state.index", "state.data-00000-of-00001")


def held(value: Tensor) -> Constant | None:
    """A variable in the host's memory, with no copy: TensorFlow makes one before it next writes."""
    if not isinstance(value, keras.Variable) or value.dtype not in ("float32", "float64"):
        return None
    if "CPU" not in value.value.device:
        return None
    return Constant.of(np.asarray(memoryview(value.value.read_value())))


def of_iterator(iterator: Any) -> list[np.ndarray] | None:
    if not isinstance(iterator, tf.data.Iterator):
        return None
    with tempfile.TemporaryDirectory() as folder:
        try:
            tf.train.Checkpoint(iterator=iterator).write(f"{folder}/state")
        except tf.errors.OpError:  # Not every dataset has a state to give.
            return None
        return [np.fromfile(Path(folder, name), "uint8") for name in _FILES]


def set_iterator(iterator: Any, state: list[np.ndarray]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in zip(_FILES, state, strict=True):
            content.tofile(Path(folder, name))
        try:
            tf.train.Checkpoint(iterator=iterator).read(f"{folder}/state").assert_consumed()
        except tf.errors.OpError as error:
            raise ValueError(
                "The `tf.data` pipeline is not the one whose position was saved. Build it as "
                f"before, or use another folder. {error.message}"
            ) from error


def running_sums(model: keras.Model) -> Part:
    """Each replica's own, since sums that were split anew would round differently."""
    strategy = model.distribute_strategy

    def get() -> list[np.ndarray]:
        return [_gather(strategy, variable.value) for variable in model.metrics_variables]

    def put(state: list[np.ndarray]) -> None:
        for variable, values in zip(model.metrics_variables, state, strict=True):
            if variable.value.synchronization != tf.VariableSynchronization.ON_READ:
                _variables.assign([variable], values[:1])
                continue
            if len(values) != strategy.num_replicas_in_sync:
                first = np.zeros((strategy.num_replicas_in_sync, *values.shape[1:]), values.dtype)
                first[0], values = values.sum(0), first
            _assign_own(strategy, variable.value, values)

    return Part(get, put)


def _assign_own(strategy: tf.distribute.Strategy, variable: Any, values: np.ndarray) -> None:
    own = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(values[context.replica_id_in_sync_group])
    )
    parts = map(strategy.experimental_local_results, (variable, own))
    for component, value in zip(*parts, strict=True):
        component.assign(value)


def _gather(strategy: tf.distribute.Strategy, variable: Any) -> np.ndarray:
    if variable.synchronization != tf.VariableSynchronization.ON_READ:
        return np.asarray(variable.read_value().numpy())[None]
    components = list(strategy.experimental_local_results(variable))

    def own(_: Any) -> Tensor:
        with tf.device((component := components.pop(0)).device):
            return component.read_value()[None]

    values = strategy.experimental_distribute_values_from_function(own)
    return np.asarray(strategy.gather(values, axis=0).numpy())
