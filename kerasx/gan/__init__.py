"""The alternating GAN trainer, its losses, and ways to see how good its samples are."""

from kerasx.gan import losses
from kerasx.gan.callbacks import FrechetScore, ParzenScore, SampleGrid
from kerasx.gan.model import AlternatingGAN
from kerasx.gan.scores import choose_parzen_sigma, frechet_distance, parzen_log_likelihood

__all__ = [
    "AlternatingGAN",
    "FrechetScore",
    "ParzenScore",
    "SampleGrid",
    "choose_parzen_sigma",
    "frechet_distance",
    "losses",
    "parzen_log_likelihood",
]
