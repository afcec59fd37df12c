"""Averaging the members' weights, and whether that can make sense."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx import _models, _variables
from kerasx._keras import models
from kerasx.ensemble.members import label
from kerasx.state import held, learned
from kerasx.state.inventory import Inventory, Snapshot

# Independent starts give about 0, and a shared one well over 0.5 even after long training.
_LEAST_LIKENESS = 0.3


def named_weights(members: Sequence[keras.Model], name: str) -> list[list[keras.Variable]]:
    """The weights of the layer called `name` in each member."""
    found = []
    for index, member in enumerate(members):
        layers = [layer for layer in models.all_layers(member)[1:] if layer.name == name]
        if len(layers) != 1:
            names = ", ".join(
                layer.name for layer in models.all_layers(member)[1:] if layer.weights
            )
            raise ValueError(
                f"`merge_layers` must name one layer in each member, but {label(members, index)} "
                f"has {len(layers)} called {name!r}. Its layers with weights are: {names}."
            )
        found.append(layers[0].weights)
    _check_same(
        members, [[tuple(w.shape) for w in weights] for weights in found], f"layer {name!r}"
    )
    return found


def average_layers(members: Sequence[keras.Model], names: Sequence[str]) -> None:
    """Gives the named layers of every member the mean of their weights."""
    groups = [named_weights(members, name) for name in names]
    merged = [weight for group in groups for weight in group[0]]
    if groups and not _variables.without(members[0].trainable_weights, merged):
        check_shared_start(members)
    for name in names:
        layers = [next(x for x in models.all_layers(m)[1:] if x.name == name) for m in members]
        check_same_tables(members, layers)
        values = mean_state(layers)
        for layer in layers:
            Inventory(layer).show(values)


def check_same_tables(members: Sequence[keras.Model], layers: Sequence[keras.Layer]) -> None:
    """Refuses `layers`, one from each member, whose inputs stand for different things."""
    tables = [{k: v for k, v in learned.get(x).items() if "store" not in v} for x in layers]
    for index, table in enumerate(tables):
        if not learned.is_same(tables[0], table):
            raise ValueError(
                f"Weights cannot be merged: {label(members, 0)} and {label(members, index)} were "
                "adapted to different vocabularies or bins. Adapt all members to the same data."
            )


def mean_state(layers: Sequence[keras.Layer]) -> Snapshot:
    """The mean of the layers' weights and other variables."""
    states = [held.find(layer).layer_state for layer in layers]
    paths = [path for path in states[0] if all(path in state for state in states)]
    rest = mean([[state[path].get_state() for path in paths] for state in states])
    extra = {"learned": {}, "held": dict(zip(paths, rest, strict=True))}
    return [*mean([layer.weights for layer in layers]), extra]


def mean(groups: Sequence[Sequence[Any]]) -> list[np.ndarray]:
    """The mean of each weight over the groups. One that is not a float is the first group's."""
    means = []
    for same in zip(*groups, strict=True):
        first = _variables.to_numpy(same[0])
        if keras.backend.is_float_dtype(first.dtype.name):
            total = sum(_variables.to_numpy(weight).astype("float64") for weight in same)
            first = np.asarray(total / len(same)).astype(first.dtype)
        means.append(first)
    return means


def check_same_architecture(members: Sequence[keras.Model]) -> None:
    def describe(layer: keras.Layer) -> str:
        activation = getattr(getattr(layer, "activation", None), "__name__", "")
        shapes = [tuple(weight.shape) for weight in _models.own_weights(layer)]
        return f"{type(layer).__name__}({activation}) {shapes}"

    layers = [
        [describe(layer) for layer in models.all_layers(member)[1:] if _models.own_weights(layer)]
        for member in members
    ]
    _check_same(members, layers, "architecture")


def check_shared_start(members: Sequence[keras.Model]) -> None:
    """Refuses members whose hidden units do not correspond, since their mean is useless."""
    for index in range(1, len(members)):
        if (found := likeness(members[0], members[index])) < _LEAST_LIKENESS:
            raise ValueError(
                f"{label(members, 0)} and {label(members, index)} do not seem to share a starting "
                f"point: their weights have a correlation of {found:.2f}, so their mean would be "
                "useless. Train from one start (`shared_start=True`), or pass `force=True`."
            )


def likeness(a: keras.Model, b: keras.Model) -> float:
    """The correlation of two models' kernels, each counting by its size."""
    pairs = [pair for pair in zip(a.weights, b.weights, strict=True) if len(pair[0].shape) > 1]
    pairs = [pair for pair in pairs if pair[0].trainable]
    if len(pairs) < 2:
        return 1.0  # With no hidden units there is nothing to permute.
    correlations, sizes = [], []
    for pair in pairs:
        x, y = (_variables.to_numpy(weight).astype("float64") for weight in pair)
        # What all units of a layer have in common says nothing of their order.
        x, y = (z - z.mean(axis=-1 if z.shape[-1] > 1 else None, keepdims=True) for z in (x, y))
        scale = np.linalg.norm(x) * np.linalg.norm(y)
        correlations.append(np.vdot(x, y) / scale if scale else 1.0)
        sizes.append(x.size)
    return float(np.average(correlations, weights=sizes))


def _check_same(
    members: Sequence[keras.Model], descriptions: Sequence[list[Any]], what: str
) -> None:
    for index, other in enumerate(descriptions):
        if other != descriptions[0]:
            pairs = zip([*descriptions[0], "nothing"], [*other, "nothing"], strict=False)
            first, second = next(pair for pair in pairs if pair[0] != pair[1])
            raise ValueError(
                f"Weights cannot be merged: {label(members, 0)} and {label(members, index)} differ "
                f"in their {what}, with {first} against {second}."
            )
