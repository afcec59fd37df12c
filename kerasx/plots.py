"""Plots of schedules, training histories, range tests, searches and calibration, by matplotlib."""

import collections
import contextlib
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from keras import ops

from kerasx._util import _checks, _variables
from kerasx._util._text import assignments, printable
from kerasx.metrics import ExpectedCalibrationError
from kerasx.runs.comparing import scores
from kerasx.runs.direction import is_better_when_higher
from kerasx.runs.loading import SavedRun, load
from kerasx.schedules.base import check_schedule, evaluate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot_history", "plot_range_test", "plot_reliability", "plot_schedules", "plot_search"]

_MAX_POINTS = 5000
_MOST_LINES = 12  # A more frequent kind of event gets its markers alone.
_MARKERS = "vsDoX^P<>*ph"
# For a name of the user's, in which "$" and the like mean nothing.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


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

    ax = _axes(ax)
    for (label, _), curve in zip(labelled, curves, strict=True):
        ax.plot(x, ops.convert_to_numpy(curve), label=str(label))
    ax.set(xlabel="step", ylabel="learning rate")
    if len(labelled) > 1 or isinstance(schedules, Mapping):
        _legend(ax, _labelled(ax))
    return ax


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

    ax = _axes(ax)
    for name, curve in curves.items():
        _draw(ax, *curve, label=name)
    best = _best_epoch(metric, getattr(history, "model", None), *curves[names[-1]])
    _mark_callbacks(ax, list(callbacks), best, epochs)
    rates = {n: _logged(_epochs_of(n, logs[n], epochs, None), logs[n]) for n in _rate(logs, metric)}
    return _finish(ax, metric, rates)


def plot_range_test(result: Any, ax: "Axes | None" = None) -> "Axes":
    """Plots the loss of a range test against the learning rate, and marks the suggestion.

    The learning rate is on a logarithmic axis. The loss axis leaves out the divergence at the end
    of the test, which would flatten the rest of the curve. `result.plot()` draws the same plot.

    Args:
        result: The `RangeTest` that `kerasx.find_learning_rate` returned.
        ax: The matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If `result` is not the result of a range test.
        ImportError: If matplotlib, from the `plots` extra, is not installed.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        >>> model.compile("sgd", "mse")
        >>> data = np.ones((32, 1)), np.ones(32)
        >>> result = kerasx.find_learning_rate(model, data, start=1e-3, steps=21, verbose=0)
        >>> ax = kerasx.plots.plot_range_test(result)
        >>> [line.get_label() for line in ax.lines]
        ['loss', 'smoothed', 'suggestion: 0.1']
    """
    if not hasattr(result, "smoothed_losses"):
        _checks.refuse("result", "the result of `kerasx.find_learning_rate`", result)
    ax = _axes(ax)
    ax.plot(result.rates, result.losses, color="0.75", linewidth=1, label="loss")
    ax.plot(result.rates, result.smoothed_losses, label="smoothed")
    if result.suggestion is not None:
        label = f"suggestion: {result.suggestion:.2g}"
        ax.axvline(result.suggestion, color="C3", linestyle="--", label=label)
    ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
    losses = np.asarray(result.losses, float)
    losses = losses[np.isfinite(losses)]
    if losses.size:
        # The divergence at the end would flatten the part that matters.
        low, high = losses.min(), losses[: losses.argmin() + 1].max()
        if high > low:
            ax.set_ylim(low - 0.1 * (high - low), high + 0.5 * (high - low))
    ax.legend()
    return ax


def plot_search(result: Any, ax: "Axes | None" = None) -> "Axes":
    """Plots the scores of a search's trials against their steps, with the winner's line in bold.

    A line ends where its trial was dropped. `result.plot()` draws the same plot.

    Args:
        result: What `kerasx.tune` returned. The legend names its ten longest trials.
        ax: The matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If `result` is not the result of a search.
        ImportError: If matplotlib, from the `plots` extra, is not installed.

    Examples:
        >>> def build(rate):
        ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        ...     model.compile(keras.optimizers.SGD(rate), "mse")
        ...     return model
        >>> x = np.ones((8, 1))
        >>> search = kerasx.tune(build, x, x, space={"rate": [0.1]}, monitor="loss", verbose=0)
        >>> [line.get_label() for line in kerasx.plots.plot_search(search).lines]
        ['rate=0.1']
    """
    if not hasattr(result, "winner"):
        _checks.refuse("result", "the result of `kerasx.tune`", result)
    ax, winner = _axes(ax), result.trials[result.winner]
    trials = sorted(result.trials, key=lambda trial: (trial is not winner, -trial.steps))
    for rank, trial in enumerate(trials):
        label = assignments(trial.params) + " (diverged)" * (trial.status == "diverged")
        style: dict[str, Any] = {"label": label} if rank < 10 else {"color": "0.75", "zorder": 1}
        width = 3 if trial is winner else 1
        ax.plot(list(trial.scores), list(trial.scores.values()), "o-", linewidth=width, **style)
    ax.set_xlabel("steps")
    ax.set_ylabel(printable(result.monitor), **_LITERAL)
    _legend(ax, _labelled(ax))
    return ax


def plot_reliability(
    y_true: Any, y_pred: Any, ax: "Axes | None" = None, *, label: str = "", **settings: Any
) -> "Axes":
    """Plots a reliability diagram: a classifier's accuracy against its confidence.

    Predictions are grouped into bins by confidence, and a marker's area shows how many its bin
    holds. A calibrated classifier lies on the diagonal, and an overconfident one below it. For a
    single output unit, it plots the share of positives against their predicted probability.

    Args:
        y_true: The true classes, as integer labels or one-hot rows.
        y_pred: The predicted probabilities, or logits with `from_logits=True`.
        ax: The matplotlib axes to draw on. By default, a new figure is created.
        label: The curve's name in the legend, which also gives the expected calibration error.
        **settings: Arguments of `kerasx.metrics.ExpectedCalibrationError`, such as `bins` and
            `from_logits`.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If `y_pred` is not probabilities, or a label is not one of its classes.
        ImportError: If matplotlib, from the `plots` extra, is not installed.

    Examples:
        A classifier that is 90% confident, and right half of the time:

        >>> y_true, y_pred = np.array([0, 1]), np.array([[0.9, 0.1], [0.9, 0.1]])
        >>> ax = kerasx.plots.plot_reliability(y_true, y_pred, label="model")
        >>> ax.get_legend().get_texts()[0].get_text()
        'model (calibration error 0.400)'
    """
    metric = ExpectedCalibrationError(**settings)
    metric.update_state(y_true, y_pred)
    error = float(ops.convert_to_numpy(metric.result()))
    if np.isnan(error):
        rule = "probabilities, unless `from_logits=True`, for every class that `y_true` has"
        _checks.refuse("y_pred", rule, y_pred)
    totals = ops.convert_to_numpy(metric.totals)
    counts, confidence, correct = totals[:, totals[0] > 0]

    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], color="0.75", linewidth=1)
    points = confidence / counts, correct / counts
    (line,) = ax.plot(*points, label=f"{label} (calibration error {error:.3f})".strip())
    ax.scatter(*points, s=4 + 200 * counts / counts.sum(), color=line.get_color(), clip_on=False)
    axes = ("confidence", "accuracy")
    if metric._is_binary(np.shape(y_pred)):
        axes = ("predicted probability", "share of positives")
    ax.set(xlabel=axes[0], ylabel=axes[1], xlim=(0, 1), ylim=(0, 1))
    _legend(ax, _labelled(ax))
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    with _needing_matplotlib():
        from matplotlib import pyplot
    return pyplot.subplots(layout="constrained")[1]


def _axes_without_window() -> "Axes":
    with _needing_matplotlib():
        from matplotlib.figure import Figure
    return Figure((8, 5), layout="constrained").subplots()


@contextlib.contextmanager
def _needing_matplotlib() -> Iterator[None]:
    try:
        import matplotlib  # noqa: F401

        yield
    except ImportError as error:
        raise ImportError("kerasx.plots needs matplotlib: pip install 'kerasx[plots]'") from error


def _legend(ax: "Axes", lines: Iterable[Any], **how: Any) -> None:
    """A legend of the labelled lines. By itself, matplotlib drops a label that begins with "_"."""
    lines = [line for line in lines if not re.fullmatch(r"_child\d+|_nolegend_", line.get_label())]
    legend = ax.legend(lines, ["label"] * len(lines), **how)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=printable(line.get_label()), **_LITERAL)


def _labelled(ax: "Axes") -> list[Any]:
    """What belongs in the legend, with what the user has drawn before."""
    return _variables.unique([*ax.lines, *ax.get_legend_handles_labels()[0]])


def _labels(schedules: Sequence[Any]) -> list[str]:
    names = [str(one) if isinstance(one, numbers.Real) else type(one).__name__ for one in schedules]
    return [
        f"{name} {names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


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
    ax.set_ylabel(printable(metric), **_LITERAL)
    ax.locator_params(axis="x", integer=True)
    lines = _labelled(ax)
    for curve in rates.values():
        twin = ax.twinx()
        lines += twin.plot(*curve, color="0.6", linewidth=1, label="learning rate")
        twin.set(ylabel="learning rate", ylim=(0, None))
    # Above the axes, since a legend inside knows the curves of only one of the two.
    _legend(ax, lines, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False)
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

    ax, is_alone = _axes(ax), len(runs) == 1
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
