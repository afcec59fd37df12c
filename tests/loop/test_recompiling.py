"""A model that is compiled anew, or trains other weights, in a callback or between two fits."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks, schedules
from tests.helpers import Scores, both, count, counter, downhill, two_counters, w


def thaw(model, rate=1.0, trainable=True, **compile_args):
    model.get_layer("late").trainable = trainable
    model.compile(SGD(rate), downhill, **compile_args)


class Change(keras.callbacks.Callback):
    """Calls `change(model)` once `after` epochs are complete."""

    def __init__(self, after, change=thaw, hook="on_epoch_begin", remake=True):
        super().__init__()
        self.after, self.change, self.hook, self.remake = after, change, hook, remake

    def fire(self, hook, done):
        if (hook, done) == (self.hook, self.after):
            self.change(self.model)
            if self.remake:
                self.model.make_train_function(force=True)

    def on_epoch_begin(self, epoch, logs=None):
        self.done = epoch
        self.fire("on_epoch_begin", epoch)

    def on_train_batch_begin(self, batch, logs=None):
        self.fire("on_train_batch_begin", self.done)

    def on_epoch_end(self, epoch, logs=None):
        self.fire("on_epoch_end", epoch + 1)


@pytest.mark.compiled("epoch begin-keras", "batch begin-kerasx", "between fits-keras")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model], ids=["keras", "kerasx"])
@pytest.mark.parametrize(
    "when",
    [
        {},
        {"hook": "on_epoch_end"},
        {"hook": "on_train_batch_begin"},
        {"hook": "on_epoch_end", "remake": False},
        "between fits",
    ],
    ids=["epoch begin", "epoch end", "batch begin", "not remade", "between fits"],
)
def test_an_average_and_annealing_follow(when, cls):
    model, average = two_counters(cls, metrics=["mae"]), callbacks.PolyakAveraging()
    listed = [average, callbacks.ExponentialDecay(2.0)]
    if when == "between fits":
        count(model, listed, 2)
        thaw(model, 4.0)
        rates = [1, 0.5, *count(model, listed, 5, initial_epoch=2)["learning_rate"]]
    else:
        change = Change(2, lambda model: thaw(model, 4.0, metrics=["mae"]), **when)
        rates = count(model, [change, *listed], 5, validate=True)["learning_rate"]
    assert rates == pytest.approx([1, 0.5, 4, 2, 1])  # A new optimizer counts from 0.
    trails = np.cumsum([rates, [0, 0, *rates[2:]]], axis=1)
    assert both(model) == pytest.approx(trails.mean(axis=1))
    with average.raw_weights():
        assert both(model) == pytest.approx(trails[:, -1])


@settings(max_examples=6)
@given(st.lists(st.booleans(), min_size=2, max_size=4), st.booleans())
def test_a_moving_average_is_that_of_the_iterates_whatever_is_frozen(plan, in_one_fit):
    model, listed = two_counters(), [callbacks.ExponentialMovingAverage(0.5, warmup=False)]
    changes = [Change(i, lambda m, on=on: thaw(m, trainable=on)) for i, on in enumerate(plan)]
    if in_one_fit:
        count(model, [*listed, *changes], len(plan))
    for epoch, on in enumerate([] if in_one_fit else plan):
        thaw(model, trainable=on)
        count(model, listed, epoch + 1, initial_epoch=epoch)
    raw = mean = np.array([1.0, plan[0]])
    for on in plan[1:]:
        if not (on or in_one_fit):  # Frozen between fits, it keeps the value that it shows.
            raw = np.array([raw[0], mean[1]])
        raw = raw + np.array([1, on])
        mean = (mean + raw) / 2
    assert both(model) == pytest.approx(mean)


def test_values_set_by_epoch_hold_in_the_epoch_of_the_change():
    model = two_counters()
    decay = callbacks.Anneal("weight_decay", schedules.ExponentialLR(0.5, 0.5), "epoch")
    count(model, [decay, callbacks.OneOverEpoch(1, 1), Change(1)], 2)
    assert both(model) == pytest.approx([1 * (1 - 0.25 * 0.5) + 0.5, 0.5])


@pytest.mark.parametrize("same_optimizer", [False, True])
def test_a_plateau_keeps_its_best_and_cuts_stay_with_their_optimizer(same_optimizer):
    def change(model):
        new = SGD(schedules.ExponentialLR(8.0, 1.0))
        model.compile(model.optimizer if same_optimizer else new, downhill)

    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
    model = counter(SGD(schedules.ExponentialLR(1.0, 1.0)))
    history = count(model, [Scores([1, 2, 1.5, 0.5, 0]), plateau, Change(2, change)], 5)
    later = [0.5, 0.25, 0.25] if same_optimizer else [8, 4, 4]
    assert (history["learning_rate"], plateau.cut_epochs) == ([1, 1, *later], [2, 3])
    assert w(model) == 2 + sum(later)


@pytest.mark.parametrize("restoring", [None, "stock", "kerasx"])
def test_the_best_file_outlasts_a_worse_second_stage(restoring, tmp_path):
    model, path = two_counters(), tmp_path / "best.keras"
    stopping = {
        None: [],
        "stock": [keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)],
        "kerasx": [callbacks.PatienceStopping(0, 20, restore_best_weights=True)],
    }[restoring]
    listed = [Scores([5, 4, 1, 2, 3, 9, 8]), callbacks.SaveBest(path), *stopping]
    count(model, listed, 5)
    thaw(model)
    count(model, listed, 7, initial_epoch=5)
    assert both(keras.saving.load_model(path)) == [3, 0]


def test_the_steps_of_a_call_stay_those_that_the_data_is_dealt_for():
    model = two_counters(steps_per_execution=2)
    count(model, [callbacks.ExponentialDecay(1.0), Change(1)], 2, steps=4)
    assert both(model) == [8, 4]


def test_a_layer_that_is_frozen_between_fits_does_not_move():
    model, listed = two_counters(), [callbacks.PolyakAveraging()]
    thaw(model)
    count(model, listed, 3)
    thaw(model, trainable=False)
    count(model, listed, 5, initial_epoch=3)
    assert both(model) == [3, 2]


@pytest.mark.parametrize("remake", [True, False])
def test_compiling_as_training_begins(remake, tmp_path):
    def begin(logs):
        model.compile(SGD(2.0, momentum=1e-9), downhill)
        if remake:
            model.make_train_function()

    for epochs in (1, 3):
        model = counter()
        listed = [callbacks.ExponentialDecay(2.0), callbacks.PolyakAveraging()]
        compiling = keras.callbacks.LambdaCallback(on_train_begin=begin)
        count(model, [*listed, callbacks.Resume(tmp_path), compiling], epochs)
    assert w(model) == pytest.approx(np.mean([2, 3, 3.5]))


def test_a_stage_after_a_stop_starts_from_the_best_and_has_patience_again():
    model = two_counters()
    stopping = callbacks.PatienceStopping(0, 3, 1, restore_best_weights=True)
    listed = [Scores([2, 1, 3, 4, 0.5, 4, 4]), stopping]
    count(model, listed, 7)
    thaw(model)
    assert len(count(model, listed, 7, initial_epoch=3)["loss"]) == 3
    assert (both(model), stopping.best_epoch) == ([4, 2], 5)


def test_the_best_of_another_loss_does_not_count(tmp_path):
    model, best = counter(), callbacks.SaveBest(tmp_path / "best.keras", "loss")
    count(model, [best], 3)
    model.compile(SGD(0.1), "mse")
    count(model, [best], 5, initial_epoch=3)
    assert best.best_epoch == 5


def test_resuming_without_a_callbacks_thaw_is_pointed_out(tmp_path):
    count(two_counters(), [callbacks.Resume(tmp_path), Change(1)], 2)
    with pytest.warns(UserWarning, match="trainable weights was 2 and is 1"):
        count(two_counters(), [callbacks.Resume(tmp_path), Change(1)], 3)


def test_a_generator_loses_no_batch_to_the_change():
    model = two_counters(metrics=["mae"])
    data = ((np.full((1, 1), 2.0**i, "float32"), np.zeros((1, 1), "float32")) for i in range(99))
    listed = [callbacks.ExponentialDecay(1.0), Change(1, lambda m: thaw(m, metrics=["mae"]))]
    model.fit(data, epochs=2, steps_per_epoch=3, callbacks=listed, shuffle=False, verbose=0)
    assert both(model) == [63, 56]


def test_the_only_averaged_layer_may_be_frozen():
    model = two_counters()
    thaw(model)
    freeze = Change(2, lambda model: thaw(model, trainable=False))
    count(model, [callbacks.PolyakAveraging(layer="late"), freeze], 4)
    assert both(model) == [4, 1.5]


def test_an_ensemble_and_its_members_callbacks_follow():
    def change(ensemble):
        for member in ensemble.members:
            member.get_layer("late").trainable = True
        ensemble.compile(lambda: SGD(2.0), downhill)

    ensemble = kerasx.ensemble.Ensemble([two_counters(), two_counters()])
    ensemble.compile(lambda: SGD(1.0), downhill)
    once = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: change(ensemble) if epoch == 0 else None
    )
    count(ensemble, [lambda: callbacks.PolyakAveraging(), once], 2, steps=2)
    assert [both(member) for member in ensemble.members] == [[13 / 4, 6 / 4]] * 2


def test_a_second_stage_resumes_with_what_the_first_has_averaged(tmp_path):
    def script(epochs):
        model, average = two_counters(), callbacks.PolyakAveraging()
        count(model, [average, callbacks.Resume(tmp_path / "frozen")], 2)
        thaw(model)
        count(model, [average, callbacks.Resume(tmp_path / "thawed")], epochs, initial_epoch=2)
        return both(model)

    script(3)
    assert script(5) == pytest.approx([3, 6 / 5])


def test_a_save_from_after_the_change_is_refused_by_the_model_from_before(tmp_path):
    def to_adam(model):
        model.compile(keras.optimizers.Adam(), downhill)

    count(counter(), [callbacks.Resume(tmp_path), Change(1, to_adam)], 2)
    with pytest.raises(ValueError, match="different optimizer: it has Adam"):
        count(counter(), [callbacks.Resume(tmp_path), Change(1, to_adam)], 3)
