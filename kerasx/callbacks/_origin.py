"""The `start_from` of `Resume`: another run's folder or checkpoint, which is only read."""

import os
from collections.abc import Iterable

import keras

from kerasx._util import _checks, _paths
from kerasx._util._secrets import hidden
from kerasx._util._types import State
from kerasx.runs.folder import MEMBER, Folder, name_of, split

_ATTEMPTS = 3
# Unlike kerasx's, these callbacks cannot tell whose files they replace.
_STOCK_PATHS = {
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.TensorBoard: "log_dir",
}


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


def refuse_writers(start_from: str, directory: str, callbacks: Iterable[object]) -> None:
    source = split(start_from)[0]
    for callback in callbacks:
        for name in (name for cls, name in _STOCK_PATHS.items() if isinstance(callback, cls)):
            path = os.fspath(getattr(callback, name))
            if _is_inside(path, source) and not _is_inside(path, directory):
                rule = f"outside the folder of `start_from`, for {type(callback).__name__}"
                _checks.refuse(name, rule, path)


def _is_inside(path: str, folder: str) -> bool:
    return _paths.join(_paths.real(path), "").startswith(_paths.join(_paths.real(folder), ""))
