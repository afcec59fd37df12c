"""Where a checkpoint has the weights and their averages, for a reader without an optimizer."""

from collections.abc import Iterable
from typing import Any

import keras

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers
from kerasx._util._types import State
from kerasx.runs.optimizers import places_in

# The keys and indices that lead from a state to one of its arrays.
Place = list[str | int]


def describe(model: keras.Model, state: State) -> State:
    """The places of the weights and the optimizers' averages in `state`, which holds variables."""
    lists = [(["optimizers"], state["optimizers"])]
    lists += [(["more_optimizers", path], own) for path, own in state["more_optimizers"].items()]
    places = {id(v): [*start, i] for start, own in lists for i, v in enumerate(own)}
    indices = {id(variable): index for index, variable in enumerate(state["model"])}
    numbers = places_in(model)

    def located(weights: Iterable[object], **groups: Iterable[object]) -> list[State]:
        found: State = {key: [places.get(id(v)) for v in group] for key, group in groups.items()}
        found["weights"] = [numbers.get(id(weight)) for weight in weights]
        return [found] if all(own and None not in own for own in found.values()) else []

    averages = []
    for part in reversed(_optimizers.all_optimizers(model)):  # The outermost has the last word.
        if (average := vars(part).get("_average")) is not None and part.built:
            own = {"variables": average.variables, "later_variables": average.later_variables}
            averages += located(average.weights, **own)
        elif _optimizers.is_leaf(part) and (pairs := private.moving_averages(part)):
            weights, means = zip(*pairs, strict=True)
            found = located(weights, moving=means, batches=part.variables[:1])
            averages += [f | {"accumulated": part.gradient_accumulation_steps or 1} for f in found]
    return {"weights": [indices[id(weight)] for weight in model.weights], "averages": averages}


def at(state: State, place: Place) -> Any:
    found: Any = state
    for key in place:
        found = found[key]
    return found
