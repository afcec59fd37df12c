"""The plots of the two searches: the range test and `tune`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from kerasx._util import _checks
from kerasx._util._text import assignments, printable
from kerasx.plots import _axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    ax = _axes.given_or_new(ax)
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
    ax, winner = _axes.given_or_new(ax), result.trials[result.winner]
    trials = sorted(result.trials, key=lambda trial: (trial is not winner, -trial.steps))
    for rank, trial in enumerate(trials):
        label = assignments(trial.params) + " (diverged)" * (trial.status == "diverged")
        style: dict[str, Any] = {"label": label} if rank < 10 else {"color": "0.75", "zorder": 1}
        width = 3 if trial is winner else 1
        ax.plot(list(trial.scores), list(trial.scores.values()), "o-", linewidth=width, **style)
    ax.set_xlabel("steps")
    ax.set_ylabel(printable(result.monitor), **_axes.LITERAL)
    _axes.add_legend(ax, _axes.labelled(ax))
    return ax
