"""A schedule with the reductions that callbacks have made to it."""

from typing import Any

from keras.optimizers.schedules import LearningRateSchedule

from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.schedules.base import Schedule, as_float, evaluate


@register
class Reduced(Schedule):
    """`schedule` times `factor`. It takes the schedule's place in the optimizer and its files."""

    def __init__(self, schedule: Any, factor: float) -> None:
        self.schedule, self.factor = schedule, factor

    @property
    def _counts_updates(self) -> bool:  # type: ignore[override]
        return getattr(self.schedule, "_counts_updates", False)

    def call(self, step: Tensor) -> Tensor:
        is_function = not isinstance(self.schedule, LearningRateSchedule)  # Keras takes those too.
        base = as_float(self.schedule()) if is_function else evaluate(self.schedule, step)
        return base * self.factor


def base_of(source: Any) -> Any:
    """An optimizer's source of its learning rate, without any reductions."""
    return source.schedule if isinstance(source, Reduced) else source


def factor_of(source: Any) -> float:
    return source.factor if isinstance(source, Reduced) else 1.0


def with_factor(source: Any, factor: float) -> Any:
    return base_of(source) if factor == 1 else Reduced(base_of(source), factor)
