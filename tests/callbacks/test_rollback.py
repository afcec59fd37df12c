"""A run that is rolled back equals one that never saw the batches in between."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasx
from kerasx import callbacks, optimizers, schedules
from kerasx.callbacks import Resume, Rollback
from tests import runs
from tests.helpers import (
    assert_same_logs,
    assert_same_weights,
    counter,
    in_jobs,
    mlp,
    outcome,
    regression,
    w,
)

X, Y = regression(48)  # Twelve batches of 4.
pytestmark = pytest.mark.filterwarnings("ignore:Training diverged")


def data(bad=(), value=np.nan, without=()):
    x = X.copy()
    x.reshape(12, 4, -1)[list(bad)] = value
    rows = np.delete(np.arange(48).reshape(12, 4), list(without), axis=0).ravel()
    return x[rows], Y[rows]


def stock(cls=keras.Model):
    model = mlp(cls, middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)])
    adam = keras.optimizers.Adam(schedules.ExponentialLR(0.05, 0.9), gradient_accumulation_steps=2)
    model.compile(optimizers.Lookahead(adam, 2), "mse", metrics=["mae"])
    return model


def gan():
    model = kerasx.gan.AlternatingGAN(mlp(seed=1, outputs=4), mlp(seed=2, outputs=1), 4)
    model.compile(runs.optimizer, runs.optimizer)
    return model


def ensemble():
    model = kerasx.ensemble.Ensemble([mlp(seed=1), mlp(seed=2)])
    model.compile(runs.optimizer, "mse")
    return model


def train(make, arrays, *listed, epochs=2):
    keras.utils.set_random_seed(0)
    model, batches = make(), kerasx.data.batches(arrays[: 2 - (make is gan)], 4, shuffle=False)
    model.fit(batches, epochs=epochs, callbacks=[*listed, callbacks.PolyakAveraging()], verbose=0)
    return model


@pytest.mark.compiled("stock", "gan")
@pytest.mark.parametrize("make", [stock, gan, ensemble])
def test_the_batches_since_the_last_check_are_skipped(make):
    with pytest.warns(
        UserWarning, match="in epoch 2, by batch 18 .* skips the last 3 batches"
    ) as said:
        found = train(make, data([4, 11]), rollback := Rollback(3), callbacks.LogSteps())
    expected = train(make, data(without=[3, 4, 5, 9, 10, 11]), callbacks.LogSteps())
    assert rollback.rollbacks == 4
    last = [text for text in (str(x.message) for x in said) if "Rollback" in text][-1]
    assert "skipped 12 of the run's 24 batches" in last and "SkipNonFinite" in last
    assert_same_weights(found, expected, 1e-6)
    assert_same_logs(found.history.history, expected.history.history, 1e-6)


@pytest.mark.only("tensorflow")
def test_on_two_replicas(mirrored):
    def plain(cls=keras.Model):
        (model := mlp(cls)).compile("adam", "mse")
        return model

    with mirrored.scope():
        found = train(lambda: plain(kerasx.Model), data([4]), Rollback(3))
    expected = train(plain, data(without=[3, 4, 5]))
    assert_same_weights(found, expected)
    assert_same_logs(found.history.history, expected.history.history)


def linear():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def test_a_spike_of_the_loss():
    found = train(linear, data([7], 100), Rollback(2))
    assert_same_weights(found, train(linear, data(without=[6, 7])), 0)
    found = train(linear, data([7], 100), Rollback(2, spike=None), epochs=1)
    assert outcome(found) == outcome(train(linear, data([7], 100), epochs=1))


def fit_counter(model, gradients, listed, as_stream=False, epochs=1):
    x = np.array(gradients, "float32")[:, None]
    given = ((row[None], row[None]) for row in x) if as_stream else x
    arguments = {} if as_stream else {"y": x, "batch_size": 1}
    arguments |= {"shuffle": False, "verbose": 0, "callbacks": listed, "epochs": epochs}
    return model.fit(given, validation_data=(np.ones((1, 1)),) * 2, **arguments).history


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from([1, 2, 3, np.nan]), min_size=2, max_size=9),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
)
def test_against_a_count_by_hand(gradients, every, as_stream, scheduled):
    model = counter(keras.optimizers.SGD(schedules.ExponentialLR(1.0, 1.0) if scheduled else 1.0))
    rollback = Rollback(every, factor=0.5, max_in_a_row=9, spike=None)
    history = fit_counter(model, gradients, [rollback], as_stream)
    expected, rate = 0, 1
    for start in range(0, len(gradients), every):
        move = rate * sum(gradients[start : start + every])
        expected, rate = (expected, rate / 2) if np.isnan(move) else (expected + move, rate)
    assert (w(model), history["val_loss"]) == (expected, [-expected])
    assert np.isfinite(history["loss"][0]) == bool(expected)


def test_too_many_in_a_row_raise_and_leave_good_weights():
    model = counter()
    with pytest.raises(FloatingPointError, match="after 2 rollbacks in a row: NaN or infinity in"):
        fit_counter(model, [1, np.nan, np.nan, 1] + [np.nan] * 3, [Rollback(1, max_in_a_row=2)])
    assert w(model) == 2


def test_it_resumes_between_a_divergence_and_its_check(tmp_path):
    def script(*listed):
        guard = callbacks.TerminateOnNonFinite()
        return outcome(train(stock, data([4]), guard, Rollback(4, factor=0.5), *listed))

    assert in_jobs(lambda job: script(job, Resume(tmp_path)), 6, 14) == (script(), 24)


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        (lambda: [Rollback(), keras.callbacks.TerminateOnNaN()], "TerminateOnNaN would stop"),
        (lambda: [lambda: Rollback()], "Give it to `fit` itself"),
    ],
)
def test_what_cannot_work_is_refused(listed, message):
    with pytest.raises(ValueError, match=message):
        ensemble().fit(X, Y, callbacks=listed(), verbose=0)


def test_a_users_variable_goes_back_and_the_logged_rate_is_of_a_step_that_counts():
    class Total(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.totals = [keras.Variable(0.0)]

        def on_train_batch_end(self, batch, logs=None):
            self.totals[0].assign_add(w(self.model))

    model = counter(keras.optimizers.SGD(schedules.ExponentialLR(1.0, 0.5)))
    history = fit_counter(model, [1, 1, 1, np.nan], [total := Total(), Rollback(2)])
    assert (float(total.totals[0]), history["learning_rate"]) == (2.5, [0.5])


def test_a_pause_leaves_good_weights_and_the_next_job_is_exact(tmp_path):
    found = []
    for seconds in (0, 0, 1e6):
        listed = [Rollback(3), callbacks.TimeLimit(seconds), Resume(tmp_path)]
        fit_counter(model := counter(), [1, np.nan, 1, 2], listed)
        found.append(w(model))
    assert found == [1, 0, 2]


def test_a_run_whose_plateau_will_mend_it_can_be_resumed(tmp_path):
    def script(job):
        plateau = callbacks.ReduceLROnPlateau(patience=0, restore_best_weights=True)
        spoil = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda e, _: e and model.set_weights([np.full((1, 1), np.nan)])
        )
        fit_counter(model := counter(), [1, 1], [plateau, spoil, job, Resume(tmp_path)], epochs=2)
        return w(model)

    assert in_jobs(script, 3) == (2, 4)
