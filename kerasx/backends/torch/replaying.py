"""Undoing and replaying a step on torch."""

from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import torch

from kerasx._util._types import Context, Function, Nested, Tensor, Variables
from kerasx._util._variables import values_of
from kerasx.backends import cluster, replaying
from kerasx.backends.torch import replicas


class Keeper(replaying.Keeper):
    def __init__(self, variables: Variables, screened: Variables) -> None:
        super().__init__(variables, screened)
        # Keras assigns to them in place, and asking for one takes as long as copying it.
        self._tensors, self._summed = values_of(variables), values_of(screened)

    def copy(self) -> list[Nested]:
        with torch.no_grad():
            return [tensor.clone() for tensor in self._tensors]

    def sums(self) -> np.ndarray:
        with torch.no_grad():
            sums = [tensor.sum(dtype=torch.float32) for tensor in self._summed]
        if len({x.device for x in sums}) != 1:
            return np.array([x.item() for x in sums])
        return np.asarray(torch.stack(sums).cpu().numpy())


class Replays(replaying.Replays):
    keeper = Keeper

    def rows_in_step(self, read: range, total: int) -> range:
        if not (cluster.reads_global_batches.get() and torch.distributed.is_initialized()):
            return read
        sizes, rank = replicas.dealt(total), torch.distributed.get_rank()
        return range(sum(sizes[:rank]), sum(sizes[: rank + 1]))

    def eagerly(self, model: keras.Model) -> Context:
        return torch.compiler.set_stance("force_eager") if model.jit_compile else nullcontext()

    def seen(self, x: Any) -> np.ndarray | None:
        if not torch.is_tensor(x) or not x.is_floating_point() or x.is_sparse or x.is_meta:
            return None
        return np.asarray(keras.ops.convert_to_numpy(x.detach()))

    def on_gradient(self, x: Tensor, change: Function) -> Tensor:
        if x.requires_grad:
            x = x.clone()
            x.register_hook(change)
        return x
