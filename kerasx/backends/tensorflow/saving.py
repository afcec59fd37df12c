"""State that TensorFlow keeps in its own way: of iterators, and of each replica's metrics."""

import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasx._util import _variables
from kerasx._util._constants import LazyArray
from kerasx._util._types import Part, Tensor

_FILES = ("state.index", "state.data-00000-of-00001")


def held(value: Tensor) -> LazyArray | None:
    """A float variable's value without a copy, or None if it is not in the host's memory.

    The value cannot change later, because TensorFlow copies a shared buffer before it writes.
    """
    if not isinstance(value, keras.Variable) or value.dtype not in ("float32", "float64"):
        return None
    tensor = value.value.read_value()
    return LazyArray.of(np.asarray(memoryview(tensor))) if "CPU" in tensor.backing_device else None


def iterator_state(iterator: Any) -> list[np.ndarray] | None:
    if not isinstance(iterator, tf.data.Iterator):
        return None
    with tempfile.TemporaryDirectory() as folder:
        try:
            tf.train.Checkpoint(iterator=iterator).write(f"{folder}/state")
        except tf.errors.OpError:  # Not every dataset has a state to give.
            return None
        return [np.fromfile(Path(folder, name), "uint8") for name in _FILES]


def set_iterator_state(iterator: Any, state: list[np.ndarray]) -> None:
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
    """The metrics' variables of each replica. A total, split again, would round differently."""
    strategy = model.distribute_strategy

    def get() -> list[np.ndarray]:
        variables = [variable.value for variable in model.metrics_variables]
        rows = _rows(strategy, variables)
        pieces = np.split(rows, np.cumsum([v.shape.num_elements() for v in variables]), axis=1)
        return [
            piece.reshape(len(rows), *variable.shape).astype(variable.dtype.as_numpy_dtype)
            for variable, piece in zip(variables, pieces, strict=False)
        ]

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


def _rows(strategy: tf.distribute.Strategy, variables: list[Any]) -> np.ndarray:
    """One row of all its values for each replica, so that workers exchange them only once."""
    copies = [strategy.experimental_local_results(variable) for variable in variables]
    rows = [
        np.concatenate([[0.0], *(own[index].read_value().numpy().ravel() for own in copies)])[1:]
        for index in range(len(strategy.extended.worker_devices))
    ]
    if len(rows) == strategy.num_replicas_in_sync:
        return np.array(rows)
    local = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant(rows.pop(0)[None])
    )
    return np.asarray(strategy.gather(local, axis=0).numpy())
