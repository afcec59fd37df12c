"""The plot of a classifier's calibration."""

from typing import TYPE_CHECKING, Any

import numpy as np
from keras import ops

from kerasx._util import _checks, _variables
from kerasx.metrics import ExpectedCalibrationError
from kerasx.plots import _axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    if (classes := _variables.as_array(y_true)).dtype.kind in "OSTU":
        _checks.refuse("y_true", "integer labels or one-hot rows, not text or objects", y_true)
    metric = ExpectedCalibrationError(**settings)
    metric.update_state(classes, y_pred)
    error = float(ops.convert_to_numpy(metric.result()))
    if np.isnan(error):
        rule = "probabilities, unless `from_logits=True`, for every class that `y_true` has"
        _checks.refuse("y_pred", rule, y_pred)
    totals = ops.convert_to_numpy(metric.totals)
    counts, confidence, correct = totals[:, totals[0] > 0]

    ax = _axes.given_or_new(ax)
    ax.plot([0, 1], [0, 1], color="0.75", linewidth=1)
    points = confidence / counts, correct / counts
    (line,) = ax.plot(*points, label=f"{label} (calibration error {error:.3f})".strip())
    ax.scatter(*points, s=4 + 200 * counts / counts.sum(), color=line.get_color(), clip_on=False)
    axes = ("confidence", "accuracy")
    if metric._is_binary(np.shape(y_pred)):
        axes = ("predicted probability", "share of positives")
    ax.set(xlabel=axes[0], ylabel=axes[1], xlim=(0, 1), ylim=(0, 1))
    _axes.add_legend(ax, _axes.labelled(ax))
    return ax
