"""Whether a saved run is the one that is about to be resumed."""

import itertools

import keras

from kerasx._keras import models
from kerasx._util import _optimizers, _variables
from kerasx._util._types import Data, Variables
from kerasx.runs.callbacks import CallbackStates


def identity(model: keras.Model, callbacks: CallbackStates, data: Data) -> dict[str, list[str]]:
    """What must be the same for a saved state to fit. It leaves out names that Keras numbers."""
    # With other folds, restored members would be validated on what they have trained on.
    folds = getattr(data, "folds_left_out", None)
    return ({"choice of folds": folds} if folds else {}) | {
        "model": of_model(model),
        "optimizer": [type(part).__name__ for part in _optimizers.all_optimizers(model, False)]
        + [f"state of shape {tuple(v.shape)}" for v in _optimizers.optimizer_variables(model)],
        "set of callbacks": callbacks.identity(),
    }


def of_model(model: keras.Model, absent: Variables = ()) -> list[str]:
    seeds = _variables.without(model.variables, [*model.weights, *absent])
    return [
        f"{type(layer).__name__} {_describe(weight)}"
        for layer in models.all_layers(model)
        for weight in _variables.without(models.own_weights(layer), absent)
    ] + [f"{len(seeds)} seed generators"]


def difference(saved: dict[str, list[str]], now: dict[str, list[str]], tied: bool) -> str | None:
    """How two identities differ, if they do.

    Args:
        saved: The folder's.
        now: The run's.
        tied: Whether `saved` may list a weight once more for a model that shares it with a layer.
    """
    for part, ours in now.items():
        theirs = saved.get(part, [])
        remaining = iter(theirs)
        if theirs == ours or (part == "model" and tied and all(x in remaining for x in ours)):
            continue
        if part == "set of callbacks":
            gone, new = (sorted(set(a) - set(b)) for a, b in ((theirs, ours), (ours, theirs)))
            return f"{part}: the folder alone has {gone}, and this run alone has {new}"
        pairs = itertools.zip_longest(theirs, ours, fillvalue="nothing")
        before, after = next(pair for pair in pairs if pair[0] != pair[1])
        return f"{part}: it has {before} where this one has {after}"
    return None


def _describe(variable: keras.Variable) -> str:
    kind = "integer" if "int" in variable.dtype else variable.dtype
    return f"{kind} weight of shape {tuple(variable.shape)}"
