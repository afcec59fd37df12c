"""Which weights are the kernels of hidden layers, and how each is read as a matrix."""

import gc
import textwrap
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import keras
from keras import layers

from kerasx._keras import models
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._types import Variables
from kerasx.loop.planned import Planned
from kerasx.optimizers import depths, patterns

_CONVOLUTIONS = layers.Conv1D, layers.Conv2D, layers.Conv3D
_TRANSPOSED = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose
_SEPARABLE = layers.SeparableConv1D, layers.SeparableConv2D
_ATTENTION = layers.MultiHeadAttention, layers.GroupQueryAttention
_RECURRENT = layers.RNN, layers.GRUCell, layers.LSTMCell, layers.SimpleRNNCell
_PLAIN = layers.Dense, *_CONVOLUTIONS, *_SEPARABLE
_NAMES = "kernel", "pointwise_kernel", "recurrent_kernel"


class Kernel(NamedTuple):
    """A layer's kernel.

    Attributes:
        axes: A letter for each axis: `i` for inputs, `o` for outputs, and `s` where the kernel is
            a stack of separate matrices.
        is_head: Whether no other kernel or matrix comes between it and the model's outputs.
    """

    axes: str
    is_head: bool


def last_is_output(variable: keras.Variable) -> str:
    return "i" * (len(variable.shape) - 1) + "o"


def find(
    variables: Variables, model: keras.Model | None, heads: Sequence[str] | None
) -> dict[int, Kernel]:
    """The kernels among `variables`, by `id`.

    `heads` are patterns for the heads. Without those and without a model, the last layer is one.
    """
    weights = [*variables, *getattr(model, "weights", ())]
    for key in heads if heads and variables else ():
        if not any(patterns.matches(key, weight) for weight in weights):
            paths = ", ".join(weight.path for weight in weights[-6:])
            _checks.refuse("heads", f"patterns that each match a weight, such as {paths}", heads)
    networks = [] if model is None else _networks(model)
    found: dict[int, Kernel] = {}
    for network in networks:
        found = _kernels(models.all_layers(network), network.weights, network, heads) | found
    if rest := _variables.without(variables, (w for network in networks for w in network.weights)):
        # A variable does not know its layer, and a loop of the user's own names no model.
        alive = [x for x in gc.get_objects() if issubclass(type(x), keras.Layer)]
        holders = [x for x in alive if getattr(x, "built", False)]
        holders = [x for x in holders if _variables.overlap(rest, x.weights)]
        found |= _kernels(holders, rest, None, heads)
    return found


def _networks(model: keras.Model) -> Sequence[keras.Layer]:
    """The parts of `model` that have outputs of their own."""
    group = model.optimizer
    if isinstance(model, Planned) and isinstance(group, _optimizers.OptimizerGroup):
        return [part for name in group.names for part in model._models_named(name)]
    if type(model).call is keras.Model.call:  # It has only a `train_step`, as a GAN or a VAE may.
        return [layer for layer in model.layers if isinstance(layer, keras.Model)]
    return [model]


def _kernels(
    every_layer: Sequence[keras.Layer],
    weights: Variables,
    network: keras.Layer | None,
    heads: Sequence[str] | None,
) -> dict[int, Kernel]:
    # The kernels inside an attention or recurrent layer count as that layer's, and are no head.
    wholes = [layer for layer in every_layer if isinstance(layer, _ATTENTION + _RECURRENT)]
    whole_of = {id(inner): whole for whole in wholes[::-1] for inner in models.all_layers(whole)}
    axes: dict[int, str] = {}
    owners: dict[int, keras.Layer] = {}
    for layer in every_layer:
        owner = whole_of.get(id(layer), layer)
        for weight, letters in _own_kernels(layer, isinstance(owner, _RECURRENT)):
            axes[id(weight)], owners[id(weight)] = letters, owner
        is_unknown = not type(layer).__module__.startswith("keras.")
        if is_unknown or isinstance(layer, layers.Embedding | layers.TorchModuleWrapper):
            # A tied table, or a matrix of the user's, takes the place of a head.
            owners |= {id(w): owner for w in models.own_weights(layer) if len(w.shape) > 1}
    matrices = [weight for weight in _variables.unique(weights) if id(weight) in owners]
    plain = [w for w in matrices if id(w) in axes and id(owners[id(w)]) not in whole_of]
    if heads is None:
        last = _last(matrices, [id(owners[id(weight)]) for weight in matrices], network, plain)
    else:
        last = [w for w in matrices if any(patterns.matches(key, w) for key in heads)]
    head_ids = set(map(id, last)) & set(map(id, plain if heads is None else matrices))
    return {key: Kernel(axes[key], key in head_ids) for key in map(id, matrices) if key in axes}


def _last(
    matrices: Variables, groups: list[Hashable], network: keras.Layer | None, plain: Variables
) -> list[keras.Variable]:
    """The matrices that no other follows. Raises if that is unknown for any of `plain`."""
    distances, guessed = depths.with_guesses(matrices, groups, network)
    last = [weight for weight, distance in zip(matrices, distances, strict=True) if not distance]
    for layer in guessed:
        if _variables.overlap(last, layer.weights) and _variables.overlap(plain, layer.weights):
            paths = ", ".join(w.path for w in plain if _variables.overlap([w], layer.weights))
            rule = (
                f"given, since Muon cannot follow the `call` of '{layer.name}' to its outputs. "
                "Name the layers that make them, as in `Muon(heads=['logits'])`, or pass `[]` if "
                f"none of these kernels does: {textwrap.shorten(paths, 400)}"
            )
            _checks.refuse("heads", rule, None)
    return last


def _own_kernels(layer: keras.Layer, is_recurrent: bool) -> Iterator[tuple[keras.Variable, str]]:
    for weight in models.own_weights(layer):
        if weight.name not in _NAMES or len(weight.shape) < 2:
            continue
        if isinstance(layer, layers.EinsumDense):
            if {"i", "o"} <= set(letters := _axes_in(layer.equation)):
                yield weight, letters
        elif isinstance(layer, _TRANSPOSED):
            yield weight, "i" * (len(weight.shape) - 2) + "oi"
        elif isinstance(layer, _CONVOLUTIONS) and layer.groups > 1 and weight.shape[-2] == 1:
            continue  # A group for each channel makes it depthwise.
        elif is_recurrent or isinstance(layer, _PLAIN):
            yield weight, last_is_output(weight)


def _axes_in(equation: str) -> str:
    given, kernel, result = equation.replace("->", ",").split(",")
    return "".join("i" if x not in result else "s" if x in given else "o" for x in kernel)
