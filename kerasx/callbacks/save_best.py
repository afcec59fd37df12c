"""A checkpoint of the best epoch."""

import os
import string

from kerasx import _checks, _files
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
        self.filepath = _files.local_path("filepath", filepath, _files.MODEL_SUFFIXES)
        try:
            self._fields = {f for _, f, _, _ in string.Formatter().parse(self.filepath)} - {None}
        except ValueError:
            _checks.refuse("filepath", "a path whose braces enclose fields", filepath)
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
            _files.check_writable("filepath", self.filepath)

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        fields = logs | {"epoch": epoch + 1}
        if not self._fields <= set(fields):
            _checks.refuse("filepath", f"a path with fields from {sorted(fields)}", self.filepath)
        if self._rule.improves(cost):
            path = self.filepath.format(**fields)
            if self._run.is_chief:
                _files.save_model(self.model, path)
            self.best_epoch = epoch + 1
            self._say(epoch, f"saves {self.monitor}={logs[self.monitor]:.5g} to {path}")
