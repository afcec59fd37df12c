"""What a change of settings means for a saved run."""

import dataclasses
import math
import re
import warnings
from typing import Any

from kerasx._util import _walk
from kerasx._util._types import State
from kerasx.loop import order
from kerasx.loop.run import Run
from kerasx.runs import direction, migrations, settings
from kerasx.runs.callbacks import CallbackStates, Resumable

_MOST_CHANGES = 10


def revise(state: State, run: Run, reopen: bool) -> list[str]:
    """Fits a saved run to the callbacks of `run`, and returns how those have changed."""
    ended = state["stopped"] or state["epochs"] >= state.get("last_epoch", math.inf)
    changed = bool(migrations.changes(state["settings"], settings.of_loss(run.model)))
    revision = _Revision(run, changed, reopen and bool(ended))
    if revision.apply(CallbackStates(order.arrange(run.given)), state["callbacks"]):
        state["stopped"] = False
    return revision.changes


def changed_settings(state: State, run: Run, now: settings.Settings) -> list[str]:
    return migrations.changes(*migrations.comparable_settings(state, now, run.arguments.complete()))


def listed(changes: list[str]) -> str:
    more = [f"and {len(changes) - _MOST_CHANGES} more"] * (len(changes) > _MOST_CHANGES)
    return "; ".join([*changes[:_MOST_CHANGES], *more])


def warn_of_changes(directory: str, changes: list[str]) -> None:
    """For a run that has epochs left to train."""
    if changes:
        rate = any(re.search(r"learning_rate was \d", change) for change in changes)
        warnings.warn(
            f"The run in {directory} goes on with other settings: {listed(changes)}. "
            + "A float learning rate is part of the state, and is restored. " * rate
            + "For a new run, use another folder.",
            stacklevel=2,
        )


@dataclasses.dataclass
class _Revision:
    """Marks in a saved state what `CallbackStates.set_state` is to start afresh or to reopen.

    Attributes:
        loss_changed: Whether values of a loss can no longer be compared with the saved ones.
        reopen: Whether to undo every stop.
        changes: The differences found so far, in words.
    """

    run: Run
    loss_changed: bool
    reopen: bool
    changes: list[str] = dataclasses.field(default_factory=list)

    def apply(self, callbacks: CallbackStates, states: State, prefix: str = "") -> bool:
        """Returns whether training goes on, if it had been stopped."""
        stoppers = []
        for label, callback, state, about in callbacks.match(states):
            saved, now = _arguments(about, state), self.run.configs.get(id(callback), {})
            changes = migrations.changes(saved, now)
            self.changes += [f"{prefix}{label} {change}" for change in changes]
            about["afresh"] = self._is_incomparable(callback, saved, now)
            changed = about["afresh"] or (bool(changes) and _may_wait_longer(callback, saved, now))
            if isinstance(callback, Resumable):
                changed |= callback._revise(state, self.apply)
            if about.get("stopped") or (isinstance(state, dict) and state.get("stopped_epoch")):
                about["go_on"] = "anew" if self.reopen else changed
                stoppers.append(changed)
        return self.reopen or (any(stoppers) and all(stoppers))

    def _is_incomparable(self, callback: object, saved: State, now: State) -> bool:
        monitor = getattr(callback, "monitor", None)
        if not isinstance(monitor, str) or "monitor" not in saved:
            return False
        if saved["monitor"] != now.get("monitor") or (self.loss_changed and "loss" in monitor):
            return True
        modes = {str(each.get("mode")).strip("'") for each in (saved, now)}
        if len(modes) > 1 and "auto" in modes:
            higher = direction.is_better_when_higher(monitor, self.run.model)
            modes = modes - {"auto"} | {{True: "max", False: "min", None: "auto"}[higher]}
        return len(modes) > 1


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
