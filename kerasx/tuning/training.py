"""Trains one trial up to a fraction of its steps, and scores it."""

import copy
import gc
import math
import traceback
import weakref
from collections.abc import Callable
from typing import NamedTuple

import keras

from kerasx._keras.models import all_layers, own_weights
from kerasx._keras.seeds import follow_global_seed
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._secrets import hidden
from kerasx._util._types import Arguments, Function, Logs, State
from kerasx.callbacks import Resume
from kerasx.callbacks._monitor import Monitor
from kerasx.callbacks.evaluate_average import KeepsAverage
from kerasx.loop import evaluation, lengths
from kerasx.loop.order import Later
from kerasx.runs import experiment, settings
from kerasx.runs.callbacks import configs_of
from kerasx.tuning.arguments import TrialArguments
from kerasx.tuning.attributes import KeepsAttributes

# The weights are checked for NaN after 1, 2, 4 and so on steps, and then after each so many.
_CHECK_EVERY = 256


class Outcome(NamedTuple):
    """How a trial stands: "paused", "finished" or "diverged". A lower `cost` is better."""

    status: str
    steps: int
    score: float = math.nan
    cost: float = math.nan


class TrialTrainer:
    """Makes each call of `fit` with a new model, which `Resume` fills from the trial's folder.

    Attributes:
        model: That of the latest call, which is the only one in memory.
    """

    model: keras.Model | None = None

    def __init__(
        self, build: Function, arguments: TrialArguments, monitor: Monitor, seed: int, saves: bool
    ) -> None:
        """`saves` asks for a checkpoint after each epoch, and not only when a trial waits."""
        self._build, self._arguments, self._monitor, self._seed = build, arguments, monitor, seed
        self._every_epochs = 1 if saves else arguments.given["epochs"]
        self._keep = 2 if saves else 1
        self._trained = weakref.WeakValueDictionary[int, keras.Variable]()

    def describe(self, params: Arguments) -> settings.Settings:
        """The model, data and callbacks of a trial, as far as `Resume` can tell them apart."""
        model, callbacks = self._new_model(params), self._arguments.unused_callbacks
        arguments = self._arguments.with_data(model).complete()
        follow_global_seed(arguments["x"])
        found = settings.of_run(model, arguments, callbacks)
        found |= experiment.details(model, arguments, [])
        for index, config in enumerate(configs_of(callbacks, model).values()):
            found |= {f"callback {index} {name}": text for name, text in config.items()}
        return found

    def train(self, index: int, params: Arguments, folder: str, fraction: float) -> Outcome:
        model = self._new_model(params)
        judge = _Judge(fraction, folder, self._score)
        resume = Resume(folder, every_epochs=self._every_epochs, keep=self._keep)
        resume._keeps_stock_order = True
        arguments, users = self._arguments.with_data(model), self._arguments.callbacks(index)
        keeper = KeepsAttributes(users, self._arguments.unused_callbacks)
        arguments["callbacks"] = [*users, keeper, judge, resume]
        arguments["verbose"] = 0 if arguments["verbose"] == "auto" else arguments["verbose"]
        try:
            model.fit(**arguments)
        except FloatingPointError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith("kerasx."):
                raise  # A fault in the user's code.
            return Outcome("diverged", judge.steps)
        finally:
            self._trained.update({id(weight): weight for weight in _learned(model)})
        score, cost = judge.scored or self._score(model)
        if math.isnan(cost):
            return Outcome("diverged", judge.steps)
        return Outcome("paused" if judge.scored else "finished", judge.steps, score, cost)

    def _new_model(self, params: Arguments) -> keras.Model:
        self.model = None
        gc.collect()  # A model is full of cycles.
        keras.utils.set_random_seed(self._seed)
        # A value such as an optimizer or a schedule must not carry one fit's state into the next.
        model = self.model = self._build(**copy.deepcopy(params))
        if not (isinstance(model, keras.Model) and model.compiled):
            _checks.refuse("build", "a function that returns a compiled model", model)
        if reused := [weight.path for weight in _learned(model) if id(weight) in self._trained]:
            raise ValueError(
                f"`build` must make new layers on each call, but '{reused[0]}' has been trained "
                "by an earlier trial. Create or load the whole model inside `build`."
            )
        return model

    def _score(self, model: keras.Model) -> tuple[float, float]:
        """The monitored value of the weights in `model`, and its cost."""
        monitor, is_held_out = self._monitor, self._monitor.name.startswith("val_")
        is_apart = is_held_out and self._arguments.given["validation_data"] is not None
        given = self._arguments.with_data(model, ["validation_data" if is_apart else "x"])
        split = given.complete()
        if is_held_out:
            data, size = split["validation_data"], given.validation_batch_size
            scores = evaluation.aside(model, data, size, given["validation_steps"])
        else:
            data = split["x"], split["y"], split["sample_weight"]
            scores = evaluation.aside(model, data, given["batch_size"], given["steps_per_epoch"])
        logs = {"val_" * is_held_out + name: value for name, value in scores.items()}
        if monitor.name not in logs:
            _checks.refuse("monitor", f"a result of `evaluate`: {', '.join(logs)}", monitor.name)
        cost = monitor.cost(logs, model)
        return cost * monitor.sign(model), cost


def _learned(model: keras.Model) -> list[keras.Variable]:
    """The weights that training changes. Trials may share a frozen or an adapted layer."""
    own = (
        weight for layer in all_layers(model) if layer.trainable for weight in own_weights(layer)
    )
    return [weight for weight in own if weight.trainable or weight.name.startswith("moving_")]


class _Judge(KeepsAverage):
    """Pauses the run at a fraction of its batches, and scores the average. Raises if it diverges.

    It scores once the checkpoint is written, and that model trains no further. So scoring cannot
    disturb the trial.
    """

    _stored_as = "TrialAverage"

    def __init__(
        self, fraction: float, folder: str, score: Callable[[keras.Model], tuple[float, float]]
    ) -> None:
        super().__init__()
        self._fraction, self._folder, self._score = fraction, folder, score
        self.steps = self._next_check = 0
        self.scored: tuple[float, float] | None = None

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.steps = self._run.count_updates()

    def on_train_end(self, logs: Logs = None) -> None:
        self.steps = self._run.count_updates()

    def _details(self) -> State:
        return {}

    def _check(self) -> None:
        super()._check()
        run = self._run
        count = run.arguments["epochs"] - run.arguments["initial_epoch"]
        if (epochs := lengths.coming_epochs(run.feed, count)) is None:
            _checks.refuse("steps_per_epoch", "given, when the data's length is unknown", None)
        total = sum(each.number * each.batches for each in epochs)
        self._pause_at = max(int(total * self._fraction), 1) if self._fraction < 1 else math.inf
        if not _optimizers.has_users_step(run.model):
            run.build(everything=True)  # TensorFlow traces twice if a step has to make metrics.
        run.act_between_steps(self)
        run.defer(self._refuse_changes, Later.REFUSE)

    def _refuse_changes(self) -> None:
        """The ledger knows only the first trial's model. `Resume` would go on with another."""
        if changes := [text for kind, *_, text in self._run.events if kind == "settings_changed"]:
            raise ValueError(
                f"{hidden(self._folder)} holds a trial of another search: {changes[0]} Give each "
                "search a `directory` of its own."
            )

    def _period(self) -> int:
        done = self._run.feed.total
        check = min(2 ** done.bit_length(), (done // _CHECK_EVERY + 1) * _CHECK_EVERY)
        return int(min(check, max(self._pause_at, done + 1)))

    def _between_steps(self) -> None:
        run, model = self._run, self.model
        # After an epoch's last step, its validation and its callbacks come first.
        if run.feed.total < self._next_check or not run.feed.left:
            return
        self.steps, self._next_check = run.count_updates(), self._period()
        if broken := _variables.non_finite(model):
            if not any(callback._mends_weights() for callback in run.joined):
                raise FloatingPointError(f"The trial diverged: NaN or infinity in {broken[0]}.")
        elif run.feed.total >= self._pause_at and self.steps:
            assert run.save_now is not None
            run.record("paused", f"The trial is scored after {self._fraction:.1%} of its steps.")
            run.save_now()
            with self._average.showing(True):
                self.scored = self._score(model)
            run.is_paused = True
