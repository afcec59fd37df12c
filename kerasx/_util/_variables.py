"""Reading, setting and comparing variables."""

import ctypes
import math
import platform
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._util import _constants
from kerasx._util._constants import LazyArray, ShardedArray, to_bytes
from kerasx._util._types import T, Tensor


def is_sharded(value: Any) -> bool:
    """Whether `value` is a JAX array, or holds one, that has parts in other processes."""
    if isinstance(value, ShardedArray):
        return True
    if keras.backend.backend() != "jax":
        return False
    import jax

    if not isinstance(value, (keras.Variable, jax.Array)) or jax.process_count() == 1:
        return False
    sharding = getattr(
        value.value if isinstance(value, keras.Variable) else value, "sharding", None
    )
    return not (sharding is None or sharding.is_fully_addressable or sharding.is_fully_replicated)


def check_whole(feature: str, variables: Iterable[keras.Variable]) -> None:
    """Raises if any of `variables` is sharded over several processes."""
    if any(map(is_sharded, variables)):
        _constants.refuse_spread(feature)


def values_of(variables: Iterable[keras.Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]


def to_numpy(value: Tensor | keras.Variable) -> np.ndarray:
    """A tensor's or variable's value on the host. It may share memory with the variable."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, keras.Variable):
        value = value.value
    if hasattr(value, "read_value"):  # TensorFlow's. NumPy cannot convert a distributed scalar.
        return np.asarray(value.read_value().numpy())
    check_whole("Reading a value", [value])
    return np.asarray(keras.ops.convert_to_numpy(value))


def as_array(value: Any) -> np.ndarray:
    """`np.asarray` for a user's argument, which may be or hold tensors on any device."""
    if keras.ops.is_tensor(value):
        return to_numpy(value)
    if isinstance(value, list | tuple) and any(map(keras.ops.is_tensor, keras.tree.flatten(value))):
        value = keras.tree.map_structure(as_array, value)
    return np.asarray(value)


def detached(state: Any) -> Any:
    """A copy of lists and dicts in which each variable has become an array of its own."""
    if isinstance(state, list):
        return list(map(detached, state))
    if isinstance(state, dict):
        return {key: detached(value) for key, value in state.items()}
    if not isinstance(state, keras.Variable):
        return state
    return (
        ShardedArray(keras.ops.copy(state.value)) if is_sharded(state) else to_numpy(state).copy()
    )


def assign(variables: Iterable[keras.Variable], values: Iterable[Any]) -> None:
    """Assigns each value to its variable. A value may also be a `LazyArray`."""
    for variable, value in zip(variables, values, strict=True):
        if isinstance(value, ShardedArray):
            value = keras.ops.copy(value.array)  # JAX's next step deletes its input arrays.
        elif isinstance(value, LazyArray | np.ndarray | float):
            value = _placed(np.asarray(value) if isinstance(value, LazyArray) else value, variable)
        variable.assign(value)


def _placed(value: np.ndarray | float, like: keras.Variable) -> Tensor:
    """`value`, sharded as `like` is if that spans several JAX processes.

    Given a host array, JAX would compare it between the processes, and refuse a NaN.
    """
    if keras.backend.backend() != "jax" or keras.distribution.distribution() is None:
        return value
    import jax

    sharding = getattr(like.value, "sharding", None)
    if sharding is None or sharding.is_fully_addressable or np.shape(value) != tuple(like.shape):
        return value
    array = np.asarray(value, like.value.dtype)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def zero(variables: Iterable[keras.Variable]) -> None:
    for variable in variables:
        variable.assign(keras.ops.zeros_like(variable.value))  # This keeps the sharding.


def is_finite(variable: keras.Variable) -> bool:
    """As `all_finite`, for a variable of any dtype."""
    return not is_float(variable) or all_finite(variable)


def all_finite(value: keras.Variable | LazyArray | np.ndarray) -> bool:
    """Whether it holds no NaN or infinity. For a sharded value, all workers must call this."""
    if is_sharded(value):
        array = value.array if isinstance(value, ShardedArray) else value
        return bool(keras.ops.all(keras.ops.isfinite(array)))
    return bool(
        np.isfinite(value.read() if isinstance(value, LazyArray) else to_numpy(value)).all()
    )


def is_float(variable: keras.Variable) -> bool:
    return keras.backend.is_float_dtype(variable.dtype)


def is_large(variables: Iterable[keras.Variable]) -> bool:
    return 4 * sum(math.prod(variable.shape) for variable in variables) > _constants.LARGE


def release_memory(variables: Iterable[keras.Variable]) -> None:
    """Returns freed memory to the system, after work on large variables.

    glibc would otherwise keep each thread's freed copies for that thread.
    """
    if is_large(variables) and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def unique(items: Iterable[T]) -> list[T]:
    """`items` without repeats, by identity: variables compare element by element."""
    return list({id(item): item for item in items}.values())


def without(items: Iterable[T], others: Iterable[object]) -> list[T]:
    """`items` that are not among `others`, by identity."""
    excluded = set(map(id, others))
    return [item for item in items if id(item) not in excluded]


def overlap(items: Sequence[object], others: Iterable[object]) -> bool:
    """Whether any of `items` is among `others`, by identity."""
    return len(without(items, others)) < len(items)


def checksum(variables: Iterable[keras.Variable]) -> int:
    """A CRC of the float variables, or of this process's shards, to detect changes to them."""
    found = 0
    for variable in filter(is_float, variables):
        here = variable.value.addressable_shards if is_sharded(variable) else ()
        for part in [shard.data for shard in here] or [variable]:
            found = zlib.crc32(to_bytes(to_numpy(part)), found)
    return found


def fingerprint(model: keras.Model) -> int:
    """The `checksum` of the model's weights."""
    return checksum(model.weights)


def non_finite(model: keras.Model) -> list[str]:
    """The paths of the weights that hold NaN, and of the learned ones that hold an infinity.

    Other weights, such as masks and bounds, may be infinite on purpose.
    """

    def is_broken(weight: keras.Variable) -> bool:
        learned = weight.trainable or weight.name.startswith("moving_")
        return not is_finite(weight) and (learned or bool(keras.ops.any(keras.ops.isnan(weight))))

    return [weight.path for weight in model.weights if is_broken(weight)]


def new_variable(value: Any, dtype: str = "float32", name: str = "control") -> keras.Variable:
    """A variable that every replica holds and updates for itself."""
    initializer, shape = keras.initializers.Constant(value), np.shape(value)
    return keras.Variable(initializer, shape, dtype, trainable=False, aggregation="none", name=name)


def narrowed(array: np.ndarray) -> np.ndarray:
    """Converts float64 to Keras's `floatx`, as `fit` does."""
    return array.astype(keras.config.floatx(), copy=False) if array.dtype == float else array
