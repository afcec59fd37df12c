"""The recorded behaviour of pylearn2, Paddle and PyTorch, through real `fit`."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasx import callbacks
from tests.helpers import Scores, Trail, count, counter

CASES = json.loads((Path(__file__).parents[1] / "reference" / "callbacks.json").read_text())
IDS = [f"{case['class']} {index}" for index, case in enumerate(CASES)]


@pytest.mark.compiled(*(f"{name}-4" for name in IDS))
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_matches_the_table(case, steps):
    model = counter(keras.optimizers.SGD(case["initial_rate"]), steps_per_execution=steps)
    callback, trail = getattr(callbacks, case["class"])(**case["args"]), Trail()
    if "rate_of_step" in case:
        rates = case["rate_of_step"]
        count(model, [callback, trail], epochs=2, steps=len(rates) // 2)
        np.testing.assert_allclose(trail.steps, np.cumsum(rates)[steps - 1 :: steps], rtol=2e-6)
        return
    scores = case.get("monitored", [])
    if "epochs_run" in case:
        history = count(model, [Scores(scores), callback], len(scores), steps)
        assert len(history["loss"]) == callback.stopped_epoch == case["epochs_run"]
        return
    rates = case.get("rate_of_epoch") or [case["initial_rate"], *case["rate_after_epoch"]]
    scores = [*scores, *[None] * len(rates)]
    history = count(model, [Scores(scores), callback, trail], len(rates), steps)
    np.testing.assert_allclose(history["learning_rate"], rates, rtol=2e-5)
    np.testing.assert_allclose(trail.epochs, steps * np.cumsum(rates), rtol=2e-5)
