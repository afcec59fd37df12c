"""The inside of a stock model and its layers."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasx._keras import losses
from kerasx._keras.fit import BUILD_METHODS
from kerasx._keras.guard import changed, module, read
from kerasx._keras.iterators import batch_spec
from kerasx._util._types import Function, Nested, Tensor
from kerasx._util._variables import is_float, unique, without

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze")

try:  # Keras exports no name for the class of `keras.Model(inputs, outputs)`.
    Functional: Any = type(keras.Model.__new__(keras.Model, None, None))
except Exception:  # The error waits until such a model is made, so that the import still works.

    class Functional(keras.Model):  # type: ignore[no-redef]
        def __init__(self, *args: object, **kwargs: object) -> None:
            raise changed("make a model from inputs and outputs", "its class was not found")


def all_layers(model: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """The model and then every layer in it. `Model.layers` would stop at a plain `Layer`."""
    return read(model, "_flatten_layers", "find the layers of a model")(recursive=recursive)


def last_activations(model: keras.Layer) -> list[str]:
    """For each output "sigmoid" or "softmax" if the layers show that it ends in one, else empty."""
    if hasattr(model, "outputs"):
        return [_last_activation(output) for output in model.outputs]
    # Without a graph, the last layer that was made is the best guess.
    last = [x for x in all_layers(model, False)[1:] if type(x).__name__ not in _RESHAPING][-1:]
    activation = getattr(getattr(model, "activation", None), "__name__", type(model).__name__)
    own = _if_normalizing(activation)
    return [own] if own or not last else last_activations(last[0])


def _if_normalizing(name: str) -> str:
    return name.lower() if name.lower() in ("sigmoid", "softmax") else ""


def _last_activation(tensor: keras.KerasTensor) -> str:
    # `get_config` shows the graph too, but not every model has a config.
    operation, _, index = read(tensor, "_keras_history", "tell logits from probabilities")
    if type(operation).__name__ in _RESHAPING:
        return _last_activation(operation.input)
    if not isinstance(operation, keras.Layer):
        return _if_normalizing(type(operation).__name__)
    found = last_activations(operation)
    return found[min(index, len(found) - 1)]


def calls_between(inputs: Nested, outputs: Nested) -> list[tuple[Any, Nested, Nested]]:
    """The symbolic calls that lead to `outputs`, in order: operation, `(args, kwargs)`, results."""
    feature = "follow a model's forward pass"
    known, calls = set(map(id, keras.tree.flatten(inputs))), []
    waiting = [x for x in keras.tree.flatten(outputs) if isinstance(x, keras.KerasTensor)]
    while waiting:  # Without recursion, which a deep network would exhaust.
        if id(tensor := waiting[-1]) in known or not hasattr(tensor, "_keras_history"):
            known.add(id(waiting.pop()))
            continue
        operation, index, _ = tensor._keras_history
        node = read(operation, "_inbound_nodes", feature)[index]
        if missing := [x for x in node.input_tensors if id(x) not in known]:
            waiting += missing
        else:
            calls.append((operation, (node.arguments.args, node.arguments.kwargs), node.outputs))
            known.update(map(id, [tensor, *node.outputs]))
    return calls


@contextlib.contextmanager
def leaving_no_trace(model: keras.Layer) -> Iterator[None]:
    """A context whose symbolic calls do not stay in the layers, where `summary` would show them."""
    lists = [read(x, "_inbound_nodes", "follow a model's forward pass") for x in all_layers(model)]
    lengths = list(map(len, lists))
    try:
        with keras.StatelessScope():
            yield
    finally:
        for nodes, length in zip(lists, lengths, strict=True):
            del nodes[length:]


def traces_for_xla() -> bool:
    """Whether TensorFlow is tracing a function for XLA. Only speed may depend on the answer."""
    internal = getattr(module("tensorflow", "choose the faster branch"), "__internal__", None)
    return bool(getattr(internal, "get_enclosing_xla_context", bool)())


def compile_arguments(model: keras.Model) -> dict[str, Nested]:
    """The objects given to `compile`. `get_compile_config` would need them to be registered."""
    feature = "keep a member's loss and metrics"
    return read(model, "_compile_config", feature).config if model.compiled else {}


def build(model: keras.Model, batch: Nested) -> None:
    """Builds the layers, loss, metrics and optimizer from a symbolic batch."""
    read(keras.Model, "_symbolic_build", "build a model before it trains")(model, data_batch=batch)


def build_hooks(prepare: Function, bound_to: keras.Model | None = None) -> dict[str, Function]:
    """The methods that have `prepare(model, get_batch)` run in place of Keras's own build."""

    def hook(model: keras.Model, iterator: object = None, data_batch: Nested = None) -> None:
        prepare(model, lambda: batch_spec(iterator, data_batch))

    method = hook if bound_to is None else functools.partial(hook, bound_to)
    return dict.fromkeys(BUILD_METHODS, method)


def is_better_when_higher(metric: keras.Metric) -> bool | None:
    """The direction that a metric declares, or None: most declare none."""
    return {"up": True, "down": False}.get(getattr(metric, "_direction", ""))


def mask_of(tensor: Tensor) -> Tensor | None:
    """The Keras mask that travels with a tensor."""
    return _masking("get_keras_mask")(tensor)


def with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """`tensor`, with a Keras mask if there is one."""
    if mask is not None:
        _masking("set_keras_mask")(tensor, mask)
    return tensor


def _masking(name: str) -> Callable[..., Tensor]:
    return read(module("keras.src.backend.common.masking", "pass masks on"), name, "pass masks on")


@contextlib.contextmanager
def keeping_added_losses(model: keras.Layer) -> Iterator[None]:
    """Puts back, on leaving, what the layers' `add_loss` and activity regularizers had recorded."""
    lists = [read(x, "_losses", "train on several replicas") for x in all_layers(model)]
    recorded = list(map(list, lists))
    yield
    for added, before in zip(lists, recorded, strict=True):
        added[:] = before


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's weights, without those of the layers in it."""
    return without(layer.weights, (w for x in all_layers(layer, False)[1:] for w in x.weights))


def stock_kernels(layer: keras.Layer) -> list[keras.Variable]:
    """The kernels and embedding tables of one of Keras's or keras-hub's layers.

    Calling the layer does not change these. When frozen they may be most of a model, so code that
    tracks what a call changes leaves them out. A user's layer may change a weight of any name.
    """
    if not type(layer).__module__.startswith(("keras.", "keras_hub.")):
        return []
    return [weight for weight in own_weights(layer) if weight.name in ("kernel", "embeddings")]


def graph(model: keras.Model) -> tuple[Nested, Nested]:
    """The inputs and outputs of a Functional or built Sequential model, nested as given."""
    if not isinstance(model, keras.Sequential):
        return model.input, model.output
    inputs, outputs = model.inputs[0], model.outputs
    return inputs, keras.tree.pack_sequence_as(model.compute_output_spec(inputs), outputs)


def call(model: keras.Layer, x: Nested, training: bool) -> Nested:
    """Calls the model, with `training` if it takes it."""
    return model(x, **training_argument(model.call, training))


def compute_loss(model: keras.Model, *batch: Nested, training: bool) -> Tensor:
    """Calls `compute_loss(x, y, y_pred, sample_weight)`, with `training` if it takes it."""
    return model.compute_loss(*batch, **training_argument(model.compute_loss, training))


def output_spec(function: Function, *args: Nested) -> Nested:
    """The symbolic result of any function of tensors. Layers that it calls get built."""
    operation = keras.Operation(name="networks")
    operation.call = function
    return operation.compute_output_spec(*args)


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """Those of the layers' seed generators."""
    others = unique(without(model.variables, model.weights))
    return [state for state in others if not is_float(state)]


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    """The metric that is logged as `loss`, once compiled, whatever a subclass lists."""
    return next((m for m in keras.Model.metrics.fget(model) if m.name == "loss"), None)


def is_ready(model: keras.Model) -> bool:
    """Whether the layers, loss, metrics and optimizer are all built."""
    parts = [*all_layers(model), losses.compiled(model), *model.metrics, model.optimizer]
    return all(getattr(part, "built", True) for part in parts)


def training_argument(method: Function, training: bool) -> dict[str, bool]:
    """`training` as a keyword argument, if `method` takes it."""
    return {"training": training} if "training" in inspect.signature(method).parameters else {}
