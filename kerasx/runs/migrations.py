"""Converts what earlier releases stored, as it is read. No other module knows their layouts."""

import functools
import math
import os
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._keras import clocks, functions
from kerasx._keras import optimizers as private
from kerasx._util import _constants, _optimizers, _variables
from kerasx._util._constants import LazyArray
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
# What a checkpoint that lacks these keys stands for.
_BEFORE_FORMAT_3: State = {
    "seeds": {"model": 0, "data": 0},
    "former_defaults": True,
    "start": {},
    "details": {},
    "validated": None,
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
    return _BEFORE_FORMAT_3 | {"batches": None} | worker(state)


def worker(state: State) -> State:
    """The parts that each worker has for itself. Without a `seed`, arrays keep Keras's order."""
    if "data" not in state:
        return state
    data = state["data"]
    lacking = {"examples": None, "seed": KERAS_ORDER, "is_cut_short": False}
    lacking["last_batch"] = data["mark"] if data["source"] == "Generator" else None
    return state | {"data": lacking | data}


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
    return "first_identity" not in state and len(state["model"]) == len(model.variables)


def changes(saved: Settings, now: Settings) -> list[str]:
    """`settings.changes`, for settings that may have former names, and whole URLs."""
    return settings.changes({n: hidden(text) for n, text in renamed(saved, now).items()}, now)


def comparable_settings(state: State, now: Settings, fit: Arguments) -> tuple[Settings, Settings]:
    """A checkpoint's settings and `now`. Format 1 has another checksum of the data."""
    saved = state["settings"]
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
