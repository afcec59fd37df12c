"""Plots of schedules, training histories, range tests and calibration. They need matplotlib."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from kerasx._util import _checks
from kerasx.callbacks._monitor import Monitor
from kerasx.metrics import ExpectedCalibrationError
from kerasx.schedules.base import check_schedule, evaluate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot_history", "plot_range_test", "plot_reliability", "plot_schedules"]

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

    ax = _axes(ax)
    for (label, _), curve in zip(labelled, curves, strict=True):
        ax.plot(x, ops.convert_to_numpy(curve), label=str(label))
    ax.set(xlabel="step", ylabel="learning rate")
    if len(labelled) > 1 or isinstance(schedules, Mapping):
        ax.legend()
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

    Epochs are numbered from 1. If the history has a `learning_rate`, it is drawn on a second axis.

    Args:
        history: The `History` that `fit` returned, or its `history` dict.
        metric: The name of the metric, with or without `val_`. Both curves are drawn either way.
        ax: The matplotlib axes to draw on. By default, a new figure is created.
        callbacks: The callbacks that were given to `fit`. The plot marks their learning rate
            reductions, the start of weight averaging, and their best epoch. If no callback has a
            best epoch, the plot marks the epoch with the best value of the metric.
        validation_freq: The `validation_freq` that was given to `fit`, in epochs. By default it is
            inferred from the number of validation values.

    Returns:
        The matplotlib axes of the metric.

    Raises:
        ValueError: If `history` is empty or lacks the metric, or the number of validation values
            does not fit `validation_freq`.
        ImportError: If matplotlib, from the `plots` extra, is not installed.

    Examples:
        >>> history = {"loss": [0.9, 0.5, 0.3], "val_loss": [1.0, 0.6, 0.7]}
        >>> ax = kerasx.plots.plot_history(history, "loss")
        >>> [line.get_label() for line in ax.lines]
        ['loss', 'val_loss', 'best epoch: 2']
    """
    logs = getattr(history, "history", history)
    if not isinstance(logs, Mapping) or not logs:
        _checks.refuse("history", "the History of a fit, or its dict", history)
    _checks.choice("metric", metric, list(logs))
    metric = metric.removeprefix("val_")
    names = [name for name in (metric, f"val_{metric}") if name in logs]
    count = max(len(values) for values in logs.values())
    epochs = np.asarray(getattr(history, "epoch", None) or range(count)) + 1
    curves = {
        name: (_epochs_of(name, logs[name], epochs, validation_freq), logs[name]) for name in names
    }

    ax = _axes(ax)
    for name, (x, y) in curves.items():
        ax.plot(x, y, marker="." if len(x) <= 50 else None, label=name)
    ax.set(xlabel="epoch", ylabel=metric)
    ax.locator_params(axis="x", integer=True)
    best = _best_epoch(metric, getattr(history, "model", None), *curves[names[-1]])
    _mark_events(ax, list(callbacks), best, epochs)
    handles, _ = ax.get_legend_handles_labels()
    if "learning_rate" in logs and metric != "learning_rate":
        rates = logs["learning_rate"]
        x = _epochs_of("learning_rate", rates, epochs, None)
        twin = ax.twinx()
        handles += twin.plot(x, rates, color="0.6", linewidth=1, label="learning rate")
        twin.set(ylabel="learning rate", ylim=(0, None))
    # Above the axes, since a legend inside knows the curves of only one of the two.
    ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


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
    ax.legend()
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("kerasx.plots needs matplotlib: pip install 'kerasx[plots]'") from error
    return pyplot.subplots(layout="constrained")[1]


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


def _best_epoch(metric: str, model: Any, epochs: np.ndarray, values: Sequence[float]) -> int | None:
    if model is None:  # the name alone decides
        model = keras.Model(name="unknown")
    try:
        sign = Monitor(metric, "auto").cost({metric: 1.0}, model)
    except ValueError:  # no mark is better than one at the wrong end
        return None
    scores = sign * np.asarray(values, float)
    finite = np.isfinite(scores)
    if scores.ndim > 1 or not finite.any():
        return None
    return int(epochs[finite][np.argmin(scores[finite])])


def _mark_events(ax: "Axes", callbacks: list[Any], best: int | None, epochs: np.ndarray) -> None:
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
