"""Completes a checkpoint of the first release, which lacks an ensemble's `combine` layers."""

from typing import Any

import keras

from kerasx._util import _variables
from kerasx._util._constants import LazyArray
from kerasx._util._types import State
from kerasx.runs import identity
from kerasx.runs.callbacks import ABOUT


def fill_in(state: State, model: keras.Model) -> None:
    """Adds the values that the script has given those layers. That release never changed them."""
    if "first_identity" in state or not hasattr(model, "combining_layers"):
        return
    # Keras lists these last. What they share with a member was saved with that.
    absent = _variables.without(
        _variables.unique(v for layer in model.combining_layers for v in layer.variables),
        (variable for member in model.members for variable in member.variables),
    )
    tied = len(state["model"]) + len(absent) == len(model.variables)
    if identity.difference(state["identity"], {"model": identity.of_model(model, absent)}, tied):
        return  # It lacks nothing, or is another model's run and will be refused.
    state["identity"]["model"] = identity.of_model(model)
    state["model"] += _variables.detached(absent)
    shapes = [tuple(weight.shape) for weight in _variables.without(model.weights, absent)]

    def complete(part: Any) -> None:
        """Marks averages, and finds copies of the weights, such as the best ones, by shape."""
        if isinstance(part, dict):
            if part.keys() == {"variables", "swapped"}:
                part["knew_weights"] = len(shapes)
            # Under "callbacks" are the members' own, whose copies are whole.
            part = [value for key, value in part.items() if key not in (ABOUT, "callbacks")]
        elif not isinstance(part, list):
            return
        elif list(map(_shape, part)) == shapes:
            part += _variables.detached(model.weights[len(shapes) :])
        for inner in part:
            complete(inner)

    complete(state["callbacks"])


def _shape(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, LazyArray):
        return value.facts[2]
    return () if isinstance(value, int | float) else getattr(value, "shape", None)
