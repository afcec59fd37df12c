"""The learning-rate range test (Smith 2017)."""

import contextlib
import dataclasses
import math
from typing import Any

import keras
import numpy as np

from kerasx import _checks, _optimizers, _variables, plots
from kerasx._keras import optimizers
from kerasx._keras.losses import compiled
from kerasx._patching import patched
from kerasx._types import Data, Logs, Tensor
from kerasx.backends import backend
from kerasx.backends.base import Driven
from kerasx.control.monitor import Monitor
from kerasx.data import batches
from kerasx.fitting import tasks, totals
from kerasx.fitting.callback import Callback
from kerasx.fitting.entry import BUILT_EARLY
from kerasx.state import optimizers as optimizer_state
from kerasx.state.held import generators_in
from kerasx.state.inventory import RANDOM, Inventory, by_path

_WINDOW = 5


@dataclasses.dataclass
class RangeTest:
    """The result of `find_learning_rate`.

    Attributes:
        rates: The rate of each update.
        losses: The mean loss of its batches.
        smoothed_losses: Their mean over five neighbouring updates.
        suggestion: A tenth of the rate at which that was least, or None if it never fell.
    """

    rates: np.ndarray
    losses: np.ndarray
    smoothed_losses: np.ndarray
    suggestion: float | None

    def plot(self, ax: Any = None) -> Any:
        """Draws the loss against the rate, and returns the matplotlib axes."""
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
    """Trains briefly at a rate that grows geometrically, until the loss blows up.

    The weights, the optimizer and the random state are left exactly as they were, in whichever
    way the test ends.

    Args:
        model: A compiled model. All its optimizers take the rate under test.
        data: `(x, y)`, or a dataset as `fit` takes. It is repeated as needed.
        start: The first rate.
        stop: The last rate.
        steps: The number of updates from one to the other. With gradient accumulation, each takes
            several batches.
        batch_size: For arrays.
        monitor: The loss to follow.
        verbose: 1 shows a progress bar.
    """
    if not isinstance(model, keras.Model) or not model.compiled or model.optimizer is None:
        _checks.refuse("model", "a keras.Model compiled with an optimizer", model)
    start = _checks.number("start", start, above=0)
    stop = _checks.number("stop", stop, above=start)
    rates = np.geomspace(start, stop, _checks.integer("steps", steps, at_least=2 * _WINDOW))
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
        changes = {"train_function": None, "steps_per_execution": 1, "stop_training": False}
        undo.enter_context(patched(model, history=None, **changes))
        undo.enter_context(totals.left_alone(model))
        if not model.optimizer.built and not isinstance(model.optimizer, _optimizers.Several):
            # An optimizer cannot be unbuilt again. One that cannot be cloned is built and reset.
            with contextlib.suppress(ValueError), backend.scope(model):
                undo.enter_context(patched(model, optimizer=optimizers.clone(model.optimizer)))
        # Each rate lasts for a whole update.
        each = max(o.gradient_accumulation_steps or 1 for o in _optimizers.all_optimizers(model))
        sweep = _Sweep(rates, each, Monitor(monitor, "min"), undo, verbose)
        model.fit(data, epochs=len(rates) * each, callbacks=[sweep], shuffle=False, verbose=0)
    return _conclude(rates[: len(sweep.losses)], np.array(sweep.losses))


class _Sweep(Callback):
    _watches_batches = True

    def __init__(
        self,
        rates: np.ndarray,
        batches: int,
        monitor: Monitor,
        undo: contextlib.ExitStack,
        verbose: int,
    ) -> None:
        super().__init__()
        self.rates, self.monitor, self.undo, self.verbose = rates, monitor, undo, verbose
        self.batches = batches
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
        self.undo.enter_context(self._run.inventory.preserved("model", "held", "global_seed"))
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
        if len(self._pending) < self.batches:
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
