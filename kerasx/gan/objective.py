"""The losses of one batch."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasx import _models, _variables
from kerasx._keras import models
from kerasx._types import Nested, Tensor
from kerasx.gan import penalties
from kerasx.gan.noise import Stream

_ACROSS_THE_BATCH = (
    keras.layers.BatchNormalization,
    keras.layers.CutMix,
    keras.layers.Lambda,
    keras.layers.MixUp,
)


class Batch(NamedTuple):
    real: Tensor
    labels: Nested
    weights: Nested


@contextlib.contextmanager
def _held_still(network: keras.Model) -> Iterator[None]:
    """Discards what calling `network` does to its weights. Its dropout still moves on."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        yield
    for seed in _variables.without(network.variables, network.weights):
        if (value := scope.get_current_value(seed)) is not None:
            seed.assign(value)


class Objective:
    """One forward pass through both networks.

    Args:
        gan: The trainer, whose methods the user may have overridden.
        batch: The data.
        learners: The networks being updated, by name. Only their statistics move and their
            regularizers count. With none, both run in inference mode.
    """

    def __init__(self, gan: keras.Model, batch: Batch, learners: tuple[str, ...]) -> None:
        self.gan, self.batch, self.learners = gan, batch, learners
        self._regularizers: dict[str, list[Any]] = {"generator": [], "discriminator": []}

    def compute(self, noise: Stream, mix: Stream | None) -> tuple[dict[str, Tensor], Tensor]:
        """Returns each network's loss, and the real and fake logits. `mix` asks for penalties."""
        gan, (real, labels, weights) = self.gan, self.batch
        fake = self._call("generator", gan.sample_noise(noise), labels)
        if "generator" not in self.learners:
            fake = ops.stop_gradient(fake)
        real = ops.cast(real, fake.dtype)
        logits = self._logits(real, fake)
        pair = gan.compute_losses(*logits)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"A GAN loss must return the two networks' losses. Received: {pair}")
        losses = {"discriminator": _per_example(pair[0]), "generator": _per_example(pair[1])}
        if mix is not None:
            losses["discriminator"] += self._penalty(real, ops.stop_gradient(fake), mix.uniform(1))
        for name, calls in self._regularizers.items():
            loss = losses[name] if weights is None else losses[name] * _per_example(weights)
            losses[name] = ops.mean(loss) + sum(calls) / max(len(calls), 1)
        return losses, logits

    def _logits(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        gan, labels = self.gan, self.batch.labels
        if self.learners == ("generator",) and not gan._generator_sees_real():
            logits = self._score(fake, labels)
            return ops.zeros_like(logits), logits
        if self.learners == ("discriminator",) and _treats_examples_apart(gan):
            # One call is faster than two, and the same if no layer looks across the batch.
            twice = keras.tree.map_structure(_twice, labels)
            return tuple(ops.split(self._score(ops.concatenate([real, fake]), twice), 2))
        return self._score(real, labels), self._score(fake, labels)

    def _penalty(self, real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
        def score(x: Nested) -> Tensor:
            return _per_example(self._call("discriminator", x, self.batch.labels, still=True))

        return self.gan._penalty_every * sum(
            weight * penalties.BY_NAME[name](score, real, fake, mix)
            for name, weight in self.gan._penalties.items()
        )

    def _score(self, x: Nested, labels: Nested) -> Tensor:
        return ops.cast(self._call("discriminator", x, labels), "float32")

    def _call(self, name: str, x: Nested, labels: Nested, still: bool = False) -> Nested:
        network, training = getattr(self.gan, name), bool(self.learners)
        inputs = getattr(self.gan, f"{name}_inputs")(x, labels, training)
        if still or (self.learners and name not in self.learners):
            with _held_still(network):
                return _models.call(network, inputs, training=True)
        output = _models.call(network, inputs, training)
        self._regularizers[name].append(
            sum(ops.sum(ops.cast(x, "float32")) for x in network.losses)
        )
        return output


def _treats_examples_apart(gan: keras.Model) -> bool:
    """Whether the discriminator surely does. Only stock layers are known, and not all do."""
    return gan._is_stock("discriminator_inputs") and all(
        type(layer).__module__.startswith("keras.")
        and not isinstance(layer, _ACROSS_THE_BATCH)
        and all(isinstance(op, keras.Layer) for op in getattr(layer, "operations", ()))
        for layer in models.all_layers(gan.discriminator)
    )


def _twice(x: Nested) -> Tensor:
    return None if x is None else ops.concatenate([x, x])


def _per_example(values: Any) -> Tensor:
    values = ops.cast(values, "float32")
    axes = tuple(range(1, len(values.shape)))
    return ops.mean(values, axes) if axes else values
