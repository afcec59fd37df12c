"""The arguments of `fit` for a search: unread data and new callbacks for each call."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._util import _checks, _variables
from kerasx._util._types import Arguments, Data, State
from kerasx.callbacks import Resume, TimeLimit
from kerasx.data import sources
from kerasx.data.randomness import held_by
from kerasx.ensemble.member_callbacks import check_own_files
from kerasx.ensemble.members import call_factory
from kerasx.loop import order
from kerasx.loop.arguments import DEFAULTS, FitArguments
from kerasx.loop.callback import Callback
from kerasx.runs.callbacks import can_keep

_DATA = "x", "validation_data"
_SCALARS = type(None), bool, int, float, str, np.number, np.bool_


class TrialArguments:
    """Checks the arguments that `tune` passes on to `fit`, and makes them anew for each call."""

    def __init__(self, given: Arguments, trials: int) -> None:
        self.given = FitArguments(given)
        if unknown := sorted(given.keys() - DEFAULTS.keys()):
            raise TypeError(f"Neither `tune` nor `fit` has an argument `{unknown[0]}`.")
        _checks.integer("epochs", self.given["epochs"], at_least=self.given["initial_epoch"] + 1)
        for name in _DATA:
            _check_repeatable(name, self.given[name], self.given["validation_steps"])
        first, second = self.callbacks(0), self.callbacks(min(1, trials - 1))
        if _variables.overlap(first, second):
            _checks.refuse("callbacks", "functions that make new callbacks on each call", first)
        for callback in first:
            if isinstance(callback, Resume | TimeLimit | keras.callbacks.BackupAndRestore):
                rule = "free of those that save or pause a run: give `tune` a `directory` instead"
                _checks.refuse("callbacks", rule, callback)
        check_own_files([first, second][:trials], "trial")

    def with_data(self, model: keras.Model) -> FitArguments:
        """The arguments, with data that nothing has read."""
        return FitArguments(self.given | {n: _unread(n, self.given[n], model) for n in _DATA})

    def callbacks(self, index: int) -> order.Callbacks:
        made = []
        for entry in keras.tree.flatten(self.given["callbacks"] or []):
            if isinstance(entry, keras.callbacks.Callback):
                made.append(_copied("callbacks", entry))
            elif callable(entry):
                made.append(call_factory(entry, index) or [])
            else:
                made.append(entry)
        if not all(isinstance(c, keras.callbacks.Callback) for c in order.flatten(made)):
            rule = "callbacks, or functions that return callbacks"
            _checks.refuse("callbacks", rule, self.given["callbacks"])
        return order.flatten(made)


class KeepsAttributes(Callback):
    """Has `Resume` keep the plain attributes of the user's callbacks that have no `get_state`."""

    _only_watches = _keeps_stock_order = True

    def __init__(self, holders: Sequence[keras.callbacks.Callback]) -> None:
        super().__init__()
        # What a new callback holds already is a setting, or is shared with the other trials.
        self._holders = [
            (holder, {"params", *(name for name, x in vars(holder).items() if _has_content(x))})
            for holder in holders
            if order.is_users(holder) and not can_keep(holder)
        ]

    def get_state(self) -> State:
        return {
            "attributes": [
                {n: x for n, x in vars(holder).items() if n not in given and _is_plain(x)}
                for holder, given in self._holders
            ]
        }

    def set_state(self, state: State) -> None:
        for (holder, given), saved in zip(self._holders, state["attributes"], strict=False):
            vars(holder).update({name: saved[name] for name in saved.keys() - given})

    def _details(self) -> State:
        return {}


def _has_content(value: Any) -> bool:
    return not isinstance(value, _SCALARS) and not (isinstance(value, list | dict) and not value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(x) for key, x in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, _SCALARS)


def _check_repeatable(name: str, data: Data, validation_steps: int | None) -> None:
    if data is None or _is_function(data):
        return
    source, reads_a_part = sources.of_data(data), name == "x" or validation_steps
    is_shuffled = isinstance(source, sources.Pipeline) and source.has_moved_on(1)
    if isinstance(data, Iterator) or (is_shuffled and reads_a_part):
        rule = (
            "a function that makes the data, since an iterator or a shuffled `tf.data` pipeline "
            "cannot give each trial the same batches"
        )
        _checks.refuse(name, rule, data)


def _is_function(data: Data) -> bool:
    return callable(data) and not hasattr(data, "__getitem__")


def _unread(name: str, data: Data, model: keras.Model) -> Data:
    if _is_function(data):
        return data()
    changes = sources.is_loader(data) and (sources.has_hooks(data) or held_by(name, data, model))
    return _copied(name, data) if changes else data


def _copied(name: str, value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        _checks.refuse(name, f"made by a function, since it cannot be copied ({error})", value)
