"""AdaBelief (Zhuang et al. 2020)."""

from typing import Any

from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.optimizers.rule import (
    Move,
    Numbers,
    Rule,
    Slots,
    bias_correction,
    check_decay,
    quotient,
    toward,
)


@register
class AdaBelief(Rule):
    """Adam that takes large steps where successive gradients agree, and small ones elsewhere.

    Use it in place of Adam. It divides by the gradient's deviation from its moving average, where
    Adam divides by the gradient's size. From Zhuang et al. 2020, "AdaBelief Optimizer: Adapting
    Stepsizes by the Belief in Observed Gradients". For a weight `w` with gradient `g`, at step `t`
    counted from 1:

    ```
    m = beta_1 * m + (1 - beta_1) * g
    s = beta_2 * s + (1 - beta_2) * (g - m)**2 + epsilon_root
    w -= learning_rate * m / (1 - beta_1**t) / (sqrt(s / (1 - beta_2**t)) + epsilon)
    ```

    Args:
        learning_rate: The learning rate: a number, a schedule, or a function that returns a number.
        beta_1: The decay rate of `m`, the moving average of the gradient. In [0, 1).
        beta_2: The decay rate of `s`, the moving average of the squared deviation. In [0, 1).
        epsilon: A small positive number that prevents division by zero.
        epsilon_root: A small number, at least 0, that each step adds to `s`.
        weight_decay: If set, each step also subtracts `learning_rate * weight_decay * w` from each
            weight, as AdamW does.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        Under a steady gradient the steps grow. Adam would move by 0.1 each time, to -1.

        >>> weight = keras.Variable(0.0)
        >>> optimizer = kerasx.optimizers.AdaBelief(learning_rate=0.1)
        >>> for _ in range(10):
        ...     optimizer.apply([keras.ops.convert_to_tensor(1.0)], [weight])
        >>> round(float(weight.numpy()), 2)
        -1.37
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
        root = ops.sqrt(bias_correction(self.beta_2, step))
        return {
            "new_1": 1 - self.beta_1,
            "new_2": 1 - self.beta_2,
            "size": root / bias_correction(self.beta_1, step),
            "floor": root * self.epsilon,
            "added": self.epsilon_root,
        }

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        m, s = toward(slots[0], grad, n.new_1), slots[1]
        gap = grad - m
        gap *= gap
        gap -= s
        gap *= n.new_2
        gap += n.added
        s += gap
        del gap  # Its memory then serves the next tensor.
        return quotient(m, n.rate * n.size, ops.sqrt(s), n.floor), (m, s)
