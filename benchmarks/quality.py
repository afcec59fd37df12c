"""How well each optimizer trains. It prints a Markdown table for each task.

python -m benchmarks.quality --data_dir=DIR --tasks=fashion,noisy,language

Each row tries its rates on seed 0 and takes the best on validation data. It then reports held-out
data for three seeds. All rates rise for 5% of the steps, and fall on a cosine.
"""

import functools
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from absl import app, flags

import kerasx

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import common
import train_language_model as language

TASKS = flags.DEFINE_list("tasks", "fashion,noisy,language", "Which to run.")
ONLY = flags.DEFINE_string("only", "", "Runs the rows with this pattern in 'OPTIMIZER STEPS'.")
SCALE = flags.DEFINE_float("scale", 1.0, "Shortens or lengthens the runs.", 1e-3)
SEEDS = flags.DEFINE_integer("seeds", 3, "How many runs a row reports.", 1)
ADAM_RATES = (3e-4, 1e-3, 3e-3, 1e-2)


class Row(NamedTuple):
    optimizer: str
    steps: int
    rates: Sequence[float]


class Outcome(NamedTuple):
    validation_cost: float
    score: float
    seconds: float


def train(model: keras.Model, row: Row, rate: float, data: Any, batch: int, seed: int) -> float:
    """Returns the seconds that the steps took, without compiling."""
    steps = max(round(row.steps * SCALE.value / 10), 2)
    rise = steps // 2
    cosine = kerasx.schedules.CosineAnnealingLR(rate, 10 * steps - rise)
    schedule = kerasx.schedules.LinearWarmup(cosine, rise, 0.0, rate)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(kerasx.flags.parse_optimizer(row.optimizer)(schedule), loss, metrics=["acc"])
    times = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.monotonic()))
    batches = kerasx.data.batches(data, batch, seed=seed, drop_remainder=True)
    model.fit(batches, epochs=10, steps_per_epoch=steps, callbacks=[clock], verbose=0)
    return (times[-1] - times[0]) * 10 / 9


def classify(row: Row, rate: float, seed: int, noisy: bool = False) -> Outcome:
    (x, y), *held_out = images()
    if noisy:
        random, x, y = np.random.default_rng(seed), x[:6000], y[:6000]
        y = np.where(random.random(len(y)) < 0.4, random.integers(10, size=len(y)), y)
    seconds = train(model := common.classifier(x.shape[1]), row, rate, (x, y), 128, seed)
    validation, test = (model.evaluate(*part, 1000, 0)[1] for part in held_out)
    return Outcome(-validation, 100 * test, seconds)


images = functools.cache(common.load_data)


def predict_bytes(row: Row, rate: float, seed: int) -> Outcome:
    text, length = language.read_text(), language.LENGTH.value
    seen, unseen = np.split(text, [len(text) * 9 // 10])
    data = language.windows(seen, np.arange(0, len(seen) - length, 7))
    seconds = train(model := language.transformer(), row, rate, data, 32, seed)
    starts = np.arange(0, len(unseen) - length, length)
    bits = [
        model.evaluate(*language.windows(unseen, starts[half::2]), verbose=0)[0] / np.log(2)
        for half in range(2)
    ]
    return Outcome(*bits, seconds)


def tasks() -> dict[str, tuple[Callable[..., Outcome], str, list[Row]]]:
    epoch, sgd, clip = 420, (0.003, 0.01, 0.03, 0.1), "global_clipnorm=1.0"
    fashion = [
        Row("Adam", 6 * epoch, ADAM_RATES),
        Row("Adam", 2 * epoch, (1e-3, 3e-3, 1e-2, 3e-2)),
        Row("SOAP", 2 * epoch, ADAM_RATES),
        Row("Prodigy", 6 * epoch, [1.0]),
        *(Row(name, 6 * epoch, ADAM_RATES) for name in ("RAdam", "AdaBelief", "Cautious(Adam)")),
        Row("Yogi", 6 * epoch, (1e-3, 3e-3, 1e-2, 3e-2)),
        Row("NovoGrad", 6 * epoch, (3e-3, 1e-2, 3e-2, 0.1)),
        Row("LARS", 6 * epoch, (0.3, 1, 3, 10)),
    ]
    noisy = [Row(text, 2800, sgd) for text in ("SGD(momentum=0.9)", "SAM(SGD(momentum=0.9), 0.3)")]
    noisy += [row._replace(rates=[0.1]) for row in noisy]
    rates = (2.5e-3, 5e-3, 1e-2, 2e-2)
    soap = f"SOAP(weight_decay=0.004, {clip})"
    bytewise = [Row(f"AdamW({clip})", 1000, rates), Row(soap, 500, rates), Row(soap, 800, [0.01])]
    return {
        "fashion": (classify, "accuracy, %", fashion),
        "noisy": (functools.partial(classify, noisy=True), "accuracy, %", noisy),
        "language": (predict_bytes, "bits a byte", bytewise),
    }


def measure(task: Callable[..., Outcome], row: Row) -> str:
    @functools.cache
    def run(rate: float, seed: int) -> Outcome:
        keras.utils.set_random_seed(seed)
        return task(row, rate, seed)

    best = min(row.rates, key=lambda rate: np.nan_to_num(run(rate, 0).validation_cost, nan=np.inf))
    _, scores, seconds = zip(*(run(best, seed) for seed in range(SEEDS.value)), strict=True)
    cells = [
        f"`{row.optimizer}`",
        round(row.steps * SCALE.value),
        ", ".join(f"**{rate:g}**" if rate == best else f"{rate:g}" for rate in row.rates),
        f"{statistics.mean(scores):.2f}",
        ", ".join(f"{score:.2f}" for score in scores),
        f"{statistics.median(seconds):.1f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main(argv: list[str]) -> None:
    known = tasks()
    if unknown := [*argv[1:], *(set(TASKS.value) - set(known))]:
        raise app.UsageError(f"--tasks must be from {', '.join(known)}. Received: {unknown}")
    print(f"Images: {common.DATA_DIR.value or 'the digits of scikit-learn, with no --data_dir'}")
    for name in TASKS.value:
        task, unit, rows = known[name]
        print(f"\n| {name} | steps | rates tried | {unit} | by seed | seconds |")
        print("|---|--:|---|--:|---|--:|")
        for row in rows:
            if re.search(ONLY.value, f"{row.optimizer} {row.steps}"):
                print(measure(task, row), flush=True)


if __name__ == "__main__":
    app.run(main)
