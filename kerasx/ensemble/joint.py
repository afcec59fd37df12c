"""One step of all members."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx import _models, _variables
from kerasx._keras import models
from kerasx._types import Nested, Tensor
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.ensemble import bagging
from kerasx.training.losses import examples_in
from kerasx.training.updates import Update, apply_updates


def train(ensemble: keras.Model, data: Nested, gate: StepHook | None) -> list[Nested]:
    """Updates every member that has not stopped, and returns the members' outputs."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    x, draws = bagging.split(x)
    outputs = []
    for index, member in enumerate(ensemble.members):
        own = weights if draws is None else bagging.weighted(weights, draws[:, index])
        enabled = None if gate is None else gate.variables[index].value > 0
        outputs.append(_train_one(member, (x, y, own), enabled))
        if gate is not None:  # Only a member's own callbacks read its metrics.
            member.compute_metrics(x, y, outputs[-1], own)
    return outputs


def test(members: Sequence[keras.Model], data: Nested) -> list[Nested]:
    """Updates every member's loss and metrics, and returns their outputs."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    outputs = []
    for member in members:
        outputs.append(_models.call(member, x, training=False))
        loss = _models.compute_loss(member, x, y, outputs[-1], weights, training=False)
        _models.loss_tracker(member).update_state(loss, sample_weight=examples_in(x))
        member.compute_metrics(x, y, outputs[-1], weights)
    return outputs


def _train_one(member: keras.Model, data: Nested, enabled: Tensor) -> Nested:
    x, y, weights = data

    def forward() -> tuple[list[Any], Any]:
        output = _models.call(member, x, training=True)
        loss = _models.compute_loss(member, x, y, output, weights, training=True)
        return [loss], (output, [models.mask_of(head) for head in keras.tree.flatten(output)])

    # A stopped member's forward pass must not move its statistics.
    side_effects = [] if enabled is None else _moved_by_calls(member)
    before = [backend.read(variable) for variable in side_effects]
    tracker = _models.loss_tracker(member)
    update = Update(member.trainable_weights, member.optimizer, tracker, enabled)
    output, masks = apply_updates(member, [update], forward, examples_in(x))
    for variable, value in zip(side_effects, before, strict=True):
        variable.assign(ops.where(enabled, variable.value, value))
    heads = [
        models.with_mask(ops.stop_gradient(head), mask)
        for head, mask in zip(keras.tree.flatten(output), masks, strict=True)
    ]
    return keras.tree.pack_sequence_as(output, heads)


def _moved_by_calls(member: keras.Model) -> list[keras.Variable]:
    layers = [layer for layer in models.all_layers(member) if layer.trainable]
    statistics = [w for layer in layers for w in _models.own_weights(layer) if not w.trainable]
    return _variables.unique([*statistics, *_variables.without(member.variables, member.weights)])
