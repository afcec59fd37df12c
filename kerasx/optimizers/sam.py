"""Sharpness-aware minimization (Foret et al. 2021)."""

import contextlib
from typing import Any

from kerasx._util import _checks, _optimizers
from kerasx._util._config import register
from kerasx._util._types import Context, Variables
from kerasx.optimizers.wrapper import Wrapper
from kerasx.step import ascent, updates


@register
class SAM(ascent.Ascending, Wrapper):
    """Sharpness-aware minimization: updates with the gradient at a nearby point of higher loss.

    This leads to flatter minima, and helps most where a network would memorize noisy labels. Each
    batch takes two forward and backward passes. The first gives the gradient `g` at the weights
    `w`. The wrapped optimizer gets the gradient of the second, which is taken at:

    ```
    w + rho * g / |g|
    w + rho * w**2 * g / |w * g|    # adaptive (Kwon et al. 2021)
    ```

    The norm is taken over all variables and replicas. From Foret et al. 2021, "Sharpness-Aware
    Minimization for Efficiently Improving Generalization".

    Both passes see the same dropout masks, and the same noise from Keras's seed generators and from
    a trainer's `step`. Calls of `tf.random` draw new numbers in each pass. The logs and BatchNorm
    statistics are those of the first pass. With `gradient_accumulation_steps`, each batch finds its
    own nearby point.

    SAM works in Keras's own `train_step`, in one that calls `super().train_step`, and in a trainer,
    a GAN or an ensemble, where each network has its own second pass.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        rho: The distance to the nearby point, at least 0. With `adaptive`, try ten times as much.
        adaptive: Whether the distance is relative to the size of each weight.
        name: The optimizer's name.

    Attributes:
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If `rho` is negative, or `optimizer` already has a `SAM` inside it. During
            training: in any other `train_step`, or in a direct call of `apply`, where SAM cannot
            make its second pass.

    Examples:
        The loss is `w**2` and `w` is 1. SAM takes the gradient at 1.5, where it is 3 and not 2.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(kerasx.optimizers.SAM(keras.optimizers.SGD(0.1), rho=0.5), "mse")
        >>> history = model.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
        >>> round(layer.get_weights()[0].item(), 3)
        0.7
    """

    def __init__(
        self, optimizer: Any, rho: float = 0.05, adaptive: bool = False, name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        self.rho = _checks.number("rho", rho, at_least=0)
        self.adaptive = _checks.boolean("adaptive", adaptive)
        if any(isinstance(part, SAM) for part in _optimizers.nested(self.inner_optimizer)):
            _checks.refuse("optimizer", "one that has no SAM inside it", optimizer)
        updates.extend_stock_step()

    def _updating(self, variables: Variables) -> Context:
        if not self._ascents:
            raise ValueError(
                "SAM needs a second forward and backward pass, and cannot make one from the "
                "gradients alone. Compile a model with it whose `train_step` is Keras's own, or "
                "calls `super().train_step`. For a loss of your own, override `compute_loss`, or "
                "use `kerasx.Trainer`."
            )
        return contextlib.nullcontext()
