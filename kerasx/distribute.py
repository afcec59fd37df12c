"""Choosing a tf.distribute strategy by name. It needs the TensorFlow backend."""

import json
import os
from typing import Any

import keras

from kerasx import _checks

__all__ = ["STRATEGIES", "get_strategy", "is_chief", "split_cpu"]

STRATEGIES = ("auto", "one_device", "mirrored", "multi_worker", "tpu")

# Strategies that cannot be right: by name, their class and the reason.
_REFUSED = {
    "parameter_server": (
        "ParameterServerStrategy",
        "its updates are asynchronous, and Keras 3's `fit` cannot drive it",
    ),
    "central_storage": ("CentralStorageStrategy", "it gives wrong metrics with Keras 3"),
}


def get_strategy(
    name: str = "auto", tpu_address: str | None = None, *, timeout: float = 300
) -> Any:
    """Returns a strategy, in whose `scope()` to make the model.

    Call it before anything else uses TensorFlow: workers must meet before the runtime starts.

    Args:
        name: "one_device"; "mirrored", over all GPUs or else all logical CPUs; "multi_worker",
            from `TF_CONFIG`; "tpu"; or "auto". That takes "tpu" if there is an address,
            "multi_worker" if `TF_CONFIG` lists several workers, "mirrored" if there are several
            devices, and else "one_device". It never probes the network.
        tpu_address: The TPU's name or `grpc://` address, or "local" on a TPU VM.
        timeout: Seconds that a worker waits for the others in the middle of a step.
    """
    if isinstance(name, str) and name in _REFUSED:
        _checks.refuse("name", f"a strategy that can be right, but {_REFUSED[name][1]}", name)
    _checks.choice("name", name, STRATEGIES)
    _checks.number("timeout", timeout, above=0)
    if name == "auto" and tpu_address:
        name = "tpu"
    if (name == "tpu") != bool(tpu_address):
        _checks.refuse("tpu_address", "given for the 'tpu' strategy, and for no other", tpu_address)
    tf = _tensorflow()
    if name == "tpu":
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu_address)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    if name == "multi_worker" or (name == "auto" and "TF_CONFIG" in os.environ):
        workers = _count_workers()
        if name == "multi_worker" or workers > 1:
            options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=timeout)
            return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if name == "mirrored" or (name == "auto" and len(devices) > 1):
        # On logical CPUs the default collectives of two strategies in one process collide.
        ops = tf.distribute.ReductionToOneDevice() if devices[0].device_type == "CPU" else None
        return tf.distribute.MirroredStrategy([device.name for device in devices], ops)
    return tf.distribute.get_strategy()


def is_chief(strategy: Any) -> bool:
    """Whether this process is the one that should write files and print."""
    multi_worker = isinstance(strategy, _tensorflow().distribute.MultiWorkerMirroredStrategy)
    return not multi_worker or bool(strategy.extended.should_checkpoint)


def split_cpu(devices: int = 2) -> list[str]:
    """Splits the CPU into logical devices, to try "mirrored" on a laptop, and returns their names.

    Call it before anything else uses TensorFlow.
    """
    devices = _checks.integer("devices", devices, at_least=1, at_most=256)
    tf = _tensorflow()
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * devices
        )
    except RuntimeError as error:
        raise RuntimeError(
            "TensorFlow's devices are fixed already. Call `split_cpu` before making any tensor, "
            "layer or strategy."
        ) from error
    return [f"CPU:{index}" for index in range(devices)]


def _tensorflow() -> Any:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"kerasx.distribute needs the TensorFlow backend, not {keras.backend.backend()}. "
            "On JAX, use `keras.distribution.DataParallel`."
        )
    import tensorflow

    return tensorflow


def _count_workers() -> int:
    text = os.environ.get("TF_CONFIG")
    try:
        config = json.loads(text or "")
        cluster, task = config["cluster"], config["task"]
        cluster[task["type"]][task["index"]]
    except (ValueError, LookupError, TypeError):
        _checks.refuse("TF_CONFIG", "JSON with a `cluster` and this process's `task` in it", text)
    if "ps" in cluster:
        _checks.refuse(
            "TF_CONFIG", f"free of parameter servers: {_REFUSED['parameter_server'][1]}", text
        )
    return len(cluster.get("chief", [])) + len(cluster.get("worker", []))
