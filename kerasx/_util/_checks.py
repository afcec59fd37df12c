"""Argument checks. Each error names the argument, the rule and the value received."""

import itertools
import math
import numbers
import operator
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

import numpy as np

from kerasx._util._secrets import hidden
from kerasx._util._types import T


def refuse(name: str, rule: str, value: Any) -> NoReturn:
    """Raises the ValueError that every bad argument gets."""
    shown = hidden(repr(value))
    if len(shown) > 200:
        shown = shown[:200] + "..."
    raise ValueError(f"`{name}` must be {hidden(rule)}. Received: {name}={shown}")


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    """Returns `value` as a finite float within the given bounds."""
    bounds = [
        (words, holds, bound)
        for words, holds, bound in (
            ("above", operator.gt, above),
            ("at least", operator.ge, at_least),
            ("below", operator.lt, below),
            ("at most", operator.le, at_most),
        )
        if bound is not None
    ]
    if not (_is_finite(value) and all(holds(value, bound) for _, holds, bound in bounds)):
        limits = " and ".join(f"{words} {bound}" for words, _, bound in bounds)
        refuse(name, f"a finite number {limits}".strip(), value)
    return float(value)


def integer(name: str, value: Any, *, at_least: int = 0, at_most: int = 2**31 - 1) -> int:
    """Returns `value` as an int. A whole float such as `1e4` counts as one.

    The default upper bound is int32's, the type of a step on JAX and torch.
    """
    if not (_is_finite(value) and value == int(value) and at_least <= value <= at_most):
        refuse(name, f"an integer from {at_least} to {at_most}", value)
    return int(value)


def listed(name: str, values: Iterable[T], at_most: int = 10**7) -> list[T]:
    """Returns `values` as a list. Of a huge range or an endless iterator, it reads only enough."""
    if len(found := list(itertools.islice(values, at_most + 1))) > at_most:
        refuse(name, f"a list of at most {at_most} values", values)
    return found


def boolean(name: str, value: Any) -> bool:
    """Returns `value` as a bool. It refuses text, since "False" would count as true."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        refuse(name, "True or False", value)
    return bool(value)


def choice(name: str, value: T, options: Collection[Any]) -> T:
    """Returns `value` if it is one of `options`."""
    if not any(isinstance(value, type(option)) and value == option for option in options):
        refuse(name, "one of " + ", ".join(map(repr, options)), value)
    return value


def _is_finite(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    # Comparing, unlike math.isfinite, cannot overflow on a huge int.
    return bool(
        abs(value) <= math.nextafter(math.inf, 0)
        if isinstance(value, int)
        else math.isfinite(value)
    )
