"""Exact resume."""

import functools
import inspect
import math
import os
import time
import warnings
from collections.abc import Sequence

import keras

from kerasx import _checks, _optimizers, _paths, _variables, _walk
from kerasx._config import register
from kerasx._keras.models import all_layers
from kerasx._patching import patched
from kerasx._secrets import hidden
from kerasx._seeds import Seeded
from kerasx._types import Logs, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.callbacks import _finished
from kerasx.callbacks._progress import Progress
from kerasx.callbacks._revising import changed_settings, revise, warn_of_changes
from kerasx.fitting import order, sigterm
from kerasx.fitting.call import Call
from kerasx.fitting.callback import Callback
from kerasx.reading import sources
from kerasx.state import experiment, identity, optimizers, owners, settings, shards, untracked
from kerasx.state.callbacks import CallbackStates, can_keep, configs_of
from kerasx.state.encoding import storable
from kerasx.state.folder import MEMBER, Folder, choose_directory

# What one worker may have noticed, and all must then act on.
_TERMINATED, _TIME_IS_UP = 1, 2


@register
class Resume(order.BringsCallbacks, Callback):
    """Writes checkpoints of a run, so that running the same script again continues it exactly.

    Pass it to `fit`. If `directory` holds a checkpoint, training continues from there, and ends
    with the same weights and History as a run that was never interrupted. A finished run trains no
    further unless you raise `epochs`, and is returned only to the experiment that it was. So give
    each experiment, trial or fold a folder of its own.

    A checkpoint holds the weights, the optimizers, the random generators, the position in the
    data, the History, and the state of the other callbacks: those of kerasx, Keras's
    `EarlyStopping`, `ReduceLROnPlateau` and `ModelCheckpoint`, and any that has `get_state()` and
    `set_state(state)`. If a setting such as the batch size has changed, a warning names it.

    Args:
        directory: The folder for this run's checkpoints: a path or an fsspec URL. All workers must
            be able to read it.
        callbacks: Further callbacks to run and to keep in the checkpoints. Those that you pass to
            `fit` need not be repeated here.
        every_epochs: Writes a checkpoint after every so many epochs, and after the last.
        every_steps: Also writes one after every so many batches, counted over all epochs. With
            `steps_per_execution`, it does so after the call that reaches the number.
        every_seconds: Also writes one whenever the last is so many seconds old.
        keep: How many checkpoints to keep. With two or more, a run survives a damaged one.
        background: Whether training continues while a checkpoint is written. That takes one copy
            of the state in the host's memory.
        verbose: With 1, it prints where a run is resumed even if `fit` is silent.
        reopen: Whether to continue a run that a callback, such as early stopping, has stopped.
            That callback's patience then starts again. By default such a run continues only if
            that callback's arguments have changed.

    Raises:
        ValueError: For a bad argument. From `fit`, if the folder holds a run of another model,
            optimizer or set of callbacks, or a finished run with other settings, seeds or data.
        SystemExit: From `fit`, with code 143, when the process has received SIGTERM and a last
            checkpoint is written.

    Examples:
        >>> def train(epochs):
        ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        ...     model.compile("adam", "mse")
        ...     resume = kerasx.callbacks.Resume("runs/first", verbose=1)
        ...     x = np.ones((8, 1))
        ...     return model.fit(x, x, epochs=epochs, callbacks=[resume], shuffle=False, verbose=0)
        >>> history = train(epochs=2)
        >>> history = train(epochs=3)  # trains only the third epoch
        Resuming from ...first after epoch 2.
        >>> history.epoch
        [0, 1, 2]
    """

    _TRANSIENT = (*Callback._TRANSIENT, "_call", "_folder", "_progress", "_saved", "_source")
    _stage = order.Stage.LAST
    _only_watches = True
    _call: Call | None = None
    _saved: State | None = None
    _validated: int | None = None  # A checksum of the weights that were last validated.
    _folder: Folder
    _progress: Progress
    _source: sources.Source

    def __init__(
        self,
        directory: str | os.PathLike[str],
        callbacks: Sequence[keras.callbacks.Callback] = (),
        *,
        every_epochs: int = 1,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int = 3,
        background: bool = True,
        verbose: int = 0,
        reopen: bool = False,
    ) -> None:
        super().__init__()
        self.directory = choose_directory(directory)
        self.callbacks = keras.tree.flatten(callbacks)
        for callback in self.callbacks:
            if not isinstance(callback, keras.callbacks.Callback) or not can_keep(callback):
                _checks.refuse("callbacks", "callbacks with `get_state` and `set_state`", callback)
        self.every_epochs = _checks.integer("every_epochs", every_epochs, at_least=1)
        if every_steps is not None:
            every_steps = _checks.integer("every_steps", every_steps, at_least=1)
        if every_seconds is not None:
            every_seconds = _checks.number("every_seconds", every_seconds, above=0)
        self.every_steps, self.every_seconds = every_steps, every_seconds
        self.keep = _checks.integer("keep", keep, at_least=1)
        self.background = _checks.boolean("background", background)
        self.verbose = _checks.boolean("verbose", verbose)
        self.reopen = _checks.boolean("reopen", reopen)
        self._sigterm = sigterm.Notice()
        self._seeds: dict[str, int] = {}
        self._of_ensemble: State = {}

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._call is not None and _finished.validates_on_dataset(self._call):
            self._validated = _variables.fingerprint(self.model)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run.defer(lambda: self._end_epoch(epoch, logs or {}), order.Later.SAVE)

    def on_train_end(self, logs: Logs = None) -> None:
        self._folder.wait()
        self._sigterm.exit_if_received()

    @property
    def _shown(self) -> str:
        return hidden(self.directory)

    def _details(self) -> State:
        return {}

    def _keep_seeds(self, model: keras.Model, data: object) -> None:
        """Has the model and the data take the default seeds of the saved run, if there is one."""
        holders = {"model": model, "data": data}
        seeded = {n: x for n, x in holders.items() if isinstance(x, Seeded) and x._has_default_seed}
        saved = Folder(self.directory).seeds() if seeded else {}
        for name, holder in seeded.items():
            holder._restore_seed(saved.get(name, holder.seed))
            self._seeds[name] = holder.seed

    def _period(self) -> int | None:
        return self.every_steps

    def _for_member(self, index: int, seed: int | None) -> "Resume":
        """The callback for one member of an ensemble that is trained in sequence."""
        if (folder := Folder(self.directory)).saves():
            raise ValueError(f"{self._shown} holds a run of `fit`, not of one member at a time.")
        same = {name: getattr(self, name) for name in inspect.signature(Resume).parameters}
        same["directory"] = folder.store.join(f"{MEMBER}{index}")
        made = Resume(**same)
        made._of_ensemble = {"the ensemble's seed": seed}  # The member's config does not show it.
        return made

    def _brought_callbacks(self) -> order.Callbacks:
        return self.callbacks

    def _before_fit(self, call: Call) -> None:
        """Takes the folder, and has `fit` begin after the newest save."""
        if (folder := Folder(self.directory)).has_members():
            raise ValueError(f"{self._shown} holds a run of `fit_sequentially`, not of `fit`.")
        for other in order.flatten(call["callbacks"]):
            if isinstance(other, Resume | keras.callbacks.BackupAndRestore) and other is not self:
                raise ValueError(
                    f"Resume cannot share a `fit` with another {type(other).__name__}."
                )
        call.cleanup.enter_context(self._sigterm.listening())
        if backend.workers(call.model).is_chief:
            call.cleanup.enter_context(folder.claimed())
        call.cleanup.callback(folder.wait)
        layers, loss = all_layers(call.model), getattr(call.model, "loss", None)
        code = [*layers, *keras.tree.flatten(loss), *(getattr(x, "function", 0) for x in layers)]
        if any(map(_walk.is_users, code)):
            call.cleanup.enter_context(backend.noticing_lost_randomness(call.model, _warn_of_noise))
        self._keep_seeds(call.model, call["x"])
        source = sources.of(call["x"], bool(call["shuffle"]))
        own = patched(self, _call=call, _folder=folder, _source=source, _progress=None, _saved=None)
        call.cleanup.enter_context(own)
        saved = self._saved = folder.read_newest()
        self._former_defaults = bool(saved and saved["former_defaults"])
        if self._former_defaults:
            use_former_defaults([*call.callbacks, *_optimizers.all_optimizers(call.model)])
        call.configs, call.data = configs_of(call.callbacks, call.model), source.data
        self._compared = experiment.details(call.model, call.complete(), call.callbacks)
        self._compared |= settings.described(self._of_ensemble)
        epochs, batches = (saved["epochs"], saved["batches"]) if saved else (0, None)
        for unit, count in ("epochs", epochs), ("further batches", batches or 0):
            if len(set(found := backend.workers(call.model).numbers(count))) > 1:
                raise ValueError(
                    f"The workers found saves of {found} {unit} in {self._shown}. It must be "
                    "one folder that all of them can read."
                )
        if saved:
            if epochs < call["initial_epoch"]:
                rule = f"at most the {epochs} epochs saved in {self._shown}"
                _checks.refuse("initial_epoch", rule, call["initial_epoch"])
            self._changes = revise(saved, call, self.reopen)
            call.epoch = max(epochs, call["epochs"]) if saved["stopped"] else epochs
            call.begun, call.must_restore = epochs + (batches is not None), True

    def _choose_owner(self, saved: State | None) -> None:
        """Has the run's files belong to the run in the folder, in whichever process."""
        call, folder = self._run.call, self._folder
        if known := owners.Owner(*saved["owner"]) if saved else folder.new_run(self._settings):
            call.set_owner(known)
        else:
            call.before_writing = functools.cache(
                lambda: folder.note_new_run(call.owner(), self._settings)
            )

    def _first_state(self) -> settings.Settings:
        run, past = self._run, owners.past_of(self.model)
        place = _paths.real(self.directory)
        has_run_here = place in past.folders
        past.folders.add(place)
        return experiment.start(self.model, run.call.complete(), has_run_here, run.writers)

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
        shards.check(self.directory, self.model.weights)
        self._progress = Progress(run, run.cursor(self), self._source, self._talks())
        self._progress.cursor.between.append(self._between_steps)
        self._progress.cursor.on_skip = self._sigterm.exit_if_received  # Nothing is unsaved yet.
        run.journal = self._folder.store if run.is_chief else None
        run.save_now = self._save_now
        run.inventory.save("global_seed", "shuffles")  # Makes the seed, in every run at this point.
        # A callback may yet compile the model anew, so this is compared with its like.
        self._first_identity = self._describe()
        saved = self._saved or {}
        if "first_identity" in saved and saved["identity"] != self._first_identity:
            self._check_same(saved, "first_identity")
        run.call.must_restore = False
        run.defer(self._restore)

    def _check_same(self, state: State, key: str) -> None:
        tied = "first_identity" not in state and len(state["model"]) == len(self.model.variables)
        if found := identity.difference(state[key], self._describe(), tied):
            raise ValueError(
                f"{self._shown} holds a run with a different {found}. Use another folder."
            )

    def _describe(self) -> dict[str, list[str]]:
        run = self._run
        return identity.identity(self.model, CallbackStates(run.callbacks), run.call["x"])

    def _talks(self) -> bool:
        return self._run.is_chief and bool(self.verbose or self._run.call["verbose"])

    def _between_steps(self) -> None:
        cursor = self._progress.cursor
        self._folder.raise_if_failed()
        terminated, is_due = self._poll()
        if terminated:
            self._save_now()
            self._sigterm.exit()
        if is_due and not cursor.is_at_end:  # Else the epoch's own save is about to come.
            self._save_in_epoch()

    def _end_epoch(self, epoch: int, logs: State) -> None:
        run, done, stopped = self._run, epoch + 1, bool(self.model.stop_training)
        run.history.append((epoch, storable(logs)))
        terminated, is_due = self._poll()
        if (
            terminated
            or is_due
            or stopped
            or done >= run.call["epochs"]
            or done % self.every_epochs == 0
        ):
            self._save({"epochs": done, "batches": None, "stopped": stopped})
        if terminated:
            self._wait()
            self._sigterm.exit()

    def _poll(self) -> tuple[bool, bool]:
        """Whether any worker has had SIGTERM, and whether a save is due by steps or time."""
        late = time.monotonic() - self._saved_at >= (self.every_seconds or math.inf)
        flags = self._run.agree(_TERMINATED * self._sigterm.received | _TIME_IS_UP * late)
        total, every = self._progress.cursor.total, self.every_steps
        by_steps = bool(every and total // every > self._saved_total // every)
        return bool(flags & _TERMINATED), by_steps or bool(flags & _TIME_IS_UP)

    def _save_now(self) -> None:
        self._save_in_epoch()
        self._wait()

    def _wait(self) -> None:
        self._folder.wait()
        self._run.agree(0)  # A worker that left early could take the chief with it.

    def _save_in_epoch(self) -> None:
        run, cursor = self._run, self._progress.cursor
        if cursor.total != self._saved_total:
            _ = self.model  # On JAX, brings the state back from the compiled step.
            for callback in run.joined:
                callback._check_before_saving()
            place = {"epochs": run.call.epoch, "batches": cursor.batches, "stopped": False}
            self._save(place | {"in_epoch": self._progress.in_epoch()})

    def _save(self, place: State) -> None:
        run, model = self._run, self.model
        place |= self._progress.of_other_workers()
        if run.is_chief:
            self._progress.warn_if_not_exact()
        if run.is_chief or any(map(_variables.is_spread, model.weights)):
            about: State = {"identity": self._describe(), "first_identity": self._first_identity}
            about |= {"settings": self._settings | settings.frozen(model)}
            about |= {"trained": optimizers.get_trained(model), "last_epoch": run.call["epochs"]}
            about |= {"start": self._start, "details": self._compared, "validated": self._validated}
            about |= {"owner": run.call.owner(), "seeds": self._seeds}
            about |= {"former_defaults": self._former_defaults}
            state, frozen = run.inventory.save() | about | place, model.non_trainable_weights
            self._folder.write(state, frozen, self.keep, self.background, run.workers)
        self._note_save()

    def _note_save(self) -> None:
        self._saved_total, self._saved_at = self._progress.cursor.total, time.monotonic()

    def _restore(self) -> None:
        run, state, self._saved = self._run, self._saved, None
        self._start = self._first_state()
        self._validated = None
        if state is not None:
            optimizers.build_as(self.model, state.get("trained"))
            untracked.fill_in(state, self.model)
        self._settings = settings.of_run(self.model, run.call.complete(), run.callbacks)
        self._choose_owner(state)
        if state is not None:
            self._check_same(state, "identity")
            self._restore_unless_refused(state)
            self._start = state["start"]
            self.model.stop_training = state["stopped"]
            if self._talks():
                place = f" and {state['batches']} batches" if state["batches"] else ""
                left = "" if run.call.has_epochs_left else " Nothing is left to train."
                run.say(f"Resuming from {self._shown} after epoch {state['epochs']}{place}.{left}")
        self._note_save()

    def _restore_unless_refused(self, state: State) -> None:
        call = self._run.call
        changes = [*changed_settings(state, call, self._settings), *self._changes]
        if call.has_epochs_left:
            warn_of_changes(self._shown, changes)
            self._progress.restore(state)
            return
        changes += _finished.other_length(state, call)
        changes += settings.changes(state["start"] | state["details"], self._start | self._compared)
        _finished.refuse_changes(self._shown, state, changes)
        with _finished.checking_score(self._run, self._shown, state):
            self._progress.restore(state)


def use_former_defaults(parts: Sequence[object]) -> None:
    """Has callbacks and optimizers do by default what they did when a stored run began."""
    for part in parts:
        getattr(part, "_use_former_defaults", lambda: None)()


def _warn_of_noise(operations: list[str]) -> None:
    warnings.warn(
        f"The training step uses `tf.random` ({', '.join(operations)}), whose state cannot be "
        "saved, so a resumed run will not be exact. Use `keras.random` with a `SeedGenerator`.",
        stacklevel=2,
    )
