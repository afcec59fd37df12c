"""`kerasx.tune` against the full grid and KerasTuner's Hyperband. It prints a row for each search.

python -m benchmarks.search --data_dir=DIR --tasks=regression,cnn,language

The grid is eight rates of AdamW, which rise for 5% of the steps and fall on a cosine. Times are in
runs: the median time of the grid's eight, compiling included. Hyperband is stopped after the trial
in which it has used `tune`'s time, and once more when it has done its whole plan.
"""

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
    schedule = kerasx.schedules.WarmupDecay(rate, 0.05, total_steps=steps)
    return task.compiled(keras.optimizers.AdamW(schedule))


class Hyperband(keras_tuner.Hyperband):
    """Notes the time and the best loss after each trial."""

    def search(self, *args: object, **kwargs: object) -> None:
        self.began, self.progress = time.monotonic(), []
        super().search(*args, **kwargs)

    def on_trial_end(self, trial: keras_tuner.engine.trial.Trial) -> None:
        super().on_trial_end(trial)
        best = [trial.score for trial in self.oracle.get_best_trials()]
        self.progress.append((time.monotonic() - self.began, *best))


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
        tuner = Hyperband(
            lambda hp: make(hp.Choice("rate", rates)), "val_loss", EPOCHS, 2, seed=seed + 1,
            directory=folder,
        )  # fmt: skip
        tuner.search(data, **how)
    best, one = min(grid)[0], statistics.median(seconds for _, seconds in grid)
    in_time = next((point for point in tuner.progress if point[0] >= spent), tuner.progress[-1])
    points = (spent, search.trials[search.winner].score), in_time, tuner.progress[-1]
    found = [f"{loss / best - 1:+.1%} in {seconds / one:.1f}" for seconds, loss in points]
    return [name, str(seed), f"{one:.0f}", f"{best:.4g}", *found]


def main(argv: list[str]) -> None:
    if unknown := [*argv[1:], *(set(CHOSEN.value) - set(STEPS_PER_EPOCH))]:
        raise app.UsageError(f"--tasks must be from {list(STEPS_PER_EPOCH)}. Received: {unknown}")
    print("| task | seed | seconds a run | the grid's best loss | tune | Hyperband | to its end |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for seed in map(int, SEEDS.value):
        for name in CHOSEN.value:
            print(f"| {' | '.join(compare(name, seed))} |", flush=True)


if __name__ == "__main__":
    app.run(main)
