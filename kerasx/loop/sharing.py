"""Decides how several JAX or torch workers share the data of a call.

Data that is the same on all workers holds global batches. Keras reads it as on one device, and each
worker takes its rows. Only a `PyDataset` and `tf.data` are left for Keras to deal out, since it can
do so without every worker reading everything.
"""

import contextlib
import contextvars
import math
import warnings
import zlib
from collections.abc import Iterator, Sized
from typing import NamedTuple

import keras

from kerasx._util import _constants
from kerasx._util._patching import setting
from kerasx._util._types import Data, Logs
from kerasx.backends import backend
from kerasx.backends.base import Driven
from kerasx.backends.cluster import reads_global_batches
from kerasx.data.arrays import DEFAULT_BATCH_SIZE, is_arrays, to_arrays
from kerasx.data.batching import FromArrays
from kerasx.loop.arguments import FitArguments
from kerasx.loop.evaluation import is_by_kerasx

_SAMPLED_ROWS = 256


class _Reading(NamedTuple):
    """How one source of data is read, and whether Keras may deal it out to the workers."""

    is_global: bool
    may_shard: bool


class Sharing(keras.callbacks.Callback):
    """Tells Keras and the backend how to read the data of one call, for as long as it runs.

    It is a callback so that, in a `fit`, it can switch to the setting for the validation data.
    """

    _validation: _Reading

    def __init__(self, name: str, model: keras.Model, arguments: FitArguments) -> None:
        super().__init__()
        self._name, self._trained, self._arguments = name, model, arguments
        self._workers, self._distribution = (
            backend.workers(model),
            keras.distribution.distribution(),
        )
        asked, outer = getattr(self._distribution, "auto_shard_dataset", False), _current.get()
        self._shards: bool = outer._shards if outer else asked
        self._is_nested = outer is not None and outer._trained is model
        has_list = isinstance(arguments["callbacks"], keras.callbacks.CallbackList)
        if outer and self._is_nested and has_list:
            self._reading = self._validation = outer._validation  # `fit` is validating.
            return
        arrays = arguments["x"], arguments["y"], arguments["sample_weight"]
        steps = arguments["steps_per_epoch"] or arguments["steps"]
        self._reading = self._validation = self._choose("x", arrays, steps)
        if (held_out := arguments["validation_data"]) is not None:
            arrays, steps = (
                keras.utils.unpack_x_y_sample_weight(held_out),
                arguments["validation_steps"],
            )
            self._validation = self._choose("validation_data", arrays, steps)

    @property
    def has_global_batches(self) -> bool:
        return self._reading.is_global

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(setting(_current, self))
            stack.enter_context(setting(reads_global_batches, self._reading.is_global))
            stack.callback(
                self._let_shard, getattr(self._distribution, "auto_shard_dataset", False)
            )
            self._let_shard(self._reading.may_shard)
            if not self._is_nested:
                stack.enter_context(backend.cluster.training_together(self._trained))
            yield

    def on_train_begin(self, logs: Logs = None) -> None:
        self._let_shard(self._validation.may_shard)  # Keras opens that data after the first epoch.

    def _let_shard(self, allowed: bool) -> None:
        if self._distribution is not None:
            self._distribution.auto_shard_dataset = allowed

    def _choose(self, name: str, arrays: tuple[Data, ...], steps: int | None) -> _Reading:
        workers, x, predicts = self._workers, arrays[0], self._name == "predict"
        if predicts and keras.backend.backend() == "torch":
            return _Reading(False, False)  # Each worker by itself, so the chief may do it alone.
        is_ours = isinstance(x, FromArrays)
        if is_ours or is_arrays(x):
            mark = _checksum(x.settings() if is_ours else arrays) if workers.count > 1 else 0
            if len(set(workers.numbers(mark))) == 1:
                return _Reading(True, False)
            if (is_ours or self._shards) and workers.is_chief:
                warnings.warn(_OWN_BATCHES.format(name), stacklevel=2)
        # A `DistributedSampler` shows that the user has dealt the examples out.
        is_own = is_ours or is_arrays(x) or hasattr(getattr(x, "sampler", None), "num_replicas")
        is_dealt = self._shards and not is_own
        by_keras = isinstance(x, keras.utils.PyDataset) or hasattr(x, "element_spec")
        if is_dealt and (predicts or not by_keras):
            return _Reading(True, False)
        if workers.count > 1 and not steps:
            self._check_lengths(name, x, is_dealt)
        return _Reading(False, is_dealt)

    def _check_lengths(self, name: str, x: Data, is_dealt: bool) -> None:
        """A worker with a batch more than the others would wait for them forever."""
        count, given = -1, self._arguments
        if is_arrays(x):
            size = given["batch_size"] if name == "x" else given.validation_batch_size
            count = math.ceil(keras.tree.flatten(x)[0].shape[0] / (size or DEFAULT_BATCH_SIZE))
        elif isinstance(x, Sized):
            with contextlib.suppress(TypeError):  # It may not know its length.
                count = len(x)
        if isinstance(x, keras.utils.PyDataset) and is_dealt and count > 0:
            share, shares = self._distribution.data_shard_id, self._distribution.num_data_shards
            count = len(range(share, count, shares))
        if len(set(counts := self._workers.numbers(count))) > 1:
            raise ValueError(
                f"`{name}` must give every worker as many batches, but gives them {counts}. Even "
                "them out, or give all workers the same arrays or `kerasx.data.batches`."
            )


_current = contextvars.ContextVar[Sharing | None]("sharing", default=None)


def is_asked_for(arguments: FitArguments) -> bool:
    """Whether kerasx has a part in a call, whatever its model and callbacks are."""
    has_batches = any(isinstance(arguments[n], FromArrays) for n in ("x", "validation_data"))
    return bool(
        has_batches or _current.get() or is_by_kerasx.get() or backend.cluster.is_in_force()
    )


@contextlib.contextmanager
def shared(name: str, model: keras.Model, arguments: FitArguments) -> Iterator[Sharing | None]:
    """The context for a call of the method `name`. It gives None if there is nothing to share."""
    with backend.cluster.scope_of(model):
        if backend.cluster.splits_batches():
            with (sharing := Sharing(name, model, arguments)).running():
                yield sharing
            return
        is_stock = name == "fit" and not isinstance(model, Driven)
        if is_stock and _has_keras_loop(model) and backend.workers(model).count > 1:
            raise ValueError(
                f"Keras cannot train the stock model '{model.name}' on several of "
                "TensorFlow's workers. Train `kerasx.Model.adopt(model)` in its place."
            )
        yield None


def _has_keras_loop(model: keras.Model) -> bool:
    return type(model).make_train_function is keras.Model.make_train_function


def _checksum(data: Data) -> int:
    """A checksum of the shapes and of only some rows, so that it costs next to nothing."""
    found = 0
    for leaf in keras.tree.flatten(data):
        found = zlib.crc32(
            repr(tuple(leaf.shape) if hasattr(leaf, "shape") else leaf).encode(), found
        )
        if getattr(leaf, "shape", ()) and not hasattr(leaf, "nnz"):
            rows = to_arrays(leaf[:: leaf.shape[0] // _SAMPLED_ROWS + 1])
            rows = rows.astype(str) if rows.dtype.hasobject else rows
            found = zlib.crc32(_constants.to_bytes(rows), found)
    return found


_OWN_BATCHES = (
    "The workers hold different arrays or batches as `{}`, so each uses its own, and the global "
    "batch is as many times larger. Give all the same, with one seed, to have them split."
)
