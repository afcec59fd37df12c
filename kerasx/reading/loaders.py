"""The generators that a torch `DataLoader` draws from, where the backend does not know torch."""

from typing import Any

import keras

from kerasx._types import Part


def generators(name: str, data: Any) -> dict[str, Part]:
    is_loader = any(cls.__module__.startswith("torch.utils.data.") for cls in type(data).__mro__)
    if not is_loader or keras.backend.backend() == "torch":
        return {}
    import torch

    def part(generator: Any) -> Part:
        return Part(
            lambda: generator.get_state().numpy(),
            lambda state: generator.set_state(torch.tensor(state)),
        )

    found = {
        "torch": torch.default_generator,
        "generator": getattr(data, "generator", None),
        "sampler": getattr(getattr(data, "sampler", None), "generator", None),
    }
    return {f"{name} {key}": part(x) for key, x in found.items() if isinstance(x, torch.Generator)}
