"""The arrays of a checkpoint that no one process holds. Orbax writes them beside the zip file."""

import errno
import os
import re
import secrets
import traceback
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from kerasx._util import _checks, _paths, _retries, _variables
from kerasx._util._constants import ShardedArray
from kerasx._util._types import State, Variables
from kerasx.backends import backend
from kerasx.backends.cluster import Workers
from kerasx.runs import encoding
from kerasx.runs.stores import Store

# Also one that Orbax has not finished.
FOLDER = re.compile(r"shards-[0-9a-f]{16}(\.orbax.*)?")
KEY = "shards"
# Orbax tells of a changed, shortened or missing file only in the text of its errors.
_DAMAGE = re.compile("DATA_LOSS|OUT_OF_RANGE|NOT_FOUND|JSONDecodeError")


def check(directory: str, variables: Variables) -> None:
    """Raises unless the variables can be saved there."""
    if any(map(_variables.is_sharded, variables)):
        backend.shards().checkpointer()
        if _paths.is_url(directory):
            rule = "a folder that all workers have mounted, for weights that are spread over them"
            _checks.refuse("directory", rule, directory)


def write(
    store: Store, arrays: encoding.Arrays, workers: Workers
) -> tuple[list[str], Callable[[], None]]:
    """Begins to write, on all workers. Returns the new folders, and how to wait for them."""
    if not arrays:
        return [], lambda: None
    name = f"shards-{workers.numbers(secrets.randbits(63))[0]:016x}"
    values = [
        value.array if isinstance(value, ShardedArray) else value.value for _, value in arrays
    ]
    for index, ((node, _), value) in enumerate(zip(arrays, values, strict=True)):
        node.update({encoding.ARRAY: index, KEY: name} | backend.shards().describe(value))
    return [name], backend.shards().write(os.path.abspath(store.join(name)), values)


def read(store: Store, content: Any, folders: Collection[str]) -> list[np.ndarray | ShardedArray]:
    """The arrays of a checkpoint that are in such a folder, by their number."""
    nodes: list[State] = []
    encoding.visit(content, lambda node: nodes.append(node) if KEY in node else None)
    if not nodes:
        return []
    if (name := nodes[0][KEY]) not in folders:
        raise encoding.Damaged(f"it needs {name}")
    nodes.sort(key=lambda node: node[encoding.ARRAY])
    path = os.path.abspath(store.join(name))
    arrays = _retries.retried("read", path, lambda: _restore(path, nodes))
    for node, array in zip(nodes, arrays, strict=True):
        if "bit_sum" in node and node["bit_sum"] != backend.shards().bit_sum(array):
            raise encoding.Damaged(f"{name} fails its checksum")
    return [ShardedArray(x) if _variables.is_sharded(x) else np.array(x) for x in arrays]


def _restore(path: str, nodes: list[State]) -> Any:
    shards = backend.shards()
    shards.checkpointer()
    try:
        return shards.read(path, nodes)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        if status := _DAMAGE.search("".join(traceback.format_exception(error, limit=0))):
            raise encoding.Damaged(f"{os.path.basename(path)}: {status[0]}") from error
        raise OSError(errno.EIO, str(error)) from error
