"""Keras's epoch iterators, whose adapters convert every kind of data for the backend."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from kerasx._keras.guard import module, read
from kerasx._util._patching import patched
from kerasx._util._types import Context, Data, Function, Nested

_FEATURE = "read the data of `fit`"
_ADAPTERS = "keras.src.trainers.data_adapters"
CLASSES = {
    "tensorflow": "TFEpochIterator",
    "jax": "JAXEpochIterator",
    "torch": "TorchEpochIterator",
}


def make(model: keras.Model, **arguments: Any) -> Any:
    """The epoch iterator that Keras's `fit` would make from these of its arguments."""
    name = keras.backend.backend()
    if name == "tensorflow":
        arguments["distribute_strategy"] = model.distribute_strategy
    cls = read(_trainer(), CLASSES[name], _FEATURE)
    return cls(steps_per_execution=model.steps_per_execution, **arguments)


def adapter(iterator: Any) -> Any:
    """Keras's adapter, which converts the user's data for the backend and shuffles arrays."""
    return read(iterator, "data_adapter", _FEATURE)


def steps_per_epoch(iterator: Any) -> int | None:
    """The argument of that name, after any limit in `keras.config`."""
    steps: int | None = read(iterator, "steps_per_epoch", _FEATURE)
    return steps


def dataset(iterator: Any) -> Data:
    """On TensorFlow, the data as a `tf.data` dataset, distributed by the model's strategy."""
    return read(iterator, "_distributed_dataset", _FEATURE)


def set_dataset(iterator: Any, data: Data) -> None:
    iterator._distributed_dataset = data


def reads_tf_data(iterator: Any) -> bool:
    """Whether the user has given a `tf.data` dataset, and not data that Keras converts to one."""
    adapters = module(f"{_ADAPTERS}.tf_dataset_adapter", _FEATURE)
    return isinstance(adapter(iterator), read(adapters, "TFDatasetAdapter", _FEATURE))


def shuffles(iterator: Any) -> int | None:
    """The counter that seeds Keras's own shuffling, if any. kerasx sets it, and saves it."""
    return getattr(adapter(iterator), "_epoch", None)


def set_shuffles(iterator: Any, count: Any) -> None:
    if count is not None and shuffles(iterator) is not None:
        adapter(iterator)._epoch = count


def batch_spec(iterator: Any = None, batch: Nested = None) -> Nested:
    """`batch`, or the first batch of an epoch iterator, as symbolic tensors."""
    feature = "tell the shapes of the data"
    if batch is None and keras.backend.backend() == "tensorflow":
        batch = dataset(iterator).element_spec  # Reading a batch would advance a shuffled pipeline.
    elif batch is None:
        batch = next(iter(read(adapter(iterator), "get_numpy_iterator", feature)()))

    def symbolic(leaf: Any) -> keras.KerasTensor | None:
        if type(leaf).__name__ == "PerReplicaSpec":
            leaf = read(leaf, "_value_specs", feature)[0]
        if not hasattr(leaf, "dtype"):  # An optional input that is left out.
            return None
        return keras.KerasTensor(tuple(leaf.shape), keras.backend.standardize_dtype(leaf.dtype))

    return keras.tree.map_structure(symbolic, batch)


def drop_prefetched(iterator: Any) -> None:
    """Stops a `PyDataset`'s workers, and discards what they made while the data was inspected.

    Keras would train on those batches first. Every epoch would then begin with batches of the one
    before, as many as the threads had ready. An endless dataset would not make them again.
    """
    if (enqueuer := getattr(adapter(iterator), "enqueuer", None)) and adapter(iterator).num_batches:
        enqueuer.stop()
        ready = read(enqueuer, "ready_queue", "read a PyDataset with workers")
        while not ready.empty():
            ready.get()


def on_jax_devices(batches: list[Nested], steps: int) -> Iterator[Nested]:
    """The batches of one call, as a JAX train function of `steps` steps takes them."""
    place = _placing()
    if steps == 1 or not can_stack():
        return map(place, batches)
    utilities = module(f"{_ADAPTERS}.data_adapter_utils", _FEATURE)
    stacks = read(utilities, "super_batch_iterator", _FEATURE)
    stack = next(stacks(iter(batches), steps, keras.ops.stack))
    if is_list_of_batches(stack):
        return iter([type(stack)(map(place, stack))])
    return iter([place(stack, is_super_batch=True)])


@functools.cache
def can_stack() -> bool:
    """Whether this Keras stacks the batches of a JAX call. Older ones read them one by one."""
    feature = "run many steps in a call"
    adapters = module(f"{_ADAPTERS}.data_adapter", feature)
    deal = read(adapters, "DataAdapter", feature).get_jax_iterator
    return "super_batch" in inspect.signature(deal).parameters


def is_list_of_batches(stack: Nested) -> bool:
    """Whether Keras could not stack the batches of a call: they are too few, or differ in shape."""
    return isinstance(stack, list) and type(stack) is not list


def around_placing_batches(around: Function) -> Context:
    """A context in which JAX's trainer puts an array on the devices by `around(stock, ...)`.

    Keras's own function, `stock`, assumes that each process has read only its part of the batch.
    """
    feature = "split a batch between JAX devices"
    library = module("keras.src.backend.jax.distribution_lib", feature)
    stock = read(library, "distribute_data_input", feature)
    return patched(library, distribute_data_input=functools.partial(around, stock))


@functools.cache
def _placing() -> Function:
    older = getattr(_trainer(), "_distribute_data", None)
    place: Function = older or read(_trainer(), "_data_to_jax_arrays_on_devices", _FEATURE)
    return place


def _trainer() -> Any:
    return module(f"keras.src.backend.{keras.backend.backend()}.trainer", _FEATURE)
