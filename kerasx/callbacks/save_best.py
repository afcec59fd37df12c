"""A checkpoint of the best epoch."""

import os

from kerasx import _files, _paths
from kerasx._config import register
from kerasx._types import State
from kerasx.callbacks.monitoring import Monitoring
from kerasx.control import rules


@register
class SaveBest(Monitoring):
    """Saves the model whenever a metric is the best so far.

    The file is replaced atomically. An epoch without a value of the metric is never saved, and
    NaN and infinity are never the best.

    Args:
        filepath: Ends in `.keras`, or in `.weights.h5` for the weights alone. It may hold
            fields such as `{epoch:03d}` and `{val_loss:.3f}`.
        monitor: The metric.
        mode: "min", "max", or "auto" to tell from the metric.
        verbose: 1 prints each save.

    Attributes:
        best_epoch: The epoch, from 1, that was saved last, or None.
    """

    best_epoch: int | None

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        *,
        mode: str = "auto",
        verbose: int = 0,
    ) -> None:
        super().__init__(monitor, mode, verbose)
        self.filepath = _paths.template("filepath", filepath, _paths.MODEL_SUFFIXES)
        self._reset()

    def get_state(self) -> State:
        return {"rule": self._rule.get_state(), "best_epoch": self.best_epoch}

    def set_state(self, state: State) -> None:
        self._rule.set_state(state["rule"])
        self.best_epoch = state["best_epoch"]

    def _reset(self) -> None:
        self._rule = rules.Best()
        self.best_epoch = None

    def _check(self) -> None:
        super()._check()
        if self._run.is_chief:
            _paths.check_writable("filepath", self.filepath)

    def _needed_logs(self) -> set[str]:
        return {self.monitor, *_paths.fields(self.filepath)}

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        path = self._run.path("filepath", self.filepath, epoch, logs)
        if self._rule.improves(cost):
            if self._run.is_chief:
                _files.save_model(self.model, path)
            self.best_epoch = epoch + 1
            self._say(epoch, f"saves {self.monitor}={logs[self.monitor]:.5g} to {path}")
