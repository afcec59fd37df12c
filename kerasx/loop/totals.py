"""Gives the length of the run to the schedules that span it."""

import contextlib
import copy
import warnings
from collections.abc import Sequence

import keras

from kerasx._keras import functions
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

_LONGEST = 2**31 - 1


def needed_by(optimizers: Sequence[keras.Optimizer]) -> list[keras.callbacks.Callback]:
    """The callback that a `fit` with these optimizers needs, if it does."""
    return [Totals()] if any(map(_schedules, optimizers)) else []


def left_alone(model: keras.Model) -> Context:
    """A context in which schedules can be called, and `fit` neither sets a total nor passes it."""
    found = [s for part in _optimizers.all_optimizers(model) for s in _schedules(part)]
    return together(patched(s, total_steps=_LONGEST, _set_by_fit=False) for s in found)


class Totals(Callback):
    """Sets each missing `total_steps`, and warns of a run that goes past one."""

    _stage = Stage.WATCH  # Other callbacks may ask for the learning rate as they join.
    _only_watches = True

    def __init__(self) -> None:
        super().__init__()
        self._warned = False

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._warn_if_past(updates.count(self._optimizers()))

    def _optimizers(self) -> list[keras.Optimizer]:
        return list(filter(_schedules, self._run.optimizers().values()))

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        run, optimizers = self._run, self._optimizers()
        # `Resume` has yet to restore anything, so a script that is run again counts as at first.
        first = run.latest[0] + 1 if run.started else run.arguments["initial_epoch"]
        for optimizer in optimizers if first < (run.arguments["epochs"] or 0) else ():
            self._forget_totals_of_others(optimizer)
        lacking = [o for o in optimizers if any(s.total_steps is None for s in _schedules(o))]
        coming = lengths.coming_epochs(run.feed, run.arguments["epochs"] - first)
        if coming is None and lacking:
            rule = "a number, or `fit` given `steps_per_epoch`, when the data's length is unknown"
            _checks.refuse("total_steps", rule, None)
        if coming is not None and first < run.arguments["epochs"]:
            counts = lengths.final_counts(run.model, coming)
            self._set_totals({optimizer: counts[optimizer] for optimizer in lacking})
            # The counts of a model that has trained already are about to be replaced.
            if not (run.root.must_restore and any(map(lengths.batches_seen, optimizers))):
                self._warn_if_past(counts)
        return ()

    def _forget_totals_of_others(self, optimizer: keras.Optimizer) -> None:
        """Gives a new optimizer its own copy of a schedule whose length another's fit has set."""
        if any(s._set_by_fit for s in _schedules(optimizer)) and not lengths.batches_seen(
            optimizer
        ):
            optimizer.learning_rate = copy.deepcopy(schedule_of(optimizer))
            for schedule in (s for s in _schedules(optimizer) if s._set_by_fit):
                schedule.total_steps, schedule._set_by_fit = None, False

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
                        schedule.total_steps, schedule._set_by_fit = None, False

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


def _schedules(optimizer: keras.Optimizer) -> list[WarmupDecay]:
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
