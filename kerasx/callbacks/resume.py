"""Exact resume."""

import os
import warnings
from collections.abc import Sequence

import keras

from kerasx import _checks, _paths, _walk
from kerasx._config import register
from kerasx._keras.models import all_layers
from kerasx._patching import patched
from kerasx._types import Logs, Part, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.callbacks._revising import revise, warn_of_changes
from kerasx.fitting import order, sigterm
from kerasx.fitting.call import Call
from kerasx.fitting.callback import Callback
from kerasx.state import held, identity, optimizers, settings
from kerasx.state.callbacks import CallbackStates, can_keep, configs_of
from kerasx.state.folder import MEMBER, Folder, choose_directory, storable
from kerasx.state.inventory import by_path


@register
class Resume(order.BringsCallbacks, Callback):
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
        reopen: Whether to train on if a callback had stopped the run. The callback then has its
            patience anew. By default the run goes on only if that callback's settings differ.
    """

    _TRANSIENT = (*Callback._TRANSIENT, "_call", "_saved")
    _stage = order.Stage.LAST
    _only_watches = True
    _call: Call | None = None
    _saved: State | None = None

    def __init__(
        self,
        directory: str | os.PathLike[str],
        callbacks: Sequence[keras.callbacks.Callback] = (),
        *,
        every: int = 1,
        keep: int = 3,
        verbose: int = 0,
        reopen: bool = False,
    ) -> None:
        super().__init__()
        self.directory = choose_directory(directory)
        self.callbacks = keras.tree.flatten(callbacks)
        for callback in self.callbacks:
            if not isinstance(callback, keras.callbacks.Callback) or not can_keep(callback):
                _checks.refuse("callbacks", "callbacks with `get_state` and `set_state`", callback)
        self.every = _checks.integer("every", every, at_least=1)
        self.keep = _checks.integer("keep", keep, at_least=1)
        self.verbose = _checks.boolean("verbose", verbose)
        self.reopen = _checks.boolean("reopen", reopen)
        self._folder = Folder(self.directory)
        self._sigterm = sigterm.Notice()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._sigterm.exit_if_received()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._sigterm.exit_if_received()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run.defer(lambda: self._end_epoch(epoch, logs or {}), order.Later.SAVE)

    def on_train_end(self, logs: Logs = None) -> None:
        self._sigterm.exit_if_received()

    def _for_member(self, index: int) -> "Resume":
        """The callback for one member of an ensemble that is trained in sequence."""
        if self._folder.saves():
            raise ValueError(f"{self.directory} holds a run of `fit`, not of one member at a time.")
        directory = os.path.join(self.directory, f"{MEMBER}{index}")
        same = {name: getattr(self, name) for name in ("every", "keep", "verbose", "reopen")}
        return Resume(directory, self.callbacks, **same)

    def _brought_callbacks(self) -> order.Callbacks:
        return self.callbacks

    def _before_fit(self, call: Call) -> None:
        """Takes the folder, and has `fit` begin after the newest save."""
        if (self._folder.path / f"{MEMBER}0" / "kerasx.lock").exists():
            raise ValueError(f"{self.directory} holds a run of `fit_sequentially`, not of `fit`.")
        for other in order.flatten(call["callbacks"]):
            if isinstance(other, Resume | keras.callbacks.BackupAndRestore) and other is not self:
                raise ValueError(
                    f"Resume cannot share a `fit` with another {type(other).__name__}."
                )
        if backend.is_chief(call.model):
            _paths.check_writable("directory", os.path.join(self.directory, "kerasx.lock"))
            call.cleanup.enter_context(self._folder.locked())
        call.cleanup.enter_context(self._sigterm.listening())
        layers, loss = all_layers(call.model), getattr(call.model, "loss", None)
        code = [*layers, *keras.tree.flatten(loss), *(getattr(x, "function", 0) for x in layers)]
        if any(map(_walk.is_users, code)):
            call.cleanup.enter_context(backend.noticing_lost_randomness(call.model, _warn_of_noise))
        call.cleanup.enter_context(patched(self, _call=call, _saved=self._folder.read_newest()))
        call.configs = configs_of(call.callbacks)
        epochs = self._saved["epochs"] if self._saved else 0
        if len(set(found := backend.from_workers(call.model, epochs))) > 1:
            raise ValueError(
                f"The workers found saves of {found} epochs in {self.directory}. It must be one "
                "folder that all of them can read."
            )
        if self._saved:
            if epochs < call["initial_epoch"]:
                rule = f"at most the {epochs} epochs saved in {self.directory}"
                _checks.refuse("initial_epoch", rule, call["initial_epoch"])
            self._changes = revise(self._saved, call, self.reopen)
            call.epoch = max(epochs, call["epochs"]) if self._saved["stopped"] else epochs
            call.must_restore = True

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._run.build()
        return ()

    def _check(self) -> None:
        run = self._run
        if self._call is not run.call:
            raise RuntimeError(
                "Resume chooses the epoch at which `fit` begins, so it cannot work in a loop of "
                "your own. In `fit`, list it in `callbacks` or keep it as an attribute of one."
            )
        run.journal = self._folder.journal if run.is_chief else None
        run.inventory.parts["history"] = Part(run.history.copy, run.history.extend)
        run.inventory.parts["shuffles"] = Part(run.call.get_shuffles, run.call.set_shuffles)
        run.inventory.parts["generators"] = by_path(self._generators)
        run.inventory.save("global_seed", "shuffles")  # Makes the seed, in every run at this point.
        # A callback may yet compile the model anew, so this is compared with its like.
        self._first_identity = self._describe()
        saved = self._saved or {}
        if "first_identity" in saved and saved["identity"] != self._first_identity:
            self._check_same(saved, "first_identity")
        run.call.must_restore = False
        run.defer(self._restore)

    def _generators(self) -> dict[str, Part]:
        """Those of the data and of the user's callbacks."""
        run = self._run
        holders = {name: run.call[name] for name in ("x", "validation_data")}
        for callback in filter(order.is_users, run.callbacks):
            name = type(callback).__name__
            holders[f"{name} {sum(key.split()[0] == name for key in holders)}"] = callback
        found = [held.generators_in(name, holder, self.model) for name, holder in holders.items()]
        return {path: part for parts in found for path, part in parts.items()}

    def _check_same(self, state: State, key: str) -> None:
        tied = "first_identity" not in state and len(state["model"]) == len(self.model.variables)
        if found := identity.difference(state[key], self._describe(), tied):
            raise ValueError(
                f"{self.directory} holds a run with a different {found}. Use another folder."
            )

    def _describe(self) -> dict[str, list[str]]:
        return identity.identity(self.model, CallbackStates(self._run.callbacks))

    def _end_epoch(self, epoch: int, logs: State) -> None:
        run, done, stopped = self._run, epoch + 1, bool(self.model.stop_training)
        run.history.append((epoch, storable(logs)))
        ending = stopped or done >= run.call["epochs"] or self._sigterm.received
        if run.is_chief and (ending or done % self.every == 0):
            about: State = {"identity": self._describe(), "first_identity": self._first_identity}
            about |= {"settings": self._settings | settings.frozen(self.model)}
            about |= {
                "trained": optimizers.get_trained(self.model),
                "last_epoch": run.call["epochs"],
            }
            state = run.inventory.save() | about | {"epochs": done, "stopped": stopped}
            self._folder.write(done, state, self.keep)
        self._sigterm.exit_if_received()

    def _restore(self) -> None:
        run, state, self._saved = self._run, self._saved, None
        if state is not None:
            optimizers.build_as(self.model, state.get("trained"))
        self._settings = settings.of_run(self.model, run.call.complete(), run.callbacks)
        if state is None:
            return
        self._check_same(state, "identity")
        warn_of_changes(self.directory, state, run.call, self._settings, self._changes)
        run.inventory.restore(state)
        for callback in run.callbacks:
            if isinstance(callback, keras.callbacks.History):
                callback.history.clear()
                for epoch, logs in run.history:
                    callback.on_epoch_end(epoch, dict(logs))
        run.latest = run.history[-1] if run.history else run.latest
        self.model.stop_training = state["stopped"]
        if self.verbose or run.call["verbose"]:
            left = "" if run.call.epoch < run.call["epochs"] else " Nothing is left to train."
            run.say(f"Resuming from {self.directory} after epoch {state['epochs']}.{left}")


def _warn_of_noise(operations: list[str]) -> None:
    warnings.warn(
        f"The training step uses `tf.random` ({', '.join(operations)}), whose state cannot be "
        "saved, so a resumed run will not be exact. Use `keras.random` with a `SeedGenerator`.",
        stacklevel=2,
    )
