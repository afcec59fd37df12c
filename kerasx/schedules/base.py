"""What every schedule shares: the call, and the handling of other schedules and plain numbers."""

import numbers
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import _checks
from kerasx._config import Configurable, register
from kerasx._types import Tensor


@register
class Schedule(Configurable, LearningRateSchedule):
    """A pure function of the step. Derive from it, and implement `call`.

    It then takes any kind of step, and works in combinators, plots and `Anneal`. Keep each
    constructor argument in an attribute of its name, and `get_config` and `repr` follow.
    """

    def __call__(self, step: Tensor) -> Tensor:
        """Returns the value at `step`.

        Args:
            step: An int, tensor, variable or array of steps, counted from 0.

        Returns:
            A tensor of the shape of `step`: float32, or float64 if that is Keras's `floatx`.
        """
        step = as_step(step)
        value = as_float(self.call(step))
        return value if len(value.shape) == len(step.shape) else value + 0 * as_float(step)

    def call(self, step: Tensor) -> Tensor:
        """Override to give the values, with elementwise functions of `keras.ops`.

        Args:
            step: An int32 or int64 tensor of any shape. Compare it as it is, and cast it for
                arithmetic: float32 loses steps past 2**24.

        Returns:
            A tensor of that shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `call(step)`.")


def check_schedule(name: str, value: Any) -> float | LearningRateSchedule:
    """Returns `value` if it is a schedule, or as a float if it is a number of at least 0."""
    if isinstance(value, LearningRateSchedule):
        return value
    if not isinstance(value, numbers.Real):
        _checks.refuse(name, "a number or a LearningRateSchedule", value)
    return _checks.number(name, value, at_least=0)


def evaluate(schedule: float | LearningRateSchedule, step: Tensor) -> Any:
    """Returns the value of any schedule or number at `step`, as a float tensor of its shape."""
    step = as_step(step)
    if isinstance(schedule, Schedule):
        return schedule(step)
    if not isinstance(schedule, LearningRateSchedule):
        return ops.zeros_like(step, dtype=float_dtype()) + float(schedule)
    if len(step.shape) == 0:
        return as_float(schedule(step))
    # Other schedules may branch with `ops.cond`, which takes one step at a time. torch cannot
    # vectorize a branch.
    each = ops.map if keras.backend.backend() == "torch" else ops.vectorized_map
    values = each(lambda one: as_float(schedule(one)), ops.reshape(step, (-1,)))
    return ops.reshape(values, ops.shape(step))


def as_step(step: Tensor) -> Tensor:
    """Returns `step` as an int32 or int64 tensor, since float32 loses steps past 2**24."""
    if isinstance(step, list | tuple | range):
        step = np.asarray(step)
    step = ops.convert_to_tensor(step)
    if ops.dtype(step) in ("int32", "int64"):
        return step
    return ops.cast(step, "int64" if keras.backend.backend() == "tensorflow" else "int32")


def as_float(value: Any) -> Tensor:
    """Returns `value` as a tensor of the type in which schedules compute."""
    if isinstance(value, float | list):
        # TensorFlow's cast would round Python floats to float32 on the way.
        return ops.convert_to_tensor(np.asarray(value, float_dtype()))
    return ops.cast(value, float_dtype())


def float_dtype() -> str:
    """Returns `floatx`, but at least float32: float16 overflows at step 65,520."""
    return "float64" if keras.config.floatx() == "float64" else "float32"
