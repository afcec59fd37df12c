import random

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits

import kerasx
from tests.helpers import assert_same_weights, count, counter, mlp, ones, regression, values, w

X, Y = regression(64)


def noisy(optimizer):
    model = mlp(middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.2, seed=0)])
    model.compile(optimizer, "mse")
    return model


def test_each_batch_takes_the_next_rate(capsys):
    result = kerasx.find_learning_rate(
        counter(), ones(4), start=0.01, stop=1, steps=11, batch_size=1
    )
    rates = np.geomspace(0.01, 1, 11)
    np.testing.assert_allclose(result.rates, rates)
    np.testing.assert_allclose(result.losses, rates - np.cumsum(rates), atol=1e-6)
    assert "11/11" in capsys.readouterr().out
    assert result.plot().get_xscale() == "log"


@pytest.mark.parametrize("trained", [False, True])
def test_training_goes_on_as_if_it_had_never_run(trained):
    tested, untouched = (noisy(keras.optimizers.SGD(0.01, momentum=0.9)) for _ in range(2))
    for model in (tested, untouched) if trained else ():
        model.fit(X, Y, shuffle=False, verbose=0)
    states = random.getstate(), np.random.get_state()[1].tolist()
    result = kerasx.find_learning_rate(tested, (X, Y), stop=1e6, steps=40, verbose=0)
    assert len(result.rates) < 40  # It diverged.
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states
    for model in (tested, untouched):
        model.fit(X, Y, shuffle=False, verbose=0)
    assert_same_weights(
        *(values(m.variables + m.optimizer.variables) for m in (tested, untouched)), 0
    )


def test_ctrl_c_leaves_everything_as_it_was():
    class Impatient(keras.utils.PyDataset):
        num_batches, epochs = 1, 0

        def __getitem__(self, index):
            return X, Y

        def on_epoch_begin(self):
            self.epochs += 1
            if self.epochs == 5:
                raise KeyboardInterrupt

    model = noisy("adam")
    model.fit(X, Y, verbose=0)
    before = values(model.variables + model.optimizer.variables)
    with pytest.raises(KeyboardInterrupt):
        kerasx.find_learning_rate(model, Impatient(), start=0.01, verbose=0)
    assert_same_weights(values(model.variables + model.optimizer.variables), before, 0)


@pytest.mark.parametrize("cls", [keras.optimizers.SGD, keras.optimizers.Adam])
def test_the_suggestion_trains_the_digits_well(cls):
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order].astype("float32") / 16, y[order]
    hidden = [keras.layers.Dense(units, "relu") for units in (256, 128)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
    model.compile(cls(), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    train = x[:1440], y[:1440]
    model.optimizer.learning_rate = kerasx.find_learning_rate(model, train, verbose=0).suggestion
    model.fit(kerasx.data.batches(train, 32), epochs=10, verbose=0)
    assert model.evaluate(x[1440:], y[1440:], verbose=0)[1] > 0.94


def test_trainers_can_be_tested_too():
    ensemble = kerasx.ensemble.Ensemble([counter(), counter()])
    ensemble.compile(loss=ensemble.members[0].loss)
    result = kerasx.find_learning_rate(ensemble, ones(), start=0.1, stop=1, steps=10, verbose=0)
    np.testing.assert_allclose(result.losses, result.rates - np.cumsum(result.rates), atol=1e-6)
    assert not np.any(ensemble.get_weights())


@pytest.mark.parametrize(
    "arguments", [{"start": 0}, {"stop": 1e-9}, {"steps": 3}, {"monitor": "los"}], ids=str
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        kerasx.find_learning_rate(counter(), ones(), **arguments, verbose=0)


def test_a_test_in_mid_fit_leaves_the_run_as_it_was():
    def look(epoch, logs):
        kerasx.find_learning_rate(model, ones(), steps=10, verbose=0)

    model = counter()
    listed = [kerasx.callbacks.ExponentialDecay(2.0), keras.callbacks.LambdaCallback(None, look)]
    count(model, [*listed, kerasx.callbacks.PolyakAveraging()], 2)
    count(model, [], 1)
    assert w(model) == pytest.approx(1.25 + 1)


def test_accumulating_equal_batches_gives_the_same_suggestion():
    def suggestion(steps):
        model = mlp()
        model.compile(keras.optimizers.SGD(gradient_accumulation_steps=steps), "mse")
        data = np.tile(X[:4], (32, 1)), np.tile(Y[:4], (32, 1))
        whole = kerasx.data.batches(data, 128)
        return kerasx.find_learning_rate(model, whole, start=1e-3, steps=13, verbose=0).suggestion

    assert suggestion(8) == suggestion(None) == pytest.approx(0.1)
