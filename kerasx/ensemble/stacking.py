"""A combiner with weights (Wolpert 1992)."""

from typing import Any

import keras
from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor


@register
class Stacking(keras.Layer):
    """A learned combination, for `Ensemble(combine=...)`: `sum(kernel[i] * output[i]) + bias`.

    It has a weight for each member and a bias for each unit of the last axis, and starts as the
    mean. Where the members give probabilities, it acts on their logits, from that start on.

    Args:
        use_bias: Whether to add a bias.
        **kwargs: For `keras.Layer`, such as `name`.
    """

    _is_dense = True

    def __init__(self, use_bias: bool = True, **kwargs: Any) -> None:
        # The ensemble's output keeps its precision under a mixed policy.
        super().__init__(**{"dtype": keras.config.floatx()} | kwargs)
        self.use_bias = _checks.boolean("use_bias", use_bias)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        members, _, *rest = input_shape
        assert members is not None
        even = keras.initializers.Constant(1 / members)
        self.kernel = self.add_weight(shape=(members,), initializer=even, name="kernel")
        if self.use_bias:
            units = (rest[-1] or 1) if rest else 1
            self.bias = self.add_weight(shape=(units,), initializer="zeros", name="bias")

    def call(self, stacked: Tensor) -> Tensor:
        kernel = ops.reshape(self.kernel, (-1,) + (1,) * (len(stacked.shape) - 1))
        total = ops.sum(stacked * kernel, axis=0)
        return ops.add(total, self.bias) if self.use_bias else total

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape[1:]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"use_bias": self.use_bias}
