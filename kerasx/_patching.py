"""Temporary changes to objects that kerasx does not own."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from kerasx._types import Context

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


@contextlib.contextmanager
def together(contexts: Iterable[Context]) -> Iterator[None]:
    """Enters each of `contexts` in turn, and leaves them in reverse."""
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
