"""Finding the optimizers of a model, and those inside them."""

import types
from collections.abc import Iterable
from typing import Any

import keras

from kerasx._util import _checks, _walk
from kerasx._util._variables import overlap, unique, without


class OptimizerGroup:
    """An optimizer that holds named optimizers, which a trainer applies separately."""

    names: list[str]
    optimizers: list[keras.Optimizer]


class FollowsWeights:
    """An optimizer with state that derives from the weights."""

    built: bool

    def _restart(self, only: list[keras.Variable] | None = None) -> None:
        """Resets that state after an outside change to all weights, or to `only` those."""
        raise NotImplementedError

    def _later_variables(self) -> list[keras.Variable]:
        """Its variables that the first release did not save. Zero is a valid value for each."""
        raise NotImplementedError


def recomputes_weights(optimizer: keras.Optimizer) -> bool:
    """Whether it recomputes the weights from its own state, which undoes outside changes."""
    return any(cls.__name__ in ("Ftrl", "ScheduleFreeAdamW") for cls in type(optimizer).__mro__)


def later_variables(optimizers: Iterable[keras.Optimizer]) -> list[keras.Variable]:
    """The variables of `optimizers` that checkpoints of kerasx's first release do not hold."""
    following = [part for part in optimizers if isinstance(part, FollowsWeights) and part.built]
    return [variable for part in following for variable in part._later_variables()]


def leaves(optimizer: keras.Optimizer, name: str = "") -> dict[str, keras.Optimizer]:
    """The optimizers that do the updating, by name, from inside all wrappers and groups."""
    if hasattr(optimizer, "inner_optimizer"):
        return leaves(optimizer.inner_optimizer, name)
    if not hasattr(optimizer, "optimizers"):
        return {name or optimizer.name: optimizer}
    found: dict[str, keras.Optimizer] = {}
    names = [part.name for part in optimizer.optimizers]
    names = optimizer.names if isinstance(optimizer, OptimizerGroup) else names
    for index, (own, part) in enumerate(zip(names, optimizer.optimizers, strict=True)):
        own = f"{own}_{index}" if names.count(own) > 1 else own
        found |= leaves(part, f"{name}_{own}" if name else own)
    return found


def nested(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizer and all those inside it, outermost first."""
    inner = [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    parts = getattr(optimizer, "optimizers", inner)
    return [optimizer, *(found for part in parts for found in nested(part))]


def is_leaf(optimizer: keras.Optimizer) -> bool:
    """Whether it updates the weights itself, and holds no other optimizer."""
    return len(nested(optimizer)) == 1


def share_parts(optimizers: Iterable[keras.Optimizer]) -> bool:
    """Whether the same optimizer object occurs twice, among `optimizers` or inside them."""
    parts = [part for optimizer in optimizers for part in nested(optimizer)]
    return len(unique(parts)) < len(parts)


def optimizers_of(model: keras.Model, deep: bool = True) -> dict[str, keras.Optimizer]:
    """The compiled optimizer, and any other that the model keeps for a user's `train_step`.

    Args:
        model: The model to search. The compiled optimizers of models nested in it do not count.
        deep: Whether to look inside the model's attributes too, such as lists and objects.
    """
    held = [("", getattr(model, "optimizer", None)), *vars(model).items()]
    if deep and has_users_step(model):
        things = list(_walk.walk(model, {}, _may_hold_optimizers))
        compiled = [x.optimizer for _, x in things if isinstance(x, keras.Model) and x.compiled]
        held += [("_".join(path), x) for path, x in things if not overlap([x], compiled)]
    found: dict[str, keras.Optimizer] = {}
    for name, value in held:
        if isinstance(value, keras.Optimizer) and not overlap([value], found.values()):
            known = [leaf for root in found.values() for leaf in leaves(root).values()]
            if without(leaves(value).values(), known):
                found[name] = value
    return found


def has_users_step(model: keras.Model) -> bool:
    """Whether the model's class, or the model itself, has a `train_step` that the user wrote."""
    return _walk.is_users(type(model).train_step) or _walk.is_users(model.train_step)


def _may_hold_optimizers(value: Any) -> bool:
    return _walk.is_users(value) and not isinstance(value, keras.Optimizer | types.FunctionType)


def all_optimizers(model: keras.Model, deep: bool = True) -> list[keras.Optimizer]:
    """The model's optimizers, and all those inside them."""
    return [part for root in optimizers_of(model, deep).values() for part in nested(root)]


def optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    """The variables of the model's own optimizers, without their `later_variables`."""
    found = [v for root in optimizers_of(model, deep=False).values() for v in root.variables]
    return without(found, later_variables(all_optimizers(model, deep=False)))


def make_optimizer(name: str, value: Any) -> keras.Optimizer:
    """An optimizer from itself, its name, its config or a factory."""
    made = value() if callable(value) else value
    made = keras.optimizers.get(made) if isinstance(made, str | dict) else made
    if not isinstance(made, keras.Optimizer):
        _checks.refuse(name, "an optimizer, its name, or a function that returns one", value)
    return made


def applied(model: keras.Model) -> list[keras.Optimizer]:
    """The optimizers whose `apply` a step calls. A trainer calls each part of its group."""
    roots = optimizers_of(model).values()
    return [
        part
        for root in roots
        for part in (root.optimizers if isinstance(root, OptimizerGroup) else [root])
    ]
