"""What a checkpoint says of each variable. For a small model that takes longer than its copy."""

import weakref
from typing import NamedTuple

import keras

from kerasx._keras import models
from kerasx._keras.optimizers import rate_source, trained_variables
from kerasx._util._types import Data, State
from kerasx.runs import identity, locating
from kerasx.runs import optimizers as stored
from kerasx.state import optimizers


class Layout(NamedTuple):
    """A checkpoint's "identity" and "places", and the `slots` of each optimizer."""

    identity: identity.Identity
    places: State
    slots: dict[str, dict[str, int]]


class Layouts:
    """Works a model's layout out anew whenever it has other layers, optimizers or variables."""

    PARTS = ("model", "optimizers", "more_optimizers")

    def __init__(self, model: keras.Model, data: Data) -> None:
        self._model, self._data = model, data
        self._layout: Layout | None = None
        self._keys: list[object] = []
        self._sources: list[weakref.ref[object]] = []  # A replaced optimizer must be freed.

    def of(self, state: State) -> Layout:
        """The layout of `state`, which has the inventory's `PARTS` as variables."""
        model, parts = self._model, optimizers.by_key(self._model)
        sources = [*models.all_layers(model), *state["model"], *stored.flat(state)]
        keys: list[object] = [*parts, *state["more_optimizers"]]
        for part in parts.values():
            sources += [part, *trained_variables(part)]
            sources += [rate] if isinstance(rate := rate_source(part), keras.Variable) else []
            keys += [part.built, part.use_ema, part.gradient_accumulation_steps]
        keys += map(id, sources)
        # An `id` tells objects apart only while they live.
        if self._layout is None or keys != self._keys or any(x() is None for x in self._sources):
            self._layout = Layout(
                identity.identity(model, self._data),
                locating.describe(model, state),
                stored.slots_in(model, state),
            )
            self._keys, self._sources = keys, list(map(weakref.ref, sources))
        return self._layout
