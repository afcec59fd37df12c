"""Keeps the attributes of the user's callbacks while their trial waits."""

import collections
import warnings
from typing import Any

import keras
import numpy as np

from kerasx._util._types import State
from kerasx.loop import order
from kerasx.loop.callback import Callback
from kerasx.runs.callbacks import can_keep

_SCALARS = type(None), bool, int, float, str, np.number, np.bool_
_CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, collections.deque)}
_SET_BY_KERAS = vars(keras.callbacks.Callback()).keys()


class KeepsAttributes(Callback):
    """Has `Resume` keep the plain data in the user's callbacks that have no `get_state`.

    `unused` are callbacks that were made in the same way. An object that those hold too is shared
    by all trials, and so is no state of this one.
    """

    _only_watches = _keeps_stock_order = True

    def __init__(self, callbacks: order.Callbacks, unused: order.Callbacks) -> None:
        super().__init__()
        held = [x for callback in unused for x in vars(callback).values()]
        self._shared = {id(x) for x in held if not isinstance(x, (*_SCALARS, tuple))}
        # Each with the attributes that it was made with.
        self._holders = [
            (c, dict(vars(c))) for c in callbacks if order.is_users(c) and not can_keep(c)
        ]

    def get_state(self) -> State:
        return {"attributes": [self._attributes(*pair) for pair in self._holders]}

    def set_state(self, state: State) -> None:
        for (holder, _), saved in zip(self._holders, state["attributes"], strict=False):
            for name, packed in saved.items():
                old, value = vars(holder).get(name), _unpacked(packed)
                if isinstance(old, dict | collections.deque) and isinstance(old, type(value)):
                    old.clear()  # In place, for a default or a limit of length.
                    old.update(value) if isinstance(old, dict) else old.extend(value)
                else:
                    vars(holder)[name] = value

    def _attributes(self, holder: keras.callbacks.Callback, first: State) -> State:
        found = {}
        for name, value in vars(holder).items():
            if name in _SET_BY_KERAS or id(value) in self._shared:
                continue
            try:
                found[name] = _packed(value)
            except TypeError:
                if value is not first.get(name) or isinstance(value, list | dict):
                    warnings.warn(
                        f"`tune` cannot keep `{type(holder).__name__}.{name}` while a trial waits. "
                        "If it is state, give the callback `get_state` and `set_state`.",
                        stacklevel=2,
                    )
        return found

    def _details(self) -> State:
        return {}


def _packed(value: Any) -> Any:
    """`value` as a checkpoint can hold it, with each container as its kind and its items."""
    for name, kind in _CONTAINERS.items():
        if type(value) is kind or (kind is dict and isinstance(value, dict)):
            items: Any = value
            return [name, list(map(_packed, items.items() if kind is dict else items))]
    if isinstance(value, _SCALARS) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    ):
        return value
    raise TypeError(type(value))


def _unpacked(value: Any) -> Any:
    if isinstance(value, list):
        kind, items = value
        return _CONTAINERS[kind](map(_unpacked, items))
    return value.copy() if isinstance(value, np.ndarray) else value
