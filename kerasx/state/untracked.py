"""Completing a save of the first release, which left out the layers of an ensemble's `combine`."""

from typing import Any

import keras

from kerasx import _variables
from kerasx._constants import Constant
from kerasx._types import State, Variables
from kerasx.state import identity
from kerasx.state.callbacks import ABOUT


def layers(model: keras.Model) -> list[keras.Layer]:
    """Keras lists their variables after the members'."""
    return list(getattr(model, "combining_layers", ()))


def weights(model: keras.Model) -> Variables:
    return _variables.unique(weight for layer in layers(model) for weight in layer.weights)


def fill_in(state: State, model: keras.Model) -> None:
    """Adds the values that the script has given those layers. That release never changed them."""
    variables = _variables.unique(v for layer in layers(model) for v in layer.variables)
    if not variables or "first_identity" in state:
        return
    tied = len(state["model"]) + len(variables) == len(model.variables)
    then = {"model": identity.of_model(model, leaving_out=layers(model))}
    if identity.difference(state["identity"], then, tied):
        return  # Another model's run, which is refused.
    state["identity"]["model"] = identity.of_model(model)
    state["model"] += _variables.detached(variables)
    added = weights(model)
    shapes = [tuple(weight.shape) for weight in _variables.without(model.weights, added)]

    def complete(part: Any) -> None:
        """Finds the copies of the model's weights, such as the best ones, by their shapes."""
        if isinstance(part, dict):
            # Under "callbacks" are the members' own, whose copies are whole.
            part = [value for key, value in part.items() if key not in (ABOUT, "callbacks")]
        elif not isinstance(part, list):
            return
        elif list(map(_shape, part)) == shapes:
            part += _variables.detached(added)
        for inner in part:
            complete(inner)

    complete(state["callbacks"])


def _shape(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, Constant):
        return value.facts[2]
    return () if isinstance(value, int | float) else getattr(value, "shape", None)
