"""A schedule from the user's own function."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.schedules import _formula, _recording
from kerasx.schedules.base import Schedule, as_float

Function = Callable[[Tensor], Tensor]


@register
class LambdaLR(Schedule):
    """Multiplies a learning rate by your own function of the step.

        lr = learning_rate * lr_lambda(step)

    `step` counts optimizer updates from 0. The constructor calls the function once, on a symbolic
    step, and records its operations as a formula: `lambda step: 0.95**step` becomes
    `"0.95 ** step"`. The formula is saved with the model as plain text, so the model loads in
    Keras's safe mode. Variables that the function closes over keep the values that they had at
    construction.

    The function may use arithmetic, comparisons, `&` and `|`, and from `keras.ops`: `where`,
    `minimum`, `maximum`, `clip`, `cast` and the math functions below. It cannot apply Python's
    `if`, `min` or `max`, `math` or NumPy to the step. If it needs other elementwise operations of
    `keras.ops`, register it with `keras.saving.register_keras_serializable`. It then receives the
    step as a float tensor, and is saved by name, so import it before you load the model.

    A formula given as text may hold `step`, `pi`, numbers, arithmetic, comparisons, `and`, `or`,
    `not`, `a if c else b`, `where`, `min` and `max` of two values, and the math functions. It may
    span lines, and have up to 2,000 characters.

    The math functions are `abs`, `ceil`, `cos`, `exp`, `floor`, `log`, `log1p`, `sin`, `sqrt`,
    `square`, `tanh` and `trunc`. Only the values at steps 0 and 1 are checked. On every backend,
    dividing by 0 with `/` or `//` gives infinity, and `0 / 0` or `% 0` gives NaN.

    Args:
        learning_rate: The learning rate that the function's value multiplies.
        lr_lambda: A function of the step, or a formula in `step` such as `"min(1, step / 100)"`.

    Attributes:
        lr_lambda: The formula as text, or the registered function if no formula can express it.

    Raises:
        ValueError: If `learning_rate` is negative, the function cannot be traced or saved, or the
            formula is invalid, or is negative or not finite at step 0 or 1.

    Examples:
        >>> schedule = kerasx.schedules.LambdaLR(0.1, lambda step: keras.ops.minimum(1, step / 100))
        >>> schedule.lr_lambda
        'min(1, step / 100)'
        >>> [round(float(schedule(step)), 4) for step in (0, 50, 200)]
        [0.0, 0.05, 0.1]
    """

    def __init__(self, learning_rate: float, lr_lambda: Function | str) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.lr_lambda = check_function("lr_lambda", lr_lambda)

    def call(self, step: Tensor) -> Tensor:
        return self.learning_rate * call_function(self.lr_lambda, step)


def check_function(name: str, function: Any, first_step: int = 0) -> Function | str:
    """Returns `function` in a form that can be compiled and saved, or raises ValueError.

    Keras empties the target file before it asks for a config, so a failure on saving is too late.
    """
    text = _record(name, function) if callable(function) else function
    if callable(text):
        return text
    if not isinstance(text, str):
        _checks.refuse(name, "a function of the step, or a formula such as '0.9 ** step'", function)
    text = _formula.on_one_line(text)
    try:
        _formula.check(text, first_step)
    except ValueError as error:
        _checks.refuse(name, f"a formula of the step, but {error}", text)
    return text


def call_function(function: Function | str, step: Tensor) -> Tensor:
    """Returns the value of a checked function at an integer tensor."""
    if isinstance(function, str):
        return _formula.compute(function, step)
    step = as_float(step)
    return ops.zeros_like(step) + as_float(function(step))


def _record(name: str, function: Function) -> Function | str:
    try:
        step, result = _recording.trace(function)
    except Exception as error:  # the user's code can raise anything
        raise ValueError(
            f"`{name}` cannot be traced: it must take one tensor, the step, and use only "
            "arithmetic and `keras.ops` on it. Write `ops.where` for `if`, `ops.minimum` for "
            "`min` and `ops.exp` for `math.exp`, or pass a formula such as "
            f"'1 if step < 100 else exp(-step / 100)'. Tracing raised: {str(error).strip()[:200]}"
        ) from error
    try:
        return _recording.to_formula(step, result)
    except ValueError as error:
        # Keras saves a lambda as bytecode even if it is registered.
        named = getattr(function, "__name__", None) != "<lambda>"
        if named and function in keras.saving.get_custom_objects().values():
            return function
        rule = (
            f"savable, but {error}. Return a number or tensor made with simpler operations, or "
            "register a named function with `@keras.saving.register_keras_serializable()`"
        )
        _checks.refuse(name, rule, function)
