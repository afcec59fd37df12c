"""Cautious updates (Liang et al. 2024)."""

from collections.abc import Sequence

from keras import ops

from kerasx._util._config import register
from kerasx._util._types import Tensor, Variables
from kerasx.optimizers.treatment import GradientTreatment


@register
class Cautious(GradientTreatment):
    """Wraps an optimizer, and moves a weight only where the update points downhill.

    Use it around an optimizer with momentum, such as Adam, to drop the parts of an update that
    would overshoot. From Liang et al. 2024, "Cautious Optimizers: Improving Training with One Line
    of Code". For each variable `w` with gradient `g`, where `u` is what the wrapped optimizer
    would add to it:

    ```
    mask = u * g < 0
    w += u * mask / max(sum(mask) / sum(g != 0), 0.001)
    ```

    The paper divides by `mean(mask)`. That is the same unless some of `g` is zero, but would make
    the steps of an embedding up to 1000 times too large.

    Weight decay is not masked, except that of `LARS`, `NovoGrad`, `LazyAdam` and `Prodigy`, where
    it is a part of the update.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        name: The optimizer's name.

    Attributes:
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If `optimizer` holds a `LossScaleOptimizer` or several optimizers, or is `Ftrl`
            or `ScheduleFreeAdamW`, which recompute the weights from their own state.

    Examples:
        When the second weight's gradient turns round, momentum no longer moves that weight. The
        first weight's update of -1.5 is doubled to make up for it.

        >>> weight = keras.Variable([0.0, 0.0])
        >>> optimizer = kerasx.optimizers.Cautious(keras.optimizers.SGD(1.0, momentum=0.5))
        >>> for gradient in [1.0, 1.0], [1.0, -0.25]:
        ...     optimizer.apply([keras.ops.convert_to_tensor(gradient)], [weight])
        ...     print(weight.numpy().tolist())
        [-1.0, -1.0]
        [-4.0, -1.0]
    """

    def treat_updates(
        self, updates: Sequence[Tensor], gradients: Sequence[Tensor], variables: Variables
    ) -> list[Tensor]:
        results = []
        for update, grad in zip(updates, gradients, strict=True):
            mask = ops.cast(update * ops.sign(grad) < 0, update.dtype)
            kept, moving = (ops.sum(ops.cast(x != 0, "float32")) for x in (mask, grad))
            fraction = ops.maximum(kept / ops.maximum(moving, 1.0), 0.001)
            results.append(update * mask / ops.cast(fraction, update.dtype))
        return results
