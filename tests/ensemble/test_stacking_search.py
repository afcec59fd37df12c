"""`Stacking` reaches the best weights where a plain search in float32 does not."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import optimize, special
from sklearn.linear_model import LinearRegression, LogisticRegression

from kerasx.ensemble import Ensemble, Stacking
from tests.ensemble.test_combining import BINARY, SPARSE, drawn, predicted, uniform


def noisy_copies(mean=0.0, spread=1.0, steps=()):
    """Three members' predictions on the last axis, and what they predict."""
    random = np.random.default_rng(0)
    truth = random.normal(size=(200, *steps, 1))
    each = truth + random.normal(size=(200, *steps, 3)) * [0.3, 0.5, 1]
    return mean + spread * each, mean + spread * truth


def column(index, shape=(3,)):
    inputs = keras.Input(shape)
    pick = layers.Dense(1, kernel_initializer=keras.initializers.Constant(np.eye(3)[:, [index]]))
    return keras.Model(inputs, pick(layers.Masking()(inputs) if shape[1:] else inputs))


@pytest.mark.parametrize("case", ["a low member", "a constant member", "zero weights", "padding"])
def test_stacking_suits_a_far_mean_that_not_all_predictions_share(case):
    x, y = noisy_copies(2000, steps=[4] * (case == "padding"))
    counted = uniform(*y.shape[:-1]) < (0.4 if case in ("zero weights", "padding") else 1)
    x[~counted] = y[~counted] = 0
    x[..., 2] = {"a low member": x[..., 2] - 600, "a constant member": 2000}.get(case, x[..., 2])
    ensemble = Ensemble(lambda index: column(index, x.shape[1:]), 3, combine=Stacking())
    ensemble.compile(loss="mse")
    ensemble.fit_combiner(x, y, 1.0 * counted if case == "zero weights" else None, batch_size=256)
    expected = LinearRegression().fit(x[counted], y[counted]).predict(x[counted])
    np.testing.assert_allclose(predicted(ensemble, x)[counted], expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("beside", ["Stacking", "mean", "no loss"])
@pytest.mark.parametrize("nest", [dict, lambda **heads: list(heads.values())], ids=["dict", "list"])
def test_a_head_with_a_large_loss_does_not_hide_another_from_stacking(beside, nest):
    def member(index):
        inputs = keras.Input((3,))
        own = column(index)(inputs)
        pascals = layers.Rescaling(1000, 101325, name="pascals")(own)
        return keras.Model(inputs, nest(rain=layers.Identity(name="rain")(own), pascals=pascals))

    x, truth = noisy_copies()
    y = nest(rain=1.0 * (uniform(200, 1) < special.expit(2 * truth)), pascals=101325 + 1000 * truth)
    combine = {"rain": Stacking(), "pascals": "mean" if beside == "mean" else Stacking()}
    ensemble = Ensemble(member, 3, combine=combine)
    ensemble.compile(loss=nest(rain=BINARY, pascals=None if beside == "no loss" else "mse"))
    loss = ensemble.fit_combiner(x, y, batch_size=256)
    assert loss == pytest.approx(ensemble.evaluate(x, y, 256, 0, return_dict=True)["loss"], 1e-4)
    keys = nest(rain=0, pascals=1) if nest is not dict else ["rain", "pascals"]
    (rain, labels), (pascals, truth) = ((predicted(ensemble, x)[key], y[key]) for key in keys)
    expected = LogisticRegression(C=1e9, tol=1e-9).fit(x, labels[:, 0]).predict_proba(x)
    np.testing.assert_allclose(special.expit(rain), expected[:, 1:], atol=3e-3)
    fitted = LinearRegression().fit(x, truth).predict(x)
    expected = fitted if beside == "Stacking" else 101325 + 1000 * x.mean(1, keepdims=True)
    np.testing.assert_allclose(pascals, expected, atol=20, rtol=0)


def stacked(loss, shape=(3, 1), **arguments):
    """An ensemble whose member `i` predicts `x[:, i]`."""

    def member(index):
        inputs = keras.Input(shape)
        return keras.Model(inputs, inputs[:, index])

    (ensemble := Ensemble(member, 3, combine=Stacking(**arguments))).compile(loss=loss)
    return ensemble


@pytest.mark.parametrize("case", ["accurate members", "rows of 0", "a diverged member", "no bias"])
def test_stacking_suits_predictions_that_dwarf_their_differences(case):
    x, y = noisy_copies()
    level = {"accurate members": 4000 * (uniform(200, 1) - 0.5)}.get(case, 2000)
    x, y = (x * [1, 1, 1e5], y) if case == "a diverged member" else (x + level, y + level)
    if case == "rows of 0":
        x[:3] = y[:3] = 0
    ensemble = stacked("mse", use_bias=case != "no bias")
    ensemble.fit_combiner(x[..., None], y, batch_size=256)
    expected = LinearRegression(fit_intercept=case != "no bias", tol=0).fit(x, y).predict(x)
    np.testing.assert_allclose(predicted(ensemble, x[..., None]), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("least", [-1e9, -np.inf])
def test_masked_classes_do_not_count(least):
    z = 4 * uniform(200, 1, 4) + uniform(200, 3, 4) * [[1], [3], [6]]
    allowed = (uniform(200, 4) < 0.7) | (np.arange(4) == 0)
    classes = drawn(special.softmax(np.where(allowed, z[:, 0], -np.inf), -1))

    def log_loss(weights):
        combined = np.where(allowed, weights[:3] @ z + weights[3:], -np.inf)
        return -special.log_softmax(combined, -1)[np.arange(200), classes].mean()

    x = np.where(allowed[:, None], z, least)
    found = stacked(SPARSE, (3, 4)).fit_combiner(x, classes, batch_size=256)
    assert found == pytest.approx(optimize.minimize(log_loss, np.zeros(7)).fun, rel=1e-4)


def test_rates_stay_positive():
    x, rates = map(np.exp, noisy_copies(-1))
    counts = np.random.default_rng(0).poisson(rates)

    def poisson(weights):
        rates = x @ weights[:3, None] + weights[3]
        return np.mean(rates - counts * np.log(rates + 1e-7))

    best = optimize.minimize(poisson, np.ones(4), bounds=[(0, None)] * 4)
    ensemble = stacked("poisson")
    found = ensemble.fit_combiner(x[..., None], counts, batch_size=256)
    assert found == pytest.approx(best.fun, rel=1e-4)
    assert predicted(ensemble, 100 * np.eye(4, 3)[..., None]).min() >= 0


def test_a_step_to_where_the_loss_is_undefined_is_shortened():
    class Shifted(keras.Layer):
        def build(self, shape):
            self.shift = self.add_weight((), "zeros")

        def call(self, each):
            return each[0] + self.shift

    x = np.full((8, 3), 5.0)
    (ensemble := Ensemble(column, 3, combine=(layer := Shifted()))).compile(loss="poisson")
    ensemble.fit_combiner(x, np.full((8, 1), 0.1))
    assert layer.get_weights()[0] == pytest.approx(-4.9, abs=1e-2)


def test_heads_that_share_a_loss_are_searched_together():
    class OfTheSum(keras.Loss):
        def call(self, y_true, y_pred):
            a, b = (y_true[name] - y_pred[name] for name in "ab")
            return a**2 + b**2 + 10 * (a + b) ** 2

    def member(index):
        own = column(index)(inputs := keras.Input((3,)))
        return keras.Model(inputs, {"both": {"a": own + 2, "b": 3 * own - 5}})

    x, _ = noisy_copies()
    y = {"both": {"a": x[:, :1], "b": x[:, 1:2]}}
    ensemble = Ensemble(member, 3, combine={"both/a": Stacking(), "both/b": Stacking()})
    ensemble.compile(loss={"both": OfTheSum()})
    assert ensemble.fit_combiner(x, y, batch_size=256) < 1e-6


def test_former_weights_do_not_count_and_are_kept_if_the_data_is_refused():
    x, y = (each[..., None] for each in noisy_copies())
    (ensemble := stacked("mse", (3, None, 1))).fit_combiner(x[..., None], y)
    before = ensemble.get_weights()
    assert np.ptp(before[-2]) > 0.3
    batches = [(x[..., None], y), (np.ones((1, 3, 2, 1)), np.full((1, 2, 1), np.nan))]
    with pytest.raises(ValueError, match="a loss of nan"):
        ensemble.fit_combiner(iter(batches), steps=2)
    np.testing.assert_equal(ensemble.get_weights(), before)
    ensemble.fit_combiner(x[:, [0, 0, 0], None], y)  # As the members of one set, out of fold.
    assert np.ptp(ensemble.get_weights()[-2]) < 1e-6
