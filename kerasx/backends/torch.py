"""The adapter for PyTorch, where steps run eagerly."""

from collections.abc import Sequence
from contextlib import nullcontext

import keras
import torch

from kerasx._keras import models
from kerasx._types import Function, Nested, Tensor, Variables
from kerasx.backends.base import Backend


class Adapter(Backend):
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
                for loss, group in zip(losses, groups, strict=True)
            ]
        return [list(group) for group in grads], extra

    def input_gradient(self, function: Function, x: Nested) -> Tensor:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    def apply(
        self, optimizer: keras.Optimizer, grads: Sequence[Tensor], variables: Variables
    ) -> None:
        with torch.no_grad():
            optimizer.apply(grads, variables)

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach().clone()

    def move_toward(self, variables: Variables, targets: Variables, fraction: Tensor) -> None:
        with torch.no_grad():
            for variable, target in zip(variables, targets, strict=True):
                value = variable.value
                value.lerp_(target.value.to(value.dtype), fraction.to(value.dtype))
