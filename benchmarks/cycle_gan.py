"""CycleGAN as a `kerasx.Trainer`, and as the usual hand-written step on TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import kerasx
from benchmarks import networks
from benchmarks.race import Clock
from benchmarks.with_keras import fit
from kerasx.gan import losses


def race(clock: Clock, batch: int, steps: int, recipe: bool = False, **settings: Any) -> None:
    a, b = np.random.default_rng(0).random((2, batch * steps, *networks.IMAGE), "float32")
    clock.start(steps)
    generators = [_generator(), _generator()]
    critics = [networks.conv_discriminator(), networks.conv_discriminator()]
    adam = functools.partial(keras.optimizers.Adam, 2e-4, beta_1=0.5)
    if recipe:
        model = Recipe([*generators, *critics], adam)
        model.compile(**settings)
    else:
        model = CycleGAN({"generators": generators, "critics": critics})
        model.compile(dict.fromkeys(model.networks, adam), [tuple(model.networks)], **settings)
    fit(clock, model, a, b, batch)


class CycleGAN(kerasx.Trainer):
    def compute_objectives(self, batch: Any, step: Any) -> dict[str, Any]:
        models = self.networks["generators"] + self.networks["critics"]
        for_a, for_b, critic_a, critic_b = _losses(models, *batch)
        return {"generators": {"a": for_a, "b": for_b}, "critics": {"a": critic_a, "b": critic_b}}


class Recipe(keras.Model):
    """One persistent tape, and a gradient and an optimizer for each of the four networks."""

    def __init__(self, models: list[keras.Model], make: Callable[[], keras.Optimizer]) -> None:
        super().__init__()
        self.models, self.optimizers = models, [make() for _ in models]
        self.built = True

    def train_step(self, batch: Any) -> dict[str, Any]:
        import tensorflow as tf

        with tf.GradientTape(persistent=True) as tape:
            found = list(map(ops.mean, _losses(self.models, *batch)))
        pairs = zip(found, self.models, strict=True)
        grads = [tape.gradient(loss, model.trainable_weights) for loss, model in pairs]
        for optimizer, own, model in zip(self.optimizers, grads, self.models, strict=True):
            optimizer.apply(own, model.trainable_weights)
        return {f"loss_{index}": loss for index, loss in enumerate(found)}


def _losses(models: list[keras.Model], a: Any, b: Any) -> tuple[Any, ...]:
    to_a, to_b, judge_a, judge_b = (functools.partial(m, training=True) for m in models)
    fake_a, fake_b = to_a(b), to_b(a)
    d_a, g_a = losses.least_squares(judge_a(a), judge_a(fake_a))
    d_b, g_b = losses.least_squares(judge_b(b), judge_b(fake_b))
    for_a = ops.mean(g_a) + ops.mean(10 * ops.abs(to_a(fake_b) - a) + 5 * ops.abs(to_a(a) - a))
    for_b = ops.mean(g_b) + ops.mean(10 * ops.abs(to_b(fake_a) - b) + 5 * ops.abs(to_b(b) - b))
    return for_a, for_b, d_a, d_b


def _generator() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input(networks.IMAGE),
            layers.Conv2D(16, 3, 2, "same", activation="relu"),
            layers.Conv2D(32, 3, 2, "same", activation="relu"),
            layers.Conv2DTranspose(16, 4, 2, "same", activation="relu"),
            layers.Conv2DTranspose(1, 4, 2, "same", activation="sigmoid"),
        ]
    )
