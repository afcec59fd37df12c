"""What is lost when pandas data becomes arrays: the names of its columns, and which hold text."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from kerasx._util._types import Nested

PARTS = ("x", "y", "sample_weight")


class Frame(NamedTuple):
    """A description of a DataFrame or Series.

    Attributes:
        part: `"x"`, `"y"` or `"sample_weight"`.
        columns: The names of the columns. A Series has none, nor has a frame that numbers them.
        text: The names of the columns that hold text. For a Series of text, its own name.
    """

    part: str
    columns: list[str]
    text: list[Any]


def described(parts: Sequence[Nested]) -> dict[str, Frame]:
    """The pandas objects in `(x, y, sample_weight)`, by their places, such as `x['age']`."""
    found = {}
    for part, nested in zip(PARTS, parts, strict=False):
        for path, data in keras.tree.flatten_with_path(nested):
            if hasattr(data, "iloc"):
                place = part + "".join(f"[{key!r}]" for key in path)
                found[place] = Frame(part, _names(data), _text_columns(place, data))
    return found


def check_text(frames: Mapping[str, Frame], model: keras.Model) -> None:
    """Refuses text that `model` is known to have no use for."""
    if hasattr(model, "preprocess_samples"):  # A keras-hub task.
        return
    for place, frame in frames.items():
        if frame.text and not _may_read_text(model, frame.part):
            cure = (
                "Encode it, as with `pandas.get_dummies`, or give the model an input of strings."
                if frame.part == "x"
                else 'Number the classes from 0, as with `.astype("category").cat.codes`.'
            )
            where = "" if frame.text == [None] else f" in {frame.text}"
            raise ValueError(f"`{place}` must hold numbers, but has text{where}. {cure}")


def _may_read_text(model: keras.Model, part: str) -> bool:
    if part == "x":
        inputs = getattr(model, "inputs", None)
        return not inputs or any(tensor.dtype == "string" for tensor in inputs)
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return not all(isinstance(x, str) or _is_from_keras(x) for x in losses)


def _is_from_keras(loss: object) -> bool:
    return getattr(loss, "__module__", "").startswith("keras.")


def _names(data: Any) -> list[str]:
    names = list(data.columns) if data.ndim > 1 else []
    return [] if all(isinstance(x, numbers.Integral) for x in names) else list(map(str, names))


def _text_columns(place: str, data: Any) -> list[Any]:
    """Refuses a frame with both text and numbers, which no array can hold."""
    if data.ndim == 1:
        return [data.name] if _is_text(data) else []
    text = [name for name, column in data.items() if _is_text(column)]
    if 0 < len(text) < data.shape[1]:
        raise ValueError(
            f"`{place}` is read as one array, so it cannot mix text and numbers. It has text in "
            f"{text}. Encode that, as with `pandas.get_dummies`, or pass it as a separate input."
        )
    return text


def _is_text(column: Any) -> bool:
    return column.dtype.kind in "OSU" and any(isinstance(x, str | bytes) for x in column)
