"""GAN losses. Each maps real and fake logits to the discriminator's and the generator's loss.

Give one's name to `AlternatingGAN.compile`, or call it in a `Trainer`'s `compute_objectives`. The
results have the shape of the logits, and the trainer takes their mean.
"""

from keras import ops

from kerasx._util._types import Tensor

__all__ = ["hinge", "least_squares", "minimax", "non_saturating", "relativistic", "wasserstein"]


def non_saturating(
    real: Tensor, fake: Tensor, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The standard GAN loss (Goodfellow et al. 2014), and the default of `AlternatingGAN`.

    The discriminator minimizes binary cross-entropy. The generator maximizes the log-probability
    that its examples are taken for real, which gives it a strong gradient even while they are poor.

        discriminator = softplus(-real) + label_smoothing * real + softplus(fake)
        generator = softplus(-fake)

    Args:
        real: The discriminator's logits for real examples, as a tensor.
        fake: Its logits for generated examples.
        label_smoothing: Lowers the label of real examples to `1 - label_smoothing`.

    Returns:
        The discriminator's loss and the generator's, each with the shape of the logits.

    Examples:
        >>> real, fake = keras.ops.array([2.0, 0.5]), keras.ops.array([-2.0, 0.5])
        >>> for loss in kerasx.gan.losses.non_saturating(real, fake):
        ...     print([round(float(value), 2) for value in loss])
        [0.25, 1.45]
        [2.13, 0.47]
    """
    # The cross-entropy with a label of 1 - a is s(-x) + a x.
    real_loss = (
        ops.softplus(-real) + label_smoothing * real if label_smoothing else ops.softplus(-real)
    )
    return real_loss + ops.softplus(fake), ops.softplus(-fake)


def minimax(real: Tensor, fake: Tensor, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """The zero-sum loss of the original GAN (Goodfellow et al. 2014).

    The discriminator minimizes binary cross-entropy, and the generator maximizes it. The
    generator's gradient vanishes where the discriminator is sure that an example is fake, so prefer
    `non_saturating` unless you are reproducing a result.

        discriminator = softplus(-real) + label_smoothing * real + softplus(fake)
        generator = -softplus(fake)

    Args:
        real: The discriminator's logits for real examples, as a tensor.
        fake: Its logits for generated examples.
        label_smoothing: Lowers the label of real examples to `1 - label_smoothing`.

    Returns:
        The discriminator's loss and the generator's, each with the shape of the logits.

    Examples:
        >>> real, fake = keras.ops.array([2.0, 0.5]), keras.ops.array([-2.0, 0.5])
        >>> for loss in kerasx.gan.losses.minimax(real, fake):
        ...     print([round(float(value), 2) for value in loss])
        [0.25, 1.45]
        [-0.13, -0.97]
    """
    return non_saturating(real, fake, label_smoothing)[0], -ops.softplus(fake)


def least_squares(
    real: Tensor, fake: Tensor, label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The least squares loss of LSGAN (Mao et al. 2017), which CycleGAN also uses.

    The discriminator's output is regressed to 1 for real examples and to 0 for generated ones, so
    the border between the two is 0.5.

        discriminator = ((real - (1 - label_smoothing))^2 + fake^2) / 2
        generator = (fake - 1)^2 / 2

    Args:
        real: The discriminator's logits for real examples, as a tensor.
        fake: Its logits for generated examples.
        label_smoothing: Lowers the label of real examples to `1 - label_smoothing`.

    Returns:
        The discriminator's loss and the generator's, each with the shape of the logits.

    Examples:
        >>> real, fake = keras.ops.array([2.0, 0.5]), keras.ops.array([-2.0, 0.5])
        >>> for loss in kerasx.gan.losses.least_squares(real, fake):
        ...     print([round(float(value), 2) for value in loss])
        [2.5, 0.25]
        [4.5, 0.12]
    """
    errors = ops.square(real - (1 - label_smoothing)) + ops.square(fake)
    return errors / 2, ops.square(fake - 1) / 2


def wasserstein(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of the Wasserstein GAN (Arjovsky et al. 2017).

    It is unbounded, so the discriminator needs a constraint on its weights, or a gradient penalty
    such as `penalties={"wgan_gp": 10}` in `AlternatingGAN.compile` (Gulrajani et al. 2017).

        discriminator = fake - real
        generator = -fake

    Args:
        real: The discriminator's logits for real examples, as a tensor.
        fake: Its logits for generated examples.

    Returns:
        The discriminator's loss and the generator's, each with the shape of the logits.

    Examples:
        >>> real, fake = keras.ops.array([2.0, 0.5]), keras.ops.array([-2.0, 0.5])
        >>> for loss in kerasx.gan.losses.wasserstein(real, fake):
        ...     print([round(float(value), 2) for value in loss])
        [-4.0, 0.0]
        [2.0, -0.5]
    """
    return fake - real, -fake


def hinge(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """The hinge loss, which trains the discriminator as a classifier with a margin.

    An example gives the discriminator no gradient once its logit is above 1 if it is real, or below
    -1 if it is generated.

        discriminator = max(0, 1 - real) + max(0, 1 + fake)
        generator = -fake

    Args:
        real: The discriminator's logits for real examples, as a tensor.
        fake: Its logits for generated examples.

    Returns:
        The discriminator's loss and the generator's, each with the shape of the logits.

    Examples:
        >>> real, fake = keras.ops.array([2.0, 0.5]), keras.ops.array([-2.0, 0.5])
        >>> for loss in kerasx.gan.losses.hinge(real, fake):
        ...     print([round(float(value), 2) for value in loss])
        [0.0, 2.0]
        [2.0, -0.5]
    """
    return ops.relu(1 - real) + ops.relu(1 + fake), -fake


def relativistic(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """The relativistic loss (Jolicoeur-Martineau 2018), on pairs of a real and a generated example.

    The discriminator learns to score the real example of each pair higher, and the generator learns
    to reverse that. Examples are paired by their place in the batch. This is not the paper's
    variant that compares with the batch's average.

        discriminator = softplus(fake - real)
        generator = softplus(real - fake)

    Args:
        real: The discriminator's logits for real examples, as a tensor.
        fake: Its logits for generated examples, in the same shape.

    Returns:
        The discriminator's loss and the generator's, each with the shape of the logits.

    Examples:
        >>> real, fake = keras.ops.array([2.0, 0.5]), keras.ops.array([-2.0, 0.5])
        >>> for loss in kerasx.gan.losses.relativistic(real, fake):
        ...     print([round(float(value), 2) for value in loss])
        [0.02, 0.69]
        [4.02, 0.69]
    """
    return ops.softplus(fake - real), ops.softplus(real - fake)
