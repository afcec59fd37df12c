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
from kerasx.callbacks import _finished, _origin, _refitting, _spans
from kerasx.callbacks._base_rates import BaseRates
from kerasx.callbacks._progress import Progress
from kerasx.callbacks._restoring import Restorer
from kerasx.callbacks._revising import changed_settings, listed, warn_of_changes
from kerasx.callbacks._saver import Plan, Saver
from kerasx.loop import order
from kerasx.loop.callback import Callback
from kerasx.loop.run import Run
from kerasx.runs import experiment, migrations, owners, settings, shards
from kerasx.runs.callbacks import can_keep, configs_of, others
from kerasx.runs.encoding import storable
from kerasx.runs.folder import MEMBER, Folder, choose_directory
from kerasx.runs.layout import Layouts


@register
class Resume(order.BringsCallbacks, Callback):
    """Writes checkpoints of a run, so that running the same script again continues it exactly.

    Pass it to `fit`. If `directory` holds a checkpoint, training continues from there, and ends
    with the same weights and History as a run that was never interrupted. It works on any Keras
    model. If the run has finished, `fit` restores it and trains nothing unless you raise `epochs`.
    Give each experiment, trial or fold a folder of its own.

    A checkpoint holds the weights, the optimizers, the random generators, the position in the
    data, the History, and the state of the other callbacks: those of kerasx, Keras's
    `EarlyStopping`, `ReduceLROnPlateau` and `ModelCheckpoint`, and any that has `get_state()` and
    `set_state(state)`.

    To change your mind about an unfinished run, edit the script and run it again. It goes on with
    the new learning rate, batch size, callbacks or frozen layers, and a warning names each change.

    The edge cases follow the example. `kerasx.data` tells how each kind of data is resumed, and
    `kerasx.runs` what holds for disks and object stores.

    Args:
        directory: The folder for this run's checkpoints: a path or an fsspec URL. All workers must
            be able to read it.
        callbacks: Further callbacks to run and to keep in the checkpoints. Those that you pass to
            `fit` need not be repeated here.
        every_epochs: Writes a checkpoint after every so many epochs, and after the last.
        every_steps: Also writes one after every so many batches, counted over all epochs,
            whatever `steps_per_execution` is. Batches that only accumulate gradients count too.
        every_seconds: Also writes one whenever the last is so many seconds old.
        keep: How many checkpoints to keep. With two or more, a run survives a damaged one.
        background: Whether training continues while a checkpoint is written. That takes one copy
            of the state in the host's memory. Training still waits if the next checkpoint is due
            before the last is complete, and a failed write raises its error at the next batch.
        verbose: With 1, it prints where a run is resumed even if `fit` is silent.
        reopen: Whether to continue a run that a callback, such as early stopping, has stopped.
            That callback's patience then starts again. By default such a run continues only if
            that callback is gone or has more patience, or if it is your own, has `get_state` and
            has other arguments.
        start_from: Another run's folder, or one of its checkpoints, from which to begin while
            `directory` has no checkpoint of its own. That run is only read, and may still be
            training. `fit` refuses a callback that would write inside its folder. For
            `fit_sequentially`, give the folder: a member that it has not reached starts anew.
        keep_every_epochs: Also writes a checkpoint after every so many epochs, which is never
            deleted, even if you later remove this argument.
        reset_optimizer: Whether an optimizer of another kind than the saved one may take over,
            with fresh state and bias correction. It keeps the count of updates, so its schedule
            goes on. One of the same kind is reset only when the run begins from `start_from`, so
            you can leave this in the script.

    Raises:
        ValueError: For a bad argument. From `fit`, if the folder holds a run with other weights or
            another kind of optimizer, a finished run with other settings, seeds or data, or a run
            whose weights were NaN or infinite at the end of its last epoch.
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

    **What else a checkpoint holds**

    - Every Keras or torch optimizer that the model holds, also one that it builds in `train_step`.
    - The state of stateful RNNs, variables that Keras does not track, and torch modules' buffers.
    - What `adapt` has learned, which replaces what the restarted script has adapted. A layer of
      yours with an `adapt` method is saved through its `save_own_variables` and `save_assets`.
    - The generators of Keras, Python, NumPy and the backend: the global ones, and those that your
      layers, losses, optimizers, callbacks and datasets hold.
    - A trainer's position in its plan, and an ensemble's progress.
    - Inside an epoch, the running metrics, the accumulated gradients, and the batch counts of
      `TensorBoard` and `ModelCheckpoint`.

    kerasx finds these by following attributes, containers of up to 1,000 items, and closures, six
    levels deep. It warns if something that it saved is no longer there. It misses what only a
    module's global name refers to, so keep that as an attribute of a layer. Frozen weights and
    other large arrays that do not change are stored only once.

    A callback's state may hold None, numbers, text, arrays and variables, in lists and in dicts
    with text keys. `set_state` is called after `on_train_begin`. A run that resumes inside an epoch
    calls `on_epoch_begin` again, and then `set_state` once more. You may reorder the callbacks:
    each gets the state of its class whose constructor arguments are most like its own, or else by
    their order. A `CSVLogger` with `append=True` drops the rows of repeated epochs, and keeps those
    of other runs.

    On TensorFlow, batches of varying length may round differently after a resume, since the first
    batch decides how the step is traced. The state of `tf.random` cannot be saved, and kerasx warns
    if a compiled step uses it.

    **Signals**

    - A step or a callback that is running ends first, though the callback's calls of `evaluate` and
      `predict` are cut short. A wait for data goes on for two seconds at most.
    - Validation ends after the present batch, unless the weights are sharded over processes. For
      that, `Resume` copies the state before each validation: to host memory, or with
      `background=False` to a temporary file.
    - If the `fit` has validation or a data loader, the checkpoint does not wait for a slow callback
      between two epochs. The resumed run calls it again.
    - Your own signal handler is still called. If it exits, the checkpoint is written first. The
      handlers and the folder's lock are released however `fit` ends.
    - If the process hangs, kerasx ends it with code 143 five seconds after the checkpoint, or ten
      on the chief of several workers.
    - On TensorFlow, a wait for data is not cut short in a `tf.data` pipeline that calls no Python,
      in any pipeline under a strategy, or in a `make_train_function` of your own.

    **Changes to the script**

    - A new float learning rate or schedule is multiplied by the reductions so far. The factor of a
      decay callback, such as `ExponentialDecay`, is no reduction: it goes with that callback.
    - A new or changed `LearningRateScheduler` acts from the next epoch. If you remove it, the
      optimizer's own rate applies again, times kerasx's reductions.
    - If you remove a callback of yours that set the rate, a rate between 0 and the optimizer's own
      stays, as a reduction. Any other is dropped, unless another callback of yours may have set it.
    - A callback starts fresh if its `layer` or `optimizer` changes. So does an average with another
      `every_steps`, or with a new `start_epoch` that is yet to come.
    - A weight that you freeze loses its optimizer state. A stateful RNN loses its state if the
      batch size changes.
    - If `gradient_accumulation_steps` changes within an update, the waiting gradients count as the
      same share of the next one. If you stop accumulating, they make an update of their own.
    - The count of updates never changes, so allow for it in a schedule with a fixed number of
      steps. `fit` raises an error if the rate would be 0 for the rest of the run.
    - Another global seed has no effect, and any `seed` that was left to its default is restored.
    - The members of an ensemble follow these rules, each by its own callbacks. Under
      `fit_sequentially`, those that have finished stay as they are. Other folds are refused.
    - A new layer without weights is refused if it changes the order in which Keras lists the layers
      with weights. That can happen in a functional model with several branches.
    - If a checkpoint holds NaN that `Rollback` has yet to undo, the optimizer and the callbacks
      cannot change. The error names the file to delete.

    To find changes, kerasx compares the configs of the layers, optimizers, schedules, losses and
    metrics, and the arguments of the callbacks and of `fit`. It compares arrays and
    `kerasx.data.batches` by a checksum, which above 67 million numbers covers evenly spaced parts.
    It compares other datasets by their length, batch size and seed, and a function by its name, its
    code and the numbers that it uses.

    **A finished run**

    If nothing is left to train, any such change is an error, which leaves the model as it was. So
    are fewer `epochs` than were trained, and a change in any of these:

    - the seed given to `keras.utils.set_random_seed`, and the layers' initializers and seeds;
    - the initial weights, if the model was built under that seed. A script with no seed may start
      from other weights, but must not draw another split of its data;
    - the arguments of any kerasx callback but `Resume` and `TimeLimit`;
    - the arguments of a dataset, loader or generator, and the examples or file names that it holds,
      in any order;
    - the restored model's score on a validation dataset, to one part in a thousand. That is not
      checked for a generator, or if two passes give different scores.

    Unless it shows in that score, kerasx cannot see a change in the code of your model, in a
    callback of yours without `get_state`, inside files, or behind `tf.data.Dataset.from_generator`.

    **Several workers**

    The chief writes the checkpoints, with each worker's random state and position in the data. The
    number of replicas or workers may change. If each worker reads data of its own, the run is then
    not exact, and kerasx warns. A signal to one worker ends all at the same step. But if only some
    get it while a validation batch stalls, the others end with an error. The chief writes the
    checkpoint first, unless its backend aborts the process, as JAX does.
    """

    _TRANSIENT = (*Callback._TRANSIENT, "_prepared", "_folder", "_progress", "_saver")
    _TRANSIENT += ("_restorer", "_rates", "_layout")
    _stage = order.Stage.LAST
    _only_watches = True
    _prepared: Run | None = None
    _restorer: Restorer | None = None
    _started_at: str | None = None  # The checkpoint of `start_from`, if this fit begins there.
    _member: tuple[int, list[str]] = (0, [])  # A member's index, and its ensemble's folders.
    _validated: int | None = None  # A checksum of the weights that were last validated.
    _folder: Folder
    _progress: Progress
    _saver: Saver
    _rates: BaseRates
    _layout: Layouts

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
        start_from: str | os.PathLike[str] | None = None,
        keep_every_epochs: int | None = None,
        reset_optimizer: bool = False,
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
        if start_from is not None:
            start_from = _origin.checked(start_from, self.directory)
        if keep_every_epochs is not None:
            keep_every_epochs = _checks.integer("keep_every_epochs", keep_every_epochs, at_least=1)
        self.start_from, self.keep_every_epochs = start_from, keep_every_epochs
        self.reset_optimizer = _checks.boolean("reset_optimizer", reset_optimizer)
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
        if seeded and self.start_from and not Folder(self.directory).saves():
            saved = _origin.seeds(self.start_from)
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
        if self.start_from is not None:
            has_begun = Folder(same["directory"]).saves()
            same["start_from"] = None if has_begun else _origin.of_member(self.start_from, index)
        made = Resume(**same)
        made._of_ensemble = {"the ensemble's seed": seed}  # The member's config does not show it.
        made._member = index, [self.directory]
        if made.start_from and self.start_from:
            made._member[1].append(self.start_from)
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
        periods = self.every_epochs, self.every_steps, self.every_seconds, self.keep_every_epochs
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
        saved = self._read(run)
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
                rule = f"at most the {epochs} epochs saved in {self._started_at or self._shown}"
                _checks.refuse("initial_epoch", rule, run.arguments["initial_epoch"])
            self._restorer = Restorer(run, saved, self._shown, self._started_at, self.reopen)
            run.epoch = max(epochs, run.arguments["epochs"]) if saved["stopped"] else epochs
            run.begun, run.must_restore = epochs + (batches is not None), True

    def _read(self, run: Run) -> State | None:
        """The folder's newest checkpoint, or else that of `start_from`."""
        saved, self._started_at = self._folder.read_newest(), None
        if saved is not None:
            every = self.keep_every_epochs
            due = [epochs for epochs in self._folder.whole_epochs() if every and not epochs % every]
            self._folder.milestones = sorted({*saved["milestones"], *due})
        elif self.start_from is not None:
            saved, self._started_at = _origin.read(self.start_from)
            _origin.refuse_writers(self.start_from, self.directory, saved, run.given)
        return saved

    def _let_go(self) -> None:
        self.__dict__.update(dict.fromkeys({*self._TRANSIENT} - {*Callback._TRANSIENT}))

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
        run.must_restore = False
        run.defer(self._restore)

    def _talks(self) -> bool:
        return self._run.is_chief and bool(self.verbose or self._run.arguments["verbose"])

    def _begin_steps(self) -> None:
        self._progress.begin_epoch()
        restorer, self._restorer = self._restorer, None
        if restorer is not None:
            restorer.begin_steps()

    def _between_steps(self) -> None:
        self._saver.between_steps()

    def _after_last_step(self) -> None:
        self._saver.make_standby()

    def _end_epoch(self, epoch: int, logs: State) -> None:
        self._run.history.append((epoch, storable(logs)))
        self._saver.end_epoch(epoch + 1)

    def _about(self, state: State) -> State:
        """What a checkpoint holds beside the inventory's `state`.

        - "identity": the weights' classes of layer, types and shapes, the order of parallel layers,
          and an ensemble's folds. A resumed run must match them.
        - "places": where the weights and the optimizers' averages are among the arrays.
        - "slots": a `runs.optimizers.Saved` for each optimizer and wrapper, by its path.
        - "spans": what decides the run's length, and how far each `WarmupDecay` is stretched.
        - "start", "details", "validated": for the comparison with a finished run, what made the
          first state; the datasets and the callbacks that only watch; and a checksum of the weights
          that were last validated on a dataset.
        - "owner": an `owners.Owner`. "seeds": those of the model and the data that were left to
          their default.
        """
        run, model = self._run, self.model
        layout = self._layout.of(state)
        return {
            "identity": layout.identity,
            "places": layout.places,
            "settings": self._settings | settings.frozen(model),
            "slots": _refitting.describe(run, self._rates, layout.slots),
            "spans": _spans.describe(run),
            "other_callbacks": others(run.callbacks, run.stoppers),
            "last_epoch": run.arguments["epochs"],
            "milestones": self._folder.milestones,
            "start": self._start,
            "details": self._compared,
            "validated": self._validated,
            "owner": run.owner(),
            "seeds": self._seeds,
            "former_defaults": self._former_defaults,
        }

    def _restore(self) -> None:
        run, restorer, saver = self._run, self._restorer, self._saver
        self._start, self._validated, state = self._first_state(), None, None
        if restorer is not None:
            restorer.fit_model()
            state = restorer.state
        self._rates = BaseRates(self.model, _paths.real(self.directory), state)
        self._settings = settings.of_run(self.model, run.arguments.complete(), run.callbacks)
        self._settings |= self._rates.settings(self.model)
        self._choose_owner(None if self._started_at else state)
        if restorer is None:
            saver.recorder.resume(None)
        else:
            self._take_up(restorer)
        run.cleanup.callback(self._rates.note_end_of_fit)
        self._layout = Layouts(self.model, run.arguments["x"])
        saver.start(self._progress, self._about)
        if run.is_chief:  # Once no callback can refuse the run any more.
            run.defer(self._folder.claim, order.Later.SAVE)
            run.defer(self._start_recording, order.Later.SAVE)
        if restorer is not None and not run.has_epochs_left:
            saved = restorer.state
            has_ended = saved["stopped"] or saved["epochs"] >= saved.get("last_epoch", 0)
            if restorer.changes or self._started_at or not has_ended:
                self._validated = saved["validated"]
                run.defer(lambda: saver.save_finished(saved), order.Later.SAVE)

    def _start_recording(self) -> None:
        state = self._run.inventory.save(*Layouts.PARTS)
        self._saver.recorder.start(self._about(state))

    def _has_members_left(self) -> bool:
        """Whether it is a member's, and the ensemble's run is unfinished."""
        index, folders = self._member
        return any(_origin.has_members_left(folder, index) for folder in folders)

    def _take_up(self, restorer: Restorer) -> None:
        run, state, changes = self._run, restorer.state, restorer.changes
        must_reset = self.reset_optimizer and self._started_at is not None
        restorer.fit_optimizers(self._rates, self.reset_optimizer, must_reset)
        changes[:0] = changed_settings(state, run, self._settings)
        longer = _finished.other_length(state, run)
        if run.has_epochs_left:
            restorer.restore(self._progress)
            warn_of_changes(self._shown, changes, self._started_at)
            self._saver.recorder.resume(state, restorer.events(), self._started_at)
        elif changes and not longer and self._has_members_left():
            restorer.restore(self._progress)
            run.record("settings_changed", f"This member was trained before: {listed(changes)}.")
        else:
            first = settings.changes(
                state["start"] | state["details"], self._start | self._compared
            )
            _finished.refuse_changes(restorer, [*changes, *longer, *first])
            with _finished.checking_score(run, restorer):
                restorer.restore(self._progress)
        self._start = self._start if self._started_at else state["start"]
        if self._talks():
            place = f" and {state['batches']} batches" if state["batches"] else ""
            left = "" if run.has_epochs_left else " Nothing is left to train."
            run.say(f"Resuming from {restorer.shown} after epoch {state['epochs']}{place}.{left}")


def _warn_of_noise(operations: list[str]) -> None:
    warnings.warn(
        f"The training step uses `tf.random` ({', '.join(operations)}), whose state cannot be "
        "saved, so a resumed run will not be exact. Use `keras.random` with a `SeedGenerator`.",
        stacklevel=2,
    )
