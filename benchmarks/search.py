"""`kerasx.tune` against the full grid and KerasTuner's Hyperband. It prints a row for each search.

python -m benchmarks.search --data_dir=DIR --tasks=regression,cnn,language

The grid is eight rates of AdamW, which rise for 5% of the steps and fall on a cosine. Times are in
runs: the median time of the grid's eight, compiling included. Hyperband is stopped after the trial
in which it has used up `tune`'s time. Its trials have the same full-length schedule.
"""

import contextlib
import functools
import statistics
import tempfile
import time
import warnings

import keras
import keras_tuner
from absl import app, flags

import kerasx
from benchmarks.tasks import TASKS, Task

CHOSEN = flags.DEFINE_list("tasks", "regression,cnn,language", "Which to run.")
SCALE = flags.DEFINE_float("scale", 1.0, "Shortens or lengthens the runs.", 1e-3)
SEEDS = flags.DEFINE_list("seeds", "0", "Each gives one search of each task.")
RATES = flags.DEFINE_integer("rates", 8, "How many rates the grid has.", 1)
EPOCHS = 8
STEPS_PER_EPOCH = {"regression": 1200, "cnn": 130, "language": 50}


def build(task: Task, steps: int, rate: float) -> keras.Model:
    schedule = kerasx.schedules.WarmupDecay(rate, total_steps=steps)
    return task.compiled(keras.optimizers.AdamW(schedule))


class Hyperband(keras_tuner.Hyperband):
    """Raises `TimeoutError` after the first trial that ends past its `deadline`."""

    deadline: float

    def on_trial_end(self, trial: keras_tuner.engine.trial.Trial) -> None:
        super().on_trial_end(trial)
        if time.monotonic() >= self.deadline:
            raise TimeoutError


def compare(name: str, seed: int) -> list[str]:
    task, steps = TASKS[name](), max(round(STEPS_PER_EPOCH[name] * SCALE.value), 1)
    rates = [0.00032 * 2**power for power in range(RATES.value)]
    make, data = functools.partial(build, task, EPOCHS * steps), task.batches(seed)
    how = {"epochs": EPOCHS, "steps_per_epoch": steps, "verbose": 0}
    how |= {"validation_data": task.validation, "validation_batch_size": 250}

    def run(rate: float) -> tuple[float, float]:
        keras.utils.set_random_seed(seed)
        began = time.monotonic()
        return make(rate).fit(data, **how).history["val_loss"][-1], time.monotonic() - began

    # Half of the grid comes before the search and half after it, in case the machine drifts.
    grid = [run(rate) for rate in rates[::2]]
    began = time.monotonic()
    with warnings.catch_warnings(action="ignore"):
        search = kerasx.tune(make, data, space={"rate": rates}, seed=seed, **how)
    spent = time.monotonic() - began
    grid += [run(rate) for rate in rates[1::2]]
    with tempfile.TemporaryDirectory() as folder:
        began, plan = time.monotonic(), {"max_epochs": EPOCHS, "factor": 2, "seed": seed + 1}
        tuner = Hyperband(
            lambda hp: make(hp.Choice("rate", rates)), "val_loss", directory=folder, **plan
        )
        tuner.deadline = began + spent
        with contextlib.suppress(TimeoutError):
            tuner.search(data, **how)
        theirs = time.monotonic() - began, tuner.oracle.get_best_trials()[0].score
    best, one = min(grid)[0], statistics.median(seconds for _, seconds in grid)
    points = (spent, search.trials[search.winner].score), theirs
    found = [f"{loss / best - 1:+.1%} in {seconds / one:.1f}" for seconds, loss in points]
    return [name, str(seed), f"{one:.0f}", f"{best:.4g}", *found]


def main(argv: list[str]) -> None:
    if unknown := [*argv[1:], *(set(CHOSEN.value) - set(STEPS_PER_EPOCH))]:
        raise app.UsageError(f"--tasks must be from {list(STEPS_PER_EPOCH)}. Received: {unknown}")
    print("| task | seed | seconds a run | the grid's best loss | tune | Hyperband |")
    print("|---|--:|--:|--:|--:|--:|")
    for seed in map(int, SEEDS.value):
        for name in CHOSEN.value:
            print(f"| {' | '.join(compare(name, seed))} |", flush=True)


if __name__ == "__main__":
    app.run(main)
