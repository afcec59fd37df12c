"""The logits behind a member's probabilities, which float32 rounds to 0 or 1 if it is confident."""

import keras

from kerasx._keras import models
from kerasx._util._patching import PerThread, setting, shared, together, wrapped
from kerasx._util._types import Context, Function, Nested, Tensor

_NORMALIZING = (keras.activations.sigmoid, keras.activations.softmax)
# Each result of such an activation on this replica, with its input.
_seen = PerThread[list[tuple[Tensor, Tensor]] | None](None)


def call(member: keras.Model, x: Nested, training: bool) -> tuple[Nested, list[Tensor | None]]:
    """The member's output, and for each head the logits of its last activation, or None."""
    seen: list[tuple[Tensor, Tensor]] = []
    with shared((call, id(member)), lambda: _watching(member)), setting(_seen, seen):
        output = models.call(member, x, training)
    known = {id(result): logits for result, logits in seen}
    found = [known.get(id(head)) for head in keras.tree.flatten(output)]
    return output, [z if z is None else keras.ops.cast(z, "float32") for z in found]


def _watching(member: keras.Model) -> Context:
    contexts = []
    for layer in models.all_layers(member):
        if vars(layer).get("activation") in _NORMALIZING:
            contexts.append(wrapped(layer, activation=_noting))
        elif type(layer) is keras.layers.Softmax:
            contexts.append(wrapped(layer, call=_noting))
    return together(contexts)


def _noting(function: Function, inputs: Tensor, *args: Nested, **kwargs: Nested) -> Tensor:
    result = function(inputs, *args, **kwargs)
    is_masked = any(x is not None for x in (*args, *kwargs.values()))
    if (seen := _seen.get()) is not None and not is_masked:
        seen.append((result, inputs))
    return result
