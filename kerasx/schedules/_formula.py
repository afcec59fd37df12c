"""Formulas of the step, such as `"min(1, step / 100)"`: the form in which a lambda is saved.

The text is never run. Its syntax tree is walked, and only the operations listed here exist.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._util._types import Tensor
from kerasx.schedules import _steps
from kerasx.schedules.base import float_dtype

MAX_LENGTH = 2000
_MAX_DEPTH = 50

# Every operation has one name in NumPy and keras.ops.
OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.Not: "logical_not",
    ast.And: "logical_and",
    ast.Or: "logical_or",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_REAL = ("ceil", "cos", "exp", "floor", "log", "log1p", "sin", "sqrt", "square", "tanh", "trunc")
# The name in a formula: the operation and its number of arguments.
FUNCTIONS: dict[str, tuple[str, int]] = {
    **{name: (name, 1) for name in _REAL},
    "abs": ("absolute", 1),
    "min": ("minimum", 2),
    "max": ("maximum", 2),
    "where": ("where", 3),
}
# Computed in floats, where a product cannot overflow. Other operations keep integers exact.
_IN_FLOATS = {*_REAL, "multiply", "divide", "power"}
# Used on integers in place of keras.ops, which would narrow them to int32.
_ON_INTEGERS: dict[str, Callable[..., Tensor]] = {
    "add": _steps.add,
    "subtract": lambda left, right: _steps.add(left, -right),
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "absolute": abs,
    "minimum": _steps.at_most,
    "maximum": _steps.at_least,
    "where": _steps.select,
}


def on_one_line(text: str) -> str:
    """Returns `text` without line breaks and comments, so that it reads back from a flag."""
    return text if text.isprintable() else " ".join(re.sub(r"#.*|\\\r?\n", " ", text).split())


def check(text: str, first_step: int) -> None:
    """Raises ValueError unless `text` is a formula, finite and not negative at its first steps."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH} characters")
    steps = np.arange(first_step, first_step + 2, dtype="int64")
    try:
        # In NumPy, because a tensor would start TensorFlow before the user's strategy exists.
        with np.errstate(all="ignore"):
            values = _Walk(np, steps).result(text)
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        raise ValueError(f"it cannot be read ({error})") from None
    for step, value in zip(steps, values, strict=True):
        if not 0 <= value < math.inf:
            raise ValueError(f"it gives {value} for {step}, not a finite number of at least 0")


def compute(text: str, step: Tensor) -> Tensor:
    """Returns the value of a checked formula at an integer tensor."""
    return _Walk(ops, step).result(text)


class _Walk:
    """Computes a formula with `library`, which is NumPy or keras.ops."""

    def __init__(self, library: ModuleType, step: Tensor) -> None:
        self._library = library
        self._step = step

    def result(self, text: str) -> Tensor:
        value = self._visit(ast.parse(text.strip(), mode="eval").body, 0)
        zeros = self._library.zeros_like(self._step, dtype=float_dtype())
        return zeros + self._cast(value, float_dtype())

    def _visit(self, node: ast.expr, depth: int) -> Tensor:
        if depth > _MAX_DEPTH:
            raise ValueError(f"it nests more than {_MAX_DEPTH} deep")
        visit = functools.partial(self._visit, depth=depth + 1)
        match node:
            case ast.Name("step"):
                return self._step
            case ast.Name("pi"):
                return self._constant(math.pi)
            case ast.Constant(int() | float() as value):
                return self._constant(value)
            case ast.BinOp(ast.Constant(float() as base), ast.Pow(), right) if 0.5 < base < 2:
                # float32 cannot hold a base near 1, but holds its logarithm.
                logarithm = self._constant(math.log(base))
                return self._apply("exp", self._apply("multiply", logarithm, visit(right)))
            case ast.BinOp(left, ast.FloorDiv() | ast.Mod() as division, right):
                return self._divide(OPERATORS[type(division)], visit(left), visit(right), right)
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return self._apply(OPERATORS[type(op)], visit(left), visit(right))
            case ast.Compare(left, [comparison], [right]) if type(comparison) in OPERATORS:
                return self._apply(OPERATORS[type(comparison)], visit(left), visit(right))
            case ast.UnaryOp(unary, operand) if type(unary) in OPERATORS:
                return self._apply(OPERATORS[type(unary)], visit(operand))
            case ast.BoolOp(logic, operands):
                join = functools.partial(self._apply, OPERATORS[type(logic)])
                return functools.reduce(join, map(visit, operands))
            case ast.IfExp(test, body, otherwise):
                return self._apply("where", visit(test), visit(body), visit(otherwise))
            case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
                operation, count = FUNCTIONS[name]
                if len(arguments) != count:
                    raise ValueError(f"`{name}` takes {count} arguments, not {len(arguments)}")
                return self._apply(operation, *map(visit, arguments))
        raise ValueError(
            f"`{ast.unparse(node)}` is not `step`, `pi`, a number, an operator or a call of "
            + ", ".join(sorted(FUNCTIONS))
        )

    def _divide(self, operation: str, dividend: Tensor, divisor: Tensor, node: ast.expr) -> Tensor:
        """`//` or `%`. A divisor of 0 gives infinity or NaN, where backends crash or differ."""
        if not any(isinstance(part, ast.Name) and part.id == "step" for part in ast.walk(node)):
            if self._library is np and divisor == 0:
                raise ValueError(f"its divisor `{ast.unparse(node)}` is always 0")
            return self._apply(operation, dividend, divisor)
        zero, one = self._constant(0), self._constant(1)
        by_zero = self._apply("equal", divisor, zero)
        value = self._apply(operation, dividend, self._apply("where", by_zero, one, divisor))
        undefined = self._apply("divide", zero if operation == "mod" else dividend, zero)
        return self._apply("where", by_zero, undefined, value)

    def _apply(self, operation: str, *values: Any) -> Tensor:
        condition = []
        if operation == "where":
            condition, values = [self._cast(values[0], "bool")], values[1:]
        if operation.startswith("logical"):
            dtype = "bool"
        elif operation in _IN_FLOATS or not all("int" in _dtype(value) for value in values):
            dtype = float_dtype()
        else:
            dtype = _dtype(self._step)
        values = tuple(self._cast(value, dtype) for value in values)
        if self._library is ops and "int" in dtype:
            return _ON_INTEGERS[operation](*condition, *values)
        return getattr(self._library, operation)(*condition, *values)

    def _constant(self, value: float) -> Tensor:
        exact = isinstance(value, int) and value <= np.iinfo(_dtype(self._step)).max
        array = np.asarray(value, _dtype(self._step) if exact else float_dtype())
        return array if self._library is np else ops.convert_to_tensor(array, _dtype(array))

    def _cast(self, value: Any, dtype: str) -> Tensor:
        return np.asarray(value, dtype) if self._library is np else ops.cast(value, dtype)


def _dtype(value: Any) -> str:
    return keras.backend.standardize_dtype(value.dtype)
