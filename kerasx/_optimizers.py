"""Finding the optimizers of a model, and those inside them."""

from collections.abc import Iterable
from typing import Any

import keras

from kerasx import _checks
from kerasx._variables import unique, without


class Several:
    """An optimizer whose parts a trainer applies each by itself."""

    names: list[str]
    optimizers: list[keras.Optimizer]


def leaves(optimizer: keras.Optimizer, name: str = "") -> dict[str, keras.Optimizer]:
    """The optimizers that do the updating, by name, from inside all wrappers and groups."""
    if hasattr(optimizer, "inner_optimizer"):
        return leaves(optimizer.inner_optimizer, name)
    if not hasattr(optimizer, "optimizers"):
        return {name or optimizer.name: optimizer}
    found: dict[str, keras.Optimizer] = {}
    names = [part.name for part in optimizer.optimizers]
    names = optimizer.names if isinstance(optimizer, Several) else names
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
    found: dict[str, keras.Optimizer] = {}
    for name, value in [("", getattr(model, "optimizer", None)), *vars(model).items()]:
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
