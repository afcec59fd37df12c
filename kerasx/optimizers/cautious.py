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
    w += u * mask / max(mean(mask), 0.001)
    ```

    Args:
        optimizer: An optimizer with momentum, its name, or a factory.
        name: The optimizer's name.
    """

    def treat_updates(
        self, updates: Sequence[Tensor], gradients: Sequence[Tensor], variables: Variables
    ) -> list[Tensor]:
        kept = []
        for update, grad in zip(updates, gradients, strict=True):
            mask = ops.cast(update * ops.sign(grad) < 0, update.dtype)
            kept.append(update * mask / ops.maximum(ops.mean(mask), 0.001))
        return kept
