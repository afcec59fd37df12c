"""Reading and setting aside the state of models and optimizers."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kerasx import _checks


def to_numpy(value: Any) -> np.ndarray:
    """A tensor's or variable's value on the host. It may share memory with the variable."""
    if isinstance(value, keras.Variable):
        value = value.value
    if hasattr(value, "read_value"):  # TensorFlow's. NumPy cannot convert a distributed scalar.
        return np.asarray(value.read_value())
    return np.asarray(keras.ops.convert_to_numpy(value))


def to_bytes(array: np.ndarray) -> memoryview:
    """The array's bytes, without a copy. `memoryview(array)` refuses bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def snapshot(variables: Iterable[keras.Variable]) -> list[np.ndarray]:
    return [to_numpy(variable).copy() for variable in variables]


def assign(variables: Iterable[keras.Variable], values: Iterable[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def is_float(variable: keras.Variable) -> bool:
    return keras.backend.is_float_dtype(variable.dtype)


def unique(items: Iterable[Any]) -> list[Any]:
    """`items` without repeats, by identity: variables compare element by element."""
    return list({id(item): item for item in items}.values())


def without(items: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`items` that are not among `others`, by identity."""
    excluded = set(map(id, others))
    return [item for item in items if id(item) not in excluded]


def fingerprint(model: keras.Model) -> int:
    """A checksum of the weights, to tell whether anyone has changed them."""
    checksum = 0
    for weight in filter(is_float, model.weights):
        checksum = zlib.crc32(to_bytes(to_numpy(weight)), checksum)
    return checksum


def non_finite(model: keras.Model) -> list[str]:
    """The paths of the weights that hold NaN or infinity."""
    return [w.path for w in filter(is_float, model.weights) if not np.isfinite(to_numpy(w)).all()]


@contextlib.contextmanager
def preserved(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Puts the variables' values back on leaving, also on an exception."""
    values = snapshot(variables)
    try:
        yield
    finally:
        assign(variables, values)


def new_variable(value: Any, dtype: str = "float32", name: str = "control") -> keras.Variable:
    """A scalar that every replica holds and updates for itself."""
    initializer = keras.initializers.Constant(value)
    return keras.Variable(initializer, (), dtype, trainable=False, aggregation="none", name=name)


def leaves(optimizer: keras.Optimizer, name: str = "") -> dict[str, keras.Optimizer]:
    """The optimizers that do the updating, by name, from inside all wrappers and groups."""
    if hasattr(optimizer, "inner_optimizer"):
        return leaves(optimizer.inner_optimizer, name)
    if not hasattr(optimizer, "optimizers"):
        return {name or optimizer.name: optimizer}
    found: dict[str, keras.Optimizer] = {}
    names = getattr(optimizer, "names", None) or [part.name for part in optimizer.optimizers]
    for index, (own, part) in enumerate(zip(names, optimizer.optimizers, strict=True)):
        own = f"{own}_{index}" if names.count(own) > 1 else own
        found |= leaves(part, f"{name}_{own}" if name else own)
    return found


def nested(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizer and all those inside it, outermost first."""
    inner = [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    parts = getattr(optimizer, "optimizers", inner)
    return [optimizer, *(found for part in parts for found in nested(part))]


def share_parts(optimizers: Iterable[keras.Optimizer]) -> bool:
    """Whether one optimizer object is, or is inside, two of them."""
    parts = [part for optimizer in optimizers for part in nested(optimizer)]
    return len(unique(parts)) < len(parts)


def optimizers_of(model: keras.Model) -> dict[str, keras.Optimizer]:
    """The compiled optimizer, and any other that a user's `train_step` keeps as an attribute."""
    found = {"": model.optimizer} if model.optimizer is not None else {}
    for name, value in vars(model).items():
        if isinstance(value, keras.Optimizer):
            known = [leaf for root in found.values() for leaf in leaves(root).values()]
            if without(leaves(value).values(), known):
                found[name] = value
    return found


def all_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """The model's optimizers, and all those inside them."""
    return [part for root in optimizers_of(model).values() for part in nested(root)]


def optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    """The state of all the model's optimizers."""
    return [variable for root in optimizers_of(model).values() for variable in root.variables]


def make_optimizer(name: str, value: Any) -> keras.Optimizer:
    """An optimizer from itself, its name, its config or a factory."""
    made = value() if callable(value) else value
    made = keras.optimizers.get(made) if isinstance(made, str | dict) else made
    if not isinstance(made, keras.Optimizer):
        _checks.refuse(name, "an optimizer, its name, or a function that returns one", value)
    return made
