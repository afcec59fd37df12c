"""Gives the length of the run to the schedules that span it."""

import contextlib
import copy
import warnings
from collections.abc import Sequence

import keras
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._keras import clocks, functions
from kerasx._keras.optimizers import schedule_of
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._patching import patched, together
from kerasx._util._types import Context, Logs
from kerasx.backends.base import StepHook
from kerasx.loop import lengths, updates
from kerasx.loop.callback import Callback
from kerasx.loop.order import Stage
from kerasx.schedules import WarmupDecay
from kerasx.schedules._parts import spanning
from kerasx.schedules.base import evaluate

_LONGEST = 2**31 - 1


def needed_by(optimizers: Sequence[keras.Optimizer]) -> list[keras.callbacks.Callback]:
    """The callback that a `fit` with these optimizers needs, if it does."""
    return [Totals()] if any(map(schedules, optimizers)) else []


def left_alone(model: keras.Model) -> Context:
    """A context in which schedules can be called, and `fit` neither sets a total nor passes it."""
    found = [s for part in _optimizers.all_optimizers(model) for s in schedules(part)]
    unset = {"total_steps": _LONGEST, "_set_by_fit": False, "_stretch": None}
    return together(patched(s, **unset) for s in found)


class Totals(Callback):
    """Sets each missing `total_steps`, and sees to a run that goes past one."""

    _stage = Stage.WATCH  # Other callbacks may ask for the learning rate as they join.
    _only_watches = True

    def __init__(self) -> None:
        super().__init__()
        self._warned = False
        self._ending: list[WarmupDecay] = []  # The schedules that end with this fit.

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._warn_if_past(updates.count(self._optimizers()))

    def on_train_end(self, logs: Logs = None) -> None:
        # Skipped updates leave a schedule a few steps short of its end.
        if not (self._run.is_paused or self.model.stop_training):
            for schedule in self._ending:
                schedule._is_spent = True

    def _check(self) -> None:
        run = self._run
        coming = lengths.coming_epochs(run.feed, run.arguments["epochs"] - run.epoch)
        if run.must_restore:  # `Resume` makes them end with the run.
            self._ending = [s for o in self._optimizers() for s in schedules(o) if s._set_by_fit]
        if coming is None or run.must_restore or not run.has_epochs_left:
            return
        counts = lengths.final_counts(run.model, coming)
        for optimizer in self._optimizers():
            for schedule, now, end in spans(optimizer, counts[optimizer]):
                if schedule._set_by_fit and end > (schedule.total_steps or 0):
                    schedule._end_at(end, now)
                    functions.set_train_function(run.model, None)
                self._ending += [schedule] * (end >= (schedule.total_steps or 0))
            refuse_zero(optimizer, counts[optimizer])
        self._warn_if_past(counts)

    def _optimizers(self) -> list[keras.Optimizer]:
        return list(filter(schedules, self._run.optimizers().values()))

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        run, optimizers = self._run, self._optimizers()
        # `Resume` has yet to restore anything, so a script that is run again counts as at first.
        first = run.latest[0] + 1 if run.started else run.arguments["initial_epoch"]
        for optimizer in optimizers if first < (run.arguments["epochs"] or 0) else ():
            self._forget_totals_of_others(optimizer)
        lacking = [o for o in optimizers if any(s.total_steps is None for s in schedules(o))]
        coming = lengths.coming_epochs(run.feed, run.arguments["epochs"] - first)
        if coming is None and lacking:
            rule = "a number, or `fit` given `steps_per_epoch`, when the data's length is unknown"
            _checks.refuse("total_steps", rule, None)
        if coming is not None and first < run.arguments["epochs"]:
            counts = lengths.final_counts(run.model, coming)
            self._set_totals({optimizer: counts[optimizer] for optimizer in lacking})
        return ()

    def _forget_totals_of_others(self, optimizer: keras.Optimizer) -> None:
        """Gives a new optimizer its own copy of a schedule whose length another's fit has set."""
        if any(s._set_by_fit for s in schedules(optimizer)) and not lengths.batches_seen(optimizer):
            optimizer.learning_rate = copy.deepcopy(schedule_of(optimizer))
            for schedule in (s for s in schedules(optimizer) if s._set_by_fit):
                _unset(schedule)

    def _set_totals(self, counts: dict[keras.Optimizer, int]) -> None:
        totals: dict[WarmupDecay, int] = {}
        for optimizer, count in counts.items():
            wanted = _wanted(optimizer, count)
            if any(totals.get(schedule, total) != total for schedule, total in wanted.items()):
                # It shares its schedule with an optimizer that makes more or fewer updates.
                own = copy.deepcopy(schedule_of(optimizer))
                with left_alone(self._run.model):  # TensorFlow reads an attribute to set it.
                    optimizer.learning_rate = own
                wanted = _wanted(optimizer, count)
            totals |= wanted
        for schedule, total in totals.items():
            schedule.total_steps, schedule._set_by_fit = total, True
        model, before = self._run.model, list(map(lengths.batches_seen, counts))

        def forget_if_untrained() -> None:
            """Unsets the totals if the fit failed before its first step, so the next sets them."""
            # On JAX a step that was cut short leaves no count.
            with contextlib.suppress(Exception):
                if before == list(map(lengths.batches_seen, counts)):
                    functions.set_train_function(model, None)
                    for schedule in totals:
                        _unset(schedule)

        if totals:
            self._run.cleanup.callback(forget_if_untrained)

    def _warn_if_past(self, counts: dict[keras.Optimizer, int]) -> None:
        for name, optimizer in self._run.optimizers().items():
            for schedule, steps in spanning(schedule_of(optimizer), counts.get(optimizer, 0)):
                if steps > (schedule.total_steps or _LONGEST) and not self._warned:
                    self._warned = True
                    warnings.warn(
                        f"This fit takes the WarmupDecay of '{name}' to step {steps}, past its "
                        f"total_steps={schedule.total_steps}. From there on it stays at "
                        f"end_lr={schedule.end_lr}. For a run of several fits, give `total_steps` "
                        "for them all. For a new run, compile with a new optimizer and schedule.",
                        stacklevel=2,
                    )


def refuse_zero(optimizer: keras.Optimizer, count: int) -> None:
    """Raises if its schedule has run out, and is 0 from now until it has made `count` updates."""
    source, first = schedule_of(optimizer), _variables.to_numpy(optimizer.iterations).item()
    if not (isinstance(source, LearningRateSchedule) and 0 < first < count):
        return
    each = clocks.counts_per_update(optimizer)
    steps = first, (first + count) // 2, count - 1, 0, 1, first // 2
    rates = [float(evaluate(source, step * each + each - 1)) for step in steps]
    if not any(rates[:3]) and any(rates):
        raise ValueError(
            f"This fit would train at a learning rate of 0: the schedule of '{optimizer.name}' has "
            f"ended by step {first}, and the fit goes on to step {count}. Give the schedule that "
            "length, or compile with a new optimizer and schedule for a new run."
        )


def spans(optimizer: keras.Optimizer, count: int) -> list[tuple[WarmupDecay, int, int]]:
    """Each of its `WarmupDecay`s, with its own step now and after `count` updates in all."""
    source = schedule_of(optimizer)
    now = spanning(source, _variables.to_numpy(optimizer.iterations).item())
    return [
        (s, step, end) for (s, step), (_, end) in zip(now, spanning(source, count), strict=True)
    ]


def _unset(schedule: WarmupDecay) -> None:
    schedule.total_steps, schedule._stretch = None, None
    schedule._set_by_fit = schedule._is_spent = False


def schedules(optimizer: keras.Optimizer) -> list[WarmupDecay]:
    """Each `WarmupDecay` that its learning rate is or holds."""
    return _variables.unique(schedule for schedule, _ in spanning(schedule_of(optimizer)))


def _wanted(optimizer: keras.Optimizer, count: int) -> dict[WarmupDecay, int]:
    """The totals that the optimizer's schedules lack, if it is to make `count` updates in all."""
    found: dict[WarmupDecay, int] = {}
    for schedule, steps in spanning(schedule_of(optimizer), count):
        if schedule.total_steps is not None:
            continue
        if not 1 <= steps <= _LONGEST:
            rule = (
                f"given, since this fit leaves {max(steps, 0)} updates of '{optimizer.name}' to "
                f"its WarmupDecay, which needs from 1 to {_LONGEST}"
            )
            _checks.refuse("total_steps", rule, None)
        if found.setdefault(schedule, steps) != steps:
            rule = (
                f"given to a WarmupDecay that is used for {found[schedule]} steps and for {steps}"
            )
            _checks.refuse("total_steps", rule, None)
    return found
