"""The arguments of a call of `fit`, `evaluate` or `predict`."""

import inspect
from typing import Any

import keras

from kerasx._util._types import Arguments, Function

DEFAULTS = {n: p.default for n, p in inspect.signature(keras.Model.fit).parameters.items()}


class FitArguments(dict[str, Any]):
    """Arguments by name. One that was not given reads as the default that it has in `fit`."""

    def __missing__(self, name: str) -> Any:
        return DEFAULTS.get(name)

    def complete(self) -> Arguments:
        """All arguments of `fit`, with `validation_split` turned into `validation_data`."""
        return with_split_made(DEFAULTS | self)

    @property
    def has_validation(self) -> bool:
        return self["validation_data"] is not None or bool(self["validation_split"])

    @property
    def validation_batch_size(self) -> int | None:
        size: int | None = self["validation_batch_size"] or self["batch_size"]
        return size

    def validates(self, epoch: int) -> bool:
        """Whether `validation_freq` includes `epoch`."""
        every = self["validation_freq"]
        return epoch + 1 in every if isinstance(every, list) else (epoch + 1) % every == 0


def named_arguments(method: Function, args: Any, kwargs: Arguments) -> Arguments:
    """The arguments of a call of one of `keras.Model`'s methods, all by name."""
    names = list(inspect.signature(method).bind(None, *args, **kwargs).arguments)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


def with_split_made(arguments: Arguments) -> Arguments:
    """The arguments of `fit`, with `validation_split` turned into `validation_data`."""
    if not arguments.get("validation_split") or arguments.get("validation_data") is not None:
        return arguments
    arrays = {name: arguments.get(name) for name in ("x", "y", "sample_weight")}
    size = keras.tree.flatten(arrays["x"])[0].shape[0]
    cut = int(size * (1 - arguments["validation_split"]))  # Where Keras cuts.

    def rows(part: slice) -> Arguments:
        return keras.tree.map_structure(lambda a: None if a is None else a[part], arrays)

    held_out = tuple(map(rows(slice(cut, None)).get, arrays))
    return arguments | rows(slice(cut)) | {"validation_split": 0.0, "validation_data": held_out}
