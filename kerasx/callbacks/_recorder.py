"""What `Resume` writes down so that a run can be read: in checkpoints, and between them."""

import contextlib
import functools
import os
import re
import secrets
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kerasx._util import _optimizers, _paths
from kerasx._util._secrets import hidden
from kerasx._util._types import State
from kerasx.loop import signals
from kerasx.loop.run import Run
from kerasx.runs import direction, environment, latest
from kerasx.runs.callbacks import ABOUT
from kerasx.runs.folder import Folder, name_of
from kerasx.runs.stores import RemoteStore

# With more rows and events than this to write, training does not wait for the write.
_MOST_AT_ONCE = 200
_LONGEST_ERROR = 500


class _Mark(NamedTuple):
    """A checkpoint's file name, or None for the start of the run, and how much it holds."""

    name: str | None = None
    rows: int = 0
    events: int = 0


class Recorder:
    """Records one job: one call of `fit` in a run that may take many.

    Most events are about the training, so a job that repeats steps records them again. Those about
    the job itself, such as how it ended, are *lasting*: the next job takes them over.
    """

    def __init__(self, run: Run, folder: Folder, background: bool) -> None:
        self._run, self._folder = run, folder
        self._may_wait = not (background and isinstance(folder.store, RemoteStore))
        self._job = secrets.token_hex(8)
        self._writer: latest.Writer | None = None
        self._complete = self._written = _Mark()
        self._drafts: dict[str, _Mark] = {}
        self._lasting: list[int] = []  # Indices of events.
        self._about: State = {}
        self._directions: dict[str, bool | None] = {}
        self._posted, self._posted_in_epoch, self._step = (0, 0), False, 0
        self._outer_error = sys.exception()

    def resume(
        self, state: State | None, extra: Iterable[tuple[str, str]] = (), origin: str | None = None
    ) -> None:
        """Records the start of a job that has epochs to train, once the run is restored.

        Args:
            state: The checkpoint, or None for a new run.
            extra: The kinds and messages of events that follow "resumed".
            origin: Where `state` is from, if that is not this folder.
        """
        run, own = self._run, state if state is not None and origin is None else {}
        name = name_of(own) if own else None
        if own:
            self._complete = self._written = _Mark(name, len(run.history), len(run.events))
        notes = latest.read(self._folder.store) if run.is_chief else None
        repeated = 0
        if notes is not None and latest.follows(notes, name, own):
            repeated = max(notes["history_from"] + len(notes["history"]) - len(run.history), 0)
            restored = len((state or {}).get("events", ()))
            for index, event in enumerate(notes["events"], notes["events_from"]):
                if index in notes["lasting"] and index >= restored:
                    self._lasting.append(len(run.events))
                    run.events.append(event)
        if state is not None:
            again = f", and repeats {repeated} epoch{'s' * (repeated > 1)}" * bool(repeated)
            self._lasting.append(len(run.events))
            run.record("resumed", f"The run continues from {origin or name}{again}.")
        for kind, message in extra:
            run.record(kind, message)

    def start(self, about: State) -> None:
        """Begins to write, once the folder is claimed. `about` is what a checkpoint says of it."""
        run = self._run
        if run.is_chief and run.has_epochs_left:
            self._about = {key: about[key] for key in latest.DESCRIBED if key in about}
            self._about["shapes"] = [list(weight.shape) for weight in run.model.weights]
            self._about["callbacks"] = {ABOUT: run.states.arguments()}
            self._step, self._writer = run.count_updates(), latest.Writer(self._folder.store)
            self._post(at_once=True)

    def describe(self, state: State) -> State:
        """What to add to `state`, which is about to become a checkpoint."""
        run, name = self._run, name_of(state)
        self._drafts[name] = _Mark(name, len(run.history), len(run.events))
        self._step = run.count_updates()
        facts = {"step": self._step, "time": time.time(), "job": self._job}
        return facts | self._context()

    def note_write(self, name: str) -> None:
        """Is told of each checkpoint as its write begins, and so that the last one is complete."""
        self._note_complete()
        self._written, self._drafts = self._drafts.get(name, self._written), {}

    def update(self, in_epoch: bool = False) -> None:
        """Writes what is new. Of the news inside an epoch, training waits only for the first."""
        run, base = self._run, self._complete
        if self._writer is None or self._posted == (len(run.history), len(run.events)):
            return
        is_small = len(run.history) - base.rows + len(run.events) - base.events <= _MOST_AT_ONCE
        self._post(self._may_wait and is_small and not (in_epoch and self._posted_in_epoch))
        self._posted_in_epoch = in_epoch

    def end(self, _: object, error: BaseException | None, __: object) -> None:
        """Records how the job has ended. It is an exit callback, after the last checkpoint."""
        if self._writer is None:
            return
        run, error = self._run, error or sys.exception()
        status = "paused" if run.is_paused else "ended"
        if run.is_paused:
            self._lasting += [i for i, e in enumerate(run.events) if e[0] == "paused"][-1:]
        if error is not None and error is not self._outer_error:
            status = "interrupted"
            with contextlib.suppress(Exception):  # On JAX, a step cut short leaves no counter.
                self._step = run.count_updates()
            kind, message = _ending(error)
            self._lasting.append(len(run.events))
            run.events.append((kind, run.epoch, self._step, hidden(message)))
        with contextlib.suppress(OSError):
            if self._written.name in self._folder.saves():
                self._note_complete()
        is_saved = self._complete[1:] == (len(run.history), len(run.events))
        self._writer.close(None if status == "ended" and is_saved else self._content(status))

    def _note_complete(self) -> None:
        if self._complete is not self._written:  # It is this job's, and says all that is known.
            self._complete, self._about = self._written, {}

    def _post(self, at_once: bool) -> None:
        assert self._writer is not None
        self._posted = len(self._run.history), len(self._run.events)
        self._writer.post(self._content("running"), at_once)

    def _content(self, status: str) -> Callable[[], State]:
        """Gives the file's content as of now. Both lists only grow, so it copies nothing yet."""
        run, base = self._run, self._complete
        notes: State = {"job": self._job, "status": status, "checkpoint": base.name}
        notes |= {"lasting": [index for index in self._lasting if index >= base.events]}
        notes |= {"about": self._about | self._context() if self._about else {}}
        parts = {"history": (run.history, base.rows), "events": (run.events, base.events)}
        return functools.partial(_with_tails, notes, {k: (*p, len(p[0])) for k, p in parts.items()})

    def _context(self) -> State:
        """What a reader cannot tell without the script and the model."""
        run = self._run
        for name in run.history[-1][1].keys() - self._directions.keys() if run.history else ():
            self._directions[name] = direction.of_run(str(name), run.model, run.callbacks)
        higher = {name: value for name, value in self._directions.items() if value is not None}
        return self._surroundings | {"higher_is_better": dict(sorted(higher.items()))}

    @functools.cached_property
    def _surroundings(self) -> State:
        paths = {"directory": hidden(_paths.real(self._folder.store.path))}
        with contextlib.suppress(OSError):  # It may have been deleted.
            paths["working_directory"] = os.getcwd()
        names = (type(part).__name__ for part in _optimizers.all_optimizers(self._run.model))
        told = environment.current() | {"optimizer": repr(", ".join(names))}
        return {"environment": told, "paths": paths}


def _with_tails(notes: State, parts: dict[str, tuple[list[object], int, int]]) -> State:
    for key, (items, start, end) in parts.items():
        notes = notes | {key: items[start:end], f"{key}_from": start}
    return notes


def _ending(error: BaseException) -> tuple[str, str]:
    """The kind and message of the event for an error that has ended `fit`."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "The job got Ctrl-C."
    if isinstance(error, SystemExit):
        is_signal = error.code == signals.EXIT_CODE
        return "interrupted", "The job got a signal." if is_signal else f"The job called {error!r}."
    lines = traceback.format_exception_only(error)
    text = re.sub(r"\x1b\[\d*m", "", "".join(lines).strip())  # Keras prints in bold.
    return "failed", hidden(text)[:_LONGEST_ERROR]
