"""What every schedule shares: the call, and the handling of other schedules and plain numbers."""

import numbers
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import _checks, _walk
from kerasx._config import Configurable, register
from kerasx._types import Tensor
from kerasx.schedules import _steps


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
        with _steps.wide_enough(step):
            step = _steps.as_step(step)
            value = as_float(self.call(step))
            return value if len(value.shape) == len(step.shape) else value + 0 * as_float(step)

    def call(self, step: Tensor) -> Tensor:
        """Override to give the values, with elementwise functions of `keras.ops`.

        Args:
            step: An int32 or int64 tensor of any shape. Compare it as it is, and cast it for
                arithmetic: float32 loses steps past 2**24. Past 2**31, use Python's operators on
                it, since `keras.ops` narrows integers to int32 on JAX and torch.

        Returns:
            A tensor of that shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `call(step)`.")

    def _parts(self, steps: int) -> Iterable[tuple[object, int]]:
        """The schedules inside it, each with the step that it has come to after `steps`."""
        return held_schedules(self, steps)


def held_schedules(schedule: LearningRateSchedule, steps: int) -> list[tuple[object, int]]:
    """The schedules among the attributes of `schedule`, taken to get the step that it gets."""
    held = [value for _, value in _walk.contents(schedule)]
    for value in [value for value in held if isinstance(value, dict | list | tuple)]:
        held += [item for _, item in _walk.contents(value)]
    return [(value, steps) for value in held if isinstance(value, LearningRateSchedule)]


def check_schedule(name: str, value: Any) -> float | LearningRateSchedule:
    """Returns `value` if it is a schedule, or as a float if it is a number of at least 0."""
    if isinstance(value, LearningRateSchedule):
        return value
    if not isinstance(value, numbers.Real):
        _checks.refuse(name, "a number or a LearningRateSchedule", value)
    return _checks.number(name, value, at_least=0)


def evaluate(schedule: float | LearningRateSchedule, step: Tensor) -> Any:
    """Returns the value of any schedule or number at `step`, as a float tensor of its shape."""
    if isinstance(schedule, Schedule):
        return schedule(step)
    with _steps.wide_enough(step):
        return _evaluate_other(schedule, _steps.as_step(step))


def _evaluate_other(schedule: float | LearningRateSchedule, step: Tensor) -> Tensor:
    if not isinstance(schedule, LearningRateSchedule):
        return ops.zeros_like(step, dtype=float_dtype()) + float(schedule)
    on_torch = keras.backend.backend() == "torch"
    if on_torch and isinstance(schedule, keras.optimizers.schedules.PiecewiseConstantDecay):
        step = _steps.at_most(step, _steps.LAST_INT32)  # It narrows the step to int32.
    if len(step.shape) == 0:
        return as_float(schedule(step))
    # Other schedules may branch with `ops.cond`, which takes one step at a time. torch cannot
    # vectorize a branch.
    if on_torch:
        values = ops.stack([as_float(schedule(one)) for one in step.flatten()])
    else:
        values = ops.vectorized_map(lambda one: as_float(schedule(one)), ops.reshape(step, (-1,)))
    return ops.reshape(values, ops.shape(step))


def as_float(value: Any) -> Tensor:
    """Returns `value` as a tensor of the type in which schedules compute."""
    if isinstance(value, float | list):
        # TensorFlow's cast would round Python floats to float32 on the way.
        return ops.convert_to_tensor(np.asarray(value, float_dtype()))
    return ops.cast(value, float_dtype())


def float_dtype() -> str:
    """Returns `floatx`, but at least float32: float16 overflows at step 65,520."""
    return "float64" if keras.config.floatx() == "float64" else "float32"
