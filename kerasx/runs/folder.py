"""The folder that `Resume` keeps. docs/formats.md describes the format.

A run goes on if one of the JSON files is missing or damaged. Beside `latest.json` they are:

- `new-run.json`: the run's "owner" and "settings", from the first file that a callback writes until
  the first checkpoint.
- `appended-rows.json`: the last 1,000 rows that the run has appended to each CSV file, by its path.
- `pictures.json`: the stamps of the run's last 1,000 sample grids, by the SHA-256 of each.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kerasx._util import _paths, _retries, _urls
from kerasx._util._secrets import hidden
from kerasx._util._types import State
from kerasx.backends.cluster import Workers
from kerasx.runs import saves, shards, stores
from kerasx.runs.encoding import Damaged
from kerasx.runs.owners import Owner
from kerasx.runs.saves import Draft

MEMBER = "member-"
_NEW_RUN = "new-run.json"
_SAVE = re.compile(r"epoch-(\d{6,})(?:-step-(\d{6,}))?\.zip")
_SHARED = re.compile(r"shared-[0-9a-f]{16}\.zip")
_MEMBER = re.compile(rf"{MEMBER}\d+")


class Folder:
    """The checkpoints of one run, each named after the epochs and further batches that are done."""

    def __init__(self, path: str) -> None:
        self.store = stores.at(path)
        self._places, self._needs = saves.Places(), dict[str, set[str]]()
        self._writing: Future[None] | None = None
        self.milestones: Collection[int] = ()  # The epochs whose checkpoints are never deleted.

    def claim(self) -> None:
        """Takes the folder for this run, and deletes what a killed one has left half written."""
        self.store.claim()
        for name in self.store.names():
            whole = name.removeprefix(_urls.PARTIAL)
            if whole != name and (_SAVE.fullmatch(whole) or _SHARED.fullmatch(whole)):
                self.store.delete(name)

    def saves(self) -> list[str]:
        """The file names of the checkpoints, newest first."""
        return _saves(self.store.names())

    def whole_epochs(self) -> list[int]:
        """The epochs after which there is a checkpoint."""
        return [int(m[1]) for m in map(_SAVE.fullmatch, self.saves()) if m and not m[2]]

    def has_members(self) -> bool:
        return any(map(_MEMBER.fullmatch, self.store.names()))

    def seeds(self, only: str | None = None) -> dict[str, int]:
        """The default seeds of the saved run, by what they are for. Empty if there is no run."""
        for name in [only] if only else self.saves():
            with contextlib.suppress(Damaged):  # `read_newest` reports it.
                return saves.seeds(self.store, name)
        return {}

    def note_new_run(self, owner: Owner, settings: dict[str, str]) -> None:
        """Keeps the run's owner until a checkpoint does, so that a restart knows its files."""
        if not self.saves():
            self.store.write_notes(_NEW_RUN, {"owner": owner, "settings": settings})

    def new_run(self, settings: dict[str, str]) -> Owner | None:
        """The owner of a run with these settings that was killed before its first checkpoint."""
        noted = self.store.read_notes(_NEW_RUN)
        return Owner(*noted["owner"]) if noted.get("settings") == settings else None

    def write(self, name: str, draft: Draft, keep: int, background: bool, workers: Workers) -> None:
        """Adds a checkpoint, then deletes the oldest. Other workers add only their shards."""
        self.wait()
        wait_for_shards = draft.write_shards(self.store, workers)

        def finish() -> None:
            wait_for_shards()
            if workers.is_chief:
                self._write(draft, name, keep)

        if background:
            pool = ThreadPoolExecutor(1, "kerasx-save")
            self._writing = pool.submit(finish)
            pool.shutdown(wait=False)
        else:
            finish()

    def wait(self) -> None:
        """Returns when no checkpoint is being written, and raises the error of a failed one."""
        if self._writing is not None:
            self._writing.exception()  # A Ctrl-C here leaves the write to be waited for again.
            writing, self._writing = self._writing, None
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def read_newest(self, only: str | None = None) -> State | None:
        """The newest state that is not damaged, or that of the name `only`. None if none exists."""
        names, damaged = self.store.names(), list[str]()
        for name in (name for name in _saves(names) if only in (None, name)):
            path = hidden(self.store.join(name))
            try:
                state, self._places = saves.read(self.store, name, _shared(names))
            except Damaged as error:
                damaged.append(f"{path}: {error}")
                continue
            if damaged:
                warnings.warn(
                    f"Resuming from {path}, since later checkpoints are damaged: "
                    + "; ".join(damaged),
                    stacklevel=2,
                )
            return state
        if damaged:
            raise ValueError(
                f"No save in {self.store.shown} can be read: {'; '.join(damaged)}. "
                "To start over, delete them or name another folder."
            )
        return None

    def _write(self, draft: Draft, name: str, keep: int) -> None:
        try:
            names = self.store.names()
            there = {entry: file for entry, file in self._places.shared.items() if file in names}
            before = saves.Places(there, self._places.own)
            self._places = _retries.retried(
                "write", self.store.join(name), lambda: draft.write(self.store, name, before)
            )
            self._needs[name] = {*self._places.shared.values(), *draft.shard_folders}
            self._prune({*names, name}, name, keep)
        except OSError as error:
            intact = not isinstance(error, FileNotFoundError)
            advice = ". Earlier saves are intact: fix the cause and run again" * intact
            raise _retries.reworded(
                error, f"{error.strerror or error}{advice}"
            ) from error.__cause__

    def _prune(self, names: set[str], newest: str, keep: int) -> None:
        # Any later checkpoint was skipped as damaged, and must not displace good ones.
        found = _saves(list(names))
        lasting = {name_of({"epochs": epochs, "batches": None}) for epochs in self.milestones}
        end = found.index(newest) + keep
        kept = [*found[:end], *(name for name in found[end:] if name in lasting)]
        for name in [*(name for name in found[end:] if name not in lasting), *names & {_NEW_RUN}]:
            self.store.delete(name)
        # No shared file is deleted while an unreadable checkpoint might need it.
        with contextlib.suppress(Damaged, ValueError):
            self._needs = {
                name: self._needs[name] if name in self._needs else saves.needs(self.store, name)
                for name in kept
            }
            for name in set(_shared(list(names))).difference(*self._needs.values()):
                self.store.delete(name)


def name_of(state: State) -> str:
    """The file name of a checkpoint."""
    step = "" if state["batches"] is None else f"-step-{state['batches']:06d}"
    return f"epoch-{state['epochs']:06d}{step}.zip"


def split(path: str) -> tuple[str, str | None]:
    """The folder of a checkpoint and its name, or for the path of a folder, that and None."""
    folder, name = os.path.split(path)
    return (folder or ".", name) if _SAVE.fullmatch(name) else (path, None)


def _saves(names: list[str]) -> list[str]:
    matches = filter(None, map(_SAVE.fullmatch, names))
    return [m[0] for m in sorted(matches, key=lambda m: (int(m[1]), int(m[2] or -1)), reverse=True)]


def _shared(names: list[str]) -> list[str]:
    return [name for name in names if _SHARED.fullmatch(name) or shards.FOLDER.fullmatch(name)]


def choose_directory(given: Any) -> str:
    """Checks the `directory` of `Resume`."""
    directory = _paths.anywhere("directory", given)
    if _paths.fields(directory):
        warnings.warn(
            f"A run has one folder, so the fields in {hidden(directory)} are not filled in.",
            stacklevel=3,
        )
    return directory
