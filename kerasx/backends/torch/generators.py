"""torch's global random generators."""

import functools
from typing import Any

import torch

from kerasx._util._types import Function, Part, State


def part(get: Function, put: Function) -> Part:
    """The state of a generator, from its getter and setter of a byte tensor."""
    return Part(lambda: get().numpy(), lambda state: put(torch.from_numpy(state)))


def in_use() -> dict[str, Part]:
    """The generators by name, without those of the GPUs that this process has not touched."""
    found = _of_host()
    for gpus in (torch.cuda, torch.xpu):
        if gpus.is_initialized():
            for name, index in _indices(gpus).items():
                if index == gpus.current_device() or gpus.max_memory_reserved(index):
                    found[name] = _of_gpu(gpus, index)
    return found


def restore(state: State) -> None:
    """Sets each generator that both `state` and this machine have."""
    found = _of_host()
    for gpus in (torch.cuda, torch.xpu):
        if gpus.__name__ in state and gpus.is_available():
            found |= {name: _of_gpu(gpus, index) for name, index in _indices(gpus).items()}
    for name in found.keys() & state.keys():
        found[name].set_state(state[name])


def _of_host() -> dict[str, Part]:
    found = {"torch": part(torch.get_rng_state, torch.set_rng_state)}
    if torch.mps.is_available():
        found["torch.mps"] = part(torch.mps.get_rng_state, torch.mps.set_rng_state)
    return found


def _indices(gpus: Any) -> dict[str, int]:
    """Each GPU's index by name. The current one's name has none: a worker may resume on another."""
    current = gpus.current_device()
    return {
        gpus.__name__ + ("" if index == current else f":{index}"): index
        for index in range(gpus.device_count())
    }


def _of_gpu(gpus: Any, index: int) -> Part:
    getter, setter = gpus.get_rng_state, gpus.set_rng_state
    return part(functools.partial(getter, device=index), functools.partial(setter, device=index))
