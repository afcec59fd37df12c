"""Undoing and replaying a step on torch."""

from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import torch

from kerasx._util._types import Context, Function, Nested, Tensor
from kerasx.backends import cluster, replaying
from kerasx.backends.torch import replicas


class Keeper(replaying.Keeper):
    def copy(self) -> list[Nested]:
        with torch.no_grad():
            return [variable.value.clone() for variable in self._variables]

    def sums(self) -> np.ndarray:
        with torch.no_grad():
            sums = [variable.value.sum(dtype=torch.float32) for variable in self._screened]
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
