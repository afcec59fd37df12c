"""The raw weights in the saved state of an averaging callback."""

from typing import Any

import keras

from kerasx._util._types import State


def is_average(state: object) -> bool:
    """Whether a callback's saved state is that of an averaging callback."""
    return isinstance(state, dict) and state.keys() >= {"variables", "swapped"}


def raw(state: State, model: keras.Model) -> list[tuple[keras.Variable, Any]]:
    """Each weight whose saved value is an average, with its raw value. See `Average`."""
    if not state["swapped"]:
        return []
    weights = [model.weights[place] for place in state["weights"]]
    means, spares = state["variables"][2:], iter(state["variables"][2 + len(weights) :])
    return [
        (w, mean if w.dtype == keras.backend.result_type(w.dtype, "float32") else next(spares))
        for w, mean in zip(weights, means, strict=False)
    ]
