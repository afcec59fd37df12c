"""Examples, labels and logits that are one array, or a dict or list of them."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasx._util._types import Nested, Tensor
from kerasx._util._variables import as_array


def logits(outputs: Nested) -> list[Tensor]:
    """A discriminator's outputs as a flat list, or only their entry "logits" if there is one."""
    named = isinstance(outputs, Mapping) and "logits" in outputs
    return keras.tree.flatten(outputs["logits"] if named else outputs)


def in_plain_dicts(value: Nested) -> Nested:
    """Keras takes an `OrderedDict` in its own order, and a network's dict in that of its keys."""
    if isinstance(value, Mapping):
        return {key: in_plain_dicts(item) for key, item in value.items()}
    return type(value)(map(in_plain_dicts, value)) if type(value) in (list, tuple) else value


def as_arrays(value: Any) -> Nested:
    """A dict or a tuple of arrays stays one. A list, as of labels, becomes an array."""
    if isinstance(value, Mapping):
        return {key: as_arrays(item) for key, item in value.items()}
    if isinstance(value, tuple) and value and all(getattr(item, "shape", ()) for item in value):
        return tuple(map(as_array, value))
    return as_array(value)


def count(arrays: Nested) -> int | None:
    """The number of examples, if all arrays have the same."""
    counts = {np.shape(array)[:1] for array in keras.tree.flatten(arrays)}
    return next(iter(counts.pop()), None) if len(counts) == 1 else None


def rows(arrays: Nested, which: Any) -> Nested:
    return None if arrays is None else keras.tree.map_structure(lambda x: x[which], arrays)


def shapes(examples: Nested) -> str:
    return str(keras.tree.map_structure(lambda x: _Shape(x.shape[1:]), examples))


def agree(a: Nested, b: Nested) -> bool:
    """Whether examples are nested and shaped alike. A list passes for a tuple."""
    left, right = (list(keras.tree.flatten_with_path(x)) for x in (a, b))
    return [path for path, _ in left] == [path for path, _ in right] and all(
        len(x.shape) == len(y.shape)
        and all(m == n or None in (m, n) for m, n in zip(x.shape[1:], y.shape[1:], strict=True))
        for (_, x), (_, y) in zip(left, right, strict=True)
    )


class _Shape:
    def __init__(self, sizes: Any) -> None:
        self._sizes = tuple(sizes)

    def __repr__(self) -> str:
        return repr(self._sizes)
