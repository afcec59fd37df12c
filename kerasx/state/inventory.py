"""The one list of what a run consists of. Saving, restoring, rewinding and copying all use it."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import keras
import numpy as np

from kerasx import _optimizers, _variables
from kerasx._keras import models
from kerasx._types import Nested, State, Variables
from kerasx.backends import backend

Snapshot = Sequence[np.ndarray]


@runtime_checkable
class Stateful(Protocol):
    """A part of a run. Its state holds numbers, text, arrays and variables, in lists and dicts."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


class Part(NamedTuple):
    """A part that is no object of its own."""

    get_state: Callable[[], Nested]
    set_state: Callable[[Any], None]


def _held_in(find: Callable[[], Variables]) -> Part:
    return Part(find, lambda values: _variables.assign(find(), values))


def _set_python_random(state: list[Any]) -> None:
    random.setstate((state[0], tuple(state[1]), state[2]))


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
            "model": _held_in(lambda: model.variables),  # Weights, and the layers' seeds.
            "optimizers": _held_in(lambda: _optimizers.optimizer_variables(model)),
            "global_seed": _held_in(lambda: [models.global_seed_state()]),
            "python_random": Part(random.getstate, _set_python_random),
            "numpy_random": Part(lambda: np.random.get_state(legacy=False), np.random.set_state),
        }

    def save(self, *names: str) -> State:
        """The named parts, or all. Variables are not copied, so write them out at once."""
        return {name: self.parts[name].get_state() for name in names or self.parts}

    def restore(self, state: State) -> None:
        """Sets the parts that `state` has. That of an older release may lack some."""
        for name, part in self.parts.items():
            if name in state:
                part.set_state(state[name])

    @contextlib.contextmanager
    def preserved(self, *names: str) -> Iterator[None]:
        """Puts the named parts, or all, back on leaving, also on an exception."""
        state = _variables.detached(self.save(*names))
        try:
            yield
        finally:
            self.restore(state)

    def snapshot(self) -> Snapshot:
        """A copy of what decides the model's outputs."""
        return _variables.detached(self.model.weights)

    def show(self, snapshot: Snapshot) -> None:
        """Puts a snapshot in the model, and leaves the rest of the run as it is."""
        _variables.assign(self.model.weights, snapshot)

    def rewind(self, snapshot: Snapshot) -> None:
        """Has training go on from a snapshot."""
        self.show(snapshot)
        for follow in self.followers:
            follow()

    def copy(self, snapshot: Snapshot) -> keras.Model:
        """An uncompiled model like this one, which holds a snapshot."""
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
        Inventory(copy).show(snapshot)
        return copy
