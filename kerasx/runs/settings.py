"""What may be changed between two starts of a run, though it is then no longer the same run.

Each setting is a name and a short text. They come from Keras's own configs.
"""

import contextlib
import contextvars
import functools
import inspect
import math
import os
import re
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasx._keras import models, optimizers
from kerasx._util import _optimizers, _variables, _walk
from kerasx._util._constants import to_bytes
from kerasx._util._patching import patched, setting, together
from kerasx._util._secrets import hidden
from kerasx._util._types import Arguments, Context, Data, Function
from kerasx.runs import contents
from kerasx.schedules import reduced
from kerasx.schedules._parts import spanning

Settings = dict[str, str]
_PLAIN = (type(None), bool, int, float, str)
_MOST_DEPTH, _MOST_ITEMS, _MOST_TEXT = 12, 1000, 120
_PIECE, _MOST_NUMBERS = 2**20, 2**26  # Of a larger array, evenly spaced pieces are compared.
_FIT = ("batch_size", "class_weight", "shuffle", "steps_per_epoch", "validation_steps")
_OF_BATCHES = ("batch_size", "seed", "shuffle", "selections")
_HOW_STEPS_RUN = ("jit_compile", "run_eagerly", "steps_per_execution")
# What only makes the first state, or is state, or is found elsewhere.
_NOT_OF_LAYERS = ("initializer", "seed", "dtype", "layers", "vocabulary_size", "bin_boundaries")
_places = contextvars.ContextVar[dict[int, str] | None]("places", default=None)


def of_run(model: keras.Model, fit: Arguments, callbacks: Iterable[object]) -> Settings:
    """`fit` holds every argument, with the validation split made."""
    found = {name: fit[name] for name in (*_FIT, "validation_freq")}
    found |= _data("the data", fit["x"]) | {"y": fit["y"], "sample_weight": fit["sample_weight"]}
    found |= _data("validation_data", fit["validation_data"])
    for index, layer in enumerate(models.all_layers(model)):
        found |= {f"layer {index} {key}": value for key, value in of_layer(layer).items()}
    for index, part in enumerate(_optimizers.all_optimizers(model)):
        found |= {f"optimizer {index} {key}": value for key, value in _optimizer(part).items()}
    schedulers = [c for c in callbacks if isinstance(c, keras.callbacks.LearningRateScheduler)]
    found["LearningRateScheduler"] = [callback.schedule for callback in schedulers]
    with as_given(*map(optimizers.rate_source, _optimizers.all_optimizers(model))):
        return described(found | _compiled(model)) | of_loss(model) | frozen(model)


def as_given(*values: object) -> Context:
    """A context in which the schedules among `values` lack the lengths that `fit` has set."""
    fitted = [s for value in values for s, _ in spanning(value) if s._set_by_fit]
    return together(patched(s, total_steps=None, _stretch=None) for s in fitted)


def of_loss(model: keras.Model) -> Settings:
    found = {k: v for k, v in _compiled(model).items() if k in ("loss", "loss_weights")}
    return described(found) | {"loss": repr(loss_names(model))}


def of_validation(fit: Arguments) -> Settings:
    """The examples in the validation data, as far as they can be told, in whatever batches."""
    found = _data("validation_data", fit["validation_data"])
    return described({"validation_data": found["validation_data"]})


def of_scored_data(fit: Arguments, monitor: str) -> Settings:
    """The data that a logged value comes from."""
    names = ["validation_data"] if monitor.startswith("val_") else ["x", "y", "sample_weight"]
    data = [getattr(fit[name], "arrays", fit[name]) for name in names]
    return described(dict(zip(names, data, strict=True)))


def frozen(model: keras.Model) -> Settings:
    """The settings that a callback may change in the course of a run, by unfreezing layers."""
    found: Arguments = {"the number of trainable weights": len(model.trainable_weights)}
    found |= {f"layer {i} trainable": x.trainable for i, x in enumerate(models.all_layers(model))}
    for index, part in enumerate(_optimizers.all_optimizers(model)):
        if factors := vars(part).get("_factors"):
            found[f"optimizer {index} factors"] = list(factors)
    return described(found)


def rounded(rate: float) -> float:
    """A learning rate as the settings show it: to the digits that a float32 is sure to hold."""
    return float(f"{rate:.6g}")


def loss_names(model: keras.Model) -> str:
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return ", ".join(
        x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in losses
    )


def changes(saved: Settings, now: Settings) -> list[str]:
    """The differences in settings that both have: another Keras may have more or fewer."""
    changed = [name for name, old in saved.items() if now.get(name, old) != old]
    return [f"{shown(name)} was {saved[name]} and is {now[name]}" for name in changed]


def shown(name: str) -> str:
    """A setting's name as it is printed. A schedule's own `learning_rate` would double the word."""
    return re.sub(r"\blearning_rate (?=learning_rate\b)", "schedule's ", name)


def described(values: Mapping[str, Any], model: keras.Model | None = None) -> Settings:
    """With `model`, its layers and weights among the values are told apart by their places."""
    places = None if model is None else dict(_places_in(model, ""))
    # Keras warns of lambdas in a config.
    with warnings.catch_warnings(action="ignore"), setting(_places, places):
        return dict(pair for name, value in values.items() for pair in _describe(name, value, 0))


def _places_in(layer: keras.Layer, place: str) -> Iterator[tuple[int, str]]:
    """The `id` of each layer and weight, with a path of numbers: Keras's names vary by process."""
    yield id(layer), place
    for index, weight in enumerate(models.own_weights(layer)):
        yield id(weight), f"{place} weight {index}"
    for index, inner in enumerate(models.all_layers(layer, recursive=False)[1:]):
        yield from _places_in(inner, f"{place}/{index}")


def _describe(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    """A line for `value`, and lines for what is in it."""
    text, inside = _open(value.item() if isinstance(value, np.generic) else value)
    if len(text := hidden(text)) > _MOST_TEXT:
        text = f"{text[: _MOST_TEXT // 2]}... (checksum {zlib.crc32(ascii(text).encode())})"
    yield name, text
    if _places.get() is not None and isinstance(value, Mapping) and text.endswith(" items"):
        yield from _describe(f"{name} keys", sorted(map(str, value)), depth)
    for key, item in list(inside.items())[:_MOST_ITEMS] if depth < _MOST_DEPTH else ():
        if key != "name":  # Keras numbers names.
            yield from _describe(f"{name} {key}", item, depth + 1)


def _open(value: Any) -> tuple[str, Mapping[Any, Any]]:
    """A text for `value`, and the items in it that get lines of their own."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, _PLAIN):
        return repr(value), {}
    if isinstance(value, Mapping) and value.keys() >= {"class_name", "config"}:  # Serialized.
        kind, config = str(value["class_name"]), value["config"]
        if kind == "__tuple__":
            return _open(config["value"])
        if not isinstance(config, Mapping):
            return repr(config) if isinstance(config, str) else kind, {}
        is_opaque = kind == "__lambda__" or config.keys() & {"trainable", "layers"}
        return kind, {} if is_opaque else config
    if isinstance(value, Mapping | list | tuple):
        items = dict(value if isinstance(value, Mapping) else enumerate(value))
        if not all(isinstance(item, _PLAIN) for item in items.values()):
            return f"{len(items)} items", items
        if isinstance(value, Mapping):
            return repr(dict(sorted(items.items(), key=str))), {}
        return repr(list(value)), {}
    if isinstance(value, keras.Variable | keras.Layer):
        place = (_places.get() or {}).get(id(value))
        return type(value).__name__, {} if place is None else {"place": place}
    if isinstance(value, _AsRead):
        return _array(value.array, _variables.narrowed), {}
    if contents.is_dataset(value):
        return type(value).__name__, contents.of_dataset(value)
    if hasattr(value, "shape") and hasattr(value, "__array__"):
        return _array(value), {}
    if isinstance(value, functools.partial):
        return "partial", {"function": value.func, "arguments": value.args, **value.keywords}
    if inspect.isfunction(value):
        return value.__name__, _of_function(value) if _walk.is_users(value) else {}
    return type(value).__name__, _config(value)


def _config(value: Any) -> Arguments:
    """`get_config()`, or without that, the attributes that are named like constructor arguments."""
    with contextlib.suppress(Exception):  # A user's class need have none that works.
        return dict(value.get_config())
    return _walk.arguments_of(value) if _walk.is_users(value) else {}


def _numbers(function: Any) -> list[float]:
    """The numbers that are written in a function, or that it was made with."""
    held = list(function.__code__.co_consts)
    held += [value for _, value in _walk.contents(function)]
    return [value for value in held if isinstance(value, int | float)]


def _of_function(function: Any) -> Arguments:
    code = function.__code__
    used = {name: function.__globals__.get(name) for name in code.co_names}
    lists = {name: x for name, x in [*used.items(), *_walk.contents(function)] if _is_numbers(x)}
    return {
        "numbers": _numbers(function),
        "globals": {name: x for name, x in used.items() if isinstance(x, int | float)},
        **lists,
        # Another Python compiles the same source to other code.
        f"code on {sys.implementation.cache_tag}": zlib.crc32(
            code.co_code + " ".join(code.co_names).encode()
        ),
    }


def _is_numbers(value: object) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list | tuple) and {*map(type, items)} in ({int}, {float}, {int, float})


class _AsRead:
    """An array of `batches`, which converts float64 as it reads it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def _array(array: Any, convert: Function = np.asarray) -> str:
    shape, checksum = tuple(array.shape), 0
    array = array if shape else _variables.to_numpy(array).reshape(1)
    rows = max(_PIECE // max(math.prod(shape[1:]), 1), 1)
    for start in range(0, len(array), rows)[:: math.prod(shape) // _MOST_NUMBERS + 1]:
        piece = array[start : start + rows]
        piece = _variables.to_numpy(piece) if keras.ops.is_tensor(piece) else convert(piece)
        if piece.dtype.hasobject:  # The repr of any other object may hold its address.
            text = ascii([x for x in piece.flat if isinstance(x, (*_PLAIN, bytes))])
            piece = np.frombuffer(text.encode(), "uint8")
        checksum = zlib.crc32(to_bytes(piece), checksum)
    return f"an array of shape {shape} with checksum {checksum}"


def _data(name: str, data: Data) -> Arguments:
    """Arrays by their content, and a dataset by what it tells without being read."""
    if hasattr(data, "arrays"):
        how = {f"{name}'s {key}": getattr(data, key, None) for key in _OF_BATCHES}
        arrays = keras.tree.map_structure(_AsRead, data.arrays)
        return how | {name: arrays, f"{name}'s number of batches": len(data)}
    if data is None or all(x is None or hasattr(x, "shape") for x in keras.tree.flatten(data)):
        return {name: data}
    found = {f"{name}'s {key}": getattr(data, key, None) for key in ("batch_size", "seed")}
    with contextlib.suppress(TypeError, NotImplementedError):
        found[f"{name}'s number of batches"] = len(data)
    return found | {name: "a dataset"}


def seeds_and_initializers(layer: keras.Layer) -> Arguments:
    """What `of_layer` leaves out because it only makes the first state."""
    return {k: v for k, v in _layer_config(layer).items() if k.endswith(("initializer", "seed"))}


def _layer_config(layer: keras.Layer) -> Arguments:
    # These hold only other layers, or would pickle what they hold.
    holder = isinstance(
        layer, models.Functional | keras.Sequential | keras.layers.TorchModuleWrapper
    )
    with warnings.catch_warnings(action="ignore"):
        return {} if holder else _config(layer)


def of_layer(layer: keras.Layer) -> Arguments:
    config = _layer_config(layer)
    config = {k: v for k, v in config.items() if k != "name" and not k.endswith(_NOT_OF_LAYERS)}
    config["activity_regularizer"] = layer.activity_regularizer
    if isinstance(layer, keras.layers.Lambda):
        config["its function"] = layer.function
    return config | {"class": type(layer).__name__, "dtype": layer.dtype_policy.name}


def _optimizer(optimizer: keras.Optimizer) -> Arguments:
    config = {k: v for k, v in vars(optimizer).items() if k[0] != "_" and isinstance(v, _PLAIN)}
    config |= _config(optimizer)
    if _optimizers.is_leaf(optimizer):
        rate = reduced.base_of(optimizers.rate_source(optimizer))
        is_float = isinstance(rate, keras.Variable)
        config["learning_rate"] = rounded(_variables.to_numpy(rate).item()) if is_float else rate
    # Inner optimizers are described by themselves. Multipliers are compared by `frozen`, as
    # factors, since their patterns hold names that Keras numbers.
    skipped = (
        "name",
        "built",
        "optimizer",
        "inner_optimizer",
        "optimizer_map",
        "multipliers",
        "layers",
        "group_by",
        "rules",
    )
    return {key: value for key, value in config.items() if key not in skipped}


def _compiled(model: keras.Model) -> Arguments:
    found = dict(models.compile_arguments(model))
    if type(model).get_compile_config is not keras.Model.get_compile_config:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            found = model.get_compile_config() | {"loss": getattr(model, "loss", None)}
    return {k: v for k, v in found.items() if k not in _HOW_STEPS_RUN and "optimizer" not in k}
