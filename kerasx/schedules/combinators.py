"""Schedules made of others. Each part is a number, a kerasx schedule or any Keras schedule."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor
from kerasx.schedules import _pieces, _steps
from kerasx.schedules.base import Schedule, check_schedule, evaluate


@register
class PerEpoch(Schedule):
    """Runs a schedule that is written in epochs, holding each value for a whole epoch.

    `rate = schedule(step // steps_per_epoch)`

    Args:
        schedule: The schedule, whose step 0 is the first epoch.
        steps_per_epoch: The number of steps in an epoch.
    """

    def __init__(self, schedule: float | LearningRateSchedule, steps_per_epoch: int) -> None:
        self.schedule = check_schedule("schedule", schedule)
        self.steps_per_epoch = _checks.integer("steps_per_epoch", steps_per_epoch, at_least=1)

    def call(self, step: Tensor) -> Tensor:
        return evaluate(self.schedule, step // self.steps_per_epoch)

    def _parts(self, steps: int) -> Iterable[tuple[object, int]]:
        return [(self.schedule, -(-steps // self.steps_per_epoch))]


@register
class Shifted(Schedule):
    """Starts a schedule part of the way through, or late.

    `rate = schedule(max(step + steps, 0))`

    Args:
        schedule: The schedule to shift.
        steps: The number of steps to skip: `last_epoch + 1` in Paddle and PyTorch. A negative
            number holds the first value for that many steps more.
    """

    def __init__(self, schedule: float | LearningRateSchedule, steps: int) -> None:
        self.schedule = check_schedule("schedule", schedule)
        self.steps = _checks.integer("steps", steps, at_least=1 - 2**31)

    def call(self, step: Tensor) -> Tensor:
        if self.steps < 0:
            return evaluate(self.schedule, _steps.at_least(step + self.steps, 0))
        return evaluate(self.schedule, _steps.ahead(step, self.steps))

    def _parts(self, steps: int) -> Iterable[tuple[object, int]]:
        return [(self.schedule, steps + self.steps)]


@register
class Sequential(Schedule):
    """Runs schedules one after another, each from its own step 0.

    `rate = schedules[i](step - milestones[i - 1])` for `milestones[i - 1] <= step < milestones[i]`

    Args:
        schedules: The schedules or numbers, in order.
        milestones: Increasing steps, at each of which the next schedule takes over. Between equal
            ones, a schedule is skipped.
    """

    def __init__(
        self, schedules: Sequence[float | LearningRateSchedule], milestones: Sequence[int]
    ) -> None:
        self.schedules = _check_schedules(schedules)
        self.milestones = _pieces.check_boundaries("milestones", milestones)
        if len(self.milestones) != len(self.schedules) - 1:
            rule = f"{len(self.schedules) - 1} steps, one fewer than `schedules`"
            _checks.refuse("milestones", rule, milestones)

    def call(self, step: Tensor) -> Tensor:
        rate = None
        ends = [*self.milestones, None]
        for schedule, start, end in zip(self.schedules, [0, *self.milestones], ends, strict=True):
            if start == end:
                continue
            # Every part is computed at every step, so each is kept within its own stretch.
            own = step - start if end is None else _steps.at_most(step, end - 1) - start
            value = evaluate(schedule, _steps.at_least(own, 0))
            rate = value if rate is None else ops.where(step >= start, value, rate)
        return rate

    def _parts(self, steps: int) -> Iterable[tuple[object, int]]:
        ends = [*self.milestones, None]
        for schedule, start, end in zip(self.schedules, [0, *self.milestones], ends, strict=True):
            if start != end:
                yield schedule, (steps if end is None else min(steps, end)) - start


@register
class Product(Schedule):
    """Multiplies schedules. Usually one gives the rate and the others are factors around 1.

    `rate = schedules[0](step) * schedules[1](step) * ...`

    Args:
        schedules: A list of schedules or numbers, or the first of them.
        *more: The others, so that `Product(a, b)` is `Product([a, b])`.
    """

    def __init__(
        self,
        schedules: Sequence[float | LearningRateSchedule] | float | LearningRateSchedule,
        *more: float | LearningRateSchedule,
    ) -> None:
        self.schedules = _check_schedules([schedules, *more] if more else schedules)

    def call(self, step: Tensor) -> Tensor:
        first, *others = (evaluate(schedule, step) for schedule in self.schedules)
        return math.prod(others, start=first)


def _check_schedules(schedules: Any) -> list[float | LearningRateSchedule]:
    checked = _pieces.check_list("schedules", schedules, check_schedule)
    if not checked:
        _checks.refuse("schedules", "a list of at least one schedule", schedules)
    return checked
