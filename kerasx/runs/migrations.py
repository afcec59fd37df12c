"""Converts what earlier releases stored, as it is read. No other module knows their layouts.

A run that began before format 3 has "former_defaults", and keeps the defaults of its time:

- Seeds are 0, a moving average has no warm-up, and `LayerwiseDecay` has one depth for each layer.
- Unfrozen weights share the optimizer's step count, and micro-batches count equally.
- On a stock model, a schedule counts updates only beside a callback that changes the learning rate,
  or if it holds a `WarmupDecay`.
- The run owns the files without a stamp whose names its callbacks had.

If "data" has no "seed", or -1, the run keeps the one order in which Keras shuffles arrays on
TensorFlow. A checkpoint without "slots" lists the optimizers' classes and shapes in "identity". One
without "__about__" has the callbacks' settings in "settings". Format 1 has no shared files and no
journals. Formats 1 and 2 have former names for some arguments, such as `start` for `start_epoch`.
"""

import functools
import math
import os
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasx._keras import clocks, functions, models
from kerasx._keras import optimizers as private
from kerasx._util import _constants, _optimizers, _paths, _variables
from kerasx._util._constants import LazyArray, ShardedArray
from kerasx._util._secrets import hidden
from kerasx._util._types import Arguments, State, T
from kerasx.backends.base import Driven, StepHook
from kerasx.runs import identity, owners, settings
from kerasx.runs.callbacks import ABOUT
from kerasx.runs.settings import Settings
from kerasx.schedules._parts import spanning
from kerasx.state import optimizers as optimizer_state
from kerasx.step import accumulation
from kerasx.step.rates import RateReduction, RateTerm

KERAS_ORDER = -1  # In place of the seed of shuffled arrays, for a run that began without one.
_NAMES_TODAY = {
    "every": ("every_epochs",),
    "period": ("every_steps",),
    "saturate": ("end_epoch", "end_step"),
    "save_freq": ("save_every_epochs",),
    "save_path": ("filepath",),
    "start": ("start_epoch", "start_step"),
}
_ONLY_WATCHED = ("Evaluate", "LogSteps", "PlanKeeper", "Rollback", "TimeLimit")
# What a checkpoint that lacks these keys stands for.
_BEFORE_FORMAT_3: State = {
    "seeds": {"model": 0, "data": 0},
    "former_defaults": True,
    "start": {},
    "details": {},
    "validated": None,
    "milestones": [],
    "other_callbacks": {},
}


# Configs and `.keras` files.


def renamed(stored: Mapping[str, T], known: Container[str]) -> dict[str, T]:
    """Renames each key that is not in `known`, if `known` has today's name for it.

    The argument is the key's last word, as in "optimizer 0 start".
    """

    def today(key: str) -> str:
        owner, space, argument = key.rpartition(" ")
        candidates = [key, *(owner + space + name for name in _NAMES_TODAY.get(argument, ()))]
        return next((candidate for candidate in candidates if candidate in known), key)

    return {today(key): value for key, value in stored.items()}


@functools.cache
def read_older_wrappers() -> None:
    """From now on Keras loads the optimizer state of format 1, whose wrappers had fewer variables.

    A stock optimizer stores those of a wrapper inside it too, and loads nothing if one is lacking.
    """
    private.convert_stored(_with_later_variables)


def _with_later_variables(optimizer: keras.Optimizer, stored: Mapping[str, Any]) -> Any:
    later = _optimizers.later_variables(_optimizers.nested(optimizer))
    first = _variables.without(optimizer.variables, later)
    if not later or len(stored.keys()) != len(first):
        return stored
    values = {id(variable): stored[str(index)] for index, variable in enumerate(first)}
    values |= {id(variable): np.zeros(variable.shape, variable.dtype) for variable in later}
    return {str(index): values[id(variable)] for index, variable in enumerate(optimizer.variables)}


# Checkpoints.


def checkpoint(state: State) -> State:
    """A decoded checkpoint of any format, with today's keys."""
    # Format 1 has the callbacks' settings among the others, under their labels.
    if ABOUT not in state["callbacks"]:
        about: State = {label: {"settings": {}} for label in state["callbacks"]}
        state["callbacks"][ABOUT] = about
        for key, value in state["settings"].items():
            label, _, name = key.rpartition(" ")
            if label in about:
                about[label]["settings"][name] = value
    if "owner" not in state:
        state["owner"] = _owner(state["callbacks"])
    for states in (state["callbacks"], state["callbacks"][ABOUT]):
        if "WatchedMembers" in states:
            states["Members"] = states.pop("WatchedMembers")
    if "reductions" not in state:  # Noted now, since a callback that holds them may be dropped.
        own = [x.get("scales", ()) for x in state["callbacks"].values() if isinstance(x, dict)]
        state["scales"] = [scale for scales in own if isinstance(scales, list) for scale in scales]
    weights = state["identity"].get("model", [])
    state["identity"]["model"] = [text for text in weights if not text.endswith("seed generators")]
    if "data" in state and "batch_size" not in state["data"]:
        steps = state["settings"].get("steps_per_epoch", "")
        state["data"]["batch_size"] = _batch_size(state["settings"])
        state["data"]["steps"] = int(steps) if steps.isdigit() else None
    return _BEFORE_FORMAT_3 | {"batches": None} | worker(state)


def worker(state: State) -> State:
    """The parts that each worker has for itself. Without a `seed`, arrays keep Keras's order."""
    if "data" not in state:
        return state
    data = state["data"]
    lacking: State = {"seed": KERAS_ORDER, "is_cut_short": False, "rows": 0, "lead": 0}
    lacking |= dict.fromkeys(("batch_size", "pass_length", "steps", "stream"))
    lacking["last_batch"] = data["mark"] if data["source"] == "Generator" else None
    return state | {"data": lacking | data | ({} if "lead" in data else {"examples": None})}


def _batch_size(settings: Settings) -> int | None:
    is_arrays = settings.get("the data") != "'a dataset'" and "the data's seed" not in settings
    text = settings.get("batch_size" if is_arrays else "the data's batch_size", "")
    return int(text) if text.isdigit() else 32 if is_arrays else None


def seeds(encoded: State) -> dict[str, int]:
    return dict((_BEFORE_FORMAT_3 | encoded)["seeds"])


def _owner(callbacks: State) -> owners.Owner:
    """The owner of a checkpoint that names none, given the states of its callbacks."""

    def names(part: object) -> Iterator[str]:
        items = part.items() if isinstance(part, dict) else ()
        for key, value in enumerate(part) if isinstance(part, list) else items:
            if key in ("filepath", "save_path") and isinstance(value, str):
                yield os.path.basename(value.strip("'\""))
            yield from names(value)

    return owners.Owner(owners.UNSTAMPED, unstamped=sorted(set(names(callbacks))))


def use_former_defaults(parts: Iterable[object]) -> None:
    """Gives callbacks and optimizers the defaults with which a run before format 3 began."""
    for part in parts:
        getattr(part, "_use_former_defaults", lambda: None)()


def keep_former_accumulation(model: keras.Model, hooks: Sequence[StepHook]) -> None:
    """Before format 3 micro-batches counted equally, and rate callbacks changed the clock."""
    scaled = [hook.optimizer for hook in hooks if isinstance(hook, RateTerm)]
    for leaf in accumulation.accumulating(_optimizers.all_optimizers(model)):
        spans_run = any(spanning(private.schedule_of(leaf)))
        clocks.count_updates(leaf, isinstance(model, Driven) or leaf in scaled or spans_run)
        accumulation.weigh_equally(leaf)
        functions.set_train_function(model, None)


def lists_tied_weights_twice(state: State, model: keras.Model) -> bool:
    """Whether the identity may be one of format 1, with a weight that a model and a layer share."""
    return "last_epoch" not in state and len(state["model"]) == len(model.variables)


def changes(saved: Settings, now: Settings) -> list[str]:
    """`settings.changes`, for settings that may have former names, and whole URLs."""
    return settings.changes({n: hidden(text) for n, text in renamed(saved, now).items()}, now)


def comparable_settings(state: State, now: Settings, fit: Arguments) -> tuple[Settings, Settings]:
    """A checkpoint's settings and `now`. Format 1 has another checksum of the data."""
    saved = state["settings"]
    if state["spans"]["length"] is None:  # The settings then held a length that `fit` had set.
        saved = {
            n: x
            for n, x in saved.items()
            if not (n.endswith("total_steps") and now.get(n) == "None")
        }
    if "last_epoch" in state:
        return saved, now
    arrays = keras.tree.flatten(getattr(fit["x"], "arrays", (fit["x"], fit["y"])))
    arrays = [a for a in arrays if isinstance(a, np.ndarray) and a.ndim and not a.dtype.hasobject]
    rows = [a[:: len(a) // 64 + 1] for a in arrays]
    rows = list(map(_variables.narrowed, rows)) if hasattr(fit["x"], "arrays") else rows
    checksum = zlib.crc32(b"".join(map(_constants.to_bytes, rows)))
    kept = {n: text for n, text in saved.items() if n == "loss" or text[0] not in "'\""}
    return kept, now | {"the data's checksum": str(checksum)}


def callback_arguments(about: State) -> Settings:
    """Format 1 has "settings" alone, with angle brackets for what it could not tell."""
    told = about.get("settings", {}).items()
    return about.get("config") or {name: text for name, text in told if text[0] != "<"}


def only_watched(label: str, about: State) -> bool:
    """Whether a saved callback had no bearing on the result. Earlier releases did not note it."""
    return bool(about.get("only_watches", label.split()[0] in _ONLY_WATCHED))


def restore_reductions(optimizers: Iterable[keras.Optimizer], hooks: Sequence[StepHook]) -> None:
    """Before format 3, only the callbacks held the factors by which they had reduced a schedule."""
    for optimizer in optimizers:
        own = [h for h in hooks if isinstance(h, RateReduction) and h.optimizer is optimizer]
        factor = math.prod(_variables.to_numpy(hook.product).item() for hook in own)
        optimizer_state.set_reduction(optimizer, factor)


def best_files(state: State) -> list[Any]:
    """The files in the state of `SaveBest`. Before format 3, only the best one has its epoch."""
    if "files" in state:
        return list(state["files"])
    kept = state.get("kept", [(state["rule"]["best"], "")] if state["best_epoch"] else [])
    epochs = [state["best_epoch"], *[0] * len(kept)]
    return [(cost, epoch, path) for (cost, path), epoch in zip(kept, epochs, strict=False)]


def member_logs(state: State, index: int) -> Any:
    """A member's epochs and their logs, in the state of `Members`. Format 1 has a History."""
    if "logs" in state:
        return state["logs"][index]
    columns = _constants.loaded(state["histories"][index]).items()
    return [
        (epoch, {name: values[row] for name, values in columns if row < len(values)})
        for row, epoch in enumerate(state["epochs"][index])
    ]


def add_combining_layers(state: State, model: keras.Model) -> None:
    """Format 1 lacks an ensemble's `combine` layers, which kept the values of the script."""
    if "last_epoch" in state or not hasattr(model, "combining_layers"):
        return
    # Keras lists these last. What they share with a member was saved with that.
    absent = _variables.without(
        _variables.unique(v for layer in model.combining_layers for v in layer.variables),
        (variable for member in model.members for variable in member.variables),
    )
    tied = len(state["model"]) + len(absent) == len(model.variables)
    if identity.difference(
        state["identity"], {"model": identity.of_model(model, absent)}, model, tied
    ):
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
        elif list(map(shape_of, part)) == shapes:
            part += _variables.detached(model.weights[len(shapes) :])
        for inner in part:
            complete(inner)

    complete(state["callbacks"])


def places_of_weights(state: State, model: keras.Model) -> list[int]:
    """The index of each weight in the part "model". Earlier releases did not note them."""
    if "places" in state:
        return list(state["places"]["weights"])
    indices = {id(variable): index for index, variable in enumerate(model.variables)}
    if len(state["model"]) == len(indices):
        return [indices[id(weight)] for weight in model.weights]
    # The model has other weights, or other seed generators. Those are pairs of integers.
    pairs = [i for i, array in enumerate(state["model"]) if shape_of(array) == (2,)]
    seeds = {i for i in pairs if np.asarray(state["model"][i]).dtype.kind in "iu"}
    return [index for index in range(len(state["model"])) if index not in seeds]


def places_of_averaged(state: State, model: keras.Model) -> State:
    """The state of an averaging callback, with the places of its weights, which format 1 lacks."""
    if "weights" in state:
        return state
    layers = [layer for layer in models.all_layers(model) if layer.trainable]
    averaged = {id(w) for x in layers for w in models.own_weights(x) if _variables.is_float(w)}
    weights = model.weights[: state.get("knew_weights")]
    return state | {"weights": [i for i, weight in enumerate(weights) if id(weight) in averaged]}


def shape_of(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, ShardedArray):
        return tuple(value.array.shape)
    if isinstance(value, LazyArray):
        return value.facts[2]
    return () if isinstance(value, int | float) else getattr(value, "shape", None)


# What a reader needs, and checkpoints before format 3 do not say.


def updates(state: State) -> int:
    """The optimizers' `iterations`: their largest counter, which counts micro-batches."""
    facts = [(array, *array.facts[1:]) for array in state["optimizers"]]
    counts = [int(a.read()) for a, dtype, shape in facts if dtype.kind == "i" and not shape]
    texts = [t for name, t in state["settings"].items() if name.endswith("accumulation_steps")]
    return max(counts, default=0) // min((int(t) for t in texts if t.isdigit()), default=1)


def weights_in(state: State, model: keras.Model) -> list[Any]:
    """The arrays of the weights, among those of all the model's variables."""
    add_combining_layers(state, model)
    return [state["model"][place] for place in places_of_weights(state, model)]


def optimizer_names(state: State) -> Settings:
    """The setting "optimizer", which the identity held beside the shapes of its variables."""
    parts = state.get("identity", {}).get("optimizer", ())
    names = [part for part in parts if not part.startswith("state of shape")]
    return {"optimizer": repr(", ".join(names))} if names else {}


def former_places(template: str, directory: str) -> list[str]:
    """Where a callback's path may lead, for a run that did not record its working directory."""
    beside = _paths.join(_paths.escaped(directory), os.path.basename(template))
    if _paths.is_url(template) or _paths.is_url(directory) or os.path.isabs(template):
        return [template, beside]
    above = (_paths.escaped(str(parent)) for parent in Path(directory).parents)
    return [*(os.path.join(parent, template) for parent in above), template, beside]
