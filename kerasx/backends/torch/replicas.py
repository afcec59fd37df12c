"""Runs a step written for one device on every rank of a process group, with one device's result.

DistributedDataParallel will not do. It sums only what `backward` reaches, once for each forward
pass, and gives every rank the same weight. Here, as on TensorFlow, each rank computes the mean
loss of its own examples, and the gradients are weighted and summed on their way to the optimizer.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import torch
import torch.distributed as dist

from kerasx._keras import models, optimizers
from kerasx._keras.seeds import global_seed_state
from kerasx._util import _optimizers, _variables
from kerasx._util._patching import patched, setting, together, wrapped
from kerasx._util._types import Context, Function, Nested, Tensor, Variables
from kerasx.backends import cluster
from kerasx.backends.base import SEED_STRIDE, Driven, HookedStep
from kerasx.backends.torch import counts


class Place(NamedTuple):
    """A rank's part of the global batch. One that has no rows runs on a filler, to no effect."""

    offset: int
    rows: int
    total: int

    @property
    def share(self) -> float:
        return self.rows / self.total


place = contextvars.ContextVar[Place | None]("place", default=None)


def without_ddp(model: keras.Model) -> Context:
    """A context in which Keras takes the model for its own wrapper.

    A stock model's own `train_step` may count on DDP, as for an optimizer of torch's, and keeps it.
    """
    keeps = not isinstance(model, Driven) and type(model).train_step is not keras.Model.train_step
    return contextlib.nullcontext() if keeps else patched(model, ddp_model=model)


@contextlib.contextmanager
def making_function(model: keras.Model, name: str) -> Iterator[None]:
    """The context in which Keras is to make the "train" or "test" function."""
    state = [*model.variables, *_optimizers.optimizer_variables(model), global_seed_state()]
    for tensor in [*(variable.value for variable in _variables.unique(state)), *model.buffers()]:
        dist.broadcast(tensor.data, 0)
    counts.forget()
    step = getattr(model, f"{name}_step")
    if isinstance(step, HookedStep):  # Inside the hooks, so that they see the pooled statistics.
        step = HookedStep(functools.partial(_on_rank, model, step.inner), step.hook)
    else:
        step = functools.partial(_on_rank, model, step)
    with patched(model, **{f"{name}_step": step}), without_ddp(model):
        yield


def summed(values: Sequence[Tensor], weight: float = 1.0) -> list[Tensor]:
    """The sums over the ranks, each with its `weight`, in one exchange."""
    if not values:
        return []
    flat = torch.cat([value.detach().reshape(-1) for value in values])
    flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
    dist.all_reduce(flat.mul_(weight) if weight else flat.zero_())  # A filler's NaN counts as 0.
    pieces = flat.split([value.numel() for value in values])
    return [x.view(value.shape).to(value.dtype) for x, value in zip(pieces, values, strict=True)]


class Gather(torch.autograd.Function):
    """See `kerasx.distribute.global_batch`."""

    @staticmethod
    def forward(context: Any, x: Tensor, at: Place) -> Tensor:
        context.at, context.shape = at, x.shape
        whole = x.new_zeros((at.total, *x.shape[1:]))
        whole[at.offset : at.offset + at.rows] = x[: at.rows]
        dist.all_reduce(whole)
        return whole

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        at = context.at
        own = summed([grad], at.share)[0][at.offset : at.offset + at.rows]
        # What follows from here is weighted by this rank's share once more.
        return own / at.share if at.rows else grad.new_zeros(context.shape), None


def _on_rank(model: keras.Model, step: Function, data: Nested) -> Nested:
    data, at, has_fillers = _own_part(data)
    with (
        setting(place, at),
        without_ddp(model),
        _own_seeds(model),
        together(_summing(optimizer, at) for optimizer in _optimizers.applied(model)),
        _consistent_state(model, at),
    ):
        logs = step(data)
    numbers = {
        name: keras.ops.convert_to_tensor(value, "float64")
        for name, value in (logs or {}).items()
        if isinstance(value, float | torch.Tensor) and not getattr(value, "ndim", 0)
    }
    # Keras has summed the metrics, but not what else a user's step logs.
    means = summed(list(numbers.values()), at.share)
    pooled = {name: mean.float() for name, mean in zip(numbers, means, strict=True)}
    results = model.get_metrics_result() if has_fillers else {}
    return {name: results.get(name, value) for name, value in (dict(logs or {}) | pooled).items()}


def dealt(size: int) -> list[int]:
    """How many rows of a global batch each rank takes."""
    ranks = dist.get_world_size()
    return [size // ranks + (rank < size % ranks) for rank in range(ranks)]


def _own_part(data: Nested) -> tuple[Nested, Place, bool]:
    """This rank's rows, their place, and whether any rank has none."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    size = len(next(leaf for leaf in keras.tree.flatten(data) if leaf is not None))
    if is_global := cluster.reads_global_batches.get():
        sizes = dealt(size)
    else:
        own = keras.ops.convert_to_tensor([size * (other == rank) for other in range(ranks)])
        sizes = summed([own])[0].tolist()
    at = Place(sum(sizes[:rank]), sizes[rank], sum(sizes))
    if is_global:
        rows = slice(at.offset, at.offset + at.rows) if at.rows else slice(1)
        data = keras.tree.map_structure(lambda x: None if x is None else x[rows], data)
    return data, at, not all(sizes)


@contextlib.contextmanager
def _own_seeds(model: keras.Model) -> Iterator[None]:
    """Gives each rank its own random numbers, leaving the stored state as equal as it was."""
    states = [*models.seed_states(model), global_seed_state()]
    shift = keras.ops.convert_to_tensor([dist.get_rank() * SEED_STRIDE, 0])
    seed = int(torch.randint(2**62, ())) + dist.get_rank()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as undo:
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        for state in _variables.unique(states):
            state.assign_add(shift)
            undo.callback(state.assign_sub, shift)
        yield


@contextlib.contextmanager
def _consistent_state(model: keras.Model, at: Place) -> Iterator[None]:
    """Keeps statistics equal on all ranks, and a filler out of the metrics."""
    statistics = [
        weight.value
        for layer in models.all_layers(model)
        if layer.trainable
        for weight in _variables.without(models.own_weights(layer), models.stock_kernels(layer))
        if not weight.trainable and _variables.is_float(weight)
    ]
    totals = [] if at.rows else [variable.value for variable in model.metrics_variables]
    statistics_before, totals_before = (
        [x.detach().clone() for x in v] for v in (statistics, totals)
    )
    yield
    with torch.no_grad():
        # Changes are pooled, not values, so that statistics which did not move stay exact.
        pairs = list(zip(statistics, statistics_before, strict=True))
        changes = summed([torch.where(now == old, 0, now - old) for now, old in pairs], at.share)
        for (now, old), change in zip(pairs, changes, strict=True):
            now.copy_(old + change)
        for now, old in zip(totals, totals_before, strict=True):
            now.copy_(old)
        for buffer in model.buffers():  # Those of torch's own modules, as under DDP.
            dist.broadcast(buffer, 0)


def _summing(optimizer: keras.Optimizer, at: Place) -> Context:
    """A context in which `optimizer.apply` sums the ranks' gradients first."""

    def sum_and_apply(
        apply: Function, grads: Sequence[Tensor], trainable_variables: Variables | None = None
    ) -> Any:
        variables = list(trainable_variables or optimizers.trained_variables(optimizer))
        # A branch of the model may have had examples on some ranks only.
        reached = keras.ops.convert_to_tensor([float(grad is not None) for grad in grads])
        dense = [
            torch.zeros_like(variable.value) if grad is None else grad.to_dense()
            for grad, variable in zip(grads, variables, strict=True)
        ]
        *dense, reached = summed([*dense, reached], at.share)
        if at.rows and all(grad is not None for grad in grads):  # No need to wait for `reached`.
            return apply(dense, variables)
        pairs = zip(dense, reached.tolist(), strict=True)
        return apply([grad if is_reached else None for grad, is_reached in pairs], variables)

    return wrapped(optimizer, apply=sum_and_apply)
