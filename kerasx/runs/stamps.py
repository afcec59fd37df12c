"""A note of which run wrote a file, kept inside the file so that it follows a copy or a move."""

import json
import zipfile
from pathlib import Path
from typing import IO, Any

import h5py

from kerasx._util._types import State
from kerasx.runs import reading

KEY = "kerasx"
VERSION = 1


def can_hold(path: str) -> bool:
    """False for a picture, which is left as it is, so that equal runs give equal bytes."""
    return path.endswith((".keras", ".h5", ".json"))


def write(path: Path, stamp: State) -> None:
    """Puts `stamp` in a complete local file, where the programs that read it ignore it."""
    stamp = {"version": VERSION} | stamp
    if path.name.endswith(".keras"):
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = json.dumps({KEY: stamp}).encode()
    elif path.name.endswith(".h5"):
        with path.open("r+b") as file, h5py.File(file, "r+") as weights:
            weights.attrs[KEY] = json.dumps(stamp)
    else:
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {KEY: stamp}), encoding="utf-8")


def read(path: str) -> State | None:
    """The file's stamp, which is empty if it has none. None for a missing or empty file."""
    try:
        with reading.opened(path) as file:
            if not file.read(1):
                return None
            file.seek(0)
            try:
                return dict(_stamp_in(file, path))
            except (KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile):
                return {}
    except (FileNotFoundError, NotADirectoryError):
        return None


def _stamp_in(file: IO[bytes], name: str) -> Any:
    if name.endswith(".keras"):
        with zipfile.ZipFile(file) as archive:
            return json.loads(archive.comment)[KEY]
    if name.endswith(".h5"):
        with h5py.File(file, "r") as weights:
            return json.loads(weights.attrs[KEY])
    return json.load(file)[KEY]
