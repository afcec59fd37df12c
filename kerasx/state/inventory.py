"""The one list of what a run consists of. Saving, restoring, rewinding and copying all use it.

The parts whose names do not tell what they hold are:

- "more_optimizers": the further variables of optimizer wrappers, and further optimizers' state.
- "accumulated": for each optimizer that accumulates in a kerasx model, the weight of its waiting
  micro-batches.
- "reductions", "first_steps": for each optimizer, the factor on its schedule, and the steps at
  which unfrozen weights joined.
- "learned", "held": what `adapt` learned, and other state of layers and losses, by the layer's
  position and the path from the layer to that state.

Parts are restored by position, so `callbacks/_restoring.py` first fits a state to a changed script.
When the weights are rewound, whatever derives from them must follow: a callback through
`followers`, and an optimizer wrapper by deriving from `Following`.
"""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np

from kerasx._keras import models
from kerasx._keras.seeds import global_seed_state
from kerasx._util import _constants, _optimizers, _variables
from kerasx._util._types import Part, State, Variables
from kerasx.backends import backend
from kerasx.state import held, learned, optimizers
from kerasx.step import accumulation, builder

# The weights, and after them a dict if the layers have any other state.
Snapshot = Sequence[Any]
RANDOM = ("python_random", "numpy_random", "backend_random")
# The parts that read a large state from disk one array at a time.
_PIECEMEAL = ("model", "optimizers", "callbacks")


@runtime_checkable
class Stateful(Protocol):
    """A part of a run. Its state holds numbers, text, arrays and variables, in lists and dicts."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


def _held_in(find: Callable[[], Variables]) -> Part:
    return Part(find, lambda values: _variables.assign(find(), values))


def by_path(find: Callable[[], dict[str, Part]]) -> Part:
    """Parts that are found by searching, as one. A state that has lost its owner is warned of."""

    def set_state(state: State) -> None:
        if lost := _set(find(), state):
            warnings.warn(
                f"The saved run has state that this one has no place for: {', '.join(lost[:5])}. "
                "It continues, but not exactly. Make what holds that state before `fit`.",
                stacklevel=2,
            )

    return Part(lambda: _get(find()), set_state)


def _get(parts: dict[str, Part]) -> State:
    return {path: part.get_state() for path, part in parts.items()}


def _set(parts: dict[str, Part], state: State) -> list[str]:
    for path in parts.keys() & state.keys():
        parts[path].set_state(state[path])
    return [path for path in state if path not in parts]


class Inventory:
    """The state of one model's training.

    Attributes:
        parts: By name. A run adds those that it alone has: callbacks, data and history.
        followers: Called after a rewind, by whoever holds state that derives from the weights.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.followers: list[Callable[[], None]] = []
        self.parts: dict[str, Stateful | Part] = {
            "learned": Part(lambda: learned.get(model), lambda state: learned.put(model, state)),
            "model": _held_in(lambda: model.variables),  # Weights, and the layers' seeds.
            "held": by_path(self.held_parts),
            "optimizers": _held_in(lambda: _optimizers.optimizer_variables(model)),
            "more_optimizers": by_path(self._more_optimizers),
            "accumulated": Part(
                lambda: accumulation.totals(_optimizers.all_optimizers(model)),
                self._set_accumulated,
            ),
            "reductions": Part(
                lambda: builder.reductions_of(model),
                lambda factors: optimizers.set_reductions(model, factors),
            ),
            "first_steps": Part(
                lambda: optimizers.get_first_steps(model),
                lambda steps: optimizers.set_first_steps(model, steps),
            ),
            "global_seed": _held_in(lambda: [global_seed_state()]),
            "python_random": held.python_part(random),
            "numpy_random": held.numpy_part(np.random),
            "backend_random": Part(backend.get_random, backend.set_random),
        }

    def save(self, *names: str) -> State:
        """The named parts, or all. Variables are not copied, so write them out at once."""
        return {name: self.parts[name].get_state() for name in names or self.parts}

    def restore(self, state: State) -> None:
        """Sets the parts that `state` has. That of an older release may lack some."""
        with learned.following_weights(self.model):
            for name, part in self.parts.items():
                if name in state:
                    own = state[name]
                    part.set_state(own if name in _PIECEMEAL else _constants.loaded(own))

    @contextlib.contextmanager
    def preserved(self, *names: str) -> Iterator[None]:
        """Puts the named parts back on leaving, also on an exception."""
        state = _variables.detached(self.save(*names))
        try:
            yield
        finally:
            self.restore(state)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """A context in which calling the model leaves no trace in its training."""
        seeds = _variables.without(self.model.variables, self.model.weights)
        values = _variables.detached(seeds)
        try:
            with self.preserved(*RANDOM, "global_seed", "held"):
                yield
        finally:
            _variables.assign(seeds, values)

    def snapshot(self) -> Snapshot:
        """A copy of what decides the model's outputs. Large weights wait in a temporary file."""
        rest = {"learned": learned.get(self.model), "held": _get(held.find(self.model).layer_state)}
        weights = self.model.weights
        if _variables.is_large(weights):
            spill = _constants.Spill()
            weights = [
                spill.add(_variables.to_numpy(w))
                if _variables.is_float(w) and not _variables.is_sharded(w)
                else w
                for w in weights
            ]
        return _variables.detached([*weights, *[rest] * any(rest.values())])

    def show(self, snapshot: Snapshot) -> None:
        """Puts a snapshot in the model, and leaves the rest of the run as it is."""
        with learned.following_weights(self.model):
            if snapshot and isinstance(snapshot[-1], dict):
                snapshot, rest = snapshot[:-1], _constants.loaded(snapshot[-1])
                learned.put(self.model, rest["learned"])
                _set(held.find(self.model).layer_state, rest["held"])
            _variables.assign(self.model.weights, snapshot)

    def rewind(self, snapshot: Snapshot) -> None:
        """Returns to a snapshot, and resets the state that derives from the weights."""
        self.show(snapshot)
        optimizers.follow_rewind(self.model)
        for follow in self.followers:
            follow()

    def copy(self, snapshot: Snapshot) -> keras.Model:
        """An uncompiled model like this one, which holds a snapshot."""
        copy = self.blank_copy()
        with self.preserved("held"):  # Its layers may share a variable with the model's.
            Inventory(copy).show(snapshot)
        return copy

    def blank_copy(self) -> keras.Model:
        """An uncompiled model like this one, with its tables, whose weights are yet to be set."""
        model = self.model
        known = {type(layer).__name__: type(layer) for layer in models.all_layers(model)}
        known = {n: cls for n, cls in known.items() if not cls.__module__.startswith("keras.")}
        with backend.scope(model), keras.saving.custom_object_scope(known):
            if type(model) in (keras.Sequential, models.Functional):
                copy = keras.models.clone_model(model, recursive=True)
            else:
                config = keras.saving.serialize_keras_object(model) | {"compile_config": None}
                copy = keras.saving.deserialize_keras_object(config)
            if not copy.built:
                copy.build_from_config(model.get_build_config())
        learned.put(copy, learned.get(model))
        return copy

    def held_parts(self) -> dict[str, Part]:
        """What the part "held" consists of. Finding that takes longer than reading it."""
        found = held.find(self.model)
        return found.layer_state | found.variables | found.generators

    def _set_accumulated(self, values: Sequence[Any]) -> None:
        totals = accumulation.totals(_optimizers.all_optimizers(self.model))
        _variables.assign(totals[: len(values)], values[: len(totals)])

    def _more_optimizers(self) -> dict[str, Part]:
        """The optimizer state beyond the part "optimizers", which keeps the first format."""
        later = _optimizers.later_variables(_optimizers.all_optimizers(self.model, deep=False))
        found = optimizers.further(self.model)
        parts = {path: _held_in(o.variables.copy) for path, o in found.items() if o.built}
        return parts | ({"later": _held_in(later.copy)} if later else {})
