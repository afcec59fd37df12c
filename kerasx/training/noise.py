"""Random numbers that are a hash of (seed, purpose, count, example, column).

A backend's own generator gives other numbers under XLA than without, and for half a batch than
for the whole. A hash in `keras.ops` gives the same on every backend, compiler and replica.
"""

import dataclasses
import math

from keras import ops

from kerasx._util._types import Nested, Tensor

# Purposes keep apart the streams of one seed. They are part of the noise, and so are fixed.
EVALUATION, FIRST_PHASE = 4, 16
_STEP = 0x3C6EF372


def _shift(x: Nested, bits: int) -> Tensor:
    """A right shift that brings in zeros, which signed integers lack."""
    # Operators are several times quicker than `ops` to trace, or to run on torch.
    shifted = x >> bits if hasattr(x, "__rshift__") else ops.right_shift(x, bits)
    return shifted & ((1 << (32 - bits)) - 1)


def _mix(x: Nested) -> Tensor:
    """MurmurHash3's finalizer, on int32 that wraps around, or in the low bits of a Python int."""
    x = (x ^ _shift(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shift(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shift(x, 16)


@dataclasses.dataclass
class Stream:
    """The random numbers of `size` examples, the first of which has place `offset`."""

    seed: int
    purpose: int
    count: Tensor
    offset: Tensor
    size: Tensor
    draws: int = 0

    def uniform(self, width: int) -> Tensor:
        """A `(size, width)` tensor, uniform in (0, 1). Each call gives new numbers."""
        fixed = 0
        for part in (self.seed, self.purpose, self.draws):
            fixed = _mix(fixed + int(part) + _STEP)
        key = _mix(ops.cast(self.count, "int32") + ((fixed + _STEP + 2**31) % 2**32 - 2**31))
        self.draws += 1
        places = ops.cumsum(ops.ones((self.size,), "int32")) + ops.cast(self.offset, "int32")
        rows = _mix(_mix(places) ^ key)
        columns = _mix(ops.arange(width, dtype="int32") + _mix(key))
        bits = _mix(ops.expand_dims(rows, 1) + ops.expand_dims(columns, 0))
        return (ops.cast(_shift(bits, 9), "float32") + 0.5) / 2**23

    def normal(self, width: int) -> Tensor:
        """A `(size, width)` tensor, standard normal. Each call gives new numbers."""
        return math.sqrt(2) * ops.erfinv(2 * self.uniform(width) - 1)
