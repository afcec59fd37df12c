"""A run in words, as `python -m kerasx show` prints it."""

import collections
import datetime
import os
import re
from collections.abc import Sequence

from kerasx._util._text import printable, table
from kerasx.runs.comparing import epochs_done, scores
from kerasx.runs.loading import Event, SavedRun
from kerasx.runs.settings import shown

# Of a run with more events than the first, only the latest of each kind are listed.
_MOST_EVENTS, _MOST_OF_A_KIND = 50, 10
_MAIN_SETTING = re.compile(
    r"--.*|backend|\w+ version|callbacks|epochs|loss|optimizer( \d+ learning_rate)?"
    r"|(the data's )?batch_size|the global seed"
)


def report(run: SavedRun, is_complete: bool = False) -> str:
    """Unless it `is_complete`, it leaves out most settings, and repeats of frequent events."""
    asked = f" of {run.settings['epochs']}" if "epochs" in run.settings else ""
    done = f"epoch {epochs_done(run)}{asked}"
    lines = [f"{printable(run.name)}: {run.status} after {done}"]
    lines += [
        f"Member {i}: {m.status} after epoch {epochs_done(m)}" for i, m in run.members.items()
    ]
    lines += [f"Last written at {_time(run.updated)}"] * (run.updated is not None)
    values = [
        (name, s.last, s.best, None if s.best_epoch is None else s.best_epoch + 1)
        for name, s in scores(run).items()
    ]
    listed = run.events if is_complete else _latest(run.events)
    events = [(event.epoch + 1, event.step, event.kind, event.message) for event in listed]
    files = [(os.path.basename(c.path), c.step, _time(c.time)) for c in run.checkpoints]
    settings = [
        (shown(name), str(value))
        for name, value in run.settings.items()
        if is_complete or (value is not None and _MAIN_SETTING.fullmatch(name))
    ]
    tables: dict[tuple[str, ...], Sequence[Sequence[object]]] = {
        ("metric", "last", "best", "in epoch"): values,
        ("epoch", "step", "event", ""): events,
        ("checkpoint", "step", "written at"): files,
        ("setting", "value"): settings,
    }
    parts = ["\n".join(lines), *(table([head, *rows]) for head, rows in tables.items() if rows)]
    more = {"events": len(run.events) - len(events), "settings": len(run.settings) - len(settings)}
    if left_out := " and ".join(f"{count} more {noun}" for noun, count in more.items() if count):
        parts.append(f"--all shows {left_out}.")
    return "\n\n".join(parts)


def _latest(events: Sequence[Event]) -> Sequence[Event]:
    if len(events) <= _MOST_EVENTS:
        return events
    left, kept = collections.Counter(event.kind for event in events), []
    for event in events:
        kept += [event] * (left[event.kind] <= _MOST_OF_A_KIND)
        left[event.kind] -= 1
    return kept


def _time(moment: datetime.datetime | None) -> str | None:
    return None if moment is None else f"{moment:%Y-%m-%d %H:%M:%S %Z}"
