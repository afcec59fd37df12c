"""Intercepting Keras's `fit`, and reading what its epoch iterator knows of the data."""

import functools
import inspect
import re
from typing import Any

import keras

from kerasx._keras.guard import module, read
from kerasx._patching import patched
from kerasx._types import Context, Function, Nested

# Keras builds a model ahead of the first step in one of these, by backend and version.
BUILD_METHODS = ("_maybe_symbolic_build", "_symbolic_build")
# TensorBoard's step counters, and ModelCheckpoint's count of batches towards its `save_freq`.
_COUNTER = re.compile("_(global_.*_batch|batches_seen.*|last_batch_seen)")


def intercept(cls: type, name: str, around: Function) -> None:
    """Has the public method `cls.name` run `around(method, *args, **kwargs)` in its place.

    Keras wraps its methods in a traceback filter. Going inside that filter also reaches a method
    that was bound earlier, and lets others patch and unpatch the class whenever they like.
    """

    def wrap(method: Function) -> Function:
        return functools.wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs))

    inherited = getattr(super(cls, cls), name, None)
    for cell in getattr(inherited, "__closure__", None) or ():
        if cell.cell_contents is getattr(inherited, "__wrapped__", cell):
            cell.cell_contents = wrap(cell.cell_contents)
            return
    setattr(cls, name, wrap(getattr(cls, name)))


def shuffles(iterator: Any) -> int | None:
    """The counter that seeds Keras's own shuffling of an epoch iterator's data, if it has one."""
    return getattr(adapter(iterator), "_epoch", None)


def set_shuffles(iterator: Any, count: int | None) -> None:
    if count is not None and shuffles(iterator) is not None:
        adapter(iterator)._epoch = count


def deals_stacks(iterator: Any) -> bool:
    """Whether `iterator` gives JAX all batches of a call stacked, as one element."""
    return can_stack() and iterator.steps_per_execution > 1


@functools.cache
def can_stack() -> bool:
    """Whether this Keras stacks the batches of a JAX call. Older ones read them one by one."""
    feature = "run many steps in a call"
    adapters = module("keras.src.trainers.data_adapters.data_adapter", feature)
    deal = read(adapters, "DataAdapter", feature).get_jax_iterator
    return "super_batch" in inspect.signature(deal).parameters


def is_list_of_batches(stack: Nested) -> bool:
    """Whether Keras could not stack the batches of a call: they are too few, or differ in shape."""
    return isinstance(stack, list) and type(stack) is not list


def is_one_batch(data: Any) -> bool:
    """Whether a JAX function's data is from `train_on_batch` or `test_on_batch`: never a stack."""
    return "_on_batch." in getattr(data, "__qualname__", "")


def around_placing_batches(around: Function) -> Context:
    """A context in which JAX's trainer puts an array on the devices by `around(stock, ...)`.

    Keras's own function, `stock`, assumes that each process has read only its part of the batch.
    """
    feature = "split a batch between JAX devices"
    library = module("keras.src.backend.jax.distribution_lib", feature)
    stock = read(library, "distribute_data_input", feature)
    return patched(library, distribute_data_input=functools.partial(around, stock))


def restored_epoch(model: keras.Model) -> int:
    """The epoch at which `BackupAndRestore` has this fit begin, or 0."""
    return int(read(model, "_initial_epoch", "follow BackupAndRestore") or 0)


def counters(callback: keras.callbacks.Callback) -> dict[str, int]:
    """The batch counters of a Keras callback, which would restart from 0 unless restored."""
    own = vars(callback).items()
    return {name: value for name, value in own if type(value) is int and _COUNTER.fullmatch(name)}


def batch_counts(iterator: Any) -> tuple[int | None, int | None]:
    """An epoch iterator's `steps_per_epoch`, and the number of batches in its data if known."""
    feature = "tell the length of a run"
    asked = read(iterator, "steps_per_epoch", feature)
    return asked, read(adapter(iterator), "num_batches", feature)


def batch_spec(iterator: Any = None, batch: Nested = None) -> Nested:
    """`batch`, or the first batch of an epoch iterator, as symbolic tensors."""
    feature = "tell the shapes of the data"
    if batch is None and keras.backend.backend() == "tensorflow":
        # Reading a batch would advance a shuffled pipeline.
        batch = read(iterator, "_distributed_dataset", feature).element_spec
    elif batch is None:
        batch = next(iter(read(adapter(iterator), "get_numpy_iterator", feature)()))

    def symbolic(leaf: Any) -> keras.KerasTensor | None:
        if type(leaf).__name__ == "PerReplicaSpec":
            leaf = read(leaf, "_value_specs", feature)[0]
        if not hasattr(leaf, "dtype"):  # An optional input that is left out.
            return None
        return keras.KerasTensor(tuple(leaf.shape), keras.backend.standardize_dtype(leaf.dtype))

    return keras.tree.map_structure(symbolic, batch)


def adapter(iterator: Any) -> Any:
    """The data adapter of an epoch iterator."""
    return read(iterator, "data_adapter", "follow the data of `fit`")


def drop_prefetched(iterator: Any) -> None:
    """Discards the batches that a `PyDataset`'s workers made while Keras inspected the data.

    Keras would train on those first. Every epoch would then begin with batches of the one before,
    as many as the threads had ready.
    """
    if enqueuer := getattr(adapter(iterator), "enqueuer", None):
        ready = read(enqueuer, "ready_queue", "resume a PyDataset with workers")
        while not ready.empty():
            ready.get()
