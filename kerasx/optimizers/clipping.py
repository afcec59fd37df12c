"""Clipping to a limit that need not be guessed."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers.rule import wide_dtype
from kerasx.optimizers.treatment import GradientTreatment


@register
class AdaptiveClipping(GradientTreatment):
    """Wraps an optimizer, and clips each unit's gradient relative to the norm of its weights.

    Use it in place of `clipnorm` when no one limit suits all layers, as in networks without
    BatchNorm. From Brock et al. 2021, "High-Performance Large-Scale Image Recognition Without
    Normalization". For a unit with weights `w` and gradient `g`:

    ```
    g *= min(1, clipping * max(|w|, min_norm) / |g|)
    ```

    Norms are taken as in optax: over the whole of a vector, over the first axis of a weight with
    two or three axes, and otherwise over all axes but the last. So a unit is a column of a `Dense`
    kernel, or a filter of a `Conv2D` kernel.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        clipping: The largest ratio of the gradient's norm to the weights' norm. It must be
            positive.
        min_norm: A positive lower bound on the weights' norm, so that weights of zero can move.
        name: The optimizer's name.

    Attributes:
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If an argument is outside its range, or `optimizer` holds a `LossScaleOptimizer`
            or several optimizers.

    Examples:
        The weights have the norm 5, so the gradient is clipped to the norm 0.5.

        >>> weight = keras.Variable([3.0, 4.0])
        >>> optimizer = kerasx.optimizers.AdaptiveClipping(keras.optimizers.SGD(1.0), clipping=0.1)
        >>> optimizer.apply([keras.ops.convert_to_tensor([100.0, 0.0])], [weight])
        >>> [round(x, 3) for x in weight.numpy().tolist()]
        [2.5, 4.0]
    """

    def __init__(
        self,
        optimizer: Any,
        clipping: float = 0.01,
        min_norm: float = 1e-3,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name)
        self.clipping = _checks.number("clipping", clipping, above=0)
        self.min_norm = _checks.number("min_norm", min_norm, above=0)

    def treat_gradients(self, gradients: Sequence[Tensor], variables: Variables) -> list[Tensor]:
        clipped = []
        for grad, variable in zip(gradients, variables, strict=True):
            size, slope = (
                _unit_norms(backend.dense(x, wide_dtype(variable))) for x in (variable, grad)
            )
            limit = ops.maximum(size, self.min_norm) * self.clipping
            clipped.append(grad * ops.cast(limit / ops.maximum(slope, limit), grad.dtype))
        return clipped


def _unit_norms(x: Tensor) -> Tensor:
    if sum(side > 1 for side in x.shape) <= 1:
        return ops.sqrt(ops.sum(x * x))
    axes = (0,) if len(x.shape) <= 3 else tuple(range(len(x.shape) - 1))
    return ops.sqrt(ops.sum(x * x, axes, keepdims=True))


@register
class PercentileClipping(GradientTreatment):
    """Wraps an optimizer, and clips the global gradient norm to a percentile of its recent values.

    Use it in place of `global_clipnorm` when you do not know what limit to set. From Seetharaman
    et al. 2020, "AutoClip: Adaptive Gradient Clipping for Source Separation Networks". The paper
    keeps all past norms, and this class keeps a window of them. The window holds the norms before
    clipping, including that of the current step. A norm that is zero or not finite is left out.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        percentile: The percentile to clip to, from 0 to 100. The paper's 10 clips most steps, and
            90 clips only the outliers.
        window: The number of steps whose norms are kept, at most 100,000. They are sorted at each
            step.
        name: The optimizer's name.

    Attributes:
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If an argument is outside its range, or `optimizer` holds a `LossScaleOptimizer`
            or several optimizers.

    Examples:
        The spike of 100 is clipped to 2, the median of the three norms.

        >>> weight = keras.Variable([0.0])
        >>> sgd = keras.optimizers.SGD(1.0)
        >>> optimizer = kerasx.optimizers.PercentileClipping(sgd, percentile=50)
        >>> for gradient in 2.0, 1.0, 100.0:
        ...     optimizer.apply([keras.ops.convert_to_tensor([gradient])], [weight])
        ...     print(round(weight.numpy().item(), 3))
        -2.0
        -3.0
        -5.0
    """

    def __init__(
        self, optimizer: Any, percentile: float = 10.0, window: int = 1000, name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        self.percentile = _checks.number("percentile", percentile, at_least=0, at_most=100)
        self.window = _checks.integer("window", window, at_least=1, at_most=100_000)

    def create_variables(self, variables: Variables) -> None:
        # The latest first. A norm of 0 stands for none, since as a limit it would stop training.
        self._norms = self.add_variable((self.window,), dtype="float32", name="norms")

    def treat_gradients(self, gradients: Sequence[Tensor], variables: Variables) -> list[Tensor]:
        wide = [backend.dense(grad, "float32") for grad in gradients]
        size, norms = ops.sqrt(sum(ops.sum(x * x) for x in wide)), backend.read(self._norms)
        counts = ops.isfinite(size) & (size > 0)
        norms = ops.where(counts, ops.concatenate([size[None], norms[:-1]]), norms)
        self._norms.assign(norms)
        known = ops.maximum(ops.sum(ops.cast(norms > 0, "float32")), 1.0)
        place = (known - 1) * (self.percentile / 100) + (self.window - known)
        nearness = ops.relu(1 - abs(ops.arange(self.window, dtype="float32") - place))
        limit = ops.sum(ops.sort(norms) * nearness)
        factor = ops.where(counts, ops.minimum(limit / size, 1.0), 1.0)
        return [grad * ops.cast(factor, grad.dtype) for grad in gradients]
