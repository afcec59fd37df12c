"""Exact resume."""

import contextlib
import itertools
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from kerasx import _checks, _files, _state
from kerasx._config import register
from kerasx._private import models
from kerasx.backends import backend
from kerasx.callbacks.resume_folder import Folder, encode
from kerasx.control import keeping
from kerasx.control.callback import Callback
from kerasx.control.conductor import Logs, Stage, end_epoch
from kerasx.control.run import close_abandoned

_MEMBER = "member-"


@register
class Resume(Callback):
    """Saves a run as it goes, so that running the same script again takes it up exactly.

    It keeps the weights, optimizers, random state, epoch, History, and the state of every
    callback in `fit` that is kerasx's, is Keras's EarlyStopping, ReduceLROnPlateau or
    ModelCheckpoint, or has `get_state()` and `set_state(state)`.

    On SIGTERM it raises `SystemExit(143)` before the next batch, or after saving if an epoch has
    just ended.

    Args:
        directory: The run's own folder, which all workers can read.
        callbacks: Further callbacks to run and keep. Those given to `fit` need not be repeated.
        every: Saves every so many epochs, and after the last.
        keep: How many saves to keep. With two or more, a damaged one is survived.
        verbose: 1 prints where a run is taken up, even if `fit` is silent.
    """

    _stage = Stage.LAST
    _only_watches = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        callbacks: Sequence[keras.callbacks.Callback] = (),
        *,
        every: int = 1,
        keep: int = 3,
        verbose: int = 0,
    ) -> None:
        super().__init__()
        self.directory = _files.local_path("directory", directory)
        self.callbacks = self._brings = keras.tree.flatten(callbacks)
        for callback in self.callbacks:
            if not isinstance(callback, keras.callbacks.Callback) or not keeping.can_keep(callback):
                _checks.refuse("callbacks", "callbacks with `get_state` and `set_state`", callback)
        self.every = _checks.integer("every", every, at_least=1)
        self.keep = _checks.integer("keep", keep, at_least=1)
        self.verbose = _checks.boolean("verbose", verbose)
        self._folder = Folder(self.directory)
        self._terminated = False

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._exit_if_terminated()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._exit_if_terminated()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        # Deferred twice, to come after whatever other deferred actions defer in their turn.
        self._run.defer(lambda: self._run.defer(lambda: self._end_epoch(epoch, logs or {})))

    def on_train_end(self, logs: Logs = None) -> None:
        self._exit_if_terminated()

    def _for_member(self, index: int) -> "Resume":
        """The callback for one member of an ensemble that is trained in sequence."""
        if self._folder.saves():
            raise ValueError(f"{self.directory} holds a run of `fit`, not of one member at a time.")
        directory = os.path.join(self.directory, f"{_MEMBER}{index}")
        return Resume(
            directory, self.callbacks, every=self.every, keep=self.keep, verbose=self.verbose
        )

    def _begin(self) -> None:
        run = self._run
        for other in run.callbacks:
            if isinstance(other, Resume | keras.callbacks.BackupAndRestore) and other is not self:
                raise ValueError(
                    f"Resume cannot share a `fit` with another {type(other).__name__}."
                )
        if (self._folder.path / f"{_MEMBER}0" / "kerasx.lock").exists():
            raise ValueError(f"{self.directory} holds a run of `fit_sequentially`, not of `fit`.")
        run.build()
        for name, optimizer in _state.optimizers_of(self.model).items():
            if name and not optimizer.built:
                raise ValueError(
                    f"Resume cannot restore the optimizer `{name}` until it is built. Call "
                    f"`{name}.build(variables)` before `fit`."
                )
        if run.is_chief:
            _files.check_writable("directory", os.path.join(self.directory, "kerasx.lock"))
            run.cleanup.enter_context(self._folder.locked())
        run.cleanup.enter_context(self._catching_sigterm())
        self._history: list[tuple[int, dict[str, Any]]] = []
        run.defer(self._restore)

    def _variables(self) -> dict[str, list[keras.Variable]]:
        return {
            "model": self.model.variables,
            "optimizers": _state.optimizer_variables(self.model),
            "global_seed": [models.global_seed_state()],
        }

    def _end_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        run, done = self._run, epoch + 1
        self._history.append((epoch, {name: _storable(value) for name, value in logs.items()}))
        ending = self.model.stop_training or done >= run.fit["epochs"] or self._terminated
        if run.is_chief and (ending or done % self.every == 0):
            state = {
                "epochs": done,
                "stopped": bool(self.model.stop_training),
                "identity": self._identity_now,
                "settings": self._settings,
                "variables": self._variables(),
                "callbacks": keeping.get_states(run.callbacks),
                "shuffles": run.fit.shuffles,
                "history": self._history,
            }
            self._folder.write(done, state, self.keep)
        self._exit_if_terminated()

    def _restore(self) -> None:
        run, model = self._run, self.model
        self._identity_now = keeping.identity(model, run.callbacks)
        self._settings = keeping.settings(model, run.callbacks, run.fit)
        state = self._folder.read_newest()
        found = backend.from_workers(model, state["epochs"] if state else 0)
        if len(set(found)) > 1:
            raise ValueError(
                f"The workers found saves of {found} epochs in {self.directory}. It must be one "
                "folder that all of them can read."
            )
        if state is None:
            self._variables()  # Makes the global seed at the moment when a resumed run would.
            return
        self._check_fits(state)
        for name, variables in self._variables().items():
            _state.assign(variables, state["variables"][name])
        keeping.set_states(run.callbacks, state["callbacks"])
        run.fit.shuffles = state["shuffles"]
        self._history = state["history"]
        self._replay_history()
        model.stop_training = state["stopped"]
        first = max(state["epochs"], run.fit["epochs"]) if state["stopped"] else state["epochs"]
        run.cleanup.enter_context(run.fit.starting_at(first))
        if self.verbose or run.fit["verbose"]:
            left = "" if first < run.fit["epochs"] else " Nothing is left to train."
            run.say(f"Resuming from {self.directory} after epoch {state['epochs']}.{left}")

    def _check_fits(self, state: dict[str, Any]) -> None:
        for part, now in self._identity_now.items():
            saved = state["identity"][part]
            if saved != now:
                raise ValueError(
                    f"{self.directory} holds a run with a different {part}: "
                    f"{_difference(part, saved, now)}. Use another folder."
                )
        if state["epochs"] < self._run.fit["initial_epoch"]:
            rule = f"at most the {state['epochs']} epochs saved in {self.directory}"
            _checks.refuse("initial_epoch", rule, self._run.fit["initial_epoch"])
        changed = [
            f"{name} was {before} and is {self._settings[name]}"
            for name, before in state["settings"].items()
            if self._settings.get(name, before) != before
        ]
        if changed:
            rate = any("learning_rate" in change for change in changed)
            warnings.warn(
                f"The run in {self.directory} goes on with other settings: {'; '.join(changed)}. "
                + "A float learning rate is part of the state, and is restored. " * rate
                + "For a new run, use another folder.",
                stacklevel=2,
            )

    def _replay_history(self) -> None:
        """Gives History, and a CSVLogger that has just emptied its file, the earlier epochs."""
        for callback in self._run.callbacks:
            is_csv = isinstance(callback, keras.callbacks.CSVLogger) and not callback.append
            if isinstance(callback, keras.callbacks.History):
                callback.history.clear()
            elif not is_csv:
                continue
            for epoch, logs in self._history:
                end_epoch(callback, epoch, dict(logs), self._run)

    @contextlib.contextmanager
    def _catching_sigterm(self) -> Iterator[None]:
        def note(number: int, frame: Any) -> None:
            # Only a note: Keras has bare `except` clauses that would swallow an exit raised here.
            self._terminated = True
            close_abandoned()
            if not self._run.is_open:
                signal.raise_signal(number)
            elif callable(previous):
                previous(number, frame)

        self._terminated = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)

    def _exit_if_terminated(self) -> None:
        if self._terminated:
            self._terminated = False
            raise SystemExit(128 + signal.SIGTERM)


def _storable(value: Any) -> Any:
    """A logged value as it can be saved. An odd one must not end a long run."""
    try:
        encode(value, None)
    except TypeError:
        return repr(value)
    return value


def _difference(part: str, saved: list[str], now: list[str]) -> str:
    if part == "set of callbacks":
        gone, new = (sorted(set(a) - set(b)) for a, b in ((saved, now), (now, saved)))
        return f"the folder alone has {gone}, and this run alone has {new}"
    pairs = itertools.zip_longest(saved, now, fillvalue="nothing")
    before, after = next(pair for pair in pairs if pair[0] != pair[1])
    return f"it has {before} where this one has {after}"
