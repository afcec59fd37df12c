"""Schedules that fall smoothly."""

from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor
from kerasx.schedules import _pieces
from kerasx.schedules.base import Schedule, as_float


@register
class ExponentialLR(Schedule):
    """Multiplies the rate by `gamma` at every step.

    `rate = learning_rate * gamma ** step`

    Args:
        learning_rate: The rate at step 0.
        gamma: The factor, above 0 and at most 1.
    """

    def __init__(self, learning_rate: float, gamma: float) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.gamma = _checks.number("gamma", gamma, above=0, at_most=1)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate * _pieces.power(self.gamma, step)


@register
class NaturalExpLR(Schedule):
    """Decays exponentially, by a factor of e every `1 / gamma` steps.

    `rate = learning_rate * exp(-gamma * step)`

    Args:
        learning_rate: The rate at step 0.
        gamma: The speed of the decay, at least 0.
    """

    def __init__(self, learning_rate: float, gamma: float) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.gamma = _checks.number("gamma", gamma, at_least=0)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate * ops.exp(-self.gamma * as_float(step))


@register
class InverseTimeLR(Schedule):
    """Decays as one over the step, reaching half the rate at step `1 / gamma`.

    `rate = learning_rate / (1 + gamma * step)`

    Args:
        learning_rate: The rate at step 0.
        gamma: The speed of the decay, at least 0.
    """

    def __init__(self, learning_rate: float, gamma: float) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.gamma = _checks.number("gamma", gamma, at_least=0)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate / (1 + self.gamma * as_float(step))


@register
class PolynomialLR(Schedule):
    """Goes to `end_lr` along a power curve.

    `rate = end_lr + (learning_rate - end_lr) * (1 - min(step, span) / span) ** power`

    Args:
        learning_rate: The rate at step 0.
        decay_steps: The `span` of the formula. With 0 there is no decay, and the rate stays level.
        end_lr: The rate at the end of the span.
        power: The exponent, above 0.
        cycle: Whether `span` grows to the first multiple of `decay_steps` at or after the step,
            so that the rate jumps up each time it has reached `end_lr`.
    """

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
    ) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.decay_steps = _checks.integer("decay_steps", decay_steps)
        self.end_lr = _checks.number("end_lr", end_lr, at_least=0)
        self.power = _checks.number("power", power, above=0)
        self.cycle = _checks.boolean("cycle", cycle)

    def call(self, step: Tensor) -> Tensor:
        if not self.decay_steps:
            return self.learning_rate
        if self.cycle:
            to_go = as_float(-step % self.decay_steps)
            left = ops.where(step > 0, to_go / ops.maximum(as_float(step) + to_go, 1.0), 1.0)
        else:
            _, left = _pieces.progress(step, 0, self.decay_steps)
        weight = as_float(left) ** self.power
        return self.learning_rate * weight + self.end_lr * (1 - weight)


@register
class LinearLR(Schedule):
    """Scales the rate by a factor that moves in a line, up or down, and then stays.

    `rate = learning_rate * (start_factor + (end_factor - start_factor) * min(step / total_steps,
    1))`

    Args:
        learning_rate: The rate that the factor scales.
        total_steps: The step at which the factor reaches `end_factor`; may be 0.
        start_factor: The factor at step 0.
        end_factor: The factor from `total_steps` on.
    """

    def __init__(
        self,
        learning_rate: float,
        total_steps: int,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
    ) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.total_steps = _checks.integer("total_steps", total_steps)
        self.start_factor = _checks.number("start_factor", start_factor, at_least=0, at_most=1)
        self.end_factor = _checks.number("end_factor", end_factor, at_least=0, at_most=1)

    def call(self, step: Tensor) -> Tensor:
        factor = _pieces.ramp(step, 0, self.total_steps, self.start_factor, self.end_factor)
        return self.learning_rate * factor
