"""Schedules that are constant between jumps."""

import functools
from collections.abc import Sequence

from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor
from kerasx.schedules import _pieces
from kerasx.schedules.base import Schedule, as_float


@register
class PiecewiseLR(Schedule):
    """Takes each of the given rates in turn.

    `rate = values[i]` for `boundaries[i - 1] <= step < boundaries[i]`

    Args:
        boundaries: Increasing steps, each the first to use the next value. Between equal ones, a
            value is skipped.
        values: The rates, one more than there are boundaries.
    """

    def __init__(self, boundaries: Sequence[int], values: Sequence[float]) -> None:
        self.boundaries = _pieces.check_boundaries("boundaries", boundaries)
        self.values = _pieces.check_list(
            "values", values, functools.partial(_checks.number, at_least=0)
        )
        if len(self.values) != len(self.boundaries) + 1:
            rule = f"{len(self.boundaries) + 1} rates, one more than `boundaries`"
            _checks.refuse("values", rule, values)

    def call(self, step: Tensor) -> Tensor:
        return ops.take(as_float(self.values), _pieces.count_reached(step, self.boundaries))


@register
class MultiStepLR(Schedule):
    """Multiplies the rate by `gamma` at each milestone.

    `rate = learning_rate * gamma ** (number of milestones <= step)`

    Args:
        learning_rate: The rate before the first milestone.
        milestones: Increasing steps, each the first to use a lower rate. One listed twice cuts
            twice.
        gamma: The factor, above 0 and at most 1.
    """

    def __init__(self, learning_rate: float, milestones: Sequence[int], gamma: float = 0.1) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.milestones = _pieces.check_boundaries("milestones", milestones)
        self.gamma = _checks.number("gamma", gamma, above=0, at_most=1)

    def call(self, step: Tensor) -> Tensor:
        rates = [self.learning_rate * self.gamma**cuts for cuts in range(len(self.milestones) + 1)]
        return ops.take(as_float(rates), _pieces.count_reached(step, self.milestones))


@register
class StepLR(Schedule):
    """Multiplies the rate by `gamma` every `step_size` steps.

    `rate = learning_rate * gamma ** (step // step_size)`

    Args:
        learning_rate: The rate at step 0.
        step_size: The number of steps between cuts.
        gamma: The factor, above 0 and at most 1.
    """

    def __init__(self, learning_rate: float, step_size: int, gamma: float = 0.1) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.step_size = _checks.integer("step_size", step_size, at_least=1)
        self.gamma = _checks.number("gamma", gamma, above=0, at_most=1)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate * _pieces.power(self.gamma, step // self.step_size)
