"""Callbacks that change the rate in answer to a metric."""

import math
from collections.abc import Sequence
from typing import Any

from kerasx import _checks, _optimizers, _variables
from kerasx._config import register
from kerasx._types import State
from kerasx.backends.base import StepHook
from kerasx.callbacks.monitoring import Monitoring
from kerasx.control import rules
from kerasx.fitting.callback import OptimizerChoice, check_optimizer_choice
from kerasx.fitting.order import Later
from kerasx.state.inventory import Snapshot
from kerasx.step.rates import Cut


class _Controller(Monitoring):
    """Scales the rates of its optimizers, whether floats or schedules."""

    _TRANSIENT = (*Monitoring._TRANSIENT, "_cuts")
    _rule: Any
    _cuts: Sequence[Cut] = ()
    min_lr: float
    max_lr = math.inf

    def __init__(self, monitor: str, mode: str, verbose: int, optimizer: OptimizerChoice) -> None:
        super().__init__(monitor, mode, verbose)
        self.optimizer = check_optimizer_choice(optimizer)

    def get_state(self) -> State:
        return {"rule": self._rule.get_state(), "scales": [cut.product for cut in self._cuts]}

    def set_state(self, state: State) -> None:
        self._rule.set_state(state["rule"])
        # The first release did not find the last optimizers, if they were in a container.
        _variables.assign([c.product for c in self._cuts[: len(state["scales"])]], state["scales"])

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        # A new optimizer comes with the rate that the user chose for it, and so with no cut.
        self._run.build()
        known = {cut.optimizer: cut for cut in self._cuts}
        self._cuts = [
            known.get(optimizer) or Cut(optimizer, self.min_lr, self.max_lr)
            for optimizer in self._run.optimizers(self.optimizer).values()
        ]
        return self._cuts

    def _reset(self) -> None:
        self._forget_optimizers()
        self._forget_best()

    def _forget_optimizers(self) -> None:
        for cut in self._cuts:
            cut.product.assign(1.0)

    def _forget_best(self) -> None:
        """The rates stay as they are."""
        raise NotImplementedError

    def _multiply(self, factor: float, epoch: int, epsilon: float = 0.0) -> bool:
        """Scales each rate, within the limits. Returns whether any changed."""
        changed = False
        for cut in self._cuts:
            old = float(self._run.steering.rates.rate(cut.optimizer))
            new = min(max(old * factor, min(old, self.min_lr)), self.max_lr)
            # A schedule that is passing through zero must still take the change.
            if old == 0 or abs(new - old) > epsilon:
                cut.multiply(new / old if old else factor)
                self._say(epoch, f"changes the rate from {old:.4g} to {new:.4g}")
                changed = True
        return changed


@register
class ReduceLROnPlateau(_Controller):
    """Cuts the rate when a metric has stopped improving, on top of any schedule.

    The cut comes once the bad values in a row exceed `patience`, as in Paddle and PyTorch.
    Keras's callback of this name cuts one value sooner.

    Args:
        monitor: The metric.
        factor: What each cut multiplies the rate by.
        patience: How many bad values in a row are let pass.
        threshold: By how much a value must beat the best to be an improvement.
        threshold_mode: "rel" if that is a proportion of the best's magnitude, or "abs".
        cooldown: How many values after a cut are ignored.
        min_lr: A floor. It never lifts the rate above what the optimizer alone would use.
        epsilon: A cut smaller than this is skipped.
        mode: "min", "max", or "auto" to tell from the metric.
        restore_best_weights: Whether to go back to the best weights at each cut.
        optimizer: One of the model's optimizers, or its name. By default all.
        verbose: 1 prints each cut.

    Attributes:
        cut_epochs: The epochs, from 1, after which the rate was cut.
    """

    _takes_constants = True

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        *,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        epsilon: float = 1e-8,
        mode: str = "auto",
        restore_best_weights: bool = False,
        optimizer: OptimizerChoice = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(monitor, mode, verbose, optimizer)
        self.factor = _checks.number("factor", factor, above=0, below=1)
        self.patience = _checks.integer("patience", patience)
        self.threshold = _checks.number("threshold", threshold, at_least=0)
        self.threshold_mode = _checks.choice("threshold_mode", threshold_mode, ("rel", "abs"))
        self.cooldown = _checks.integer("cooldown", cooldown)
        self.min_lr = _checks.number("min_lr", min_lr, at_least=0)
        self.epsilon = _checks.number("epsilon", epsilon, at_least=0)
        self.restore_best_weights = _checks.boolean("restore_best_weights", restore_best_weights)
        self.cut_epochs: list[int] = []
        self._best_weights: Snapshot | None = None

    def get_state(self) -> State:
        return super().get_state() | {"cuts": self.cut_epochs, "best_weights": self._best_weights}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.cut_epochs, self._best_weights = state["cuts"], state["best_weights"]

    def _reset(self) -> None:
        super()._reset()
        self.cut_epochs = []

    def _forget_best(self) -> None:
        self._rule = rules.Plateau(
            self.threshold,
            self.threshold_mode == "rel",
            patience=self.patience,
            cooldown=self.cooldown,
        )
        self._best_weights = None

    def _check(self) -> None:
        super()._check()
        for optimizer in self._run.optimizers().values() if self.restore_best_weights else ():
            if _optimizers.recomputes_weights(optimizer):
                rule = (
                    f"False, since {type(optimizer).__name__} recomputes the weights at each step"
                )
                _checks.refuse("restore_best_weights", rule, True)

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        improved, cut = self._rule.update(cost)
        if improved and self.restore_best_weights:
            self._best_weights = self._run.inventory.snapshot()
        if cut and self._multiply(self.factor, epoch, self.epsilon):
            self.cut_epochs.append(epoch + 1)
            if (best := self._best_weights) is not None:
                self._run.defer(lambda: self._run.inventory.rewind(best), Later.CHANGE)


@register
class MonitorBasedLRAdjuster(_Controller):
    """Shrinks the rate when a metric worsens, and grows it when the metric barely improves.

    Args:
        high_trigger: A value above this times the previous one shrinks the rate.
        shrink_amt: What the rate is then multiplied by. NaN shrinks it too.
        low_trigger: Otherwise, a value above this times the previous one grows the rate.
        grow_amt: What the rate is then multiplied by.
        min_lr: A floor. It never lifts the rate above what the optimizer alone would use.
        max_lr: A ceiling.
        monitor: The metric.
        mode: "min", "max", or "auto" to tell from the metric.
        optimizer: One of the model's optimizers, or its name. By default all.
        verbose: 1 prints each change.
    """

    def __init__(
        self,
        high_trigger: float = 1.0,
        shrink_amt: float = 0.99,
        low_trigger: float = 0.99,
        grow_amt: float = 1.01,
        min_lr: float = 1e-7,
        max_lr: float = 1.0,
        *,
        monitor: str = "val_loss",
        mode: str = "auto",
        optimizer: OptimizerChoice = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(monitor, mode, verbose, optimizer)
        self.high_trigger = _checks.number("high_trigger", high_trigger, above=0)
        self.shrink_amt = _checks.number("shrink_amt", shrink_amt, above=0, at_most=1)
        self.low_trigger = _checks.number("low_trigger", low_trigger, at_most=self.high_trigger)
        self.grow_amt = _checks.number("grow_amt", grow_amt, at_least=1)
        self.min_lr = _checks.number("min_lr", min_lr, at_least=0)
        self.max_lr = _checks.number("max_lr", max_lr, above=0, at_least=self.min_lr)

    def _forget_best(self) -> None:
        self._rule = rules.Trend(
            self.high_trigger, self.shrink_amt, self.low_trigger, self.grow_amt
        )

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        if (factor := self._rule.update(cost)) is not None:
            self._multiply(factor, epoch)
