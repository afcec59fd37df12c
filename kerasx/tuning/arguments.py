"""The arguments of `fit` for a search: unread data and new callbacks for each call."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from kerasx._util import _checks, _variables
from kerasx._util._types import Arguments, Data
from kerasx.callbacks import Resume, TimeLimit
from kerasx.data import sources
from kerasx.data.randomness import held_by
from kerasx.ensemble.member_callbacks import check_own_files
from kerasx.ensemble.members import call_factory
from kerasx.loop import order
from kerasx.loop.arguments import DEFAULTS, FitArguments

_DATA = "x", "validation_data"


class TrialArguments:
    """Checks the arguments that `tune` passes on to `fit`, and makes them anew for each call.

    Attributes:
        given: The arguments as the user gave them.
        unused_callbacks: Callbacks like the first trial's, which no `fit` gets.
    """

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
        check_own_files([first, second][:trials], "trial", ["log_dir"])
        self.unused_callbacks = first

    def with_data(self, model: keras.Model, names: Sequence[str] = _DATA) -> FitArguments:
        """The arguments, with data that nothing has read under each of `names`."""
        return FitArguments(self.given | {n: _unread(n, self.given[n], model) for n in names})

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
