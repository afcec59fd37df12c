"""What is random in a `tf.data` pipeline, and what it holds.

Its graph would tell, but holds a copy of all data in memory. So this looks through the attributes
of the datasets, by their type, and knows the datasets by the names of their classes.
"""

import dataclasses
import random
import re
from collections.abc import Iterator
from typing import Any, cast

import keras
import numpy as np

from kerasx._keras.guard import module, read
from kerasx._util._types import Data

RANDOM_OPERATIONS = re.compile(
    "Random(?!Dataset|Index).*|(Parameterized)?TruncatedNormal|Multinomial"
)
_SHUFFLES = re.compile("Shuffle|Random")
# These make further iterators of their input as they are read, or keep what it gave.
_REREADS = re.compile("Repeat|Cache|Snapshot|Concatenate|DirectedInterleave")
_FOR_SPEED = re.compile("Cache|Snapshot|Prefetch|parallel")
_MOST_MADE_UP = 10_000
_UPDATES = re.compile("Assign.*VariableOp|RngReadAndSkip")


@dataclasses.dataclass
class Facts:
    """What `inspect` has found out about one pipeline.

    Attributes:
        shuffles: Whether a new iterator may give a new order.
        draws_on: Whether what it gives depends on how much was read before.
        is_opaque: Whether it has state that a checkpoint of its iterator leaves out.
        is_endless: Whether it is known never to end.
        calls_python: Whether Python code makes or changes its batches.
        batch_size: That of the last step that makes batches, if there is one.
        doubt: Why a new process would get other batches, and how to fix that. None if it would not.
    """

    shuffles: bool = False
    draws_on: bool = False
    is_opaque: bool = False
    is_endless: bool = False
    calls_python: bool = False
    batch_size: int | None = None
    doubt: str | None = None


def distributed_dataset_class() -> type:
    """The base class by which Keras recognizes a dataset that is already distributed."""
    feature = "send batches to a remote device"
    found = module("tensorflow.python.distribute.input_lib", feature)
    return cast(type, read(found, "DistributedDataset", feature))


def inspect(dataset: Data) -> Facts:
    """Finds the sources of randomness in a dataset, without reading from it."""
    tf = module("tensorflow", "follow a `tf.data` pipeline")
    facts = Facts()
    if not isinstance(dataset, tf.data.Dataset):
        doubt = "kerasx cannot look into a distributed dataset. Pass the dataset itself"
        return Facts(shuffles=True, is_opaque=True, doubt=doubt)
    facts.is_endless = bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)
    if dataset.options().deterministic is False:
        facts.doubt = "the pipeline's options have deterministic=False"
    for part, reread in _parts(tf, dataset, False, set()):
        name, own = type(part).__name__, vars(part)
        sizes = [v for key, v in own.items() if "batch_size" in key and isinstance(v, tf.Tensor)]
        if facts.batch_size is None and sizes and not sizes[0].shape.rank:
            facts.batch_size = int(sizes[0])
        if _SHUFFLES.search(name):
            facts.shuffles, facts.draws_on = True, facts.draws_on or reread
            seeds = [v for key, v in own.items() if "seed" in key and isinstance(v, tf.Tensor)]
            if seeds and not any(map(int, seeds)):
                facts.doubt = "the pipeline shuffles with no seed. Give it one"
        if "false" in [value for value in own.values() if isinstance(value, str)]:
            facts.doubt = "a step of the pipeline has deterministic=False"
        for function in (getattr(value, "function", None) for value in own.values()):
            if isinstance(function, tf.types.experimental.ConcreteFunction):
                _add_function(facts, function.graph.as_graph_def(), "Parallel" in name)
    facts.draws_on &= facts.doubt is None  # With a doubt, a replay cannot restore the order.
    return facts


def version() -> str:
    return f"TensorFlow {module('tensorflow', 'follow a `tf.data` pipeline').__version__}"


def constants(dataset: Data, global_seed: int | None) -> Iterator[Any]:
    """The tensors and arrays that decide which examples a dataset gives, and in which batches.

    Seeds count only under a global seed. Without one, Keras's own loaders draw theirs at random.
    """
    tf = module("tensorflow", "follow a `tf.data` pipeline")
    # TensorFlow gives each shuffle that has no seed the next of these.
    draws = random.Random(global_seed or 0)
    made_up = {draws.randint(0, 2**31 - 1) for _ in range(_MOST_MADE_UP)}
    parts = _parts(tf, dataset, False, set()) if isinstance(dataset, tf.data.Dataset) else ()
    for part in (part for part, _ in parts if not _FOR_SPEED.search(type(part).__name__)):
        for name, value in vars(part).items():
            held = keras.tree.flatten(value) if isinstance(value, list | tuple | dict) else [value]
            function = getattr(value, "function", None)
            if isinstance(function, tf.types.experimental.ConcreteFunction):
                held = function.captured_inputs
                nodes = nodes_of(function.graph.as_graph_def())
                yield np.array(" ".join(sorted(node.op for node in nodes)))
                arrays = (tf.make_ndarray(n.attr["value"].tensor) for n in nodes if n.op == "Const")
                yield from (array for array in arrays if not array.dtype.hasobject)
            for tensor in () if _FOR_SPEED.search(name) else held:
                if not (isinstance(tensor, tf.Tensor) and tensor.dtype.is_numpy_compatible):
                    continue
                if "seed" not in name or not (global_seed is None or int(tensor) in made_up):
                    yield tensor


def _parts(tf: Any, dataset: Data, reread: bool, seen: set[Any]) -> Iterator[tuple[Data, bool]]:
    """Each dataset in the pipeline, and whether it feeds one that `_REREADS` matches."""
    if (id(dataset), reread) not in seen:
        seen.add((id(dataset), reread))
        yield dataset, reread
        reread = reread or bool(_REREADS.search(type(dataset).__name__))
        for value in keras.tree.flatten(list(vars(dataset).values())):
            if isinstance(value, tf.data.Dataset):
                yield from _parts(tf, value, reread, seen)


def nodes_of(graph: Any) -> list[Any]:
    """The nodes of a `GraphDef`, with those of its functions."""
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def _add_function(facts: Facts, graph: Any, is_parallel: bool) -> None:
    """Adds to `facts` what the graph of a pipeline's function, as for `map`, shows."""
    for node in nodes_of(graph):
        is_random = bool(RANDOM_OPERATIONS.fullmatch(node.op))
        if "PyFunc" in node.op:
            facts.is_opaque = facts.calls_python = True
        if is_random and not (node.attr["seed"].i or node.attr["seed2"].i):
            facts.doubt = f"the pipeline uses `tf.random` ({node.op}) with no seed. Give it one"
        if is_random or _UPDATES.fullmatch(node.op) or _SHUFFLES.match(node.op):
            facts.is_opaque = facts.draws_on = True
            if is_parallel:
                facts.doubt = (
                    "a parallel step of the pipeline draws random numbers in no fixed order. Use "
                    "`tf.random.stateless_*` with seeds from `Dataset.random`"
                )
