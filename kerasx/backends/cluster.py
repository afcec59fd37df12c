"""The processes that train one model together. The defaults suit a single process."""

import contextlib
import contextvars
import dataclasses
import os
import random
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasx._keras import seeds
from kerasx._util import _checks
from kerasx._util._types import Context, Data

# Whether every worker reads the whole of each batch of this call, and is to take its own rows.
reads_global_batches = contextvars.ContextVar("reads_global_batches", default=False)
# The strategies that kerasx refuses: for each name, its class and the reason.
REFUSED = {
    "parameter_server": (
        "ParameterServerStrategy",
        "its updates are asynchronous, and Keras 3's `fit` cannot drive it",
    ),
    "central_storage": ("CentralStorageStrategy", "it gives wrong metrics with Keras 3"),
}
# The least seconds that workers wait for each other to start, which is JAX's default.
START_SECONDS = 300
_KERAS = "KERAS_DISTRIBUTION_"
_VARIABLES = (f"{_KERAS}JOB_ADDRESSES", f"{_KERAS}NUM_PROCESSES", f"{_KERAS}PROCESS_ID")


@dataclasses.dataclass
class Workers:
    """This process's rank, the number of workers, and ways to gather values from all.

    All workers must call the methods that gather, in the same order.
    """

    index: int = 0
    count: int = 1

    @property
    def is_chief(self) -> bool:
        """Whether this process is the one that writes files and prints."""
        return self.index == 0

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Every worker's `array`, stacked. They must have one shape and type."""
        if self.count == 1:
            return array[None]
        # As int32, the one type that no backend narrows and every device can send.
        content = array.tobytes()
        words = np.frombuffer(content + bytes(4 - len(content) % 4), "int32")
        rows = np.ascontiguousarray(self._gather(words)).view("uint8")[:, : len(content)]
        return rows.copy().view(array.dtype).reshape(self.count, *array.shape)

    def numbers(self, number: int) -> list[int]:
        """Every worker's `number`."""
        return list(self.gather(np.array(number, "int64")).tolist())

    def bytes_of(self, content: np.ndarray) -> list[np.ndarray]:
        """Every worker's vector of bytes, whatever its length."""
        sizes = self.numbers(len(content))
        rows = self.gather(np.pad(content, (0, max(sizes) - len(content))))
        return [row[:size] for row, size in zip(rows, sizes, strict=True)]

    def _gather(self, words: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class OneDevice:
    """The strategy of a backend that has no object for training on one device."""

    def scope(self) -> Context:
        return contextlib.nullcontext()


class Cluster:
    """How a backend sets up its workers, and gives each its part of a batch."""

    _made: Any = None  # The latest `keras.distribution` that `strategy` has returned.

    def strategy(self, name: str, tpu_address: str | None, timeout: float) -> Any:
        """See `kerasx.distribute.get_strategy`, which has checked the arguments."""
        if name not in ("auto", "one_device"):
            _checks.refuse("name", f"'one_device' on the {keras.backend.backend()} backend", name)
        return OneDevice()

    def split_cpu(self, devices: int) -> list[str]:
        """See `kerasx.distribute.split_cpu`."""
        raise RuntimeError(
            f"The {keras.backend.backend()} backend cannot split a CPU. Start several workers."
        )

    def workers(self, strategy: Any) -> Workers:
        """The workers of `strategy`, or with None those of the current strategy."""
        return Workers()

    def is_in_force(self) -> bool:
        """Whether the current `keras.distribution` is the one that `get_strategy` returned."""
        return self._made is not None and keras.distribution.distribution() is self._made

    def scope_of(self, model: keras.Model) -> Context:
        """The scope of the distribution that `model` was made for, which Keras does not keep."""
        is_due = self._made is not None and keras.distribution.distribution() is None
        return self._made.scope() if is_due else contextlib.nullcontext()

    def splits_batches(self) -> bool:
        """Whether kerasx must split each global batch. tf.distribute does that by itself."""
        return False

    def training_together(self, model: keras.Model) -> Context:
        """The context for a `fit`, `evaluate` or `predict` of `model`, if `splits_batches`."""
        return contextlib.nullcontext()

    def as_remote_input(self, model: keras.Model, batches: keras.utils.PyDataset) -> Data | None:
        """`batches` in a form that needs no Python, if the model's devices can run none."""
        return None


class Address(NamedTuple):
    """The coordinator's host:port, the number of processes, and this one's rank.

    With `is_torchruns`, the launcher itself listens at that port, and the chief cannot.
    """

    coordinator: str
    processes: int
    rank: int
    is_torchruns: bool


def address_from_environment(name: str) -> Address | None:
    """The address in Keras's environment variables, or else in those of `torchrun`.

    It is None if the strategy `name` does not ask for workers, or if there is only one.
    """
    get = os.environ.get
    found = dict(zip(_VARIABLES, map(get, _VARIABLES), strict=True))
    master = get("MASTER_ADDR") and f"{get('MASTER_ADDR')}:{get('MASTER_PORT', '')}"
    if not any(found.values()) and get("WORLD_SIZE"):
        found = {"MASTER_ADDR": master, "WORLD_SIZE": get("WORLD_SIZE"), "RANK": get("RANK")}
    if name != "multi_worker" and (name != "auto" or not any(found.values())):
        return None
    hosts, count, index = (value or "" for value in found.values())
    first = hosts.split(",")[0].strip()
    numbers = first.rpartition(":")[2], count, index
    if not all(map(str.isdecimal, numbers)) or int(index) >= int(count):
        rule = "the chief's host:port, the number of workers, and this one's index from 0"
        _checks.refuse("`, `".join(found), rule, list(found.values()))
    is_torchruns = get("TORCHELASTIC_USE_AGENT_STORE") == "True" and first == master
    return Address(first, int(count), int(index), is_torchruns) if int(count) > 1 else None


def local_rank() -> int | None:
    """This worker's index among those of its machine, if the launcher has set `LOCAL_RANK`."""
    if not (given := os.environ.get("LOCAL_RANK")):
        return None
    if not given.isdecimal():
        _checks.refuse("LOCAL_RANK", "this worker's index on its machine, from 0", given)
    return int(given)


@contextlib.contextmanager
def fixing_devices() -> Iterator[None]:
    """A context for configuring devices, which explains the error if that comes too late."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "The backend's devices are fixed already. Call `split_cpu` before making any tensor, "
            "layer or strategy."
        ) from error


def agree_on_seed(workers: Workers) -> None:
    """Gives all workers one seed, unless they have the same random state already.

    Keras seeds each new layer from Python's generator, so they would start from different weights.
    """
    marks = workers.numbers(zlib.crc32(repr(random.getstate()).encode()))
    if len(set(marks)) > 1:
        seeds.set_made_up_seed(marks[0] % 2**31)
