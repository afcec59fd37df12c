"""Pieces that `fit` cannot see among its arguments, and a `fit` that is older than kerasx."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks
from kerasx.data import batches
from tests.data.test_batches import X, order, seen
from tests.helpers import Interrupt, Scores, count, counter, downhill, skip_on_old_keras, w

HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith(("on_", "set_"))]


def forwarding(inner, held=True):
    """A user's callback that passes every hook on. Unless `held`, only a closure knows `inner`."""

    def forward(name):
        return lambda self, *args, **kwargs: getattr(inner, name)(*args, **kwargs)

    outer = type("Forward", (keras.callbacks.Callback,), {name: forward(name) for name in HOOKS})()
    outer._callbacks = [inner] if held else []
    return outer


@pytest.mark.parametrize("held", [True, False])
def test_callbacks_inside_a_users_callback(held):
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), downhill)
    inner = [
        callbacks.ExponentialDecay(2.0),
        callbacks.PolyakAveraging(),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=0),
    ]
    listed = [*(forwarding(one, held) for one in inner), Scores([1, 1, 1, 1])]
    assert count(model, listed, 3)["learning_rate"] == pytest.approx([1, 0.5, 0.125])
    count(model, listed, 4, initial_epoch=3)
    assert w(model) == pytest.approx(np.cumsum([1, 0.5, 0.125, 0.03125]).mean())


def test_a_callback_list_inside_a_users_callback():
    model = counter()
    inner = keras.callbacks.CallbackList(
        [callbacks.PolyakAveraging(), callbacks.OneOverEpoch(1, 1)]
    )
    count(model, [forwarding(inner)], 3)
    assert w(model) == pytest.approx(np.cumsum([1, 1 / 2, 1 / 3]).mean())


def test_resume_inside_a_users_callback(tmp_path):
    def listed():
        return [callbacks.PolyakAveraging(), forwarding(callbacks.Resume(tmp_path))]

    with pytest.raises(KeyboardInterrupt):
        count(counter(), [*listed(), Interrupt(2)], 5)
    model = counter()
    assert count(model, listed(), 5)["loss"] == [0, -1, -2, -3, -4]
    assert w(model) == 3


def test_a_callback_that_is_only_referred_to_does_nothing():
    model, watcher = counter(), keras.callbacks.Callback()
    watcher.earlier = callbacks.ExponentialDecay(2.0)
    assert list(count(model, [watcher], 3)) == ["loss"]
    assert w(model) == 3


def test_a_resume_that_is_held_but_never_called_skips_nothing_in_silence(tmp_path):
    count(counter(), [callbacks.Resume(tmp_path)], 2)
    holder = keras.callbacks.Callback()
    holder.resume = callbacks.Resume(tmp_path)
    with pytest.raises(RuntimeError, match="does not pass"):
        count(counter(), [holder], 2)


class Doubled(keras.utils.PyDataset):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return 2 * x, y

    def on_epoch_begin(self):
        self.inner.on_epoch_begin()

    def on_epoch_end(self):
        self.inner.on_epoch_end()


def test_batches_inside_a_users_dataset():
    expected = [[2 * row for row in order(batches(X, 3), epoch)[:8]] for epoch in range(4)]
    data = Doubled(batches((X, X), 4, drop_remainder=True))
    assert seen(data, epochs=4, shuffle=False) == expected
    assert seen(data, epochs=4, initial_epoch=2, shuffle=False) == expected[2:]
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    np.testing.assert_array_equal(model.predict(data, verbose=0), 2 * X)


BOUND_EARLY = """
import sys, keras, numpy as np
from tests.helpers import Interrupt, assert_same_weights, mlp, regression

models = [mlp() for _ in range(3)]
fits, predict = [model.fit for model in models[:2]], models[1].predict
import kerasx
from kerasx import callbacks

data = regression()
for index, fit in enumerate([*fits, models[2].fit]):
    models[index].compile("sgd", "mse")
    listed = [
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        callbacks.ExponentialDecay(1.1),
        callbacks.PolyakAveraging(log_raw=True),
    ]
    listed += [callbacks.Resume(sys.argv[1])] * (index < 2) + [Interrupt(2)] * (index == 0)
    try:
        fit(kerasx.data.batches(data, 8), epochs=4, validation_data=data, callbacks=listed)
    except KeyboardInterrupt:
        pass
assert_same_weights(*models[1:], 0)
assert models[1].history.history == models[2].history.history
assert (predict(kerasx.data.batches(data[0], 32)) == models[2].predict(data[0])).all()
"""


def test_a_fit_that_was_bound_before_the_import(tmp_path):
    command = [sys.executable, "-c", BOUND_EARLY, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("kind", ["model", "callback", "scaled"])
def test_an_optimizer_that_copies_the_weights_as_it_is_built_keeps_them(kind):
    skip_on_old_keras("has no ScheduleFreeAdamW")
    rule = keras.optimizers.ScheduleFreeAdamW(0.01, beta_1=0.5, weight_decay=None)
    rule = keras.optimizers.LossScaleOptimizer(rule) if kind == "scaled" else rule
    model = counter(rule, keras.Model if kind == "callback" else kerasx.Model)
    model.set_weights([np.full((1, 1), 5.0)])
    count(model, [callbacks.TimeLimit(1e6)] * (kind == "callback"), 1)
    assert w(model) == pytest.approx(5.01, abs=1e-5)  # The first step is one learning rate long.
