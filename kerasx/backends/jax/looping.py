"""Runs many steps in one JAX call, on one device.

Keras's own loop is a different program from its single step, compiles a second time for an epoch's
last batches, and may round differently. This one calls the single step as it is, on any number of
batches, so the weights do not depend on how the steps are divided between calls.
"""

import collections
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from kerasx._keras import functions, iterators
from kerasx._util._types import Function, Nested, Tensor
from kerasx.backends import portion
from kerasx.backends.base import CHUNK_BYTES

_LONGEST_CHUNK = 128
_ALIGNMENT = 64  # On a CPU, JAX takes an array at such an address without a copy.
_FUSED_BYTES = 1024  # XLA makes one kernel of a loop that touches fewer, which rounds differently.
_looped = weakref.WeakKeyDictionary[Function, Function]()


@dataclasses.dataclass
class Chunk:
    """Batches of one `shapes`, and the `length` to which they can be stacked, or 0."""

    batches: list[Nested]
    shapes: Any
    length: int


class Portion(portion.Portion):
    """It is also the iterator that Keras's train function takes."""

    _placed: Iterator[Nested] | None = None

    def __iter__(self) -> "Portion":
        return self

    def __next__(self) -> Nested:
        self._placed = self._placed or iterators.on_jax_devices(self.read(), self.full_count)
        return next(self._placed)

    def pieces(self) -> Iterator[Any]:
        """What to hand to the function, one after another. Each is read while the last one runs."""
        if not self.is_paced:
            yield from [self] if self.read() else []
            return
        is_read = self.taken is not None
        source = self.batches if is_read else self._fetching()
        self.taken = 0
        for shapes, same in itertools.groupby(source, _shapes):
            length = _chunk_length(shapes[1])
            while batches := list(itertools.islice(same, length or 1)):
                self.batches = self.batches or batches[:1]  # It tells the shapes.
                self.taken += len(batches)
                yield Chunk(batches, shapes, length)


def looped(single: Function) -> Function:
    """`single(state, iterator)`, which Keras has made for one step, that also takes a `Chunk`."""
    if single not in _looped:  # Weakly: while `single` lives, JAX gives its trace to later ones.
        _looped[single] = _chunk_runner(weakref.proxy(single))
    run_chunk = _looped[single]

    def function(state: Nested, data: Any) -> Any:
        return run_chunk(state, data) if isinstance(data, Chunk) else single(state, data)

    return functions.marked(function)


def _chunk_runner(single: Function) -> Function:
    def step(state: Nested, batch: Nested) -> Any:
        return single(state, iter([batch]))

    @functools.partial(jax.jit, donate_argnums=0)
    def loop(state: Nested, stacked: Nested, count: Tensor) -> Any:
        def body(index: Tensor, carried: tuple[Nested, Nested]) -> Any:
            batch = jax.tree.map(lambda array: array[index], stacked)
            # Else XLA would merge the slicing with the step, and round differently.
            logs, after = step(carried[1], jax.lax.optimization_barrier(batch))
            return logs, jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(after))

        no_logs = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(body, 0, (None, state))[0])
        return jax.lax.fori_loop(0, count, body, (no_logs, state))

    verdicts: dict[Any, bool] = {}
    # The logs of the last two calls. To wait for them keeps calls from piling up on the device.
    latest = collections.deque[Nested]([None, None], maxlen=2)

    def run_chunk(state: Nested, chunk: Chunk) -> Any:
        if chunk.length and chunk.shapes not in verdicts:
            verdicts[chunk.shapes] = _gains_from_loop(step, state, _on_device(chunk.batches[0]))
        if verdicts.get(chunk.shapes):
            stacked = _on_device(_stacked(chunk.batches, chunk.length))
            jax.block_until_ready(latest[1])
            logs, state = loop(state, stacked, len(chunk.batches))
            latest.append(logs)
            return logs, state
        for batch in map(_on_device, chunk.batches):
            jax.block_until_ready(latest[0])
            logs, state = step(state, batch)
            latest.append(logs)
        return logs, state

    return run_chunk


def _gains_from_loop(step: Function, state: Nested, batch: Nested) -> bool:
    """Whether a loop can carry the step's state, and would round as the single step does.

    On a CPU, convolutions in a loop round differently, and take five times as long.
    """
    program, (_, after) = jax.make_jaxpr(step, return_shape=True)(state, batch)
    types = [[(x.shape, x.dtype) for x in jax.tree.leaves(each)] for each in (state, after)]
    return types[0] == types[1] and _bytes(types[0]) >= _FUSED_BYTES and not _convolves(program)


def _convolves(value: Any) -> bool:
    """Whether a program, or any that one of its operations holds, has a convolution."""
    if isinstance(value, tuple | list):
        return any(map(_convolves, value))
    return any(
        step.primitive.name.startswith("conv_") or _convolves(list(step.params.values()))
        for step in getattr(value, "eqns", ())
    )


def _on_device(batch: Nested) -> Nested:
    return next(iterators.on_jax_devices([batch], 1))


def _shapes(batch: Nested) -> tuple[Any, tuple[Any, ...]]:
    """The batch's structure, and the shape and type of each part that is a dense NumPy array."""
    leaves, structure = jax.tree.flatten(batch, lambda x: hasattr(x, "shape"))
    return structure, tuple((x.shape, x.dtype) if _is_dense(x) else None for x in leaves)


def _is_dense(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and not leaf.dtype.hasobject


def _chunk_length(shapes: tuple[Any, ...]) -> int:
    """How many such batches a chunk has room for, or 0 if they cannot be stacked."""
    return max(min(CHUNK_BYTES // max(_bytes(shapes), 1), _LONGEST_CHUNK), 1) if all(shapes) else 0


def _bytes(shapes: Iterable[Any]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)


def _stacked(batches: list[Nested], length: int) -> Nested:
    def stack(*same: np.ndarray) -> np.ndarray:
        size = length * same[0].nbytes
        room = np.empty(size + _ALIGNMENT, "uint8")  # What no batch fills is never read.
        room = room[-room.ctypes.data % _ALIGNMENT :][:size]
        stacked = room.view(same[0].dtype).reshape(length, *same[0].shape)
        for index, array in enumerate(same):
            stacked[index] = array
        return stacked

    return jax.tree.map(stack, *batches)
