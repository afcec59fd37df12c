"""What a schedule counts under gradient accumulation: updates, or micro-batches as in Keras.

A schedule is not told who calls it, so the optimizers' way of calling one is wrapped.
"""

import keras
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._keras.fit import intercept
from kerasx._keras.optimizers import schedule_of
from kerasx._util._types import Function, Tensor

_MARK = "kerasx_counts_updates"


def count_updates(optimizer: keras.Optimizer, counts_them: bool = True) -> None:
    """Sets what any schedule of this optimizer counts. Otherwise the schedule decides."""
    vars(optimizer)[_MARK] = counts_them


def counts_per_update(optimizer: keras.Optimizer) -> int:
    """How many steps of the optimizer's schedule one update takes."""
    default = getattr(schedule_of(optimizer), "_counts_updates", False)
    return 1 if vars(optimizer).get(_MARK, default) else optimizer.gradient_accumulation_steps or 1


def differs_from_keras(optimizer: keras.Optimizer) -> bool:
    return bool(
        isinstance(schedule_of(optimizer), LearningRateSchedule)
        and getattr(optimizer, "gradient_accumulation_steps", None)
        and counts_per_update(optimizer) == 1
    )


def _current_rate(keras_rate: Function, optimizer: keras.Optimizer) -> Tensor:
    if differs_from_keras(optimizer):
        return schedule_of(optimizer)(optimizer.iterations)
    return keras_rate(optimizer)


if hasattr(keras.Optimizer, "_get_current_learning_rate"):  # Else `check_takes_rate` raises.
    intercept(keras.Optimizer, "_get_current_learning_rate", _current_rate)
