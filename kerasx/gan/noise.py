"""The streams of random numbers that a GAN draws from."""

import enum

from kerasx.training import noise
from kerasx.training.noise import Stream

__all__ = ["Purpose", "Stream"]


class Purpose(enum.IntEnum):
    """Keeps apart the streams of one seed. The values are part of the noise, and so are fixed."""

    DISCRIMINATOR = 1
    GENERATOR = 2
    PENALTY = 3
    EVALUATION = noise.EVALUATION
    GENERATE = 5
