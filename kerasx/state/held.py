"""State that a model holds, and `model.variables` does not list."""

import dataclasses
import functools
import inspect
import random
import types
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from kerasx._keras import models
from kerasx._util import _optimizers, _variables, _walk
from kerasx._util._types import Part
from kerasx.backends import backend

_ENTERED = (keras.Loss, keras.Model, keras.callbacks.LambdaCallback)
_STATEFUL = (keras.Layer, keras.Optimizer, keras.Variable, keras.random.SeedGenerator)


@dataclasses.dataclass
class Held:
    """What was found, each by its attribute path, which is the same when a script is run again.

    Attributes:
        layer_state: Such as a stateful RNN's, or the buffers of a torch module.
        variables: Those of the losses and of frozen helpers. They do not decide the outputs.
        generators: Random generators, and the backend's own optimizers.
        optimizers: Those beyond the model's own attributes.
    """

    layer_state: dict[str, Part] = dataclasses.field(default_factory=dict)
    variables: dict[str, Part] = dataclasses.field(default_factory=dict)
    generators: dict[str, Part] = dataclasses.field(default_factory=dict)
    optimizers: dict[str, keras.Optimizer] = dataclasses.field(default_factory=dict)


def find(model: keras.Layer) -> Held:
    held, layers = Held(), models.all_layers(model)
    variables = model.variables
    known = [*layers, *variables, *_variables.values_of(variables), *model.metrics_variables]
    known += _optimizers.all_optimizers(model, deep=False)
    seen = {id(thing): thing for thing in known}
    listed = set(seen)
    for index, layer in enumerate(layers):
        if hasattr(layer, "adapt") and not _walk.is_users(layer):
            continue  # `learned.py` keeps its tables.
        _add(held, held.layer_state, f"layer {index}", layer, listed)
        for path, value in _walk.walk(layer, seen, _enters, _matters):
            if not isinstance(value, types.FunctionType):
                where = held.variables if path[0] == "loss" else held.layer_state
                _add(held, where, f"layer {index} {'.'.join(path)}", value, listed)
    for index, optimizer in enumerate(_optimizers.all_optimizers(model, deep=False)):
        if _walk.is_users(optimizer):
            held.generators |= generators_in(f"optimizer {index}", vars(optimizer), model)
    return held


def generators_in(name: str, holder: object, model: keras.Model) -> dict[str, Part]:
    """The generators of something beside the model, such as a callback or a dataset."""
    seen = {id(thing): thing for thing in models.all_layers(model)}
    found = ((path, _generator(value)) for path, value in _walk.walk([holder], seen, _enters))
    return {".".join([name, *path[1:]]): part for path, part in found if part}


def variable_part(variable: keras.Variable) -> Part:
    return Part(lambda: variable, variable.assign)


def python_part(generator: Any) -> Part:
    """For `random.Random`, or the module `random`."""
    return Part(generator.getstate, lambda s: generator.setstate((s[0], tuple(s[1]), s[2])))


def numpy_part(generator: Any) -> Part:
    """For `np.random.RandomState`, or the module `np.random`."""
    return Part(lambda: generator.get_state(legacy=False), generator.set_state)


def _enters(value: Any) -> bool:
    stock = isinstance(value, _ENTERED) or type(value).__module__.startswith("torch.utils.data.")
    return (stock or _walk.is_users(value)) and not isinstance(value, keras.Optimizer)


@functools.lru_cache(1024)
def _matters(cls: type) -> bool:
    """False for most of what a stock layer holds, such as numbers, initializers and nodes."""
    if cls.__module__.startswith("keras.") or cls in (set, inspect.Signature):
        return _walk.is_container(cls) or issubclass(cls, (*_ENTERED, *_STATEFUL))
    return _walk.is_not_plain(cls)


def _add(held: Held, variables: dict[str, Part], path: str, value: Any, listed: set[int]) -> None:
    def unlisted(found: Iterable[keras.Variable]) -> dict[str, Part]:
        new = [variable for variable in found if id(variable) not in listed]
        listed.update(map(id, new))
        return {f"{path}.{index}": variable_part(variable) for index, variable in enumerate(new)}

    if isinstance(value, keras.Optimizer):
        held.optimizers[path] = value
    elif isinstance(value, keras.random.SeedGenerator):
        held.generators |= unlisted([value.state])
    elif generator := _generator(value):
        held.generators[path] = generator
    elif isinstance(value, keras.Variable):
        variables |= unlisted([value])
    elif not isinstance(value, keras.Metric):
        if isinstance(value, keras.Layer) and id(value) not in listed:  # Keras does not see it.
            held.generators |= unlisted(_variables.without(value.variables, value.weights))
            (variables if value.trainable else held.variables).update(unlisted(value.weights))
        variables |= {f"{path}.{name}": part for name, part in backend.buffers(value).items()}


def _generator(value: Any) -> Part | None:
    if isinstance(value, keras.random.SeedGenerator):
        return variable_part(value.state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Part(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, np.random.RandomState):
        return numpy_part(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return python_part(value)
    return backend.state_of(value)
