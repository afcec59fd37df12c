"""What `Diagnose` adds to a step of the language-model example.

KERAS_BACKEND=jax python -m benchmarks.diagnose --rounds=40

Two processes differ by more than that, so short rounds with and without it take turns in one `fit`.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
from absl import app, flags

import kerasx
from kerasx import callbacks

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train_language_model as example

ROUNDS = flags.DEFINE_integer("rounds", 40, "How many rounds each side gets.", 2)
STEPS = flags.DEFINE_integer("round_steps", 5, "The steps of a round.", 1)
LONG_RUN = flags.DEFINE_bool("long_run", True, "With the example's average, Rollback and LogSteps.")


class InTurns(callbacks.Diagnose):
    """Watches the steps of every other round, in the order ABBA, and times the rounds."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.marks = 0, list[tuple[float, float]]()

    def _around_calls(self, train: Any) -> Any:
        watched = super()._around_calls(train)

        def call(portion: Any) -> Any:
            number, place = divmod(self.calls, STEPS.value)
            if not place:
                self.model.get_weights()  # Waits for the steps that JAX has yet to finish.
                self.marks.append((time.perf_counter(), time.process_time()))
            self.calls += 1
            return (watched if is_watched(number) else train)(portion)

        return call


def is_watched(number: int) -> bool:
    return number % 4 in (0, 3)


def main(_: list[str]) -> None:
    model, turns = example.transformer(), InTurns()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    rate = kerasx.schedules.WarmupDecay(0.005)
    model.compile(keras.optimizers.AdamW(rate, global_clipnorm=1.0), loss)
    count = 2 * ROUNDS.value + 2  # The first two compile.
    with tempfile.TemporaryDirectory() as folder:
        average, log = callbacks.ExponentialMovingAverage(0.99), callbacks.LogSteps(folder)
        listed = [average, callbacks.Rollback(100, factor=0.5), log] * LONG_RUN.value
        how = {"steps_per_epoch": count * STEPS.value + 1, "shuffle": False, "verbose": 0}
        model.fit(example.stream(example.read_text()), callbacks=[*listed, turns], **how)
    for clock, name in enumerate(("time", "CPU time")):
        rounds = [turns.marks[i + 1][clock] - turns.marks[i][clock] for i in range(count)]
        pairs = [rounds[i : i + 2][:: 1 if is_watched(i) else -1] for i in range(2, count, 2)]
        low, ratio, high = statistics.quantiles([a / b for a, b in pairs], method="inclusive")
        step = 1000 * statistics.median(b for _, b in pairs) / STEPS.value
        print(
            f"{name} with Diagnose: {ratio:.3f} ({low:.3f} to {high:.3f}) of {step:.1f} ms a step"
        )


if __name__ == "__main__":
    app.run(main)
