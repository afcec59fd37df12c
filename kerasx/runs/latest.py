"""The small file that holds what has happened since a run's last complete checkpoint.

It is JSON with these keys, and is deleted when a run ends with everything saved:

- "version", and "checkpoint": the file name of the checkpoint that it continues, or None.
- "job", "status", "time": the token of the call of `fit`, its status, and the time of the write.
- "history", "events": their items from the indices "history_from" and "events_from" on.
- "lasting": the indices of the events that the next job keeps.
- "about": the run's settings, until the job's first checkpoint.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any

from kerasx._util import _variables
from kerasx._util._types import State
from kerasx.runs.stores import Store

NAME = "latest.json"
VERSION = 1
# The seconds between two writes of a run with no news, and the least between two of the thread's.
HEARTBEAT, _PAUSE = 30.0, 1.0
# The seconds without a write after which a run that holds no lock counts as dead.
SILENCE = 6 * HEARTBEAT
# What a checkpoint says of its run, and the file says too until the job has written one.
DESCRIBED = ("settings", "start", "details", "last_epoch", "owner")
_KINDS: State = {"job": str, "status": str, "time": int | float, "about": dict}
_KINDS |= dict.fromkeys(("history", "events", "lasting"), list)
_KINDS |= dict.fromkeys(("history_from", "events_from"), int) | {"checkpoint": str | None}


def read(store: Store) -> State | None:
    """The file's content. None if it is missing, damaged, or of a later version."""
    notes = store.read_notes(NAME)
    if notes.get("version") != VERSION:
        return None
    if not all(key in notes and isinstance(notes[key], kind) for key, kind in _KINDS.items()):
        return None
    rows, events = notes["history"], notes["events"]
    is_whole = all(_has_form(row, int, dict) for row in rows)
    return notes if is_whole and all(_has_form(e, str, int, int, str) for e in events) else None


def follows(notes: State, name: str | None, state: State) -> bool:
    """Whether `notes` continue the checkpoint `name`, which is None in a folder without one.

    They may have been written just before it. They do not if the job that wrote them started from
    a checkpoint that is gone, or if a job that left no notes has run since.
    """
    is_related = notes["checkpoint"] == name or notes["job"] == state.get("job")
    return is_related and all(
        notes[f"{key}_from"] <= len(state.get(key, ())) for key in ("history", "events")
    )


def beyond(notes: State, key: str, state: State) -> list[Any]:
    """The items of "history" or "events" that the checkpoint `state` does not hold yet."""
    return list(notes[key][len(state.get(key, ())) - notes[f"{key}_from"] :])


def _has_form(item: object, *kinds: type) -> bool:
    return isinstance(item, list) and tuple(map(type, item)) == kinds


class Writer:
    """Keeps the file up to date. A run can do without it, so a failed write ends nothing.

    A thread writes what is not urgent, and repeats the last write as a heartbeat.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._content: Callable[[], State] = dict
        self._has_news, self._is_closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="kerasx-latest", daemon=True)

    def post(self, content: Callable[[], State], at_once: bool) -> None:
        """Writes `content()`, now or soon. The thread skips all but the last that it is given."""
        self._content = content
        if at_once:
            self._write()
        else:
            self._has_news.set()
        if self._thread.ident is None:
            self._thread.start()

    def close(self, content: Callable[[], State] | None) -> None:
        """Ends the thread, and writes the last content. With None it deletes the file."""
        self._is_closed.set()
        self._has_news.set()
        if self._thread.ident is not None:
            self._thread.join()
        if content is not None:
            self._content = content
            self._write()
        else:
            with contextlib.suppress(OSError):
                self._store.delete(NAME)

    def _serve(self) -> None:
        while not self._is_closed.is_set():
            self._has_news.wait(HEARTBEAT)
            self._has_news.clear()
            if not self._is_closed.is_set():
                self._write()
                self._is_closed.wait(_PAUSE)

    def _write(self) -> None:
        # If the store fails or another run has taken over, the next checkpoint raises that.
        with self._lock, contextlib.suppress(Exception):
            notes = {"version": VERSION, "time": time.time()} | self._content()
            text = json.dumps(notes, skipkeys=True, default=plain)
            self._store.write_quickly(NAME, text.encode())


def plain(value: Any) -> Any:
    """A logged value as Python's numbers and text, in lists and dicts."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes | complex) or not hasattr(value, "shape"):
        return str(value)
    return plain(_variables.as_array(value).tolist())
