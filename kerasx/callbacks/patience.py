"""Early stopping whose patience grows with progress."""

from collections.abc import Sequence

from kerasx._util import _checks, _variables
from kerasx._util._config import register
from kerasx._util._types import Logs, State
from kerasx.backends.base import StepHook
from kerasx.callbacks import _rules
from kerasx.callbacks.monitoring import Monitoring
from kerasx.loop import events
from kerasx.loop.run import Run
from kerasx.state.inventory import Snapshot


@register
class PatienceStopping(Monitoring):
    """Stops training early, with a patience that grows as long as the metric improves.

    Use it in place of `keras.callbacks.EarlyStopping` when you cannot tell how long the run will
    be: a model that was still improving late is given longer to improve again. If the best value
    so far was the `b`-th, training stops at the `n`-th value once

        n >= max(initial_patience, b * patience_increase)

    A value becomes the best only if it beats the previous best by the proportion
    `prop_decrease`. NaN and infinity are never the best.

    Args:
        prop_decrease: The margin for a new best value, as a proportion of the previous best's
            magnitude. With 0.01, a value must be 1% better. It is at least 0 and below 1.
        initial_patience: The least number of values to train for. With validation after every
            epoch, that is a number of epochs.
        patience_increase: Training may last this many times as long as it took to reach the best
            value. It is at least 1.
        monitor: The name of the metric in the epoch's logs. An epoch without a value, as under
            `validation_freq`, is skipped.
        mode: `"min"` if lower values are better, `"max"` if higher ones are, or `"auto"` to
            infer that from the metric or its name.
        restore_best_weights: Whether `fit` returns with the weights of `best_epoch` in the model,
            also when it runs out of epochs without stopping early.
        verbose: 1 prints a line when it stops training or restores weights, and 0 prints nothing.

    Attributes:
        best_epoch: The epoch of the best value, counted from 1, or None if there is none yet.
        stopped_epoch: The epoch after which it stopped training, counted from 1, or None.

    Raises:
        ValueError: If an argument is out of range. During `fit`, if `monitor` is not logged or
            is not one number, or if `mode="auto"` cannot infer its direction.

    Examples:
        The validation loss is lowest in epoch 3, so training stops after twice as many.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x = np.ones((1, 1))
        >>> stop = kerasx.callbacks.PatienceStopping(0.01, initial_patience=2)
        >>> history = model.fit(
        ...     x, 9 * x, validation_data=(x, 3 * x), epochs=20, callbacks=[stop], verbose=0
        ... )
        >>> stop.best_epoch, stop.stopped_epoch
        (3, 6)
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
        continues = run.arguments["initial_epoch"] and self._has_same_optimizers(run)
        if continues and set_aside and set_aside[0] == _variables.fingerprint(run.model):
            run.inventory.show(set_aside[1])  # Continue from the last weights, not the best.

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        if keep:
            self._forget_optimizers()
        return ()

    def _forget_optimizers(self) -> None:
        if self.stopped_epoch is not None:
            self._clear_early_stop(
                reset_patience=True
            )  # The model was compiled again, so patience starts over.

    def _clear_early_stop(self, reset_patience: bool) -> None:
        self.stopped_epoch = None
        if reset_patience:
            self._rule.seen = self._rule.best_at = 0

    def _reset(self) -> None:
        self._rule = _rules.Patience(
            self.prop_decrease, initial=self.initial_patience, increase=self.patience_increase
        )
        self.best_epoch = self.stopped_epoch = self._best_weights = None

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        improved, stop = self._rule.update(cost)
        if improved:
            self.best_epoch = epoch + 1
            if self.restore_best_weights:
                self._best_weights = self._run.inventory.snapshot()
                events.best(self._run, self.monitor, logs[self.monitor])
        if stop:
            self.model.stop_training = True
            self.stopped_epoch = epoch + 1
            self._say(epoch, "stops training")
