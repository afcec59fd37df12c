"""NovoGrad (Ginsburg et al. 2019)."""

from typing import Any

import keras
from keras import ops

from kerasx._keras.rules import OwnDecay
from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.optimizers.rule import Move, Numbers, Rule, Slots, check_decay, wide_dtype


@register
class NovoGrad(OwnDecay, Rule):
    """SGD with momentum on gradients that are normalized for each variable.

    Use it for an adaptive optimizer with half of Adam's state: its second moment `v` is one number
    for each variable. From Ginsburg et al. 2019, "Stochastic Gradient Methods with Layer-wise
    Adaptive Moments for Training of Deep Networks". For a variable `w` whose gradient `g` has the
    norm `|g|`, `v` begins as `|g|**2`, and each step computes:

    ```
    v = beta_2 * v + (1 - beta_2) * |g|**2
    m = beta_1 * m + g / (sqrt(v) + epsilon) + weight_decay * w
    w -= learning_rate * m
    ```

    Args:
        learning_rate: The learning rate: a number, a schedule, or a function that returns a number.
        beta_1: The decay rate of the momentum `m`. In [0, 1).
        beta_2: The decay rate of `v`, the moving average of the squared norm. In [0, 1).
        epsilon: A small positive number that prevents division by zero.
        weight_decay: The weight decay, or None. It passes through the momentum, and so acts
            `1 / (1 - beta_1)` times as strongly as the same value does in AdamW.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        The first step has the gradient's direction, and the learning rate as its length.

        >>> weight = keras.Variable([0.0, 0.0])
        >>> optimizer = kerasx.optimizers.NovoGrad(learning_rate=0.1)
        >>> optimizer.apply([keras.ops.convert_to_tensor([30.0, 40.0])], [weight])
        >>> [round(x, 3) for x in weight.numpy().tolist()]
        [-0.06, -0.08]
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
        unset = keras.initializers.Constant(-1.0)  # Marks a variable that has had no step yet.
        velocity = self.add_variable((), unset, wide_dtype(variable), name="velocity")
        return [self.add_variable_from_reference(variable, "momentum"), velocity]

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        return {"beta_1": self.beta_1, "new_2": 1 - self.beta_2, "epsilon": self.epsilon}

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        (m, v), square = slots, ops.sum(grad * grad)
        v = ops.where(v < 0, square, v + (square - v) * n.new_2)
        m *= n.beta_1
        m += grad / (ops.sqrt(v) + n.epsilon)
        if n.decay is not None:
            m += weight * n.decay
        return m * n.rate, (m, v)
