"""A combiner with weights (Wolpert 1992)."""

from typing import Any

import keras
from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor


@register
class Stacking(keras.Layer):
    """A layer that learns how much each member of an ensemble should count (Wolpert 1992).

    Pass it as `Ensemble(combine=Stacking())` when some members are better than others. It takes
    their outputs, stacked to the shape `(members, examples, ...)`, and computes

        sum(kernel[i] * output[i]) + bias

    It starts as the mean. If the members give probabilities, the ensemble applies it to their
    logits, and turns the result back into probabilities. After a softmax, it therefore starts as
    the normalized geometric mean. `Ensemble.fit` trains it after the members, on held-out
    predictions, and so does `Ensemble.fit_combiner`. Each output of an ensemble needs its own
    `Stacking`.

    Args:
        use_bias: Whether to add a bias.
        **kwargs: Arguments of `keras.Layer`, such as `name`. `dtype` defaults to
            `keras.config.floatx()`, also under mixed precision.

    Attributes:
        kernel: One weight for each member. They need not sum to 1. They and the bias may be
            negative, unless the loss is undefined for negative predictions, as `"poisson"` is.
        bias: One number for each unit of the last axis, if `use_bias` is true.

    Raises:
        ValueError: If `use_bias` is not True or False.

    Examples:
        >>> def column(i):  # a member that predicts its input's column `i`
        ...     inputs = keras.Input((2,))
        ...     return keras.Model(inputs, inputs[:, i : i + 1])
        >>> stacking = kerasx.ensemble.Stacking()
        >>> ensemble = kerasx.ensemble.Ensemble(column, 2, combine=stacking)
        >>> ensemble.compile(loss="mse")
        >>> x = np.array([[1, 0], [0, 1], [1, 1]], "float32")
        >>> loss = ensemble.fit_combiner(x, 0.8 * x[:, :1] + 0.2 * x[:, 1:])
        >>> [round(float(weight), 2) for weight in stacking.get_weights()[0]]
        [0.8, 0.2]
    """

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
