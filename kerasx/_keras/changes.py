"""Tells when a variable has changed on torch, also by way of torch's own functions."""

import keras

from kerasx._util._types import Tensor


def count(tensor: Tensor) -> int | None:
    """How often `tensor` was changed in place. torch has no public way to ask."""
    return getattr(tensor, "_version", None)


def are_counted(variable: keras.Variable) -> bool:
    """Whether `count` notices an assignment to `variable`, as it does on the tested releases."""
    before = count(tensor := variable.value)
    variable.assign(tensor)
    return count(tensor) != before
