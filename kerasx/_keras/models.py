"""The inside of a stock model and its layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasx._keras.fit import BUILD_METHODS, batch_spec
from kerasx._keras.guard import changed, module, read
from kerasx._patching import patched
from kerasx._types import Context, Function, Nested, Tensor, Variables

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze")
_UNSEEDED = 87654321  # What TensorFlow gives for a global seed that was never set.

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


def global_seed_state() -> keras.Variable:
    """The state behind `keras.random` functions that are given no seed."""
    feature = "keep the global seed"
    seeds = module("keras.src.random.seed_generator", feature)
    return read(seeds, "global_seed_generator", feature)().state


def global_seed() -> int | None:
    """The number that was last given to `keras.utils.set_random_seed`, if it can be told."""
    feature = "follow the global seed"
    utilities = module("keras.src.utils.rng_utils", feature)
    seed: int | None = getattr(utilities, "get_random_seed", lambda: None)()
    # Older Keras does not keep the seed, and `clear_session` forgets it. TensorFlow was given it.
    lazy = read(module("keras.src.utils.module_utils", feature), "tensorflow", feature)
    if seed is None and (tf := read(lazy, "module", feature)) is not None:
        seed = tf.compat.v1.get_seed(1)[0]
    return None if seed == _UNSEEDED else seed


def tensorflow_generator() -> Any:
    """TensorFlow's global generator, or None. Its public getter would make one."""
    feature = "keep TensorFlow's global generator"
    holder = module("tensorflow.python.ops.stateful_random_ops", feature)
    return read(holder, "global_generator", feature)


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
    recorded = [list(losses) for losses in lists]
    yield
    for losses, before in zip(lists, recorded, strict=True):
        losses[:] = before


def set_arrays(variables: Variables, values: list[Tensor]) -> None:
    """Points JAX variables at arrays, without the cost of `assign`."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


@contextlib.contextmanager
def holding(variables: Variables, values: list[Tensor]) -> Iterator[None]:
    """Has JAX variables hold traced values, so that code inside can read and assign them.

    A `StatelessScope` will not do: the scopes that Keras opens inside it do not see its values.
    """
    feature = "add to the compiled step"
    before = [read(variable, "_value", feature) for variable in variables]
    set_arrays(variables, values)
    try:
        # An NNX variable lays out what it is given, and then holds the result.
        if variables and variables[-1].value is not values[-1] and not is_nnx_enabled():
            raise changed(feature, "a variable does not show the array that it was given")
        yield
    finally:
        set_arrays(variables, before)


def sharding_also(model: keras.Model, variables: Variables) -> Context:
    """A context in which JAX shards a step's state as `(Keras's state, values of variables)`."""
    if keras.distribution.distribution() is None:
        return contextlib.nullcontext()
    spec = read(model, "_get_state_sharding_spec", "add to a distributed step")
    return patched(
        model, _get_state_sharding_spec=lambda: (spec(), [v.value.sharding for v in variables])
    )


def taking_own_step() -> Context:
    """A context in which JAX's train function is made from the instance's `train_step`.

    With NNX Keras takes the class's, only because Flax cannot compile a bound method.
    """
    if not is_nnx_enabled():
        return contextlib.nullcontext()
    feature = "add to the compiled step with NNX enabled"
    read(trainer := module("keras.src.backend.jax.trainer", feature), "is_nnx_enabled", feature)
    return patched(trainer, is_nnx_enabled=lambda: False)


def is_nnx_enabled() -> bool:
    return bool(getattr(keras.config, "is_nnx_enabled", bool)())  # Keras 3.10 has no NNX.
