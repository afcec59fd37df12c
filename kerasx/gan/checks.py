"""Whether two networks, and the data, make a GAN."""

from typing import Any

import keras

from kerasx._keras import models
from kerasx._util import _checks
from kerasx._util._types import Nested
from kerasx.gan import structures


def check_networks(generator: Any, discriminator: Any) -> None:
    for name, network in (("generator", generator), ("discriminator", discriminator)):
        if not isinstance(network, keras.Model):
            _checks.refuse(name, "a keras.Model", network)
    if generator is discriminator:
        _checks.refuse("discriminator", "another model than the generator", discriminator)
    ends = list(map(bool, models.last_activations(discriminator)))
    if len(ends) > 1:
        ends = structures.logits(keras.tree.pack_sequence_as(models.graph(discriminator)[1], ends))
    if any(ends):
        raise ValueError(
            f"The discriminator '{discriminator.name}' ends in a sigmoid or softmax, but the "
            "losses take logits. Remove that last activation."
        )


def check_shapes(gan: keras.Model, real: Nested, labels: Nested) -> None:
    """Calls both networks on symbolic tensors, which also builds them. `real` may be None."""
    size = None if real is None else keras.tree.flatten(real)[0].shape[0]
    noise = keras.KerasTensor((size, gan.latent_dim))
    fake = _call("generator", gan, noise, labels, f"noise of latent_dim={gan.latent_dim}")
    if real is not None and not structures.agree(real, fake):
        raise ValueError(
            f"The generator's output has shape {structures.shapes(fake)}, but an example of the "
            f"data has shape {structures.shapes(real)}."
        )
    if gan._augmenter is not None:
        gan._augmenter.compute_output_spec(fake)
    _call(
        "discriminator",
        gan,
        fake,
        labels,
        f"the generator's output of shape {structures.shapes(fake)}",
    )


def _call(name: str, gan: keras.Model, x: Nested, labels: Nested, what: str) -> Nested:
    def run(x: Nested, labels: Nested) -> Any:
        return getattr(gan, name)(getattr(gan, f"{name}_inputs")(x, labels, False))

    try:
        return models.output_spec(run, x, labels)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"The {name} does not take {what}: {error}") from error
