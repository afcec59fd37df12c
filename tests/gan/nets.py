import keras
import numpy as np
from keras.optimizers import SGD

from kerasx.gan import AlternatingGAN
from tests.helpers import mlp

REAL = np.random.default_rng(0).normal(1, 0.5, (24, 2)).astype("float32")


def small_gan(
    k=1, alternation="steps", cls=AlternatingGAN, middle=list, optimizer=None, **settings
):
    generator = mlp(seed=1, features=3, outputs=2, middle=middle())
    discriminator = mlp(seed=2, features=2, outputs=1, middle=middle())
    gan = cls(generator, discriminator, 3, k, alternation, seed=5)
    optimizer = optimizer or (lambda: SGD(0.1, momentum=0.5))
    gan.compile(optimizer, optimizer, **settings)
    return gan


def train(gan, epochs=1, data=REAL, batch_size=4, **arguments):
    return gan.fit(data, None, batch_size, epochs, 0, shuffle=False, **arguments).history


def updates(gan):
    optimizers = gan.discriminator_optimizer, gan.generator_optimizer
    return tuple(int(keras.ops.convert_to_numpy(optimizer.iterations)) for optimizer in optimizers)
