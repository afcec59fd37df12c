"""The loss of the combined output on held-out predictions."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx._keras import models
from kerasx._keras.losses import around_parts, compiled
from kerasx._util import _variables
from kerasx._util._types import Function, Tensor
from kerasx.backends import backend
from kerasx.ensemble.held_out import Chunk, tensors
from kerasx.training import losses


class Objective(keras.Model):
    """Holds combining layers alone, so that its loss has their penalties and no member's.

    Args:
        ensemble: It has the combiner and the compiled loss.
        layers: The layers whose penalties count.
        others: The indices of the heads whose losses do not count.

    Attributes:
        joins_heads: Whether a part of the loss has taken several heads at once.
    """

    joins_heads = False

    def __init__(
        self, ensemble: keras.Model, layers: Sequence[keras.Layer], others: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.parts, self.combiner, self.others = list(layers), ensemble._combiner, tuple(others)
        if hasattr(ensemble, "output_names"):
            self.output_names = ensemble.output_names
        given = models.compile_arguments(_loss_holder(ensemble))
        self.compile(None, given["loss"], given["loss_weights"], jit_compile=False)
        losses.share_between_replicas(self)
        losses.weigh_whole_examples(self)

    def mean(self, chunks: Sequence[Chunk]) -> float:
        each = [float(_variables.to_numpy(self._loss_of(chunk)[1])) for chunk in chunks]
        return float(_shares(chunks) @ each)

    def with_gradient(
        self, chunks: Sequence[Chunk], variables: Sequence[keras.Variable]
    ) -> tuple[float, np.ndarray]:
        """The mean loss, and its gradient as one vector."""
        total, gradient = 0.0, np.zeros_like(flat(variables))
        for chunk, share in zip(chunks, _shares(chunks), strict=True):
            loss_of = functools.partial(self._loss_of, chunk)
            (grads,), loss = backend.gradients(self, loss_of, [list(variables)])
            pairs = zip(grads, variables, strict=True)
            gradient += share * flat([np.zeros(v.shape) if g is None else g for g, v in pairs])
            total += share * float(_variables.to_numpy(loss))
        return total, gradient

    def _loss_of(self, chunk: Chunk) -> tuple[list[Tensor], Tensor]:
        combined = self.combiner(chunk.masked_outputs(), as_members=True)
        arguments = None, tensors(chunk.y), combined, tensors(chunk.weights)
        whole = compiled(self)
        assert whole is not None
        if not whole.built:
            self.compute_loss(*arguments)
        left_out = {id(keras.tree.flatten(combined)[i]) for i in self.others}

        def part(own: Function, y_true: Tensor, y_pred: Tensor, *weights: Tensor) -> Tensor:
            taken = set(map(id, keras.tree.flatten(y_pred)))
            self.joins_heads |= len(taken) > 1
            return keras.ops.zeros(()) if taken <= left_out else own(y_true, y_pred, *weights)

        with around_parts(whole, part):
            loss = self.compute_loss(*arguments)
        return [loss], loss


def flat(values: Sequence[Any]) -> np.ndarray:
    return np.concatenate([_variables.to_numpy(x).astype("float64").ravel() for x in values])


def _shares(chunks: Sequence[Chunk]) -> np.ndarray:
    sizes = np.array([len(keras.tree.flatten(chunk.y)[0]) for chunk in chunks])
    return np.asarray(sizes / sizes.sum())


def _loss_holder(ensemble: keras.Model) -> keras.Model:
    for model in (ensemble, *ensemble.members):
        if models.compile_arguments(model).get("loss") is not None:
            return model
    raise ValueError("Training `combine` needs a loss. Give one to the ensemble's `compile`.")
