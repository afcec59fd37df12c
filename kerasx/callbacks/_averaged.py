"""Which weights an average covers, and whose steps it counts."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras

from kerasx._keras import models, optimizers
from kerasx._util import _checks, _variables
from kerasx._util._types import Variables
from kerasx.loop.planned import Planned
from kerasx.loop.run import Run

Part: TypeAlias = str | keras.Layer | None


def check_layer(layer: Any) -> Part:
    if not isinstance(layer, Part):
        _checks.refuse("layer", "None, a layer of the model, or its name", layer)
    return layer


def parts(model: keras.Model, layer: Part) -> Sequence[keras.Layer]:
    """The layers of `model` that the argument `layer` stands for."""
    if layer is None:
        return [model]
    layers = models.all_layers(model)
    if isinstance(layer, str):
        if isinstance(model, Planned) and (found := model._models_named(layer)):
            return found
        named = [getattr(model, layer, None), *(x for x in layers if x.name == layer)]
    else:
        named = [layer]
    for part in named:
        if _variables.overlap([part], layers):
            return [part]
    names = ", ".join(part.name for part in model.layers)
    _checks.refuse("layer", f"a layer of the model, such as {names}", layer)


def weights(run: Run, layer: Part) -> list[keras.Variable]:
    """The weights to average: not those that follow a schedule, nor masks with an infinity."""
    found = _variables.unique(
        weight
        for part in parts(run.model, layer)
        for inner in models.all_layers(part)
        if inner.trainable
        for weight in filter(_variables.is_float, models.own_weights(inner))
        if weight.trainable or _variables.is_finite(weight)
    )
    frozen = run.model._frozen_weights() if isinstance(run.model, Planned) else ()
    return _variables.without(found, [*run.root.driven, *frozen])


def places(model: keras.Model, averaged: Variables) -> list[int]:
    """The index of each averaged weight in `model.weights`."""
    indices = {id(weight): index for index, weight in enumerate(model.weights)}
    return [indices[id(weight)] for weight in averaged]


def check_any(found: Variables, model: keras.Model, layer: Part) -> None:
    if not found:
        name = parts(model, layer)[0].name
        raise ValueError(f"'{name}' has no trainable layers with weights to average.")


def clocks(run: Run, averaged: Variables) -> list[keras.Optimizer]:
    """The optimizers whose updates count as steps of the average."""
    return [
        optimizer
        for optimizer in run.optimizers().values()
        if not optimizer.built
        or _variables.overlap(averaged, optimizers.trained_variables(optimizer))
    ]
