"""The contenders that use Keras: kerasx, and stock Keras as its guides show it."""

import functools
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
from benchmarks.recipe import RecipeGAN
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
    diagnose: bool = False,
    optimizer: str | None = None,
    **settings: Any,
) -> None:
    data = networks.examples(network, batch * steps)
    clock.start(steps, fits)
    model = networks.build(network)
    model = kerasx.Model.adopt(model) if cls is kerasx.Model else model
    rate, listed = _control() if control else (0.05, [])
    listed += [callbacks.Rollback(100, spike=1e9)] * rollback + [callbacks.Diagnose()] * diagnose
    sgd = keras.optimizers.SGD(rate, momentum=0.9, use_ema=use_ema)
    chosen = kerasx.flags.parse_optimizer(optimizer)() if optimizer else sgd
    model.compile(chosen, cross_entropy(), **settings)
    if batches:
        fit(clock, model, kerasx.data.batches(data, batch), listed=listed)
    else:
        fit(clock, model, *data, batch, listed=listed)


def many_fits(clock: Clock, network: Any, batch: int, steps: int, epochs: int) -> None:
    """Rounds of one `fit` each, which continues the last."""
    data = kerasx.data.batches(networks.examples(network, batch * steps), batch)
    clock.start(steps * epochs)
    model, (rate, listed) = networks.build(network), _control()
    model.compile(keras.optimizers.SGD(rate, momentum=0.9), cross_entropy(), **TUNED)
    for first in itertools.count(0, epochs):
        clock.tick()
        model.fit(data, initial_epoch=first, epochs=first + epochs, callbacks=listed, verbose=0)


def ensemble(
    clock: Clock,
    network: Any,
    batch: int,
    steps: int,
    members: int,
    *,
    own_order: bool = False,
    dropout: float = 0.0,
    average: bool = False,
    every_steps: int | None = None,
    **settings: Any,
) -> None:
    """With `every_steps`, it has a `Resume`."""
    data = networks.examples(network, batch * steps)
    clock.start(steps)
    member = functools.partial(networks.build, network, dropout=dropout)
    model = kerasx.ensemble.Ensemble(lambda: member(), members, own_order=own_order)
    model.compile(lambda: keras.optimizers.SGD(0.05, momentum=0.9), cross_entropy(), **settings)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        listed = [callbacks.PolyakAveraging()] if average else []
        listed += [callbacks.Resume(folder, every_steps=every_steps)] if every_steps else []
        fit(clock, model, *data, batch, listed=listed)


def gan(
    clock: Clock,
    pair: Any,
    batch: int,
    steps: int,
    *,
    recipe: bool = False,
    alternation: str = "steps",
    **settings: Any,
) -> None:
    real, _ = networks.examples(pair[1], batch * steps)
    clock.start(steps)
    parts = networks.build(pair[0], "leaky_relu", "sigmoid"), networks.build(pair[1], "leaky_relu")
    ours = functools.partial(kerasx.gan.AlternatingGAN, alternation=alternation)
    model = (RecipeGAN if recipe else ours)(*parts, 64)
    model.compile(*(keras.optimizers.Adam(2e-4, beta_1=0.5) for _ in parts), **settings)
    fit(clock, model, real, None, batch)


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


def cross_entropy() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fit(clock: Clock, model: keras.Model, *data: Any, listed: Any = (), **arguments: Any) -> None:
    """A round is a whole epoch, with all that the callbacks do at its ends.

    The first begins with the call of `fit`.
    """
    spent = []

    def tick(epoch: int, logs: Any) -> None:
        # Freeing a tf.data iterator can stall for as long as it has lived, and waiting for a
        # turn would lengthen that. So none is freed.
        spent.extend(frame.f_locals.get("iterator") for frame, _ in traceback.walk_stack(None))
        if epoch:
            clock.tick()

    ticking = keras.callbacks.LambdaCallback(on_epoch_begin=tick)
    clock.tick()
    model.fit(*data, epochs=_FOREVER, callbacks=[*listed, ticking], verbose=0, **arguments)
