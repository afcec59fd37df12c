"""Writing and reading one checkpoint: its own zip file, and those that it shares with others.

Frozen weights go in a shared file at once. Any other array of 8 KB or more does so from the second
checkpoint that finds it unchanged.

A checkpoint's state has the parts of the inventory (`state/inventory.py`,
`callbacks/_progress.py`), the keys of `Resume._about` and of `Recorder.describe`, and the place in
the run. That is "epochs", the complete epochs; "batches", those of the current epoch, or None
between epochs; and "stopped", whether a callback has ended the run.
"""

import contextlib
import dataclasses
import functools
import json
import math
import secrets
import zipfile
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from kerasx._util import _constants, _variables
from kerasx._util._constants import LazyArray
from kerasx._util._secrets import hidden
from kerasx._util._types import Function, State, Variables
from kerasx.backends.cluster import Workers
from kerasx.runs import encoding, migrations, reading, shards
from kerasx.runs.stores import Store

VERSION = 3
# The parts of the inventory that stand together under "variables".
_VARIABLES = ("model", "optimizers", "global_seed")
_REQUIRED = {"epochs": int, "stopped": int, "history": list} | dict.fromkeys(
    ("identity", "settings", "callbacks"), dict
)
# The bytes from which an array goes in a shared file, by whether it is sure never to change. A
# smaller one stays in its checkpoint, which then depends on fewer files.
_LEAST_SHARED = {True: 2**10, False: 2**13}


@dataclasses.dataclass
class Places:
    """Where the arrays of the latest checkpoint are, by their entry.

    Attributes:
        shared: The shared file that holds each.
        own: Those in the checkpoint's own file.
    """

    shared: dict[str, str] = dataclasses.field(default_factory=dict)
    own: set[str] = dataclasses.field(default_factory=set)


class Draft:
    """A state that is about to be written."""

    def __init__(self, state: State, frozen: Variables, copy: Function | None) -> None:
        """`frozen` are not expected to change. With `copy(array)`, training may go on meanwhile."""
        state, self._arrays = dict(state), encoding.Arrays()
        state = {"variables": {name: state.pop(name) for name in _VARIABLES}} | state
        self._state = encoding.encode(state, self._arrays)
        self._spread = [pair for pair in self._arrays if _variables.is_sharded(pair[1])]
        self._arrays = _variables.without(self._arrays, self._spread)
        self.shard_folders: list[str] = []
        lasting = set(map(id, frozen))
        self._lasts = [id(v) in lasting or isinstance(v, encoding.Sealed) for _, v in self._arrays]
        if copy:
            values = _variables.unique(value for _, value in self._arrays)
            copies = {id(v): v if isinstance(v, LazyArray) else copy(v) for v in values}
            self._arrays = [(node, copies[id(value)]) for node, value in self._arrays]

    def write_shards(self, store: Store, workers: Workers) -> Callable[[], None]:
        """Begins to write this worker's parts of sharded arrays. The result waits for all."""
        spread, self._spread = self._spread, []
        self.shard_folders, wait = shards.write(store, spread, workers)
        return wait

    def write(self, store: Store, name: str, before: Places) -> Places:
        """Writes the checkpoint. Frozen or unchanged arrays go in a shared file."""
        places, new_file = Places(), f"shared-{secrets.token_hex(8)}.zip"
        with contextlib.ExitStack() as stack:
            archives: dict[str, zipfile.ZipFile] = {}

            def archive(file: str) -> zipfile.ZipFile:
                if file not in archives:
                    opened = stack.enter_context(store.writing(file))
                    archives[file] = stack.enter_context(zipfile.ZipFile(opened, "w"))
                return archives[file]

            archive(name)  # First, so that it is the last to get its name.
            for (node, value), lasts in zip(self._arrays, self._lasts, strict=True):
                node.pop("file", None)  # That of a write that has failed.
                node.update(encoding.reference(constant := encoding.as_constant(value)))
                entry, (_, dtype, shape) = node[encoding.ARRAY], constant.facts
                if entry in before.shared:
                    places.shared[entry] = before.shared[entry]
                elif entry not in places.shared and entry not in places.own:
                    large = math.prod(shape) * dtype.itemsize >= _LEAST_SHARED[lasts]
                    if shares := large and (lasts or entry in before.own):
                        places.shared[entry] = new_file
                    else:
                        places.own.add(entry)
                    target = archive(new_file if shares else name)
                    encoding.write_array(target, entry, constant.read())
                if entry in places.shared:
                    node["file"] = places.shared[entry]
            needs = sorted({*places.shared.values(), *self.shard_folders})
            content = {"version": VERSION, "needs": needs, "state": self._state}
            encoding.write_content(archive(name), content)
        return places


def read(store: Store, name: str, shared_files: Collection[str]) -> tuple[State, Places]:
    """A whole state, or an error. Past a size, its arrays wait in a temporary file."""
    places, size, spills = Places(), 0, list[_constants.Spill]()
    with contextlib.ExitStack() as stack:
        own, content = stack.enter_context(_opened(store, name))
        archives = {name: own}

        def archive(file: str) -> zipfile.ZipFile:
            if file not in archives:
                if file not in shared_files:
                    raise encoding.Damaged(f"it needs {file}")
                opened = stack.enter_context(reading.opened(store.join(file)))
                archives[file] = stack.enter_context(encoding.open_archive(opened))
            return archives[file]

        def read_array(node: State) -> np.ndarray | LazyArray:
            nonlocal size
            if shards.KEY in node:
                return spread[node[encoding.ARRAY]]
            array = encoding.read_array(archive(node.get("file", name)), node)
            if "file" in node:
                places.shared[node[encoding.ARRAY]] = node["file"]
            else:
                places.own.add(node[encoding.ARRAY])
            if (size := size + array.nbytes) <= _constants.LARGE:
                return array.copy()
            spills[:] = spills or [_constants.Spill()]
            return spills[0].add(array)

        spread = shards.read(store, content["state"], shared_files)
        return _checked(encoding.decode(content["state"], read_array)), places


@contextlib.contextmanager
def browsing(store: Store, name: str) -> Iterator[State]:
    """Yields a state whose arrays are `LazyArray`s, which can be read while the context lasts."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def archive(file: str) -> zipfile.ZipFile:
            opened = stack.enter_context(reading.opened(store.join(file)))
            return stack.enter_context(encoding.open_archive(opened))

        @functools.cache
        def spread() -> list[Any]:
            return shards.read(store, content["state"], store.names())

        def read_array(node: State) -> np.ndarray:
            if shards.KEY in node:
                return np.asarray(spread()[node[encoding.ARRAY]])
            return encoding.read_array(archive(node.get("file", name)), node).copy()

        content = _content(archive(name), store.join(name))
        with _understanding(store.join(name)):
            state = _checked(encoding.decode(content["state"], lambda n: Stored(n, read_array)))
        yield state


class Stored(LazyArray):
    """An array in a checkpoint, whose type and shape are known without reading it."""

    def __init__(self, node: State, read: Callable[[State], np.ndarray]) -> None:
        super().__init__(lambda: read(node))
        self.facts = str(node[encoding.ARRAY]), encoding.dtype_of(node), tuple(node["shape"])


def summary(store: Store, name: str) -> State:
    """A checkpoint's "epochs", "batches", "step" and "time"."""
    keys = "epochs", "batches", "step", "time"
    with _opened(store, name) as (_, content):
        if content["state"].keys() >= set(keys):
            return {key: content["state"][key] for key in keys}
    with browsing(store, name) as state:
        older = {"step": migrations.updates(state), "time": None}
        return {key: (older | state)[key] for key in keys}


def seeds(store: Store, name: str) -> dict[str, int]:
    """The default seeds that a checkpoint's run was given. It reads none of the arrays."""
    with _opened(store, name) as (_, content):
        return migrations.seeds(content["state"])


def needs(store: Store, name: str) -> set[str]:
    """The shared files that a checkpoint needs."""
    with _opened(store, name) as (_, content):
        return set(content.get("needs", ()))


@contextlib.contextmanager
def _opened(store: Store, name: str) -> Iterator[tuple[zipfile.ZipFile, Any]]:
    """Yields a checkpoint's archive and JSON.

    Raises:
        OSError: If the disk or the store fails.
        Damaged: If content fails its checksum.
        ValueError: If intact content cannot be understood, also while the context lasts.
    """
    path = store.join(name)
    with reading.opened(path) as file, encoding.open_archive(file) as archive:
        content = _content(archive, path)
        with _understanding(path):
            yield archive, content


def _content(archive: zipfile.ZipFile, path: str) -> Any:
    with _understanding(path):
        content = json.loads(encoding.read_entry(archive, encoding.CONTENT))
        if (version := content["version"]) <= VERSION:
            return content
    raise ValueError(
        f"{hidden(path)} has format version {version}, and this kerasx reads up to version "
        f"{VERSION}. Upgrade kerasx."
    )


@contextlib.contextmanager
def _understanding(path: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{hidden(path)} is undamaged, but kerasx cannot read it as a checkpoint: "
            f"{type(error).__name__}: {error}"
        ) from error


def _checked(state: Any) -> State:
    """A decoded state of any release in today's layout. It raises if a part is missing."""
    if lacking := [key for key, kind in _REQUIRED.items() if not isinstance(state[key], kind)]:
        raise TypeError(f"it has no proper {', '.join(lacking)}")
    variables = state.pop("variables")
    state |= {name: list(variables[name]) for name in _VARIABLES}
    return migrations.checkpoint(state)
