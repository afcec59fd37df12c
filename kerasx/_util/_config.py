"""Configs and reprs, derived from a constructor's signature."""

import inspect
import os
from typing import Any, Self

import keras
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._util._secrets import hidden
from kerasx._util._types import T


def register(obj: T) -> T:
    """Registers a class or function with Keras as `kerasx>Name`, whichever file it is in."""
    return keras.saving.register_keras_serializable(package="kerasx")(obj)


class Configurable:
    """Adds `get_config`, `from_config` and a `repr` that looks like the constructor call.

    The class keeps each constructor argument in an attribute of the same name.
    """

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, serialized."""
        return {
            parameter.name: keras.saving.serialize_keras_object(
                os.fspath(value) if isinstance(value, os.PathLike) else value
            )
            for parameter, value in self._arguments(strict=True)
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Builds an instance from the result of `get_config`."""
        load = keras.saving.deserialize_keras_object
        return cls(**{name: load(value) for name, value in config.items()})

    def __repr__(self) -> str:
        shown = [
            f"{parameter.name}={describe(value)}"
            for parameter, value in self._arguments()
            if repr(value) != repr(parameter.default)
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _arguments(self, strict: bool = False) -> list[tuple[inspect.Parameter, Any]]:
        """The constructor's parameters and their values. With `strict`, a missing one raises."""
        parameters = list(inspect.signature(type(self).__init__).parameters.values())[1:]
        return [
            (parameter, getattr(self, parameter.name))
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and (strict or hasattr(self, parameter.name))
        ]


def describe(value: Any) -> str:
    """Returns `repr(value)`, but shows Keras's schedules, which have no `repr`, as calls."""
    if isinstance(value, list):
        return f"[{', '.join(map(describe, value))}]"
    if isinstance(value, LearningRateSchedule) and type(value).__module__.startswith("keras."):
        shown = [f"{name}={item!r}" for name, item in value.get_config().items() if name != "name"]
        return f"{type(value).__name__}({', '.join(shown)})"
    return hidden(repr(value))
