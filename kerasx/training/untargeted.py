"""Sample weights for data without targets, which Keras would drop without a word."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._util import _checks
from kerasx._util._types import Arguments, Function, Nested
from kerasx.data.arrays import is_arrays
from kerasx.loop.arguments import named_arguments

_NO_TARGETS = "kerasx_no_targets"


def arguments_of(method: Function, args: Any, kwargs: Arguments) -> Arguments:
    """The arguments of a call by name, with a placeholder for the targets where one is needed."""
    given = named_arguments(method, args, kwargs)
    if _lacks_targets(given):
        _refuse_class_weight(given)
        if given.get("sample_weight") is not None:
            given["y"] = _placeholder(given["x"])
    validation = given.get("validation_data")
    if isinstance(validation, tuple | list) and len(validation) == 3 and validation[1] is None:
        x, _, weights = validation
        given["validation_data"] = x, None if weights is None else _placeholder(x), weights
    return given


def refuse_weights(given: Arguments) -> None:
    """For a model whose step would show a placeholder to the user's loss."""
    if _lacks_targets(given):
        _refuse_class_weight(given)
        if given.get("sample_weight") is not None:
            _checks.refuse("y", "given beside `sample_weight`, which Keras drops otherwise", None)


def restored(batch: Sequence[Nested]) -> Sequence[Nested]:
    """The parts of a batch, with None for a placeholder."""
    if len(batch) != 3 or not _is_placeholder(batch[1]):
        return batch
    x, _, weights = batch  # `fit` has nested the weights like the targets.
    return x, None, weights[_NO_TARGETS] if _is_placeholder(weights) else weights


def _is_placeholder(part: Nested) -> bool:
    return isinstance(part, Mapping) and _NO_TARGETS in part


def _lacks_targets(given: Arguments) -> bool:
    return given.get("y") is None and given.get("x") is not None and is_arrays(given["x"])


def _refuse_class_weight(given: Arguments) -> None:
    if given.get("class_weight"):
        _checks.refuse("class_weight", "None for data without targets", given["class_weight"])


def _placeholder(x: Nested) -> Nested:
    return {_NO_TARGETS: np.zeros(keras.tree.flatten(x)[0].shape[0], "float32")}
