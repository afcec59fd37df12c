"""Whether models are alike enough for their weights to be merged."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx._keras import models
from kerasx._util import _variables
from kerasx.ensemble import effective
from kerasx.runs import settings
from kerasx.state import learned

# Independent starts give about 0, and a shared one well over 0.5 even after long training.
_LEAST_CORRELATION = 0.3
_MOST_COMPARED = 2**18
# Layers and settings, by parts of their names, that do not change what a model predicts.
_IDLE_LAYERS = ("Dropout", "Noise", "Random", "ActivityRegularization", "InputLayer")
_IDLE_SETTINGS = ("regularizer", "constraint", "dropout", "momentum", "trainable", "dtype", "lora")


def check_same_architecture(layers: Sequence[keras.Layer], labels: Sequence[str]) -> None:
    """Refuses layers or models that differ in architecture. LoRA adapters are ignored."""

    def describe(layer: keras.Layer) -> str:
        activation = getattr(getattr(layer, "activation", None), "__name__", "")
        shapes = [tuple(weight.variable.shape) for weight in effective.own_weights(layer)]
        return f"{type(layer).__name__}({activation}) {shapes}"

    described = [
        [describe(part) for part in models.all_layers(layer)[1:] if effective.own_weights(part)]
        for layer in layers
    ]
    check_same(labels, described, "architecture")
    check_same(labels, list(map(effective.shapes, layers)), "architecture")


def check_same_settings(networks: Sequence[keras.Model], labels: Sequence[str]) -> None:
    """Refuses other activations, scalings or the like. A merged model has one model's."""

    def lines(network: keras.Model) -> list[str]:
        return [
            f"{type(layer).__name__}'s {name} {text}"
            for layer in models.all_layers(network)[1:]
            if not any(word in type(layer).__name__ for word in _IDLE_LAYERS)
            for name, text in settings.described(settings.of_layer(layer)).items()
            if not any(word in name for word in _IDLE_SETTINGS)
        ]

    check_same(labels, list(map(lines, networks)), "settings")


def check_same_tables(layers: Sequence[keras.Layer], labels: Sequence[str]) -> None:
    """Refuses layers that were adapted to different vocabularies or bins."""
    tables = [{k: v for k, v in learned.get(x).items() if "store" not in v} for x in layers]
    for label, table in zip(labels, tables, strict=True):
        if not learned.is_same(tables[0], table):
            raise ValueError(
                f"Weights cannot be merged: {labels[0]} and {label} were adapted to different "
                "vocabularies or bins. Adapt all of them to the same data."
            )


def unrelated_message(networks: Sequence[keras.Model], labels: Sequence[str]) -> str | None:
    """A message if the models do not seem to share a starting point, and otherwise None."""
    for network, label in zip(networks[1:], labels[1:], strict=True):
        if (found := _correlation(networks[0], network)) < _LEAST_CORRELATION:
            return (
                f"{labels[0]} and {label} do not seem to share a starting point: their weights "
                f"have a correlation of {found:.2f}, so merging them would be useless."
            )
    return None


def check_shared_start(members: Sequence[keras.Model], labels: Sequence[str]) -> None:
    if message := unrelated_message(members, labels):
        raise ValueError(
            f"{message} Train from one start (`shared_start=True`), or pass `force=True`."
        )


def _correlation(a: keras.Model, b: keras.Model) -> float:
    """The correlation of two models' trained kernels, without adapters, weighted by size."""
    pairs = zip(effective.weights(a), effective.weights(b), strict=True)
    kernels = [
        (x.variable, y.variable)
        for x, y in pairs
        if len(x.variable.shape) > 1 and (x.variable.trainable or x.factors)
    ]
    if len(kernels) < 2:
        return 1.0  # With no hidden units there is nothing to permute.
    correlations, sizes = [], [math.prod(x.shape) for x, _ in kernels]
    for pair, size in zip(kernels, sizes, strict=True):
        rows = slice(None, None, size // _MOST_COMPARED + 1)
        x, y = (_variables.to_numpy(kernel.value[rows]).astype("float64") for kernel in pair)
        # What all units of a layer have in common says nothing of their order.
        x, y = (z - z.mean(axis=-1 if z.shape[-1] > 1 else None, keepdims=True) for z in (x, y))
        scale = np.linalg.norm(x) * np.linalg.norm(y)
        correlations.append(np.vdot(x, y) / scale if scale else 1.0)
    return float(np.average(correlations, weights=sizes))


def check_same(labels: Sequence[str], descriptions: Sequence[list[Any]], what: str) -> None:
    if found := _difference(labels, descriptions, what):
        raise ValueError(f"Weights cannot be merged: {found}")


def _difference(labels: Sequence[str], descriptions: Sequence[list[Any]], what: str) -> str | None:
    for label, other in zip(labels, descriptions, strict=True):
        if other != descriptions[0]:
            pairs = zip([*descriptions[0], "nothing"], [*other, "nothing"], strict=False)
            first, second = next(pair for pair in pairs if pair[0] != pair[1])
            return f"{labels[0]} and {label} differ in their {what}, with {first} against {second}."
    return None
