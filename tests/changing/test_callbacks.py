"""Resuming with other callbacks, or with other layers that have no weights."""

import keras
import numpy as np
import pytest
from keras.callbacks import EarlyStopping
from keras.layers import BatchNormalization, Dropout

import kerasx
from kerasx import callbacks, runs
from kerasx.callbacks import Resume
from tests.changing.scripts import killed
from tests.helpers import (
    Scores,
    assert_same_weights,
    both,
    count,
    counter,
    downhill,
    mlp,
    ones,
    regression,
    two_counters,
    w,
)

pytestmark = pytest.mark.filterwarnings("ignore:The run in")
X, Y = regression(16)

HARMLESS = {
    "keras.EarlyStopping": lambda _: EarlyStopping("loss", patience=9),
    "PatienceStopping": lambda _: callbacks.PatienceStopping(0, 9, monitor="loss"),
    "ReduceLROnPlateau": lambda _: callbacks.ReduceLROnPlateau("loss"),
    "SaveBest": lambda folder: callbacks.SaveBest(folder / "best.keras", "loss"),
    "PostHocAveraging": lambda folder: callbacks.PostHocAveraging(folder / "averages"),
    "Anneal": lambda _: callbacks.Anneal("weight_decay", 0.0),
}


@pytest.mark.compiled("ReduceLROnPlateau")
@pytest.mark.parametrize("name", HARMLESS)
def test_a_callback_may_come_and_go(name, tmp_path):
    def script(*listed):
        count(model := counter("adamw"), [Resume(tmp_path), *listed], 3, steps=3)
        return int(model.optimizer.iterations.numpy())

    killed(script, 4)
    with pytest.warns(UserWarning, match=f"other settings: {name} was added"):
        killed(lambda kill: script(HARMLESS[name](tmp_path), kill), 3)
    with pytest.warns(UserWarning, match=f"other settings: {name} was removed"):
        assert script() == 9
    assert script() == 9
    with pytest.raises(ValueError, match=f"finished run.*{name} was added"):
        script(HARMLESS[name](tmp_path))


def test_a_new_callback_starts_fresh(tmp_path):
    scores = Scores([0, 5, 4, 3, 6, 7, 8])
    count(counter(), [scores, Resume(tmp_path)], 2)
    best = callbacks.SaveBest(tmp_path / "best.keras")
    listed = [scores, best, callbacks.PolyakAveraging(), EarlyStopping(patience=2)]
    count(model := counter(), [*listed, Resume(tmp_path)], 7)
    assert (best.best_epoch, w(model)) == (4, np.mean([3, 4, 5, 6]))


@pytest.mark.compiled("float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_without_its_average_a_run_goes_on_from_the_raw_weights(dtype, tmp_path):
    keras.mixed_precision.set_global_policy(dtype)
    count(counter(), [callbacks.PolyakAveraging(), Resume(tmp_path)], 3)
    count(model := counter(), [Resume(tmp_path)], 4)
    assert w(model) == 4


def test_dropping_an_average_gives_the_bits_of_a_run_that_never_had_it(tmp_path):
    def script(folder, epochs, *listed):
        model = mlp(middle=[BatchNormalization(), Dropout(0.5, seed=1)])
        model.compile("adam", "mse")
        model.fit(
            kerasx.data.batches((X, Y), 8), epochs=epochs, callbacks=[Resume(folder), *listed]
        )
        return model

    script(tmp_path / "a", 2, callbacks.ExponentialMovingAverage(batch_norm_data=X))
    assert_same_weights(script(tmp_path / "a", 3), script(tmp_path / "b", 3), 1e-6)


@pytest.mark.parametrize(
    ("average", "expected"),
    [
        (lambda: callbacks.StochasticWeightAveraging(), np.mean([4, 5])),
        (lambda: callbacks.PolyakAveraging(start_epoch=4), 5),
        (lambda: callbacks.PolyakAveraging(start_epoch=1), np.mean([1, 2, 3, 4, 5])),
    ],
)
def test_an_average_of_another_kind_or_a_later_start_begins_anew(average, expected, tmp_path):
    count(counter(), [callbacks.PolyakAveraging(), Resume(tmp_path)], 3)
    count(model := counter(), [average(), Resume(tmp_path)], 5)
    assert w(model) == pytest.approx(expected)


def test_without_the_callback_that_stopped_it_a_run_goes_on(tmp_path):
    scores = Scores(range(9))
    assert len(count(counter(), [scores, EarlyStopping(), Resume(tmp_path)], 5)["loss"]) == 2
    assert len(count(counter(), [scores, Resume(tmp_path)], 5)["loss"]) == 5


def test_of_two_callbacks_of_a_class_the_right_one_is_dropped(tmp_path):
    scores = [Scores(range(9), "a_loss"), Scores(range(0, -9, -1), "b_loss")]
    both = [EarlyStopping(name, patience=3, mode="min") for name in ("b_loss", "a_loss")]
    count(counter(), [*scores, *both, Resume(tmp_path)], 2)
    kept = EarlyStopping("a_loss", patience=3, mode="min")
    assert len(count(counter(), [*scores, kept, Resume(tmp_path)], 9)["loss"]) == 4


@pytest.mark.compiled("fit")
@pytest.mark.parametrize("method", ["fit", "fit_sequentially"])
def test_the_callbacks_of_members_may_come_and_go(method, tmp_path):
    def script(epochs, *own):
        model = kerasx.ensemble.Ensemble([counter(), counter()])
        model.compile(loss=downhill)
        getattr(model, method)(*ones(), 1, epochs, 0, [*own, Resume(tmp_path)])
        return [w(member) for member in model.members]

    assert script(1) == [1, 1]
    assert script(3, lambda: callbacks.PolyakAveraging()) == [2.5, 2.5]
    watch = keras.callbacks.LambdaCallback
    assert script(4, lambda: watch(on_train_batch_end=lambda batch, logs: None)) == [4, 4]
    assert script(6, lambda: [Scores([0] * 6), EarlyStopping()]) == [6, 6]
    assert script(7) == [7, 7]


def test_layers_without_weights_may_come_and_go(tmp_path):
    def script(epochs, first, *middle):
        layers = [*first, keras.layers.Dense(2), *middle, keras.layers.Dense(2)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.SGD(0.1 * (epochs == 1)), "mse")
        model.fit(X, Y, epochs=epochs, callbacks=[Resume(tmp_path)], verbose=0)
        return model

    trained = script(1, [], Dropout(0.0))
    with pytest.warns(UserWarning, match="rate was 0.0 and is 0.5"):
        assert_same_weights(script(2, [], Dropout(0.5)), trained, 0)
    with pytest.warns(
        UserWarning, match="settings: the GaussianNoise layer 'noise' was added. For"
    ):
        noise = keras.layers.GaussianNoise(0.1, name="noise")
        assert_same_weights(script(3, [noise], Dropout(0.5)), trained, 0)
    with pytest.warns(UserWarning, match="a Dropout layer was removed"):
        assert_same_weights(script(4, []), trained, 0)
    assert [event.kind for event in runs.load(tmp_path).events].count("settings_changed") == 3


def test_only_other_weights_are_refused(tmp_path):
    for hidden in (8, 9):
        model = mlp(hidden=hidden)
        model.compile("sgd", "mse")
        if hidden == 8:
            model.fit(X, Y, callbacks=[Resume(tmp_path)], verbose=0)
    with pytest.raises(
        ValueError, match=r"different model: .*\(4, 8\) .*\(4, 9\) \('hidden/kernel'\)"
    ):
        model.fit(X, Y, epochs=2, callbacks=[callbacks.PolyakAveraging(), Resume(tmp_path)])


@pytest.mark.parametrize("names", [("a", "b"), (None, None)])
def test_parallel_layers_that_have_changed_places_are_refused(names, tmp_path):
    def network(dropout):
        inputs = keras.Input((4,))
        left, right = (keras.layers.Dense(1, name=name)(inputs) for name in names)
        model = keras.Model(inputs, keras.layers.Concatenate()([left, dropout(right)]))
        model.compile("sgd", "mse")
        return model

    for epochs in (1, 2):
        network(lambda x: x).fit(X, Y, epochs=epochs, callbacks=[Resume(tmp_path)], verbose=0)
    with pytest.raises(ValueError, match="different order of layers"):
        network(Dropout(0.1)).fit(X, Y, epochs=3, callbacks=[Resume(tmp_path)], verbose=0)
    with pytest.raises(ValueError, match="different order of layers"):
        runs.load(tmp_path).load_weights(network(Dropout(0.1)))


def test_without_a_plain_callback_that_stopped_it_a_run_goes_on(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = True

    for _ in range(2):
        assert len(count(counter(), [Stop(), Resume(tmp_path)], 3)["loss"]) == 1
    with pytest.warns(UserWarning, match="Stop was removed"):
        assert len(count(counter(), [Resume(tmp_path)], 3)["loss"]) == 3


def test_a_metric_does_not_take_over_the_sums_of_another(tmp_path):
    def script(metrics, *listed):
        model = counter(keras.optimizers.SGD(0.0), metrics=metrics)
        x, y = ones(4)
        return model.fit(x, y + 3, 1, 1, 0, [Resume(tmp_path), *listed]).history

    killed(lambda kill: script(["mae", "mse"], kill), 2)
    with pytest.warns(UserWarning, match="only its remaining batches"):
        history = script(["mse", "mae"])
    assert (history["mae"], history["mse"]) == ([3], [9])


def test_other_validation_data_has_a_best_of_its_own(tmp_path):
    def script(scale, epochs):
        data = scale * ones()[0], ones()[1]
        listed = [EarlyStopping(patience=1), Resume(tmp_path)]
        return len(count(counter(), listed, epochs, validation_data=data)["loss"])

    assert [script(100, 2), script(1, 5)] == [2, 5]


@pytest.mark.parametrize("post_hoc", [False, True])
def test_an_average_covers_a_layer_that_is_unfrozen_inside_an_epoch(post_hoc, tmp_path):
    def script(trains, *listed):
        model = two_counters()
        model.get_layer("late").trainable = trains
        model.compile(keras.optimizers.SGD(1.0), downhill)
        average = (
            callbacks.PostHocAveraging(tmp_path / "p") if post_hoc else callbacks.PolyakAveraging()
        )
        count(model, [average, Resume(tmp_path), *listed], 2, steps=2)
        return model, average

    killed(lambda kill: script(False, kill), 1)
    model, average = script(True)
    if post_hoc:  # It begins anew, so both weights have the same three steps.
        average.rebuild(model, average.widths[0])
        assert both(model)[0] - 1 == pytest.approx(both(model)[1])
        assert 2 < both(model)[1] <= 3
    else:
        assert both(model) == [2.5, 1.5]


@pytest.mark.compiled("SaveBest")
@pytest.mark.parametrize("saver", [callbacks.SaveBest, keras.callbacks.ModelCheckpoint])
def test_the_best_weights_are_those_of_the_present_loss(saver, tmp_path):
    only = {} if saver is callbacks.SaveBest else {"save_best_only": True}
    for weight, epochs in (1.0, 2), (2.0, 4):
        best = saver(f"{tmp_path}/{{epoch}}.keras", **only)
        model = counter(keras.optimizers.SGD(1 / weight), loss_weights=[weight])
        count(model, [Scores([0, 1, 5, 6]), best, Resume(tmp_path)], epochs)
    runs.load(tmp_path).load_weights(model, "best")
    assert w(model) == 3
