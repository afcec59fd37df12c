"""A constructor call that was read from text, and is made only when asked."""

import dataclasses
import inspect
import os
from typing import Any, Self

import keras

from kerasx._util._secrets import hidden
from kerasx.flags._names import STOCK_CALLBACKS

_PATHS = ("backup_dir", "filename", "filepath", "log_dir")


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """A class and its arguments: literals, other calls, and lists and dicts of them."""

    cls: type
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __repr__(self) -> str:
        keywords = [f"{name}={value!r}" for name, value in self.kwargs.items()]
        return hidden(f"{self.cls.__name__}({', '.join([*map(repr, self.args), *keywords])})")

    def with_rate(self, learning_rate: Any) -> Self:
        """Returns this call of an optimizer with a learning rate for the innermost one."""
        bound = inspect.signature(self.cls).bind(*self.args, **self.kwargs)
        for name, value in bound.arguments.items():
            if isinstance(value, Call) and issubclass(value.cls, keras.Optimizer):
                bound.arguments[name] = value.with_rate(learning_rate)
                return type(self)(self.cls, bound.args, bound.kwargs)
        if "learning_rate" in bound.arguments:
            raise ValueError(
                f"The learning rate is given twice: in {self!r} and as "
                f"learning_rate={learning_rate!r}. Leave it out of the optimizer."
            )
        return type(self)(self.cls, self.args, {**self.kwargs, "learning_rate": learning_rate})


def build(value: Any) -> Any:
    """Returns a copy of `value` in which every call has been made."""
    if isinstance(value, list | tuple):
        return type(value)(map(build, value))
    if isinstance(value, dict):
        return {key: build(item) for key, item in value.items()}
    if not isinstance(value, Call):
        return value
    args, kwargs = build(value.args), build(value.kwargs)
    try:
        if value.cls.__name__ in STOCK_CALLBACKS:
            args, kwargs = _with_home(value.cls, args, kwargs)
        return value.cls(*args, **kwargs)
    except (ValueError, TypeError, AttributeError) as error:  # stock classes raise all three
        raise ValueError(hidden(f"{value.cls.__name__}: {error}")) from None


def _with_home(cls: type, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Expands `~` in a stock callback's paths, which neither the shell nor Keras does."""
    bound = inspect.signature(cls).bind(*args, **kwargs)
    for name in _PATHS:
        if isinstance(bound.arguments.get(name), str):
            bound.arguments[name] = os.path.expanduser(bound.arguments[name])
    return bound.args, bound.kwargs
