"""RAdam (Liu et al. 2020)."""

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
    toward_square,
)


@register
class RAdam(Rule):
    """Rectified Adam: Adam with a learning rate warm-up built in.

    Use it in place of Adam if you do not want to choose the length of a warm-up. It scales each
    step by a factor `r`, which rises toward 1 as Adam's second moment becomes reliable. From Liu
    et al. 2020, "On the Variance of the Adaptive Learning Rate and Beyond". With Adam's
    bias-corrected moments `m` and `v` of a weight `w`, at step `t` counted from 1:

    ```
    top = 2 / (1 - beta_2) - 1
    rho = top - 2 * t * beta_2**t / (1 - beta_2**t)
    r = sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
    w -= learning_rate * (r * m / (sqrt(v) + epsilon) if rho >= threshold else m)
    ```

    Args:
        learning_rate: The learning rate: a number, a schedule, or a function that returns a number.
        beta_1: The decay rate of `m`, the moving average of the gradient. In [0, 1).
        beta_2: The decay rate of `v`, the moving average of the squared gradient. In [0, 1).
        epsilon: A small positive number that prevents division by zero.
        threshold: Until `rho` reaches this value, the steps are those of SGD with momentum. It
            must be above 4. With the defaults, that holds for the first five steps.
        weight_decay: If set, each step also subtracts `learning_rate * weight_decay * w` from each
            weight, as AdamW does.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        The first step is SGD's, `0.1 * 3`. Adam would move by 0.1 for a gradient of any size.

        >>> weight = keras.Variable(0.0)
        >>> optimizer = kerasx.optimizers.RAdam(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.convert_to_tensor(3.0)], [weight])
        >>> round(float(weight.numpy()), 3)
        -0.3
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
        first, second = bias_correction(self.beta_1, step), bias_correction(self.beta_2, step)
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
        m, v = toward(slots[0], grad, n.new_1), toward_square(slots[1], grad, n.new_2)
        root = ops.sqrt(v)
        root *= n.adapts
        return quotient(m, n.rate * n.size, root, n.floor), (m, v)
