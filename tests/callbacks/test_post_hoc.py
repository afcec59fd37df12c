import json

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras.optimizers import SGD

import kerasx
from kerasx.callbacks import PolyakAveraging, PostHocAveraging, Resume
from kerasx.step import power
from tests.helpers import (
    Terminate,
    assert_same_weights,
    count,
    counter,
    in_jobs,
    mlp,
    ones,
    regression,
    w,
)

X, Y = regression(40)


class Iterates(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(flat(self.model))


def flat(model):
    return np.concatenate([np.ravel(array) for array in model.get_weights()])


def by_hand(iterates, width):
    """Step `t` of `T` has the share `(t / T)**(k + 1) - ((t - 1) / T)**(k + 1)`."""
    k = np.linspace(0, 100, 1_000_001)
    k = k[np.argmin(abs(np.sqrt((k + 1) / (k + 3)) / (k + 2) - width))]
    return np.diff(np.linspace(0, 1, len(iterates) + 1) ** (k + 1)) @ np.array(iterates)


def trained(*listed, epochs=20, cls=keras.Model, **settings):
    model = mlp(cls)
    model.compile(SGD(0.1), "mse", **settings)
    model.fit(X, Y, 4, epochs, 0, list(listed), shuffle=False)
    return model


def test_kept_and_rebuilt_averages_match_numpy(tmp_path):
    model = trained(PostHocAveraging(tmp_path), iterates := Iterates())
    assert (flat(model) == iterates.seen[-1]).all()
    for width, tolerance in [(0.05, 2e-6), (0.1, 2e-6), (0.075, 2e-4), (0.15, 1e-3), (0.04, 1e-3)]:
        PostHocAveraging(tmp_path).rebuild(fresh := mlp(seed=1), width)
        np.testing.assert_allclose(flat(fresh), by_hand(iterates.seen, width), atol=tolerance)
    assert abs(by_hand(iterates.seen, 0.15) - by_hand(iterates.seen, 0.1)).max() > 0.01


@given(st.floats(0.005, 0.288))
def test_a_width_is_the_deviation_of_its_profile(width):
    times = np.linspace(0, 1, 100_001)
    shares, middles = np.diff(times ** (power.exponent(width) + 1)), times[1:] - 5e-6
    assert np.sqrt(np.cov(middles, aweights=shares, ddof=0)) == pytest.approx(width, 1e-4)


def test_choose_leaves_the_best_in_the_model(tmp_path):
    model = trained(average := PostHocAveraging(tmp_path), iterates := Iterates())
    (teacher := mlp()).compile("sgd", "mse")
    average.rebuild(teacher, 0.15)
    assert average.choose(model, (X, teacher.predict(X, verbose=0))) == 0.15
    np.testing.assert_allclose(flat(model), by_hand(iterates.seen, 0.15), atol=1e-3)
    assert average.scores[0.15] < 1e-10 < average.scores[0.05]
    before = flat(model)
    with pytest.raises(ValueError, match="accuracy"):
        average.choose(model, (X, Y), monitor="accuracy")
    assert (flat(model) == before).all()


def test_it_resumes_and_is_not_disturbed_by_another_average(tmp_path):
    def script(stop, name="broken", *extra):
        listed = [PostHocAveraging(tmp_path / name), Resume(tmp_path / f"{name}-saves"), stop]
        trained(*listed, *extra, epochs=4)
        listed[0].rebuild(model := mlp(), 0.1)
        return model

    resumed, _ = in_jobs(script, 13, 12)
    assert_same_weights(resumed, script(Terminate(), "whole"), 0)
    assert_same_weights(resumed, script(Terminate(), "beside", PolyakAveraging()), 1e-6)


@pytest.mark.only("tensorflow")
def test_two_replicas_and_xla_keep_the_same_average(tmp_path, mirrored):
    trained(PostHocAveraging(tmp_path / "a"), epochs=3, jit_compile=True, steps_per_execution=4)
    with mirrored.scope():
        trained(PostHocAveraging(tmp_path / "b"), epochs=3, cls=kerasx.Model)
    for name, model in zip("ab", models := (mlp(), mlp()), strict=True):
        PostHocAveraging(tmp_path / name).rebuild(model, 0.1)
    assert_same_weights(*models)


def test_it_counts_updates_and_takes_a_folder_over_if_told_to(tmp_path):
    count(counter(), [PostHocAveraging(tmp_path)], 9)
    model = counter(SGD(1.0, gradient_accumulation_steps=2))
    count(
        model, [average := PostHocAveraging(tmp_path, every_epochs=2, overwrite=True)], 3, steps=4
    )
    assert json.loads((tmp_path / "averages.json").read_text())["steps"] == [4, 6]
    average.rebuild(model, 0.1)
    assert w(model) == pytest.approx(by_hand(np.arange(1, 7), 0.1), 1e-5)
    with pytest.warns(UserWarning, match="only a rough average"):
        average.rebuild(model, 0.005)


def test_a_run_that_diverged_is_rebuilt_up_to_an_earlier_step(tmp_path):
    model, average = counter(), PostHocAveraging(tmp_path, [0.06])
    spoil = keras.callbacks.LambdaCallback(
        lambda e, _: e == 2 and model.set_weights([np.full((1, 1), np.nan)])
    )
    count(model, [average, spoil], 3, steps=4)
    with pytest.raises(FloatingPointError, match=r"`until_step`, of \[4, 8, 12\]"):
        average.rebuild(model, 0.06)
    assert PostHocAveraging(tmp_path).choose(model, ones(), until_step=5) in (0.05, 0.06)
    average.rebuild(model, 0.06, until_step=11)
    assert w(model) == pytest.approx(by_hand(np.arange(1, 9), 0.06), 1e-5)


def test_snapshots_of_other_averages_are_not_mixed_in(tmp_path):
    with pytest.raises(ValueError, match="would both write"):
        count(counter(), [PostHocAveraging(tmp_path), PostHocAveraging(tmp_path, [0.2])], 1)
    count(counter(), [PostHocAveraging(tmp_path, [0.1]), Resume(tmp_path / "saves")], 3)
    model, average = counter(), PostHocAveraging(tmp_path, [0.25])
    with pytest.warns(UserWarning, match="other settings"):
        count(model, [average, Resume(tmp_path / "saves")], 6)
    average.rebuild(model, 0.25)
    assert w(model) == pytest.approx(by_hand([4, 5, 6], 0.25), 1e-4)


def test_a_bad_folder_or_model_changes_no_weight(tmp_path):
    model, average = counter(), PostHocAveraging(tmp_path)
    with pytest.raises(ValueError, match="No snapshots can be read"):
        average.rebuild(model, 0.1)
    count(model, [average], 2)
    with pytest.raises(ValueError, match="architecture"):
        average.rebuild(mlp(), 0.1)
    with pytest.raises(ValueError, match="width"):
        average.rebuild(model, 0.5)
    max(tmp_path.glob("*.npz")).write_bytes(b"PK")
    with pytest.raises(ValueError, match="missing or damaged"):
        average.rebuild(model, 0.1)
    assert w(model) == 2
