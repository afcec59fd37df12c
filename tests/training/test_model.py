"""`kerasx.Model` on one device is `keras.Model`."""

import keras
import numpy as np
import pytest

import kerasx
from tests.helpers import (
    BACKEND,
    OLD_KERAS,
    assert_same_logs,
    assert_same_weights,
    count,
    counter,
    mlp,
    regression,
    seeded,
    values,
    w,
)


@keras.saving.register_keras_serializable("tests")
class Subclassed(kerasx.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(2)

    def call(self, x):
        return self.dense(x)


@keras.saving.register_keras_serializable("tests")
class StockSubclass(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(2)

    def call(self, x):
        return self.dense(x)


class OnAGraph(kerasx.Model):
    def __init__(self):
        inputs = keras.Input((4,))
        super().__init__(inputs, keras.layers.Dense(2)(inputs))


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_it_equals_keras(steps_per_execution):
    x, y = regression()
    weights = np.linspace(0, 2, len(x))
    results = []
    for cls in (keras.Model, kerasx.Model):
        middle = [
            keras.layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1"),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.2, seed=1),
        ]
        model = mlp(cls, middle=middle)
        optimizer = keras.optimizers.SGD(0.05, momentum=0.5, clipnorm=0.5)
        model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=steps_per_execution)
        # On TensorFlow kerasx shuffles where Keras fails to. An older Keras has no seed for it.
        shuffle = BACKEND != "tensorflow" and not OLD_KERAS
        logs = model.fit(x, y, 8, 2, 0, None, 0.3, shuffle=shuffle, sample_weight=weights).history
        if steps_per_execution == 1 or BACKEND != "jax":  # Where stock Keras can.
            logs["batch"] = model.train_on_batch(x, y)
            logs["test"] = model.test_on_batch(x, y)
        logs["evaluate"] = model.evaluate(x, y, verbose=0)
        logs["predict"] = model.predict(x, verbose=0)
        results.append((model, logs))
    assert_same_weights(results[0][0], results[1][0])
    assert_same_logs(results[0][1], results[1][1])


def test_schedules_count_updates_under_accumulation():
    rate = kerasx.schedules.ExponentialLR(1.0, 0.5)
    model = counter(lambda: keras.optimizers.SGD(rate, gradient_accumulation_steps=3), kerasx.Model)
    history = count(model, [kerasx.callbacks.TerminateOnNonFinite()], 3, steps=3)
    assert w(model) == pytest.approx(1.75)
    assert history["learning_rate"] == pytest.approx([1, 0.5, 0.25])


def sequential(*first):
    return kerasx.Model.adopt(keras.Sequential([*first, keras.layers.Dense(2)]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp(kerasx.Model),
        Subclassed,
        lambda: sequential(keras.Input((4,))),
        sequential,
        lambda: kerasx.Model.adopt(mlp()),
        lambda: kerasx.Model.adopt(StockSubclass()),
    ],
)
def test_every_kind_saves_and_trains_on(make, tmp_path, recwarn):
    model, data = make(), regression()
    model.compile("adam", "mse")
    model.fit(*data, verbose=0)
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert type(loaded) is type(model)
    assert isinstance(loaded, kerasx.Model)
    for each in (model, loaded):
        each.fit(*data, shuffle=False, verbose=0)
    assert_same_weights(model, loaded, 1e-6)
    assert_same_weights(values(model.optimizer.variables), values(loaded.optimizer.variables), 1e-6)
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_a_subclass_on_a_graph_leaves_other_subclasses_alone():
    assert seeded(OnAGraph(), 0).predict(np.zeros((1, 4)), verbose=0).shape == (1, 2)
    assert not hasattr(Subclassed(), "operations")


def test_adopting_shares_the_weights():
    original = keras.Sequential([keras.Input((1,)), counter()])
    model = kerasx.Model.adopt(original)
    model.compile(keras.optimizers.SGD(1.0), counter().loss)
    count(model, [], 2)
    assert w(original) == 2


def test_adopting_does_not_lose_an_override():
    class Own(StockSubclass):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    with pytest.raises(ValueError, match=r"overrides `compute_loss`.*Derive it"):
        kerasx.Model.adopt(Own())


def test_a_factory_must_give_an_optimizer():
    with pytest.raises(ValueError, match="`optimizer` must be"):
        mlp(kerasx.Model).compile(lambda: 0.1, "mse")


@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_an_error_in_the_first_step_leaves_the_weights(cls):
    def loss(y_true, y_pred):
        if is_training:
            raise ArithmeticError
        return y_pred - y_true

    def begin(*_):
        is_training.append(True)

    model, is_training = mlp(cls), []
    before = model.get_weights()
    model.compile("sgd", loss)
    listed = [kerasx.callbacks.ExponentialDecay(2), keras.callbacks.LambdaCallback(begin)]
    with pytest.raises(ArithmeticError):
        model.fit(*regression(), callbacks=listed[cls is kerasx.Model :], verbose=0)
    assert_same_weights(model, before, 0)
