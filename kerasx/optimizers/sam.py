"""Sharpness-aware minimization (Foret et al. 2021)."""

import contextlib
from typing import Any

from kerasx import _checks, _optimizers
from kerasx._config import register
from kerasx._types import Context, Variables
from kerasx.optimizers.wrapper import Wrapper
from kerasx.step import ascent


@register
class SAM(ascent.Ascending, Wrapper):
    """Updates with the gradient at a worse point nearby, which leads to flatter minima.

    From Foret et al. 2021, "Sharpness-Aware Minimization for Efficiently Improving
    Generalization". Each batch takes two passes. The first gives `g`, whose norm is taken over all
    variables and replicas. The optimizer gets the gradient of the second, which is taken at:

    ```
    w + rho * g / |g|
    w + rho * w**2 * g / |w * g|    # adaptive (Kwon et al. 2021)
    ```

    Both passes see the same dropout masks. Logs and BatchNorm statistics are those of the first.
    It works in Keras's own `train_step`, and in kerasx's trainers. Anywhere else it has no way to
    make the second pass, and raises an error.

    Args:
        optimizer: An optimizer, its name, or a factory.
        rho: The distance to the point. With `adaptive`, try ten times as much.
        adaptive: Whether the distance is relative to the size of each weight.
        name: The optimizer's name.
    """

    def __init__(
        self, optimizer: Any, rho: float = 0.05, adaptive: bool = False, name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        self.rho = _checks.number("rho", rho, at_least=0)
        self.adaptive = _checks.boolean("adaptive", adaptive)
        if any(isinstance(part, SAM) for part in _optimizers.nested(self.inner_optimizer)):
            _checks.refuse("optimizer", "one that has no SAM inside it", optimizer)
        ascent.extend_stock_step()

    def _updating(self, variables: Variables) -> Context:
        if not self._has_ascended:
            raise ValueError(
                "SAM needs a second forward and backward pass, and cannot make one from the "
                "gradients alone. Compile a model with it whose `train_step` is Keras's own, or "
                "calls `super().train_step`. For a loss of your own, override `compute_loss`, or "
                "use `kerasx.Trainer`."
            )
        return contextlib.nullcontext()
