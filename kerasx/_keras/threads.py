"""Lets another thread save a run. Keras keeps its global seed and distribution for each thread."""

import contextvars
from collections.abc import Callable

from kerasx._keras.guard import module, read
from kerasx._util._types import Function

_FEATURE = "save while the loop waits for data"


def caller_like_this_thread() -> Function:
    """Returns `call(function)`, which lets a new thread run that with this thread's state."""
    holder = module("keras.src.backend.common.global_state", _FEATURE)
    state, context = (
        vars(read(holder, "GLOBAL_STATE_TRACKER", _FEATURE)),
        contextvars.copy_context(),
    )

    def call(function: Callable[[], object]) -> object:
        vars(holder.GLOBAL_STATE_TRACKER).update(state)
        return context.run(function)

    return call
