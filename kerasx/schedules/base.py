"""The base class of schedules, and functions that accept any schedule or a plain number."""

import numbers
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._util import _checks, _walk
from kerasx._util._config import Configurable, register
from kerasx._util._types import Tensor
from kerasx.schedules import _steps


@register
class Schedule(Configurable, LearningRateSchedule):
    """The base class of kerasx's schedules. Subclass it and implement `call` to write your own.

    A schedule is a pure function of the step, which counts optimizer updates from 0. It is a Keras
    `LearningRateSchedule`, so any optimizer takes it as `learning_rate`. A subclass accepts ints,
    arrays and tensors as steps, and works in combinators, plots and the `Anneal` callback.

    Store each constructor argument in an attribute of the same name, and the subclass gets
    `get_config` and `repr` for free. Do not reuse the names of this class's own attributes, which
    begin with an underscore. To load a saved model that uses the subclass, register it with
    `keras.saving.register_keras_serializable`.

    Examples:
        >>> class InverseSqrt(kerasx.schedules.Schedule):
        ...     def __init__(self, peak):
        ...         self.peak = peak
        ...
        ...     def call(self, step):
        ...         return self.peak / keras.ops.sqrt(keras.ops.cast(step, "float32") + 1)
        >>> schedule = InverseSqrt(0.1)
        >>> [round(float(value), 4) for value in schedule([0, 3, 99])]
        [0.1, 0.05, 0.01]
        >>> schedule.get_config()
        {'peak': 0.1}
    """

    _counts_updates = True  # Also in a stock optimizer that accumulates gradients.

    def __call__(self, step: Tensor) -> Tensor:
        """Returns the value at `step`.

        Args:
            step: An int, tensor, variable or array of steps, counted from 0.

        Returns:
            A tensor of the shape of `step`: float32, or float64 if that is Keras's `floatx`.

        Raises:
            ValueError: If `step` is not numeric, or is above `2**62`.
        """
        with _steps.wide_enough(step):
            step = _steps.as_step(step)
            value = as_float(self.call(step))
            return value if len(value.shape) == len(step.shape) else value + 0 * as_float(step)

    def call(self, step: Tensor) -> Tensor:
        """Computes the schedule's values. Override it, using elementwise functions of `keras.ops`.

        Args:
            step: An int32 or int64 tensor of any shape, counted from 0. Compare it as an integer,
                and cast it to float only for arithmetic, because float32 cannot tell neighbouring
                steps apart past `2**24`. For steps past `2**31`, use Python's operators on it,
                because `keras.ops` narrows integers to int32 on JAX and torch.

        Returns:
            A tensor of the shape of `step`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `call(step)`.")

    def _parts(self, steps: int) -> Iterable[tuple[object, int]]:
        """The nested schedules, each with the step that it reaches when this one is at `steps`."""
        return held_schedules(self, steps)


def held_schedules(schedule: LearningRateSchedule, steps: int) -> list[tuple[object, int]]:
    """The schedules among the attributes of `schedule`, assumed to receive its step unchanged."""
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
