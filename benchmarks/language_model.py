"""The language-model example at its defaults, bare and with all that a long run has."""

import sys
import tempfile
from pathlib import Path

import keras
from absl import flags

import kerasx
from benchmarks.control import pieces
from benchmarks.race import Clock
from benchmarks.with_keras import fit
from kerasx import callbacks


def race(
    clock: Clock, steps: int, long_run: bool = False, diagnose: bool = False, control: bool = False
) -> None:
    """`control` gives it the README's pieces, and `long_run` those of the example."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import train_language_model as example

    flags.FLAGS.mark_as_parsed()
    text = example.read_text()
    validation = example.windows(text, example.np.arange(256) * example.LENGTH.value)
    clock.start(steps)
    model = example.transformer()
    if not long_run:
        model = keras.Model(model.input, model.output)
    rate = kerasx.schedules.WarmupDecay(0.005) if long_run or control else 0.005
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(rate, global_clipnorm=1.0), loss)
    with tempfile.TemporaryDirectory(dir=".") as name:
        listed = [
            callbacks.ExponentialMovingAverage(0.99),
            callbacks.Rollback(100, factor=0.5),
            callbacks.SaveBest(Path(name, "best-{epoch:03d}.weights.h5"), keep=3),
            callbacks.LogSteps(Path(name, "steps")),
            callbacks.Resume(Path(name, "resume"), every_steps=100),
        ]
        data = {"steps_per_epoch": steps, "validation_data": validation, "shuffle": False}
        listed = listed * long_run + [callbacks.Diagnose()] * diagnose
        listed += pieces(name, 100) if control else []
        fit(clock, model, example.stream(text), listed=listed, **data)
