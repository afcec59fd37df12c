"""RAdam (Liu et al. 2020)."""

from typing import Any

from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor
from kerasx.optimizers.rule import Move, Numbers, Rule, Slots, check_decay, share


@register
class RAdam(Rule):
    """Adam with a warm-up built in.

    From Liu et al. 2020, "On the Variance of the Adaptive Learning Rate and Beyond". With Adam's
    bias-corrected moments `m` and `v`, at step `t`:

    ```
    top = 2 / (1 - beta_2) - 1
    rho = top - 2 * t * beta_2**t / (1 - beta_2**t)
    r = sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
    w -= rate * (r * m / (sqrt(v) + epsilon) if rho >= threshold else m)
    ```

    Args:
        learning_rate: A number or a schedule.
        beta_1: The decay of `m`.
        beta_2: The decay of `v`.
        epsilon: Keeps the division finite.
        threshold: Until `rho` reaches it, the steps are those of SGD with momentum.
        weight_decay: Each step also takes `rate * weight_decay * w` from a weight.
        name: The optimizer's name.
        **kwargs: Those of every Keras optimizer, such as `clipnorm` and `use_ema`.
    """

    _slots = ("momentum", "velocity")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        threshold: float = 5.0,
        weight_decay: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.beta_1, self.beta_2 = check_decay("beta_1", beta_1), check_decay("beta_2", beta_2)
        self.epsilon = _checks.number("epsilon", epsilon, above=0)
        self.threshold = _checks.number("threshold", threshold, above=4)

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        first, second = share(self.beta_1, step), share(self.beta_2, step)
        top = 2 / (1 - self.beta_2) - 1
        rho = top - 2 * step * (1 - second) / second
        r = ops.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
        adapts = rho >= self.threshold
        # Until it adapts, the divisor is 0 * sqrt(v) + 1.
        return {
            "new_1": 1 - self.beta_1,
            "new_2": 1 - self.beta_2,
            "size": ops.where(adapts, r * ops.sqrt(second), 1.0) / first,
            "adapts": adapts,
            "floor": ops.where(adapts, ops.sqrt(second) * self.epsilon, 1.0),
        }

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        m, v = slots
        m, v = m + (grad - m) * n.new_1, v + (grad * grad - v) * n.new_2
        return m * (n.rate * n.size) / (ops.sqrt(v) * n.adapts + n.floor), (m, v)
