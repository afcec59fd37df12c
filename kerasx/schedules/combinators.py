"""Schedules made of others. Each part is a number, a kerasx schedule or any Keras schedule."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.schedules import _pieces, _steps
from kerasx.schedules.base import Schedule, check_schedule, evaluate


@register
class PerEpoch(Schedule):
    """Advances a schedule once an epoch, so that its lengths count epochs and not steps.

        lr = schedule(step // steps_per_epoch)

    This is the equivalent of calling `scheduler.step()` once an epoch in PyTorch or Paddle.

    Args:
        schedule: A kerasx or Keras schedule, or a number. It receives the epoch, counted from 0.
        steps_per_epoch: The number of optimizer updates in an epoch, at least 1.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> halve_every_3_epochs = kerasx.schedules.StepLR(0.1, step_size=3, gamma=0.5)
        >>> schedule = kerasx.schedules.PerEpoch(halve_every_3_epochs, steps_per_epoch=100)
        >>> [round(float(schedule(step)), 4) for step in (0, 299, 300)]
        [0.1, 0.1, 0.05]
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
    """Skips the first steps of a schedule, or delays its start.

        lr = schedule(max(step + steps, 0))

    `step` counts optimizer updates from 0. Use it to continue a schedule with a new optimizer. A
    restored optimizer does not need it, because its state includes the step.

    Args:
        schedule: A kerasx or Keras schedule, or a number.
        steps: The number of steps to skip, which is `last_epoch + 1` in Paddle and PyTorch. A
            negative number delays the schedule, which holds its first value meanwhile.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> halving = kerasx.schedules.StepLR(0.1, step_size=100, gamma=0.5)
        >>> round(float(kerasx.schedules.Shifted(halving, 100)(0)), 4)
        0.05
        >>> delayed = kerasx.schedules.Shifted(halving, -50)
        >>> [round(float(delayed(step)), 4) for step in (0, 149, 150)]
        [0.1, 0.1, 0.05]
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

        lr = schedules[i](step - milestones[i - 1])  for milestones[i - 1] <= step < milestones[i]

    The first schedule starts at step 0, and the last one runs until training ends.

    Args:
        schedules: A list of kerasx schedules, Keras schedules or numbers, in order. At most 10**7.
        milestones: The steps at which the next schedule takes over, in increasing order, one fewer
            than there are schedules. Steps count optimizer updates from 0. A schedule between two
            equal milestones is skipped.

    Raises:
        ValueError: If an item is not a schedule or a number of at least 0, the milestones are out
            of order, or the lengths of the lists do not match.

    Examples:
        >>> decay = kerasx.schedules.CosineAnnealingLR(0.1, T_max=100)
        >>> schedule = kerasx.schedules.Sequential([0.1, decay, 0.001], milestones=[500, 600])
        >>> [round(float(schedule(step)), 4) for step in (0, 500, 550, 600)]
        [0.1, 0.1, 0.05, 0.001]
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
        for schedule, start, end in self._phases():
            # Every schedule is computed at every step, so its step is clipped to its own phase.
            own = step - start if end is None else _steps.at_most(step, end - 1) - start
            value = evaluate(schedule, _steps.at_least(own, 0))
            rate = value if rate is None else ops.where(step >= start, value, rate)
        return rate

    def _parts(self, steps: int) -> Iterable[tuple[object, int]]:
        for schedule, start, end in self._phases():
            yield schedule, (steps if end is None else min(steps, end)) - start

    def _phases(self) -> list[tuple[float | LearningRateSchedule, int, int | None]]:
        """Each schedule that is not skipped, with its first step and the next schedule's."""
        phases = zip(self.schedules, [0, *self.milestones], [*self.milestones, None], strict=True)
        return [(schedule, start, end) for schedule, start, end in phases if start != end]


@register
class Product(Schedule):
    """Multiplies the values of several schedules.

        lr = schedules[0](step) * schedules[1](step) * ...

    Usually one schedule gives the learning rate, and the others are factors, made with a
    `learning_rate` of 1. All of them receive the same step.

    Args:
        schedules: A list of kerasx schedules, Keras schedules or numbers. With `*more`, it is the
            first of them. There may be at most 10**7.
        *more: The other factors, so that `Product(a, b)` is `Product([a, b])`.

    Raises:
        ValueError: If the list is empty, or an item is not a schedule or a number of at least 0.

    Examples:
        Warm restarts whose peaks get lower:

        >>> restarts = kerasx.schedules.CosineWarmRestartsLR(0.1, T_0=100)
        >>> fade = kerasx.schedules.InverseTimeLR(1.0, gamma=0.01)
        >>> schedule = kerasx.schedules.Product(restarts, fade)
        >>> [round(float(schedule(step)), 4) for step in (0, 100, 300)]
        [0.1, 0.05, 0.025]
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
