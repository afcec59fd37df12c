"""What a change of settings means for a saved run."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

from kerasx._util import _walk
from kerasx._util._types import State
from kerasx.loop import order
from kerasx.loop.run import Run
from kerasx.runs import averages, direction, migrations, settings
from kerasx.runs.callbacks import ABOUT, CallbackStates, Resumable, only_watches, others

_MOST_CHANGES = 10


def revise(state: State, run: Run, reopen: bool) -> "Revision":
    """Fits the callbacks' saved states to the callbacks of `run`."""
    ended = state["stopped"] or state["epochs"] >= state.get("last_epoch", math.inf)
    changed = bool(migrations.changes(state["settings"], settings.of_loss(run.model)))
    validation = settings.of_validation(run.arguments.complete())
    revision = Revision(run, changed, reopen and bool(ended), state["epochs"])
    revision.validation_changed = bool(migrations.changes(state["settings"], validation))
    stateless, now = state["other_callbacks"], others(run.given)
    for name in (name for name, stopped in stateless.items() if stopped and name not in now):
        revision.changes.append(f"{name} was removed")
        revision.has_lost_a_stop = True
    stops = [name not in now for name, stopped in stateless.items() if stopped]
    if revision.apply(CallbackStates(order.arrange(run.given)), state["callbacks"], None, stops):
        state["stopped"] = False
    if "in_epoch" in state and revision.has_lost_a_stop:
        state["in_epoch"]["stops"] = False
    return revision


def changed_settings(state: State, run: Run, now: settings.Settings) -> list[str]:
    return migrations.changes(*migrations.comparable_settings(state, now, run.arguments.complete()))


def listed(changes: list[str], most: int = _MOST_CHANGES) -> str:
    """Those of the layers come last, since one change may concern them all."""
    changes = sorted(changes, key=lambda change: change.startswith("layer "))
    more = [f"and {len(changes) - most} more"] * (len(changes) > most)
    return "; ".join([*changes[:most], *more])


def warn_of_changes(directory: str, changes: list[str], origin: str | None) -> None:
    """For a run that has epochs left to train. `origin` is the checkpoint of `start_from`."""
    if changes:
        rest = f"It starts from {origin}." if origin else "For a new run, use another folder."
        warnings.warn(
            f"The run in {directory} goes on with other settings: {listed(changes)}. {rest}",
            stacklevel=2,
        )


@dataclasses.dataclass
class Revision:
    """Marks in a saved state what `CallbackStates.set_state` is to start afresh or to reopen.

    Attributes:
        loss_changed: Whether values of a loss can no longer be compared with the saved ones.
        reopen: Whether to undo every stop.
        epoch: How many epochs are complete.
        changes: The differences found so far, in words.
        changed: The callbacks that are new, or have other arguments.
        dropped: The states that no callback takes, each with the index of its member, if any.
        has_lost_a_stop: Whether a callback that had stopped the training is gone.
        validation_changed: As `loss_changed`, for values on the validation data.
    """

    run: Run
    loss_changed: bool
    reopen: bool
    epoch: int
    changes: list[str] = dataclasses.field(default_factory=list)
    changed: list[object] = dataclasses.field(default_factory=list)
    dropped: list[tuple[int | None, Any]] = dataclasses.field(default_factory=list)
    has_lost_a_stop: bool = False
    validation_changed: bool = False

    def apply(
        self,
        callbacks: CallbackStates,
        states: State,
        member: int | None = None,
        stops: Sequence[bool] = (),
    ) -> bool:
        """Returns whether training goes on, if it had been stopped.

        Args:
            callbacks: The present ones.
            states: The saved ones.
            member: The index of the member that they belong to, if any.
            stops: For each further callback that had stopped it, whether that stop is undone.
        """
        prefix = "" if member is None else f"member {member}'s "
        stoppers, new, kept = [*stops], dict(callbacks), {ABOUT}
        for label, saved_label, callback, state, about in callbacks.match(states):
            saved, now = _arguments(about, state), self.run.configs.get(id(callback), {})
            changes = migrations.changes(saved, now)
            self.changes += [f"{prefix}{label} {change}" for change in changes]
            names = {
                n for n, text in migrations.renamed(saved, now).items() if now.get(n, text) != text
            }
            if isinstance(callback, Resumable) and not callback._can_continue(names, self.epoch):
                continue
            del new[label]
            kept.add(saved_label)
            self.changed += [callback] * bool(changes)
            about["afresh"] = self._is_incomparable(callback, saved, now)
            changed = about["afresh"] or (bool(changes) and _may_wait_longer(callback, saved, now))
            if isinstance(callback, Resumable):
                changed |= callback._revise(state, self.apply)
            if _has_stopped(state, about):
                about["go_on"] = "anew" if self.reopen else changed
                stoppers.append(changed)
        for label in [label for label in states if label not in kept]:
            state, about = states.pop(label), states[ABOUT].get(label, {})
            self.dropped.append((member, state))
            if _has_stopped(state, about):
                stoppers.append(True)
                self.has_lost_a_stop = True
            if not migrations.only_watched(label, about):
                self.changes.append(f"{prefix}{label} was removed")
        self.changed += new.values()
        added = [label for label, callback in new.items() if not only_watches(callback)]
        self.changes += [f"{prefix}{label} was added" for label in added]
        return self.reopen or (any(stoppers) and all(stoppers))

    def show_raw_weights(self, state: State) -> None:
        """Puts the raw weights in `state` wherever it holds those of a dropped average."""
        model, raw = self.run.model, dict[int, Any]()
        for member, own in self.dropped:
            if averages.is_average(own):
                owner = model if member is None else model.members[member]
                pairs = averages.raw(migrations.places_of_averaged(own, owner), owner)
                raw |= {id(weight): value for weight, value in pairs}
        saved = zip(model.variables, state["model"], strict=True)
        state["model"] = [raw.get(id(variable), value) for variable, value in saved]

    def _is_incomparable(self, callback: object, saved: State, now: State) -> bool:
        monitor = getattr(callback, "monitor", None)
        if not isinstance(monitor, str) or "monitor" not in saved:
            return False
        if saved["monitor"] != now.get("monitor") or (self.loss_changed and "loss" in monitor):
            return True
        if self.validation_changed and monitor.startswith("val_"):
            return True
        modes = {str(each.get("mode")).strip("'") for each in (saved, now)}
        if len(modes) > 1 and "auto" in modes:
            higher = direction.is_better_when_higher(monitor, self.run.model)
            modes = modes - {"auto"} | {{True: "max", False: "min", None: "auto"}[higher]}
        return len(modes) > 1


def _has_stopped(state: Any, about: State) -> bool:
    return bool(about.get("stopped") or (isinstance(state, dict) and state.get("stopped_epoch")))


def _may_wait_longer(callback: object, saved: State, now: State) -> bool:
    """Whether changed arguments undo a stop. Of a user's callback that cannot be told."""
    if _walk.is_users(callback):
        return True
    patiences = [name for name in saved.keys() & now.keys() if "patience" in name]
    return any(float(now[name]) > float(saved[name]) for name in patiences)


def _arguments(about: State, state: Any) -> settings.Settings:
    """A callback's saved arguments. One that it also keeps in its state is only a first value."""
    saved = migrations.callback_arguments(about)
    kept = state if isinstance(state, dict) else ()
    return {name: text for name, text in saved.items() if name.split()[0] not in kept}
