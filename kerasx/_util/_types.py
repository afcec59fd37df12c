"""Type aliases, mostly for values whose type differs between Keras's backends."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras

T = TypeVar("T")
Tensor: TypeAlias = Any  # The backend's, or a Python number where that will do.
Nested: TypeAlias = Any  # Tensors or arrays, in any lists, tuples and dicts.
Data: TypeAlias = Any  # Arrays, or any dataset that `fit` takes.
Arguments: TypeAlias = dict[str, Any]
Context: TypeAlias = AbstractContextManager[Any]
Function: TypeAlias = Callable[..., Any]
Logs: TypeAlias = dict[str, Any] | None
State: TypeAlias = dict[str, Any]  # Numbers, text, arrays and variables, in lists and dicts.
Variables: TypeAlias = Sequence[keras.Variable]


class Part(NamedTuple):
    """A getter and a setter, for a piece of state that has no object of its own."""

    get_state: Callable[[], Nested]
    set_state: Callable[[Any], object]
