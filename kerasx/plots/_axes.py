"""The axes, legends and labels that all plots share. matplotlib is imported only when needed."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kerasx._util import _variables
from kerasx._util._text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For a name of the user's, in which "$" and the like mean nothing.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def given_or_new(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    with _needing_matplotlib():
        from matplotlib import pyplot
    return pyplot.subplots(layout="constrained")[1]


def without_window() -> "Axes":
    with _needing_matplotlib():
        from matplotlib.figure import Figure
    return Figure((8, 5), layout="constrained").subplots()


@contextlib.contextmanager
def _needing_matplotlib() -> Iterator[None]:
    try:
        import matplotlib  # noqa: F401

        yield
    except ImportError as error:
        raise ImportError("kerasx.plots needs matplotlib. Run `pip install matplotlib`.") from error


def add_legend(ax: "Axes", lines: Iterable[Any], **how: Any) -> None:
    """A legend of the labelled lines. By itself, matplotlib drops a label that begins with "_"."""
    lines = [line for line in lines if not re.fullmatch(r"_child\d+|_nolegend_", line.get_label())]
    legend = ax.legend(lines, ["label"] * len(lines), **how)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=printable(line.get_label()), **LITERAL)


def labelled(ax: "Axes") -> list[Any]:
    """What belongs in the legend, with what the user has drawn before."""
    return _variables.unique([*ax.lines, *ax.get_legend_handles_labels()[0]])
