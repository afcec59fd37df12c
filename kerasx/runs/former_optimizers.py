"""Describes the optimizers in a checkpoint of an earlier release, which only lists their arrays.

A part of `migrations`. The arrays are taken to be those of the script's optimizers, if their shapes
fit. Only a learning rate may have come or gone.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._types import State
from kerasx.runs import optimizers as stored
from kerasx.runs.optimizers import Saved
from kerasx.runs.settings import rounded
from kerasx.state import optimizers

_SHAPE = "state of shape "


def describe(state: State, model: keras.Model, now: Callable[[], State]) -> None:
    """Adds "slots" and "spans" to `state`. `now()` gives the optimizers' present variables."""
    if "slots" in state:
        return
    _build(state, model)
    present = now()
    found, parts = stored.describe(model, stored.slots_in(model, present)), optimizers.by_key(model)
    for record in found.values():
        _read_settings(record, state["settings"])
    state["spans"] = _spans(state, found)
    if (values := _by_variable(state, model, found)) is None:
        state["slots"] = _unknown(state, found)
        return
    for path, own in present["more_optimizers"].items():
        if len(saved := state.get("more_optimizers", {}).get(path, ())) == len(own):
            values |= dict(zip(map(id, own), saved, strict=True))
    variables = stored.flat(present)
    state["optimizers"] = [values.get(id(variable), variable) for variable in variables]
    state["more_optimizers"] = {}
    for key, record in found.items():
        source = private.rate_source(parts[key])
        if id(source) in values and record.rate is not None:
            record.rate = float(np.asarray(values[id(source)]))
    _add_reductions(state, found)
    for record in found.values():
        if record.rate and record.base is None:  # The optimizer had been trained with before.
            record.base = record.rate / (record.cut or 1.0)
            state["settings"][f"optimizer {record.index} learning_rate"] = repr(
                rounded(record.base)
            )
    state["slots"] = {key: vars(record) for key, record in found.items()}


def _spans(state: State, found: dict[str, Saved]) -> State:
    """The settings have the `total_steps` of each `WarmupDecay`."""
    settings, curves = state["settings"], {}
    for key, record in found.items():
        start = f"optimizer {record.index} learning_rate"
        names = [n for n, text in settings.items() if n.startswith(start) and text == "WarmupDecay"]
        texts = [settings.get(f"{name} total_steps", "") for name in names]
        curves[key] = [[int(text), None] for text in texts if text.isdigit()]
    return {"length": None, "curves": curves}


def _build(state: State, model: keras.Model) -> None:
    """Builds the optimizers that a `train_step` had built. The compiled one's weights were lost."""
    trained, direct = state.get("trained"), _optimizers.optimizers_of(model, deep=False)
    for path, optimizer in optimizers.by_path(model).items():
        if path and not optimizer.built and path in (direct if trained is None else trained):
            optimizers.build(model, path, optimizer, trained and trained[path])
    is_short = len(_optimizers.optimizer_variables(model)) + 1 < len(state["optimizers"])
    if is_short and "" in direct and not direct[""].built and trained:
        taken = {place for places in trained.values() for place in places or ()}
        left = [i for i, w in enumerate(model.weights) if w.trainable and i not in taken]
        optimizers.build(model, "", direct[""], left)


def _read_settings(record: Saved, settings: dict[str, str]) -> None:
    if not record.is_leaf or record.index is None:
        return
    steps = settings.get(f"optimizer {record.index} gradient_accumulation_steps", "")
    record.micro_batches = int(steps) if steps.isdigit() else 1
    rate = settings.get(f"optimizer {record.index} learning_rate")
    if rate is not None and not re.match(r"[\d.]", rate):
        record.rate = None
    elif rate is not None or record.rate is None:  # A float had none once it had been trained with.
        record.rate = record.base = float(rate) if rate else None
        record.rate = record.rate or 0.0


def _by_variable(
    state: State, model: keras.Model, found: dict[str, Saved]
) -> dict[int, Any] | None:
    """The saved array for the `id` of each variable, or None if they do not fit."""
    described = state["identity"]["optimizer"]
    kinds = [type(part).__name__ for part in _optimizers.all_optimizers(model, deep=False)]
    if [text for text in described if not text.startswith(_SHAPE)] != kinds:
        return None
    leaves = [(o, found[key]) for key, o in optimizers.by_key(model).items() if found[key].is_leaf]
    records = {id(private.batches_given(leaf)): record for leaf, record in leaves}
    sources = {id(private.batches_given(leaf)): private.rate_source(leaf) for leaf, _ in leaves}
    expected: list[tuple[object, tuple[int, ...]]] = []
    for variable in _variables.without(_optimizers.optimizer_variables(model), sources.values()):
        expected.append((variable, tuple(variable.shape)))
        if id(variable) in records and records[id(variable)].rate is not None:
            expected.append((sources[id(variable)], ()))  # The float follows the step count.
    if [f"{_SHAPE}{shape}" for _, shape in expected] != described[len(kinds) :]:
        return None
    return dict(zip((id(holder) for holder, _ in expected), state["optimizers"], strict=True))


def _unknown(state: State, found: dict[str, Saved]) -> State:
    """Of one optimizer, the count of batches can still be told: no other counter is higher."""
    described = state["identity"]["optimizer"]
    kinds = [text for text in described if not text.startswith(_SHAPE)]
    shapes = zip(state["optimizers"], described[len(kinds) :], strict=True)
    scalars = [np.asarray(value) for value, shape in shapes if shape == f"{_SHAPE}()"]
    count = max((int(x) for x in scalars if x.dtype.kind in "iu"), default=0)
    leaves = {key: record for key, record in found.items() if record.is_leaf}
    for record in leaves.values():
        record.kind, record.slots, record.trained = kinds[-1], None, None
        record.began, record.rate, record.base, record.index = count, None, None, None
    state["reductions"] = []
    return {key: vars(record) for key, record in leaves.items()}


def _add_reductions(state: State, found: dict[str, Saved]) -> None:
    """Only the callbacks held them. With one optimizer, that tells whose they are."""
    leaves = [record for record in found.values() if record.is_leaf]
    if "reductions" not in state and len(leaves) == 1:
        leaves[0].cut = math.prod(float(np.asarray(scale)) for scale in state["scales"])
        state["reductions"] = [leaves[0].cut] * len(found)
