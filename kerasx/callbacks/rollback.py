"""Going back to the last good state when training diverges."""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx._util import _checks, _constants, _variables
from kerasx._util._config import register
from kerasx._util._types import Logs, Part, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.callbacks import _changing, _rules
from kerasx.callbacks.log_steps import LogSteps
from kerasx.loop.callback import Callback
from kerasx.loop.order import Stage
from kerasx.runs.encoding import storable
from kerasx.step.rates import RateReduction

_ADVICE = (
    " The cause may be in the data: with `Diagnose`, its `report` names the examples. To skip only "
    "the batches that give NaN, wrap the optimizer in `SkipNonFinite` in place of Rollback."
)


@register
class Rollback(Callback):
    """Undoes the latest training steps when they diverge, so that the run can continue.

    Use it in a long run, where one bad batch would otherwise cost the whole run. It checks the
    training every `every_steps` batches, and at the end of each epoch before validation. Training
    has diverged if a weight, the optimizer state or a loss is NaN or infinite, or if the loss has
    spiked.

    It then restores the state of the last check that passed, or else that of the start of the
    epoch: the weights, the optimizer state with its step count, weight averages, random state,
    running metrics and the variables that callbacks hold. It warns, and records the event
    `rolled_back`. The data is not rewound, so the batches in between are skipped. From the second
    rollback on, the warning also counts all batches skipped so far. An epoch whose batches are all
    skipped logs NaN. To learn the cause of a NaN, add `Diagnose`.

    It keeps one copy of that state in host memory, and a second one during a check. A checkpoint
    that `Resume` writes inside an epoch includes the copy. That costs nothing if `Resume` has the
    same `every_steps`, or a multiple of it. You may add `Rollback` to a resumed run, or remove it.
    A trainer, a GAN or an ensemble is rolled back as a whole.

    Limits:

    - An example with a NaN costs up to `every_steps` batches in every epoch. Mend the data, or use
      `kerasx.optimizers.SkipNonFinite` in place of `Rollback`, to skip only that batch.
    - A schedule repeats the steps that were undone. Python attributes of your own callbacks are not
      restored.
    - The last update before a check may do harm that shows neither in the weights nor in that
      step's loss. That state passes the check, and the run ends in a `FloatingPointError`.
    - The first check of a run cannot see a spike, since it has no earlier loss to compare with.
    - Between two checks the weights may be broken, and `ModelCheckpoint(save_freq=N)` would save
      them. Checkpoints at the end of an epoch are safe.

    Args:
        every_steps: The number of batches between two checks, counted from the start of the run
            and over all epochs. Batches that only accumulate gradients count too.
        spike: The loss has spiked if its mean since the last check is more than `spike` times the
            usual loss. Must be above 1. Pass None if the loss is meant to jump: only NaN and
            infinity then count. The usual loss is the median magnitude at the last ten checks, or
            the largest if the loss has been negative. If a check covers fewer examples than usual,
            as at the end of an epoch, the threshold rises in proportion.
        factor: Each rollback multiplies the learning rate by this, for the rest of the run. Must
            be above 0 and at most 1.
        max_in_a_row: How many rollbacks may follow each other with no passing check in between.

    Attributes:
        rollbacks: The number of rollbacks in this run so far.

    Raises:
        ValueError: If an argument is out of range. `fit` raises it if
            `keras.callbacks.TerminateOnNaN` is among the callbacks too. It is also raised in a
            training loop of your own, and for one member of an ensemble that trains jointly.
        FloatingPointError: From `fit`, if training diverges again after `max_in_a_row` rollbacks
            in a row. The model then holds the last good weights.

    Examples:
        The third of eight batches holds a NaN. The check after the fourth finds it, and undoes two
        steps.

        >>> x, y = np.ones((8, 1)), np.ones(8)
        >>> x[2] = np.nan
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> rollback = kerasx.callbacks.Rollback(every_steps=2, factor=0.5)
        >>> history = model.fit(x, y, batch_size=1, shuffle=False, callbacks=[rollback], verbose=0)
        >>> rollback.rollbacks, int(model.optimizer.iterations.numpy())
        (1, 6)
        >>> round(history.history["learning_rate"][-1], 3)
        0.05
    """

    _stage = Stage.GUARD
    _takes_constants = True
    _only_watches = True  # So that it can be added to a run that has diverged.
    _changes_results = True
    _TRANSIENT = (*Callback._TRANSIENT, "_cuts", "_good", "_tracked", "_parts")
    _cuts: Sequence[RateReduction] = ()
    _good: State | None = None  # The snapshot of the last check that passed, within an epoch.
    _skipped_epoch = False

    def __init__(
        self,
        every_steps: int = 100,
        *,
        spike: float | None = 10.0,
        factor: float = 1.0,
        max_in_a_row: int = 3,
    ) -> None:
        super().__init__()
        self.every_steps = _checks.integer("every_steps", every_steps, at_least=1)
        self.spike = None if spike is None else _checks.number("spike", spike, above=1)
        self.factor = _checks.number("factor", factor, above=0, at_most=1)
        self.max_in_a_row = _checks.integer("max_in_a_row", max_in_a_row)
        self._reset()

    def get_state(self) -> State:
        counts = {"rollbacks": self.rollbacks, "in_a_row": self._in_a_row, "skipped": self._skipped}
        scales = [cut.product for cut in self._cuts]
        return counts | {"rule": self._rule.get_state(), "scales": scales, "good": self._good}

    def set_state(self, state: State) -> None:
        self.rollbacks, self._in_a_row = state["rollbacks"], state["in_a_row"]
        self._good, self._skipped = state["good"], state.get("skipped", 0)  # Not in format 2.
        self._rule.set_state(copy.deepcopy(state["rule"]))
        _variables.assign([cut.product for cut in self._cuts], state["scales"])

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        if self._skipped_epoch:  # Keras logs 0 for no batches, which would be the best loss.
            logs.update(
                dict.fromkeys(logs.keys() & self.model.get_metrics_result().keys(), math.nan)
            )

    def _period(self) -> int:
        return self.every_steps

    def _reset(self) -> None:
        self._rule = _rules.Spike(self.spike or math.inf)
        self.rollbacks = self._in_a_row = self._skipped = 0
        self._forget_optimizers()

    def _forget_optimizers(self) -> None:
        for cut in self._cuts:
            cut.product.assign(1.0)

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._run.build()
        known = {cut.optimizer: cut for cut in self._cuts}
        optimizers = self._run.optimizers().values()
        self._cuts = [known.get(o) or RateReduction(o, 0.0, math.inf) for o in optimizers]
        self._tracked: list[keras.Variable] | None = None
        # With `factor=1` the learning rate never changes, so the step needs no hook.
        return self._cuts if self.factor < 1 else []

    def _check(self) -> None:
        run, self._good, self._tracked = self._run, None, None
        if any(isinstance(other, keras.callbacks.TerminateOnNaN) for other in run.callbacks):
            raise ValueError(
                "TerminateOnNaN would stop the run before Rollback can act. Remove one."
            )
        run.act_between_steps(self)

    def _forget_snapshots(self) -> None:
        self._good = None

    def _mends_weights(self) -> bool:
        return self._good is not None

    def _collect(self) -> None:
        """Lists the variables and other state that a step can change. Runs once an epoch."""
        run = self._run
        hooks = [hook for hook in run.steering.hooks if hook.rewinds]
        self._tracked, self._parts = _changing.variables(run, hooks), _changing.parts(run)
        for index, log in enumerate(c for c in run.joined if isinstance(c, LogSteps)):
            self._parts[f"LogSteps {index}"] = Part(log.get_state, log.set_state)
        if self._good is not None and self._good["layout"] != self._layout():
            self._good = None  # The callbacks or the trainable weights have changed since.

    def _layout(self) -> list[Any]:
        return [list(variable.shape) for variable in self._tracked or ()]

    def _between_steps(self) -> None:
        total, every = self._run.feed.total, self.every_steps
        if self._tracked is None:
            self._collect()
        if self._good is None:
            self._good = self._snapshot()
        elif total // every > self._good["total"] // every:
            self._undo_if_diverged()

    def _end_steps(self) -> None:
        """Checks the epoch's last batches."""
        is_new = self._good is not None and self._run.feed.total > self._good["total"]
        if is_new and self._tracked is not None:
            self._undo_if_diverged()
        counts = [count for _, count in _loss_sums(self.model).values()]
        self._skipped_epoch = bool(counts) and not any(counts) and self._in_a_row > 0
        self._good = self._tracked = None

    def _snapshot(self) -> State:
        model, feed = self.model, self._run.feed
        return {
            "total": feed.total,
            "layout": self._layout(),
            "variables": list(map(backend.copy, self._tracked or ())),
            "parts": {name: _variables.detached(p.get_state()) for name, p in self._parts.items()},
            "metrics": backend.running_sums(model).get_state() if feed.batches else None,
            "logs": storable(self._run.logs or {}) if feed.batches else None,
            "losses": _loss_sums(model),
        }

    def _undo_if_diverged(self) -> None:
        """Runs one check."""
        good, now = self._good, self._snapshot()
        assert good is not None
        fault = self._broken_variable(good, now) or self._bad_loss(good, now)
        if fault is None:
            self._good, self._in_a_row = now, 0
            return
        self._restore(good)
        self._run.undone, self._run.is_irregular = self._run.undone + 1, True
        lost, place = now["total"] - good["total"], f"in epoch {self._run.root.epoch + 1}"
        if self._in_a_row >= self.max_in_a_row:
            raise FloatingPointError(
                f"Training diverged {place}, after {self._in_a_row} rollbacks in a row: {fault}. "
                "The model holds the last good weights."
            )
        self.rollbacks, self._in_a_row = self.rollbacks + 1, self._in_a_row + 1
        lowered = ""
        if self.factor < 1:
            lowered = f", and multiplies the learning rate by {self.factor}"
            for cut in self._cuts:
                self._run.steering.rates.multiply(cut, self.factor)
        self._good = self._snapshot() | {"logs": good["logs"]}
        message = (
            f"Training diverged {place}, by batch {now['total']} of the run: {fault}. Rollback "
            f"goes back, skips the last {lost} batches{lowered}."
        )
        earlier, self._skipped = self._skipped, self._skipped + lost
        if earlier:
            message += f" It has now skipped {self._skipped} of the run's {now['total']} batches."
        self.add_event("rolled_back", message)
        if self._run.is_chief:
            warnings.warn(message + _ADVICE * bool(earlier), stacklevel=2)

    def _broken_variable(self, good: State, now: State) -> str | None:
        is_finite = _variables.all_finite
        for variable, old, new in zip(
            self._tracked or (), good["variables"], now["variables"], strict=True
        ):
            # A mask may hold an infinity from the start.
            if _variables.is_float(variable) and not is_finite(new) and is_finite(old):
                return f"NaN or infinity in {variable.path}"
        return None

    def _bad_loss(self, good: State, now: State) -> str | None:
        means = {}
        for name, (total, count) in now["losses"].items():
            total_before, count_before = good["losses"].get(name, (0, 0))
            if count > count_before:
                means[name] = (total - total_before) / (count - count_before), count - count_before
        if not means and "loss" in (now["logs"] or {}):  # A `train_step` that keeps no mean.
            means["loss"] = float(np.mean(_variables.to_numpy(now["logs"]["loss"]))), 1
        name = self._rule.update(means)
        return name and f"a {name} of {means[name][0]:.4g}"

    def _restore(self, good: State) -> None:
        _variables.assign(self._tracked or (), good["variables"])
        rest = _constants.loaded({name: good[name] for name in ("parts", "metrics", "logs")})
        for name in self._parts.keys() & rest["parts"].keys():
            self._parts[name].set_state(rest["parts"][name])
        if rest["metrics"] is None:
            self.model.reset_metrics()
        else:
            backend.running_sums(self.model).set_state(rest["metrics"])
            self._run.logs = rest["logs"] or self._run.logs


def _loss_sums(model: keras.Model) -> dict[str, list[float]]:
    """The total and the count of each running mean of a loss."""
    return {
        metric.name: [float(backend.metric_total(v)) for v in (metric.total, metric.count)]
        for metric in _changing.loss_means(model)
    }
