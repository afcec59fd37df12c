"""Exact resume."""

import functools
import inspect
import os
import warnings
from collections.abc import Sequence

import keras

from kerasx._keras.models import all_layers
from kerasx._keras.seeds import Seeded
from kerasx._util import _checks, _optimizers, _paths, _variables, _walk
from kerasx._util._config import register
from kerasx._util._secrets import hidden
from kerasx._util._types import Logs, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.callbacks import _finished
from kerasx.callbacks._progress import Progress
from kerasx.callbacks._revising import changed_settings, listed, revise, warn_of_changes
from kerasx.callbacks._saver import Plan, Saver
from kerasx.loop import order
from kerasx.loop.callback import Callback
from kerasx.loop.run import Run
from kerasx.runs import experiment, identity, migrations, owners, settings, shards
from kerasx.runs.callbacks import CallbackStates, can_keep, configs_of
from kerasx.runs.encoding import storable
from kerasx.runs.folder import MEMBER, Folder, choose_directory
from kerasx.state import optimizers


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
        every_steps: Also writes one after every so many batches, counted over all epochs,
            whatever `steps_per_execution` is.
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
        SystemExit: From `fit`, with code 143, when the process has received SIGTERM or SIGUSR1
            and the last finished step is in a checkpoint.
        OSError: From `fit`, if the disk or the store fails, and retries have not helped.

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

    _TRANSIENT = (*Callback._TRANSIENT, "_prepared", "_folder", "_progress", "_saver", "_saved")
    _stage = order.Stage.LAST
    _only_watches = True
    _prepared: Run | None = None
    _saved: State | None = None
    _validated: int | None = None  # A checksum of the weights that were last validated.
    _folder: Folder
    _progress: Progress
    _saver: Saver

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
        self._seeds: dict[str, int] = {}
        self._of_ensemble: State = {}

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._prepared is not None and _finished.validates_on_dataset(self._prepared):
            self._validated = _variables.fingerprint(self.model)

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._prepared is not None and self._prepared.started:
            self._saver.during_validation()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run.defer(lambda: self._end_epoch(epoch, logs or {}), order.Later.SAVE)

    def on_train_end(self, logs: Logs = None) -> None:
        self._folder.wait()
        self._saver.notice.has_finished = True

    @property
    def _shown(self) -> str:
        return hidden(self.directory)

    def _details(self) -> State:
        return {}

    def _keep_seeds(self, model: keras.Model, data: object) -> None:
        """Gives the model and the data the default seeds of the saved run, if there is one."""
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

    def _before_fit(self, run: Run) -> None:
        """Locks the folder, and sets the first epoch to the one after the newest save."""
        if (folder := Folder(self.directory)).has_members():
            raise ValueError(f"{self._shown} holds a run of `fit_sequentially`, not of `fit`.")
        for other in order.flatten(run.arguments["callbacks"]):
            if isinstance(other, Resume | keras.callbacks.BackupAndRestore) and other is not self:
                raise ValueError(
                    f"Resume cannot share a `fit` with another {type(other).__name__}."
                )
        periods = self.every_epochs, self.every_steps, self.every_seconds
        self._saver = Saver(run, folder, Plan(*periods, self.keep, self.background))
        run.cleanup.enter_context(self._saver.notice.listening())
        if run.is_chief:
            run.cleanup.enter_context(folder.store.locked())
        run.cleanup.push(self._saver.recorder.end)
        run.cleanup.callback(folder.wait)
        layers, loss = all_layers(run.model), getattr(run.model, "loss", None)
        code = [*layers, *keras.tree.flatten(loss), *(getattr(x, "function", 0) for x in layers)]
        if any(map(_walk.is_users, code)):
            run.cleanup.enter_context(backend.noticing_lost_randomness(run.model, _warn_of_noise))
        self._keep_seeds(run.model, run.arguments["x"])
        self._prepared, self._folder, run.is_resumable = run, folder, True
        run.cleanup.callback(self._let_go)
        saved = self._saved = folder.read_newest()
        self._former_defaults = bool(saved and saved["former_defaults"])
        if self._former_defaults:
            migrations.use_former_defaults([*run.given, *_optimizers.all_optimizers(run.model)])
        run.configs = configs_of(run.given, run.model)
        self._compared = experiment.details(run.model, run.arguments.complete(), run.given)
        self._compared |= settings.described(self._of_ensemble)
        epochs, batches = (saved["epochs"], saved["batches"]) if saved else (0, None)
        for unit, count in ("epochs", epochs), ("further batches", batches or 0):
            if len(set(found := run.workers.numbers(count))) > 1:
                raise ValueError(
                    f"The workers found saves of {found} {unit} in {self._shown}. It must be "
                    "one folder that all of them can read."
                )
        if saved:
            if epochs < run.arguments["initial_epoch"]:
                rule = f"at most the {epochs} epochs saved in {self._shown}"
                _checks.refuse("initial_epoch", rule, run.arguments["initial_epoch"])
            self._changes = revise(saved, run, self.reopen)
            run.epoch = max(epochs, run.arguments["epochs"]) if saved["stopped"] else epochs
            run.begun, run.must_restore = epochs + (batches is not None), True

    def _let_go(self) -> None:
        self.__dict__.update(_prepared=None, _folder=None, _progress=None, _saver=None, _saved=None)

    def _choose_owner(self, saved: State | None) -> None:
        """Makes the run in the folder the owner of the callbacks' files, in whichever process."""
        run, folder = self._run, self._folder
        if known := owners.Owner(*saved["owner"]) if saved else folder.new_run(self._settings):
            run.set_owner(known)
        else:
            run.before_writing = functools.cache(
                lambda: folder.note_new_run(run.owner(), self._settings)
            )

    def _first_state(self) -> settings.Settings:
        run, past = self._run, owners.past_of(self.model)
        place = _paths.real(self.directory)
        has_run_here = place in past.folders
        past.folders.add(place)
        return experiment.start(self.model, run.arguments.complete(), has_run_here, run.writers)

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._run.build()
        return ()

    def _check(self) -> None:
        run = self._run
        if self._prepared is not run:
            raise RuntimeError(
                "Resume chooses the epoch at which `fit` begins, so it cannot work in a loop of "
                "your own. In `fit`, list it in `callbacks` or keep it as an attribute of one."
            )
        shards.check(self.directory, self.model.weights)
        run.act_between_steps(self)
        self._progress = Progress(run, self._talks(), self._saver.notice.exit_if_received)
        run.journal = self._folder.store if run.is_chief else None
        run.save_now = self._saver.save_now
        run.inventory.save("global_seed", "shuffles")  # Makes the seed, in every run at this point.
        # A callback may yet compile the model anew, so this is compared with its like.
        self._first_identity = self._describe()
        saved = self._saved or {}
        if "first_identity" in saved and saved["identity"] != self._first_identity:
            self._check_same(saved, "first_identity")
        run.must_restore = False
        run.defer(self._restore)

    def _check_same(self, state: State, key: str) -> None:
        tied = migrations.lists_tied_weights_twice(state, self.model)
        if found := identity.difference(state[key], self._describe(), tied):
            raise ValueError(
                f"{self._shown} holds a run with a different {found}. Use another folder."
            )

    def _describe(self) -> dict[str, list[str]]:
        run = self._run
        return identity.identity(self.model, CallbackStates(run.callbacks), run.arguments["x"])

    def _talks(self) -> bool:
        return self._run.is_chief and bool(self.verbose or self._run.arguments["verbose"])

    def _begin_steps(self) -> None:
        self._progress.begin_epoch()

    def _between_steps(self) -> None:
        self._saver.between_steps()

    def _after_last_step(self) -> None:
        self._saver.make_standby()

    def _end_epoch(self, epoch: int, logs: State) -> None:
        self._run.history.append((epoch, storable(logs)))
        self._saver.end_epoch(epoch + 1)

    def _about(self) -> State:
        """What a checkpoint holds beside the inventory."""
        run, model = self._run, self.model
        return {
            "identity": self._describe(),
            "first_identity": self._first_identity,
            "settings": self._settings | settings.frozen(model),
            "trained": optimizers.get_trained(model),
            "last_epoch": run.arguments["epochs"],
            "start": self._start,
            "details": self._compared,
            "validated": self._validated,
            "owner": run.owner(),
            "seeds": self._seeds,
            "former_defaults": self._former_defaults,
        }

    def _restore(self) -> None:
        run, state, self._saved = self._run, self._saved, None
        self._start = self._first_state()
        self._validated = None
        if state is not None:
            optimizers.build_as(self.model, state.get("trained"))
            migrations.add_combining_layers(state, self.model)
        self._settings = settings.of_run(self.model, run.arguments.complete(), run.callbacks)
        self._choose_owner(state)
        if state is not None:
            self._check_same(state, "identity")
            self._restore_unless_refused(state)
            self._start = state["start"]
            if self._former_defaults:
                migrations.keep_former_accumulation(self.model, run.hooks)
            self.model.stop_training = state["stopped"]
            if self._talks():
                place = f" and {state['batches']} batches" if state["batches"] else ""
                left = "" if run.has_epochs_left else " Nothing is left to train."
                run.say(f"Resuming from {self._shown} after epoch {state['epochs']}{place}.{left}")
        else:
            self._saver.recorder.resume(None)
        self._saver.start(self._progress, self._about)
        if run.is_chief:  # Once no callback can refuse the run any more.
            run.defer(self._folder.claim, order.Later.SAVE)
            run.defer(lambda: self._saver.recorder.start(self._about()), order.Later.SAVE)

    def _restore_unless_refused(self, state: State) -> None:
        run = self._run
        changes = [*changed_settings(state, run, self._settings), *self._changes]
        if run.has_epochs_left:
            warn_of_changes(self._shown, changes)
            self._progress.restore(state)
            events = [("settings_changed", f"{listed(changes)}.")] * bool(changes)
            self._saver.recorder.resume(state, events)
            return
        changes += _finished.other_length(state, run)
        changes += settings.changes(state["start"] | state["details"], self._start | self._compared)
        _finished.refuse_changes(self._shown, state, changes)
        with _finished.checking_score(self._run, self._shown, state):
            self._progress.restore(state)


def _warn_of_noise(operations: list[str]) -> None:
    warnings.warn(
        f"The training step uses `tf.random` ({', '.join(operations)}), whose state cannot be "
        "saved, so a resumed run will not be exact. Use `keras.random` with a `SeedGenerator`.",
        stacklevel=2,
    )
