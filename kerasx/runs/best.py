"""Finds the best weights of a saved run: in a callback's file, or in its state."""

import contextlib
import math
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from kerasx._util import _paths
from kerasx._util._secrets import hidden, split_login
from kerasx._util._text import printable
from kerasx._util._types import State
from kerasx.runs import described, direction, migrations, owners, reading, stamps, stores


class Search(NamedTuple):
    """Where to look.

    Attributes:
        directory: The run's folder.
        about: What the run's latest job says of it.
        rows: The epochs so far, and their logs.
        files: Keeps the copy of a file until it has been loaded.
    """

    directory: str
    about: State
    rows: list[Any]
    files: contextlib.ExitStack


def find(search: Search, states: State) -> str | list[Any] | None:
    """The path of a local file, or the weights themselves, or None if no callback keeps any.

    The first callback that writes a file decides the metric. If its file is gone, only a callback
    with the same `monitor` can stand in for it.
    """
    arguments = dict(described.arguments(states))
    for label, own in states.items():
        if label in arguments and isinstance(own, dict):
            arguments[label] = arguments[label] | {"saved_best": own.get("best")}
    writers = [a for a in arguments.values() if {"filepath", "monitor"} <= a.keys()]
    writers = [a for a in writers if a.get("save_best_only", True)]
    writers.sort(key=lambda a: "save_best_only" in a)  # SaveBest's files can be verified.
    monitor = writers[0]["monitor"] if writers else None
    for writer in (a for a in writers if a["monitor"] == monitor):
        for path in _best_files(search, writer):
            with contextlib.suppress(FileNotFoundError):
                return _copy(path, search.files)
    # Callbacks that stop the run come first, since `fit` returns with their weights.
    for label in sorted(arguments, key=lambda label: "Stopping" not in label):
        own = states.get(label)
        is_same = monitor in (None, arguments[label].get("monitor"))
        if is_same and isinstance(own, dict) and isinstance(own.get("best_weights"), list):
            return list(own["best_weights"])
    if writers:
        raise ValueError(
            f"The best weights of the run in {printable(hidden(search.directory))} are not at "
            f"{printable(hidden(_templates(search, writers[0])[0]))}. The file has yet to be "
            "written, has been moved or deleted, or is now another run's."
        )
    return None


def _best_files(search: Search, writer: State) -> Iterator[str]:
    owner = owners.Owner(*search.about["owner"])
    for template in _templates(search, writer):
        is_stock = "save_best_only" in writer
        if not is_stock:
            # The files may be ahead of the checkpoint, and their stamps tell.
            found = [(stamps.read(path) or {}, path) for path in stores.existing(template)]
            own = [
                (stamp["cost"], stamp["epoch"], path, stamp["measure"])
                for stamp, path in found
                if stamp.get("fit") in (owner.token, *owner.earlier)
                and stamp.get("measure", [None])[0] == writer["monitor"]
            ]
            # Costs from before a change of the loss or the data cannot be compared.
            measure = max(own, key=lambda file: file[1])[3] if own else None
            yield from [file[2] for file in sorted(own) if file[3] == measure][:1]
        if is_stock or owner.unstamped is not None:
            with contextlib.suppress(ValueError):  # No epoch has the values for its fields.
                path = _paths.filled("filepath", template, _best_logs(search, writer))
                if stamps.read(path) == {}:
                    yield path


def _best_logs(search: Search, writer: State) -> State:
    """The values for the fields of the best file's name."""
    monitor, told = writer["monitor"], search.about.get("higher_is_better", {})
    higher = told.get(monitor, direction.is_better_when_higher(monitor, None))
    sign = -1 if {"max": True, "min": False}.get(writer.get("mode", ""), higher) else 1
    rows = [row for row in search.rows if math.isfinite(row[1].get(monitor, math.nan))]
    values = [row[1][monitor] for row in rows]
    if writer.get("saved_best") in values:  # Earlier values may be those of another loss.
        rows = rows[values.index(writer["saved_best"]) :]
    epoch, logs = min(rows, key=lambda row: sign * row[1][monitor], default=(None, {}))
    return {} if epoch is None else logs | {"epoch": epoch + 1}


def _templates(search: Search, writer: State) -> list[str]:
    """Where the callback's `filepath` leads: from the folder as it is now, and as it led then."""
    template, now = str(writer["filepath"]), _paths.real(search.directory)
    if "paths" not in search.about:
        return migrations.former_places(template, now)
    paths = search.about["paths"]
    if not _paths.is_url(template):
        start = _paths.escaped(paths.get("working_directory", ""))
        template = os.path.realpath(os.path.join(start, template))
    (store, file), (home, folder) = _split(template), _split(_paths.escaped(paths["directory"]))
    if store != home:
        return [template] * ("***" not in template) or [_paths.join(now, posixpath.basename(file))]
    way, (home, folder) = posixpath.relpath(file, folder), _split(_paths.escaped(now))
    moved = posixpath.normpath(f"{folder}/{way}")
    moved = home + moved[1:] if home.endswith(("/", "@")) else home + moved
    # A file that was inside the folder is not looked for in the original of a copy.
    is_elsewhere = way.startswith("../") and "***" not in template and template != moved
    return [moved, *[template] * is_elsewhere]


def _split(path: str) -> tuple[str, str]:
    """The start of a URL or the drive of a path, and the rest as an absolute path."""
    start, rest = split_login(path) if _paths.is_url(path) else os.path.splitdrive(path)
    if _paths.is_url(path) and not rest.startswith("/"):
        return start, f"/{rest}"
    return start + "/" * _paths.is_url(path), rest.replace(os.sep, "/")


def _copy(path: str, files: contextlib.ExitStack) -> str:
    """A local copy, which a live run cannot replace or delete before Keras has read it."""
    folder = files.enter_context(tempfile.TemporaryDirectory())
    suffix = next((s for s in _paths.MODEL_SUFFIXES if path.endswith(s)), ".h5")
    with reading.opened(path) as source, open(copy := f"{folder}/best{suffix}", "wb") as target:
        shutil.copyfileobj(source, target, 2**24)
    return copy
