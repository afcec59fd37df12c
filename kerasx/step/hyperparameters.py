"""Hyperparameters as variables, so that a compiled step can follow them without a new trace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasx._util._types import Context, Tensor
from kerasx.backends import backend
from kerasx.backends.base import StepHook


class Knob(keras.Variable):
    """A variable that stands in for a Python number in an optimizer.

    Optimizers ask `if self.momentum != 0` while they are traced. A knob always says that the
    feature is on.

    Attributes:
        reads: How often its value has been asked for.
    """

    reads = 0

    def __init__(self, value: float) -> None:
        super().__init__(value, dtype="float32", trainable=False, aggregation="none", name="knob")

    @property
    def value(self) -> Tensor:
        self.reads += 1
        return super().value

    def __bool__(self) -> bool:
        return True

    def __ne__(self, other: Any) -> Any:
        return True if _is_zero(other) else super().__ne__(other)

    def __gt__(self, other: Any) -> Any:
        return True if _is_zero(other) else super().__gt__(other)


backend.accept_as_tensor(Knob)


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


class ScheduledValue(StepHook):
    """Keeps a variable at the value of a schedule.

    Args:
        variable: The user's variable, or a knob.
        value: The value for the coming step, or None if it is set between epochs.
        install: Puts a knob in the place of the number that it stands in for.

    Attributes:
        was_read: Whether a step has used the knob.
    """

    was_read = False

    def __init__(
        self,
        variable: keras.Variable,
        value: Callable[[], Tensor] | None,
        install: Callable[[], Context] = contextlib.nullcontext,
    ) -> None:
        self.variables, self._value, self._install = [variable], value, install

    def installed(self) -> Context:
        return self._install()

    def set(self, value: Tensor) -> None:
        variable = self.variables[0]
        value = keras.ops.cast(value, variable.dtype)
        variable.assign(keras.ops.broadcast_to(value, tuple(variable.shape)))

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if self._value is not None:
            self.set(self._value())
        variable = self.variables[0]
        held = backend.read(variable) if variable.trainable else None
        reads = getattr(variable, "reads", 0)
        yield
        self.was_read |= getattr(variable, "reads", 0) > reads
        if held is not None:  # The optimizer has moved it too.
            variable.assign(held)
