"""Clipping to a limit that need not be guessed."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers.rule import wide_dtype
from kerasx.optimizers.treatment import GradientTreatment


@register
class AdaptiveClipping(GradientTreatment):
    """Limits the gradient of each unit to a share of the norm of that unit's weights.

    From Brock et al. 2021, "High-Performance Large-Scale Image Recognition Without Normalization":

    ```
    g *= min(1, clipping * max(|w|, min_norm) / |g|)
    ```

    Norms are taken as optax takes them: over a whole vector, over the first axis of a weight with
    two or three, and else over all axes but the last.

    Args:
        optimizer: An optimizer, its name, or a factory.
        clipping: The share.
        min_norm: The least norm that weights count as having, so that zeros can move.
        name: The optimizer's name.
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
    """Limits the global norm of the gradients to a percentile of the latest norms.

    From Seetharaman et al. 2020, "AutoClip: Adaptive Gradient Clipping for Source Separation
    Networks", but over a window, where the paper keeps all norms. The window has the norms before
    clipping, that of the present step included. A norm that is not finite is left out of it.

    Args:
        optimizer: An optimizer, its name, or a factory.
        percentile: From 0 to 100. The paper's 10 clips most steps, and 90 only the outliers.
        window: How many norms are kept, at most 100,000. They are sorted at each step.
        name: The optimizer's name.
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
