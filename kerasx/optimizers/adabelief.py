"""AdaBelief (Zhuang et al. 2020)."""

from typing import Any

from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor
from kerasx.optimizers.rule import Move, Numbers, Rule, Slots, check_decay, share


@register
class AdaBelief(Rule):
    """Adam that divides by the gradient's spread around its mean, and not by its size.

    From Zhuang et al. 2020, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients". At step `t`:

    ```
    m = beta_1 * m + (1 - beta_1) * g
    s = beta_2 * s + (1 - beta_2) * (g - m)**2 + epsilon_root
    w -= rate * m / (1 - beta_1**t) / (sqrt(s / (1 - beta_2**t)) + epsilon)
    ```

    Args:
        learning_rate: A number or a schedule.
        beta_1: The decay of `m`.
        beta_2: The decay of `s`.
        epsilon: Keeps the division finite.
        epsilon_root: What each step adds to `s`.
        weight_decay: Each step also takes `rate * weight_decay * w` from a weight.
        name: The optimizer's name.
        **kwargs: Those of every Keras optimizer, such as `clipnorm` and `use_ema`.
    """

    _slots = ("momentum", "variance")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-16,
        epsilon_root: float = 1e-16,
        *,
        weight_decay: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.beta_1, self.beta_2 = check_decay("beta_1", beta_1), check_decay("beta_2", beta_2)
        self.epsilon = _checks.number("epsilon", epsilon, above=0)
        self.epsilon_root = _checks.number("epsilon_root", epsilon_root, at_least=0)

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        root = ops.sqrt(share(self.beta_2, step))
        return {
            "new_1": 1 - self.beta_1,
            "new_2": 1 - self.beta_2,
            "size": root / share(self.beta_1, step),
            "floor": root * self.epsilon,
            "added": self.epsilon_root,
        }

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        m, s = slots
        m = m + (grad - m) * n.new_1
        surprise = grad - m
        s = s + ((surprise * surprise - s) * n.new_2 + n.added)
        return m * (n.rate * n.size) / (ops.sqrt(s) + n.floor), (m, s)
