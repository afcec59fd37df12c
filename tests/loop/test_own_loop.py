"""Callbacks in a loop of the user's own, through `CallbackList` and `train_on_batch`."""

import itertools

import keras
import numpy as np
import pytest
from keras.callbacks import CallbackList
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks, schedules
from tests.helpers import (
    assert_same_logs,
    assert_same_weights,
    count,
    counter,
    downhill,
    mlp,
    ones,
    regression,
    w,
)

X, Y = regression(16)


def loop(model, listed, epochs, x=X, y=Y, validate=True, **params):
    hooks = CallbackList(listed, add_history=True, model=model, **params)
    hooks.on_train_begin()
    for epoch in range(params.get("initial_epoch", 0), epochs):
        hooks.on_epoch_begin(epoch)
        for start in range(0, len(x), 8):
            hooks.on_train_batch_begin(start // 8)
            logs = model.train_on_batch(x[start : start + 8], y[start : start + 8])
            hooks.on_train_batch_end(start // 8, {"loss": logs})
        logs = {}
        if validate:
            shown = hooks if validate is True else None
            logs["val_loss"] = model.evaluate(x, y, verbose=0, callbacks=shown)
        hooks.on_epoch_end(epoch, logs)
        if model.stop_training:
            break
    hooks.on_train_end()
    return model.history.history if hasattr(model, "history") else None


@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_it_equals_fit(cls, tmp_path):
    def make(name):
        model = mlp(cls)
        model.compile(SGD(schedules.CosineAnnealingLR(0.1, 20), momentum=0.5), "mse")
        return model, [
            keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras"),
            callbacks.PatienceStopping(0.5, 4, 1, restore_best_weights=True),
            callbacks.ReduceLROnPlateau(factor=0.5, patience=0, threshold=0.9),
            callbacks.ExponentialDecay(1.1),
            callbacks.OneOverEpoch(1),
            callbacks.MomentumAdjustor(0.9, 1, 3),
            callbacks.Evaluate({"half": (X[:8], Y[:8])}),
            callbacks.PolyakAveraging(1),
        ]

    (fitted, listed), (looped, own) = make("fit"), make("loop")
    expected = fitted.fit(X, Y, 8, 9, 0, listed, validation_data=(X, Y), shuffle=False).history
    del expected["loss"]
    assert len(expected["val_loss"]) == 4
    assert_same_logs(loop(looped, own, 9), expected)
    assert_same_weights(looped, fitted)
    assert_same_weights(*map(keras.saving.load_model, tmp_path.iterdir()))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_order_does_not_matter(order, tmp_path):
    path = tmp_path / "last.keras"
    listed = [
        keras.callbacks.ModelCheckpoint(path),
        callbacks.PolyakAveraging(),
        callbacks.ExponentialDecay(2.0),
    ]
    loop(counter(), [listed[i] for i in order], 3, *ones(), validate=False)
    assert w(keras.saving.load_model(path)) == pytest.approx(np.mean([1, 1.5, 1.75]))


def test_a_loop_without_epochs_and_the_model_afterwards():
    model = counter(metrics=["mae"])
    hooks = CallbackList([callbacks.PolyakAveraging(), callbacks.ExponentialDecay(2.0)])
    hooks.set_model(model)
    hooks.on_train_begin()
    for _ in range(3):
        model.train_on_batch(*ones())
    hooks.on_train_end()
    model.train_on_batch(*ones())
    assert w(model) == pytest.approx(np.mean([1, 1.5, 1.75]) + 1)


def test_a_second_loop_continues_if_given_the_initial_epoch():
    model, listed = counter(), [callbacks.PolyakAveraging()]
    loop(model, listed, 2, *ones())
    loop(model, listed, 5, *ones(), initial_epoch=2)
    assert w(model) == 3


def begun(model, listed):
    hooks = CallbackList(listed, model=model)
    hooks.on_train_begin()
    hooks.on_epoch_begin(0)
    return hooks


def test_a_fit_ends_a_loop_that_was_left():
    model = counter()
    hooks = begun(model, [callbacks.ExponentialDecay(2.0)])
    model.train_on_batch(*ones())
    count(model, [], 2)
    assert w(model) == 3
    with pytest.raises(RuntimeError, match="ends a loop of your own"):
        hooks.on_epoch_end(0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (callbacks.Resume, "cannot work in a loop of your own"),
        (lambda _: callbacks.PolyakAveraging(log_raw=True), "no validation data"),
        (lambda _: callbacks.Anneal("loss_weights.0", 0.5), "test_on_batch"),
    ],
)
def test_what_cannot_work_says_why(make, message, tmp_path):
    model = counter()
    with pytest.raises((RuntimeError, ValueError), match=message):
        begun(model, [callbacks.ExponentialDecay(2.0), make(tmp_path)])
    for _ in range(2):
        model.train_on_batch(*ones())
    assert (w(model), list(tmp_path.iterdir())) == (2, [])


def test_a_model_must_be_built_first():
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(SGD(1.0), downhill)
    with pytest.raises(ValueError, match="test_on_batch"):
        begun(model, [callbacks.PolyakAveraging()])
    model.test_on_batch(*ones())
    loop(model, [callbacks.PolyakAveraging(), callbacks.Anneal("loss_weights.0", 2.0)], 3, *ones())
    assert w(model) == 4


def test_updates_that_bypass_the_train_function_are_refused():
    model = counter()
    hooks = begun(model, [callbacks.ExponentialDecay(2.0)])
    model.optimizer.apply([keras.ops.ones((1, 1))], model.trainable_variables)
    with pytest.raises(ValueError, match="train_on_batch"):
        hooks.on_epoch_end(0)


@pytest.mark.parametrize("cls", [callbacks.PolyakAveraging, callbacks.StochasticWeightAveraging])
def test_the_average_is_never_trained(cls):
    model = counter()
    hooks = begun(model, [cls()])
    model.train_on_batch(*ones())
    model.evaluate(*ones(), verbose=0, callbacks=hooks)
    with pytest.raises(RuntimeError, match="must not be trained"):
        model.train_on_batch(*ones())


def test_validating_the_raw_weights_by_mistake_is_pointed_out():
    with pytest.warns(UserWarning, match="validated on the raw weights"):
        loop(counter(), [callbacks.PolyakAveraging()], 1, *ones(), validate="without callbacks")


def test_hooks_out_of_turn_say_what_to_do():
    with pytest.raises(RuntimeError, match="call `on_train_begin` first"):
        CallbackList([callbacks.PolyakAveraging()], model=counter()).on_epoch_begin(0)
    with pytest.raises(ValueError, match="needs `model=model`"):
        CallbackList([callbacks.PolyakAveraging()]).on_train_begin()
    hooks = CallbackList([callbacks.OneOverEpoch(1)], model=counter())
    hooks.on_train_begin()
    with pytest.raises(RuntimeError, match="need `on_epoch_begin`"):
        hooks.on_epoch_end(0)
    alone = callbacks.PolyakAveraging()
    alone.set_model(counter())
    with pytest.raises(RuntimeError, match="CallbackList"):
        alone.on_train_begin()
