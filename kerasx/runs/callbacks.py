"""The state of a run's callbacks: kerasx's, stock ones and the user's.

A checkpoint holds each state under "callbacks", by class name and number. The entry "__about__"
there has each callback's settings, config and variables, and whether it stopped the run.
"""

import collections
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._keras.fit import counters, flush_summaries
from kerasx._util import _constants, _paths, _variables, _walk
from kerasx._util._secrets import hidden
from kerasx._util._types import Arguments, Function, State
from kerasx.runs import settings, stamps, stores
from kerasx.state.inventory import Stateful

# The key, beside the callbacks' states, for each one's settings and variables.
ABOUT = "__about__"
_MOST_ITEMS = 20
_PATHS = ("directory", "filepath", "log_dir")
_FREE_TO_CHANGE = (*_PATHS, "callbacks", "overwrite", "verbose")
_STOCK_STATE = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
}


class Resumable:
    """What a kerasx callback adds to `get_state` and `set_state`.

    One that bears on neither weights nor stopping sets `_only_watches`, and may then be added to
    a finished run or dropped from it, unless it `_changes_results` all the same. One whose state
    holds the weights once more sets `_takes_constants`: its `set_state` may then get a `LazyArray`
    in place of a large array. `_stored_as` is for a subclass that shares its base's saved state.
    """

    _stored_as = ""
    _only_watches = _changes_results = _takes_constants = False
    _added: Sequence[keras.Variable] = ()

    def _can_continue(self, changed: Collection[str], epoch: int) -> bool:
        """Whether a state from after `epoch` epochs still counts, though these arguments differ."""
        return not {"layer", "layer place", "optimizer"} & {*changed}

    def _details(self) -> Arguments:
        """For one that only watches, what must be the same for a finished run to be returned."""
        return _compared_arguments(self)

    def _nested_callbacks(self) -> Sequence[object]:
        """The callbacks that it runs itself, as those of an ensemble's members."""
        return ()

    def _forget_best(self) -> None:
        """Resets what depends on earlier monitored values. It is called after `set_state`."""

    def _clear_early_stop(self, reset_patience: bool) -> None:
        """Undoes its stop of the training. With `reset_patience`, its patience starts over too."""

    def _forget_snapshots(self) -> None:
        """Drops its copies of the optimizers' state, since a resumed run has changed those."""

    def _revise(self, state: State, revise: Function) -> bool:
        """Calls `revise` for the callbacks inside it. Returns whether a stop is undone."""
        return False


def _stock_attributes(callback: object) -> tuple[str, ...]:
    return next((names for cls, names in _STOCK_STATE.items() if isinstance(callback, cls)), ())


def can_keep(callback: object) -> bool:
    return isinstance(callback, Stateful) or bool(_stock_attributes(callback))


def others(callbacks: Iterable[object], stoppers: Sequence[object] = ()) -> dict[str, bool]:
    """The classes of the user's callbacks that keep no state, and whether one stopped the run."""
    found = collections.defaultdict[str, bool](bool)
    for callback in callbacks:
        is_users = _walk.is_users(callback) or isinstance(callback, keras.callbacks.LambdaCallback)
        if is_users and not can_keep(callback):
            found[type(callback).__name__] |= _variables.overlap([callback], stoppers)
    return dict(found)


def only_watches(callback: object) -> bool:
    return isinstance(callback, Resumable) and callback._only_watches


def _is_stateless(callback: Any) -> bool:
    return type(callback).get_state.__qualname__ == "Callback.get_state"


class CallbackStates:
    """The callbacks that bear on the result, as one part of the inventory.

    A saved state goes to the callback of its class whose settings are most like those that were
    saved with it, wherever that stands in the list.
    """

    def __init__(
        self,
        callbacks: Iterable[keras.callbacks.Callback],
        configs: Mapping[int, settings.Settings] | None = None,
        stoppers: list[object] | None = None,
    ) -> None:
        """`configs` is from `configs_of`. To `stoppers` a run adds the callbacks that stop it."""
        self._configs, self._stoppers = configs or {}, [] if stoppers is None else stoppers
        self._callbacks: dict[str, keras.callbacks.Callback] = {}
        seen = collections.Counter[str]()
        for callback in _variables.unique(callbacks):
            if can_keep(callback) and not (only_watches(callback) and _is_stateless(callback)):
                name = getattr(callback, "_stored_as", "") or type(callback).__name__
                name = f"keras.{name}" if type(callback).__module__.startswith("keras.") else name
                seen[name] += 1
                self._callbacks[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self._settings = {label: dict(_settings(c)) for label, c in self._callbacks.items()}

    def __iter__(self) -> Iterator[tuple[str, keras.callbacks.Callback]]:
        return iter(self._callbacks.items())

    def arguments(self) -> State:
        """The "settings" and "config" of each callback, by its label."""
        return {
            label: {"settings": self._settings[label], "config": self._configs.get(id(c), {})}
            | {"only_watches": only_watches(c)}
            for label, c in self._callbacks.items()
        }

    def get_state(self) -> State:
        states: State = {ABOUT: self.arguments()}
        for label, callback in self._callbacks.items():
            stock = {name: getattr(callback, name) for name in _stock_attributes(callback)}
            states[label] = callback.get_state() if isinstance(callback, Stateful) else stock
            variables = list(callback._added) if isinstance(callback, Resumable) else []
            states[ABOUT][label] |= {
                "variables": variables,
                "stopped": _variables.overlap([callback], self._stoppers),
            }
        return states

    def set_state(self, states: State) -> None:
        """Follows the marks that `Resume` has left for callbacks whose settings have changed."""
        for _, _, callback, state, about in self.match(states):
            if "variables" in about and isinstance(callback, Resumable):
                _variables.assign(callback._added, about["variables"])
            if _walk.is_users(callback) or not getattr(callback, "_takes_constants", False):
                state = _constants.loaded(state)
            if isinstance(callback, Stateful):
                callback.set_state(state)
            elif not (about.get("afresh") or _has_lost_its_file(callback, state)):
                vars(callback).update(state)
                if state.get("best_weights"):  # A scalar weight comes back as a plain number.
                    callback.best_weights = list(map(np.asarray, state["best_weights"]))
            if about.get("go_on"):
                _clear_early_stop(callback, about["go_on"] == "anew")
            elif about.get("stopped"):
                self._stoppers.append(callback)
            if about.get("afresh") and isinstance(callback, Resumable):
                callback._forget_best()

    def match(self, states: State) -> Iterator[tuple[str, str, Any, Any, State]]:
        """Each present and saved label, the callback, its state, and what is known about that."""
        about = states.setdefault(ABOUT, {})

        def likeness(pair: tuple[str, str]) -> int:
            now, saved = self._settings[pair[0]], about.get(pair[1], {}).get("settings", {})
            return len(now.items() & saved.items())

        pairs = [(a, b) for a in self._callbacks for b in states if a.split()[0] == b.split()[0]]
        while pairs:
            label, saved = max(pairs, key=likeness)
            pairs = [(a, b) for a, b in pairs if a != label and b != saved]
            yield label, saved, self._callbacks[label], states[saved], about.setdefault(saved, {})


class Counters:
    """The batches that stock callbacks have counted, as one part of the inventory."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        kinds = (keras.callbacks.ModelCheckpoint, keras.callbacks.TensorBoard)
        self._callbacks = {k.__name__: [c for c in callbacks if isinstance(c, k)] for k in kinds}
        self._state: State = {}

    def get_state(self) -> State:
        # A run that resumes from here will not write the pending summaries again.
        for board in self._callbacks["TensorBoard"]:
            flush_summaries(board)
        return {kind: list(map(counters, found)) for kind, found in self._callbacks.items()}

    def set_state(self, state: State) -> None:
        self._state = state
        self.set_again()

    def set_again(self) -> None:
        """Sets the restored counts. TensorBoard's `on_train_begin` comes later and resets them."""
        for kind, saved in self._state.items():
            for callback, own in zip(self._callbacks[kind], saved, strict=False):
                vars(callback).update({n: own[n] for n in own.keys() & vars(callback).keys()})


def _has_lost_its_file(callback: keras.callbacks.Callback, state: State) -> bool:
    """Whether a `ModelCheckpoint` would wait to beat a best model that is no longer on disk."""
    if not isinstance(callback, keras.callbacks.ModelCheckpoint) or not callback.save_best_only:
        return False
    path, best = os.fspath(callback.filepath), state["best"]
    has_saved = best is not None and np.isfinite(best) and best != callback.best
    if not has_saved or _paths.is_url(path):
        return False
    if any(stamps.read(each) is not None for each in stores.existing(path)):
        return False
    warnings.warn(
        f"The best model of this run is not at {path}. ModelCheckpoint starts anew.", stacklevel=2
    )
    return True


def _clear_early_stop(callback: keras.callbacks.Callback, reset_patience: bool) -> None:
    if isinstance(callback, Resumable):
        callback._clear_early_stop(reset_patience)
    elif isinstance(callback, keras.callbacks.EarlyStopping):
        callback.stopped_epoch, callback.wait = 0, 0 if reset_patience else callback.wait


def configs_of(
    callbacks: Iterable[keras.callbacks.Callback], model: keras.Model
) -> dict[int, settings.Settings]:
    """By `id`, the arguments of the callbacks and of those inside them, before any has begun."""
    found = {}
    for holder in (c for c in callbacks if can_keep(c) and not only_watches(c)):
        given = _compared_arguments(holder)
        if _stock_attributes(holder) and "mode" not in given:  # Older Keras keeps only its effect.
            given["mode"] = "max" if "greater" in repr(getattr(holder, "monitor_op", "")) else "min"
        if _stock_attributes(holder) and "min_delta" in given:
            given["min_delta"] = abs(given["min_delta"])  # Keras turns it around as it trains.
        found[id(holder)] = settings.described(given, model)
        if isinstance(holder, Resumable):
            found |= configs_of(keras.tree.flatten(vars(holder).get("callbacks")), model)
    return found


def _compared_arguments(callback: object) -> Arguments:
    return {n: x for n, x in _walk.arguments_of(callback).items() if n not in _FREE_TO_CHANGE}


def _settings(callback: keras.callbacks.Callback) -> Iterator[tuple[str, str]]:
    """The constructor's arguments, as far as they are kept under their names and can be told."""
    for name, value in _walk.arguments_of(callback).items():
        if text := _describe(value):
            yield name, text


def _describe(value: object) -> str:
    """A number or text as it is written. What only its name tells apart is in angle brackets."""
    if isinstance(value, int | float | str | os.PathLike):
        return hidden(repr(os.fspath(value) if isinstance(value, os.PathLike) else value))
    if isinstance(value, list | tuple):
        return f"<{', '.join(map(_describe, value[:_MOST_ITEMS]))}>"
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return f"<{name}>" if isinstance(name, str) else ""
