"""LARS (You et al. 2017)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._keras.rules import OwnDecay
from kerasx._types import Tensor, Variables
from kerasx.optimizers import patterns
from kerasx.optimizers.rule import Move, Numbers, Rule, Slots, check_decay, norm


@register
class LARS(OwnDecay, Rule):
    """SGD in which each variable's step is in proportion to its norm, for very large batches.

    From You et al. 2017, "Large Batch Training of Convolutional Networks". The trust ratio is 1
    where either norm is 0:

    ```
    u = g + weight_decay * w
    trust = trust_coefficient * |w| / (|u| + epsilon)
    m = momentum * m + rate * trust * u
    w -= m
    ```

    Args:
        learning_rate: A number or a schedule. Rates from 1 to 20 are usual.
        momentum: The decay of `m`.
        nesterov: Whether to step by `momentum * m + rate * trust * u`.
        trust_coefficient: The share of its norm by which a gradient moves a variable at rate 1.
        epsilon: Added to the gradient's norm.
        exclude_from_trust: Patterns, as `RateMultipliers` takes, for variables whose trust ratio is
            always 1. The usual choice is `["bias", "gamma", "beta"]`.
        weight_decay: It is added to the gradient, before the trust ratio is taken.
        name: The optimizer's name.
        **kwargs: Those of every Keras optimizer, such as `clipnorm` and `use_ema`.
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
        step = grad * rate
        m = slots[0] * n.momentum + step
        return m * n.momentum + step if self.nesterov else m, (m,)
