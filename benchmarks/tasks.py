"""The models and data on which optimizers and searches are compared."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

import kerasx

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import common
import train_language_model as language_model


class Task(NamedTuple):
    """A network, and its arrays for training and validation."""

    network: Callable[[], keras.Model]
    train: common.Pair
    validation: common.Pair
    batch_size: int
    is_regression: bool = False

    def compiled(self, optimizer: keras.Optimizer) -> keras.Model:
        model = self.network()
        if self.is_regression:
            model.compile(optimizer, "mse")
        else:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(optimizer, loss, metrics=["accuracy"])
        return model

    def batches(self, seed: int) -> Any:
        return kerasx.data.batches(self.train, self.batch_size, seed=seed, drop_remainder=True)


_images = functools.cache(common.load_data)


def dense() -> Task:
    train, validation, _ = _images()
    return Task(lambda: common.classifier(train[0].shape[1]), train, validation, 128)


def noisy() -> Task:
    """6,000 of the images, of which 40% have a random label. Validation labels are clean."""
    (x, y), random = dense().train, np.random.default_rng(0)
    labels = np.where(random.random(len(y)) < 0.4, random.integers(10, size=len(y)), y)
    return dense()._replace(train=(x[:6000], labels[:6000]))


def cnn() -> Task:
    train, validation, _ = _images()
    side = round(train[0].shape[1] ** 0.5)

    def network() -> keras.Model:
        start = [keras.Input((side * side,)), layers.Reshape((side, side, 1))]
        body = [layers.Conv2D(n, 3, 2, "same", activation="relu") for n in (32, 64, 64)]
        head = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10)]
        return keras.Sequential([*start, *body, *head])

    return Task(network, train, validation, 128)


def language() -> Task:
    text, length = language_model.read_text(), language_model.LENGTH.value
    seen, unseen = np.split(text, [len(text) * 9 // 10])
    train = language_model.windows(seen, np.arange(0, len(seen) - length, 7))
    validation = language_model.windows(unseen, np.arange(0, len(unseen) - length, 3 * length))
    return Task(language_model.transformer, train, validation, 32)


def regression() -> Task:
    """Friedman's first problem, with ten inputs and noise of variance 0.01."""
    x = (random := np.random.default_rng(0)).random((55_000, 10), "float32")
    a, b, c, d, e = x.T[:5]
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e - 14
    y = (y + random.normal(0, 0.1, len(y)))[:, None].astype("float32")

    def network() -> keras.Model:
        hidden = [layers.Dense(256, "relu") for _ in range(3)]
        return keras.Sequential([keras.Input((10,)), *hidden, layers.Dense(1)])

    return Task(network, (x[5000:], y[5000:]), (x[:5000], y[:5000]), 128, is_regression=True)


TASKS = {task.__name__: task for task in (cnn, language, dense, noisy, regression)}
