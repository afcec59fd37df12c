"""Dropout that draws TensorFlow's own masks under XLA too.

From one seed both make the same Philox bits, but XLA turns other bits of them into a float.
"""

from typing import Any

import tensorflow as tf

from kerasx._util._patching import wrapped
from kerasx._util._types import Context, Function, Tensor

_MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}


def as_without_xla() -> Context:
    """A context in which to trace a step that XLA may run although the user has not asked."""
    return wrapped(tf.nn.experimental, stateless_dropout=_dropout)


def _dropout(stock: Function, x: Tensor, rate: Any, seed: Tensor, **how: Any) -> Tensor:
    is_plain = isinstance(x, tf.Tensor) and x.dtype in _MANTISSA_BITS
    if not is_plain or how.keys() != {"noise_shape"}:
        return stock(x, rate, seed, **how)

    def uniform(shape: Tensor, dtype: tf.DType) -> Tensor:
        whole = {"minval": None, "maxval": None, "dtype": tf.uint32, "alg": "philox"}
        bits, count = tf.random.stateless_uniform(shape, seed, **whole), 2 ** _MANTISSA_BITS[dtype]
        last = tf.bitcast(tf.bitwise.bitwise_and(bits, count - 1), tf.int32)
        return tf.cast(tf.cast(last, tf.float32) / count, dtype)

    return tf.nn.experimental.general_dropout(x, rate, uniform, **how)
