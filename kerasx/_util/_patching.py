"""Temporary changes to objects and to context variables."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Generic

from kerasx._util._types import Context, Function, T

_ABSENT = object()


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes of one instance, and puts back what was there.

    It writes to `__dict__`, so Keras neither tracks nor saves the values.
    """
    own = vars(target)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value


def wrapped(target: Any, **arounds: Function) -> Context:
    """A context in which each named method of one instance runs `around(method, *arguments)`."""

    def wrap(method: Function, around: Function) -> Function:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(method, *args, **kwargs)

        return wrapper

    return patched(target, **{n: wrap(getattr(target, n), around) for n, around in arounds.items()})


class PerThread(threading.local, Generic[T]):
    """A `ContextVar` for use inside a step. A real one breaks the graph of `torch.compile`."""

    def __init__(self, default: T) -> None:
        self.value = default

    def get(self) -> T:
        return self.value

    def set(self, value: T) -> Any:
        before, self.value = self.value, value
        return before

    def reset(self, before: Any) -> None:
        self.value = before


@contextlib.contextmanager
def setting(variable: ContextVar[Any] | PerThread[Any], value: Any) -> Iterator[None]:
    """Sets a context variable, and resets it on leaving."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def together(contexts: Iterable[Context]) -> Iterator[None]:
    """Enters each of `contexts` in turn, and leaves them in reverse."""
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


_shared: dict[Hashable, tuple[int, contextlib.ExitStack]] = {}


@contextlib.contextmanager
def shared(key: Hashable, make: Callable[[], Context]) -> Iterator[None]:
    """Keeps one `make()` entered while anyone is inside with this `key`.

    Replicas take turns in threads of their own, so their contexts do not end in reverse order.
    """
    users, stack = _shared.get(key) or (0, contextlib.ExitStack())
    if not users:
        stack.enter_context(make())
    _shared[key] = users + 1, stack
    try:
        yield
    finally:
        if users := _shared.pop(key)[0] - 1:
            _shared[key] = users, stack
        else:
            stack.close()
