"""GAN losses. Each maps real and fake logits to the discriminator's and the generator's loss.

Results have the shape of the logits: the trainer takes the mean. `s(x)` is `log(1 + exp(x))`.
"""

from keras import ops

from kerasx._types import Tensor

__all__ = ["hinge", "least_squares", "minimax", "non_saturating", "relativistic", "wasserstein"]


def non_saturating(
    real: Tensor, fake: Tensor, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`s(-real) + s(fake)` and `s(-fake)`. Smoothing lowers the real label from 1."""
    # The cross-entropy with a label of 1 - a is s(-x) + a x.
    real_loss = (
        ops.softplus(-real) + label_smoothing * real if label_smoothing else ops.softplus(-real)
    )
    return real_loss + ops.softplus(fake), ops.softplus(-fake)


def minimax(real: Tensor, fake: Tensor, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """`s(-real) + s(fake)` and `-s(fake)`. Smoothing lowers the real label from 1."""
    return non_saturating(real, fake, label_smoothing)[0], -ops.softplus(fake)


def least_squares(
    real: Tensor, fake: Tensor, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`((real - 1)^2 + fake^2) / 2` and `(fake - 1)^2 / 2`. Smoothing lowers the first 1."""
    errors = ops.square(real - (1 - label_smoothing)) + ops.square(fake)
    return errors / 2, ops.square(fake - 1) / 2


def wasserstein(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """`fake - real` and `-fake`. It needs a penalty or a constraint on the discriminator."""
    return fake - real, -fake


def hinge(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """`max(0, 1 - real) + max(0, 1 + fake)` and `-fake`."""
    return ops.relu(1 - real) + ops.relu(1 + fake), -fake


def relativistic(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """`s(fake - real)` and `s(real - fake)`, pairing the examples by their place in the batch."""
    return ops.softplus(fake - real), ops.softplus(real - fake)
