"""The learning rate range test (Smith 2017)."""

import contextlib
import dataclasses
import math
from typing import Any

import keras
import numpy as np

from kerasx import plots
from kerasx._keras import functions, optimizers
from kerasx._keras.losses import compiled
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._types import Data, Logs, Tensor
from kerasx.backends import backend
from kerasx.backends.base import Driven
from kerasx.callbacks._monitor import Monitor
from kerasx.data.batching import batches
from kerasx.loop import tasks, totals
from kerasx.loop.callback import Callback
from kerasx.loop.preparing import BUILT_EARLY
from kerasx.state import optimizers as optimizer_state
from kerasx.state.held import generators_in
from kerasx.state.inventory import RANDOM, Inventory, by_path

_WINDOW = 5


@dataclasses.dataclass
class RangeTest:
    """The result of `find_learning_rate`: the loss at each learning rate, and a suggestion.

    The arrays have one entry for each optimizer update. They are shorter than `steps` if the loss
    diverged before the end of the test.

    Attributes:
        rates: The learning rate of each update.
        losses: The loss of each update. With gradient accumulation, it is the mean over the
            update's batches.
        smoothed_losses: The moving average of `losses` over five neighbouring updates.
        suggestion: A tenth of the learning rate at which the smoothed loss was lowest. It is None
            if the loss never fell, that is, if the lowest was among the first three updates.
    """

    rates: np.ndarray
    losses: np.ndarray
    smoothed_losses: np.ndarray
    suggestion: float | None

    def plot(self, ax: Any = None) -> Any:
        """Plots the loss against the learning rate, and marks the suggestion.

        Args:
            ax: The matplotlib axes to draw on. By default, a new figure is created.

        Returns:
            The matplotlib axes.
        """
        return plots.plot_range_test(self, ax)


def find_learning_rate(
    model: keras.Model,
    data: Data,
    *,
    start: float = 1e-6,
    stop: float = 10.0,
    steps: int = 100,
    batch_size: int = 32,
    monitor: str = "loss",
    verbose: int = 1,
) -> RangeTest:
    """Suggests a learning rate for a compiled model, by running a learning rate range test.

    The test trains briefly while the learning rate grows geometrically from `start` to `stop`, and
    ends early if the loss diverges. It suggests a tenth of the learning rate at which the smoothed
    loss was lowest. The suggestion is not applied: set it on the optimizer yourself.

    The weights, the optimizer state and the random state are restored exactly, even if the test is
    interrupted. The shuffling state of a `tf.data` pipeline is not, so give the test its own.

    From Smith 2017, "Cyclical Learning Rates for Training Neural Networks".

    Args:
        model: A model compiled with an optimizer. During the test, all of its optimizers use the
            learning rate under test in place of their own.
        data: A tuple of arrays `(x, y)`, or a dataset that `fit` accepts. It is repeated as needed.
        start: The first learning rate, above 0.
        stop: The last learning rate, above `start`.
        steps: The number of optimizer updates from `start` to `stop`, 10 to 10**6. With gradient
            accumulation, each update takes several batches.
        batch_size: The number of examples in a batch, if `data` is arrays.
        monitor: The name of the training log to follow. Lower values must be better.
        verbose: 1 shows a progress bar, and 0 shows nothing.

    Returns:
        A `RangeTest`, with the `suggestion`, the `rates` and `losses`, and a `plot` method. The
            suggestion is None if the loss never fell.

    Raises:
        ValueError: If the model has no optimizer, an argument is out of range, or `monitor` is not
            in the training logs.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        >>> model.compile("sgd", "mse")
        >>> data = np.ones((32, 1)), np.ones(32)
        >>> result = kerasx.find_learning_rate(model, data, start=1e-3, steps=21, verbose=0)
        >>> round(result.suggestion, 2)
        0.1
        >>> model.get_weights()[0].tolist()  # The test has left the model untrained.
        [[0.0]]
        >>> model.optimizer.learning_rate = result.suggestion
    """
    if not isinstance(model, keras.Model) or not model.compiled or model.optimizer is None:
        _checks.refuse("model", "a keras.Model compiled with an optimizer", model)
    start = _checks.number("start", start, above=0)
    stop = _checks.number("stop", stop, above=start)
    steps = _checks.integer("steps", steps, at_least=2 * _WINDOW, at_most=10**6)
    rates = np.geomspace(start, stop, steps)
    if tasks.is_task(model):
        data = tasks.with_lists_as_arrays(data)
    if isinstance(data, tuple) or hasattr(data, "shape"):
        data = batches(data, batch_size)
    with contextlib.ExitStack() as undo:
        # The rest of the state may not exist until `fit` has built the model.
        undo.enter_context(Inventory(model).preserved(*RANDOM))
        peeks = not isinstance(model, Driven) and keras.backend.backend() == "torch"
        if vars(model).pop(BUILT_EARLY, 0) or (peeks and not getattr(compiled(model), "built", 1)):
            undo.callback(vars(model).update, {BUILT_EARLY: True})
        parts = by_path(lambda: generators_in("data", data, model))
        undo.callback(parts.set_state, _variables.detached(parts.get_state()))
        undo.enter_context(totals.left_alone(model))
        changes = {"history": None, "steps_per_execution": 1, "stop_training": False}
        if not model.optimizer.built and not isinstance(
            model.optimizer, _optimizers.OptimizerGroup
        ):
            # Building an optimizer cannot be undone, so the test uses a clone. An optimizer that
            # cannot be cloned is built, and reset afterwards.
            with contextlib.suppress(ValueError), backend.scope(model):
                changes["optimizer"] = optimizers.clone(model.optimizer)
        undo.enter_context(functions.set_aside(model, "train", **changes))
        # Each rate lasts for a whole update.
        each = max(o.gradient_accumulation_steps or 1 for o in _optimizers.all_optimizers(model))
        sweep = _Sweep(rates, each, Monitor(monitor, "min"), undo, verbose)
        model.fit(data, epochs=len(rates) * each, callbacks=[sweep], shuffle=False, verbose=0)
    return _conclude(rates[: len(sweep.losses)], np.array(sweep.losses))


class _Sweep(Callback):
    """Gives each update its learning rate, records the loss, and stops when that diverges."""

    _watches_batches = True

    def __init__(
        self,
        rates: np.ndarray,
        batches_per_update: int,
        monitor: Monitor,
        undo: contextlib.ExitStack,
        verbose: int,
    ) -> None:
        super().__init__()
        self.rates, self.monitor, self.undo, self.verbose = rates, monitor, undo, verbose
        self.batches_per_update = batches_per_update
        self.losses: list[float] = []
        self._pending: list[float] = []

    def create_variables(self) -> None:
        self._rate = self.add_variable(0.0)

    def rate_factor(self, step: Tensor) -> Tensor:
        return self._rate.value

    def _scale(self, rate: Tensor, step: Tensor) -> Tensor:
        return keras.ops.cast(self.rate_factor(step), rate.dtype)  # In place of the optimizer's.

    def _check(self) -> None:
        self.undo.callback(self.model.reset_metrics)
        self.undo.enter_context(optimizer_state.preserved(self.model))
        parts = "model", "held", "global_seed", "accumulated"
        self.undo.enter_context(self._run.inventory.preserved(*parts))
        shown = int(bool(self.verbose) and self._run.is_chief)
        self._bar = keras.utils.Progbar(
            len(self.rates), verbose=shown, stateful_metrics=["rate", "loss"]
        )

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self.model.reset_metrics()  # So that the logs are this batch's, not a running mean.
        self._rate.assign(self.rates[len(self.losses)])

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        assert logs is not None
        if self.monitor.name not in logs:
            raise self.monitor.missing(logs)
        loss = self.monitor.cost(logs, self.model)
        self._pending.append(loss)
        if len(self._pending) < self.batches_per_update:
            return
        loss, self._pending = float(np.mean(self._pending)), []
        self.losses.append(loss)
        first, count = np.mean(self.losses[:_WINDOW]), len(self.losses)
        diverged = math.isnan(loss) or np.mean(self.losses[-_WINDOW:]) > first + 3 * abs(first)
        self.model.stop_training = done = bool(diverged or count == len(self.rates))
        self._bar.update(count, [("rate", self.rates[count - 1]), ("loss", loss)], finalize=done)


def _conclude(rates: np.ndarray, losses: np.ndarray) -> RangeTest:
    reach = _WINDOW // 2
    windows = [losses[max(i - reach, 0) : i + reach + 1] for i in range(len(losses))]
    smoothed = np.array([window.mean() for window in windows])
    best = int(np.argmin(np.nan_to_num(smoothed, nan=np.inf)))
    return RangeTest(rates, losses, smoothed, float(rates[best] / 10) if best > reach else None)
