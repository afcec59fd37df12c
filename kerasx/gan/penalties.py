"""Penalties on the discriminator's gradient by its input, one value for each example."""

from collections.abc import Callable

from keras import ops

from kerasx._types import Nested, Tensor
from kerasx.backends import backend

Score = Callable[[Tensor], Tensor]


def _squared_norm(score: Score, x: Nested) -> Tensor:
    gradient = ops.cast(backend.input_gradient(score, x), "float32")
    return ops.sum(ops.square(gradient), axis=tuple(range(1, len(x.shape))))


def wgan_gp(score: Score, real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
    """`(|gradient| - 1)^2` at `mix * real + (1 - mix) * fake`."""
    mix = ops.cast(ops.reshape(mix, (-1,) + (1,) * (len(real.shape) - 1)), real.dtype)
    # The root's own gradient is infinite at zero.
    norm = ops.sqrt(_squared_norm(score, mix * real + (1 - mix) * fake) + 1e-12)
    return ops.square(norm - 1)


def r1(score: Score, real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
    """`|gradient|^2 / 2` at real examples."""
    return _squared_norm(score, real) / 2


def r2(score: Score, real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
    """`|gradient|^2 / 2` at generated examples."""
    return _squared_norm(score, fake) / 2


BY_NAME = {"wgan_gp": wgan_gp, "r1": r1, "r2": r2}
