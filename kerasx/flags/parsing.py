"""Schedules, optimizers and callbacks from text. The text is never run."""

import dataclasses
from typing import Any

import keras
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import _checks
from kerasx.flags._calls import Call, build
from kerasx.flags._reading import read
from kerasx.schedules.base import check_schedule


@dataclasses.dataclass(frozen=True, repr=False)
class OptimizerFactory:
    """Builds a new optimizer at each call. Its `repr` is the text that parses back to it."""

    _call: Call

    def __call__(
        self, learning_rate: float | LearningRateSchedule | None = None
    ) -> keras.Optimizer:
        """Returns a new optimizer.

        Args:
            learning_rate: A rate or schedule for the innermost optimizer, if the text gave none.
        """
        if learning_rate is None:
            return build(self._call)
        return build(self._call.with_rate(check_schedule("learning_rate", learning_rate)))

    def __repr__(self) -> str:
        return repr(self._call)


@dataclasses.dataclass(frozen=True, repr=False)
class CallbacksFactory:
    """Builds a list of new callbacks at each call. Its `repr` is the text that parses back."""

    _calls: list[Call]

    def __call__(self) -> list[keras.callbacks.Callback]:
        """Returns new callbacks, in the order of the text."""
        return build(self._calls)

    def __repr__(self) -> str:
        return ", ".join(map(repr, self._calls))


def parse_schedule(text: str) -> float | LearningRateSchedule:
    """Reads a rate or a schedule.

    Args:
        text: A number such as `1e-3`, or a call such as `StepLR(0.1, step_size=1000)`.

    Returns:
        A float for a number, and otherwise the schedule.

    Raises:
        ValueError: For any other text, and for text over 10,000 characters or 20 levels deep.
    """
    return check_schedule("schedule", build(_only(text, "schedule")))


def parse_optimizer(text: str) -> OptimizerFactory:
    """Reads an optimizer, without building it.

    Args:
        text: A name such as `adam`, or a call such as `Lookahead(SGD(momentum=0.9))`.

    Returns:
        A function that builds it, to be called inside the strategy's scope. That takes an
        optional `learning_rate` for the innermost optimizer.

    Raises:
        ValueError: For an unknown name, a wrong signature or a bad rate. Other values are checked
            by the optimizer when it is built.
    """
    call = _only(text, "optimizer")
    if not isinstance(call, Call):
        _checks.refuse("text", "an optimizer, such as SGD(momentum=0.9)", text)
    return OptimizerFactory(call)


def parse_callbacks(text: str) -> CallbacksFactory:
    """Reads any number of callbacks.

    Args:
        text: Calls with commas between, such as `PolyakAveraging(5), ReduceLROnPlateau()`.

    Returns:
        A function of no arguments that returns a list of new callbacks.

    Raises:
        ValueError: For an unknown name or a bad argument.
    """
    calls = [call for call in read(text, "callback") if call is not None]
    for call in calls:
        if not isinstance(call, Call):
            _checks.refuse("text", "callbacks with commas between them", text)
        # A trial, to report bad arguments now. TensorBoard's constructor may start the profiler.
        build([call.args, call.kwargs] if call.cls is keras.callbacks.TensorBoard else call)
    return CallbacksFactory(calls)


def _only(text: str, kind: str) -> Any:
    values = read(text, kind)
    if len(values) != 1:
        _checks.refuse("text", f"one {kind}, not {len(values)} values", text)
    return values[0]
