"""Cautious updates (Liang et al. 2024)."""

from collections.abc import Sequence

from keras import ops

from kerasx._config import register
from kerasx._types import Tensor, Variables
from kerasx.optimizers.treatment import GradientTreatment


@register
class Cautious(GradientTreatment):
    """Moves a weight only where the optimizer's update goes down the present gradient.

    From Liang et al. 2024, "Cautious Optimizers: Improving Training with One Line of Code". For
    each variable, with `u` the update:

    ```
    mask = u * g < 0
    w += u * mask / max(sum(mask) / sum(g != 0), 0.001)
    ```

    The paper divides by `mean(mask)`. That is the same unless some of `g` is zero, but would make
    the steps of an embedding up to 1000 times too large.

    Args:
        optimizer: An optimizer with momentum, its name, or a factory.
        name: The optimizer's name.
    """

    def treat_updates(
        self, updates: Sequence[Tensor], gradients: Sequence[Tensor], variables: Variables
    ) -> list[Tensor]:
        results = []
        for update, grad in zip(updates, gradients, strict=True):
            mask = ops.cast(update * ops.sign(grad) < 0, update.dtype)
            kept, moving = (ops.sum(ops.cast(x != 0, "float32")) for x in (mask, grad))
            share = ops.maximum(kept / ops.maximum(moving, 1.0), 0.001)
            results.append(update * mask / ops.cast(share, update.dtype))
        return results
