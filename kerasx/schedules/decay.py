"""Schedules that fall smoothly."""

from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.schedules import _pieces
from kerasx.schedules.base import Schedule, as_float


@register
class ExponentialLR(Schedule):
    """Multiplies the learning rate by `gamma` at every step.

        lr = learning_rate * gamma ** step

    `step` counts optimizer updates from 0, so `gamma` is usually very close to 1. To decay once an
    epoch, wrap the schedule in `PerEpoch`.

    Args:
        learning_rate: The learning rate at step 0.
        gamma: The factor applied at each step, above 0 and at most 1.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.ExponentialLR(0.1, gamma=0.999)
        >>> [round(float(schedule(step)), 4) for step in (0, 1000, 2000)]
        [0.1, 0.0368, 0.0135]
    """

    def __init__(self, learning_rate: float, gamma: float) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.gamma = _checks.number("gamma", gamma, above=0, at_most=1)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate * _pieces.power(self.gamma, step)


@register
class NaturalExpLR(Schedule):
    """Decays the learning rate exponentially, by a factor of e every `1 / gamma` steps.

        lr = learning_rate * exp(-gamma * step)

    `step` counts optimizer updates from 0. Use this form of exponential decay when you know the
    decay constant and not the factor per step.

    Args:
        learning_rate: The learning rate at step 0.
        gamma: The decay constant, per step. At least 0.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.NaturalExpLR(1.0, gamma=0.01)
        >>> [round(float(schedule(step)), 4) for step in (0, 100, 200)]
        [1.0, 0.3679, 0.1353]
    """

    def __init__(self, learning_rate: float, gamma: float) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.gamma = _checks.number("gamma", gamma, at_least=0)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate * ops.exp(-self.gamma * as_float(step))


@register
class InverseTimeLR(Schedule):
    """Decays the learning rate in inverse proportion to the step.

        lr = learning_rate / (1 + gamma * step)

    `step` counts optimizer updates from 0. The decay slows as training continues, and does not
    need the length of the run.

    Args:
        learning_rate: The learning rate at step 0.
        gamma: The speed of the decay, at least 0. The learning rate has halved at step `1 / gamma`.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.InverseTimeLR(0.1, gamma=0.01)
        >>> [round(float(schedule(step)), 4) for step in (0, 100, 300)]
        [0.1, 0.05, 0.025]
    """

    def __init__(self, learning_rate: float, gamma: float) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.gamma = _checks.number("gamma", gamma, at_least=0)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate / (1 + self.gamma * as_float(step))


@register
class PolynomialLR(Schedule):
    """Moves the learning rate to `end_lr` along a power curve, and then holds it there.

        lr = end_lr + (learning_rate - end_lr) * (1 - min(step, span) / span) ** power

    `step` counts optimizer updates from 0, and `span` is `decay_steps` unless `cycle` is set. The
    default `power` gives a linear decay.

    Args:
        learning_rate: The learning rate at step 0.
        decay_steps: The number of steps that it takes to reach `end_lr`. With 0 there is no decay,
            and the schedule stays at `learning_rate`.
        end_lr: The learning rate at the end of the decay.
        power: The exponent, above 0. Above 1, the learning rate falls fastest at the start.
        cycle: Whether the learning rate jumps back up each time it has reached `end_lr`. `span` is
            then the first multiple of `decay_steps` at or after the step.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.PolynomialLR(0.1, decay_steps=100, end_lr=0.02, power=2)
        >>> [round(float(schedule(step)), 4) for step in (0, 50, 100, 500)]
        [0.1, 0.04, 0.02, 0.02]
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
    """Scales the learning rate by a factor that changes linearly, and then stays constant.

        done = min(step / total_steps, 1)
        lr = learning_rate * (start_factor + (end_factor - start_factor) * done)

    `step` counts optimizer updates from 0. The defaults give a warm-up. For a linear decay, set
    `start_factor=1` and a lower `end_factor`.

    Args:
        learning_rate: The learning rate that the factor multiplies.
        total_steps: The step at which the factor reaches `end_factor`. With 0, it starts there.
        start_factor: The factor at step 0, from 0 to 1.
        end_factor: The factor from step `total_steps` on, from 0 to 1.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.LinearLR(0.1, 100, start_factor=1.0, end_factor=0.2)
        >>> [round(float(schedule(step)), 4) for step in (0, 50, 100, 500)]
        [0.1, 0.06, 0.02, 0.02]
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
