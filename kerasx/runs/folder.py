"""The folder that `Resume` keeps. docs/resume-format.md describes the format."""

import contextlib
import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kerasx._util import _files, _paths
from kerasx._util._secrets import hidden
from kerasx._util._types import State, Variables
from kerasx.backends.cluster import Workers
from kerasx.runs import saves, shards, stores
from kerasx.runs.owners import Owner
from kerasx.runs.saves import Draft

MEMBER = "member-"
_NEW_RUN = "new-run.json"
_SAVE = re.compile(r"epoch-(\d{6,})(?:-step-(\d{6,}))?\.zip")
_SHARED = re.compile(r"shared-[0-9a-f]{16}\.zip")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, NotImplementedError, OSError)
_DAMAGE_OR_NONSENSE = (*_DAMAGE, AttributeError, RuntimeError, TypeError, ValueError)


class Folder:
    """The checkpoints of one run, each named after the epochs and further batches that are done."""

    def __init__(self, path: str) -> None:
        self.store = stores.at(path)
        self._places, self._needs = saves.Places(), dict[str, set[str]]()
        self._writing: Future[None] | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """The context in which to write. It ends only once the last checkpoint is whole."""
        with self.store.claimed():
            for name in self.store.names():
                whole = name.removeprefix(_files.PARTIAL)
                if whole != name and (_SAVE.fullmatch(whole) or _SHARED.fullmatch(whole)):
                    self.store.delete(name)
            try:
                yield
            finally:
                self.wait()

    def saves(self) -> list[str]:
        """The file names of the checkpoints, newest first."""
        return _saves(self.store.names())

    def has_members(self) -> bool:
        return stores.LOCK in stores.at(self.store.join(f"{MEMBER}0")).names()

    def seeds(self) -> dict[str, int]:
        """The default seeds of the saved run, by what they are for. Empty if there is no run."""
        for name in self.saves():
            with contextlib.suppress(*_DAMAGE_OR_NONSENSE):  # `read_newest` reports it.
                return saves.seeds(self.store, name)
        return {}

    def note_new_run(self, owner: Owner, settings: dict[str, str]) -> None:
        """Keeps the run's owner until a checkpoint does, so that a restart knows its files."""
        if not self.saves():
            with self.store.writing(_NEW_RUN) as file:
                file.write(json.dumps({"owner": owner, "settings": settings}).encode())

    def new_run(self, settings: dict[str, str]) -> Owner | None:
        """The owner of a run with these settings that was killed before its first checkpoint."""
        noted = json.loads(self.store.read(_NEW_RUN) or "{}")
        return Owner(*noted["owner"]) if noted.get("settings") == settings else None

    def write(
        self, state: State, frozen: Variables, keep: int, background: bool, workers: Workers
    ) -> None:
        """Adds a checkpoint, then deletes the oldest. Other workers add only their shards."""
        self.wait()  # So that there is one copy of the state at most.
        step = "" if state["batches"] is None else f"-step-{state['batches']:06d}"
        name = f"epoch-{state['epochs']:06d}{step}.zip"
        draft = Draft(state, frozen, copy=background and workers.is_chief)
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

    def read_newest(self) -> State | None:
        """The newest state that can be read whole, or None if nothing was ever saved."""
        names, damaged = self.store.names(), list[str]()
        for name in _saves(names):
            path = hidden(self.store.join(name))
            try:
                state, self._places = saves.read(self.store, name, _shared(names))
            except saves.NewerFormat:
                raise
            except _DAMAGE_OR_NONSENSE as error:
                damaged.append(f"{path} ({type(error).__name__}: {error})")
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
            self._places = draft.write(self.store, name, saves.Places(there, self._places.own))
            self._needs[name] = {*self._places.shared.values(), *draft.shard_folders}
            self._prune({*names, name}, name, keep)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not save the run to {hidden(self.store.join(name))}: "
                f"{error.strerror or error}. Earlier saves are intact: fix the cause and run again",
            ) from error

    def _prune(self, names: set[str], newest: str, keep: int) -> None:
        # Any later checkpoint was skipped as damaged, and must not displace good ones.
        found = _saves(list(names))
        kept = found[: found.index(newest) + keep]
        for name in [*found[len(kept) :], *names & {_NEW_RUN}]:
            self.store.delete(name)
        # No shared file is deleted while an unreadable checkpoint might need it.
        with contextlib.suppress(*_DAMAGE_OR_NONSENSE):
            self._needs = {
                name: self._needs[name] if name in self._needs else saves.needs(self.store, name)
                for name in kept
            }
            for name in set(_shared(list(names))).difference(*self._needs.values()):
                self.store.delete(name)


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
