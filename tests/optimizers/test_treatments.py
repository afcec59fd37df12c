import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from keras.optimizers import SGD, Adam, LossScaleOptimizer

import kerasx
from kerasx import callbacks
from kerasx.optimizers import (
    Cautious,
    GradientTreatment,
    Lookahead,
    PercentileClipping,
    SkipNonFinite,
)
from tests.helpers import assert_same_weights, count, counter, mlp, regression, values, w

X, Y = regression(32)


def applied(optimizer, gradients):
    """The weights after each gradient, from zeros."""
    weight, trail = keras.Variable(np.zeros(np.shape(gradients[0]), "float32")), []
    for grad in gradients:
        optimizer.apply([ops.convert_to_tensor(np.float32(grad))], [weight])
        trail.extend(values([weight]))
    return np.array(trail)


@given(st.integers(0, 99), st.floats(0, 100), st.integers(1, 6))
def test_the_limit_is_numpys_percentile(seed, percentile, window):
    grads = np.random.default_rng(seed).lognormal(size=(8, 2))
    norms = np.linalg.norm(grads, axis=1)
    limits = [np.percentile(norms[max(t + 1 - window, 0) : t + 1], percentile) for t in range(8)]
    expected = -np.cumsum(grads * np.minimum(limits / norms, 1)[:, None], 0)
    found = applied(PercentileClipping(SGD(1.0), percentile, window), grads)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_zero_or_infinite_norm_is_no_limit():
    optimizer = SkipNonFinite(PercentileClipping(SGD(1.0), 0))
    assert applied(optimizer, [0, 2, np.inf, 0, 3]).tolist() == [0, -2, -2, -2, -4]


def test_cautious_updates_by_hand():
    grads = np.random.default_rng(0).normal(size=(20, 6))
    weight, velocity, expected = np.zeros(6), np.zeros(6), []
    for grad in grads:
        velocity = 0.9 * velocity - 0.1 * grad
        mask = velocity * grad < 0
        weight = weight * (1 - 0.1 * 0.5) + velocity * mask / max(mask.mean(), 1e-3)
        expected.append(weight)
    found = applied(Cautious(SGD(0.1, 0.9, weight_decay=0.5)), grads)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_unused_rows_do_not_inflate_a_cautious_step():
    assert applied(Cautious(SGD(1.0)), [np.eye(1, 500)]).min() == -1


class Spoilt(keras.layers.Layer):
    """Its value is its input. Its gradient is infinite where the flag is 0."""

    def call(self, x, flag):
        return x + ops.sqrt(flag + (x - ops.stop_gradient(x))) - flag


def with_bad_batches(optimizer, keep_bad, cls=keras.Model, listed=(), **settings):
    x, flag, net = keras.Input((4,)), keras.Input((1,)), mlp()
    model = cls([x, flag], Spoilt()(net(x), flag))
    model.compile(optimizer, "mse", **settings)
    flags = np.ones((32, 1), "float32")
    flags[[1, 18]] = 0
    rows = [i for i in range(32) if keep_bad or i // 4 not in (0, 4)]
    model.fit([X[rows], flags[rows]], Y[rows], 4, 2, 0, list(listed), shuffle=False)
    return model


INSIDE = {
    "adam": lambda: Adam(kerasx.schedules.ExponentialLR(0.05, 0.9), weight_decay=0.1),
    "wrapped": lambda: Lookahead(SGD(0.05, 0.5, use_ema=True, ema_momentum=0.5), 4),
    "accumulating": lambda: PercentileClipping(SGD(0.05, gradient_accumulation_steps=2)),
    "soap": lambda: kerasx.optimizers.SOAP(0.01, precondition_every=2),
}


@pytest.mark.parametrize("inner", INSIDE.values(), ids=INSIDE)
def test_a_skipped_batch_might_never_have_been(inner):
    def listed():
        averages = [] if inner().use_ema else [callbacks.PolyakAveraging()]
        return [callbacks.ExponentialDecay(1.1), *averages]

    model = with_bad_batches(SkipNonFinite(inner()), True, listed=listed())
    assert model.history.history["skipped_batches"] == [2, 4]
    assert_same_weights(model, with_bad_batches(inner(), False, listed=listed()), 1e-4)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("how", [keras.Model, kerasx.Model, "xla"])
def test_replicas_and_xla_skip_alike(how):
    if how == "xla":
        model = with_bad_batches(SkipNonFinite(INSIDE["adam"]()), True, jit_compile=True)
    else:
        with kerasx.distribute.get_strategy("mirrored").scope():
            model = with_bad_batches(SkipNonFinite(INSIDE["adam"]()), True, how)
    assert model.history.history["skipped_batches"] == [2, 4]
    assert_same_weights(model, with_bad_batches(INSIDE["adam"](), False), 1e-4)


@keras.saving.register_keras_serializable("tests")
class Affine(GradientTreatment):
    """What a user might write, with state."""

    def __init__(self, optimizer, factor=1.0, shift=0.0, name=None):
        super().__init__(optimizer, name)
        self.factor, self.shift = factor, shift

    def create_variables(self, variables):
        self.calls = self.add_variable((), dtype="float32", name="calls")

    def treat_gradients(self, gradients, variables):
        self.calls.assign_add(1.0)
        return [grad * self.factor - self.shift for grad in gradients]

    def treat_updates(self, updates, gradients, variables):
        return [update * self.factor + self.shift for update in updates]


def test_the_outermost_sees_a_gradient_first_and_an_update_last(tmp_path):
    inner = Affine(SGD(1.0, gradient_accumulation_steps=2), shift=1.0)
    count(model := counter(Affine(inner, factor=10.0)), [], 1, steps=3)
    model.save(tmp_path / "a.keras")
    count(model := keras.saving.load_model(tmp_path / "a.keras"), [], 1, steps=1)
    assert w(model) == 2 * (10 + 1 + 1) * 10
    assert values([model.optimizer.calls, model.optimizer.optimizer.calls]) == [2, 2]


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("devices", [(), ["CPU:0"]])
def test_a_judged_treatment_may_leave_some_gradients_alone(devices):
    import tensorflow as tf

    class Doubled(GradientTreatment):
        def treat_gradients(self, gradients, variables):
            return [gradients[0] * 2, *gradients[1:]]

    with (
        tf.distribute.MirroredStrategy(devices) if devices else tf.distribute.get_strategy()
    ).scope():
        (model := mlp()).compile(SkipNonFinite(Doubled(SGD(0.1))), "mse")
    (plain := mlp()).compile(
        kerasx.optimizers.RateMultipliers(SGD(0.1), {"hidden/kernel": 2}), "mse"
    )
    for each in (model, plain):
        each.fit(X, Y, 8, 1, 0, shuffle=False)
    assert_same_weights(model, plain)


def test_what_cannot_work_is_refused():
    class Short(GradientTreatment):
        def treat_gradients(self, gradients, variables):
            return []

    with pytest.raises(ValueError, match="Short must return a list with a tensor for each"):
        applied(Short("sgd"), [1.0])
    with pytest.raises(ValueError, match="put the scaler around Cautious"):
        Cautious(LossScaleOptimizer(SGD()))
