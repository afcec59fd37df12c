"""Files that every later release must open whole. Never write those in `stored/` again.

`python -m tests.test_stored` adds the ones that are missing.
"""

import shutil
from pathlib import Path

import keras
import pytest
from keras.optimizers import SGD, Adam

import kerasx
from kerasx import callbacks, optimizers, schedules
from tests import jobs
from tests.helpers import assert_same_logs, assert_same_weights, mlp
from tests.jobs import X, Y

STORED = Path(__file__).parent / "stored"


def compiled(optimizer, cls=keras.Model):
    model = mlp(cls, hidden=3)
    model.compile(optimizer, "mse")
    return model


def schedule():
    fading = schedules.LambdaLR(0.05, "0.9 ** step")
    return compiled(SGD(schedules.LinearWarmup(fading, 3, 0, 0.05), momentum=0.5))


def wrapped():
    inner = optimizers.RateMultipliers(Adam(0.01), {"head": 0.5})
    return compiled(optimizers.Lookahead(inner, 3), kerasx.Model)


def gan():
    model = kerasx.gan.AlternatingGAN(mlp(seed=1, outputs=4), mlp(seed=2, outputs=1), 4, 3)
    model.compile(jobs.sgd, jobs.sgd, "hinge", penalties={"r1": 0.1})
    return model


def ensemble():
    model = kerasx.ensemble.Ensemble([mlp(seed=1), mlp(seed=2, hidden=3)], member_weights=[1, 2])
    model.compile(jobs.sgd, "mse")
    return model


MODELS = [schedule, wrapped, gan, ensemble]


def train(model, epochs):
    model.fit(X, Y, 8, epochs, 0, shuffle=False)
    return model


def resumable(epochs, *extra):
    model = compiled(jobs.sgd())
    listed = [*jobs.control(), callbacks.PatienceStopping(0, 9, restore_best_weights=True), *extra]
    return jobs.fit(model, (X, Y), listed, epochs)


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stored_model_trains_on_as_if_never_saved(make):
    loaded = keras.saving.load_model(STORED / f"{make.__name__}.keras")
    assert_same_weights(train(loaded, 1), train(make(), 2), 1e-4)


def test_a_stored_folder_of_version_1_resumes(tmp_path):
    folder, epochs = shutil.copytree(STORED / "resume_1", tmp_path / "run"), []
    watch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epochs.append(epoch))
    resumed, expected = resumable(4, callbacks.Resume(folder), watch), resumable(4)
    assert epochs == [2, 3]
    assert_same_weights(resumed, expected, 1e-4)
    assert_same_logs(resumed.history.history, expected.history.history, 1e-4)


if __name__ == "__main__":
    for make in MODELS:
        if not (path := STORED / f"{make.__name__}.keras").exists():
            train(make(), 1).save(path)
    if not (path := STORED / "resume_1").exists():
        resumable(2, callbacks.Resume(path, keep=1))
        (path / "kerasx.lock").unlink(missing_ok=True)
