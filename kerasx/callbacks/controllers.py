"""Callbacks that change the learning rate in response to a metric."""

import math
from collections.abc import Sequence
from typing import Any

from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._types import State
from kerasx.backends.base import StepHook
from kerasx.callbacks import _rules
from kerasx.callbacks.monitoring import Monitoring
from kerasx.loop import events
from kerasx.loop.callback import OptimizerChoice, check_optimizer_choice
from kerasx.loop.order import Later
from kerasx.schedules._steps import as_step
from kerasx.state.inventory import Snapshot
from kerasx.step.rates import RateReduction


class _Controller(Monitoring):
    """Scales the learning rates of its optimizers, whether they are floats or schedules."""

    _TRANSIENT = (*Monitoring._TRANSIENT, "_cuts")
    _rule: Any
    _cuts: Sequence[RateReduction] = ()
    min_lr: float
    max_lr = math.inf

    def __init__(self, monitor: str, mode: str, verbose: int, optimizer: OptimizerChoice) -> None:
        super().__init__(monitor, mode, verbose)
        self.optimizer = check_optimizer_choice(optimizer)

    def get_state(self) -> State:
        return {"rule": self._rule.get_state(), "scales": [cut.product for cut in self._cuts]}

    def set_state(self, state: State) -> None:
        self._rule.set_state(state["rule"])
        # A state of the first release has no scales for optimizers that are held in a container.
        _variables.assign([c.product for c in self._cuts[: len(state["scales"])]], state["scales"])

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        # A new optimizer starts at the learning rate that the user gave it, with no reduction.
        self._run.build()
        known = {cut.optimizer: cut for cut in self._cuts}
        self._cuts = [
            known.get(optimizer) or RateReduction(optimizer, self.min_lr, self.max_lr)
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
        """Forgets the metric's values so far, and leaves the learning rates as they are."""
        raise NotImplementedError

    def _multiply(self, factor: float, epoch: int, epsilon: float = 0.0) -> bool:
        """Scales each learning rate, within the limits. Returns whether any changed."""
        names = {optimizer: name for name, optimizer in self._run.optimizers().items()}
        rates, changes = self._run.steering.rates, {}
        for cut in self._cuts:
            if old := float(rates.rate(cut.optimizer)):
                new, least = min(max(old * factor, min(old, self.min_lr)), self.max_lr), epsilon
            else:  # A schedule that passes through 0 takes the change. One that has ended does not.
                old = float(rates.rate(cut.optimizer, as_step(cut.optimizer.iterations) + 1))
                new, least = old * factor, 0.0
            if abs(new - old) > least:
                rates.multiply(cut, new / old)
                self._say(epoch, f"changes the rate from {old:.4g} to {new:.4g}")
                changes[names.get(cut.optimizer, cut.optimizer.name)] = old, new
        if changes:
            events.rate_changed(self._run, self, changes)
        return bool(changes)


@register
class ReduceLROnPlateau(_Controller):
    """Reduces the learning rate when a metric has stopped improving.

    Unlike Keras's callback of this name, it also works on top of a learning rate schedule, and
    it can restore the best weights at each reduction. The reduction comes once more than
    `patience` values in a row have failed to improve, as in Paddle and PyTorch. Keras's comes
    one value sooner. NaN and infinity never count as an improvement.

    With `restore_best_weights`, the layers' other state is restored with the weights, and weight
    averages and `Lookahead` continue from there. Any state variable of the optimizer that holds NaN
    or infinity is set to zero.

    Args:
        monitor: The name of the metric in the epoch's logs. An epoch without a value, as under
            `validation_freq`, is skipped.
        factor: What each reduction multiplies the learning rate by, above 0 and below 1.
        patience: How many values in a row may fail to improve without a reduction.
        threshold: The margin by which a value must beat the best one to be an improvement.
        threshold_mode: `"rel"` if `threshold` is a proportion of the best value's magnitude, or
            `"abs"` if it is in the metric's own units.
        cooldown: How many values to ignore after a reduction. They count neither as
            improvements nor toward `patience`.
        min_lr: A lower bound on the learning rate. It never lifts the learning rate above what
            the optimizer alone would use, so it leaves a warm-up as it is.
        epsilon: A reduction is skipped if it would change the learning rate by no more than this,
            as when a schedule has ended at 0. A schedule that is 0 for only one step, as between
            two cycles, is still reduced.
        mode: `"min"` if lower values are better, `"max"` if higher ones are, or `"auto"` to
            infer that from the metric or its name.
        restore_best_weights: Whether each reduction also restores the weights of the best epoch.
            The optimizer keeps its step count and its momentum.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them.
        verbose: 1 prints a line for each reduction, and 0 prints nothing.

    Attributes:
        cut_epochs: The epochs, counted from 1, after which the learning rate was reduced.

    Raises:
        ValueError: If an argument is out of range. During `fit`, if `monitor` is not logged or
            is not one number, or if `mode="auto"` cannot infer its direction.
            Also if `restore_best_weights` is used with an optimizer that recomputes the weights
            from its own state, such as `Ftrl` or `ScheduleFreeAdamW`.

    Examples:
        The validation loss is lowest in epoch 2, and fails to improve in epochs 3 and 4.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x = np.ones((1, 1))
        >>> plateau = kerasx.callbacks.ReduceLROnPlateau(factor=0.5, patience=1)
        >>> history = model.fit(
        ...     x, 9 * x, validation_data=(x, 2 * x), epochs=5, callbacks=[plateau], verbose=0
        ... )
        >>> history.history["learning_rate"], plateau.cut_epochs
        ([1.0, 1.0, 1.0, 1.0, 0.5], [4])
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
        self._rule = _rules.Plateau(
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
            events.best(self._run, self.monitor, logs[self.monitor])
        if cut and self._multiply(self.factor, epoch, self.epsilon):
            self.cut_epochs.append(epoch + 1)
            if (best := self._best_weights) is not None:
                self._run.defer(lambda: self._run.inventory.rewind(best), Later.CHANGE)


@register
class MonitorBasedLRAdjuster(_Controller):
    """Lowers the learning rate when a metric worsens, and raises it when progress is slow.

    Use it for small corrections after every epoch, on top of a constant learning rate or a
    schedule. It compares each value with the previous one, not with the best. For a positive
    loss, the learning rate is multiplied by

        shrink_amt   if value > high_trigger * previous, or the value is not finite
        grow_amt     else if value > low_trigger * previous
        1            otherwise

    The triggers are proportions of the previous value's magnitude, so they keep their meaning for
    a negative metric, and are mirrored for one that should rise.

    Args:
        high_trigger: The ratio to the previous value above which the learning rate is lowered.
        shrink_amt: The factor that lowers the learning rate, above 0 and at most 1.
        low_trigger: The ratio to the previous value above which progress counts as slow, at most
            `high_trigger`. With 0.99, that is an improvement of less than 1%.
        grow_amt: The factor that raises the learning rate, at least 1.
        min_lr: A lower bound on the learning rate. It never lifts the learning rate above what
            the optimizer alone would use, so it leaves a warm-up as it is.
        max_lr: An upper bound on the learning rate. One that starts above it is lowered to it at
            the first comparison.
        monitor: The name of the metric in the epoch's logs. An epoch without a value, as under
            `validation_freq`, is skipped.
        mode: `"min"` if lower values are better, `"max"` if higher ones are, or `"auto"` to
            infer that from the metric or its name.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them.
        verbose: 1 prints a line for each change, and 0 prints nothing.

    Raises:
        ValueError: If an argument is out of range. During `fit`, if `monitor` is not logged or
            is not one number, or if `mode="auto"` cannot infer its direction.

    Examples:
        The validation loss worsens in epochs 3 and 4, so epochs 4 and 5 each train more slowly.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x = np.ones((1, 1))
        >>> adjust = kerasx.callbacks.MonitorBasedLRAdjuster(shrink_amt=0.5)
        >>> history = model.fit(
        ...     x, 9 * x, validation_data=(x, 2 * x), epochs=5, callbacks=[adjust], verbose=0
        ... )
        >>> history.history["learning_rate"]
        [1.0, 1.0, 1.0, 0.5, 0.25]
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
        self._rule = _rules.Trend(
            self.high_trigger, self.shrink_amt, self.low_trigger, self.grow_amt
        )

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        if (factor := self._rule.update(cost)) is not None:
            self._multiply(factor, epoch)
