"""LARS (You et al. 2017)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx._keras.rules import OwnDecay
from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor, Variables
from kerasx.optimizers import patterns
from kerasx.optimizers.rule import Move, Numbers, Rule, Slots, check_decay, norm


@register
class LARS(OwnDecay, Rule):
    """Layer-wise adaptive rate scaling: SGD whose step is in proportion to each variable's norm.

    Use it for batches of many thousands of examples. From You et al. 2017, "Large Batch Training
    of Convolutional Networks". For a variable `w` with gradient `g`, where `|x|` is the norm of
    `x`:

    ```
    u = g + weight_decay * w
    trust = trust_coefficient * |w| / (|u| + epsilon)
    m = momentum * m + learning_rate * trust * u
    w -= m
    ```

    The trust ratio is 1 where either norm is 0.

    Args:
        learning_rate: The learning rate: a number, a schedule, or a function that returns a number.
            Values from 1 to 20 are usual.
        momentum: The decay rate of `m`. In [0, 1).
        nesterov: Whether to use Nesterov momentum, which subtracts
            `momentum * m + learning_rate * trust * u` in place of `m`.
        trust_coefficient: The fraction of its own norm by which one gradient moves a variable, at
            a learning rate of 1. It must be positive.
        epsilon: A number, at least 0, that is added to the gradient's norm.
        exclude_from_trust: Patterns for the variables whose trust ratio is always 1. Each is a
            regular expression that matches whole parts of `variable.path`. The usual choice is
            `["bias", "gamma", "beta"]`. The optimizer warns if they match no trainable variable.
        weight_decay: The weight decay, or None. It is added to the gradient before the trust ratio
            is computed.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Raises:
        ValueError: If an argument is outside its range, or a pattern is not a regular expression.

    Examples:
        A variable of norm 5 moves by 1% of that, however large its gradient is.

        >>> weight = keras.Variable([3.0, 4.0])
        >>> optimizer = kerasx.optimizers.LARS(learning_rate=1.0, trust_coefficient=0.01)
        >>> optimizer.apply([keras.ops.convert_to_tensor([1000.0, 0.0])], [weight])
        >>> [round(x, 3) for x in weight.numpy().tolist()]
        [2.95, 4.0]
    """

    _slots = ("momentum",)

    def __init__(
        self,
        learning_rate: Any = 1.0,
        momentum: float = 0.9,
        nesterov: bool = False,
        *,
        trust_coefficient: float = 0.001,
        epsilon: float = 0.0,
        exclude_from_trust: Sequence[str] = (),
        weight_decay: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.momentum = check_decay("momentum", momentum)
        self.nesterov = _checks.boolean("nesterov", nesterov)
        self.trust_coefficient = _checks.number("trust_coefficient", trust_coefficient, above=0)
        self.epsilon = _checks.number("epsilon", epsilon, at_least=0)
        self.exclude_from_trust = patterns.checked("exclude_from_trust", exclude_from_trust)

    def build(self, variables: Variables) -> None:
        variables = list(variables)
        patterns.warn_if_unmatched("exclude_from_trust", self.exclude_from_trust, variables)
        super().build(variables)

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        return {"momentum": self.momentum, "trust": self.trust_coefficient, "epsilon": self.epsilon}

    def _update_one(self, grad: Tensor, variable: keras.Variable, n: Numbers) -> None:
        n.scales = not any(patterns.matches(key, variable) for key in self.exclude_from_trust)
        super()._update_one(grad, variable, n)

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        grad, rate = grad if n.decay is None else grad + weight * n.decay, n.rate
        if n.scales:
            size, slope = norm(weight), norm(grad)
            trust = n.trust * size / (slope + n.epsilon)
            rate = rate * ops.where((size == 0) | (slope == 0), 1.0, trust)
        (m,), step = slots, grad * rate
        m *= n.momentum
        m += step
        return m * n.momentum + step if self.nesterov else m, (m,)
