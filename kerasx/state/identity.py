"""Whether a saved run is the one that is about to be resumed."""

import itertools
import zlib
from typing import Any

import keras
import numpy as np

from kerasx import _models, _optimizers, _variables
from kerasx._config import Configurable
from kerasx._keras import models, optimizers
from kerasx._types import Arguments
from kerasx.state.callbacks import CallbackStates

_SAMPLED_ROWS = 64


def identity(model: keras.Model, callbacks: CallbackStates) -> dict[str, list[str]]:
    """What must be the same for a saved state to fit. It leaves out names that Keras numbers."""
    return {
        "model": [
            f"{type(layer).__name__} {_describe(weight)}"
            for layer in models.all_layers(model)
            for weight in _models.own_weights(layer)
        ]
        + [f"{len(_variables.without(model.variables, model.weights))} seed generators"],
        "optimizer": [type(part).__name__ for part in _optimizers.all_optimizers(model, False)]
        + [f"state of shape {tuple(v.shape)}" for v in _optimizers.optimizer_variables(model)],
        "set of callbacks": callbacks.identity(),
    }


def difference(saved: dict[str, list[str]], now: dict[str, list[str]], tied: bool) -> str | None:
    """How two identities differ, if they do.

    Args:
        saved: The folder's.
        now: The run's.
        tied: Whether `saved` may list a weight once more for a model that shares it with a layer.
    """
    for part, ours in now.items():
        theirs, remaining = saved[part], iter(saved[part])
        if theirs == ours or (part == "model" and tied and all(x in remaining for x in ours)):
            continue
        if part == "set of callbacks":
            gone, new = (sorted(set(a) - set(b)) for a, b in ((theirs, ours), (ours, theirs)))
            return f"{part}: the folder alone has {gone}, and this run alone has {new}"
        pairs = itertools.zip_longest(theirs, ours, fillvalue="nothing")
        before, after = next(pair for pair in pairs if pair[0] != pair[1])
        return f"{part}: it has {before} where this one has {after}"
    return None


def settings(model: keras.Model, fit: Arguments) -> dict[str, str]:
    """What may be changed on purpose, though the run is then no longer the same."""
    found = _describe_data(fit) | {"loss": loss_names(model)}
    for index, layer in enumerate(models.all_layers(model)):
        if hasattr(layer, "activation"):
            found[f"layer {index} activation"] = getattr(layer.activation, "__name__", None)
        found[f"layer {index} rate"] = getattr(layer, "rate", None)
    for index, part in enumerate(_optimizers.all_optimizers(model)):
        own = {k: v for k, v in vars(part).items() if k[0] != "_" and k not in ("name", "built")}
        own["learning_rate"] = _describe_rate(part)
        found |= {f"optimizer {index} {key}": value for key, value in own.items()}
    return {key: repr(v) for key, v in found.items() if isinstance(v, int | float | str)}


def frozen(model: keras.Model) -> dict[str, str]:
    """The one setting that a callback may change in the course of a run."""
    return {"the number of trainable weights": str(len(model.trainable_weights))}


def loss_names(model: keras.Model) -> str:
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return ", ".join(
        x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in losses
    )


def _describe_data(fit: Arguments) -> dict[str, Any]:
    x = fit.get("x")
    found = {name: getattr(x, name, None) for name in ("batch_size", "seed")}
    found = {f"the data's {name}": value for name, value in found.items()}
    arrays = keras.tree.flatten(getattr(x, "arrays", (x, fit.get("y"))))
    samples = [
        _variables.to_bytes(array[:: len(array) // _SAMPLED_ROWS + 1])
        for array in arrays
        if isinstance(array, np.ndarray) and array.ndim and not array.dtype.hasobject
    ]
    checksum = zlib.crc32(b"".join(samples)) if samples else None
    return found | {"batch_size": fit.get("batch_size"), "the data's checksum": checksum}


def _describe_rate(optimizer: keras.Optimizer) -> Any:
    source = optimizers.rate_source(optimizer)
    if isinstance(source, keras.Variable):
        return float(f"{_variables.to_numpy(source):.6g}")
    return (
        repr(source) if isinstance(source, Configurable) and " at 0x" not in repr(source) else None
    )


def _describe(variable: keras.Variable) -> str:
    kind = "integer" if "int" in variable.dtype else variable.dtype
    return f"{kind} weight of shape {tuple(variable.shape)}"
