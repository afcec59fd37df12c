import itertools
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras.optimizers import SGD

from kerasx import callbacks
from tests.helpers import (
    Push,
    Scores,
    Trail,
    assert_same_weights,
    count,
    counter,
    mlp,
    regression,
    values,
    w,
)


def ema(**arguments):
    return callbacks.ExponentialMovingAverage(0.5, warmup=False, **arguments)


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (callbacks.PolyakAveraging(2), np.mean(range(7, 13))),
        (callbacks.PolyakAveraging(9), 12),
        (callbacks.StochasticWeightAveraging(1), np.mean([6, 9, 12])),
        (callbacks.StochasticWeightAveraging(1, every_steps=4), np.mean([7, 11])),
        (ema(start_epoch=3), 11.25),
        (callbacks.ExponentialMovingAverage(0.2, 3), 12 - 0.2 * (1 + 2 / 11)),
    ],
    ids=repr,
)
def test_weightings(callback, expected):
    model = counter(steps_per_execution=2)
    count(model, [callback], 4, steps=3)
    assert w(model) == pytest.approx(expected)
    with callback.raw_weights():
        assert w(model) == 12


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_checkpoints_and_best_weights_hold_the_average(order, tmp_path):
    listed = [
        ema(),
        [
            keras.callbacks.ModelCheckpoint(tmp_path / "a.keras"),
            callbacks.SaveBest(tmp_path / "b.keras"),
        ],
        keras.callbacks.EarlyStopping(restore_best_weights=True),
    ]
    model = counter()
    history = count(model, keras.tree.flatten([listed[i] for i in order]), 4, validate=True)
    assert history["val_loss"] == [-1, -1.5, -2.25, -3.125]
    assert [w(model), *(w(keras.saving.load_model(p)) for p in tmp_path.iterdir())] == [3.125] * 3


@pytest.mark.parametrize("restore", [False, True])
def test_stopping_early_leaves_the_average(restore):
    model = counter()
    stopping = callbacks.PatienceStopping(0.01, 4, 1, restore_best_weights=restore)
    count(model, [Scores([4, 3, 2, 1, 0]), stopping, ema()], 5)
    assert w(model) == 3.125


def test_accumulated_batches_are_not_steps():
    model = counter(SGD(1.0, gradient_accumulation_steps=4))
    count(model, [ema()], 1, steps=16)
    assert w(model) == 3.125


def test_overflows_are_not_steps():
    model = counter(keras.optimizers.LossScaleOptimizer(SGD(1.0), initial_scale=2.0))
    x = np.array([[1], [np.inf], [1], [1], [np.inf], [1]], "float32")
    listed = [ema(), callbacks.ExponentialDecay(1.0)]
    model.fit(x, x, batch_size=1, shuffle=False, callbacks=listed, verbose=0)
    assert w(model) == 3.125


def test_training_is_not_disturbed():
    def train(listed):
        middle = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1)]
        model = mlp(middle=middle)
        model.compile(keras.optimizers.Adam(), "mse", jit_compile=False)
        model.fit(*data, 8, 3, 0, listed, validation_data=data, shuffle=False)
        return model

    data = regression()
    average = callbacks.PolyakAveraging(1, log_raw=True, batch_norm_data=data)
    plain, averaged = train([]), train([average])
    with average.raw_weights():
        assert_same_weights(plain, averaged, 0)


def test_raw_validation_is_logged_beside():
    history = count(counter(), [ema(log_raw=True)], 4, validate=True, validation_freq=2)
    assert (history["val_loss"], history["val_raw_loss"]) == ([-1.5, -3.125], [-2, -4])


def test_the_averaged_model_is_saved(tmp_path):
    path, seen = tmp_path / "average.keras", []
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(path.exists() and w(keras.saving.load_model(path)))
    )
    count(counter(), [ema(filepath=path, save_every_epochs=3), look], 4)
    assert (seen, w(keras.saving.load_model(path))) == ([False, False, 2.25, 2.25], 3.125)


def test_the_swap_is_undone_on_an_exception():
    model, average, seen = counter(), ema(), []

    def peek(batch, logs):
        with pytest.raises(KeyError), average.averaged_weights():
            seen.append(w(model))
            raise KeyError

    trail = Trail()
    count(model, [average, trail, keras.callbacks.LambdaCallback(on_train_batch_end=peek)], 1, 4)
    assert (seen, trail.steps) == ([1, 1.5, 2.25, 3.125], [1, 2, 3, 4])


def test_averages_of_half_precision_weights_are_float32():
    inputs = keras.Input((1,), dtype="bfloat16")
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="bfloat16")
    model = keras.Model(inputs, dense(inputs))
    model.compile(SGD(1.0), counter().loss)
    model.set_weights([np.full((1, 1), 128.0)])
    average = callbacks.ExponentialMovingAverage(0.99, warmup=False)
    count(model, [average], 10, steps=4)
    expected = 129.0
    for raw in range(130, 169):
        expected += 0.01 * (raw - expected)
    assert w(model) == round(expected) == 136
    with average.raw_weights():
        assert w(model) == 168


@pytest.mark.parametrize("recompute", [False, True])
def test_batch_norm_statistics_belong_to_the_average(recompute):
    """A bias drifts ahead of BatchNorm, pushed by a regularizer."""
    dense = keras.layers.Dense(1, bias_regularizer=Push(-1))
    norm = keras.layers.BatchNormalization(momentum=0.0, center=False, scale=False)
    model = keras.Sequential([keras.Input((1,)), dense, norm])
    model.compile(SGD(1.0), lambda y, output: 0 * keras.ops.mean(output))
    dense.kernel.assign([[10.0]])
    x = np.linspace(-2, 2, 300, dtype="float32")[:, None]
    average = callbacks.PolyakAveraging(batch_norm_data=x if recompute else None)
    model.fit(x, x, batch_size=300, epochs=20, callbacks=[average], verbose=0)
    assert values([dense.bias])[0] == pytest.approx(10.5)
    # Averaged statistics come from the forward passes, which are one step behind.
    assert values([norm.moving_mean])[0] == pytest.approx(10.5 if recompute else 9.5, abs=1e-3)
    assert values([norm.moving_variance])[0] == pytest.approx(100 * x.var(), rel=1e-3)


def test_one_layer_alone_and_two_extra_copies():
    def train(listed):
        model = mlp()
        model.compile("sgd", "mse")
        model.fit(*regression(), 8, 2, 0, listed, shuffle=False)
        return model.get_weights()

    whole = callbacks.PolyakAveraging()
    raw, averaged, head = (
        train([]),
        train([whole]),
        train([callbacks.PolyakAveraging(layer="head")]),
    )
    assert_same_weights(head, raw[:2] + averaged[2:], 1e-6)
    state = whole.get_state()
    held = sum(array.size for array in values(state["variables"] + state["later_variables"]))
    assert held == 2 * sum(array.size for array in raw) + 4


@pytest.mark.parametrize(
    ("optimizer", "other", "message"),
    [
        ({"use_ema": True}, lambda path: [], "use_ema"),
        ({}, lambda path: [keras.callbacks.BackupAndRestore(str(path))], "Resume"),
        ({}, lambda path: [callbacks.PolyakAveraging()], "same weights"),
    ],
)
def test_mixes_that_cannot_be_right_are_refused(optimizer, other, message, tmp_path):
    model = counter(SGD(1.0, **optimizer))
    with pytest.raises(ValueError, match=message):
        count(model, [ema(), *other(tmp_path)], 1)
    assert w(model) == 0


def test_a_checkpoint_loads_without_kerasx(tmp_path):
    model, path = mlp(), tmp_path / "mid.keras"
    model.compile(keras.optimizers.LossScaleOptimizer(SGD(0.01, momentum=0.5), 4.0), "mse")
    listed = [
        ema(),
        callbacks.ExponentialDecay(1.1),
        callbacks.MomentumAdjustor(0.9, 1, 3),
        keras.callbacks.ModelCheckpoint(path),
    ]
    model.fit(*regression(), 8, 2, 0, listed)
    script = (
        "import sys, warnings, keras, numpy\n"
        "warnings.simplefilter('error', UserWarning)\n"
        "model = keras.saving.load_model(sys.argv[1])\n"
        "assert 'kerasx' not in sys.modules\n"
        "numpy.savez(sys.argv[2], *[v.numpy() for v in model.weights + model.optimizer.variables])"
    )
    command = [sys.executable, "-c", script, path, tmp_path / "loaded.npz"]
    subprocess.run(command, check=True, env=os.environ)
    loaded = list(np.load(tmp_path / "loaded.npz").values())
    assert_same_weights(loaded, values(model.weights + model.optimizer.variables), 0)


def test_an_average_that_would_never_begin_is_pointed_out():
    with pytest.warns(UserWarning, match="averages nothing"):
        count(counter(), [callbacks.PolyakAveraging(2)], 2)


def test_batch_norm_data_that_does_not_fit_is_refused_before_training():
    model = counter()
    with pytest.raises(ValueError, match="`batch_norm_data` must hold inputs"):
        count(model, [callbacks.PolyakAveraging(1, batch_norm_data=np.ones((4, 3)))], 2)
    assert w(model) == 0


def test_large_and_small_weights_get_the_mean_of_their_values():
    """Between epochs the backend folds the kernel, and NumPy the bias."""
    model, seen = keras.Sequential([keras.Input((300,)), keras.layers.Dense(300)]), []
    model.compile(SGD(0.1), "mse")
    x = np.random.default_rng(0).normal(size=(70, 300)).astype("float32")

    def note(batch, logs):
        seen.append([weight.copy() for weight in watch.model.get_weights()])

    watch = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    model.fit(x, x, 1, 2, 0, [callbacks.PolyakAveraging(), watch])
    for found, each in zip(model.get_weights(), zip(*seen, strict=True), strict=True):
        np.testing.assert_allclose(found, np.mean(each, 0, "float64"), atol=1e-6)
