"""What a change of settings means for the saved state of the callbacks."""

import dataclasses

import keras

from kerasx._types import State
from kerasx.control import direction
from kerasx.state import settings
from kerasx.state.callbacks import CallbackStates, Resumable


@dataclasses.dataclass
class Revision:
    """Marks in a saved state what `CallbackStates.set_state` is to start afresh or to reopen.

    Attributes:
        loss_changed: Whether values of a loss can no longer be compared with the saved ones.
        reopen: Whether to undo every stop.
        changes: The differences found so far, in words.
    """

    model: keras.Model
    loss_changed: bool
    reopen: bool
    changes: list[str] = dataclasses.field(default_factory=list)

    def apply(self, callbacks: CallbackStates, states: State, prefix: str = "") -> bool:
        """Returns whether training goes on, if it had been stopped."""
        stoppers = []
        for label, callback, state, about in callbacks.match(states):
            saved, now = callbacks.comparable(label, about)
            changes = settings.changes(saved, now)
            self.changes += [f"{prefix}{label} {change}" for change in changes]
            about["afresh"] = self._is_incomparable(callback, saved, now)
            changed = bool(changes or about["afresh"])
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
            higher = direction.is_better_when_higher(monitor, self.model)
            modes = modes - {"auto"} | {{True: "max", False: "min", None: "auto"}[higher]}
        return len(modes) > 1
