"""A GAN's losses on one batch."""

import copy
import functools
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasx._keras import models
from kerasx._util._types import Nested, Tensor
from kerasx.gan import penalties, structures
from kerasx.gan.noise import Purpose
from kerasx.training.logbook import Names
from kerasx.training.plan import Phase
from kerasx.training.step import Step

UNPENALIZED = "unpenalized"
_ACROSS_THE_BATCH = (
    keras.layers.BatchNormalization,
    keras.layers.CutMix,
    keras.layers.Lambda,
    keras.layers.MixUp,
)


class Batch(NamedTuple):
    real: Nested
    labels: Nested
    weights: Nested


def names(gan: keras.Model, phase: Phase | None) -> Names:
    """What `Objective` logs in a phase, or with None in validation."""
    needed = phase.networks if phase else ("discriminator", "generator")
    values = ["real_accuracy", "fake_accuracy"] if "discriminator" in needed else []
    if values and phase and gan._augmenter is not None:
        values += gan._augmenter._logs()
    return Names([f"{name}_loss" for name in needed], values)


class Objective:
    """One forward pass through both networks, by the methods that the user may have overridden."""

    def __init__(self, gan: keras.Model, batch: Batch, step: Step) -> None:
        self.gan, self.batch, self.step = gan, batch, step

    def compute(self) -> dict[str, Tensor]:
        """Returns each network's loss for each example."""
        gan, step, (real, labels, weights) = self.gan, self.step, self.batch
        noise = gan.generator_inputs(gan.sample_noise(step._stream), labels, step.training)
        fake = models.call(gan.generator, noise, step.training)
        still = keras.tree.map_structure(ops.stop_gradient, fake)
        pairs = zip(keras.tree.flatten(real), keras.tree.flatten(fake), strict=True)
        real = keras.tree.pack_sequence_as(fake, [ops.cast(x, like.dtype) for x, like in pairs])
        outputs = self._outputs(real, fake if "generator" in step.learning else still)
        pair = map(_per_example, as_pair(gan.compute_losses(*outputs)))
        losses = dict(zip(("discriminator", "generator"), pair, strict=True))
        if gan._penalties and "discriminator" in step.learning and step.phase != UNPENALIZED:
            losses["discriminator"] += self._penalty(real, still)
        if step.needs("discriminator"):
            self._log(*map(structures.logits, outputs))
        if weights is not None:
            losses = {name: loss * _per_example(weights) for name, loss in losses.items()}
        return losses

    def _outputs(self, real: Nested, fake: Nested) -> tuple[Nested, Nested]:
        gan, step, labels = self.gan, self.step, self.batch.labels
        if step.learning == ("generator",) and not _generator_sees_real(gan):
            outputs = self._judge(self._augmented(fake, step), labels)
            return keras.tree.map_structure(ops.zeros_like, outputs), outputs
        real, fake = self._augmented(real, step), self._augmented(fake, step)
        if step.learning == ("discriminator",) and _treats_examples_apart(gan):
            # One call is faster than two, and the same if no layer looks across the batch.
            both = self._judge(_joined(real, fake), _joined(labels, labels))
            halves = zip(*(ops.split(x, 2) for x in keras.tree.flatten(both)), strict=True)
            return as_pair([keras.tree.pack_sequence_as(both, half) for half in halves])
        with step._calls.averaging(2):
            return self._judge(real, labels), self._judge(fake, labels)

    def _penalty(self, real: Nested, fake: Nested) -> Tensor:
        gan, step = self.gan, copy.copy(self.step)
        step._stream = gan._stream(Purpose.PENALTY, step._stream.count, self.batch)

        def score(x: Nested) -> Tensor:
            outputs = self._judge(self._augmented(x, step), self.batch.labels)
            return _per_example(structures.logits(outputs))

        with step._calls.aside():
            return gan._penalty_every * sum(
                weight * _per_example(penalties.BY_NAME.get(key, key)(score, real, fake, step))
                for key, weight in gan._penalties
            )

    def _augmented(self, x: Nested, step: Step) -> Nested:
        return x if self.gan._augmenter is None else self.gan._augmenter(x, step=step)

    def _judge(self, x: Nested, labels: Nested) -> Nested:
        inputs = self.gan.discriminator_inputs(x, labels, self.step.training)
        outputs = models.call(self.gan.discriminator, inputs, self.step.training)
        return keras.tree.map_structure(functools.partial(ops.cast, dtype="float32"), outputs)

    def _log(self, real: list[Tensor], fake: list[Tensor]) -> None:
        border = 0.5 if self.gan.loss == "least_squares" else 0.0
        self.step.log("real_accuracy", _per_example([x > border for x in real]))
        self.step.log("fake_accuracy", _per_example([x <= border for x in fake]))
        if self.gan._augmenter is not None:
            self.gan._augmenter.adapt_probability([x - border for x in real], self.step)


def as_pair(losses: Any) -> tuple[Any, Any]:
    if not isinstance(losses, tuple | list) or len(losses) != 2:
        raise ValueError(f"A GAN loss must return the two networks' losses. Received: {losses}")
    return losses[0], losses[1]


def _generator_sees_real(gan: keras.Model) -> bool:
    is_known = isinstance(gan.loss, str) and gan._is_stock("compute_losses")
    return gan.loss == "relativistic" or not is_known


def _treats_examples_apart(gan: keras.Model) -> bool:
    """Whether each example's logits surely do not depend on the rest of the batch."""
    return gan._is_stock("discriminator_inputs") and all(
        type(layer).__module__.startswith("keras.")
        and not isinstance(layer, _ACROSS_THE_BATCH)
        and all(isinstance(op, keras.Layer) for op in getattr(layer, "operations", ()))
        for layer in models.all_layers(gan.discriminator)
    )


def _joined(a: Nested, b: Nested) -> Nested:
    return keras.tree.map_structure(
        lambda x, y: None if x is None else ops.concatenate([x, y]), a, b
    )


def _per_example(values: Nested) -> Tensor:
    """The mean over all axes but the first, and then over the tensors if there are several."""
    means = []
    for value in keras.tree.flatten(values):
        value = ops.cast(value, "float32")
        axes = tuple(range(1, len(value.shape)))
        means.append(ops.mean(value, axes) if axes else value)
    return means[0] if len(means) == 1 else sum(means) / len(means)
