"""Undoing and replaying a step on JAX."""

import collections
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from kerasx._keras import jax_arrays
from kerasx._util import _variables
from kerasx._util._types import Context, Function, Nested, Tensor
from kerasx.backends import replaying


@jax.jit
def _copies(arrays: list[Tensor]) -> list[Tensor]:
    return list(map(jax.numpy.copy, arrays))


@jax.jit
def _sums(arrays: list[Tensor]) -> Tensor:
    return jax.numpy.array([array.sum(dtype="float32") for array in arrays])


def _copied(arrays: list[Tensor]) -> list[Tensor]:
    """Copies that lie on the devices of their originals, which a step may then delete."""
    # Even with no distribution, Keras's global seed stays on the devices where it was first used.
    groups = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        groups[frozenset(array.sharding.device_set)].append(index)
    found: dict[int, Tensor] = {}
    for group in groups.values():
        found.update(zip(group, _copies([arrays[index] for index in group]), strict=True))
    return [found[index] for index in range(len(arrays))]


class Keeper(replaying.Keeper):
    def copy(self) -> list[Nested]:
        return _copied(jax_arrays.arrays_of(self._variables))

    def restore(self, copies: list[Nested]) -> None:
        jax_arrays.set_arrays(self._variables, _copied(copies))

    def sums(self) -> np.ndarray:
        return np.asarray(_sums(jax_arrays.arrays_of(self._screened)))


class Replays(replaying.Replays):
    keeper = Keeper

    def obstacle(self, model: keras.Model) -> str | None:
        is_spread = any(map(_variables.is_sharded, model.weights))
        return "its weights are spread over several processes" if is_spread else None

    def rows_in_step(self, read: range, total: int) -> range:
        return range(total)

    def eagerly(self, model: keras.Model) -> Context:
        return jax.disable_jit()

    def seen(self, x: Any) -> np.ndarray | None:
        if not (isinstance(x, jax.Array) and jax.numpy.issubdtype(x.dtype, jax.numpy.floating)):
            return None
        x = jax.lax.stop_gradient(x)  # It leaves a tracer only under `vmap`, `remat` and the like.
        if isinstance(x, jax.core.Tracer):
            return None
        with jax.disable_jit(False):  # Or the gather would give only this process's rows.
            return np.asarray(process_allgather(x, tiled=True) if _variables.is_sharded(x) else x)

    def on_gradient(self, x: Tensor, change: Function) -> Tensor:
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, grad: (change(grad),))
        return same(x)
