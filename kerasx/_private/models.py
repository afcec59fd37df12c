"""The inside of a stock model, its variables and its compiled loss."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasx._patching import patched
from kerasx._private.fit import batch_spec

# Keras exports no name for the class of `keras.Model(inputs, outputs)`.
Functional: Any = type(keras.Model.__new__(keras.Model, None, None))


# Neither does it export these modules' functions.
_masking: Any = next(
    m for n, m in list(sys.modules.items()) if n.endswith("backend.common.masking")
)
_backend: Any = sys.modules[keras.Variable.__module__]
_RESHAPING = (keras.layers.Flatten, keras.layers.Identity, keras.layers.Reshape)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, at any depth."""
    return model._flatten_layers()


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's weights, without those of the layers in it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def input_structure(model: keras.Model) -> tuple[Any, Any]:
    """The inputs and outputs of a Functional or built Sequential model, nested as given."""
    graph = getattr(model, "_functional", model)
    return graph._inputs_struct, graph._outputs_struct


def call(model: keras.Model, x: Any, training: bool) -> Any:
    """Calls the model, with `training` if it takes it."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compute_loss(model: keras.Model, *batch: Any, training: bool) -> Any:
    """Calls `compute_loss(x, y, y_pred, sample_weight)`, with `training` if it takes it."""
    return model._compute_loss(*batch, training=training)


def compiled_loss(model: keras.Model, y: Any, y_pred: Any, sample_weight: Any) -> Any:
    """The loss given to `compile`, with no regularizers."""
    return model._compile_loss(y, y_pred, sample_weight)


def output_spec(function: Callable[..., Any], *args: Any) -> Any:
    """The symbolic result of any function of tensors. Layers that it calls get built."""
    return _backend.compute_output_spec(function, *args)


def ends_in_probabilities(model: keras.Layer) -> list[bool]:
    """Whether each output comes from a sigmoid or softmax, as far as the layers show it."""
    if hasattr(model, "outputs"):
        return [_is_probability(output) for output in model.outputs]
    inner = model._layers  # Without a graph, the last layer that was made is the best guess.
    last = [layer for layer in inner if not isinstance(layer, _RESHAPING)][-1:]
    activation = getattr(getattr(model, "activation", None), "__name__", type(model).__name__)
    own = activation.lower() in ("sigmoid", "softmax")
    return [True] if own else ends_in_probabilities(last[0]) if last else [False]


def _is_probability(tensor: keras.KerasTensor) -> bool:
    operation, node, index = tensor._keras_history
    if isinstance(operation, _RESHAPING) or type(operation).__name__ in ("Reshape", "Squeeze"):
        return _is_probability(operation._inbound_nodes[node].input_tensors[0])
    if not isinstance(operation, keras.Layer):
        return type(operation).__name__ in ("Sigmoid", "Softmax")
    found = ends_in_probabilities(operation)
    return found[min(index, len(found) - 1)]


def global_seed_state() -> keras.Variable:
    """The state behind `keras.random` functions that are given no seed."""
    return sys.modules[keras.random.SeedGenerator.__module__].global_seed_generator().state


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    """The metric that is logged as `loss`."""
    return model._loss_tracker


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The objects that the model was last compiled with."""
    return model._compile_config.config if hasattr(model, "_compile_config") else {}


def build(model: keras.Model, batch: Any) -> None:
    """Builds the layers, loss, metrics and optimizer from a symbolic batch."""
    keras.Model._symbolic_build(model, data_batch=batch)


def build_hooks(prepare: Callable[..., None], bound_to: Any = None) -> dict[str, Any]:
    """The methods that have `prepare(model, get_batch)` run in place of Keras's own build."""

    def hook(model: keras.Model, iterator: Any = None, data_batch: Any = None) -> None:
        prepare(model, lambda: batch_spec(iterator, data_batch))

    method = hook if bound_to is None else functools.partial(hook, bound_to)
    return {"_symbolic_build": method, "_maybe_symbolic_build": method}


def supports_xla(model: keras.Model) -> bool:
    """Whether Keras would accept `jit_compile=True`."""
    trainer = next(cls for cls in keras.Model.__mro__ if "compute_loss" in vars(cls))
    return sys.modules[trainer.__module__].model_supports_jit(model)


def is_ready(model: keras.Model) -> bool:
    """Whether the layers, loss, metrics and optimizer are all built."""
    parts = [*all_layers(model), model._compile_loss, model._compile_metrics, model.optimizer]
    return all(part.built for part in parts if part is not None)


def is_better_when_higher(model: keras.Model, name: str) -> bool | None:
    """What the model's metric that ends `name` says of its direction, if anything."""
    compiled = getattr(model._compile_metrics, "metrics", [])
    for metric in sorted([*compiled, *model.metrics], key=lambda m: -len(m.name)):
        direction = getattr(metric, "_direction", None)
        if direction and f"_{name}".endswith(f"_{metric.name}"):
            return direction == "up"
    return None


def mask_of(tensor: Any) -> Any:
    """The Keras mask that travels with a tensor, or None."""
    return _masking.get_keras_mask(tensor)


def with_mask(tensor: Any, mask: Any) -> Any:
    """`tensor`, with a Keras mask if there is one."""
    if mask is not None:
        _masking.set_keras_mask(tensor, mask)
    return tensor


def wrap_losses(model: keras.Model, wrap: Callable[[Any, Callable[..., None] | None], Any]) -> None:
    """Replaces each compiled loss by `wrap(loss, track)`, whenever Keras comes to build them.

    `track(value, sample_weight)` updates that output's logged loss, which is now left to `wrap`.
    """
    compiled = model._compile_loss
    if compiled is None or "build" in vars(compiled):  # A `compile` without a loss keeps the last.
        return
    build = compiled.build

    def build_and_wrap(*args: Any) -> None:
        build(*args)
        metrics = compiled.metrics or [None] * len(compiled._flat_losses)
        for index, (entry, metric) in enumerate(zip(compiled._flat_losses, metrics, strict=True)):
            track = metric and metric.update_state
            if metric:
                vars(metric)["update_state"] = lambda *args, **kwargs: None
            compiled._flat_losses[index] = entry._replace(loss=wrap(entry.loss, track))

    compiled.build = build_and_wrap


def loss_names(model: keras.Model) -> list[str]:
    """The names of the outputs that have a loss, once that is built."""
    return [entry.name for entry in getattr(model._compile_loss, "_flat_losses", None) or []]


def with_loss_weight(model: keras.Model, index: int, weight: Any) -> Any:
    """A context in which the loss at `index` has `weight`."""
    entries = list(model._compile_loss._flat_losses)
    entries[index] = entries[index]._replace(loss_weights=weight)
    return patched(model._compile_loss, _flat_losses=entries)


def unscaled_losses() -> Any:
    """A context in which Keras does not divide losses by the number of replicas."""
    return patched(
        sys.modules[keras.Loss.__module__],
        scale_loss_for_distribution=lambda loss: loss,
        unscale_loss_for_distribution=lambda loss: loss,
    )


@contextlib.contextmanager
def keeping_added_losses(model: keras.Model) -> Iterator[None]:
    """Puts back, on leaving, what the layers' `add_loss` and activity regularizers had recorded."""
    recorded = [(layer._losses, list(layer._losses)) for layer in all_layers(model)]
    yield
    for losses, before in recorded:
        losses[:] = before


def tensorflow_function(model: keras.Model, step: Callable[..., Any]) -> Callable[..., Any]:
    """What stock `make_train_function` makes of `step` on TensorFlow."""
    return model._make_function(step)


def set_arrays(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    """Points JAX variables at arrays, without the cost of `assign`."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


@contextlib.contextmanager
def holding(variables: Sequence[keras.Variable], values: Sequence[Any]) -> Iterator[None]:
    """Has JAX variables hold traced values, so that code inside can read and assign them.

    A `StatelessScope` will not do: the scopes that Keras opens inside it do not see its values.
    """
    before = [variable._value for variable in variables]
    set_arrays(variables, values)
    try:
        yield
    finally:
        set_arrays(variables, before)


def sharding_also(model: keras.Model, variables: Sequence[keras.Variable]) -> Any:
    """A context in which JAX step functions are laid out for `(state, values of variables)`."""
    spec = model._get_state_sharding_spec
    return patched(
        model, _get_state_sharding_spec=lambda: (spec(), [v.value.sharding for v in variables])
    )
