"""`tune`, and the order in which it trains its trials."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasx import distribute
from kerasx._util import _checks, _text
from kerasx._util._secrets import hidden
from kerasx._util._types import Data
from kerasx.callbacks._monitor import Monitor
from kerasx.runs import stores
from kerasx.runs.folder import choose_directory
from kerasx.runs.settings import described
from kerasx.tuning.arguments import TrialArguments
from kerasx.tuning.ledger import TRIAL, Ledger
from kerasx.tuning.result import Search, Trial
from kerasx.tuning.space import settings, warn_at_edges
from kerasx.tuning.training import TrialTrainer

# The fractions of the steps after which the worse half is dropped. Earlier scores mislead.
_CUTS = 1 / 8, 1 / 4, 1 / 2


def tune(
    build: Callable[..., keras.Model],
    x: Data,
    y: Data = None,
    *,
    space: Mapping[str, Any],
    trials: int | None = None,
    monitor: str = "val_loss",
    mode: str = "auto",
    directory: str | os.PathLike[str] | None = None,
    seed: int = 0,
    **fit_arguments: Any,
) -> Search:
    """Finds the best of several settings, and returns its trained model.

    Eight settings take the steps of two and a half runs. Each trial follows its full-length
    schedule, with the same seed and batches. After 1/8, 1/4 and 1/2 of the steps, the worse half
    is dropped. Trials are ranked by the score of a weight average, as `EvaluateAverage` logs it.
    Raw weights would look bad until a high learning rate has fallen. If several trials reach the
    end, the best final model wins. You get a warning if the winner has the lowest or the highest
    of three or more numbers, since a better value may lie beyond it.

    A trial whose weights or score become NaN or infinite is dropped at once. If that leaves none,
    the best of those that were dropped earlier goes on. An error in `build` is raised.

    Only one model is in memory. A trial that waits is kept on disk, and is built and compiled
    anew. Eight trials start 15 times, which matters if a whole run takes only seconds.

    The winner is bit for bit what this gives:

    ```python
    keras.utils.set_random_seed(seed)
    build(**params).fit(x, y, **fit_arguments)
    ```

    Each trial gets copies of the `callbacks`, so your own objects stay unused. `on_train_begin` and
    `on_train_end` are called for each stretch of training, which may end inside an epoch. Over a
    wait, a callback of yours keeps its numbers, text, arrays, containers of those, and random
    generators. If training changes anything else that it holds, `tune` raises an error, unless the
    callback has `get_state` and `set_state`. A global, or an object that all trials' callbacks
    share, is left alone. `Resume`, `BackupAndRestore` and `TimeLimit` are refused, since the search
    saves and pauses its trials itself.

    Args:
        build: A function that takes the names in `space`, and returns a new compiled model. That
            may be a trainer or an ensemble.
        x: The data, as for `fit`, or a function that makes it. A generator or a shuffled `tf.data`
            pipeline needs such a function, which is called after `build`. A loader that has a
            state of its own, such as a random generator, is copied for each trial. Data that does
            not tell its length needs `steps_per_epoch`.
        y: The targets, as for `fit`.
        space: For each argument of `build`, a list of values or a SciPy distribution.
        trials: How many settings to draw, at most 1000. By default lists alone give their whole
            grid, and a space with a distribution gives eight. Repeats are left out.
        monitor: The score: a result of `evaluate`, with `val_` before it for the validation data.
            Without `val_` it is measured on the training data. It cannot be a value that a callback
            logs. If the settings change the loss itself, as a regularizer does, monitor a metric.
        mode: `"min"` if lower scores are better, `"max"` if higher ones are, or `"auto"` to infer
            that from the metric or its name.
        directory: A path or fsspec URL, in which each trial is a run such as `trial-0`. The same
            call then resumes a killed search exactly. By default a temporary folder is used.
            `kerasx.runs` reads the trials, and shows a dropped one as paused. A folder serves one
            search. `tune` notices another space, model or arrays, but not a change in what a
            loader reads or in the code of a layer.
        seed: Decides the settings that are drawn, and is given to `keras.utils.set_random_seed`
            before each call of `build`.
        **fit_arguments: Those of `fit`, which are the same for all trials. `validation_data` may be
            a function, as `x` may. A function among the `callbacks` makes callbacks, and is given
            the trial's index if it requires an argument. Use that to give each trial its own files.
            `verbose=0` prints nothing, and 1 or 2 adds the output of `fit` to the search's.

    Returns:
        A `Search`, with the winner's `model` and `params`, and all `trials`, each with `params`,
            `steps` and `score`. It prints as a table, and has a `plot` method.

    Raises:
        ValueError: If an argument is invalid, if two trials' callbacks would write the same file,
            if a callback's state cannot be kept, if `build` reuses a trained layer, or if
            `directory` holds another search.
        FloatingPointError: If every trial diverges.

    Examples:
        >>> def build(rate):
        ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        ...     model.compile(keras.optimizers.SGD(rate), "mse")
        ...     return model
        >>> x, space = np.linspace(-1, 1, 64)[:, None], {"rate": [0.001, 0.1]}
        >>> how = {"validation_data": (x, 3 * x), "epochs": 8, "verbose": 0}
        >>> search = kerasx.tune(build, x, 3 * x, space=space, **how)
        >>> search.params, [trial.steps for trial in search.trials]
        ({'rate': 0.1}, [2, 16])
    """
    if not callable(build) or isinstance(build, keras.Layer):
        _checks.refuse("build", "a function that returns a compiled model", build)
    seed, scored = _checks.integer("seed", seed), Monitor(monitor, mode)
    tried = settings(space, trials, seed)
    arguments = TrialArguments({"x": x, "y": y, **fit_arguments}, len(tried))
    if monitor.startswith("val_") and not arguments.given.has_validation:
        _checks.refuse("monitor", "a name without `val_`, if there is no validation data", monitor)
    search = {"trials": len(tried), "space": sorted(space), "epochs": arguments.given["epochs"]}
    search |= {f"trial {i} {n}": x for i, params in enumerate(tried) for n, x in params.items()}
    identity, scoring = (
        described(search | {"seed": seed}),
        described({"monitor": monitor, "mode": mode}),
    )
    is_chief, is_kept = distribute.is_chief(), directory is not None
    with contextlib.ExitStack() as stack:
        if directory is None:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="kerasx-tune-"))
        store = stores.at(choose_directory(directory))
        stack.enter_context(store.locked() if is_chief else contextlib.nullcontext())
        listed = [Trial(params, store.join(f"{TRIAL}{i}")) for i, params in enumerate(tried)]
        trainer = TrialTrainer(build, arguments, scored, seed, is_kept)
        talks = is_chief and arguments.given["verbose"] != 0
        identity |= trainer.describe(tried[0]) if is_kept else {}
        ledger = Ledger(store, identity, scoring, is_chief)
        winner = _Halving(listed, trainer, ledger, monitor, talks).find_winner()
    for trial in listed:
        trial.directory = trial.directory if is_kept else None
        trial.status = "dropped" if trial.status == "paused" else trial.status
    warn_at_edges(tried[winner], tried)
    return Search(trainer.model, tried[winner], listed, winner, monitor)


class _Halving:
    """Trains the trials in rounds. A resumed search repeats the rounds from the ledger."""

    def __init__(
        self, trials: list[Trial], trainer: TrialTrainer, ledger: Ledger, monitor: str, talks: bool
    ) -> None:
        self._trials, self._trainer, self._ledger = trials, trainer, ledger
        self._monitor, self._talks = monitor, talks
        self._costs: dict[int, float] = {}
        self._in_memory: int | None = None  # The trial whose finished model the trainer holds.

    def find_winner(self) -> int:
        """Returns the winner's index, and leaves its model in the trainer."""
        alive, dropped = list(range(len(self._trials))), list[int]()
        for fraction in _CUTS:
            if len(alive) > 1:
                ranked, half = self._ranked(alive, fraction), math.ceil(len(alive) / 2)
                alive, dropped = ranked[:half], ranked[half:] + dropped
        # If all that were left diverge, the best of the dropped ones goes on.
        while not (ranked := self._ranked(alive, 1.0)):
            if not dropped:
                raise FloatingPointError(
                    f"All {len(self._trials)} trials diverged: their weights or their "
                    f"{self._monitor} became NaN or infinite. Check the data, or try lower "
                    "learning rates. A new search needs a new `directory`, if it has one."
                )
            alive = [dropped.pop(0)]
        if self._in_memory != (winner := ranked[0]):
            trial = self._trials[winner]
            self._trainer.train(winner, trial.params, str(trial.directory), 1.0)
        return winner

    def _ranked(self, indices: list[int], fraction: float) -> list[int]:
        """Trains the trials up to `fraction`. Returns those that have not diverged, best first."""
        for index in indices:
            if self._trials[index].status != "finished":  # A callback may have stopped it early.
                self._advance(index, fraction)
        sound = [index for index in indices if self._trials[index].status != "diverged"]
        return sorted(sound, key=lambda index: (self._costs[index], index))

    def _advance(self, index: int, fraction: float) -> None:
        trial = self._trials[index]
        if (outcome := self._ledger.get(index, fraction)) is None:
            self._say(index, "trains to its end" if fraction == 1 else f"trains to {fraction:.1%}")
            outcome = self._trainer.train(index, trial.params, str(trial.directory), fraction)
            self._ledger.add(index, fraction, outcome)
            self._in_memory = index if outcome.status == "finished" else None
        trial.status, trial.steps, trial.score, self._costs[index] = outcome
        if trial.status == "diverged":
            self._say(index, f"has diverged by step {trial.steps}")
        else:
            trial.scores[trial.steps] = trial.score
            self._say(index, f"has {self._monitor} {trial.score:.5g} at step {trial.steps}")

    def _say(self, index: int, news: str) -> None:
        if self._talks:
            shown = hidden(_text.assignments(self._trials[index].params))
            print(f"Trial {index} ({shown}) {news}.", flush=True)
