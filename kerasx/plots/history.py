"""The plot of a metric by epoch, from a `History` or from saved runs."""

import collections
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasx._util import _checks
from kerasx._util._text import printable
from kerasx.plots import _axes
from kerasx.runs.comparing import scores
from kerasx.runs.direction import is_better_when_higher
from kerasx.runs.loading import SavedRun, load

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LINES = 12  # A more frequent kind of event gets its markers alone.
_MARKERS = "vsDoX^P<>*ph"


def plot_history(
    history: Any,
    metric: str = "loss",
    ax: "Axes | None" = None,
    callbacks: Iterable[Any] = (),
    *,
    validation_freq: int | list[int] | None = None,
) -> "Axes":
    """Plots the training and validation curves of a metric, and marks the best epoch.

    Epochs are numbered from 1. For one history or run, a `learning_rate` is drawn on a second axis.
    For a run that `Resume` has kept, each value is drawn at the epoch that logged it, and each
    event is marked at its epoch. Of the `"best"` events, only the last is.

    Args:
        history: The `History` that `fit` returned, or its `history` dict. Or a run, as its folder
            or from `kerasx.runs.load`; a list of runs; or a dict from legend labels to runs.
        metric: The name of the metric, with or without `val_`. Both curves are drawn either way.
        ax: The matplotlib axes to draw on. By default, a new figure is created.
        callbacks: For a `History`, the callbacks that were given to `fit`. The plot marks their
            learning rate reductions, the start of weight averaging, and their best epoch. If no
            callback has a best epoch, the plot marks the epoch with the best value of the metric.
        validation_freq: For a `History`, the `validation_freq` that was given to `fit`, in epochs.
            By default it is inferred from the number of validation values.

    Returns:
        The matplotlib axes of the metric.

    Raises:
        ValueError: If `history` is empty or lacks the metric, a folder holds no run, or the number
            of validation values does not fit `validation_freq`.
        ImportError: If matplotlib, from the `plots` extra, is not installed.

    Examples:
        >>> history = {"loss": [0.9, 0.5, 0.3], "val_loss": [1.0, 0.6, 0.7]}
        >>> ax = kerasx.plots.plot_history(history, "loss")
        >>> [line.get_label() for line in ax.lines]
        ['loss', 'val_loss', 'best epoch: 2']
    """
    if labelled := _runs_in(history):
        return _plot_runs(labelled, metric, ax)
    logs = getattr(history, "history", history)
    if not isinstance(logs, Mapping) or not logs:
        _checks.refuse("history", "the History of a fit, its dict, or runs", history)
    _checks.choice("metric", metric, list(logs))
    metric = metric.removeprefix("val_")
    names = [name for name in (metric, f"val_{metric}") if name in logs]
    count = max(len(values) for values in logs.values())
    own = logs["epoch"] if len(logs.get("epoch", ())) == count else range(count)
    epochs = np.asarray(getattr(history, "epoch", None) or own) + 1
    curves = {
        name: _logged(_epochs_of(name, logs[name], epochs, validation_freq), logs[name])
        for name in names
    }

    ax = _axes.given_or_new(ax)
    for name, curve in curves.items():
        _draw(ax, *curve, label=name)
    best = _best_epoch(metric, getattr(history, "model", None), *curves[names[-1]])
    _mark_callbacks(ax, list(callbacks), best, epochs)
    rates = {n: _logged(_epochs_of(n, logs[n], epochs, None), logs[n]) for n in _rate(logs, metric)}
    return _finish(ax, metric, rates)


def _epochs_of(name: str, values: Sequence[float], epochs: np.ndarray, frequency: Any) -> Any:
    """Returns the epochs of `values`. A History does not record which epochs were validated."""
    if len(values) == len(epochs):
        return epochs
    candidates: Iterable[np.ndarray]
    if frequency is None:
        # Largest first: of several frequencies that match, only it can divide the run evenly.
        most = (epochs[-1] - epochs[0]) // (len(values) - 1) if len(values) > 1 else epochs[-1]
        candidates = (epochs % every == 0 for every in range(most, 1, -1))
    elif isinstance(frequency, list):
        candidates = [np.isin(epochs, frequency)]
    else:
        candidates = [epochs % _checks.integer("validation_freq", frequency, at_least=1) == 0]
    for validated in candidates:
        if validated.sum() == len(values):
            return epochs[validated]
    rule = f"that of the fit, which logged {name!r} in {len(values)} of {len(epochs)} epochs"
    _checks.refuse("validation_freq", rule, frequency)


def _best_epoch(metric: str, model: Any, epochs: np.ndarray, values: np.ndarray) -> int | None:
    if (higher := is_better_when_higher(metric, model)) is None:
        return None  # No mark is better than one at the wrong end.
    costs = (-1 if higher else 1) * np.asarray(values, float)
    finite = np.isfinite(costs)
    if costs.ndim > 1 or not finite.any():
        return None
    return int(epochs[finite][np.argmin(costs[finite])])


def _mark_callbacks(ax: "Axes", callbacks: list[Any], best: int | None, epochs: np.ndarray) -> None:
    def mark(label: str, places: Iterable[float], color: str, linestyle: str) -> None:
        shown = sorted({place for place in places if epochs[0] - 1 < place < epochs[-1] + 1})
        for index, place in enumerate(shown):
            ax.axvline(place, color=color, linestyle=linestyle, label=None if index else label)

    # Learning rate reductions and the start of averaging fall between two epochs.
    cuts = [epoch + 0.5 for one in callbacks for epoch in getattr(one, "cut_epochs", ())]
    mark("rate cut", cuts, "C3", ":")
    starts = [one.start_epoch + 0.5 for one in callbacks if "averaged_weights" in dir(one)]
    mark("averaging starts", starts, "C4", "-.")
    bests = [one.best_epoch for one in callbacks if getattr(one, "best_epoch", None)]
    best = bests[0] if bests else best
    if best is not None:
        mark(f"best epoch: {best}", [best], "C2", "--")


def _rate(logs: Mapping[str, Any], metric: str) -> list[str]:
    return ["learning_rate"] * ("learning_rate" in logs and metric != "learning_rate")


def _logged(epochs: Any, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """The epochs that have a value, and those values. A NaN would break the line."""
    is_logged = np.array([not np.isnan(np.asarray(v, float)).all() for v in values], bool)
    kept = [value for value, is_kept in zip(values, is_logged, strict=True) if is_kept]
    return np.asarray(epochs)[is_logged], np.asarray(kept, float)


def _draw(ax: "Axes", x: np.ndarray, y: np.ndarray, **how: Any) -> None:
    ax.plot(x, y, marker="." if len(x) <= 50 else None, **how)


def _finish(ax: "Axes", metric: str, rates: Mapping[str, Any], columns: int = 3) -> "Axes":
    """Adds the labels, the learning rate if there is one, and the legend."""
    ax.set_xlabel("epoch")
    ax.set_ylabel(printable(metric), **_axes.LITERAL)
    ax.locator_params(axis="x", integer=True)
    lines = _axes.labelled(ax)
    for curve in rates.values():
        twin = ax.twinx()
        lines += twin.plot(*curve, color="0.6", linewidth=1, label="learning rate")
        twin.set(ylabel="learning rate", ylim=(0, None))
    # Above the axes, since a legend inside knows the curves of only one of the two.
    _axes.add_legend(
        ax, lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False
    )
    return ax


def _runs_in(given: Any) -> list[tuple[str, SavedRun]]:
    """The runs that `given` names, with their labels. There are none in a History."""
    several = given if isinstance(given, list | tuple) else [given]
    pairs = list(given.items()) if isinstance(given, Mapping) else [(None, x) for x in several]
    if not all(isinstance(each, str | os.PathLike) for _, each in pairs):
        return []
    runs = [(label, each if isinstance(each, SavedRun) else load(each)) for label, each in pairs]
    return [(run.name if label is None else str(label), run) for label, run in runs]


def _plot_runs(runs: list[tuple[str, SavedRun]], metric: str, ax: "Axes | None") -> "Axes":
    known = list(dict.fromkeys(name for _, run in runs for name in run.history if name != "epoch"))
    if not known:
        _checks.refuse("history", "a run with a complete epoch", [run for _, run in runs])
    # The runs of `fit_sequentially` have a curve for each member, and none of their own.
    known += [name for _, run in runs for member in run.members.values() for name in member.history]
    metric = _checks.choice("metric", metric, list(dict.fromkeys(known))).removeprefix("val_")
    runs = [pair for label, run in runs for pair in _parts(label, run, metric, len(runs) > 1)]

    def curve(run: SavedRun, name: str) -> tuple[np.ndarray, np.ndarray]:
        return _logged(np.array(run.history["epoch"], int) + 1, run.history[name])

    names = metric, f"val_{metric}"
    curves = [{n: curve(run, n) for n in names if n in run.history} for _, run in runs]

    ax, is_alone = _axes.given_or_new(ax), len(runs) == 1
    for index, ((label, _), own) in enumerate(zip(runs, curves, strict=True)):
        for name, points in own.items():
            if is_alone:
                _draw(ax, *points, label=name)
            else:  # One colour for each run, which is pale for training beside validation.
                alpha = 0.35 if name == metric and len(own) > 1 else 1
                _draw(ax, *points, label=f"{label}: {name}", color=f"C{index}", alpha=alpha)
    _mark_events(ax, [run for _, run in runs], metric)
    rates = {n: curve(runs[0][1], n) for n in _rate(runs[0][1].history, metric) if is_alone}
    return _finish(ax, metric, rates, 3 if is_alone else 2)


def _parts(label: str, run: SavedRun, metric: str, is_named: bool) -> list[tuple[str, SavedRun]]:
    if not run.members or run.history.keys() & {metric, f"val_{metric}"}:
        return [(label, run)]
    return [(f"{f'{label} ' * is_named}member {i}", own) for i, own in run.members.items()]


def _mark_events(ax: "Axes", runs: list[SavedRun], metric: str) -> None:
    """Draws a line for each event. Each kind has its height and marker, so that none hides."""
    kinds = list(dict.fromkeys(event.kind for run in runs for event in run.events))
    kinds, labelled = [kind for kind in kinds if kind != "best"], set[str]()
    for index, run in enumerate(runs):
        color = f"C{index}" if len(runs) > 1 else None
        places = dict.fromkeys((e.kind, e.epoch + 1) for e in run.events if e.kind != "best")
        counts = collections.Counter(kind for kind, _ in places)
        for kind, epoch in places:
            number = kinds.index(kind)
            ax.axvline(
                epoch,
                ymax=0.97 - 0.045 * (number % len(_MARKERS)),
                color=color or f"C{3 + number % 7}",
                linestyle=":",
                linewidth=float(counts[kind] <= _MOST_LINES),
                marker=_MARKERS[number % len(_MARKERS)],
                markevery=[1],
                label=None if kind in labelled else kind,
            )
            labelled.add(kind)
        if (best := _best_of(run, metric)) is not None:
            label = f"best epoch: {best}" if len(runs) == 1 else "best epoch" * (not index) or None
            ax.axvline(best, color=color or "C2", linestyle="--", linewidth=1.2, label=label)


def _best_of(run: SavedRun, metric: str) -> int | None:
    """The epoch of the weights that the run keeps, or else that of the metric's best value."""
    kept = [e for e in run.events if e.kind == "best" and not e.message.startswith("Member ")]
    found = scores(run)
    score = found.get(f"val_{metric}", found.get(metric))
    epoch = kept[-1].epoch if kept else None if score is None else score.best_epoch
    return None if epoch is None else epoch + 1
