"""The compiled functions that a model keeps. Only this module assigns them."""

from typing import Any

import keras

from kerasx._util._patching import patched
from kerasx._util._types import Context, Function


def set_train_function(model: keras.Model, function: Function | None) -> None:
    """With None, the next `fit` or `train_on_batch` traces the step again."""
    model.train_function = function


def forget(model: keras.Model) -> None:
    """Drops all of the model's functions, since their traces hold something that has changed."""
    set_train_function(model, None)
    model.test_function = model.predict_function = None


def made_from(model: keras.Model, make: Function, step: Function, kind: str = "train") -> Function:
    """The function that `make()` builds with `step` as the model's. The model stays as it was."""
    as_step = {f"{kind}_step": step}
    with set_aside(model, kind, **as_step):
        make()
        function = getattr(model, f"{kind}_function")
    if keras.backend.backend() != "torch" and is_keras_own(make):
        return function

    def call(*args: Any) -> Any:
        with patched(model, **as_step):  # The function may look the step up at each call.
            return function(*args)

    return marked(call, like=function)


def marked(function: Function, like: Function | None = None) -> Function:
    """Marks a train or test function as one that `takes_any_count`, if `like` does or is None."""
    if like is None or takes_any_count(like):
        vars(function)["kerasx_mark"] = id(function)  # So that `functools.wraps` cannot copy it.
    return function


def takes_any_count(function: Function | None) -> bool:
    """Whether a train or test function runs all batches of a paced `Portion`."""
    return getattr(function, "kerasx_mark", None) == id(function)


def made_by_keras(model: keras.Model, step: Function, kind: str = "train") -> Function:
    """As `made_from`, with Keras's own way to make the function, whatever the model overrides."""
    make = getattr(keras.Model, f"make_{kind}_function").__get__(model)
    return made_from(model, make, step, kind)


def is_keras_own(make: Function) -> bool:
    """Whether a bound `make_train_function` or `make_test_function` is Keras's, and no override."""
    own = keras.Model.make_train_function, keras.Model.make_test_function
    return getattr(make, "__func__", None) in own


def set_aside(model: keras.Model, *kinds: str, **attributes: Any) -> Context:
    """A context in which the model has `attributes`, and makes its functions of `kinds` anew."""
    return patched(model, **{f"{kind}_function": None for kind in kinds} | attributes)
