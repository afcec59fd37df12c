"""The config of a subclass that has written none: the arguments that it was made with."""

import inspect
from typing import Any

import keras

from kerasx._util._types import Arguments, T

_MORE = "*args"


class Recorded:
    """A constructor's arguments, hidden from Keras so that it tracks their layers only once."""

    def __init__(self, cls: type, args: Any, kwargs: Arguments) -> None:
        names = _positional(cls)
        more = {_MORE: list(args[len(names) :])} if len(args) > len(names) else {}
        self._arguments = dict(zip(names, args, strict=False)) | more | kwargs

    def config(self) -> Arguments:
        return {n: keras.saving.serialize_keras_object(v) for n, v in self._arguments.items()}


def made_from(cls: type[T], config: Arguments) -> T:
    values = {name: keras.saving.deserialize_keras_object(v) for name, v in config.items()}
    args = [*map(values.pop, _positional(cls)), *values.pop(_MORE)] if _MORE in values else []
    return cls(*args, **values)


def _positional(cls: type) -> list[str]:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    return [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
