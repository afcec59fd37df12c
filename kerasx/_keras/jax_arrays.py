"""The arrays behind Keras's variables on JAX, and how its trainer lays them out."""

import contextlib
from collections.abc import Iterator

import keras

from kerasx._keras.guard import changed, module, read
from kerasx._util._patching import patched
from kerasx._util._types import Context, Tensor, Variables


def arrays_of(variables: Variables) -> list[Tensor]:
    """The arrays of JAX variables, without the cost of `value`."""
    return [variable._value for variable in variables]


def set_arrays(variables: Variables, values: list[Tensor]) -> None:
    """Points JAX variables at arrays, without the cost of `assign`."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


@contextlib.contextmanager
def holding(variables: Variables, values: list[Tensor]) -> Iterator[None]:
    """Puts traced values in JAX variables, so that code inside can read and assign them.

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


def note_shardings(model: keras.Model) -> None:
    """The `train_step` of older releases of Keras reads a record that their `fit` makes."""
    getattr(model, "_record_training_state_sharding_spec", lambda: None)()


def never_emptied(model: keras.Model) -> Context:
    """A context in which Keras's loops leave the arrays in the variables.

    Keras empties them during a loop, and would leave them empty after an error.
    """
    return patched(model, _purge_model_variables=lambda *args, **kwargs: None)


def sharding_also(model: keras.Model, variables: Variables) -> Context:
    """A context in which JAX shards a step's state as `(Keras's state, values of variables)`."""
    # In older releases, Keras's step lays out its own results.
    is_older = hasattr(model, "_record_training_state_sharding_spec")
    if is_older or keras.distribution.distribution() is None:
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
