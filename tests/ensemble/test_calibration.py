"""`calibrate` against scikit-learn, on members whose logits are their inputs."""

import keras
import numpy as np
import pytest
from keras.losses import BinaryCrossentropy, SparseCategoricalCrossentropy
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import kerasx
from kerasx.ensemble import Ensemble
from tests.helpers import mlp, regression, values

RNG = np.random.default_rng(0)
# A fifth are positive.
LOGITS = (1.5 * RNG.normal(size=(3000, 1)) - 1.9).astype("float32")
POSITIVE = (RNG.random(LOGITS.shape) < special.expit(LOGITS)).astype("float32")
SCORES = (1.5 * RNG.normal(size=(3000, 3)) + np.log([16, 3, 1])).astype("float32")
CLASSES = (SCORES + RNG.gumbel(size=SCORES.shape)).argmax(-1)


def made(units, scale, shift, activation=None, combine="mean", members=2):
    def member():
        last = keras.layers.Dense(units, activation)
        model = keras.Sequential([keras.Input((units,)), last])
        last.set_weights([scale * np.eye(units), scale * np.broadcast_to(shift, units)])
        return model

    ensemble = Ensemble([member() for _ in range(members)], combine=combine)
    loss = BinaryCrossentropy if units == 1 else SparseCategoricalCrossentropy
    ensemble.compile(loss=loss(from_logits=activation is None))
    return ensemble


def error(y, p):
    (metric := kerasx.metrics.ExpectedCalibrationError()).update_state(y, p)
    return values([metric.result()])[0]


@pytest.mark.compiled("200-sigmoid-mean", "200-None-probabilities")
@pytest.mark.parametrize(("activation", "combine"), [("sigmoid", "mean"), (None, "probabilities")])
@pytest.mark.parametrize("scale", [1, 200])
def test_a_shifted_base_rate_is_corrected_as_by_platt_scaling(activation, combine, scale, tmp_path):
    ensemble = made(1, scale, np.log(5), activation, combine)  # As after class_weight={0: 1, 1: 5}.
    before = ensemble.predict(LOGITS, 3000, 0)
    assert error(POSITIVE, before) >= abs(before.mean() - POSITIVE.mean()) - 1e-4 > 0.2
    ensemble.calibrate(LOGITS, POSITIVE, batch_size=1000)
    platt = LogisticRegression(C=1e9, tol=1e-9).fit(LOGITS.astype(float), POSITIVE[:, 0])
    expected = platt.predict_proba(LOGITS)[:, 1:]
    ensemble.save(tmp_path / "a.keras")
    for each in (ensemble, keras.saving.load_model(tmp_path / "a.keras")):
        np.testing.assert_allclose(each.predict(LOGITS, 3000, 0), expected, atol=1e-3)
    found = ensemble.evaluate(LOGITS, POSITIVE, 3000, 0)
    assert found == pytest.approx(log_loss(POSITIVE, expected), 1e-3)
    entropy = special.entr(expected) + special.entr(1 - expected)
    np.testing.assert_allclose(ensemble.predict_entropy(LOGITS, verbose=0), entropy, atol=3e-3)
    assert ensemble.temperature == pytest.approx(scale / platt.coef_.item(), 1e-3)


@pytest.mark.compiled("softmax-mean")
@pytest.mark.parametrize(("activation", "combine"), [("softmax", "mean"), (None, "probabilities")])
def test_imbalanced_classes_get_their_shares_back(activation, combine):
    ensemble = made(3, 300, -np.log([16, 3, 1]), activation, combine)
    ensemble.calibrate(SCORES, CLASSES, batch_size=1000)
    found = ensemble.predict(SCORES, 3000, 0).astype(float)
    np.testing.assert_allclose(found.mean(0), np.bincount(CLASSES) / 3000, atol=1e-3)
    best = log_loss(CLASSES, LogisticRegression(C=1e9).fit(SCORES, CLASSES).predict_proba(SCORES))
    assert best - 1e-4 < -np.log(found[np.arange(3000), CLASSES]).mean() < best + 2e-3
    assert ensemble.logit_bias.shape == (3,)


def test_rounded_probabilities_without_their_logits_are_refused():
    ensemble = made(1, 200, 0, "sigmoid", lambda stacked: stacked[0])
    with pytest.raises(ValueError, match="rounded to a wrong 0 or 1"):
        ensemble.calibrate(LOGITS, POSITIVE, batch_size=3000)


def test_a_bias_that_would_only_fit_noise_is_left_out():
    ensemble = made(3, 2, 0, members=1)
    ensemble.calibrate(SCORES[:300], CLASSES[:300], batch_size=300)

    def loss(t):
        return log_loss(CLASSES[:300], special.softmax(2.0 * SCORES[:300].astype(float) / t, -1))

    expected = optimize.minimize_scalar(loss, bounds=(1, 9), options={"xatol": 1e-6}).x
    assert (ensemble.temperature, ensemble.logit_bias) == (pytest.approx(expected, 1e-4), 0)


def test_a_class_without_held_out_examples_keeps_its_logit():
    ensemble, rows = made(3, 1, [0, 2, 0], members=1), CLASSES < 2
    ensemble.calibrate(SCORES[rows], CLASSES[rows], batch_size=3000)

    def loss(point):
        logits = (SCORES[rows] + [0, 2, 0]) / point[0] + [point[1], -point[1], 0]
        return -special.log_softmax(logits, -1)[np.arange(rows.sum()), CLASSES[rows]].mean()

    temperature, bias = optimize.minimize(loss, [1, 0]).x
    assert ensemble.temperature == pytest.approx(temperature, 1e-3)
    np.testing.assert_allclose(ensemble.logit_bias, [bias, -bias, 0], 1e-3)
    share = special.softmax(ensemble.predict(SCORES, 3000, 0), -1)[:, 2].mean()
    assert share > (CLASSES == 2).mean() / 3
    with pytest.raises(ValueError, match=r"at least two classes .* only class 1"):
        ensemble.calibrate(SCORES[CLASSES == 1], CLASSES[CLASSES == 1], batch_size=3000)


def test_a_label_that_is_always_off_gets_no_bias():
    ensemble = made(2, 1, 2, members=1)
    ensemble.compile(loss=BinaryCrossentropy(from_logits=True))
    x, y = np.hstack([LOGITS, LOGITS]), np.hstack([POSITIVE, 0 * POSITIVE])
    ensemble.calibrate(x, y, batch_size=3000)
    assert ensemble.logit_bias[0] < -0.5 and ensemble.logit_bias[1] == 0


def test_a_part_of_the_training_rows_is_predicted_out_of_fold():
    x, y = regression(90, outputs=3)
    ensemble = Ensemble([mlp(seed=n, outputs=3) for n in range(3)], folds=True)
    ensemble.compile(loss=SparseCategoricalCrossentropy(from_logits=True))
    own = np.arange(90) % 3
    assert (ensemble.make_folds(x, folds=10 * own) == own).all()
    unseen, labels = ensemble.predict_out_of_fold(x, verbose=0), y.argmax(-1)
    alone = made(3, 1, 0, members=1)
    alone.calibrate(unseen[:40], labels[:40])
    assert ensemble.calibrate(x[:40], labels[:40]) == pytest.approx(alone.temperature, 1e-3)
    for wrong, message in ((own % 2, "3 different numbers"), (own[1:], "90 whole numbers")):
        with pytest.raises(ValueError, match=message):
            ensemble.make_folds(x, folds=wrong)
