"""The logits behind a member's probabilities, which float32 rounds to 0 or 1 if it is confident."""

import functools
import threading

import keras

from kerasx._keras import models
from kerasx._util._patching import patched, shared, together
from kerasx._util._types import Context, Function, Nested, Tensor

_NORMALIZING = (keras.activations.sigmoid, keras.activations.softmax)


class _Thread(threading.local):
    # Each result of such an activation, with its input.
    seen: list[tuple[Tensor, Tensor]] | None = None


_thread = _Thread()  # Each replica has a thread of its own.


def call(member: keras.Model, x: Nested, training: bool) -> tuple[Nested, list[Tensor | None]]:
    """The member's output, and for each head the logits of its last activation, or None."""
    seen: list[tuple[Tensor, Tensor]] = []
    with shared((call, id(member)), lambda: _watching(member)), patched(_thread, seen=seen):
        output = models.call(member, x, training)
    known = {id(result): logits for result, logits in seen}
    found = [known.get(id(head)) for head in keras.tree.flatten(output)]
    return output, [z if z is None else keras.ops.cast(z, "float32") for z in found]


def _watching(member: keras.Model) -> Context:
    contexts = []
    for layer in models.all_layers(member):
        if (activation := vars(layer).get("activation")) in _NORMALIZING:
            contexts.append(patched(layer, activation=_noting(activation)))
        elif type(layer) is keras.layers.Softmax:
            contexts.append(patched(layer, call=_noting(layer.call)))
    return together(contexts)


def _noting(function: Function) -> Function:
    @functools.wraps(function)
    def noting(inputs: Tensor, *args: Nested, **kwargs: Nested) -> Tensor:
        result = function(inputs, *args, **kwargs)
        is_masked = any(x is not None for x in (*args, *kwargs.values()))
        if _thread.seen is not None and not is_masked:
            _thread.seen.append((result, inputs))
        return result

    return noting
