"""The settings that a search tries."""

import itertools
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasx._util import _checks
from kerasx._util._types import Arguments

_MOST_TRIALS, _DEFAULT_TRIALS = 1000, 8


def settings(space: Any, trials: int | None, seed: int) -> list[Arguments]:
    """The `params` of each trial."""
    if not (isinstance(space, Mapping) and space and all(isinstance(key, str) for key in space)):
        _checks.refuse("space", "a dict from the arguments of `build` to their values", space)
    ranges = {name: _checked(name, given) for name, given in space.items()}
    if trials is not None:
        trials = _checks.integer("trials", trials, at_least=1, at_most=_MOST_TRIALS)
    random = np.random.RandomState(seed)
    if any(hasattr(each, "rvs") for each in ranges.values()):
        count = trials or _DEFAULT_TRIALS
        drawn = ([_draw(x, random) for x in ranges.values()] for _ in range(count))
        rows = list({repr(row): row for row in drawn}.values())  # A repeat would train alike.
    else:
        rows = _from_grid(list(ranges.values()), trials, random)
    return [dict(zip(ranges, map(_plain, row), strict=True)) for row in rows]


def warn_at_edges(winner: Arguments, tried: Sequence[Arguments]) -> None:
    """Warns of each number of the winner's that is the lowest or highest of three or more."""
    for name, value in winner.items():
        values = [params[name] for params in tried]
        if not all(isinstance(x, numbers.Real) for x in values) or len(set(values)) < 3:
            continue
        # Nothing lies below 0 for a rate of dropout or of weight decay.
        if value == max(values) or value == min(values) != 0:
            side = "highest" if value == max(values) else "lowest"
            warnings.warn(
                f"The winner's {name}={value!r} is at the edge of its range: it is the {side} "
                "value that was tried. A better one may lie beyond it.",
                stacklevel=3,
            )


def _checked(name: str, given: Any) -> Any:
    if hasattr(given, "rvs"):
        return given
    is_list = isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) == 1
    if not (is_list and (values := _checks.listed(f"space[{name!r}]", given, 10**6))):
        _checks.refuse(f"space[{name!r}]", "a list of values, or a SciPy distribution", given)
    return values


def _from_grid(
    lists: Sequence[list[Any]], trials: int | None, random: np.random.RandomState
) -> list[list[Any]]:
    size = math.prod(map(len, lists))
    if trials is None and size > _MOST_TRIALS:
        _checks.refuse("trials", f"given, since the grid has over {_MOST_TRIALS} points", trials)
    if trials is None or size <= trials:
        return list(map(list, itertools.product(*lists)))
    chosen: set[tuple[int, ...]] = set()
    while len(chosen) < trials:
        chosen.add(tuple(int(random.randint(len(values))) for values in lists))
    return [[x[index] for x, index in zip(lists, row, strict=True)] for row in sorted(chosen)]


def _draw(given: Any, random: np.random.RandomState) -> Any:
    if hasattr(given, "rvs"):
        return given.rvs(random_state=random)
    return given[random.randint(len(given))]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value  # Keras refuses NumPy's ints.
