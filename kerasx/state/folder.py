"""The folder that `Resume` keeps. docs/resume.md describes the format."""

import contextlib
import json
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import keras
import ml_dtypes
import numpy as np

from kerasx import _files, _paths, _variables
from kerasx._types import Arguments, State
from kerasx.state.callbacks import ABOUT

VERSION = 1
MEMBER = "member-"
_SAVE = re.compile(r"epoch-(\d{6,})\.zip")
_ARRAY = "__array__"
# The parts of the inventory that stand together under "variables".
_VARIABLES = ("model", "optimizers", "global_seed")
_REQUIRED = {"epochs": int, "stopped": int, "history": list} | dict.fromkeys(
    ("identity", "settings", "callbacks"), dict
)
# One piece is written while the checksum of the next is taken.
_PIECE = 2**22
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, NotImplementedError, OSError)
_DAMAGE_OR_NONSENSE = (*_DAMAGE, RuntimeError, TypeError, ValueError)


class Folder:
    """Saves of one run, each a zip file named after the number of epochs complete."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)

    @property
    def journal(self) -> Path:
        return self.path / "appended-rows.json"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock of a process that is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        # A marker file in place of a lock would outlive a killed run, and keep out the next.
        how: Arguments = {"timeout": 0, "thread_local": False, "fallback_to_soft": False}
        lock = filelock.FileLock(self.path / "kerasx.lock", **how)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(
                f"Another run is using the folder {self.path}. Give each run a folder of its own."
            ) from None
        except OSError as error:
            if error.errno not in _files.UNSUPPORTED:
                raise
            warnings.warn(
                f"The file system of {self.path} has no locks, so kerasx cannot tell whether "
                "another run is using the folder.",
                stacklevel=2,
            )
        try:
            for partial in self.path.glob(f"{_files.PARTIAL}epoch-*.zip"):
                partial.unlink()
            yield
        finally:
            lock.release()

    def saves(self) -> dict[int, Path]:
        """The saves by their number of epochs, newest first."""
        matches = [(_SAVE.fullmatch(path.name), path) for path in self.path.glob("epoch-*.zip")]
        return dict(sorted(((int(m[1]), path) for m, path in matches if m), reverse=True))

    def write(self, epochs: int, state: State, keep: int) -> None:
        """Adds a save, and only then deletes the oldest."""
        path = self.path / f"epoch-{epochs:06d}.zip"
        state = dict(state)
        state["variables"] = {name: state.pop(name) for name in _VARIABLES}
        try:
            with (
                _files.replacing(path) as partial,
                _files.writing_behind(partial) as file,
                zipfile.ZipFile(file, "w") as archive,
            ):
                content = {"version": VERSION, "state": encode(state, archive)}
                archive.writestr("state.json", json.dumps(content))
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not save the run to {path}: {error.strerror or error}. "
                "Earlier saves are intact: mend the cause and run again",
            ) from error
        # Any later save is a damaged one that was passed over, and must not displace good ones.
        for old in [path for count, path in self.saves().items() if count <= epochs][keep:]:
            old.unlink()

    def read_newest(self) -> State | None:
        """The newest state that can be read whole, or None if nothing was ever saved."""
        damaged = []
        for path in self.saves().values():
            try:
                with zipfile.ZipFile(path) as archive:
                    content = json.loads(archive.read("state.json"))
                    version = content["version"]
                    known = version <= VERSION
                    state = _with_todays_parts(_decode(content["state"], archive)) if known else {}
            except _DAMAGE_OR_NONSENSE as error:
                damaged.append(f"{path} ({type(error).__name__}: {error})")
                continue
            if not known:
                raise ValueError(
                    f"{path} has format version {version}, and this kerasx reads up to version "
                    f"{VERSION}. Upgrade kerasx."
                )
            if damaged:
                message = (
                    f"Resuming from {path}, since later saves are damaged: {'; '.join(damaged)}"
                )
                warnings.warn(message, stacklevel=2)
            return state
        if damaged:
            raise ValueError(
                f"No save in {self.path} can be read: {'; '.join(damaged)}. "
                "To start over, delete them or name another folder."
            )
        return None


def _with_todays_parts(state: State) -> State:
    """Raises if `state` is not a whole one."""
    if lacking := [key for key, kind in _REQUIRED.items() if not isinstance(state[key], kind)]:
        raise TypeError(f"it has no proper {', '.join(lacking)}")
    state |= {name: list(state["variables"][name]) for name in _VARIABLES}
    # The first release kept the callbacks' settings among the others, under their labels.
    if ABOUT not in state["callbacks"]:
        about: State = {label: {"settings": {}} for label in state["callbacks"]}
        state["callbacks"][ABOUT] = about
        for key, value in state["settings"].items():
            label, _, name = key.rpartition(" ")
            if label in about:
                about[label]["settings"][name] = value
    return state


def encode(value: Any, archive: zipfile.ZipFile | None) -> Any:
    """`value` as JSON, with each array written to `archive` at once, so that none piles up."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [encode(item, archive) for item in value]
    if isinstance(value, Mapping) and all(isinstance(k, str) and k != _ARRAY for k in value):
        return {key: encode(item, archive) for key, item in value.items()}
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    if not (is_array or isinstance(value, keras.Variable) or keras.ops.is_tensor(value)):
        raise TypeError(
            "A state may hold None, numbers, text, arrays, variables, lists, and dicts with text "
            f"keys. Received: {value!r:.200}"
        )
    if archive is None:
        return None
    array = value if is_array else _variables.to_numpy(value)
    name = f"arrays/{len(archive.filelist)}"
    dtype = array.dtype.str if array.dtype.kind in "SU" else array.dtype.name
    if array.dtype.hasobject:  # The text that a string variable holds.
        array = array.astype(bytes)
        dtype = array.dtype.str
    with archive.open(name, "w", force_zip64=True) as entry:
        content = _variables.to_bytes(array)
        for start in range(0, len(content), _PIECE):
            entry.write(content[start : start + _PIECE])
    return {_ARRAY: name, "dtype": dtype, "shape": list(array.shape)}


def storable(logs: State) -> State:
    """The logs as they can be saved. An odd value must not end a long run."""

    def plain(value: Any) -> Any:
        try:
            encode(value, None)
        except TypeError:
            return repr(value)
        return value

    return {name: plain(value) for name, value in logs.items()}


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY not in value:
        return {key: _decode(item, archive) for key, item in value.items()}
    dtype = getattr(ml_dtypes, value["dtype"], value["dtype"])
    return np.frombuffer(archive.read(value[_ARRAY]), dtype).reshape(value["shape"]).copy()


def choose_directory(given: Any) -> str:
    """Checks the `directory` of `Resume`."""
    directory = _paths.local("directory", given)
    written = os.fspath(given)
    # The first release took `~` for the name of a folder, and its runs must go on.
    if written != directory and _has_saves(written) and not _has_saves(directory):
        warnings.warn(
            f"The run goes on in {os.path.abspath(written)}, where it was saved. Move that folder "
            f"to {directory}, which is what {written} means.",
            stacklevel=3,
        )
        return os.path.abspath(written)
    if _paths.fields(directory):
        warnings.warn(
            f"A run has one folder, so the fields in {directory} are not filled in.", stacklevel=3
        )
    return directory


def _has_saves(directory: str) -> bool:
    return any(Folder(os.path.join(directory, part)).saves() for part in ("", f"{MEMBER}0"))
