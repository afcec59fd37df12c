"""A trainer's networks by name, and the check that their weights can be trained separately."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras

from kerasx._keras.models import all_layers
from kerasx._util import _checks, _variables


class Networks(Mapping[str, Any]):
    """A read-only dict of models and lists of models.

    It is no `dict`, so that Keras does not save the networks a second way through it.
    """

    def __init__(self, networks: Mapping[str, Any]) -> None:
        if not isinstance(networks, Mapping) or not networks:
            _checks.refuse("networks", "a dict such as {'generator': model}", networks)
        self._given: dict[str, Any] = {}
        for name, network in networks.items():
            if not (isinstance(name, str) and re.fullmatch(r"\w+", name)):
                _checks.refuse("networks", "keyed by names of letters, digits and _", name)
            self._given[name] = tuple(network) if isinstance(network, list | tuple) else network
            if not self.models(name) or not all(
                isinstance(model, keras.Layer) for model in self.models(name)
            ):
                _checks.refuse(f"networks[{name!r}]", "a model or a list of models", network)

    def __getitem__(self, name: str) -> Any:
        if name not in self._given:
            raise KeyError(f"There is no network {name!r}. The networks are: {', '.join(self)}.")
        network = self._given[name]
        return list(network) if isinstance(network, tuple) else network

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def __repr__(self) -> str:
        return repr(dict(self))

    def models(self, *names: str) -> list[keras.Layer]:
        found = (self._given[name] for name in names)
        return _variables.unique(x for n in found for x in (n if isinstance(n, tuple) else [n]))

    def layers(self, *names: str) -> list[keras.Layer]:
        return [layer for model in self.models(*names) for layer in all_layers(model)]

    def weights(self, *names: str) -> list[keras.Variable]:
        return _variables.unique(w for model in self.models(*names) for w in model.weights)

    def trainable_weights(self, *names: str) -> list[keras.Variable]:
        models = self.models(*names)
        return _variables.unique(w for model in models for w in model.trainable_weights)

    def are_built(self) -> bool:
        return all(layer.built for layer in self.layers(*self))

    def check(self, trainer: keras.Model, trained: Collection[str]) -> None:
        """Raises unless each of `trained` has weights of its own, and no weight is left out."""
        weights = {name: self.trainable_weights(name) for name in self}
        for name in trained:
            if not weights[name]:
                models = "', '".join(model.name for model in self.models(name))
                raise ValueError(
                    f"The {name} '{models}' is frozen or has no weights, but has an optimizer. Set "
                    "its `trainable` to True: the trainer holds each network still while another "
                    "learns. A model that is not yet built must be called by the objectives."
                )
        for a, b in itertools.combinations(self, 2):
            both = _variables.without(weights[a], _variables.without(weights[a], weights[b]))
            if both and (a in trained or b in trained):
                raise ValueError(
                    f"The {a} and the {b} share trainable weights, such as '{both[0].path}'. Make "
                    "what they share a network of its own, with one objective and one optimizer."
                )
        for weight in _variables.without(trainer.trainable_weights, self.weights(*self)):
            where = "neither network" if len(self) == 2 else "no network"
            raise ValueError(
                f"The weight '{weight.path}' is in {where}, so nothing would train it. Move its "
                f"layer into one of {', '.join(self)}, or set its `trainable` to False."
            )
