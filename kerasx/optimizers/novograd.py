"""NovoGrad (Ginsburg et al. 2019)."""

from typing import Any

import keras
from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._keras.rules import OwnDecay
from kerasx._types import Tensor
from kerasx.optimizers.rule import Move, Numbers, Rule, Slots, check_decay, wide_dtype


@register
class NovoGrad(OwnDecay, Rule):
    """Momentum on gradients that are normalized for each variable. It needs half Adam's memory.

    From Ginsburg et al. 2019, "Stochastic Gradient Methods with Layer-wise Adaptive Moments for
    Training of Deep Networks". `v` is one number for each variable, and begins as `|g|**2`:

    ```
    v = beta_2 * v + (1 - beta_2) * |g|**2
    m = beta_1 * m + g / (sqrt(v) + epsilon) + weight_decay * w
    w -= rate * m
    ```

    Args:
        learning_rate: A number or a schedule.
        beta_1: The decay of `m`.
        beta_2: The decay of `v`.
        epsilon: Keeps the division finite.
        weight_decay: It passes through the momentum, and so acts `1 / (1 - beta_1)` times as
            strongly as Adam's.
        name: The optimizer's name.
        **kwargs: Those of every Keras optimizer, such as `clipnorm` and `use_ema`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.25,
        epsilon: float = 1e-6,
        *,
        weight_decay: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.beta_1, self.beta_2 = check_decay("beta_1", beta_1), check_decay("beta_2", beta_2)
        self.epsilon = _checks.number("epsilon", epsilon, above=0)

    def _make_slots(self, variable: keras.Variable) -> list[keras.Variable]:
        unset = keras.initializers.Constant(-1.0)  # So that a thawed variable has a first step.
        velocity = self.add_variable((), unset, wide_dtype(variable), name="velocity")
        return [self.add_variable_from_reference(variable, "momentum"), velocity]

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        return {"beta_1": self.beta_1, "new_2": 1 - self.beta_2, "epsilon": self.epsilon}

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        (m, v), square = slots, ops.sum(grad * grad)
        v = ops.where(v < 0, square, v + (square - v) * n.new_2)
        m = m * n.beta_1 + grad / (ops.sqrt(v) + n.epsilon)
        m = m if n.decay is None else m + weight * n.decay
        return m * n.rate, (m, v)
