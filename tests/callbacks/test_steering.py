"""The callbacks together, under each way of running a step, and from one fit to the next."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras.optimizers import SGD

from kerasx import callbacks, distribute, schedules
from tests.helpers import (
    BACKEND,
    Interrupt,
    Scores,
    assert_same_weights,
    count,
    counter,
    downhill,
    ones,
    seeded,
    w,
)

SCORES = [1, 1, 0.5, 0.6, 0.1, 0.2]


def full_control():
    return [
        Scores(SCORES),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=0),
        callbacks.AnnealedLearningRate(2),
        callbacks.OneOverEpoch(2),
        callbacks.PolyakAveraging(1),
    ]


def by_hand(epochs=6, steps=4):
    rates = [
        0.9**t * min(1, 2 / max(t, 1)) * 3 / (max(e - 1, 0) + 3) * 0.5 ** (e // 2)
        for e in range(epochs)
        for t in range(e * steps, (e + 1) * steps)
    ]
    return pytest.approx(np.cumsum(rates)[steps:].mean(), rel=1e-5)


def decaying(**arguments):
    return SGD(schedules.ExponentialLR(1.0, 0.9), **arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"steps_per_execution": 3},
        {"run_eagerly": True},
        {"jit_compile": False},
        pytest.param(
            {"jit_compile": True, "steps_per_execution": 4},
            marks=pytest.mark.only("tensorflow", "jax", reason="torch.compile is not tested"),
        ),
    ],
    ids=str,
)
def test_full_control(settings):
    model = counter(decaying(), **settings)
    count(model, full_control(), 6, steps=4)
    assert w(model) == by_hand()


def test_mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = counter(decaying())
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    count(model, full_control(), 6, steps=4)
    assert w(model) == by_hand()


def test_accumulation():
    model = counter(decaying(gradient_accumulation_steps=2))
    count(model, full_control(), 6, steps=8)
    assert w(model) == by_hand()


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("scaled", [False, True])
def test_two_replicas(scaled):
    with distribute.get_strategy("mirrored").scope():
        optimizer = decaying(momentum=1e-9)
        model = counter(keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer)
    listed = [*full_control(), callbacks.Anneal("momentum", 0.0)]
    count(model, listed, 6, steps=4, batch_size=2, validate=True)
    assert w(model) == by_hand()


def test_an_unbuilt_model():
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(decaying(), downhill)
    count(model, full_control(), 6, steps=4)
    assert w(model) == by_hand()


def test_sparse_gradients():
    def train(optimizer, listed):
        layers = [keras.Input((1,), dtype="int32"), keras.layers.Embedding(5, 2)]
        model = seeded(keras.Sequential(layers), 0)
        model.compile(optimizer, "mse")
        trail = []
        record = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: trail.append(
                record.model.get_weights()[0].copy()
            )
        )
        x = np.array([[0], [1], [1], [3]] * 2)
        model.fit(x, np.ones((8, 1, 2)), 2, 1, 0, [*listed, record], shuffle=False)
        return model, trail

    _, trail = train(SGD(schedules.ExponentialLR(1.0, 0.5)), [])
    model, _ = train(SGD(1.0), [callbacks.ExponentialDecay(2.0), callbacks.PolyakAveraging()])
    assert_same_weights(model, [np.mean(trail, axis=0)])


class OwnStep(keras.Model):
    """A hand-written TensorFlow step, with its optimizer wherever `place` puts it."""

    def __init__(self, place):
        super().__init__()
        self.net, self.place = counter(), place

    def train_step(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(self.net(data[0]))
        grads = tape.gradient(loss, self.trainable_weights)
        self.place(self).apply_gradients(zip(grads, self.trainable_weights, strict=True))
        return {"objective": loss}


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("attribute", ["optimizer", "d_optimizer"])
def test_a_users_own_step(attribute):
    model = OwnStep(lambda model: getattr(model, attribute))
    model.compile()
    setattr(model, attribute, decaying())
    history = count(model, full_control(), 6, steps=4)
    assert w(model) == by_hand()
    assert history["learning_rate"][0] == pytest.approx(0.9**3 * 2 / 3)


@pytest.mark.only("tensorflow")
def test_a_step_that_updates_twice_gets_each_updates_rate():
    class Twice(OwnStep):
        def train_step(self, data):
            super().train_step(data)
            return super().train_step(data)

    model = Twice(lambda model: model.optimizer)
    model.compile(SGD(1.0))
    count(model, [callbacks.ExponentialDecay(2.0)], 2)
    assert w(model) == pytest.approx(1.875)


@pytest.mark.only("tensorflow")
def test_an_optimizer_out_of_reach_is_reported():
    hidden = SGD(1.0)
    model = OwnStep(lambda _: hidden)
    model.compile()
    with pytest.raises(ValueError, match="nothing to steer"):
        count(model, [callbacks.ExponentialDecay(2.0)], 2)


def test_two_fits_equal_one_and_trace_once():
    traces = []

    def loss(y, output):
        traces.append(1)
        return downhill(y, output)

    model = counter()
    model.compile(decaying(), loss)
    stopping = callbacks.PatienceStopping(0.01, 10, restore_best_weights=True)
    listed = [*full_control(), stopping]
    count(model, listed, 4, steps=4)
    assert w(model) == by_hand(3)
    traced = len(traces)
    count(model, listed, 6, steps=4, initial_epoch=4)
    assert w(model) == by_hand(5)
    assert BACKEND == "torch" or len(traces) == traced


def test_a_moving_average_continues():
    model, listed = counter(), [callbacks.ExponentialMovingAverage(0.5, warmup=False)]
    count(model, listed, 3)
    count(model, listed, 6, initial_epoch=3)
    assert w(model) == 5.03125


@pytest.mark.parametrize("change", ["weights", "model", "from epoch 0"])
def test_callbacks_start_afresh_from_what_is_there(change):
    model, listed = counter(), [callbacks.PolyakAveraging()]
    count(model, listed, 3)
    if change == "model":
        model = counter()
    if change != "from epoch 0":
        model.set_weights([np.full((1, 1), 10.0)])
    start, first = w(model), 0 if change == "from epoch 0" else 3
    count(model, listed, first + 3, initial_epoch=first)
    assert w(model) == start + 2


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_test_batch_end", "on_epoch_end"])
def test_after_ctrl_c_the_model_trains_and_saves_as_before(hook, tmp_path):
    model = counter()
    optimizer = model.optimizer
    with pytest.raises(KeyboardInterrupt):
        count(model, [*full_control(), Interrupt(1, hook)], 6, validate=True)
    assert model.optimizer is optimizer
    model.save(tmp_path / "a.keras")
    for trained in (model, keras.saving.load_model(tmp_path / "a.keras")):
        before, rate = w(trained), float(trained.optimizer.learning_rate.numpy())
        count(trained, [], 3)
        assert w(trained) - before == pytest.approx(3 * rate)


def test_an_error_that_no_callback_sees_still_ends_the_steering():
    model = counter()
    with pytest.raises(Exception, match=r"(?i)shape"):
        count(
            model,
            [callbacks.ExponentialDecay(2.0)],
            2,
            validation_data=(np.ones((1, 3)), ones()[1]),
        )
    model.set_weights([np.zeros((1, 1))])
    model.train_on_batch(*ones())
    assert w(model) == 1


def test_continuing_after_ctrl_c():
    model, listed = counter(decaying()), full_control()
    with pytest.raises(KeyboardInterrupt):
        count(model, [*listed, Interrupt(3)], 6, steps=4)
    count(model, listed, 6, steps=4, initial_epoch=3)
    assert w(model) == by_hand()


def test_steering_survives_a_forced_retrace():
    model = counter(decaying())
    retrace = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: model.make_train_function(force=epoch == 2)
    )
    count(model, [*full_control(), retrace], 6, steps=4)
    assert w(model) == by_hand()


def test_callback_lists_and_bare_callbacks():
    for wrap in (lambda c, m: c, lambda c, m: keras.callbacks.CallbackList([c], True, model=m)):
        model = counter()
        count(model, wrap(callbacks.PolyakAveraging(), model), 1, steps=3)
        assert w(model) == 2


def test_the_model_does_not_keep_its_callbacks_alive():
    model, average = counter(), callbacks.PolyakAveraging()
    count(model, [average], 1)
    alive = weakref.ref(average)
    del average
    gc.collect()
    assert alive() is None
