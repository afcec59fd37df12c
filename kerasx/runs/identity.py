"""Whether a saved run has the weights of the one that is about to be resumed."""

import itertools

import keras

from kerasx._keras import models
from kerasx._util import _variables
from kerasx._util._types import Data, Variables

Identity = dict[str, list[str]]


def identity(model: keras.Model, data: Data) -> Identity:
    """What must be the same for a saved state to fit. It leaves out names that Keras numbers."""
    # With other folds, restored members would be validated on what they have trained on.
    folds = getattr(data, "folds_left_out", None)
    return ({"choice of folds": folds} if folds else {}) | {"model": of_model(model)}


def of_model(model: keras.Model, absent: Variables = ()) -> list[str]:
    return [f"{type(layer).__name__} {_describe(w)}" for layer, w in _weights(model, absent)]


def difference(saved: Identity, now: Identity, model: keras.Model, tied: bool) -> str | None:
    """How two identities differ, if they do.

    Args:
        saved: The folder's.
        now: The run's.
        model: The model that `now` is of.
        tied: Whether `saved` may list a weight once more for a model that shares it with a layer.
    """
    for part, ours in now.items():
        theirs = saved.get(part, [])
        remaining = iter(theirs)
        if theirs == ours or (part == "model" and tied and all(x in remaining for x in ours)):
            continue
        pairs = enumerate(itertools.zip_longest(theirs, ours, fillvalue="nothing"))
        index, (before, after) = next(item for item in pairs if item[1][0] != item[1][1])
        paths = [f" ('{weight.path}')" for _, weight in _weights(model) if part == "model"]
        return f"{part}: it has {before} where this one has {after}{''.join(paths[index:][:1])}"
    return None


def _weights(
    model: keras.Model, absent: Variables = ()
) -> list[tuple[keras.Layer, keras.Variable]]:
    return [
        (layer, weight)
        for layer in models.all_layers(model)
        for weight in _variables.without(models.own_weights(layer), absent)
    ]


def _describe(variable: keras.Variable) -> str:
    kind = "integer" if "int" in variable.dtype else variable.dtype
    return f"{kind} weight of shape {tuple(variable.shape)}"
