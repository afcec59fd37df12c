"""What a schedule counts under gradient accumulation: updates, or micro-batches as in Keras.

A schedule is not told who calls it, so the optimizers' way of calling one is wrapped.
"""

import contextvars

import keras
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._keras.fit import intercept
from kerasx._keras.optimizers import schedule_of
from kerasx._util._patching import setting
from kerasx._util._types import Function, Tensor, Variables

_MARK = "kerasx_counts_updates"
# While weights are decayed, the rate once it has been computed.
_rate_of_decay = contextvars.ContextVar[list[Tensor] | None]("rate_of_decay", default=None)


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
    if known := _rate_of_decay.get():
        return known[0]
    if differs_from_keras(optimizer):
        rate = schedule_of(optimizer)(optimizer.iterations)
    else:
        rate = keras_rate(optimizer)
    if known is not None:
        known.append(rate)
    return rate


def _decay(keras_decay: Function, optimizer: keras.Optimizer, variables: Variables) -> None:
    """Keras would compute a schedule anew for each weight. Only speed depends on this."""
    is_ours = getattr(schedule_of(optimizer), "_counts_updates", False)
    with setting(_rate_of_decay, [] if is_ours else None):
        keras_decay(optimizer, variables)


if hasattr(keras.Optimizer, "_apply_weight_decay"):
    intercept(keras.Optimizer, "_apply_weight_decay", _decay)
if hasattr(keras.Optimizer, "_get_current_learning_rate"):  # Else `check_takes_rate` raises.
    intercept(keras.Optimizer, "_get_current_learning_rate", _current_rate)
