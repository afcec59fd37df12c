"""The inputs that a model takes, in the form that `export` asks for."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasx._util._types import Nested


def most_exact(candidates: Sequence[Nested]) -> Nested:
    """Picks the inputs with the fewest axes of unknown size. Candidates of None are ignored."""

    def open_axes(specs: Nested) -> int:
        return sum(spec.shape.count(None) for spec in keras.tree.flatten(specs))

    known = [specs for specs in candidates if specs is not None]
    # Declared inputs have names, and their dtypes are no guess.
    declared = [specs for specs in known if keras.tree.flatten(specs)[0].name]
    return min(declared or known, key=open_axes, default=None)


def inputs_of(model: keras.Model) -> Nested:
    """An `InputSpec` for each input, nested as the model takes them, or None if unknown."""
    if hasattr(model, "inputs"):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        return keras.tree.map_structure(lambda x: _spec(x.shape, x.dtype, x.name), inputs)
    # Of a subclassed model Keras keeps only shapes, and so does a saved file.
    return _specs((model.get_build_config() or {}).get("input_shape"), model.input_dtype)


def _specs(shapes: Nested, dtype: str) -> Nested:
    if shapes is None:
        return None
    if isinstance(shapes, dict):
        return {name: _specs(shape, dtype) for name, shape in shapes.items()}
    if all(isinstance(size, int | None) for size in shapes):
        return _spec(shapes, dtype)
    return [_specs(shape, dtype) for shape in shapes]  # a list, though `fit` may have made a tuple


def _spec(shape: Any, dtype: str, name: str | None = None) -> keras.InputSpec:
    return keras.InputSpec(dtype, (None, *shape[1:]), name=name)
