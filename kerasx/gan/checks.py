"""Whether two networks, and the data, make a GAN."""

from typing import Any

import keras

from kerasx import _checks, _models, _variables
from kerasx._keras import models
from kerasx._types import Nested, Tensor


def check_networks(generator: Any, discriminator: Any) -> None:
    for name, network in (("generator", generator), ("discriminator", discriminator)):
        if not isinstance(network, keras.Model):
            _checks.refuse(name, "a keras.Model", network)
    if generator is discriminator:
        _checks.refuse("discriminator", "another model than the generator", discriminator)
    if any(models.ends_in_probabilities(discriminator)):
        raise ValueError(
            f"The discriminator '{discriminator.name}' ends in a sigmoid or softmax, but the "
            "losses take logits. Remove that last activation."
        )


def check_trainable(gan: keras.Model) -> None:
    generator, discriminator = gan.generator, gan.discriminator
    for name, network in (("generator", generator), ("discriminator", discriminator)):
        if not network.trainable_weights:
            raise ValueError(
                f"The {name} '{network.name}' is frozen or has no weights. Set its `trainable` to "
                "True: the trainer holds each network still while the other learns."
            )
    own = generator.trainable_weights
    if _variables.overlap(own, discriminator.trainable_weights):
        raise ValueError("The generator and the discriminator share trainable weights.")
    for weight in _variables.without(gan.trainable_weights, own + discriminator.trainable_weights):
        raise ValueError(
            f"The weight '{weight.path}' is in neither network, so nothing would train it. Move "
            "its layer into the generator or the discriminator, or set its `trainable` to False."
        )


def check_shapes(gan: keras.Model, real: Tensor, labels: Nested) -> None:
    """Calls both networks on symbolic tensors, which also builds them. `real` may be None."""
    size = None if real is None else real.shape[0]
    noise = keras.KerasTensor((size, gan.latent_dim))
    fake = _call("generator", gan, noise, labels, f"noise of latent_dim={gan.latent_dim}")
    if not isinstance(fake, keras.KerasTensor):
        raise ValueError(f"The generator must have one output. It gives {fake}.")
    if real is not None and not _agree(real.shape[1:], fake.shape[1:]):
        raise ValueError(
            f"The generator's output has shape {fake.shape[1:]}, but an example of the data has "
            f"shape {real.shape[1:]}."
        )
    what = f"the generator's output of shape {fake.shape[1:]}"
    if not isinstance(_call("discriminator", gan, fake, labels, what), keras.KerasTensor):
        raise ValueError("The discriminator must have one output, its logits.")


def _call(name: str, gan: keras.Model, x: Nested, labels: Nested, what: str) -> Nested:
    def run(x: Nested, labels: Nested) -> Any:
        return getattr(gan, name)(getattr(gan, f"{name}_inputs")(x, labels, False))

    try:
        return _models.output_spec(run, x, labels)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"The {name} does not take {what}: {error}") from error


def _agree(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(m == n or None in (m, n) for m, n in zip(a, b, strict=True))
