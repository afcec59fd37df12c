"""Early stopping whose patience grows with progress."""

from collections.abc import Sequence

from kerasx import _checks, _variables
from kerasx._config import register
from kerasx._types import Logs, State
from kerasx.backends.base import StepHook
from kerasx.callbacks.monitoring import Monitoring
from kerasx.control import rules
from kerasx.fitting.run import Run
from kerasx.state.inventory import Snapshot


@register
class PatienceStopping(Monitoring):
    """Stops once training has gone on `patience_increase` times as long as the best took.

    When the n-th value of the metric beats the best by the proportion `prop_decrease`, it becomes
    the best, and patience becomes `max(patience, n * patience_increase)`. Training stops once
    `n >= patience`. Epochs without a value do not count.

    Args:
        prop_decrease: The proportion of the best value's magnitude by which to beat it.
        initial_patience: How many values to wait for in any case.
        patience_increase: See above.
        monitor: The metric.
        mode: "min", "max", or "auto" to tell from the metric.
        restore_best_weights: Whether `fit` returns with the best weights in the model, also when
            it runs out of epochs.
        verbose: 1 prints the stop and the restoring.

    Attributes:
        best_epoch: The epoch, from 1, of the best value, or None.
        stopped_epoch: The epoch, from 1, after which it stopped training, or None.
    """

    best_epoch: int | None
    stopped_epoch: int | None
    _best_weights: Snapshot | None
    _takes_constants = True

    def __init__(
        self,
        prop_decrease: float,
        initial_patience: int,
        patience_increase: float = 2.0,
        *,
        monitor: str = "val_loss",
        mode: str = "auto",
        restore_best_weights: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(monitor, mode, verbose)
        self.prop_decrease = _checks.number("prop_decrease", prop_decrease, at_least=0, below=1)
        self.initial_patience = _checks.integer("initial_patience", initial_patience, at_least=1)
        self.patience_increase = _checks.number("patience_increase", patience_increase, at_least=1)
        self.restore_best_weights = _checks.boolean("restore_best_weights", restore_best_weights)
        self._set_aside: tuple[int, Snapshot] | None = None
        self._reset()

    def get_state(self) -> State:
        return {
            "rule": self._rule.get_state(),
            "best_epoch": self.best_epoch,
            "stopped_epoch": self.stopped_epoch,
            "best_weights": self._best_weights,
        }

    def set_state(self, state: State) -> None:
        self._rule.set_state(state["rule"])
        self.best_epoch, self.stopped_epoch = state["best_epoch"], state["stopped_epoch"]
        self._best_weights = state["best_weights"]

    def on_train_end(self, logs: Logs = None) -> None:
        if self._best_weights is not None and self.best_epoch is not None:
            last = self._run.inventory.snapshot()
            self._run.inventory.show(self._best_weights)
            self._set_aside = _variables.fingerprint(self.model), last
            self._say(self.best_epoch - 1, "restores this epoch's weights, the best")

    def _reopen(self, run: Run) -> None:
        # A model that is compiled anew begins a new stage, from the best weights.
        set_aside, self._set_aside = self._set_aside, None
        continues = run.call["initial_epoch"] and self._has_same_optimizers(run)
        if continues and set_aside and set_aside[0] == _variables.fingerprint(run.model):
            run.inventory.show(set_aside[1])  # So that 3 + 3 epochs equal 6.

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        if keep:
            self._forget_optimizers()
        return ()

    def _forget_optimizers(self) -> None:
        if self.stopped_epoch is not None:
            self._go_on(anew=True)  # A new stage.

    def _go_on(self, anew: bool) -> None:
        self.stopped_epoch = None
        if anew:
            self._rule.seen = self._rule.best_at = 0

    def _reset(self) -> None:
        self._rule = rules.Patience(
            self.prop_decrease, initial=self.initial_patience, increase=self.patience_increase
        )
        self.best_epoch = self.stopped_epoch = self._best_weights = None

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        improved, stop = self._rule.update(cost)
        if improved:
            self.best_epoch = epoch + 1
            if self.restore_best_weights:
                self._best_weights = self._run.inventory.snapshot()
        if stop:
            self.model.stop_training = True
            self.stopped_epoch = epoch + 1
            self._say(epoch, "stops training")
