"""Arrays that are spread over JAX processes. Each writes its own parts, with Orbax."""

import functools
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from kerasx._util._constants import to_bytes
from kerasx._util._types import State, Tensor
from kerasx.backends.cluster import Workers


@functools.cache
def checkpointer() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError(
            "Weights that are spread over several processes are saved with Orbax. Run "
            "`pip install orbax-checkpoint`."
        ) from error
    return orbax.checkpoint.StandardCheckpointer()


def checksum(array: Tensor, workers: Workers) -> int:
    """The CRC of the whole array. It is linear, so the workers exchange only one number each."""
    own = np.zeros(array.shape, array.dtype)
    of_zeros = zlib.crc32(to_bytes(own))
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            own[shard.index] = shard.data
    parts = workers.numbers(zlib.crc32(to_bytes(own)) ^ of_zeros)
    return functools.reduce(operator.xor, parts, of_zeros)


def bit_sum(array: Tensor) -> int:
    """A checksum that the devices compute, since Orbax keeps none. All workers must call it."""
    return int(_bit_sum(array))


@jax.jit
def _bit_sum(array: Tensor) -> Tensor:
    if array.dtype != bool:
        bits = min(8 * array.dtype.itemsize, 32)
        array = jax.lax.bitcast_convert_type(array, f"uint{bits}")
    return array.astype("uint32").sum(dtype="uint32")


def describe(array: Tensor) -> State:
    """An array's dtype, shape, sharding and `bit_sum`. All workers must call it."""
    return {
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "axes": list(array.sharding.spec),
        "bit_sum": bit_sum(array),
    }


def write(path: str, arrays: Sequence[Tensor]) -> Callable[[], None]:
    """Copies this process's parts, and returns the function that waits until all are on disk."""
    checkpointer().save(path, {str(index): array for index, array in enumerate(arrays)})
    return checkpointer().wait_until_finished


def read(path: str, descriptions: Sequence[State]) -> list[Tensor]:
    """The arrays, laid out as they were as far as the present devices allow."""
    wanted = {
        str(index): jax.ShapeDtypeStruct(each["shape"], each["dtype"], sharding=_sharding(each))
        for index, each in enumerate(descriptions)
    }
    return list(map(checkpointer().restore(path, wanted).get, wanted))


def _sharding(description: State) -> Any:
    if (distribution := keras.distribution.distribution()) is None:
        return SingleDeviceSharding(jax.local_devices()[0])
    mesh = distribution.device_mesh.backend_mesh
    axes = [
        axis if isinstance(axis, str) and not size % mesh.shape.get(axis, size + 1) else None
        for axis, size in zip(description["axes"], description["shape"], strict=False)
    ]
    return NamedSharding(mesh, PartitionSpec(*axes))
