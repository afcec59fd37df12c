"""The `start_from` of `Resume`: another run's folder or checkpoint, which is only read."""

import os
from collections.abc import Iterable
from typing import Any

import keras

from kerasx._util import _checks, _paths
from kerasx._util._secrets import hidden
from kerasx._util._types import State
from kerasx.runs import viewing
from kerasx.runs.callbacks import ABOUT, Resumable
from kerasx.runs.folder import MEMBER, Folder, name_of, split
from kerasx.runs.viewing import View

_ATTEMPTS = 3
_PATH_ARGUMENTS = ("directory", "filename", "filepath", "log_dir")


def checked(start_from: object, directory: str) -> str:
    path = _paths.anywhere("start_from", start_from)
    if _paths.real(split(path)[0]) == _paths.real(directory):
        rule = "from another folder than `directory`, whose own checkpoints would come first"
        _checks.refuse("start_from", rule, path)
    return path


def of_member(start_from: str, index: int) -> str | None:
    """Where one member of `fit_sequentially` starts. None if the other run had not come to it."""
    if not (folder := Folder(start_from)).has_members():
        _checks.refuse("start_from", "the folder of a run of `fit_sequentially`", start_from)
    own = folder.store.join(f"{MEMBER}{index}")
    return own if Folder(own).saves() else None


def seeds(start_from: str) -> dict[str, int]:
    path, name = split(start_from)
    return folder.seeds(name) if (folder := Folder(path)).saves() else {}


def read(start_from: str) -> tuple[State, str]:
    """The state to start from, and its checkpoint's path as messages show it."""
    path, name = split(start_from)
    folder = Folder(path)
    for left in reversed(range(_ATTEMPTS)):
        try:
            if (state := folder.read_newest(name)) is None:
                break
            return state, hidden(folder.store.join(name_of(state)))
        except FileNotFoundError:  # The other run is alive, and has deleted it since.
            if not left:
                raise
    has = f", such as {', '.join(names[:3])}" if (names := folder.saves()) else ""
    _checks.refuse(
        "start_from", f"the folder of a run of `fit`, or a checkpoint in one{has}", start_from
    )


def refuse_writers(start_from: str, directory: str, state: State, callbacks: Iterable[Any]) -> None:
    """Refuses callbacks that would write in the other run's folder, or replace its checkpoints."""
    source, about = split(start_from)[0], state["callbacks"][ABOUT]
    # Unlike kerasx's callbacks, this one cannot tell whose file it replaces.
    stock = [own for label, own in about.items() if label.startswith("keras.ModelCheckpoint")]
    taken = [own["settings"].get("filepath") for own in stock]
    for callback in callbacks:
        if isinstance(callback, Resumable):
            refuse_writers(start_from, directory, state, callback._nested_callbacks())
        for name in _PATH_ARGUMENTS if _is_writer(callback) else ():
            if not isinstance(path := getattr(callback, name, None), str | os.PathLike):
                continue
            is_inside = _is_inside(path := os.fspath(path), source)
            if repr(path) in taken or (is_inside and not _is_inside(path, directory)):
                rule = f"no path of the run of `start_from`, for {type(callback).__name__}"
                _checks.refuse(name, rule, path)


def has_members_left(folder: str, index: int) -> bool:
    """Whether a run of `fit_sequentially` has begun a later member, and not finished it."""
    store = Folder(folder).store
    numbers = [name.removeprefix(MEMBER) for name in store.names() if name.startswith(MEMBER)]
    later = [Folder(store.join(MEMBER + n)) for n in numbers if n.isdigit() and int(n) > index]
    return any(viewing.look(own, View.status) not in ("finished", "stopped") for own in later)


def _is_writer(callback: object) -> bool:
    stock = keras.callbacks.CSVLogger, keras.callbacks.ModelCheckpoint, keras.callbacks.TensorBoard
    return isinstance(callback, (Resumable, *stock))


def _is_inside(path: str, folder: str) -> bool:
    return _paths.join(_paths.real(path), "").startswith(_paths.join(_paths.real(folder), ""))
