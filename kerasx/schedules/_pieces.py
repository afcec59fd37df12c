"""Pieces of formulas. Steps are subtracted and compared as integers, and only then made floats."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from keras import ops

from kerasx._util import _checks
from kerasx._util._types import Tensor
from kerasx.schedules import _steps
from kerasx.schedules.base import as_float

T = TypeVar("T")


def check_list(name: str, values: Any, check: Callable[[str, Any], T]) -> list[T]:
    """Returns `values` as a list, with `check` applied to each."""
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        _checks.refuse(name, "a list", values)
    return [check(f"{name}[{i}]", value) for i, value in enumerate(_checks.listed(name, values))]


def check_boundaries(name: str, values: Any) -> list[int]:
    """Returns `values` as a list of steps, which must be in order but may repeat."""
    steps = check_list(name, values, _checks.integer)
    if any(first > second for first, second in itertools.pairwise(steps)):
        _checks.refuse(name, "in increasing order", values)
    return steps


def count_reached(step: Tensor, boundaries: Sequence[int]) -> Tensor:
    """Returns how many of `boundaries` are at or before `step`."""
    return ops.sum(ops.cast(step[..., None] >= _steps.like(step, boundaries), "int32"), axis=-1)


def power(base: float, exponent: Tensor) -> Tensor:
    """Returns `base ** exponent`. float32 cannot hold a base near 1, but holds its logarithm."""
    return ops.exp(as_float(exponent) * math.log(base))


def half_cosine(fraction: Tensor) -> Tensor:
    """Returns `(1 - cos(pi * fraction)) / 2`, in a form that stays accurate near 0."""
    sine = ops.sin(fraction * (math.pi / 2))
    return sine * sine


def progress(step: Tensor, start: float, end: float) -> tuple[Tensor, Tensor]:
    """Returns the fractions of the way from `start` to `end` that are done and left, in [0, 1].

    Neither is computed as 1 minus the other, so each is accurate near its own zero.
    """
    step = _steps.between(step, 0, math.ceil(end))
    return _done(step, start, end), _left(step, start, end)


def ramp(
    step: Tensor, start: float, end: float, first: float, last: float, cos: bool = False
) -> Tensor:
    """Goes from `first` at step `start` to `last` at step `end`, and is flat outside."""
    if start == end:
        return ops.where(step < start, as_float(first), as_float(last))
    step = _steps.between(step, 0, math.ceil(end))

    def term(value: float, fraction: Callable[[Tensor, float, float], Tensor]) -> Tensor:
        share = fraction(step, start, end)
        return value * (half_cosine(share) if cos else share)

    # Most ramps have one end at 0. Leaving that out halves the operations of each step.
    if first and last:
        return term(first, _left) + term(last, _done)
    return term(first, _left) if first else term(last, _done)


def _done(step: Tensor, start: float, end: float) -> Tensor:
    steps = as_float(step - math.floor(start) if start else step)
    return _steps.between((steps - start % 1 if start % 1 else steps) / (end - start), 0.0, 1.0)


def _left(step: Tensor, start: float, end: float) -> Tensor:
    steps = as_float(math.floor(end) - step)
    return _steps.between((steps + end % 1 if end % 1 else steps) / (end - start), 0.0, 1.0)
