"""The state of callbacks, ours, stock ones and the user's, and the identity of a run."""

import collections
import inspect
import zlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from kerasx import _state
from kerasx._config import Configurable
from kerasx._private import models, optimizers
from kerasx._private.fit import Loop

_SAMPLED_ROWS = 64
_STOCK_STATE = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
}


def _stock_attributes(callback: Any) -> tuple[str, ...]:
    return next((names for cls, names in _STOCK_STATE.items() if isinstance(callback, cls)), ())


def can_keep(callback: Any) -> bool:
    has_protocol = hasattr(callback, "get_state") and hasattr(callback, "set_state")
    return has_protocol or bool(_stock_attributes(callback))


def kept(callbacks: Iterable[Any]) -> dict[str, Any]:
    """The callbacks that bear on the result, by names that do not depend on their order."""
    found, seen = {}, collections.Counter[str]()
    for callback in callbacks:
        if can_keep(callback) and not getattr(callback, "_only_watches", False):
            name = type(callback).__name__
            name = f"keras.{name}" if type(callback).__module__.startswith("keras.") else name
            seen[name] += 1
            found[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return found


def get_states(callbacks: Iterable[Any]) -> dict[str, Any]:
    return {
        name: callback.get_state()
        if hasattr(callback, "get_state")
        else {key: getattr(callback, key) for key in _stock_attributes(callback)}
        for name, callback in kept(callbacks).items()
    }


def set_states(callbacks: Iterable[Any], states: dict[str, Any]) -> None:
    for name, callback in kept(callbacks).items():
        if hasattr(callback, "set_state"):
            callback.set_state(states[name])
        else:
            vars(callback).update(states[name])


def identity(model: keras.Model, callbacks: Iterable[Any]) -> dict[str, list[str]]:
    """What must be the same for a saved state to fit. It leaves out names that Keras numbers."""
    return {
        "model": [
            f"{type(layer).__name__} {_describe(weight)}"
            for layer in models.all_layers(model)
            for weight in models.own_weights(layer)
        ]
        + [f"{len(_state.without(model.variables, model.weights))} seed generators"],
        "optimizer": [type(part).__name__ for part in _state.all_optimizers(model)]
        + [f"state of shape {tuple(v.shape)}" for v in _state.optimizer_variables(model)],
        "set of callbacks": sorted(
            name + detail
            for name, callback in kept(callbacks).items()
            for detail in getattr(callback, "_identity", lambda: [""])()
        ),
    }


def settings(model: keras.Model, callbacks: Iterable[Any], fit: Loop) -> dict[str, str]:
    """What may be changed on purpose, though the run is then no longer the same."""
    losses = keras.tree.flatten(getattr(model, "loss", None))
    found = _describe_data(fit) | {"loss": ", ".join(map(_name_of, losses))}
    for index, layer in enumerate(models.all_layers(model)):
        if hasattr(layer, "activation"):
            found[f"layer {index} activation"] = getattr(layer.activation, "__name__", None)
        found[f"layer {index} rate"] = getattr(layer, "rate", None)
    for index, part in enumerate(_state.all_optimizers(model)):
        found |= {f"optimizer {index} {key}": value for key, value in vars(part).items()}
        found[f"optimizer {index} learning_rate"] = _describe_rate(part)
    for name, callback in kept(callbacks).items():
        if isinstance(callback, Configurable):
            found |= {
                f"{name} {key}": value
                for key, value in vars(callback).items()
                if key in _argument_names(callback)
            }
    ignored = ("name", "built", "verbose", "filepath", "save_path")
    return {
        key: repr(value)
        for key, value in found.items()
        if isinstance(value, int | float | str)
        and not (last := key.split()[-1]).startswith("_")
        and last not in ignored
    }


def _name_of(loss: Any) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def _describe_data(fit: Loop) -> dict[str, Any]:
    x = fit["x"]
    found = {name: getattr(x, name, None) for name in ("batch_size", "seed")}
    found = {f"the data's {name}": value for name, value in found.items()}
    arrays = keras.tree.flatten(getattr(x, "arrays", (x, fit["y"])))
    samples = [
        _state.to_bytes(array[:: len(array) // _SAMPLED_ROWS + 1])
        for array in arrays
        if isinstance(array, np.ndarray) and array.ndim and not array.dtype.hasobject
    ]
    checksum = zlib.crc32(b"".join(samples)) if samples else None
    return found | {"batch_size": fit["batch_size"], "the data's checksum": checksum}


def _argument_names(callback: Any) -> Any:
    return inspect.signature(type(callback)).parameters


def _describe_rate(optimizer: keras.Optimizer) -> Any:
    source = optimizers.rate_source(optimizer)
    if isinstance(source, keras.Variable):
        return float(f"{_state.to_numpy(source):.6g}")
    return (
        repr(source) if isinstance(source, Configurable) and " at 0x" not in repr(source) else None
    )


def _describe(variable: keras.Variable) -> str:
    kind = "integer" if "int" in variable.dtype else variable.dtype
    return f"{kind} weight of shape {tuple(variable.shape)}"
