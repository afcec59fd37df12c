"""One consistent view of a folder that a run may be writing to. It changes nothing there."""

import contextlib
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from kerasx._util import _constants
from kerasx._util._secrets import hidden
from kerasx._util._types import State, T
from kerasx.runs import latest, saves
from kerasx.runs.encoding import Damaged
from kerasx.runs.folder import Folder


class View(NamedTuple):
    """What a folder holds.

    Attributes:
        state: The newest checkpoint, or `{}`. Its arrays can be read only while it is in `look`.
        notes: The content of `latest.json`, if it continues that checkpoint.
        names: The file names of that checkpoint and of the older ones, newest first.
        is_live: Whether a job is running in the folder.
    """

    state: State
    notes: State | None
    names: list[str]
    is_live: bool

    @property
    def about(self) -> State:
        """What the latest job says of the run, under the keys of a checkpoint."""
        return self.state | (self.notes["about"] if self._is_ahead() and self.notes else {})

    def items(self, key: str) -> list[Any]:
        """All of the "history" or the "events"."""
        later = latest.beyond(self.notes, key, self.state) if self.notes else []
        return [*_constants.loaded(self.state.get(key, [])), *later]

    def status(self) -> str:
        state = self.state
        if self.is_live:
            return "running"
        if state and not self._is_ahead():
            if state["stopped"]:
                return "stopped"
            if state["batches"] is None and state["epochs"] >= state.get("last_epoch", 1e300):
                return "finished"
        if self.notes is not None:
            return "paused" if self.notes["status"] == "paused" else "interrupted"
        is_paused = [event[0] for event in state.get("events", [])[-1:]] == ["paused"]
        return "paused" if is_paused else "interrupted"

    def _is_ahead(self) -> bool:
        """Whether the latest job has yet to write a checkpoint."""
        return self.notes is not None and self.notes["job"] != self.state.get("job")


def look(folder: Folder, read: Callable[[View], T]) -> T:
    """The result of `read`, which is called again if the run deletes a checkpoint under it."""
    store, damaged = folder.store, dict[str, str]()
    while True:
        # In this order, the notes are never ahead of the listing by a checkpoint.
        was_locked, notes = store.is_locked(), latest.read(store)
        names = [name for name in folder.saves() if name not in damaged]
        if damaged and not names:
            raise ValueError(f"No save in {store.shown} can be read: {_listed(damaged)}.")
        newest = names[0] if names else None
        try:
            with contextlib.ExitStack() as stack:
                state = stack.enter_context(saves.browsing(store, newest)) if newest else {}
                if notes is None or not latest.follows(notes, newest, state):
                    notes = latest.read(store)  # A job may have begun since.
                is_live = _has_heartbeat(notes) if was_locked is None else was_locked
                is_live = is_live or bool(store.is_locked())
                if notes is not None and not latest.follows(notes, newest, state):
                    notes = None
                result = read(View(state, notes, names, is_live))
        except (Damaged, FileNotFoundError) as error:
            if newest is None:
                raise
            if newest in folder.saves():
                damaged[newest] = hidden(str(error))
            continue
        if damaged:
            warnings.warn(
                f"Reading {hidden(store.join(names[0]))}, since later checkpoints are damaged: "
                + _listed(damaged),
                stacklevel=3,
            )
        return result


def _has_heartbeat(notes: State | None) -> bool:
    if notes is None or notes["status"] != "running":
        return False
    return bool(time.time() - notes["time"] < latest.SILENCE)


def _listed(damaged: dict[str, str]) -> str:
    return "; ".join(f"{name}: {error}" for name, error in damaged.items())
