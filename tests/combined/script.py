"""A user's training script with things happening to it, and the run that it must equal.

An event is a list, so that a sequence of them can be printed as JSON and replayed:

    ["train"]                 an epoch with the best score so far
    ["rewind", how]           an epoch with a bad score, which is "worse" or has "diverged" to NaN
    ["interrupt", hook]       the epoch before it is killed in that hook; the script starts again
    anything in BETWEEN       the `fit` ends, this is done, and another `fit` goes on
"""

import contextlib
import csv
import dataclasses
import json
import math
import pickle
import random
from pathlib import Path

import h5py
import keras
import numpy as np

import kerasx
from tests.helpers import BACKEND, Interrupt, values

SCORE = "fed_loss"
BETWEEN = ("second_fit", "pickle", "save_and_load", "recompile", "set_weights")
HOOKS = ("on_epoch_begin", "on_train_batch_end", "on_test_begin", "on_epoch_end", "on_train_end")


class Setup:
    """What a script trains. Every method makes fresh objects."""

    # Whether two fits are promised to equal one, and how `Resume` is listed.
    seamless, always_resumes, resume_place, resume_every = True, False, 0, 1

    # With this, `Resume` saves after each step, and a kill in a batch hook spares the first batch.
    saves_each_step = False

    # Under `use_ema` Keras leaves a weight and its average one array, which JAX cannot train on.
    shares_arrays = False

    def model(self):
        raise NotImplementedError

    def compile(self, model, same_optimizer=False):
        raise NotImplementedError

    def callbacks(self, folder, first_epoch):
        raise NotImplementedError

    def fit_arguments(self):
        raise NotImplementedError

    def watch(self, model):
        """What to log of the model that `on_epoch_end` sees."""
        return {}

    def changes_nothing(self, event):
        return event[0] != "set_weights" and event[1:] not in (["new"], ["toggle"])


@dataclasses.dataclass
class Fit:
    """One call of `fit`, and the events before it."""

    before: list
    epochs: range


def plan(events):
    """The fits, the score of each epoch, and the kills as pairs of an epoch and a hook."""
    fits, scores, kills, waiting = [], [], [], []
    for name, *details in events:
        if name in BETWEEN:
            waiting.append([name, *details])
        elif name == "interrupt":
            kills.append((len(scores) - 1, details[0]))
        else:
            if waiting or not fits:
                fits.append(Fit(waiting, range(len(scores), len(scores))))
                waiting = []
            good, bad = 0.9 ** len(scores), 2.0 + len(scores)
            scores.append(good if name == "train" else bad if details == ["worse"] else math.nan)
            fits[-1].epochs = range(fits[-1].epochs.start, len(scores))
    return fits, scores, kills


def unbroken(setup, events):
    """The events that are left once all that must make no difference are taken out."""
    left = []
    for event in events:
        if event[0] in BETWEEN and setup.changes_nothing(event):
            left += [] if setup.seamless else [["second_fit"]]
        elif event[0] != "interrupt":
            left.append(event)
    return left


class Killed(KeyboardInterrupt):
    """Tells the test's own interruptions from a real Ctrl-C."""


class Kill(Interrupt):
    def __init__(self, after, hook, first_batch):
        super().__init__(after, hook)
        self.hook, self.first_batch = hook, first_batch

    def fire(self, *args, **kwargs):
        too_early = self.hook == "on_train_batch_end" and args[0] < self.first_batch
        if self.epoch == self.after and not too_early:
            raise Killed(self.after, self.hook)


class Feed(keras.callbacks.Callback):
    """Logs the planned score, and what the setup watches."""

    def __init__(self, setup, scores):
        super().__init__()
        self.setup, self.scores = setup, scores

    def on_epoch_end(self, epoch, logs=None):
        logs.update({SCORE: self.scores[epoch]}, **self.setup.watch(self.model))


class Diverge(keras.callbacks.Callback):
    """Makes the weights NaN as the given epochs' training begins."""

    def __init__(self, epochs):
        super().__init__()
        self.epochs, self.due = epochs, False

    def on_epoch_begin(self, epoch, logs=None):
        self.due = epoch in self.epochs

    def on_train_batch_begin(self, batch, logs=None):
        if self.due:  # Not earlier: an average may be in the model until now.
            for weight in self.model.trainable_weights:
                weight.assign(np.full(tuple(weight.shape), np.nan, "float32"))
        self.due = False


class SameRandomState(keras.callbacks.Callback):
    """Takes back the random numbers that Keras draws to build a loaded or recompiled model."""

    def __init__(self):
        super().__init__()
        self.states = [(random.setstate, random.getstate())]
        self.states += [(np.random.set_state, np.random.get_state())]
        if BACKEND == "torch":
            import torch

            self.states += [(torch.set_rng_state, torch.get_rng_state())]

    def on_train_begin(self, logs=None):
        for restore, state in self.states:
            restore(state)


class Script:
    """Runs the events in `folder`, starting again from the top after each kill.

    Attributes:
        history: That of all fits, joined.
        after_fits: What the setup watches, as each `fit` returned.
        happened: The events that took place. A stop cuts the rest off.
    """

    def __init__(self, setup, events, folder, resume=False):
        self.setup, self.folder = setup, folder
        self.fits, self.scores, self.kills = plan(events)
        self.resumes = resume or setup.always_resumes or bool(self.kills)
        folder.mkdir()
        killed = []
        while True:
            keras.utils.set_random_seed(0)
            if any(folder.rglob("epoch-*.zip")):  # Only then may the script draw other numbers.
                _draw_other_numbers(len(killed))
            try:
                self._run()
                break
            except Killed as kill:
                self.kills.remove(kill.args)
                killed.append(["interrupt", kill.args[1]])
        self.happened += killed

    def _run(self):
        self.model, self.kept = self.setup.model(), {}
        self.setup.compile(self.model)
        self.history, self.epochs, self.after_fits, self.happened = {}, [], [], []
        for fit in self.fits:
            builds = any(event != ["second_fit"] for event in fit.before)
            same_state = [SameRandomState()] * builds
            for name, *details in fit.before:
                getattr(self, f"_{name}")(*details)
            self.happened += fit.before
            self._fit(fit.epochs, same_state)
            if self.model.stop_training:
                break

    def _fit(self, epochs, more):
        listed = self.setup.callbacks(self.folder, epochs.start)
        # Stock callbacks are made for each fit: only kerasx's promise to go on in a second.
        for place, callback in enumerate(listed):
            if isinstance(callback, kerasx.callbacks.Callback):
                listed[place] = self.kept.setdefault(place, callback)
        if self.resumes and not any(isinstance(c, kerasx.callbacks.Resume) for c in listed):
            resume = kerasx.callbacks.Resume(
                self.folder / f"from-{epochs.start}",
                every_epochs=self.setup.resume_every,
                every_steps=1 if self.setup.saves_each_step else None,
            )
            listed.insert(self.setup.resume_place, resume)
        if diverging := [epoch for epoch in epochs if math.isnan(self.scores[epoch])]:
            listed.append(Diverge(diverging))
        first_batch = int(self.setup.saves_each_step)
        kills = [Kill(*kill, first_batch) for kill in self.kills if kill[0] in epochs]
        result = self.model.fit(
            **self.setup.fit_arguments(),
            initial_epoch=epochs.start,
            epochs=epochs.stop,
            callbacks=[Feed(self.setup, self.scores), *listed, *kills, *more],
            verbose=0,
        )
        if self.setup.shares_arrays:
            self.model.set_weights(self.model.get_weights())
        if result.epoch[0] == 0:  # A folder that served the earlier fits has their epochs too.
            self.history, self.epochs = {}, []
        self.epochs += result.epoch
        for name, series in result.history.items():
            self.history.setdefault(name, []).extend(series)
        self.after_fits.append(self.setup.watch(self.model))
        for logger in listed:
            if isinstance(logger, keras.callbacks.CSVLogger):
                _assert_csv_is_whole(logger.filename, result)

    def _second_fit(self):
        pass

    def _pickle(self):
        self._build_optimizer()
        self._go_on_with(*pickle.loads(pickle.dumps((self.model, self.kept))))

    def _build_optimizer(self):
        if not self.model.optimizer.built:  # Keras would warn on loading that it has no slots.
            self.model.optimizer.build(self.model.trainable_variables)

    def _save_and_load(self, suffix):
        self._build_optimizer()
        if suffix == "keras":
            self.model.save(path := self.folder / "between.keras")
            model = keras.saving.load_model(path)
        else:
            self.model.save_weights(path := self.folder / "between.weights.h5")
            model = self.setup.model()
            for new, old in zip(model.layers, self.model.layers, strict=True):
                new.trainable = old.trainable
            self.setup.compile(model)
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            model.load_weights(path)
        self._go_on_with(model, pickle.loads(pickle.dumps(self.kept)))

    def _go_on_with(self, model, kept):
        # Keras's files leave out the state of seed generators.
        weights = set(map(id, model.weights))
        for new, old in zip(model.variables, values(self.model.variables), strict=True):
            if id(new) not in weights:
                new.assign(old)
        self.model, self.kept = model, kept

    def _recompile(self, how):
        """With the "same" optimizer, its "twin", a "new" one, or a new one after a "toggle"."""
        model, state = self.model, values(self.model.optimizer.variables)
        if how == "toggle":
            model.get_layer("body").trainable ^= True
        self.setup.compile(model, same_optimizer=how == "same")
        if how == "twin":
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            for variable, value in zip(model.optimizer.variables, state, strict=True):
                variable.assign(value)

    def _set_weights(self):
        self.model.set_weights([0.5 * weight for weight in self.model.get_weights()])

    def _state(self, callback):
        """Less what two runs cannot have in common: their folder, and the time."""
        state = {name: v for name, v in callback.get_state().items() if name != "spent"}
        if isinstance(callback, kerasx.callbacks.SaveBest):
            state["files"] = [(cost, n, Path(path).name) for cost, n, path in state["files"]]
        return _plain(state)

    def outcome(self):
        """Everything that the run leaves behind, by kind."""
        # The rate is logged only beside a kerasx callback, which `Resume` is.
        history = {n: s for n, s in self.history.items() if self.kept or n != "learning_rate"}
        return {
            "epochs": self.epochs,
            "history": history,
            "weights": values(self.model.variables),
            "optimizer state": values(self.model.optimizer.variables),
            "callback state": [self._state(callback) for callback in self.kept.values()],
            "files": {
                p.name: _read(p) for p in self.folder.glob("out/**/*.*") if p.suffix != ".csv"
            },
        }


def assert_equals_unbroken(script, events, folder):
    """Holds a finished script to the same one with no needless event, bit for bit."""
    if (left := unbroken(script.setup, events)) == events and not script.resumes:
        return
    actual, whole = script.outcome(), Script(script.setup, left, folder)
    for kind, expected in whole.outcome().items():
        if kind == "callback state" and ["recompile", "twin"] in events:
            continue  # A controller counts the cuts of each optimizer apart.
        try:
            np.testing.assert_equal(actual[kind], expected)
        except AssertionError as error:
            raise AssertionError(f"Not the unbroken run's {kind}.\n{error}") from None


def eager(wanted):
    """Eager JAX would still compile each `cond` of each step."""
    if BACKEND != "jax" or not wanted:
        return contextlib.nullcontext()
    import jax

    return jax.disable_jit()


def _draw_other_numbers(seed):
    """As another global seed would, which a finished run refuses."""
    random.seed(seed)
    np.random.seed(seed)
    keras.random.normal((1,))
    if BACKEND == "torch":
        import torch

        torch.manual_seed(seed)


def _plain(state):
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    if isinstance(state, list | tuple):
        return list(map(_plain, state))
    return values([state])[0] if isinstance(state, keras.Variable) else state


def _read(path):
    """The weights in a checkpoint, or the bytes of another file."""
    if path.suffix == ".keras":
        return keras.saving.load_model(path, compile=False).get_weights()
    if path.suffix == ".json":  # Its stamp names the run.
        return json.loads(path.read_text()) | {"kerasx": None}
    if path.suffix != ".h5":
        return path.read_bytes()
    with h5py.File(path) as file:
        names = []
        file["layers"].visit(names.append)
        items = [file["layers"][name] for name in names]
        return [item[()] for item in items if isinstance(item, h5py.Dataset)]


def _assert_csv_is_whole(path, history):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    epochs = [row["epoch"] for row in rows]
    assert epochs == list(map(str, history.epoch)), f"The CSV has other rows.\n{epochs}"
    for name, series in history.history.items():
        assert name in rows[0], f"The CSV lacks a column.\n{name}"
        written = [float(row[name]) for row in rows if row[name] != "NA"]
        np.testing.assert_allclose(written, series, 1e-6, err_msg=f"{name} in the CSV")
