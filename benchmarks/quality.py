"""How good a model each optimizer trains in the same wall time. It prints a table for each task.

python -m benchmarks.quality --data_dir=DIR --tasks=cnn,language,dense,noisy

Interleaved rounds first measure each optimizer's start and step. It then gets the steps that fill
the task's seconds, compiling included. It tries its rates on seed 0, and repeats the best on the
other seeds. All rates rise for 5% of the steps, and fall on a cosine.
"""

import functools
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from absl import app, flags

import kerasx
from benchmarks.tasks import TASKS, Task

CHOSEN = flags.DEFINE_list("tasks", "cnn,language,dense,noisy", "Which to run.")
ONLY = flags.DEFINE_string("only", "", "Runs the optimizers whose names have this pattern.")
SCALE = flags.DEFINE_float("scale", 1.0, "Shortens or lengthens the runs.", 1e-3)
SEEDS = flags.DEFINE_integer("seeds", 3, "How many runs a row reports.", 1)
SECONDS = {"cnn": 20, "language": 40, "dense": 8, "noisy": 12}
EIGHT_RATES = [0.00032 * 2**power for power in range(8)]


class Row(NamedTuple):
    """`rates` are tried first. While the best is at their edge, so is the next beyond it."""

    make: Callable[..., keras.Optimizer]
    rates: Sequence[float]


def named(text: str, *rates: float) -> tuple[str, Row]:
    return text, Row(kerasx.flags.parse_optimizer(text), rates)


def rows(task: str) -> dict[str, Row]:
    if task == "noisy":
        texts = "SGD(momentum=0.9)", "SAM(SGD(momentum=0.9), 0.3)"
        return dict(named(text, 0.003, 0.01, 0.03) for text in texts)
    return dict(
        [
            named("AdamW", *EIGHT_RATES),
            named("Muon", 0.01),  # Its default schedule.
            ("keras.optimizers.Muon", Row(keras.optimizers.Muon, (0.005, 0.01, 0.02))),
            named("SOAP", 0.0025, 0.005, 0.01),
            named("Prodigy", 1.0),
            *(named(text, 0.0025, 0.005, 0.01) for text in ("Cautious(AdamW)", "AdaBelief")),
            *(named(text, 0.005, 0.01, 0.02) for text in ("RAdam", "Yogi")),
            named("NovoGrad", 0.01, 0.03, 0.09),
            named("LARS", 1, 3, 9),
        ]
    )


def compiled(task: Task, row: Row, rate: float, steps: int | None = None) -> keras.Model:
    return task.compiled(row.make(kerasx.schedules.WarmupDecay(rate, total_steps=steps)))


def epoch_ends(model: keras.Model, task: Task, epochs: int, steps: int) -> list[float]:
    """The seconds from the call of `fit` to the end of each epoch."""
    began, ends = time.monotonic(), []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.monotonic()))
    model.fit(task.batches(0), epochs=epochs, steps_per_epoch=steps, callbacks=[clock], verbose=0)
    return [end - began for end in ends]


def affordable_steps(task: Task, given: dict[str, Row], seconds: float) -> dict[str, int]:
    first = compiled(task, rows("")["AdamW"], 1e-3, 10**6)  # It bears the process's own start.
    ends = epoch_ends(first, task, 2, 10)
    # A round takes about half a second, and holds SOAP's costly tenth step in due proportion.
    length = 10 * max(round(min(0.5, seconds / 10) / (ends[1] - ends[0])), 1)
    models, starts, paces = {}, {}, {name: list[float]() for name in given}
    for name, row in given.items():
        began = time.monotonic()
        models[name] = compiled(task, row, row.rates[0], 10**6)
        epoch_ends(models[name], task, 1, 1)
        starts[name] = time.monotonic() - began
    for _ in range(3):
        for name, model in models.items():
            ends = epoch_ends(model, task, 2, length)
            paces[name].append((ends[1] - ends[0]) / length)
    return {n: max(round((seconds - starts[n]) / statistics.median(paces[n])), 2) for n in given}


def measure(task: Task, row: Row, steps: int) -> list[str]:
    @functools.cache
    def run(rate: float, seed: int) -> tuple[float, float, float]:
        keras.utils.set_random_seed(seed)
        began, model = time.monotonic(), compiled(task, row, rate)
        model.fit(task.batches(seed), steps_per_epoch=steps, verbose=0)
        seconds = time.monotonic() - began
        loss, accuracy = model.evaluate(*task.validation, 250, 0)
        return np.nan_to_num(loss, nan=np.inf), accuracy, seconds

    rates = list(row.rates)
    while (best := min(rates, key=lambda rate: run(rate, 0))) in (rates[0], rates[-1]):
        if not 1 < len(rates) < 6:
            break
        rates = sorted([*rates, best * (rates[1] / rates[0]) ** (-1 if best == rates[0] else 1)])
    losses, accuracies, seconds = zip(*(run(best, n) for n in range(SEEDS.value)), strict=True)
    return [
        str(steps),
        ", ".join(f"**{rate:.2g}**" if rate == best else f"{rate:.2g}" for rate in rates),
        f"{statistics.mean(losses):.4f}",
        ", ".join(f"{loss:.4f}" for loss in losses),
        f"{100 * statistics.mean(accuracies):.2f}",
        f"{statistics.median(seconds):.1f}",
    ]


def main(argv: list[str]) -> None:
    if unknown := [*argv[1:], *(set(CHOSEN.value) - set(SECONDS))]:
        raise app.UsageError(f"--tasks must be from {', '.join(SECONDS)}. Received: {unknown}")
    print(f"Images: {flags.FLAGS.data_dir or 'the digits of scikit-learn, with no --data_dir'}")
    for name in CHOSEN.value:
        task = TASKS[name]()
        given = {text: row for text, row in rows(name).items() if re.search(ONLY.value, text)}
        steps = affordable_steps(task, given, SECONDS[name] * SCALE.value)
        print(f"\n| {name} | steps | rates tried | val_loss | by seed | accuracy, % | seconds |")
        print("|---|--:|---|--:|---|--:|--:|")
        for text, row in given.items():
            print(f"| `{text}` | {' | '.join(measure(task, row, steps[text]))} |", flush=True)


if __name__ == "__main__":
    app.run(main)
