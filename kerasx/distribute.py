"""Training on several devices or machines, on any backend.

Call `get_strategy`, and make a `kerasx.Model` in the strategy's scope. A model that is made without
entering the scope trains on one device, with no message. On JAX and torch, kerasx also runs a stock
model's `fit`, `evaluate` or `predict` if the call is inside that scope, or uses kerasx's callbacks,
optimizers or `kerasx.data.batches`.

With several workers:

- All workers take the same decisions, such as when to stop. On JAX and torch, `fit` raises an error
    if their weights differ at its start or after its first epoch.
- `CSVLogger`, `ModelCheckpoint`, `TensorBoard` and their subclasses run only on the chief, so they
    must not call `evaluate`. When `fit` returns, the chief's files are complete.
- Each batch of arrays, `kerasx.data.batches`, `tf.data`, Grain, a generator or a `DataLoader` is a
    global batch. On TensorFlow, so is that of a `PyDataset` or of `train_on_batch`.
- On JAX and torch, workers take a `PyDataset`'s batches in turn, except in `predict`. The arguments
    of `train_on_batch` are this worker's part of the global batch.
- On JAX and torch, a batch is also only this worker's part with a `DistributedSampler`, arrays that
    differ between workers, `strategy.auto_shard_dataset = False`, or a torch process group with no
    Keras distribution. All workers then need equally many batches. On JAX, the parts of a batch
    must also have one shape.
- BatchNorm's moving statistics on TensorFlow and torch are the mean of the replicas' own, so the
    moving variance leaves out the variance between replicas.

With several workers on torch:

- Each call, such as `fit`, begins by copying the chief's weights to the others. Each worker
    predicts by itself, so the chief may call `predict` alone.
- Whatever a layer adds to a non-trainable weight is averaged over the workers after each step. A
    stateful RNN raises an error.
- A stock model's masked or summed loss is weighted by each worker's number of examples. The loss of
    a `kerasx.Model` is exact.
- A stock model with its own `train_step`, and a call that uses nothing of kerasx, keep Keras's
    `DistributedDataParallel`. That weights all workers equally, whatever their numbers of examples.
- `ModelParallel` is refused, since kerasx cannot average or save torch's sharded tensors.

On a GPU with torch, reading a value makes Python wait for the device. In a step, kerasx reads only:

- once for `SkipNonFinite`, and once for each table of `LazyAdam`;
- once each time that a trainer's `after_update` or `after_batch` may run;
- once for `Diagnose` and three times for `LogSteps`, after each call of the train function;
- twice in 128 samples of a weight average;
- the state that `Resume` and `Rollback` keep, whenever they are due;
- once for the sizes of the batches, if the workers have data of their own;
- a counter, at the start and after it is loaded or reset;
- what Keras reads for gradient accumulation and `LossScaleOptimizer`.

Under `keras.distribution.ModelParallel` on JAX, averages and the state of optimizer wrappers are
sharded like their weights. If the shards are in several processes:

- `Resume` has each worker write its own shards with Orbax, to a mounted folder and not to a URL.
    You can resume with another mesh, or on one device.
- The best weights, and the copy that `Rollback` keeps, take up device memory.
- What needs whole weights in one process is refused: `SaveBest`, an average's `filepath`,
    `PostHocAveraging`, merging, and Keras's own checkpoints and best weights.

On TensorFlow, a TPU or any other device in another process cannot call your Python code. So
`kerasx.data.batches` sends it each epoch whole, which must be under 2 GiB. For more data, lower
`steps_per_epoch`, or read files with `tf.data`.
"""

from typing import Any

import keras

from kerasx._util import _checks
from kerasx._util._types import Nested
from kerasx.backends import backend, cluster

__all__ = ["STRATEGIES", "get_strategy", "global_batch", "is_chief", "split_cpu"]

STRATEGIES = ("auto", "one_device", "mirrored", "multi_worker", "tpu")
_latest: list[Any] = []


def get_strategy(
    name: str = "auto", tpu_address: str | None = None, *, timeout: float = 300
) -> Any:
    """Chooses the devices and workers to train on, with the same call on every backend.

    Make and train the model inside the result's `scope()`. Call this before anything else uses the
    backend, because workers must connect to each other before its runtime starts.

    TensorFlow finds its workers in `TF_CONFIG`. JAX and torch find theirs in the
    `KERAS_DISTRIBUTION_*` environment variables, or in those that `torchrun` sets. `LOCAL_RANK`
    says which GPU of its machine a worker takes.

    Details:

    - If `TF_CONFIG` is `{}`, or its task is `evaluator`, the process uses only its own devices.
    - On JAX, `JAX_LOCAL_DEVICE_IDS` overrides `LOCAL_RANK`, and a worker takes all GPUs if
        `LOCAL_WORLD_SIZE` is 1. On torch, `KERAS_TORCH_DEVICE=cpu` selects no GPU, and Gloo in
        place of NCCL.
    - `torchrun` may use a static or a c10d rendezvous. With JAX, torch must be installed, but is
        not loaded into the workers. JAX's chief then listens on any free port, so behind a firewall
        set the `KERAS_DISTRIBUTION_*` variables instead.
    - You may call `jax.distributed.initialize` or `torch.distributed.init_process_group` yourself.
        The timeout is then the one that you gave there. On JAX without `get_strategy`, make a Keras
        distribution, give all workers the same `keras.utils.set_random_seed`, and both make and
        train the model in the distribution's scope.
    - There is no `ParameterServerStrategy`, whose asynchronous updates Keras's `fit` cannot drive,
        and no `CentralStorageStrategy`, which gives wrong metrics.

    Args:
        name: One of `STRATEGIES`. `"one_device"` uses the default device. `"mirrored"` uses all
            GPUs of this machine, or else all logical CPUs, and is not for torch. `"multi_worker"`
            uses the workers that the environment lists. `"tpu"` uses the TPU at `tpu_address`, and
            is for TensorFlow only. `"auto"` takes `"tpu"` if there is an address, `"multi_worker"`
            if the environment lists several workers, `"mirrored"` if there are several devices, and
            otherwise `"one_device"`. It never probes the network.
        tpu_address: The TPU's name or `grpc://` address, or `"local"` on a TPU VM.
        timeout: The seconds that a worker waits for the others in the middle of a step.

    Returns:
        On TensorFlow, a `tf.distribute` strategy. On JAX and torch, a
            `keras.distribution.DataParallel`, or for one device an object that has only `scope()`.

    Raises:
        ValueError: If the backend has no such strategy, the environment does not describe a valid
            cluster for `"multi_worker"`, or `tpu_address` is missing for `"tpu"` or given for
            another strategy.

    Examples:
        >>> strategy = kerasx.distribute.get_strategy("one_device")
        >>> with strategy.scope():
        ...     inputs = keras.Input((4,))
        ...     model = kerasx.Model(inputs, keras.layers.Dense(1)(inputs))
        ...     model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> kerasx.distribute.is_chief(strategy)
        True
    """
    if isinstance(name, str) and name in cluster.REFUSED:
        _checks.refuse(
            "name", f"a strategy that can be right, but {cluster.REFUSED[name][1]}", name
        )
    _checks.choice("name", name, STRATEGIES)
    _checks.number("timeout", timeout, above=0)
    if name == "auto" and tpu_address:
        name = "tpu"
    if (name == "tpu") != bool(tpu_address):
        _checks.refuse("tpu_address", "given for the 'tpu' strategy, and for no other", tpu_address)
    _latest[:] = [backend.cluster.strategy(name, tpu_address, timeout)]
    return _latest[0]


def is_chief(strategy: Any = None) -> bool:
    """Tells whether this process is the chief, the one worker that should write files and print.

    Every worker runs the same script, so guard your own output with it.

    Args:
        strategy: A `tf.distribute` strategy or a Keras distribution. It may be left out inside its
            scope, or if it is the last one that `get_strategy` returned.

    Returns:
        True on the chief, and in a run that has only one process.

    Examples:
        >>> if kerasx.distribute.is_chief():
        ...     print("Only one worker prints this.")
        Only one worker prints this.
    """
    meant = [None, *_latest] if strategy is None else [strategy]
    return all(backend.cluster.workers(each).is_chief for each in meant)


def split_cpu(devices: int = 2) -> list[str]:
    """Splits the CPU into logical devices, so that you can try distributed training on a laptop.

    Call it before anything else uses TensorFlow or JAX, and then get the `"mirrored"` strategy.

    Args:
        devices: The number of logical devices, from 1 to 256.

    Returns:
        The names of the devices.

    Raises:
        ValueError: If `devices` is outside its range.
        RuntimeError: If the backend has already set up its devices. Also on torch, which has no
            logical devices: start several workers there.

    Examples:
        At the top of a script, on TensorFlow:

        >>> kerasx.distribute.split_cpu(2)  # doctest: +SKIP
        ['CPU:0', 'CPU:1']

        Then `"auto"` finds both devices. Without the split, the same call uses one.

        >>> strategy = kerasx.distribute.get_strategy("auto")  # doctest: +SKIP
        >>> kerasx.distribute.is_chief()  # Logical devices are all in one process.
        True
    """
    devices = _checks.integer("devices", devices, at_least=1, at_most=256)
    return backend.cluster.split_cpu(devices)


def global_batch(x: Nested) -> Nested:
    """Gathers the rows of `x` from all replicas, so that a loss can see the whole batch.

    Use it in a loss that relates examples to each other, such as a contrastive loss, which would
    otherwise see only the examples of its own replica. Gradients flow back through it. The loss
    must be a mean, not a sum. Sample weights have only this replica's rows, so gather them too, in
    `compute_loss`.

    It works in a loss, in `compute_loss` and in a trainer's `compute_objectives`, but not inside
    `step.gradient`. On one device it changes nothing. Nor does it on JAX, where a step sees the
    whole batch anyway.

    Args:
        x: A tensor with a row for each of this replica's examples, or a tuple, list or dict of
            such tensors.

    Returns:
        The same structure as `x`, with the rows of all replicas in the order of the batch.

    Raises:
        ValueError: If `x` holds a scalar or something that is not a tensor, or if several replicas
            call it in a step that kerasx does not run. Use a `kerasx.Model` or a trainer.

    Examples:
        This loss compares the means of the whole batch, on any number of replicas.

        >>> def mean_gap(targets, outputs):
        ...     targets, outputs = kerasx.distribute.global_batch((targets, outputs))
        ...     return keras.ops.abs(keras.ops.mean(targets) - keras.ops.mean(outputs))
        >>> float(mean_gap(keras.ops.array([1.0, 3.0]), keras.ops.array([0.0, 1.0])))
        1.5
    """

    def gather(leaf: Any) -> Any:
        if isinstance(leaf, keras.KerasTensor):
            return leaf
        if not (keras.ops.is_tensor(leaf) and len(leaf.shape)):
            _checks.refuse("x", "tensors with a row for each example", leaf)
        return backend.global_batch(leaf)

    return keras.tree.map_structure(gather, x)
