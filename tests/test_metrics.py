import contextlib

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from scipy import special

import kerasx
from kerasx.metrics import ExpectedCalibrationError
from tests.helpers import mlp, regression, seeded, values


def by_hand(p, y, weights=1, bins=15):
    """`p` has the classes last, or is the probability that `y` is 1."""
    confidence, correct = (p, y) if p.shape == y.shape else (p.max(-1), p.argmax(-1) == y)
    weights, gap = np.broadcast_to(weights, y.shape), 0
    for low in range(bins):
        inside = (confidence > low / bins) & (confidence <= (low + 1) / bins)
        if total := weights[inside].sum():
            means = [np.average(x[inside], weights=weights[inside]) for x in (confidence, correct)]
            gap += total * abs(means[0] - means[1])
    return gap / weights.sum()


def error(y, p, weights=None, **settings):
    metric = ExpectedCalibrationError(**settings)
    for part in (slice(4), slice(4, None)):
        metric.update_state(y[part], p[part], None if weights is None else weights[part])
    return values([metric.result()])[0]


@given(st.integers(0, 99), st.sampled_from([(8,), (8, 8)]), st.sampled_from([1, 15]))
def test_each_form_of_the_data_agrees_with_numpy(seed, shape, bins):
    rng = np.random.default_rng(seed)
    z, y, weights = 2 * rng.normal(size=(*shape, 3)), rng.integers(0, 3, shape), rng.random(8)
    p, each = special.softmax(z, -1), weights.reshape(8, *[1] * (len(shape) - 1))
    expected = pytest.approx(by_hand(p, y, each, bins), abs=1e-5)
    assert error(y, p, weights, bins=bins) == expected
    assert error(y[..., None], z, weights, bins=bins, from_logits=True) == expected
    assert error(np.eye(3)[y], p, each, bins=bins) == expected
    assert error(y, p, ignore_class=1) == pytest.approx(by_hand(p, y, y != 1), abs=1e-5)
    on, labels = special.expit(z), np.eye(3)[y]
    found = error(labels, z, from_logits=True, multi_label=True)
    assert found == pytest.approx(by_hand(on, labels), abs=1e-5)
    found = error(labels[..., 0], on[..., :1])
    assert found == pytest.approx(by_hand(on[..., 0], labels[..., 0]), abs=1e-5)


def test_targets_of_a_hinge_loss_count_and_unknown_classes_give_nan():
    p, y = np.linspace(0.1, 0.9, 8), np.arange(8) % 2
    assert error(2 * y - 1, p) == pytest.approx(error(y, p))
    both = np.stack([1 - p, p], -1)
    assert np.isnan(error(2 * y, both)) and np.isnan(error(2 * y, p))
    assert error(2 * y, both, ignore_class=2) == pytest.approx(error(y, both, 1.0 - y))


def test_a_bin_includes_its_upper_edge():
    p = np.array([[0.75, 0.25], [0.7, 0.3], [1.0, 0.0]] * 2)
    assert error(np.array([0, 1, 0] * 2), p, bins=4) == pytest.approx(0.45 / 3)


def test_logits_that_are_taken_for_probabilities_give_nan():
    assert np.isnan(error(np.zeros(8), np.tile([0.5, -0.2], (8, 1))))


def test_in_fit_it_leaves_out_padding_and_is_better_when_lower():
    words, x = keras.Input((4,), dtype="int32"), np.random.default_rng(0).integers(0, 5, (9, 4))
    model = seeded(keras.Model(words, layers.Embedding(5, 3, mask_zero=True)(words)), 0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=[ExpectedCalibrationError(from_logits=True, name="gap")])
    stop = kerasx.callbacks.PatienceStopping(0, 5, monitor="val_gap")
    logs = model.fit(x, x % 3, 4, 2, 0, [stop], validation_data=(x, x % 3)).history
    p = special.softmax(model.predict(x, verbose=0), -1)
    assert logs["val_gap"][-1] == pytest.approx(by_hand(p, x % 3, x > 0), abs=1e-5)
    assert stop.best_epoch == 1 + np.argmin(logs["val_gap"])


@pytest.mark.only("tensorflow")
def test_two_replicas_pool_their_bins(mirrored):
    x, found = regression(33)[0], []
    for scope in (contextlib.nullcontext(), mirrored.scope()):
        with scope:
            model = mlp(kerasx.Model)
            model.compile("sgd", "mse", metrics=[ExpectedCalibrationError(from_logits=True)])
        found.append(model.evaluate(x, np.eye(2)[np.arange(33) % 2], 8, 0)[1])
    expected = by_hand(special.softmax(model.predict(x, verbose=0), -1), np.arange(33) % 2)
    assert found == pytest.approx([expected] * 2, abs=1e-5)


def test_the_reliability_plot_shows_each_bin():
    p = np.array([[0.6, 0.4], [0.3, 0.7], [0.9, 0.1]])
    ax = kerasx.plots.plot_reliability([0, 0, 0], p, label="raw", bins=4)
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[0.65, 0.5], [0.9, 1]], atol=1e-6)
    assert ax.get_legend().get_texts()[0].get_text() == "raw (calibration error 0.133)"
    with pytest.raises(ValueError, match="from_logits"):
        kerasx.plots.plot_reliability([0, 0, 0], 3 * p)
    names = ["cat", "dog", "cat"]
    for labels in (names, np.array(names, "S"), np.array(names, object)):
        with pytest.raises(ValueError, match=r"y_true.* not text.*cat"):
            kerasx.plots.plot_reliability(labels, p)
