"""Which layers and weights are trainable in which epoch."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from kerasx._keras import models
from kerasx._keras.models import all_layers
from kerasx._util import _checks, _variables
from kerasx.optimizers.patterns import matches

# By `id`, the `trainable` of layers and weights.
Flags = dict[int, bool]


class Plan:
    """The epoch at which each listed layer and weight of a built model is unfrozen."""

    def __init__(
        self, model: keras.Model, stages: Mapping[int, Sequence[Any]], batch_norm: bool
    ) -> None:
        self._model, self._layers = model, all_layers(model)
        self._parts = {id(part) for part in (*self._layers, *model.weights)}
        self._learnable = _learnable(model)
        # Keras's `trainable = True` would unfreeze these along with their adapters.
        self._adapted = {
            id(weight)
            for layer in self._layers
            if getattr(layer, "lora_enabled", False)
            for weight in models.own_weights(layer)
            if weight.name in ("kernel", "embeddings")
        }
        self._epochs: dict[int, float] = {}
        listed: dict[frozenset[int], int] = {}
        for epoch, keys in stages.items():
            for key in keys:
                for found in self._find(key):
                    if listed.setdefault(frozenset(map(id, found)), epoch) != epoch:
                        _checks.refuse("stages", "such that each layer has one epoch", _name(key))
        # What is listed by itself has its own epoch, also if a model around it is listed too.
        for ids, epoch in sorted(listed.items(), key=lambda x: (len(x[0]), x[1]), reverse=True):
            self._epochs |= dict.fromkeys(ids, epoch)
        for layer in () if batch_norm else self._layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                ids = frozenset(map(id, (layer, *layer.weights)))
                self._epochs |= dict.fromkeys(ids & self._epochs.keys(), math.inf)

    def trained(self, epoch: float = 2**31) -> list[keras.Variable]:
        """The weights that are trained in `epoch`, by default in the last stage."""
        flags = self._flags(epoch)
        return [weight for weight in self._model.weights if flags[id(weight)]]

    def apply(self, epoch: int) -> bool:
        """Sets `trainable` as it is in `epoch`. Returns whether that has changed anything."""
        flags = self._flags(epoch)
        changed = flags != _get_flags(self._model)
        _set_flags(self._model, flags)
        return changed

    def _flags(self, epoch: float) -> Flags:
        flags = _get_flags(self._model) | {i: first <= epoch for i, first in self._epochs.items()}
        for layer in self._layers:
            ids = [id(weight) for weight in layer.weights]
            # A `.keras` file stores only the layers' flags, so those must reflect the weights'.
            if not self._epochs.keys().isdisjoint(ids):
                flags[id(layer)] = any(flags[i] for i in ids)
        return flags

    def _find(self, key: Any) -> list[list[Any]]:
        """For each thing that `key` stands for, the layers and weights to unfreeze with it."""
        if isinstance(key, str):
            if named := [layer for layer in self._layers if layer.name == key]:
                return [self._within(layer) for layer in named]
            if weights := [w for w in self._thawable(self._model) if _matches(key, w)]:
                return [[weight] for weight in weights]
            raise ValueError(
                "`stages` must be made of names of layers, or patterns for the paths of weights, "
                f"but {key!r} matches nothing in '{self._model.name}'. {self._suggestion(key)}"
            )
        if id(key) not in self._parts:
            _checks.refuse("stages", f"made of parts of '{self._model.name}'", _name(key))
        if isinstance(key, keras.Layer):
            return [self._within(key)]
        if id(key) not in self._learnable:
            _checks.refuse("stages", "made of weights that gradients can train", _name(key))
        return [[key]]

    def _suggestion(self, key: str) -> str:
        """What may have been meant by a name that matches nothing."""
        for pattern in f"{key}_.*", f"{key}.*":
            if found := [w.path for w in self._thawable(self._model) if _matches(pattern, w)]:
                return f"Did you mean the pattern {pattern!r}, which matches {found[0]}?"
        if near := difflib.get_close_matches(key, {layer.name for layer in self._layers}):
            return f"Did you mean {' or '.join(map(repr, near))}?"
        return f"Its layers include {', '.join(x.name for x in self._model.layers[:20])}."

    def _within(self, layer: keras.Layer) -> list[Any]:
        return [*all_layers(layer), *self._thawable(layer)]

    def _thawable(self, layer: keras.Layer) -> list[keras.Variable]:
        return [w for w in layer.weights if id(w) in self._learnable and id(w) not in self._adapted]


def _matches(key: str, weight: keras.Variable) -> bool:
    try:
        return matches(key, weight)
    except re.error:  # It was meant as a name, then.
        return False


def _name(key: Any) -> str:
    return key if isinstance(key, str) else key.path or key.name


def _learnable(model: keras.Model) -> set[int]:
    """The weights that were created trainable. Keras reveals that only when they are unfrozen."""
    flags = _get_flags(model)
    for layer in all_layers(model):  # On TensorFlow a flag is handed down only if it changes.
        layer.trainable = False
    model.trainable = True
    found = set(map(id, model.trainable_weights))
    _set_flags(model, flags)
    return found


def _get_flags(model: keras.Model) -> Flags:
    return {id(part): bool(part.trainable) for part in (*all_layers(model), *model.weights)}


def _set_flags(model: keras.Model, flags: Flags) -> None:
    def wrong(parts: Iterable[Any]) -> list[Any]:
        return [part for part in parts if part.trainable != flags[id(part)]]

    # A layer hands its flag down to all that is in it, so each round settles one more level.
    layers = all_layers(model)
    for _ in layers:
        if not (unsettled := wrong(layers)):
            break
        for layer in unsettled:
            layer.trainable = flags[id(layer)]
    for weight in wrong(_variables.unique(model.weights)):
        weight.trainable = flags[id(weight)]
