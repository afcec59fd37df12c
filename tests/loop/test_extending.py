"""Callbacks and schedules of the user's, on the public bases, beside kerasx's own."""

import pickle

import keras
import numpy as np
import pytest
from keras import ops
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks, schedules
from tests.helpers import BACKEND, Interrupt, Scores, count, counter, downhill, ones, w


class Fading(callbacks.Callback):
    """Multiplies the rate by `ratio` after each update, and counts batches and epochs."""

    def __init__(self, ratio):
        super().__init__()
        self.ratio = ratio

    def create_variables(self):
        self.factor = self.add_variable(1.0)
        self.counts = self.add_variable([0, 0], "int32")

    def reset_state(self):
        self.epochs = 0

    def rate_factor(self, step):
        return self.factor

    def after_step(self, updated):
        self.factor.assign(ops.where(updated, self.factor * self.ratio, self.factor.value))
        self.counts.assign_add(ops.stack([1, ops.cast(updated, "int32")]))

    def on_train_begin(self, logs=None):
        """As users write it, without `super()`."""

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1
        logs["epochs"] = self.epochs
        logs["batches"], logs["updates"] = ops.convert_to_numpy(self.counts).tolist()

    def get_state(self):
        return {"epochs": self.epochs}

    def set_state(self, state):
        self.epochs = state["epochs"]


def listed():
    return [callbacks.PolyakAveraging(), Fading(0.5), callbacks.AnnealedLearningRate(1)]


def by_hand(steps):
    return pytest.approx(np.cumsum([0.5**t / max(t, 1) for t in range(steps)]).mean())


@pytest.mark.parametrize(
    "settings", [{}, {"steps_per_execution": 3, "jit_compile": BACKEND != "torch"}], ids=str
)
def test_it_acts_in_the_step_and_composes(settings):
    model = counter(SGD(1.0, gradient_accumulation_steps=2), **settings)
    history = count(model, listed(), 2, steps=4)
    assert (history["batches"], history["updates"], w(model)) == ([4, 8], [2, 4], by_hand(4))
    assert history["learning_rate"] == pytest.approx([0.5, 0.125 / 3])


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_two_replicas(cls):
    with kerasx.distribute.get_strategy("mirrored").scope():
        model = counter(cls=cls)
    assert count(model, listed(), 2, steps=2, batch_size=2)["updates"] == [2, 4]
    assert w(model) == by_hand(4)


@pytest.mark.parametrize("event", ["second fit", "resume", "pickle"])
def test_its_state_goes_on(event, tmp_path):
    model, first = counter(), listed()
    if event == "resume":
        with pytest.raises(KeyboardInterrupt):
            count(model, [*first, callbacks.Resume(tmp_path), Interrupt(2)], 4)
        model = counter()
        history = count(model, [*listed(), callbacks.Resume(tmp_path)], 4)
    else:
        count(model, first, 2)
        if event == "pickle":
            model, first = pickle.loads(pickle.dumps((model, first)))
        history = count(model, first, 4, initial_epoch=2)
    assert (history["epochs"][-1], history["updates"][-1], w(model)) == (4, 4, by_hand(4))


def test_it_starts_afresh_and_follows_a_new_optimizer():
    model, fading = counter(), Fading(0.5)
    count(model, [fading], 2)
    assert count(model, [fading], 2)["learning_rate"] == [1, 0.5]
    model.compile(SGD(8.0), downhill)
    assert count(model, [fading], 3, initial_epoch=2)["learning_rate"] == [2]


def test_it_may_change_weights_and_supply_a_metric():
    class Clip(callbacks.Callback):
        def after_step(self, updated):
            for weight in self.model.trainable_weights:
                weight.assign(ops.clip(weight, -2.5, 2.5))

        def on_epoch_end(self, epoch, logs=None):
            logs["val_loss"] = 1.0

    model = counter(steps_per_execution=2)
    history = count(
        model, [callbacks.PatienceStopping(0, 2), Clip(), callbacks.PolyakAveraging()], 9, 2
    )
    assert (history["loss"], w(model)) == ([-0.5, -2.25], (1 + 2 + 2.5 + 2.5) / 4)


def test_after_step_runs_in_the_order_of_the_list():
    class Change(callbacks.Callback):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def after_step(self, updated):
            self.model.weights[0].assign(self.function(self.model.weights[0]))

    model = counter()
    count(model, [Change(lambda x: x + 1), callbacks.PolyakAveraging(), Change(lambda x: x * 5)], 1)
    assert w(model) == 10


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_self_model_in_the_step_holds_that_steps_weights(run_eagerly):
    class Double(callbacks.Callback):
        def after_step(self, updated):
            self.model.weights[0].assign(2 * self.model.weights[0])

    model = counter(run_eagerly=run_eagerly)  # The last, smaller batch is traced anew.
    model.fit(*ones(5), batch_size=2, callbacks=[Double()], verbose=0)
    assert w(model) == 14


def test_a_subclass_of_one_of_kerasxs_callbacks_has_both_sides():
    class Halving(callbacks.ReduceLROnPlateau):
        def rate_factor(self, step):
            return 0.5

        def reset_state(self):
            self.fresh = True

    plateau = Halving(factor=0.5, patience=0)
    assert count(counter(), [Scores([1] * 3), plateau], 3)["learning_rate"] == [0.5, 0.5, 0.25]
    assert plateau.fresh


def test_such_a_subclass_may_choose_its_settings_as_training_begins():
    class Hasty(callbacks.ReduceLROnPlateau):
        def on_train_begin(self, logs=None):
            self.patience = self.params["epochs"] // 4
            super().on_train_begin(logs)

    assert count(counter(), [Scores([1] * 3), Hasty(factor=0.5)], 3)["learning_rate"] == [1, 1, 0.5]


def test_attributes_are_read_anew_in_each_fit_and_variables_in_each_step():
    class Scaled(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.number, self.variable = 1.0, keras.Variable(1.0, trainable=False)

        def rate_factor(self, step):
            return self.number * self.variable

        def on_epoch_begin(self, epoch, logs=None):
            self.variable.assign(0.5**epoch)

    model, scaled = counter(), Scaled()
    count(model, [scaled], 2)
    scaled.number = 4.0
    count(model, [scaled], 2)
    assert w(model) == 1.5 + 6


def test_a_constant_schedule_has_the_shape_of_its_steps():
    class Level(schedules.Schedule):
        def call(self, step):
            return 0.5

    assert ops.convert_to_numpy(Level()([1, 2])).tolist() == [0.5, 0.5]


def test_a_variable_must_be_made_in_build():
    with pytest.raises(RuntimeError, match="in `create_variables`"):
        Fading(0.5).add_variable(0.0)


@keras.saving.register_keras_serializable("tests")
class Harmonic(schedules.Schedule):
    def __init__(self, first):
        self.first = first

    def call(self, step):
        return self.first / ops.cast(step + 1, "float32")


def test_a_schedule_combines_saves_and_is_cut(tmp_path):
    model = counter(SGD(schedules.Sequential([2.0, Harmonic(1.0)], [1])))
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
    assert count(model, [Scores([1, 1, 0]), plateau], 3)["learning_rate"] == [2, 1, 0.25]
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert float(loaded.optimizer.learning_rate) == pytest.approx(0.5 / 3)
    assert repr(Harmonic(1.0)) == "Harmonic(first=1.0)"


def test_a_subclass_that_hides_its_arguments_still_trains_and_resumes(tmp_path):
    class Hidden(schedules.Schedule):
        def __init__(self, value):
            self._value = value

        def call(self, step):
            return ops.ones_like(step) * self._value

    for epochs in (1, 2):
        count(model := counter(SGD(Hidden(3))), [callbacks.Resume(tmp_path)], epochs)
    assert w(model) == 6
    with pytest.raises(AttributeError, match="value"):
        Hidden(3).get_config()
