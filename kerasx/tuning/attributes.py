"""Keeps the attributes of the user's callbacks while their trial waits, or refuses them."""

import collections
import dis
import functools
import inspect
from typing import Any

import keras
import numpy as np

from kerasx._keras.models import all_layers
from kerasx._util import _checks, _optimizers, _walk
from kerasx._util._types import Logs, State
from kerasx.loop import order
from kerasx.loop.callback import Callback
from kerasx.tuning.fingerprints import SCALARS, fingerprint

_CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, set, collections.deque)}


class KeepsAttributes(Callback):
    """Has `Resume` keep the plain data in the user's callbacks that define no `get_state`.

    Any other attribute must stay as `on_train_begin` left it, since a new callback takes over after
    each wait. `unused` are callbacks that were made in the same way. An object that those hold too
    is shared by all trials, and so is no state of this one.
    """

    _only_watches = _keeps_stock_order = True

    def __init__(self, callbacks: order.Callbacks, unused: order.Callbacks) -> None:
        super().__init__()
        self._unused = unused
        self._holders = [c for c in callbacks if order.is_users(c) and not _defines_state(c)]
        self._first: list[State] = []

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        model = self.model
        others = [*all_layers(model), *model.variables, *model.metrics, *self._run.callbacks]
        others += [*_optimizers.all_optimizers(model), *self._unused]
        others += [variable for c in self._holders for variable in getattr(c, "_added", ())]
        self._shared = {id(thing): thing for thing in others}
        fingerprint([_own(callback) for callback in self._unused], self._shared, model)
        self._first = [
            {name: self._fingerprint(value) for name, value in _own(holder).items()}
            for holder in self._holders
        ]

    def get_state(self) -> State:
        pairs = zip(self._holders, self._first, strict=False)
        return {"attributes": [self._attributes(*pair) for pair in pairs]}

    def set_state(self, state: State) -> None:
        for holder, saved in zip(self._holders, state["attributes"], strict=False):
            for name, packed in saved.items():
                old, value = vars(holder).get(name), _unpacked(packed)
                if isinstance(old, dict) and isinstance(value, dict):
                    old.clear()  # In place, to keep its class and its default.
                    old.update(value)
                else:
                    vars(holder)[name] = value

    def _attributes(self, holder: keras.callbacks.Callback, first: State) -> State:
        found = {}
        for name, value in _own(holder).items():
            if id(value) in self._shared and first.get(name) == self._fingerprint(value):
                continue
            try:
                found[name] = _packed(value)
            except TypeError:
                if first.get(name) != self._fingerprint(value):
                    rule = (
                        "able to outlast a trial's wait, but "
                        f"`{type(holder).__name__}.{name}` changes in training and is not plain "
                        "data. Give the callback `get_state` and `set_state`"
                    )
                    _checks.refuse("callbacks", rule, holder)
        return found

    def _fingerprint(self, value: Any) -> Any:
        return fingerprint(value, dict(self._shared), self.model)

    def _details(self) -> State:
        return {}


def _defines_state(callback: keras.callbacks.Callback) -> bool:
    method = getattr(callback, "get_state", None)
    return method is not None and _walk.is_users(method)


def _own(callback: keras.callbacks.Callback) -> State:
    """Its attributes, without those of its Keras and kerasx base classes, which `Resume` knows."""
    inherited = _set_by_bases(type(callback).__mro__)
    return {name: value for name, value in vars(callback).items() if name not in inherited}


@functools.lru_cache(64)
def _set_by_bases(classes: tuple[type, ...]) -> set[str]:
    bases = [base for base in classes if base.__module__.startswith(("keras.", "kerasx."))]
    methods = [x for base in bases for x in vars(base).values() if inspect.isfunction(x)]
    steps = [step for method in methods for step in dis.get_instructions(inspect.unwrap(method))]
    # The hooks that `LambdaCallback` sets are the user's.
    return {step.argval for step in steps if step.opname == "STORE_ATTR"} - set(order.HOOKS)


def _packed(value: Any) -> Any:
    """`value` as a checkpoint can hold it, with each container as its kind and its items."""
    for name, kind in _CONTAINERS.items():
        if type(value) is kind or (kind is dict and isinstance(value, dict)):
            items: Any = value
            limit = [items.maxlen] if kind is collections.deque else []
            return [name, list(map(_packed, items.items() if kind is dict else items)), *limit]
    if isinstance(value, SCALARS) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return value
    raise TypeError(type(value))


def _unpacked(value: Any) -> Any:
    if isinstance(value, list):
        kind, items, *limit = value
        return _CONTAINERS[kind](map(_unpacked, items), *limit)
    return value.copy() if isinstance(value, np.ndarray) else value
