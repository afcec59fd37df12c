"""A run that is edited at random between kills, against the same training in NumPy."""

import contextlib
import dataclasses
import math
import tempfile

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasx
from kerasx import callbacks, runs
from kerasx.data.arrays import permutation
from tests.helpers import BACKEND, Scores, Terminate, regression

SIZE, EPOCHS = 12, 4
X, Y = regression(SIZE, features=2, outputs=1)
CHOICES = {
    "rate": [0.1, 0.02],
    "decays": [False, True],
    "batch_size": [2, 3, 5],
    "micro_batches": [1, 2, 3],
    "is_adam": [False, True],
    "stage": [None, 1, 3],
    "averages": [False, True],
    "halves": [False, True],
}
Script = dataclasses.make_dataclass("Script", CHOICES)


def by_kerasx(script, folder, kill):
    inputs = keras.Input((2,))
    parts = [keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros") for _ in range(2)]
    model = kerasx.Model(inputs, parts[0](inputs[:, :1]) + parts[1](inputs[:, 1:]))
    rate = kerasx.schedules.WarmupDecay(script.rate, 0, "linear") if script.decays else script.rate
    steps = {
        "gradient_accumulation_steps": script.micro_batches if script.micro_batches > 1 else None
    }
    if script.is_adam:
        model.compile(keras.optimizers.Adam(rate, **steps), "mse", steps_per_execution=1)
    else:
        model.compile(keras.optimizers.SGD(rate, 0.5, **steps), "mse", steps_per_execution=1)
    listed = [
        Scores(range(EPOCHS)),
        callbacks.Resume(folder, reset_optimizer=True),
        Terminate(kill),
    ]
    listed += [callbacks.Unfreeze({script.stage: parts[1]})] if script.stage else []
    listed += [callbacks.PolyakAveraging()] * script.averages
    listed += [callbacks.ReduceLROnPlateau(factor=0.5, patience=0, epsilon=0)] * script.halves
    with contextlib.suppress(SystemExit):
        model.fit(
            kerasx.data.batches((X, Y), script.batch_size, 0),
            epochs=EPOCHS,
            callbacks=listed,
            verbose=0,
        )
    return np.array([part.get_weights()[0].item() for part in parts])


class Oracle:
    """Holds everything in Python, so a kill loses nothing, and an edit is an assignment."""

    def __init__(self):
        self.weights, self.slots, self.ages = np.zeros(2), np.zeros((2, 2)), np.zeros(2)
        self.sum, self.examples, self.waiting = np.zeros(2), 0, 0
        self.epoch = self.done = self.steps = 0
        self.factor, self.script, self.samples, self.has_best = 1.0, None, [], False
        self.end = self.reductions = 0

    def run(self, script, kill):
        before, self.script = self.script or script, script
        self.samples, self.has_best = (
            self.samples * script.averages,
            self.has_best and script.halves,
        )
        if script.is_adam != before.is_adam:
            self.slots, self.ages = np.zeros((2, 2)), np.zeros(2)
        self.freeze()
        now, is_due = script.micro_batches, self.waiting and script.micro_batches == 1
        if self.waiting and now != before.micro_batches:
            self.waiting = min(max(round(self.waiting * now / before.micro_batches), 1), now - 1)
        batches = len(self.bounds()) + (EPOCHS - self.epoch - 1) * math.ceil(
            SIZE / script.batch_size
        )
        end = self.steps + bool(is_due) + (self.waiting + batches) // now
        if script.decays and before.decays and 0 < self.steps < min(self.end, end):
            self.slope *= (self.end - self.steps) / (end - self.steps)
        else:
            self.slope = 1 / end
        self.end = end
        if is_due:
            self.update()
        while self.epoch < EPOCHS:
            self.freeze()
            for start, stop in self.bounds():
                self.train_on(permutation([0, self.epoch], SIZE)[start:stop])
                self.done, kill = stop, kill and kill - 1
                if kill == 0:
                    return
            self.end_epoch()

    def bounds(self):
        size = self.script.batch_size
        stops = [min(stop, SIZE) for stop in range(size, SIZE + size, size)]
        return [
            (max(self.done, (stop - 1) // size * size), stop) for stop in stops if stop > self.done
        ]

    def freeze(self):
        self.trained = np.array([1, self.epoch >= (self.script.stage or 0)])
        self.slots, self.ages = self.slots * self.trained, self.ages * self.trained
        self.sum = self.sum * self.trained

    def train_on(self, rows):
        self.sum = self.sum + 2 * (X[rows] @ self.weights - Y[rows, 0]) @ X[rows] * self.trained
        self.examples, self.waiting = self.examples + len(rows), self.waiting + 1
        if self.waiting == self.script.micro_batches:
            self.update()
            self.samples += [self.weights] * self.script.averages

    def update(self):
        script, grad = self.script, self.sum / self.examples
        rate = (
            script.rate
            * self.factor
            * (self.slope * (self.end - self.steps) if script.decays else 1)
        )
        self.ages = self.ages + self.trained
        if script.is_adam:
            self.slots += np.array([[0.1], [0.001]]) * (np.array([grad, grad**2]) - self.slots)
            ages = np.maximum(self.ages, 1)
            size = rate * np.sqrt(1 - 0.999**ages) / (1 - 0.9**ages)
            self.weights = self.weights - size * self.slots[0] / (np.sqrt(self.slots[1]) + 1e-7)
        else:
            self.slots[0] = 0.5 * self.slots[0] - rate * grad
            self.weights = self.weights + self.slots[0]
        self.sum, self.examples, self.waiting, self.steps = np.zeros(2), 0, 0, self.steps + 1

    def end_epoch(self):
        is_at_zero = self.script.decays and self.steps >= self.end
        if self.script.halves and self.has_best and not is_at_zero:
            self.factor, self.reductions = self.factor / 2, self.reductions + 1
        self.epoch, self.done, self.has_best = self.epoch + 1, 0, self.script.halves

    def result(self):
        mean = np.mean(self.samples, 0) if self.samples else self.weights
        return np.where(self.trained, mean, self.weights)


@st.composite
def edits(draw):
    scripts = [Script(**{name: draw(st.sampled_from(x)) for name, x in CHOICES.items()})]
    for _ in range(draw(st.integers(1, 3))):
        names = draw(st.lists(st.sampled_from([*CHOICES]), min_size=1, max_size=4, unique=True))
        others = {n: [x for x in CHOICES[n] if x != getattr(scripts[-1], n)] for n in names}
        changed = {name: draw(st.sampled_from(values)) for name, values in others.items()}
        scripts.append(dataclasses.replace(scripts[-1], **changed))
    return [(script, draw(st.integers(1, 5))) for script in scripts[:-1]] + [(scripts[-1], None)]


@pytest.mark.filterwarnings("ignore:The run in")
@settings(max_examples=40 if BACKEND == "torch" else 3)
@given(edits())
def test_an_edited_run_trains_as_numpy_does(jobs):
    oracle = Oracle()
    with tempfile.TemporaryDirectory() as folder:
        for script, kill in jobs:
            oracle.run(script, kill)
            if oracle.epoch == EPOCHS and kill:
                kill = None
            found = by_kerasx(script, folder, kill)
            if kill is None:
                break
        run = runs.load(folder)
        assert (run.status, run.checkpoints[-1].step) == ("finished", oracle.steps)
        assert [event.kind for event in run.events].count("rate_reduced") == oracle.reductions
    np.testing.assert_allclose(found, oracle.result(), rtol=2e-4, atol=2e-5)
