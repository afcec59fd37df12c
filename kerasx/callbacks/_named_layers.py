"""The layers that a user knows by name. Those inside an LSTM or an attention layer are not."""

import keras

from kerasx._keras import models
from kerasx._util import _variables

_CONTAINERS = (keras.Model, keras.layers.Wrapper, keras.layers.Pipeline, keras.layers.Lambda)


def named_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model, and each layer in it that is not a mere part of one of Keras's layers."""
    inner = [] if _is_stock(model) else models.all_layers(model, recursive=False)[1:]
    return _variables.unique([model, *(found for x in inner for found in named_layers(x))])


def weights_of(layer: keras.Layer) -> list[keras.Variable]:
    """The weights of one of `named_layers`, without those of the others."""
    return list(layer.weights) if _is_stock(layer) else models.own_weights(layer)


def owner(model: keras.Model, path: str) -> str | None:
    """The name of the layer that has the weight at `path`, or the weight of that optimizer slot."""
    owners = [(w.path, layer.name) for layer in named_layers(model) for w in weights_of(layer)]
    slot = path.rpartition("/")[2]  # Keras names a slot after its weight's path.
    found = [(p, name) for p, name in owners if p == path or slot.startswith(p.replace("/", "_"))]
    return max(found, key=lambda pair: len(pair[0]))[1] if found else None


def _is_stock(layer: keras.Layer) -> bool:
    """Whether the layer and all in it are Keras's, and hold none of the user's layers or code."""
    return all(
        type(part).__module__.startswith("keras.") and not isinstance(part, _CONTAINERS)
        for part in models.all_layers(layer)
    )
