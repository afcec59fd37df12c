"""The contenders that use Keras: kerasx, and stock Keras as its guides show it."""

import itertools
import tempfile
import traceback
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

import kerasx
from benchmarks import networks
from benchmarks.race import Clock
from kerasx import callbacks, schedules

TUNED = {"jit_compile": True, "steps_per_execution": 50}
_FOREVER = 10**6


def classifier(
    clock: Clock,
    network: Any,
    batch: int,
    steps: int,
    *,
    cls: type = keras.Model,
    fits: int = 1,
    control: bool = False,
    batches: bool = False,
    use_ema: bool = False,
    rollback: bool = False,
    optimizer: str | None = None,
    **settings: Any,
) -> None:
    data = networks.examples(network, batch * steps)
    clock.start(steps, fits)
    model = networks.build(network)
    model = kerasx.Model.adopt(model) if cls is kerasx.Model else model
    rate, listed = _control() if control else (0.05, [])
    listed += [callbacks.Rollback(100, spike=1e9)] * rollback
    sgd = keras.optimizers.SGD(rate, momentum=0.9, use_ema=use_ema)
    chosen = kerasx.flags.parse_optimizer(optimizer)() if optimizer else sgd
    model.compile(chosen, _loss(), **settings)
    if batches:
        fit(clock, model, kerasx.data.batches(data, batch), listed=listed)
    else:
        fit(clock, model, *data, batch, listed=listed)


def many_fits(clock: Clock, network: Any, batch: int, steps: int, epochs: int) -> None:
    """Rounds of one `fit` each, which continues the last."""
    data = kerasx.data.batches(networks.examples(network, batch * steps), batch)
    clock.start(steps * epochs)
    model, (rate, listed) = networks.build(network), _control()
    model.compile(keras.optimizers.SGD(rate, momentum=0.9), _loss(), **TUNED)
    for first in itertools.count(0, epochs):
        clock.tick()
        model.fit(data, initial_epoch=first, epochs=first + epochs, callbacks=listed, verbose=0)


def ensemble(
    clock: Clock, network: Any, batch: int, steps: int, members: int, own_order: bool = False
) -> None:
    data = networks.examples(network, batch * steps)
    clock.start(steps)
    model = kerasx.ensemble.Ensemble(lambda: networks.build(network), members, own_order=own_order)
    model.compile(lambda: keras.optimizers.SGD(0.05, momentum=0.9), _loss())
    fit(clock, model, *data, batch)


def gan(
    clock: Clock, pair: Any, batch: int, steps: int, *, recipe: bool = False, **settings: Any
) -> None:
    real, _ = networks.examples(pair[1], batch * steps)
    clock.start(steps)
    parts = networks.build(pair[0], "leaky_relu", "sigmoid"), networks.build(pair[1], "leaky_relu")
    model = (RecipeGAN if recipe else kerasx.gan.AlternatingGAN)(*parts, 64)
    model.compile(*(keras.optimizers.Adam(2e-4, beta_1=0.5) for _ in parts), **settings)
    fit(clock, model, real, None, batch)


class RecipeGAN(keras.Model):
    """The usual hand-written GAN step on TensorFlow: one call on real and fake together."""

    def __init__(self, generator: keras.Model, discriminator: keras.Model, width: int) -> None:
        super().__init__()
        self.generator, self.discriminator, self.width = generator, discriminator, width
        self.seeds = keras.random.SeedGenerator(0)
        self.trackers = [keras.metrics.Mean(name) for name in ("d_loss", "g_loss")]
        self.built = True

    def compile(self, for_generator: Any, for_discriminator: Any, **settings: Any) -> None:
        super().compile(**settings)
        self.for_generator, self.for_discriminator = for_generator, for_discriminator

    def train_step(self, real: Any) -> dict[str, Any]:
        import tensorflow as tf

        def fakes() -> Any:
            return self.generator(keras.random.normal((size, self.width), seed=self.seeds))

        size, crossentropy = ops.shape(real)[0], keras.losses.BinaryCrossentropy(from_logits=True)
        both, ones = ops.concatenate([real, fakes()]), ops.ones((size, 1))
        with tf.GradientTape() as tape:
            d_loss = crossentropy(ops.concatenate([ones, 0 * ones]), self.discriminator(both))
        weights = self.discriminator.trainable_weights
        self.for_discriminator.apply(tape.gradient(d_loss, weights), weights)
        with tf.GradientTape() as tape:
            g_loss = crossentropy(ones, self.discriminator(fakes()))
        weights = self.generator.trainable_weights
        self.for_generator.apply(tape.gradient(g_loss, weights), weights)
        for tracker, loss in zip(self.trackers, (d_loss, g_loss), strict=True):
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}


def saving(clock: Clock, how: str, width: int = 5000) -> None:
    """Rounds of one save of `width ** 2` weights and as much optimizer state."""
    model = networks.build((width, width))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    x = np.ones((1, width), "float32")
    model.fit(x, x, epochs=2, verbose=0)
    clock.start(1)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        stock = keras.callbacks.ModelCheckpoint(
            Path(folder, "model.weights.h5"), save_weights_only=True
        )
        resume = callbacks.Resume(folder, background=False)
        saver = {"nothing": [], "stock": [stock], "resume": [resume]}[how]
        fit(clock, model, x, x, listed=saver)


def limit(clock: Clock, flops: int, size: int = 2048, repeats: int = 3) -> None:
    """Large products, with rounds counted in steps of `flops`."""
    a = ops.convert_to_tensor(np.random.default_rng(0).random((size, size), "float32"))
    clock.start(repeats * 2 * size**3 / flops)
    while True:
        clock.tick()
        for _ in range(repeats):
            float(ops.matmul(a, a)[0, 0])


def _control() -> tuple[Any, list[Any]]:
    rate = schedules.LinearWarmup(schedules.CosineAnnealingLR(0.05, 40_000), 200, 0, 0.05)
    return rate, [
        callbacks.ReduceLROnPlateau("loss", 0.5, 2),
        callbacks.ExponentialDecay(1.000004),
        callbacks.PolyakAveraging(),
    ]


def _loss() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fit(clock: Clock, model: keras.Model, *data: Any, listed: Any = ()) -> None:
    """A round is a whole epoch, with all that the callbacks do at its ends."""
    spent = []

    def tick(epoch: int, logs: Any) -> None:
        # Freeing a tf.data iterator can stall for as long as it has lived, and waiting for a
        # turn would lengthen that. So none is freed.
        spent.extend(frame.f_locals.get("iterator") for frame, _ in traceback.walk_stack(None))
        clock.tick()

    ticking = keras.callbacks.LambdaCallback(on_epoch_begin=tick)
    model.fit(*data, epochs=_FOREVER, callbacks=[*listed, ticking], verbose=0)
