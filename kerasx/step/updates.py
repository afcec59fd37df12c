"""kerasx's own step: one routine for every trainer and backend, and for Keras's `train_step`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kerasx._keras import losses as private_losses
from kerasx._keras import models
from kerasx._keras.fit import intercept
from kerasx._util._patching import setting
from kerasx._util._types import Function, Nested, Tensor, Variables
from kerasx.backends import backend
from kerasx.backends.base import Driven
from kerasx.step import accumulation, ascent, skipping


@dataclasses.dataclass
class Update:
    """Variables that one optimizer moves down one loss.

    Attributes:
        variables: What is trained.
        optimizer: Their optimizer, with its own clipping, accumulation and loss scale.
        track: Adds the loss to the logs, as a metric's `update_state` does.
        enabled: A boolean tensor, if the update is to be made only where it is true.
        network: The name of a trainer's network, whose every variable gets a gradient.
    """

    variables: Variables
    optimizer: keras.Optimizer
    track: Function
    enabled: Tensor = None
    network: str = ""


def examples_in(batch: Nested) -> Tensor:
    """The number of examples in a batch, or in this replica's part of it."""
    return ops.shape(next(x for x in keras.tree.flatten(batch) if x is not None))[0]


def apply_updates(
    model: keras.Model,
    updates: Sequence[Update],
    forward: Callable[[], tuple[Sequence[Any], Any]],
    examples: Tensor,
) -> Any:
    """Makes all updates from one forward pass.

    Args:
        model: The trainer that owns all variables involved.
        updates: What to update.
        forward: Returns each update's loss, a mean over the examples at hand, and any tensors
            that the caller wants back.
        examples: How many examples those are.
    """
    weighted = [accumulation.is_weighted(update.optimizer) for update in updates]

    def scaled() -> tuple[list[Any], Any]:
        micro = accumulation.MicroBatch([update.optimizer for update in updates])
        with setting(accumulation.current, micro if any(weighted) else None):
            losses, extra = forward()
        pairs = zip(updates, losses, strict=True)
        scaled = [u.optimizer.scale_loss(micro.objective(loss, u.variables)) for u, loss in pairs]
        return scaled, (losses, extra, micro.weight)

    def again(index: int) -> Sequence[Tensor]:
        def only() -> tuple[list[Any], None]:
            return [scaled()[0][index]], None

        return backend.gradients(model, only, [updates[index].variables])[0][0]

    replay = ascent.Replay(model) if any(ascent.ascending(u.optimizer) for u in updates) else None
    groups = [update.variables for update in updates]
    first, (losses, extra, weight) = backend.gradients(model, scaled, groups)
    grads = [
        replay.gradients(u.optimizer, u.variables, own, functools.partial(again, i))
        if replay
        else own
        for i, (u, own) in enumerate(zip(updates, first, strict=True))
    ]
    if any(weighted):
        weight = backend.summed(ops.cast(examples if weight is None else weight, "float32"))
    for update, own, loss, weighs in zip(updates, grads, losses, weighted, strict=True):
        update.track(ops.stop_gradient(loss), sample_weight=examples)
        whole = _completed(own, update) if update.network else own
        how = functools.partial(accumulation.apply, weight=weight) if weighs else backend.apply
        apply = functools.partial(how, update.optimizer, whole, update.variables)
        with ascent.applying(update.optimizer):
            if update.enabled is None:
                apply()
            else:
                backend.branch(model, update.enabled, apply, lambda: None)
    return extra


def train_on(model: keras.Model, batch: Nested, enabled: Tensor = None) -> Nested:
    """Updates a compiled model on `(x, y, sample_weight)`. Returns its masked outputs."""
    x, y, weights = batch

    def forward() -> tuple[list[Any], Any]:
        with backend.forward_pass(model):
            output = models.call(model, x, training=True)
            loss = models.compute_loss(model, x, y, output, weights, training=True)
        return [loss], (output, [models.mask_of(head) for head in keras.tree.flatten(output)])

    def track(loss: Tensor, sample_weight: Tensor) -> None:
        loss = private_losses.without_replica_scaling(loss)
        models.loss_tracker(model).update_state(loss, sample_weight=sample_weight)

    update = Update(model.trainable_weights, model.optimizer, track, enabled)
    output, masks = apply_updates(model, [update], forward, examples_in(x))
    heads = [
        head if head is None else models.with_mask(ops.stop_gradient(head), mask)
        for head, mask in zip(keras.tree.flatten(output), masks, strict=True)
    ]
    return keras.tree.pack_sequence_as(output, heads)


@functools.cache
def extend_stock_step() -> None:
    """From now on Keras's `train_step` gives way to kerasx's, for a model that needs that."""
    intercept(keras.Model, "train_step", _train_step)


def _train_step(stock: Function, model: keras.Model, *args: Any, **kwargs: Any) -> Nested:
    optimizer = getattr(model, "optimizer", None)
    needs_own = isinstance(optimizer, keras.Optimizer) and (
        ascent.ascending(optimizer)
        or skipping.may_skip(optimizer)
        or backend.compiles_passes()
        or (isinstance(model, Driven) and accumulation.is_weighted(optimizer))
    )
    if not needs_own:
        return stock(model, *args, **kwargs)
    args = (*args, *kwargs.values())
    is_built = all(layer.built for layer in models.all_layers(model))
    if not (is_built or backend.builds_before_training(model)):
        with keras.StatelessScope():  # So that the weights and seeds exist before the first pass.
            models.call(model, keras.utils.unpack_x_y_sample_weight(args[-1])[0], training=True)
    if not model.trainable_weights:
        return stock(model, *args)
    return backend.run_step(model, functools.partial(_own_step, model), args)


def _own_step(model: keras.Model, data: Nested) -> Nested:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    with skipping.dropping_statistics(model, [model.optimizer]):
        output = train_on(model, (x, y, weights))
    return model.compute_metrics(x, y, output, sample_weight=weights)


def _completed(grads: Sequence[Tensor], update: Update) -> list[Tensor]:
    """Replaces missing gradients by zeros, so that momentum acts alike on every backend."""
    if all(grad is None for grad in grads):
        raise ValueError(
            f"The objective of {update.network!r} does not depend on that network's weights. It "
            "must be computed from the network's outputs, by operations that have a gradient."
        )
    pairs = zip(grads, update.variables, strict=True)
    return [keras.ops.zeros(v.shape, v.dtype) if grad is None else grad for grad, v in pairs]
