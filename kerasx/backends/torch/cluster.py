"""The processes of torch's default process group, one for each device."""

import atexit
import contextlib
import datetime
import functools
import time
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import torch
import torch.distributed as dist

from kerasx._keras import functions
from kerasx._util import _checks
from kerasx._util._types import Function
from kerasx.backends import cluster, torchrun
from kerasx.backends.base import Driven
from kerasx.backends.torch import replicas

# For each of Keras's kinds of device that has an index, torch's module and its way to exchange.
_GPUS = {"gpu": (torch.cuda, "nccl"), "xpu": (torch.xpu, "xccl")}


class Workers(cluster.Workers):
    def _gather(self, words: np.ndarray) -> np.ndarray:
        own = keras.ops.convert_to_tensor(words.copy())  # On the device that the group works with.
        rows = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(rows, own)
        return np.asarray(torch.stack(rows).cpu().numpy())


class Cluster(cluster.Cluster):
    def strategy(self, name: str, tpu_address: str | None, timeout: float) -> Any:
        if name in ("mirrored", "tpu"):
            _checks.refuse("name", "'multi_worker' on torch, with a process for each device", name)
        at = None if _has_group() else cluster.address_from_environment(name)
        if at and _keras_trains_in_groups():
            _join(at, timeout)
        if (workers := self.workers(None)).count == 1:
            return cluster.OneDevice()
        if name == "one_device":
            rule = "'multi_worker' in a process group, where Keras trains all ranks together"
            _checks.refuse("name", rule, name)
        cluster.agree_on_seed(workers)
        self._made = keras.distribution.DataParallel()
        return self._made

    def workers(self, strategy: Any) -> cluster.Workers:
        if _has_group() and dist.get_world_size() > 1 and _keras_trains_in_groups():
            return Workers(dist.get_rank(), dist.get_world_size())
        return cluster.Workers()

    def splits_batches(self) -> bool:
        return self.workers(None).count > 1

    @contextlib.contextmanager
    def training_together(self, model: keras.Model) -> Iterator[None]:
        if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
            raise ValueError(
                "kerasx does not train under `ModelParallel` on torch, whose sharded weights it "
                "cannot average or save. Use `DataParallel`, or `ModelParallel` on JAX."
            )
        # Made anew, so that each call begins with the chief's weights.
        changes: dict[str, Any] = {}
        if not isinstance(model, Driven):
            changes["make_train_function"] = _remaking(model, "train", model.make_train_function)
            changes["make_test_function"] = _remaking(model, "test", model.make_test_function)
        with functions.set_aside(model, "train", "test", **changes), replicas.without_ddp(model):
            yield


def _join(at: cluster.Address, timeout: float) -> None:
    """Takes the device of the local rank, and makes the default process group."""
    kind = keras.distribution.list_devices()[0].partition(":")[0]
    gpus, exchange = _GPUS.get(kind, (None, "gloo"))
    if gpus:
        gpus.set_device(cluster.local_rank() or 0)
    to_start = max(timeout, cluster.START_SECONDS)
    if at.is_torchruns:
        # Under the usual keys, a restarted worker would find the addresses of the dead ones.
        own = str(uuid.uuid4())
        prefix = torchrun.broadcast(own, at.coordinator, at.processes, at.rank, to_start)
        meeting = {"store": dist.PrefixStore(prefix, torchrun.connect(at.coordinator, to_start))}
    else:
        meeting = {"init_method": f"tcp://{at.coordinator}"}
    wait = datetime.timedelta(seconds=timeout)
    dist.init_process_group(
        exchange, timeout=wait, world_size=at.processes, rank=at.rank, **meeting
    )
    # The group's threads need the GIL to drop their last tensors, and abort the process if Python
    # has ended by then. They cannot be joined: they outlive `destroy_process_group`.
    atexit.register(time.sleep, 0.25)


def _has_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


@functools.cache
def _keras_trains_in_groups() -> bool:
    """Whether this Keras wraps models in DDP, and so also sums their metrics over the group."""
    if not (found := hasattr(keras.Model(), "ddp_model")):
        warnings.warn(
            f"Keras {keras.__version__} does not support torch's process groups, so kerasx treats "
            "each rank as a separate run. Upgrade Keras to train one model on all of them.",
            stacklevel=2,
        )
    return found


def _remaking(model: keras.Model, name: str, make: Function) -> Function:
    """Wraps Keras's `make_train_function` or `make_test_function`, to run on all ranks."""

    def remake(force: bool = False) -> None:
        if force or getattr(model, f"{name}_function") is None:
            with replicas.making_function(model, name):
                make(force=True)

    return remake
