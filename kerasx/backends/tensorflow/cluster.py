"""tf.distribute's strategies and workers."""

import dataclasses
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasx._util import _checks
from kerasx._util._types import Data
from kerasx.backends import cluster

_MULTI_WORKER = tf.distribute.MultiWorkerMirroredStrategy


@dataclasses.dataclass
class Workers(cluster.Workers):
    strategy: Any = None

    def _gather(self, words: np.ndarray) -> np.ndarray:
        local = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(words[None], tf.int64)
        )
        rows = self.strategy.gather(local, axis=0).numpy().astype("int32")
        return np.asarray(rows[:: len(rows) // self.count])  # Each device has sent a copy.


class Cluster(cluster.Cluster):
    def strategy(self, name: str, tpu_address: str | None, timeout: float) -> Any:
        if name == "tpu":
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu_address)
            tf.config.experimental_connect_to_cluster(resolver)
            tf.tpu.experimental.initialize_tpu_system(resolver)
            return tf.distribute.TPUStrategy(resolver)
        if name in ("auto", "multi_worker") and _count_workers() > (name == "auto"):
            options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=timeout)
            return _MULTI_WORKER(communication_options=options)
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        if name == "mirrored" or (name != "one_device" and len(devices) > 1):
            # On logical CPUs the default collectives of two strategies in one process collide.
            ops = tf.distribute.ReductionToOneDevice() if devices[0].device_type == "CPU" else None
            return tf.distribute.MirroredStrategy([device.name for device in devices], ops)
        return tf.distribute.get_strategy()

    def split_cpu(self, devices: int) -> list[str]:
        cpu = tf.config.list_physical_devices("CPU")[0]
        with cluster.fixing_devices():
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * devices
            )
        return [f"CPU:{index}" for index in range(devices)]

    def workers(self, strategy: Any) -> cluster.Workers:
        strategy = strategy or tf.distribute.get_strategy()
        if not isinstance(strategy, _MULTI_WORKER) or (count := count_hosts(strategy)) == 1:
            return cluster.Workers()
        resolver = strategy.cluster_resolver
        after_chief = resolver.task_type == "worker" and "chief" in resolver.cluster_spec().jobs
        return Workers(resolver.task_id + after_chief, count, strategy)

    def as_remote_input(self, model: keras.Model, batches: keras.utils.PyDataset) -> Data | None:
        strategy = model.distribute_strategy
        try:
            devices = strategy.extended.worker_devices
        except RuntimeError:  # The default strategy names none.
            return None
        jobs = {tf.DeviceSpec.from_string(name).job for name in devices}
        if isinstance(strategy, _MULTI_WORKER):  # Each worker is its own client.
            return None
        if isinstance(strategy, tf.distribute.TPUStrategy) or jobs - {None, "localhost"}:
            from kerasx.backends.tensorflow.remote import Epochs  # It needs a private class.

            return Epochs(strategy, batches)
        return None


def count_hosts(strategy: tf.distribute.Strategy) -> int:
    """How many input pipelines the rows of a batch are dealt out to."""
    if isinstance(strategy, _MULTI_WORKER):
        return int(strategy.num_replicas_in_sync // len(strategy.extended.worker_devices))
    return int(getattr(strategy.extended, "num_hosts", 1))


def _count_workers() -> int:
    """The number of training workers in `TF_CONFIG`, or 0 if this process is an evaluator."""
    resolver, text = (
        tf.distribute.cluster_resolver.TFConfigClusterResolver(),
        os.getenv("TF_CONFIG"),
    )
    try:
        spec, kind = resolver.cluster_spec(), resolver.task_type
        if not spec or kind == "evaluator":
            return 0
        spec.task_address(kind, resolver.task_id)
    except (AttributeError, LookupError, TypeError, ValueError):
        _checks.refuse("TF_CONFIG", "JSON with a `cluster` and this process's `task` in it", text)
    if "ps" in spec.jobs:
        reason = cluster.REFUSED["parameter_server"][1]
        _checks.refuse("TF_CONFIG", f"free of parameter servers: {reason}", text)
    return sum(spec.num_tasks(job) for job in ("chief", "worker") if job in spec.jobs)
