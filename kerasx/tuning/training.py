"""Trains one trial up to a fraction of its steps, and scores it."""

import copy
import gc
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import keras

from kerasx._util import _checks, _variables
from kerasx._util._secrets import hidden
from kerasx._util._types import Arguments, Function, Logs, State
from kerasx.callbacks import Resume
from kerasx.callbacks._monitor import Monitor
from kerasx.callbacks.evaluate_average import KeepsAverage
from kerasx.loop import evaluation, lengths
from kerasx.tuning.arguments import KeepsAttributes, TrialArguments

# The weights are checked for NaN after 1, 2, 4 and so on steps, and then after each so many.
_CHECK_EVERY = 256


class Outcome(NamedTuple):
    """How a trial stands. `cost` is the score with the sign at which lower is better."""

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

    def train(self, index: int, params: Arguments, folder: str, fraction: float) -> Outcome:
        model = self._new_model(params)
        judge = _Judge(fraction, folder, self._score)
        resume = Resume(folder, every_epochs=self._every_epochs, keep=self._keep)
        resume._keeps_stock_order = True
        arguments, users = self._arguments.with_data(model), self._arguments.callbacks(index)
        arguments["callbacks"] = [*users, KeepsAttributes(users), judge, resume]
        arguments["verbose"] = 0 if arguments["verbose"] == "auto" else arguments["verbose"]
        try:
            model.fit(**arguments)
        except FloatingPointError:
            return Outcome("diverged", judge.steps)
        finally:
            self._trained.update({id(weight): weight for weight in model.trainable_weights})
        score, cost = judge.scored or self._score(model)
        if math.isnan(cost):
            return Outcome("diverged", judge.steps)
        return Outcome("dropped" if judge.scored else "finished", judge.steps, score, cost)

    def _new_model(self, params: Arguments) -> keras.Model:
        self.model = None
        gc.collect()  # A model is full of cycles.
        keras.utils.set_random_seed(self._seed)
        # A value such as an optimizer or a schedule must not carry one fit's state into the next.
        model = self.model = self._build(**copy.deepcopy(params))
        if not (isinstance(model, keras.Model) and model.compiled):
            _checks.refuse("build", "a function that returns a compiled model", model)
        for weight in (w for w in model.trainable_weights if id(w) in self._trained):
            raise ValueError(
                f"`build` must make new layers on each call, but '{weight.path}' has been trained "
                "by an earlier trial. Create or load the whole model inside `build`."
            )
        return model

    def _score(self, model: keras.Model) -> tuple[float, float]:
        """The monitored value of the weights in `model`, and its cost."""
        given, monitor = self._arguments.with_data(model), self._monitor
        split = given.complete()
        if is_held_out := monitor.name.startswith("val_"):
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
        run.act_between_steps(self)

    def _begin_steps(self) -> None:
        for kind, _, _, message in self._run.events if not self._next_check else ():
            if kind == "settings_changed":
                raise ValueError(
                    f"{hidden(self._folder)} holds a trial of another search: {message} Give "
                    "each search a `directory` of its own."
                )

    def _period(self) -> int:
        done = self._run.feed.total
        check = min(2 ** done.bit_length(), (done // _CHECK_EVERY + 1) * _CHECK_EVERY)
        return int(min(check, max(self._pause_at, done + 1)))

    def _between_steps(self) -> None:
        run, model = self._run, self.model
        if run.feed.total < self._next_check:
            return
        self.steps, self._next_check = run.count_updates(), self._period()
        if broken := _variables.non_finite(model):
            if not any(callback._mends_weights() for callback in run.joined):
                raise FloatingPointError(f"The trial diverged: NaN or infinity in {broken[0]}.")
        elif run.feed.total >= self._pause_at:
            assert run.save_now is not None
            run.record("paused", f"The trial is scored after {self._fraction:.1%} of its steps.")
            run.save_now()
            with self._average.showing(True):
                self.scored = self._score(model)
            run.is_paused = True
