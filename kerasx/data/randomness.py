"""The random generators that reading the data may draw from."""

import copy
from typing import Any

import keras

from kerasx._util import _variables
from kerasx._util._types import Data, Part, State
from kerasx.state import held
from kerasx.state.inventory import RANDOM, Inventory, Stateful


class Randomness:
    """The global generators, and those that the training data holds."""

    def __init__(self, model: keras.Model, data: Data) -> None:
        parts = Inventory(model).parts
        self._parts = {name: parts[name] for name in RANDOM} | held_by("x", data, model)

    def get_state(self) -> State:
        return {name: _variables.detached(part.get_state()) for name, part in self._parts.items()}

    def set_state(self, state: State) -> None:
        for name in state.keys() & self._parts.keys():
            self._parts[name].set_state(state[name])


def held_by(name: str, holder: object, model: keras.Model) -> dict[str, Part]:
    """The generators of a dataset or a callback, and the state of a `PyDataset` that has one."""
    found = held.generators_in(name, holder, model) | _of_loader(name, holder)
    if isinstance(holder, keras.utils.PyDataset) and isinstance(holder, Stateful):
        found[name] = Part(
            lambda: copy.deepcopy(_variables.detached(holder.get_state())),
            lambda state: holder.set_state(copy.deepcopy(state)),
        )
    return found


def _of_loader(name: str, data: Any) -> dict[str, Part]:
    """Those of a torch `DataLoader`, where the backend does not know torch."""
    is_loader = any(cls.__module__.startswith("torch.utils.data.") for cls in type(data).__mro__)
    if not is_loader or keras.backend.backend() == "torch":
        return {}
    import torch

    def part(generator: Any) -> Part:
        return Part(
            lambda: generator.get_state().numpy(),
            lambda state: generator.set_state(torch.tensor(state)),
        )

    batches = getattr(data, "batch_sampler", None)
    found = {
        "torch": torch.default_generator,
        "generator": getattr(data, "generator", None),
        "sampler": getattr(getattr(data, "sampler", None), "generator", None),
        "batches": getattr(getattr(batches, "sampler", batches), "generator", None),
    }
    return {f"{name} {key}": part(x) for key, x in found.items() if isinstance(x, torch.Generator)}
