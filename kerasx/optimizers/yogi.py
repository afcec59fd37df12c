"""Yogi (Zaheer et al. 2018)."""

from typing import Any

import keras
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
class Yogi(Rule):
    """Adam whose second moment forgets slowly, so that small gradients do not inflate the step.

    Try it in place of Adam when the size of the gradients varies widely. From Zaheer et al. 2018,
    "Adaptive Methods for Nonconvex Optimization". For a weight `w` with gradient `g`, at step `t`
    counted from 1:

    ```
    m = beta_1 * m + (1 - beta_1) * g
    v -= (1 - beta_2) * sign(v - g**2) * g**2
    w -= learning_rate * m / (1 - beta_1**t) / (sqrt(v / (1 - beta_2**t)) + epsilon)
    ```

    Args:
        learning_rate: The learning rate: a number, a schedule, or a function that returns a number.
        beta_1: The decay rate of `m`, the moving average of the gradient. In [0, 1).
        beta_2: How slowly the second moment `v` follows the squared gradient. In [0, 1).
        epsilon: A positive number that limits the step where gradients are small.
        initial_accumulator_value: The initial value of `v`, at least 0.
        weight_decay: If set, each step also subtracts `learning_rate * weight_decay * w` from each
            weight, as AdamW does.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        A large gradient moves its weight by the learning rate, and a tiny one by far less.

        >>> weight = keras.Variable([0.0, 0.0])
        >>> optimizer = kerasx.optimizers.Yogi(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.convert_to_tensor([5.0, 0.001])], [weight])
        >>> [round(x, 3) for x in weight.numpy().tolist()]
        [-0.1, -0.003]
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-3,
        initial_accumulator_value: float = 1e-6,
        *,
        weight_decay: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.beta_1, self.beta_2 = check_decay("beta_1", beta_1), check_decay("beta_2", beta_2)
        self.epsilon = _checks.number("epsilon", epsilon, above=0)
        self.initial_accumulator_value = _checks.number(
            "initial_accumulator_value", initial_accumulator_value, at_least=0
        )

    def _make_slots(self, variable: keras.Variable) -> list[keras.Variable]:
        start = keras.initializers.Constant(self.initial_accumulator_value)
        return [
            self.add_variable_from_reference(variable, "momentum"),
            self.add_variable_from_reference(variable, "velocity", start),
        ]

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        root = ops.sqrt(bias_correction(self.beta_2, step))
        return {
            "new_1": 1 - self.beta_1,
            "new_2": 1 - self.beta_2,
            "size": root / bias_correction(self.beta_1, step),
            "floor": root * self.epsilon,
        }

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        m, v, gap = toward(slots[0], grad, n.new_1), slots[1], grad * grad
        gap -= v
        gap = ops.sign(gap)
        gap *= grad * grad  # Squaring again costs less than keeping a third tensor.
        gap *= n.new_2
        v += gap
        del gap  # Its memory then serves the next tensor.
        return quotient(m, n.rate * n.size, ops.sqrt(v), n.floor), (m, v)
