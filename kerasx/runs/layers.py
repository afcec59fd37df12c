"""Fits a saved state to a model that has the same weights, but other layers without any."""

import difflib
import itertools
import re
from collections.abc import Mapping

import keras

from kerasx._keras import models
from kerasx._util import _variables
from kerasx._util._types import State, T
from kerasx.runs import migrations
from kerasx.state import held


def refit(state: State, model: keras.Model) -> list[str]:
    """Rewrites `state`, and returns the layers that were added or removed, in words."""
    layers, settings = models.all_layers(model), state["settings"]
    texts = (settings.get(f"layer {index} class") for index in itertools.count())
    saved = [str(text).strip("'") for text in itertools.takewhile(bool, texts)]
    now, changes = [type(layer).__name__ for layer in layers], []
    if saved and saved != now and len(saved) != len(now):
        blocks = difflib.SequenceMatcher(None, saved, now, autojunk=False).get_matching_blocks()
        numbers = {old + i: new + i for old, new, size in blocks for i in range(size)} | {0: 0}
        added = sorted({*range(len(now))} - {*numbers.values()})
        changes = [
            f"a {kind} layer was removed" for i, kind in enumerate(saved) if i not in numbers
        ]
        changes += [f"the {now[i]} layer '{layers[i].name}' was added" for i in added]
        for part in state.keys() & {"settings", "start", "learned", "held"}:
            state[part] = renumbered(state[part], "layer", numbers)
    if saved != now or len(state["model"]) != len(model.variables):
        _fit_seeds(state, model)
    _drop_state_of_other_shapes(state, model)
    return changes


def renumbered(by_name: Mapping[str, T], word: str, numbers: Mapping[int, int]) -> dict[str, T]:
    """Gives keys such as "layer 3 rate" their new number, and drops those that have none."""
    pattern, found = re.compile(rf"{word} (\d+)\b"), {}
    for name, value in by_name.items():
        if not (match := pattern.match(name)):
            found[name] = value
        elif int(match[1]) in numbers:
            found[f"{word} {numbers[int(match[1])]}{name[match.end() :]}"] = value
    return found


def _fit_seeds(state: State, model: keras.Model) -> None:
    """The layers' seeds stand among the weights. If their number has changed, all begin anew."""
    places = migrations.places_of_weights(state, model)
    values = {id(w): state["model"][i] for w, i in zip(model.weights, places, strict=True)}
    saved = [state["model"][i] for i in sorted({*range(len(state["model"]))} - {*places})]
    seeds = _variables.without(model.variables, model.weights)
    if len(saved) == len(seeds):
        values |= dict(zip(map(id, seeds), saved, strict=True))
    state["model"] = [values.get(id(variable), variable) for variable in model.variables]


def _drop_state_of_other_shapes(state: State, model: keras.Model) -> None:
    """That of a stateful RNN has a row for each example in a batch."""
    for path, part in held.find(model).layer_state.items() if state.get("held") else ():
        variable, saved = part.get_state(), state["held"].get(path)
        is_known = isinstance(variable, keras.Variable) and saved is not None
        if is_known and migrations.shape_of(saved) != tuple(variable.shape):
            del state["held"][path]
