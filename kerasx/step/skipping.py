"""Takes back the statistics of a batch that an optimizer has skipped, such as BatchNorm's."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
from keras import ops

from kerasx._keras import models
from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._types import Context, Tensor, Variables
from kerasx.backends import backend
from kerasx.backends.base import StepHook


class Skipping:
    """An optimizer that leaves batches out, and counts them once it is built."""

    built: bool
    skipped_batches: keras.Variable


class DropStatistics(StepHook):
    """`dropping_statistics`, around a `train_step` that is the user's."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._optimizers = model, _optimizers.applied(model)

    def step(self) -> Context:
        return dropping_statistics(self._model, self._optimizers)


def may_skip(optimizer: keras.Optimizer) -> bool:
    return any(isinstance(part, Skipping) for part in _optimizers.nested(optimizer))


@contextlib.contextmanager
def dropping_statistics(model: keras.Model, applied: Sequence[keras.Optimizer]) -> Iterator[None]:
    """A context around a step. A layer's statistics follow the optimizer of its weights."""
    roots = list(filter(may_skip, applied))
    layers = list(_with_owner(model, ())) if roots else []
    counts = list(map(_counts, roots))
    values = [[(v, backend.read(v)) for v in _statistics(layer)] for layer, _ in layers]
    buffers = [[(p, p.get_state()) for p in backend.buffers(x).values()] for x, _ in layers]
    yield
    for root, (skipped, given) in zip(roots, counts, strict=True):
        if not root.built:
            continue
        now = _counts(root)
        is_skipped = ops.not_equal(now[0], skipped)
        if isinstance(root, keras.optimizers.LossScaleOptimizer):  # It sees an overflow first.
            is_skipped |= ops.equal(now[1], given)
        trained = set(map(id, private.trained_variables(root)))
        for (_, owner), own_values, own_buffers in zip(layers, values, buffers, strict=True):
            if owner and id(owner[0]) in trained:
                for variable, value in own_values:
                    variable.assign(ops.where(is_skipped, value, variable.value))
                for part, state in own_buffers if own_buffers and is_skipped else ():
                    part.set_state(state)


def _counts(root: keras.Optimizer) -> tuple[Tensor, Tensor]:
    """The batches that it has skipped, and those that it has taken, at this point of the step."""
    given = map(private.batches_given, _optimizers.leaves(root).values())
    parts = [part for part in _optimizers.nested(root) if isinstance(part, Skipping) and part.built]
    return sum(backend.read(part.skipped_batches) for part in parts), sum(
        map(ops.convert_to_tensor, given)
    )


def _with_owner(layer: keras.Layer, outer: Variables) -> Iterator[tuple[keras.Layer, Variables]]:
    """Each trainable layer, with its trainable weights or else those of the layer around it."""
    if layer.trainable:
        yield layer, (weights := layer.trainable_weights or outer)
        for inner in models.all_layers(layer, recursive=False)[1:]:
            yield from _with_owner(inner, weights)


def _statistics(layer: keras.Layer) -> list[keras.Variable]:
    if not layer.non_trainable_weights:
        return []
    own = _variables.without(models.own_weights(layer), models.stock_kernels(layer))
    return [weight for weight in own if not weight.trainable and _variables.is_float(weight)]
