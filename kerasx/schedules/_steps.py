"""Integer arithmetic on steps, since float32 cannot tell neighbouring steps apart past 2**24.

Steps are int64 wherever the backend has it. Use Python's operators and the functions here on
them: on torch and JAX, `keras.ops` narrows int64 to int32 unless it is told the type.
"""

import numbers
from contextlib import nullcontext, suppress
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._util import _checks
from kerasx._util._types import Context, Tensor

_BACKEND = keras.backend.backend()
LAST_INT32 = 2**31 - 1
_PLAIN = numbers.Real | np.ndarray | np.generic | list | tuple | range


def as_step(step: Any) -> Tensor:
    """Returns `step` as an int64 tensor, or as int32 on JAX without 64-bit types."""
    dtype = _dtype()
    if isinstance(step, _PLAIN):
        return ops.convert_to_tensor(_as_array(step).astype(dtype), dtype)
    if _BACKEND == "tensorflow" or ops.dtype(step) not in ("int32", "uint32"):
        return ops.cast(step, dtype)
    # Keras counts in int32 here, so a negative step is one past 2**31 that has wrapped around.
    if dtype == "int64":
        return ops.cast(step, dtype) % 2**32
    step = ops.cast(step, "int32")
    return select(step < 0, LAST_INT32, step)


def wide_enough(step: Any) -> Context:
    """The context in which to compute with `step`: on JAX, a large one needs 64-bit types."""
    if _BACKEND != "jax" or not isinstance(step, _PLAIN):
        return nullcontext()
    # Half the range is kept free for the sums in a formula.
    if np.abs(_as_array(step)).max(initial=0) < 2**30:
        return nullcontext()
    import jax

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def like(step: Tensor, values: Any) -> Tensor:
    """Returns Python integers as a tensor of the step's type."""
    return ops.convert_to_tensor(np.asarray(values, ops.dtype(step)), ops.dtype(step))


def last(step: Tensor) -> int:
    """Returns the largest step that the type of `step` holds."""
    return int(np.iinfo(ops.dtype(step)).max)


def select(condition: Tensor, chosen: Any, other: Tensor) -> Tensor:
    """`ops.where` for integers, which keeps the type of `other`."""
    mask = ops.cast(condition, ops.dtype(other))
    return mask * chosen + (1 - mask) * other


def take(table: Tensor, index: Tensor) -> Tensor:
    """`ops.take` for integers, which keeps their type."""
    if _BACKEND == "tensorflow":
        return ops.take(table, index)
    return table[index[None]][0]  # torch would wait for the device to read a scalar index.


def at_least(step: Tensor, bound: Any) -> Tensor:
    """Returns the larger of the two."""
    return ops.maximum(step, bound) if _BACKEND == "tensorflow" else step.clip(bound, None)


def at_most(step: Tensor, bound: Any) -> Tensor:
    """Returns the smaller of the two."""
    return ops.minimum(step, bound) if _BACKEND == "tensorflow" else step.clip(None, bound)


def between(x: Tensor, low: float, high: float) -> Tensor:
    """`ops.clip`, which keeps the type of `x`, and on torch takes a fraction of the time."""
    return ops.clip(x, low, high) if _BACKEND == "tensorflow" else x.clip(low, high)


def add(step: Tensor, count: Any) -> Tensor:
    """Returns the sum, which stops at the ends of the step's type and does not wrap around."""
    end = last(step)
    if isinstance(count, int):
        return (at_most(step, end - count) if count > 0 else at_least(step, -end - count)) + count
    return step + at_most(at_least(count, -end - at_most(step, 0)), end - at_least(step, 0))


def ahead(step: Tensor, count: int) -> Any:
    """Returns `step + count`. On JAX, a step that is not being traced may grow beyond int32."""
    if _BACKEND == "jax":
        with suppress(TypeError):  # It is being traced.
            return np.asarray(step, "int64") + count
    return add(step, count)


def _dtype() -> str:
    if _BACKEND != "jax":
        return "int64"
    import jax

    return jax.dtypes.canonicalize_dtype(np.int64).name


def _as_array(step: Any) -> np.ndarray:
    array = np.asarray(step)
    if array.dtype.kind in "OSU" or not np.all(np.abs(array.astype("float64")) <= 2.0**62):
        _checks.refuse("step", "a number up to 2**62, or an array or tensor of them", step)
    return array.astype("int64")
