"""JAX's processes. One program runs on all their devices, so only its input needs care."""

import contextlib
import functools
import math
import os
import socket
from collections.abc import Iterator
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from kerasx._keras import iterators
from kerasx._keras.optimizers import prepare_saving
from kerasx._util import _checks
from kerasx._util._patching import shared, wrapped
from kerasx._util._types import Context, Function, Nested, Tensor
from kerasx.backends import cluster, torchrun


class Workers(cluster.Workers):
    def _gather(self, words: np.ndarray) -> np.ndarray:
        with jax.disable_jit(False):  # Without jit it gathers nothing.
            return np.asarray(multihost_utils.process_allgather(words))


class Cluster(cluster.Cluster):
    def strategy(self, name: str, tpu_address: str | None, timeout: float) -> Any:
        if name == "tpu":
            _checks.refuse("name", "'mirrored' or 'multi_worker' for a TPU on JAX", name)
        if not jax.distributed.is_initialized() and (at := cluster.address_from_environment(name)):
            _join(at, timeout)
        if name == "one_device" or (name != "mirrored" and jax.device_count() == 1):
            return cluster.OneDevice()
        strategy = self._made = keras.distribution.DataParallel()
        if (workers := self.workers(strategy)).count > 1:
            cluster.agree_on_seed(workers)
        return strategy

    def split_cpu(self, devices: int) -> list[str]:
        with cluster.fixing_devices():
            jax.config.update("jax_num_cpu_devices", devices)
        return [f"cpu:{index}" for index in range(devices)]

    def workers(self, strategy: Any) -> cluster.Workers:
        mesh = getattr(strategy or keras.distribution.distribution(), "device_mesh", None)
        if mesh is None or jax.process_count() == 1:
            return cluster.Workers()
        if len({device.process_index for device in mesh.backend_mesh.devices.flat}) == 1:
            return cluster.Workers()  # Each process trains a model of its own.
        return Workers(jax.process_index(), jax.process_count())

    def scope_of(self, model: keras.Model) -> Context:
        if keras.distribution.distribution() or not (
            self._made or jax.distributed.is_initialized()
        ):
            return contextlib.nullcontext()
        arrays = [weight.value for weight in model.weights[:1]]
        mesh = getattr(getattr(arrays and arrays[0], "sharding", None), "mesh", None)
        if self._made is not None and mesh == self._made.device_mesh.backend_mesh:
            return super().scope_of(model)
        if mesh is not None and not arrays[0].is_fully_addressable:
            raise ValueError(
                f"The weights of '{model.name}' are on several processes, but no distribution is "
                "active. Use the model inside `with distribution.scope():`."
            )
        return contextlib.nullcontext()

    def splits_batches(self) -> bool:
        return keras.distribution.distribution() is not None

    @contextlib.contextmanager
    def training_together(self, model: keras.Model) -> Iterator[None]:
        def make_predict_function(make: Function, force: bool = False) -> None:
            make(force=force)
            function = getattr(model.predict_function, "plain", model.predict_function)
            model.predict_function = _Gathering(function)

        if self.workers(None).count > 1:
            prepare_saving()
        with (
            shared(Cluster, functools.partial(iterators.around_placing_batches, _placing)),
            wrapped(model, make_predict_function=make_predict_function),
        ):
            yield


def _join(at: cluster.Address, timeout: float) -> None:
    """Connects this process to the other workers."""
    to_start = math.ceil(max(timeout, cluster.START_SECONDS))
    devices = _own_gpus()
    coordinator = _at_free_port(at, to_start) if at.is_torchruns else at.coordinator
    is_local = coordinator.startswith(("127.", "localhost:"))
    jax.distributed.initialize(
        coordinator,
        at.processes,
        at.rank,
        local_device_ids=devices,
        cluster_detection_method="deactivate",
        initialization_timeout=to_start,
        coordinator_bind_address=coordinator if is_local else None,
        heartbeat_timeout_seconds=math.ceil(timeout),
        shutdown_timeout_seconds=math.ceil(timeout),
    )


def _at_free_port(at: cluster.Address, timeout: float) -> str:
    """The chief's host, with a port that the chief has found free."""
    with socket.socket() as reserved:
        reserved.bind(("", 0))  # It never listens. It keeps the port until all workers are there.
        own = str(reserved.getsockname()[1])
        port = torchrun.broadcast_from_child(own, at.coordinator, at.processes, at.rank, timeout)
    return f"{at.coordinator.rpartition(':')[0]}:{port}"


def _own_gpus() -> list[int] | None:
    """The GPU of the local rank. With None, JAX takes those of its own variable, or else all."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or os.environ.get("LOCAL_WORLD_SIZE") == "1":
        return None
    return None if (rank := cluster.local_rank()) is None else [rank]


def _placing(stock: Function, batch: Tensor, layout: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Gives each device its rows of a global batch, or all rows if they do not divide."""
    layout = getattr(layout, "backend_layout", layout)  # Older Keras may pass its own kind.
    if batch is None or not cluster.reads_global_batches.get():
        if batch is not None and not layout.is_fully_addressable:
            _check_same_shape(batch.shape)
        return stock(batch, layout, *args, **kwargs)
    sizes = zip(batch.shape, layout.spec, strict=False)
    if any(axis and size % layout.mesh.shape[axis] for size, axis in sizes):
        layout = NamedSharding(layout.mesh, PartitionSpec())
    if layout.is_fully_addressable:
        return jax.device_put(batch, layout)
    return jax.make_array_from_callback(batch.shape, layout, np.asarray(batch).__getitem__)


def _check_same_shape(shape: tuple[int, ...]) -> None:
    """Raises unless all processes have this shape. JAX assumes that, and does not check."""
    marks = Workers(jax.process_index(), jax.process_count()).numbers(hash(shape))
    if len(set(marks)) > 1:
        raise ValueError(
            f"On JAX the workers' parts of a batch must have one shape, but this one's is {shape} "
            "and another's is not. Leave out the last, smaller batch, or give all workers the same "
            "arrays or `kerasx.data.batches`."
        )


class _Gathering:
    """A predict function whose outputs every worker can read, if all gave it the same inputs."""

    def __init__(self, plain: Function) -> None:
        self.plain = plain

    def __call__(self, *args: Any) -> tuple[Nested, Nested]:
        outputs, state = self.plain(*args)
        if cluster.reads_global_batches.get():
            outputs = jax.tree.map(_on_every_device, outputs)
        return outputs, state


def _on_every_device(array: Tensor) -> Tensor:
    if array.is_fully_addressable:
        return array
    return jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))
