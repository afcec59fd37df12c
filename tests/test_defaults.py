"""With nothing but defaults, each piece gives a model that is no worse than it should be."""

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam
from keras.optimizers.schedules import ExponentialDecay
from sklearn.datasets import load_digits

import kerasx
from kerasx import callbacks, optimizers, schedules
from kerasx.callbacks._rules import Spike
from tests.helpers import Scores, count, counter, downhill, mlp, ones, regression, values, w


def test_a_moving_average_is_about_as_good_as_the_raw_weights():
    x, y = load_digits(return_X_y=True)
    layers = [keras.Input((64,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]
    model, average = keras.Sequential(layers), callbacks.ExponentialMovingAverage()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(kerasx.data.batches((x[:1500] / 16, y[:1500]), 32), None, None, 10, 0, [average])

    def accuracy():
        return np.mean(values([model(x[1500:] / 16)])[0].argmax(-1) == y[1500:])

    with average.raw_weights():
        raw = accuracy()
    assert accuracy() > raw - 0.02 > 0.78


def test_the_wrapper_forgets_its_start_too():
    weight, optimizer, mean = keras.Variable(0.0), optimizers.Averaged(SGD(1.0), 0.999), 1
    for n in range(5):
        optimizer.apply([keras.ops.convert_to_tensor(-1.0)], [weight])
        mean += (n + 1 - mean) * 9 / (10 + n)
    with optimizer.averaged_weights():
        assert values([weight]) == [pytest.approx(mean)]


RATES = {
    "float": lambda: SGD(0.1),
    "kerasx": lambda: SGD(schedules.ExponentialLR(0.1, 1.0)),
    "stock": lambda: optimizers.Lookahead(SGD(ExponentialDecay(0.1, 1, 1.0)), 99),
}


@pytest.mark.compiled("stock")
@pytest.mark.parametrize("name", RATES)
def test_reductions_last_after_fit_and_in_files(name, tmp_path):
    model, plateau = counter(RATES[name]()), callbacks.ReduceLROnPlateau(patience=0)
    count(model, [], 1)  # This trace must not be used again.
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "a.keras")
    count(model, [Scores([1, 2, 3, 4]), checkpoint, plateau], 4)
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    for each, listed in ((model, []), (loaded, [Scores([1]), plateau])):
        before = w(each)
        count(each, listed, 1)
        assert w(each) - before == pytest.approx(1e-4, 1e-3)


def test_steps_with_and_without_the_plateau_use_the_latest_reduction():
    model, plateau = counter(RATES["kerasx"]()), callbacks.ReduceLROnPlateau("val_loss", 0.5, 0)
    for rate in (0.1, 0.05, 0.025):
        before = w(model)
        count(model, [Scores([1, 2]), plateau], 2)
        model.train_on_batch(*ones(1, 1))
        count(model, [], 1)
        assert w(model) - before == pytest.approx(2 * rate + 2 * rate / 2, 1e-4)


def test_a_callback_that_is_kept_does_not_keep_the_former_optimizers_trace():
    model, kept = counter(SGD(ExponentialDecay(1.0, 1, 1.0))), callbacks.ExponentialDecay(1.0)
    for listed in ([], [kept]):
        count(model, listed, 1)
    model.compile(SGD(ExponentialDecay(0.5, 1, 1.0)), downhill)
    count(model, [], 1)
    assert w(model) == 2.5


def test_a_setting_that_is_changed_between_fits_is_used():
    model = counter(optimizers.Lookahead(SGD(schedules.ExponentialLR(1.0, 1.0)), 99))
    count(model, [], 1)
    model.optimizer.learning_rate = schedules.ExponentialLR(0.5, 1.0)
    count(model, [], 1)
    model.optimizer.clipvalue = 0.5
    count(model, [], 1)
    assert w(model) == 1 + 0.5 + 0.25


def test_a_finished_run_that_is_fitted_again_is_not_reduced_twice(tmp_path):
    model = counter(RATES["kerasx"]())
    for _ in range(2):
        plateau = callbacks.ReduceLROnPlateau(patience=0)
        count(model, [Scores([1, 2]), plateau, callbacks.Resume(tmp_path)], 2)
        assert float(model.optimizer.learning_rate) == pytest.approx(0.01)


def first_spike(losses):
    rule = Spike(10.0)
    return next((loss for loss in losses if rule.update({"loss": (loss, 8)})), None)


def test_a_spike_is_measured_against_the_usual_loss():
    assert first_spike([1e4, 1, 500]) == first_spike([1e4, *[1] * 5, 500]) == 500
    assert first_spike(3.0 ** np.arange(9)) == 81
    assert first_spike([*[1] * 9, 3, 9, 27]) == 27
    assert first_spike([0.05, 0.02, 0.01, -0.01, 0.02, 0.3, 0.3, 9]) == 9  # It passes through 0.
    assert first_spike([*0.5 ** np.arange(12), 0.01, -5, 0.02]) is None


def rollbacks(losses, batch_size, every, epochs=1):
    """Each example's loss is its target, and the weight stays 0."""
    model, rollback = counter(), callbacks.Rollback(every, factor=0.5)
    model.compile(SGD(0.1), "mae")
    x = np.zeros((len(losses), 1))
    model.fit(x, np.array(losses), batch_size, epochs, 0, [rollback], shuffle=False)
    return rollback.rollbacks


def test_a_high_first_loss_hides_no_spike():
    with pytest.warns(UserWarning, match="a loss of 500"):
        assert rollbacks([1e4] * 2 + [1] * 6 + [500] * 2, 1, 2) == 1


def test_one_hard_example_in_a_small_last_batch_is_no_divergence():
    assert rollbacks([1] * 96 + [400], 32, 3, epochs=4) == 0


def prodigy_d(optimizer, frozen):
    model = mlp()
    model.get_layer("hidden").trainable = not frozen
    model.compile(optimizer, "mse")
    model.fit(*regression(40), 4, 4, 0, shuffle=False)
    return float(values([optimizer.d])[0]), model.get_weights()[-2]


@pytest.mark.compiled("0")
@pytest.mark.parametrize("factor", [0, 0.5])
def test_prodigy_takes_a_multiplier_for_a_part_of_the_learning_rate(factor):
    multipliers = {".*": factor} if factor else {"hidden": 0}
    found = prodigy_d(optimizers.RateMultipliers(optimizers.Prodigy(), multipliers), False)
    expected = prodigy_d(optimizers.Prodigy(factor or 1.0), not factor)
    assert found[0] == pytest.approx(expected[0], 0.02)
    np.testing.assert_allclose(found[1], expected[1], atol=0.02)


@pytest.mark.compiled("bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_prodigy_trains_half_precision_weights(dtype, tmp_path):
    layer = keras.layers.Dense(2, dtype=dtype, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((4,)), layer])
    model.compile(optimizers.RateMultipliers(optimizers.Prodigy(), {"kernel": 0.5}), "mse")
    losses = model.fit(*regression(64), 8, 25, 0, shuffle=False).history["loss"]
    assert losses[-1] < 0.03 * losses[0]
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_equal(values(loaded.optimizer.variables), values(model.optimizer.variables))


def test_an_attribute_reaches_the_wrapper_that_uses_it():
    def trained(optimizer):
        model = mlp()
        model.compile(optimizer, "mse")
        model.fit(*regression(8), shuffle=False, verbose=0)
        return model.get_weights()

    inner = optimizers.SAM(keras.optimizers.RMSprop(rho=0.8))
    outer = optimizers.Lookahead(keras.optimizers.LossScaleOptimizer(inner))
    outer.rho, outer.dynamic_growth_steps, outer.epsilon = 0.5, 7, 0.1
    assert (outer.rho, inner.rho, inner.optimizer.rho, inner.optimizer.epsilon) == (
        0.5,
        0.5,
        0.8,
        0.1,
    )
    assert outer.inner_optimizer.dynamic_growth_steps == 7
    (late := optimizers.Lookahead(optimizers.SAM(Adam()))).rho = 0.5
    np.testing.assert_equal(
        trained(late), trained(optimizers.Lookahead(optimizers.SAM(Adam(), 0.5)))
    )
