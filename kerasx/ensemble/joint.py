"""One step of all members.

Each member is called, and so traced, separately. Vectorizing them, as `torch.func.vmap` does, would
run only the first member's code, and miss a difference in another's.
"""

import contextlib
from collections.abc import Iterator, Sequence

import keras
from keras import ops

from kerasx._keras import models
from kerasx._util import _variables
from kerasx._util._types import Function, Nested, Tensor, Variables
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.ensemble import bagging, member_batches
from kerasx.ensemble.scoring import compute_metrics
from kerasx.step.updates import examples_in, train_on


def plain_batch(data: Nested) -> tuple[Nested, Nested, Nested]:
    """The first member's batch, without bagging's draws or the other members' examples."""
    each, _ = member_batches.unpack(data)
    x, y, weights = keras.utils.unpack_x_y_sample_weight(each[0] if each else data)
    return bagging.split(x)[0], y, weights


def train(ensemble: keras.Model, data: Nested, gate: StepHook | None) -> dict[str, Tensor]:
    """Updates every member that has not stopped, and returns the ensemble's logs."""

    def train_members(batches: list[Nested]) -> list[Nested]:
        outputs = []
        for index, (member, batch) in enumerate(zip(ensemble.members, batches, strict=True)):
            enabled = None if gate is None else backend.read_count(gate.variables[index]) > 0
            outputs.append(_train_one(member, batch, enabled))
            if gate is not None:  # Only a member's own callbacks read its metrics.
                compute_metrics(member, batch[0], batch[1], outputs[-1], batch[2])
        return outputs

    return _train(ensemble, data, train_members)


def _train(ensemble: keras.Model, data: Nested, train_members: Function) -> dict[str, Tensor]:
    if own := member_batches.unpack(data)[0]:
        # No example has a combined output, so the logs pool the members' own.
        batches = list(map(keras.utils.unpack_x_y_sample_weight, own))
        return _score(ensemble, _joined(batches), _joined(train_members(batches)), True)
    x, y, weights = plain_batch(data)
    draws = bagging.split(keras.utils.unpack_x_y_sample_weight(data)[0])[1]
    batches = [
        (x, y, weights if draws is None else bagging.weighted(weights, draws[:, index]))
        for index in range(len(ensemble.members))
    ]
    output = ensemble._combiner(train_members(batches), as_members=True)
    return _score(ensemble, (x, y, weights), output, True)


def test(ensemble: keras.Model, data: Nested) -> dict[str, Tensor]:
    """Updates the loss and metrics of every member and of the ensemble, and returns its logs."""
    each, present = member_batches.unpack(data)
    if not each:
        batch = plain_batch(data)
        outputs, exact = zip(
            *(_test_one(ensemble, m, batch) for m in ensemble.members), strict=True
        )
        return _score(ensemble, batch, ensemble._combiner(outputs, True, exact), False)
    theirs = [variable for member in ensemble.members for variable in member.metrics_variables]
    ours = _variables.without(ensemble.metrics_variables, theirs)
    for index, member in enumerate(ensemble.members):
        batch = keras.utils.unpack_x_y_sample_weight(each[index])
        with _undone_unless(ops.sum(present[:, index]) > 0, [*member.metrics_variables, *ours]):
            _score(ensemble, batch, _test_one(ensemble, member, batch)[0], False)
    return ensemble.get_metrics_result()


def _score(
    ensemble: keras.Model, batch: Nested, output: Nested, training: bool
) -> dict[str, Tensor]:
    x, y, weights = batch
    loss = ensemble.compute_loss(x, y, output, weights, training)
    models.loss_tracker(ensemble).update_state(loss, sample_weight=examples_in(x))
    return compute_metrics(ensemble, x, y, output, weights)


def _test_one(ensemble: keras.Model, member: keras.Model, batch: Nested) -> tuple[Nested, Nested]:
    x, y, weights = batch
    output, exact = ensemble._combiner.call_member(member, x, training=False)
    loss = models.compute_loss(member, x, y, output, weights, training=False)
    models.loss_tracker(member).update_state(loss, sample_weight=examples_in(x))
    compute_metrics(member, x, y, output, weights)
    return output, exact


def _train_one(member: keras.Model, batch: Nested, enabled: Tensor) -> Nested:
    # A stopped member's forward pass must not move its statistics.
    with _undone_unless(enabled, [] if enabled is None else _moved_by_calls(member)):
        return train_on(member, batch, enabled)


@contextlib.contextmanager
def _undone_unless(condition: Tensor, variables: Variables) -> Iterator[None]:
    before = [backend.read(variable) for variable in variables]
    yield
    for variable, value in zip(variables, before, strict=True):
        variable.assign(ops.where(condition, variable.value, value))


def _joined(parts: Sequence[Nested]) -> Nested:
    """Several batches as one, with their masks."""

    def join(*same: Tensor) -> Tensor:
        if same[0] is None:
            return None
        masks = list(map(models.mask_of, same))
        mask = None if any(mask is None for mask in masks) else ops.concatenate(masks)
        return models.with_mask(ops.concatenate(same), mask)

    joined = [join(*same) for same in zip(*map(keras.tree.flatten, parts), strict=True)]
    return keras.tree.pack_sequence_as(parts[0], joined)


def _moved_by_calls(member: keras.Model) -> list[keras.Variable]:
    layers = [layer for layer in models.all_layers(member) if layer.trainable]
    statistics = [w for layer in layers for w in models.own_weights(layer) if not w.trainable]
    return _variables.unique([*statistics, *_variables.without(member.variables, member.weights)])
