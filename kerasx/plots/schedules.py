"""The plot of learning rate schedules."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from keras import ops

from kerasx._util import _checks
from kerasx.plots import _axes
from kerasx.schedules.base import check_schedule, evaluate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 5000


def plot_schedules(schedules: Any, steps: int | Sequence[int], ax: "Axes | None" = None) -> "Axes":
    """Plots learning rate schedules against the step, to check or compare them before training.

    Args:
        schedules: A kerasx schedule, a Keras schedule or a number; a list of them; or a dict from
            legend labels to them.
        steps: The number of steps to show, starting at step 0, of which at most 5,000 evenly spaced
            ones are drawn. Or a list of the exact steps to draw, at most 10**7.
        ax: The matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If there is no schedule, `steps` is invalid, or a `WarmupDecay` has no
            `total_steps` yet.
        ImportError: If matplotlib, from the `plots` extra, is not installed.

    Examples:
        >>> cosine = kerasx.schedules.CosineAnnealingLR(0.1, T_max=100)
        >>> ax = kerasx.plots.plot_schedules({"cosine": cosine, "constant": 0.05}, steps=100)
        >>> [line.get_label() for line in ax.lines]
        ['cosine', 'constant']
        >>> ax.figure.savefig("schedules.png")
    """
    if isinstance(schedules, Mapping):
        labelled = list(schedules.items())
    else:
        listed = schedules if isinstance(schedules, list | tuple) else [schedules]
        labelled = list(zip(_labels(listed), listed, strict=True))
    if not labelled:
        _checks.refuse("schedules", "at least one schedule", schedules)
    if isinstance(steps, Iterable):
        x = np.array(
            [_checks.integer("steps", step) for step in _checks.listed("steps", steps)], "int32"
        )
    else:
        count = _checks.integer("steps", steps, at_least=1)
        x = np.linspace(0, count - 1, min(count, _MAX_POINTS)).round().astype("int32")
    curves = [evaluate(check_schedule("schedules", schedule), x) for _, schedule in labelled]

    ax = _axes.given_or_new(ax)
    for (label, _), curve in zip(labelled, curves, strict=True):
        ax.plot(x, ops.convert_to_numpy(curve), label=str(label))
    ax.set(xlabel="step", ylabel="learning rate")
    if len(labelled) > 1 or isinstance(schedules, Mapping):
        _axes.add_legend(ax, _axes.labelled(ax))
    return ax


def _labels(schedules: Sequence[Any]) -> list[str]:
    names = [str(one) if isinstance(one, numbers.Real) else type(one).__name__ for one in schedules]
    return [
        f"{name} {names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]
