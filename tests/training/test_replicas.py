"""Two replicas against one device. 33 examples in batches of 8 leave the last replica empty."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks
from tests.helpers import (
    OLD_KERAS,
    assert_same_logs,
    assert_same_weights,
    mlp,
    regression,
    seeded,
    values,
)

pytestmark = pytest.mark.only("tensorflow")
tf = pytest.importorskip("tensorflow")

X, Y = regression(33)


def compare(strategy, make, run):
    results = []
    for scope in (contextlib.nullcontext(), strategy.scope()):
        with scope:
            model = make()
        results.append((model, run(model)))
    (one, one_logs), (two, two_logs) = results
    assert_same_weights(one, two)
    assert_same_logs(one_logs, two_logs)
    for variable in two.variables + two.optimizer.variables:
        first, second = strategy.experimental_local_results(variable.value)
        np.testing.assert_array_equal(first.numpy(), second.numpy())
    return two


def compiled(optimizer=lambda: SGD(0.1), cls=kerasx.Model, middle=list, loss="mse", **arguments):
    def make():
        model = mlp(cls, middle=middle())
        model.compile(optimizer, loss, metrics=[keras.metrics.RootMeanSquaredError()], **arguments)
        return model

    return make


def fit(x=X, y=Y, batch_size=8, **arguments):
    return lambda model: model.fit(x, y, batch_size, 2, 0, **arguments).history


@pytest.mark.parametrize(
    "settings",
    [
        {"clipnorm": 0.1},
        {"global_clipnorm": 0.1, "weight_decay": 0.1},
        {"clipvalue": 0.05, "use_ema": True, "ema_overwrite_frequency": 3},
        {"gradient_accumulation_steps": 3, "clipnorm": 0.1, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_optimizer_settings(mirrored, settings):
    compare(mirrored, compiled(lambda: SGD(0.1, momentum=0.5, **settings)), fit())


@pytest.mark.compiled("tf.data", "batches")
@pytest.mark.parametrize("source", ["arrays", "tf.data", "batches"])
def test_full_control_on_each_source(mirrored, source):
    def run(model):
        data = {
            "arrays": (X, Y, 7),
            "tf.data": (tf.data.Dataset.from_tensor_slices((X, Y)).batch(7),),
            "batches": (kerasx.data.batches((X, Y), 7),),
        }[source]
        listed = [
            callbacks.ReduceLROnPlateau(factor=0.5, patience=0, threshold=0.9),
            callbacks.ExponentialDecay(1.05),
            callbacks.PolyakAveraging(1),
        ]
        arguments = {"validation_data": (X[:11], Y[:11]), "shuffle": source == "arrays"}
        return model.fit(*data, epochs=3, callbacks=listed, verbose=0, **arguments).history

    compare(mirrored, compiled(lambda: keras.optimizers.Adam(0.01), steps_per_execution=3), run)


class AddedLoss(keras.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x


def test_an_activity_regularizer_is_right_or_refused(mirrored):
    make = compiled(middle=lambda: [layers.ActivityRegularization(l2=0.1)])
    try:
        compare(mirrored, make, fit())
    except ValueError as error:
        assert OLD_KERAS and "Upgrade Keras" in str(error)


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_reductions_and_regularizers(mirrored, reduction):
    make = compiled(
        lambda: SGD(0.01),
        middle=lambda: [layers.Dense(3, kernel_regularizer="l2"), AddedLoss()],
        loss=keras.losses.MeanSquaredError(reduction),
    )
    compare(mirrored, make, fit(batch_size=5, sample_weight=np.arange(33.0) % 4))


def test_masks_sparse_gradients_and_several_outputs(mirrored):
    def make():
        words = keras.Input((6,), dtype="int32")
        h = layers.Embedding(5, 4, mask_zero=True)(words)
        heads = [layers.Dense(3, name="tags")(h), layers.Dense(3, name="others")(h)]
        model = seeded(kerasx.Model(words, heads), 0)
        crossentropy = keras.losses.SparseCategoricalCrossentropy
        losses = [crossentropy(True), crossentropy(True, ignore_class=2)]
        model.compile(SGD(0.5, clipnorm=0.2), losses, [1, 0.5], weighted_metrics=[["acc"], []])
        return model

    words = np.random.default_rng(0).integers(1, 5, (33, 6)) * (
        np.arange(6) <= np.arange(33)[:, None] % 6
    )
    compare(mirrored, make, fit(words, [words % 3, (words + 1) % 3]))


def test_class_weights_and_a_metric_that_is_no_mean(mirrored):
    def make():
        model = mlp(kerasx.Model, outputs=1)
        loss = keras.losses.BinaryCrossentropy(True)
        model.compile(SGD(0.1), loss, metrics=[keras.metrics.AUC(from_logits=True, name="auc")])
        return model

    compare(mirrored, make, fit(y=(Y[:, :1] > 0).astype("float32"), class_weight={0: 1, 1: 3}))


class OwnLoss(kerasx.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(ops.abs(y - y_pred)) + keras.losses.Huber()(y, y_pred)


class OwnStep(kerasx.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(data[0], data[1], self(data[0], training=True))
        grads = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(grads, self.trainable_weights, strict=True))
        return {"loss": loss, "mean": ops.mean(data[1])}


def test_an_overridden_loss(mirrored):
    compare(mirrored, compiled(cls=OwnLoss), fit())


def test_an_overridden_step(mirrored):
    def make():
        model = mlp(OwnStep)
        model.compile(SGD(0.1, clipnorm=0.3), "mse")
        return model

    compare(mirrored, make, fit())


def test_single_batches_and_predictions(mirrored):
    def run(model):
        return {
            "train": model.train_on_batch(X[:5], Y[:5]),
            "test": model.test_on_batch(X[:1], Y[:1]),
            "evaluate": model.evaluate(X, Y, verbose=0),
            "predict": model.predict(X, batch_size=8, verbose=0),
        }

    compare(mirrored, compiled(), run)


def test_eager_steps(mirrored):
    compare(mirrored, compiled(run_eagerly=True, steps_per_execution=2), fit(X[:9], Y[:9]))


def test_synchronized_batch_norm(mirrored):
    def middle():  # The replicas meet between the first added loss and its use.
        return [AddedLoss(), layers.BatchNormalization(synchronized=True)]

    make = compiled(middle=middle)
    compare(mirrored, make, fit(X[:31], Y[:31]))  # The last batch is split 4 to 3.


def test_an_average_takes_in_the_pooled_statistics(mirrored):
    with mirrored.scope():
        model = compiled(middle=lambda: [layers.BatchNormalization()])()
    average = callbacks.PolyakAveraging()
    model.fit(X[:8], Y[:8], callbacks=[average], verbose=0)
    averaged = model.get_weights()
    with average.raw_weights():
        assert_same_weights(model, averaged, 1e-7)


def test_an_empty_replica_does_not_spoil_batch_norm(mirrored):
    make = compiled(middle=lambda: [layers.BatchNormalization()])
    compare(mirrored, make, fit(X[:1], Y[:1]))


def test_optimizer_wrappers(mirrored):
    def optimizer():
        inner = kerasx.optimizers.RateMultipliers(SGD(0.1, momentum=0.5), {"head": 0.1})
        wrapped = kerasx.optimizers.Averaged(kerasx.optimizers.Lookahead(inner, 3), 0.5)
        return keras.optimizers.LossScaleOptimizer(wrapped)

    compare(mirrored, compiled(optimizer), fit())


def test_an_overflow_on_the_second_replica_skips_the_step_everywhere(mirrored):
    keras.mixed_precision.set_global_policy("mixed_float16")
    with mirrored.scope():
        model = compiled()()
    before, y = model.get_weights(), model.predict(X[:8], verbose=0).astype("float32")
    y[-1] += 1e4
    model.fit(X[:8], y, 8, shuffle=False, verbose=0)
    for variable, value in zip(model.weights, before, strict=True):
        for copy in mirrored.experimental_local_results(variable.value):
            np.testing.assert_array_equal(copy.numpy(), value)
    assert values([model.optimizer.dynamic_scale, model.optimizer.iterations]) == [2**14, 0]


def test_replicas_draw_different_dropout_masks(mirrored):
    with mirrored.scope():
        inputs = keras.Input((200,))
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = kerasx.Model(inputs, dense(layers.Dropout(0.5)(inputs)))
        model.compile(SGD(1.0), lambda y, output: -ops.mean(output))
    model.fit(np.ones((2, 200)), np.zeros(2), verbose=0)
    assert 70 < (model.get_weights()[0] == 1).sum() < 130  # Kept by exactly one replica.


def test_what_is_made_outside_the_scope_is_refused(mirrored):
    outside, optimizer = mlp(kerasx.Model), SGD()
    with mirrored.scope():
        inside = mlp(kerasx.Model)
        with pytest.raises(ValueError, match="made outside the scope"):
            outside.compile(SGD(), "mse")
    with pytest.raises(ValueError, match="pass a factory"):
        inside.compile(optimizer, "mse")
    inside.compile(SGD, "mse")
    assert np.isfinite(inside.train_on_batch(X, Y))


def test_central_storage_is_refused():
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"]).scope():
        model = mlp(kerasx.Model)
        with pytest.raises(ValueError, match="wrong metrics"):
            model.compile("sgd", "mse")
