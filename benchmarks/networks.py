"""The networks and data of the races."""

import itertools
import math
from typing import Any

import keras
import numpy as np
from keras import layers

Widths = tuple[int, ...]
IMAGE = (28, 28, 1)
RATE = 0.001


def examples(network: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random inputs for `network`, with labels that can be learnt."""
    generator = np.random.default_rng(0)
    shape = IMAGE if callable(network) else network[:1]
    x = generator.random((count, *shape), "float32")
    return x, x.reshape(count, -1)[:, :10].argmax(axis=1)


def split_examples(network: Any, count: int) -> tuple[Any, Any]:
    """`count` examples to train on, and as in the README a quarter as many to validate on."""
    x, y = examples(network, count + count // 4)
    return (x[:count], y[:count]), (x[count:], y[count:])


def build(
    network: Any, activation: str = "relu", last: str | None = None, dropout: float = 0.0
) -> keras.Model:
    """A model from its widths, or from the function that builds it."""
    if callable(network):
        return network()
    hidden = []
    for width in network[1:-1]:
        hidden += [layers.Dense(width, activation), *([layers.Dropout(dropout)] if dropout else [])]
    return keras.Sequential([keras.Input(network[:1]), *hidden, layers.Dense(network[-1], last)])


def conv_classifier(outputs: int = 10) -> keras.Model:
    convolutions = [layers.Conv2D(filters, 3, 2, activation="relu") for filters in (16, 32)]
    return keras.Sequential(
        [keras.Input(IMAGE), *convolutions, layers.Flatten(), layers.Dense(outputs)]
    )


def conv_discriminator() -> keras.Model:
    return conv_classifier(1)


def conv_generator() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(7 * 7 * 32, "relu"),
            layers.Reshape((7, 7, 32)),
            layers.Conv2DTranspose(16, 4, 2, "same", activation="relu"),
            layers.Conv2DTranspose(1, 4, 2, "same", activation="sigmoid"),
        ]
    )


def classifier_flops(widths: Widths) -> int:
    """For one example: forward, by the weights, and by every input but the first."""
    return 3 * _pass(widths) - _pass(widths[:2])


def gan_flops(generator: Widths, discriminator: Widths) -> int:
    """For one example: the discriminator's update on real and fake, then the generator's."""
    first = _pass(generator) + 2 * classifier_flops(discriminator)
    return first + classifier_flops(generator) + 2 * _pass(discriminator)


def _pass(widths: Widths) -> int:
    return 2 * sum(map(math.prod, itertools.pairwise(widths)))
