"""Schedules that are piecewise constant."""

import functools
from collections.abc import Sequence

from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.schedules import _pieces
from kerasx.schedules.base import Schedule, as_float


@register
class PiecewiseLR(Schedule):
    """Uses each of a list of learning rates in turn, switching at the given steps.

        lr = values[i]  for boundaries[i - 1] <= step < boundaries[i]

    The new value applies at the boundary itself, one step sooner than in Keras's
    `PiecewiseConstantDecay`.

    Args:
        boundaries: The steps at which the next value takes over, in increasing order. Steps count
            optimizer updates from 0. A value between two equal boundaries is skipped.
        values: The learning rates, one more than there are boundaries, and at most 10**7.

    Raises:
        ValueError: If a number is negative, the boundaries are out of order, or the lengths of the
            lists do not match.

    Examples:
        >>> schedule = kerasx.schedules.PiecewiseLR([100, 200], [0.1, 0.05, 0.01])
        >>> [round(float(schedule(step)), 4) for step in (0, 99, 100, 200)]
        [0.1, 0.1, 0.05, 0.01]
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
    """Multiplies the learning rate by `gamma` at each of the given steps.

        lr = learning_rate * gamma ** (number of milestones <= step)

    Use it for a few reductions at fixed points of the run. For milestones in epochs, wrap the
    schedule in `PerEpoch`.

    Args:
        learning_rate: The learning rate before the first milestone.
        milestones: The steps at which a reduction takes effect, in increasing order. Steps count
            optimizer updates from 0. A step that is listed twice applies `gamma` twice. There may
            be at most 10**7.
        gamma: The factor of each reduction, above 0 and at most 1.

    Raises:
        ValueError: If an argument is out of range, or the milestones are out of order.

    Examples:
        >>> schedule = kerasx.schedules.MultiStepLR(0.1, milestones=[300, 400])
        >>> [round(float(schedule(step)), 4) for step in (0, 299, 300, 400)]
        [0.1, 0.1, 0.01, 0.001]
    """

    def __init__(self, learning_rate: float, milestones: Sequence[int], gamma: float = 0.1) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.milestones = _pieces.check_boundaries("milestones", milestones)
        self.gamma = _checks.number("gamma", gamma, above=0, at_most=1)

    def call(self, step: Tensor) -> Tensor:
        rates = [self.learning_rate * self.gamma**n for n in range(len(self.milestones) + 1)]
        return ops.take(as_float(rates), _pieces.count_reached(step, self.milestones))


@register
class StepLR(Schedule):
    """Multiplies the learning rate by `gamma` every `step_size` steps.

        lr = learning_rate * gamma ** (step // step_size)

    `step` counts optimizer updates from 0. For a `step_size` in epochs, wrap the schedule in
    `PerEpoch`.

    Args:
        learning_rate: The learning rate at step 0.
        step_size: The number of steps between reductions, at least 1.
        gamma: The factor of each reduction, above 0 and at most 1.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.StepLR(0.1, step_size=100, gamma=0.5)
        >>> [round(float(schedule(step)), 4) for step in (0, 99, 100, 200)]
        [0.1, 0.1, 0.05, 0.025]
    """

    def __init__(self, learning_rate: float, step_size: int, gamma: float = 0.1) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.step_size = _checks.integer("step_size", step_size, at_least=1)
        self.gamma = _checks.number("gamma", gamma, above=0, at_most=1)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate * _pieces.power(self.gamma, step // self.step_size)
