"""Schedules, optimizers and callbacks from text. The text is never run."""

import dataclasses
from typing import Any

import keras
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._util import _checks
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
            learning_rate: A number or schedule for the innermost optimizer.

        Raises:
            ValueError: If the text gave a learning rate too, or an argument is out of range.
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
    """Builds a learning rate or a schedule from text, such as a value in a configuration file.

    The text is parsed, never executed. It may hold literals and nested calls of kerasx's and
    Keras's schedules. Letter case and underscores in names do not matter. The `repr` of a kerasx
    schedule parses back to the same schedule.

    Args:
        text: A number such as `"1e-3"`, or a call such as `"StepLR(0.1, step_size=1000)"`.

    Returns:
        A float if the text is a number, and otherwise the schedule.

    Raises:
        ValueError: If the text is not one number or schedule, has an unknown name or an invalid
            argument, is longer than 10,000 characters, or nests more than 20 levels deep.

    Examples:
        >>> kerasx.flags.parse_schedule("1e-3")
        0.001
        >>> kerasx.flags.parse_schedule("step_lr(0.1, 1000, gamma=0.5)")
        StepLR(learning_rate=0.1, step_size=1000, gamma=0.5)
    """
    return check_schedule("schedule", build(_only(text, "schedule")))


def parse_optimizer(text: str) -> OptimizerFactory:
    """Turns text into a factory that builds an optimizer.

    The text is parsed, never executed. It may name kerasx's optimizers and wrappers, and Keras's
    optimizers except `MultiOptimizer`. Letter case and underscores in names do not matter. Parsing
    creates no variables, so it is safe before a distribution strategy exists.

    Args:
        text: A name such as `"adam"`, or a call such as `"Lookahead(SGD(momentum=0.9))"`.

    Returns:
        A factory that returns a new optimizer at each call. Call it inside the strategy's scope.
            Its optional `learning_rate`, a number or a schedule, goes to the innermost optimizer,
            and is an error if the text gives one too.

    Raises:
        ValueError: If the text is not one optimizer, has an unknown name, does not match the
            signature, or gives an invalid learning rate. Other values that are out of range raise
            only when the factory is called.

    Examples:
        >>> factory = kerasx.flags.parse_optimizer("sgd(momentum=0.9)")
        >>> factory
        SGD(momentum=0.9)
        >>> factory(learning_rate=0.5).get_config()["learning_rate"]
        0.5
    """
    call = _only(text, "optimizer")
    if not isinstance(call, Call):
        _checks.refuse("text", "an optimizer, such as SGD(momentum=0.9)", text)
    return OptimizerFactory(call)


def parse_callbacks(text: str) -> CallbacksFactory:
    """Turns text into a factory that builds a list of callbacks.

    The text is parsed, never executed. It may name kerasx's callbacks, and Keras's
    `BackupAndRestore`, `CSVLogger`, `EarlyStopping`, `ModelCheckpoint`, `SwapEMAWeights`,
    `TensorBoard` and `TerminateOnNaN`. Letter case and underscores in names do not matter.

    Args:
        text: Calls separated by commas, such as `"PolyakAveraging(5), ReduceLROnPlateau()"`. An
            empty text means no callbacks.

    Returns:
        A factory without arguments. Each call returns new callbacks, in the order of the text.

    Raises:
        ValueError: If the text is not a list of callbacks, or has an unknown name or an invalid
            argument.

    Examples:
        >>> factory = kerasx.flags.parse_callbacks("EarlyStopping(val_loss, patience=3)")
        >>> [(callback.monitor, callback.patience) for callback in factory()]
        [('val_loss', 3)]
    """
    calls = [call for call in read(text, "callback") if call is not None]
    for call in calls:
        if not isinstance(call, Call):
            _checks.refuse("text", "callbacks with commas between them", text)
        # Built once here to report bad arguments early. For TensorBoard only the arguments are
        # built, because its constructor may start the profiler.
        build([call.args, call.kwargs] if call.cls is keras.callbacks.TensorBoard else call)
    return CallbacksFactory(calls)


def _only(text: str, kind: str) -> Any:
    values = read(text, kind)
    if len(values) != 1:
        _checks.refuse("text", f"one {kind}, not {len(values)} values", text)
    return values[0]
