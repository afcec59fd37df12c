"""Puts a saved run's raw, averaged or best weights in a model."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._util import _constants
from kerasx._util._secrets import hidden
from kerasx._util._text import printable
from kerasx._util._types import State
from kerasx.runs import averages, best, described, identity, locating, migrations, viewing
from kerasx.runs.folder import Folder
from kerasx.state import optimizers
from kerasx.state.inventory import Inventory

Pairs = Sequence[tuple[keras.Variable, Any]]
Change = Callable[[], None]
_NO_AVERAGE = (
    "has no averaged weights. It needs an averaging callback, the `Averaged` optimizer or "
    "`use_ema`, and a checkpoint from after the averaging began."
)
_OLDER = " Earlier releases did not record where an optimizer keeps its average."
_OTHER_FROZEN = (
    "The first release of kerasx did not record which weights are averaged. Freeze the layers that "
    "were frozen in this run, and load again."
)
_NO_BEST = (
    "has no best weights. It needs `SaveBest`, `ModelCheckpoint(save_best_only=True)`, or a "
    "checkpoint of a callback with `restore_best_weights=True`."
)


def load(runs: Sequence[tuple[str, keras.Model]], which: str) -> None:
    """Loads each folder's weights into its model. After an error, all models are as they were."""
    with contextlib.ExitStack() as files, contextlib.ExitStack() as undo:
        changes = [
            change
            for directory, model in runs
            for change in viewing.look(
                Folder(directory), functools.partial(_plan, directory, model, which, files)
            )
        ]
        for _, model in runs:
            undo.callback(Inventory(model).show, Inventory(model).snapshot())
        for change in changes:
            change()
        undo.pop_all()


def _plan(
    directory: str, model: keras.Model, which: str, files: contextlib.ExitStack, view: viewing.View
) -> list[Change]:
    """Reads and checks all that is to be loaded."""
    state, run = view.state, f"The run in {printable(hidden(directory))}"
    if not state and (which != "best" or view.notes is None):
        raise ValueError(f"{run} has no checkpoint yet.")
    if not model.weights and not model.built:
        raise ValueError(f"'{model.name}' has no weights yet. Build it, or call it on a batch.")
    if not state:
        arrays, shapes = [], list[object](map(tuple, view.about["shapes"]))
    else:
        arrays = migrations.weights_in(state, model)
        shapes = list(map(migrations.shape_of, arrays))
    if found_order := identity.swapped(view.state.get("identity", {}), identity.order(model)):
        raise ValueError(f"{run} has a different {found_order}.")
    _check_shapes(run, shapes, model)
    if which == "best":
        if not (changes := list(_best(directory, model, view, files))):
            raise ValueError(f"{run} {_NO_BEST}")
        return changes
    found = list(_averages_of_callbacks(state["callbacks"], model))
    raw = [pair for own, part in found for pair in averages.raw(own, part)]
    if which == "raw":
        pairs = raw
    elif not (pairs := [*_of_optimizers(state, model), *_averaged(found)]) and not raw:
        raise ValueError(f"{run} {_NO_AVERAGE}{_OLDER * ('places' not in state)}")
    changed = {id(weight): value for weight, value in pairs}
    arrays = [changed.get(id(w), array) for w, array in zip(model.weights, arrays, strict=True)]
    rest = {key: state.get(key, {}) for key in ("learned", "held")}
    return [functools.partial(Inventory(model).show, _constants.loaded([*arrays, rest]))]


def _check_shapes(run: str, shapes: Sequence[object], model: keras.Model) -> None:
    advice = "Make the model as the run's script does."
    for weight, shape in zip(model.weights, shapes, strict=False):
        if tuple(weight.shape) != shape:
            raise ValueError(
                f"{run} has a weight of shape {shape} where '{model.name}' has {weight.path}, of "
                f"shape {tuple(weight.shape)}. {advice}"
            )
    if len(shapes) != len(model.weights):
        raise ValueError(
            f"{run} has {len(shapes)} weights, and '{model.name}' has {len(model.weights)}. "
            + advice
        )


def _with_members(states: State, model: keras.Model) -> Iterator[tuple[State, keras.Model]]:
    """The states of each member's callbacks, with that member."""
    return zip(described.members(states)["callbacks"], getattr(model, "members", ()), strict=False)


def _averages_of_callbacks(
    states: State, model: keras.Model
) -> Iterator[tuple[State, keras.Model]]:
    for own in states.values():
        if averages.is_average(own):
            own = migrations.places_of_averaged(own, model)
            saved = list(map(migrations.shape_of, own["variables"][2:]))
            shapes = [tuple(model.weights[index].shape) for index in own["weights"]]
            is_narrow = any("16" in model.weights[index].dtype for index in own["weights"])
            if saved[: len(shapes) if is_narrow else None] != shapes:
                raise ValueError(_OTHER_FROZEN)
            yield own, model
    for own, member in _with_members(states, model):
        yield from _averages_of_callbacks(own, member)


def _averaged(found: Sequence[tuple[State, keras.Model]]) -> Pairs:
    """The averages that are not swapped in. The others are the checkpoint's weights."""
    return [pair for own, model in found if not own["swapped"] for pair in _means(own, model)]


def _means(state: State, model: keras.Model) -> Pairs:
    """Each weight and its average, from the variables of an `Average`. None without a sample."""
    _, share, *recents = _constants.loaded(state.get("later_variables", [0, 0]))
    if not share:
        return []
    weights = [model.weights[index] for index in state["weights"]]
    means = _constants.loaded(state["variables"][2 : 2 + len(weights)])
    return [
        (weight, recent if share == 1 else mean + share * (recent - mean))
        for weight, mean, recent in zip(weights, means, recents, strict=True)
    ]


def _of_optimizers(state: State, model: keras.Model) -> Pairs:
    pairs: list[tuple[keras.Variable, Any]] = []
    for places in state.get("places", {}).get("averages", ()):
        own = {
            key: [locating.at(state, place) for place in places[key]]
            for key in places.keys() - {"weights", "accumulated"}
        }
        own = places | own
        if "moving" not in own:
            pairs += _means(own, model)
        elif np.asarray(own["batches"][0]) >= own["accumulated"]:  # Until then it is all zeros.
            pairs += zip([model.weights[i] for i in own["weights"]], own["moving"], strict=True)
    return pairs


def _best(
    directory: str, model: keras.Model, view: viewing.View, files: contextlib.ExitStack
) -> Iterator[Change]:
    def of(states: State, rows: list[Any], part: keras.Model) -> Change | None:
        found = best.find(best.Search(directory, view.about, rows, files), states)
        if isinstance(found, str):
            return functools.partial(_load_file, part, found)
        if found is None:
            return None
        # Keras's `EarlyStopping` keeps a scalar weight as a number.
        snapshot = [x if isinstance(x, dict) else np.asarray(x) for x in _constants.loaded(found)]
        return functools.partial(Inventory(part).show, snapshot)

    # The states are the checkpoint's, and the arguments those of the latest job.
    saved = view.state.get("callbacks", {})
    if change := of(saved | view.about["callbacks"], view.items("history"), model):
        yield change
        return
    changes = [
        of(own, _constants.loaded(migrations.member_logs(described.members(saved), index)), member)
        for index, (own, member) in enumerate(_with_members(saved, model))
    ]
    if changes and all(changes):
        # The layers that combine the members have no best epoch.
        yield from _plan(directory, model, "raw", files, view)
        yield from filter(None, changes)


def _load_file(model: keras.Model, path: str) -> None:
    # The file holds an optimizer's state too.
    with optimizers.preserved(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        model.load_weights(path)
