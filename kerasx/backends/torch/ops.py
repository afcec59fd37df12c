"""The adapter for PyTorch, where steps run eagerly."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import torch

from kerasx._keras import iterators, models
from kerasx._keras.seeds import global_seed_state
from kerasx._util import _variables
from kerasx._util._interrupts import uninterrupted
from kerasx._util._types import Function, Nested, Part, State, Tensor, Variables
from kerasx.backends.base import NO_GLOBAL_BATCH, Backend
from kerasx.backends.portion import Portion
from kerasx.backends.torch import cluster, counts, generators, replaying, replicas


def _buffer(module: torch.nn.Module, name: str) -> Part:
    def put(value: Any) -> None:
        setattr(module, name, keras.ops.convert_to_tensor(value).clone().to(getattr(module, name)))

    return Part(lambda: keras.ops.convert_to_numpy(getattr(module, name)).copy(), put)


def _optimizer(optimizer: torch.optim.Optimizer) -> Part:
    def get() -> State:
        state = optimizer.state_dict()
        state["state"] = [[index, slots] for index, slots in state["state"].items()]
        return keras.tree.map_structure(
            lambda x: keras.ops.convert_to_numpy(x).copy() if torch.is_tensor(x) else x, state
        )

    def put(state: State) -> None:
        state = keras.tree.map_structure(
            lambda x: keras.ops.convert_to_tensor(x).cpu() if isinstance(x, np.ndarray) else x,
            state,
        )
        optimizer.load_state_dict(state | {"state": dict(state["state"])})

    return Part(get, put)


class Adapter(Backend):
    cluster = cluster.Cluster()
    replays = replaying.Replays()

    def running_sums(self, model: keras.Model) -> Part:
        if (workers := self.workers(model)).count == 1:
            return super().running_sums(model)

        def put(state: list[np.ndarray]) -> None:
            # Each rank gets its own sums back. A total, split again, would round differently.
            own = (
                x[workers.index] if len(x) == workers.count else x.sum(0) * workers.is_chief
                for x in state
            )
            _variables.assign(model.metrics_variables, own)

        return Part(
            lambda: [workers.gather(_variables.to_numpy(v)) for v in model.metrics_variables], put
        )

    def metric_total(self, variable: keras.Variable) -> np.ndarray:
        return np.asarray(self.cluster.workers(None).gather(_variables.to_numpy(variable)).sum(0))

    def get_random(self) -> State:
        return {name: part.get_state() for name, part in generators.in_use().items()}

    def set_random(self, state: State) -> None:
        generators.restore(state)

    def state_of(self, value: object) -> Part | None:
        if isinstance(value, torch.optim.Optimizer):
            return _optimizer(value)
        if isinstance(value, torch.Generator):
            return generators.part(value.get_state, value.set_state)
        return None

    def buffers(self, value: object) -> dict[str, Part]:
        if not isinstance(value, torch.nn.Module):
            return {}
        # A Keras layer gives only its own buffers, since its sublayers are visited separately.
        wraps = isinstance(value, keras.layers.TorchModuleWrapper)
        own = isinstance(value, keras.Layer) and not wraps
        return {
            f"{path}.{name}": _buffer(module, name)
            for path, module in ([("", value)] if own else value.named_modules())
            for name, _ in module.named_buffers(recurse=False)
        }

    def open_pass(self, model: keras.Model, iterator: Any, seed: int | None) -> Iterator[Nested]:
        return iter(iterators.adapter(iterator).get_torch_dataloader())

    def portion(
        self, iterator: Iterator[Nested], count: int, steps: int, is_paced: bool = False
    ) -> Portion:
        portion = Portion(iterator, count, steps)
        portion.read()  # On this backend Keras reads before `on_train_batch_begin`.
        return portion

    def trainer(self, model: keras.Model) -> Function:
        def train(portion: Portion) -> Nested:
            with uninterrupted:
                return model.train_function(portion.batches)

        return train

    def make_function(self, model: keras.Model, kind: str) -> Function:
        if not self.cluster.splits_batches():
            return super().make_function(model, kind)
        with replicas.making_function(model, kind):
            return super().make_function(model, kind)

    def gradients(
        self, model: keras.Model, forward: Function, groups: Sequence[Variables]
    ) -> tuple[list[list[Tensor]], Nested]:
        # Spectral normalization rewrites its kernel on each call, which autograd must survive.
        rewrites = any(
            isinstance(layer, keras.layers.SpectralNormalization)
            for layer in models.all_layers(model)
        )
        with torch.autograd.graph.allow_mutation_on_saved_tensors() if rewrites else nullcontext():
            losses, extra = forward()
            grads = [
                torch.autograd.grad(
                    loss, [v.value for v in group], retain_graph=True, allow_unused=True
                )
                if loss.requires_grad
                else [None] * len(group)
                for loss, group in zip(losses, groups, strict=True)
            ]
        return [list(group) for group in grads], extra

    def input_gradient(self, function: Function, x: Nested) -> Nested:
        with torch.enable_grad():
            # A copy stays tied to whatever made `x`, as on the other backends.
            leaves = [leaf.clone().requires_grad_() for leaf in keras.tree.flatten(x)]
            total = function(keras.tree.pack_sequence_as(x, leaves)).sum()
            found = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        return keras.tree.pack_sequence_as(x, found)

    def apply(
        self, optimizer: keras.Optimizer, grads: Sequence[Tensor], variables: Variables
    ) -> None:
        with torch.no_grad():
            optimizer.apply(grads, variables)

    def global_seeds(self) -> Variables:
        return [global_seed_state()]

    def eager_state(self, model: keras.Model) -> list[Part]:
        layers = models.all_layers(model)
        wrappers = [layer for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]
        buffers = [part for layer in wrappers for part in self.buffers(layer).values()]
        return [*generators.in_use().values(), *buffers]

    def dense(self, x: Tensor, dtype: str) -> Tensor:
        x = x.value.detach() if isinstance(x, keras.Variable) else x
        return (x.to_dense() if x.is_sparse else x).to(getattr(torch, dtype))

    def update_rows(self, grad: Tensor, variables: Variables, compute: Function) -> None:
        grad = self.dense(grad, variables[0].dtype)
        rows = (grad.reshape(len(grad), -1).abs().sum(1) != 0).nonzero()[:, 0]
        with torch.no_grad():
            results = compute(grad[rows], *(variable.value[rows] for variable in variables))
            for variable, result in zip(variables, results, strict=True):
                variable.value[rows] = result

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach().clone()

    def read_count(self, counter: keras.Variable) -> Tensor | float:
        return counts.read(counter)

    def note_count(self, counter: keras.Variable, count: float) -> None:
        counts.note(counter, count)

    def add_one(self, counter: keras.Variable) -> None:
        count = counts.remembered(counter)
        counter.assign_add(1)
        if count is not None:
            counts.note(counter, count + 1)

    def factorize(self, function: Function, matrix: Tensor) -> Tensor:
        try:
            return function(matrix)
        except NotImplementedError:
            with keras.device("cpu"):
                return function(matrix.cpu()).to(matrix.device)

    def move_toward(self, variables: Variables, targets: Variables, fraction: Tensor) -> None:
        with torch.no_grad():
            for variable, target in zip(variables, targets, strict=True):
                value = variable.value
                value.lerp_(target.value.to(value.dtype), fraction.to(value.dtype))

    def batch_offset(self) -> Tensor:
        return at.offset if (at := replicas.place.get()) else 0

    def batch_share(self) -> Tensor | None:
        return at.share if (at := replicas.place.get()) else None

    def summed(self, value: Tensor) -> Tensor:
        at = replicas.place.get()
        return replicas.summed([value], bool(at.rows))[0] if at else value

    def pooled(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        return replicas.summed(grads, at.share) if (at := replicas.place.get()) else grads

    def global_batch(self, x: Tensor) -> Tensor:
        if x.is_meta:  # Keras is only finding out shapes.
            return x
        if at := replicas.place.get():
            return replicas.Gather.apply(x, at)
        if x.requires_grad and self.cluster.splits_batches():
            raise ValueError(NO_GLOBAL_BATCH)
        return x
