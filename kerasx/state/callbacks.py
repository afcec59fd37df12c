"""The state of a run's callbacks: kerasx's, stock ones and the user's."""

import collections
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence

import keras

from kerasx import _variables
from kerasx._types import State
from kerasx.state.inventory import Stateful

# Beside the callbacks' states: what tells each from others of its class, and its variables.
ABOUT = "__about__"
_MOST_ITEMS = 20
_FREE_TO_CHANGE = ("verbose", "filepath", "save_path")
_STOCK_STATE = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
}


class Resumable:
    """What a kerasx callback adds to `get_state` and `set_state`.

    One that bears on neither weights nor stopping sets `_only_watches`, and may then be added to
    a resumed run or dropped from it.
    """

    _only_watches = False
    _added: Sequence[keras.Variable] = ()

    def _identity(self) -> Iterable[str]:
        """What must be the same, beyond its class, for a saved state to fit."""
        return [""]


def _stock_attributes(callback: object) -> tuple[str, ...]:
    return next((names for cls, names in _STOCK_STATE.items() if isinstance(callback, cls)), ())


def can_keep(callback: object) -> bool:
    return isinstance(callback, Stateful) or bool(_stock_attributes(callback))


class CallbackStates:
    """The callbacks that bear on the result, as one part of the inventory.

    A saved state goes to the callback of its class whose settings are most like those that were
    saved with it, wherever that stands in the list.
    """

    def __init__(self, callbacks: Iterable[keras.callbacks.Callback]) -> None:
        self._callbacks: dict[str, keras.callbacks.Callback] = {}
        seen = collections.Counter[str]()
        for callback in callbacks:
            if can_keep(callback) and not (
                isinstance(callback, Resumable) and callback._only_watches
            ):
                name = type(callback).__name__
                name = f"keras.{name}" if type(callback).__module__.startswith("keras.") else name
                seen[name] += 1
                self._callbacks[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self._settings = {label: dict(_settings(c)) for label, c in self._callbacks.items()}

    def identity(self) -> list[str]:
        return sorted(
            label + detail
            for label, callback in self._callbacks.items()
            for detail in (callback._identity() if isinstance(callback, Resumable) else [""])
        )

    def get_state(self) -> State:
        states: State = {ABOUT: {}}
        for label, callback in self._callbacks.items():
            stock = {name: getattr(callback, name) for name in _stock_attributes(callback)}
            states[label] = callback.get_state() if isinstance(callback, Stateful) else stock
            variables = list(callback._added) if isinstance(callback, Resumable) else []
            states[ABOUT][label] = {"settings": self._settings[label], "variables": variables}
        return states

    def set_state(self, states: State) -> None:
        for label, saved, about in self._match(states):
            callback = self._callbacks[label]
            if "variables" in about and isinstance(callback, Resumable):
                _variables.assign(callback._added, about["variables"])
            if isinstance(callback, Stateful):
                callback.set_state(states[saved])
            else:
                vars(callback).update(states[saved])

    def changes(self, states: State) -> Iterator[tuple[str, str, str]]:
        """The name, old value and new value of each argument of kerasx's callbacks."""
        for label, _, about in self._match(states):
            callback, now = self._callbacks[label], self._settings[label]
            for name, before in about.get("settings", {}).items():
                compared = name not in _FREE_TO_CHANGE and before[0] != "<"
                if compared and isinstance(callback, Resumable):
                    yield f"{label} {name}", before, now.get(name, before)

    def _match(self, states: State) -> Iterator[tuple[str, str, State]]:
        """Each callback's label, that of its saved state, and what is known about that."""
        about = collections.defaultdict[str, State](dict, states.get(ABOUT, {}))

        def likeness(pair: tuple[str, str]) -> int:
            now, saved = self._settings[pair[0]], about[pair[1]].get("settings", {})
            return len(now.items() & saved.items())

        pairs = [(a, b) for a in self._callbacks for b in states if a.split()[0] == b.split()[0]]
        while pairs:
            label, saved = max(pairs, key=likeness)
            pairs = [(a, b) for a, b in pairs if a != label and b != saved]
            yield label, saved, about[saved]


def _settings(callback: keras.callbacks.Callback) -> Iterator[tuple[str, str]]:
    """The constructor's arguments, as far as they are kept under their names and can be told."""
    classes = type(callback).__mro__[:-1]
    arguments = {name for cls in classes for name in inspect.signature(cls).parameters}
    for name, value in vars(callback).items():
        if name in arguments and (text := _describe(value)):
            yield name, text


def _describe(value: object) -> str:
    """A number or text as it is written. What only its name tells apart is in angle brackets."""
    if isinstance(value, int | float | str | os.PathLike):
        return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if isinstance(value, list | tuple):
        return f"<{', '.join(map(_describe, value[:_MOST_ITEMS]))}>"
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return f"<{name}>" if isinstance(name, str) else ""
