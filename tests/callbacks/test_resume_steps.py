"""Saves in mid-epoch."""

import time

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasx
from kerasx import callbacks, optimizers
from kerasx.callbacks import Resume, TimeLimit
from tests import runs
from tests.helpers import (
    BACKEND,
    OLD_KERAS,
    Terminate,
    count,
    counter,
    in_jobs,
    mlp,
    ones,
    outcome,
    regression,
    w,
)

DATA = regression(40)


def saves(directory):
    return sorted(path.stem.removeprefix("epoch-") for path in directory.glob("epoch-*"))


# The test of a time limit compiles the classifier, and test_resume.py the other kinds.
@pytest.mark.compiled("ensemble")
@pytest.mark.parametrize("kind", runs.KINDS)
def test_sigterm_loses_no_step(kind, tmp_path):
    expected = runs.run(kind, None)
    # Of 7 batches an epoch: the last of the second epoch, and then the third of the third.
    for after in (14, 3):
        with pytest.raises(SystemExit, match="143"):
            runs.run(kind, tmp_path, [Terminate(after)])
    folder = tmp_path / "member-0" if kind == "sequential" else tmp_path
    assert saves(folder)[-3:] == ["000001-step-000007", "000002", "000002-step-000003"]
    assert runs.run(kind, tmp_path) == expected  # A trainer now runs many steps a call.


def train(*listed, cls=keras.Model, steps=1):
    keras.utils.set_random_seed(0)
    model = mlp(cls, middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)])
    adam = keras.optimizers.Adam(0.05, gradient_accumulation_steps=3)
    metrics = ["mae", keras.metrics.R2Score()]
    model.compile(optimizers.Lookahead(adam, 2), "mse", metrics=metrics, steps_per_execution=steps)
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    listed = [*listed, halving, callbacks.LinearDecay(1, 20, 0.1), callbacks.LogSteps()]
    listed.append(callbacks.Anneal("beta_1", kerasx.schedules.ExponentialLR(0.9, 0.9)))
    data = kerasx.data.batches(DATA, 8)
    model.fit(data, epochs=3, validation_data=DATA, callbacks=listed, verbose=0)
    return outcome(model)


def test_running_metrics_accumulated_gradients_and_a_rate_that_each_epoch_changes(tmp_path):
    assert in_jobs(lambda job: train(job, Resume(tmp_path)), 7, 3) == (train(), 15)


@pytest.mark.only("tensorflow")
def test_on_two_replicas(mirrored, tmp_path):
    def script(*listed):
        with mirrored.scope():
            return train(*listed, cls=kerasx.Model, steps=2)

    assert in_jobs(lambda job: script(job, Resume(tmp_path)), 4) == (script(), 9)


@settings(max_examples=6)
@given(st.integers(1, 7), st.integers(1, 3), st.integers(1, 6))
def test_saves_come_at_each_multiple_whatever_the_steps_of_a_call(
    tmp_path_factory, every, steps, size
):
    steps = 1 if OLD_KERAS and BACKEND == "torch" else steps
    folder, model = tmp_path_factory.mktemp("run"), counter(steps_per_execution=steps)
    count(model, [Resume(folder, every_epochs=9, every_steps=every, keep=99)], 3, size)
    due = range(every, 3 * size + 1, every)
    assert w(model) == 3 * size
    places = [divmod(total, size) for total in sorted({*due, 3 * size})]
    assert saves(folder) == [f"{e:06d}" + f"-step-{b:06d}" * bool(b) for e, b in places]


def test_a_crash_repeats_only_the_steps_since_the_last_save(tmp_path):
    def crash(batch, logs):
        if batch == 7:
            raise MemoryError

    crashing = keras.callbacks.LambdaCallback(on_train_batch_end=crash)
    with pytest.raises(MemoryError):
        count(counter(), [Resume(tmp_path, every_steps=3), crashing], 1, 10)
    model, calls = counter(), Terminate()
    assert count(model, [Resume(tmp_path, every_steps=3), calls], 1, 10)["loss"] == [-4.5]
    assert (w(model), calls.calls) == (10, 4)


class Clock(keras.callbacks.Callback):
    """Stands in for the clock. An hour passes with each call of the train function, and no more."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.hours = 0
        monkeypatch.setattr(time, "monotonic", lambda: 3600.0 * self.hours)

    def on_train_batch_end(self, batch, logs=None):
        self.hours += 1


def test_every_seconds(tmp_path, monkeypatch):
    clock = Clock(monkeypatch)
    count(counter(), [Resume(tmp_path / "a", every_seconds=2.5 * 3600, keep=99), clock], 1, 8)
    count(counter(), [Resume(tmp_path / "b", every_seconds=9 * 3600), clock], 1, 8)
    assert saves(tmp_path / "a") == ["000000-step-000003", "000000-step-000006", "000001"]
    assert saves(tmp_path / "b") == ["000001"]


@pytest.mark.only("tensorflow", "torch", reason="has another signature for the step")
def test_logs_that_no_metric_keeps_survive_a_save_after_the_last_batch(tmp_path):
    class Own(keras.Model):
        def train_step(self, data):
            return super().train_step(data) | {"w": keras.ops.sum(self.weights[0])}

    history, _ = in_jobs(lambda job: count(counter(cls=Own), [job, Resume(tmp_path)], 2, 3), 3)
    assert history["w"] == [3, 6]


def test_broken_weights_do_not_displace_good_saves(tmp_path):
    model = counter()

    def spoil(batch, logs):
        if batch == 2:
            spoiling.model.set_weights([np.full((1, 1), np.nan)])

    spoiling = keras.callbacks.LambdaCallback(on_train_batch_end=spoil)
    listed = [Resume(tmp_path, every_steps=1), callbacks.TerminateOnNonFinite(), spoiling]
    with pytest.raises(FloatingPointError):
        count(model, listed, 1, 9)
    assert saves(tmp_path)[-1] == "000000-step-000002"


def test_stock_callbacks_count_on(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    pytest.importorskip("tensorflow")

    def script(job):
        board = keras.callbacks.TensorBoard(tmp_path / "board", update_freq=1)
        path = tmp_path / "{epoch}-{batch}.weights.h5"
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)
        count(counter(), [board, saver, job, Resume(tmp_path / "run")], 2, 5)

    in_jobs(script, 7)
    events = EventAccumulator(str(tmp_path / "board" / "train"), {"tensors": 0}).Reload()
    steps = sorted(event.step for event in events.Tensors("batch_loss"))
    assert steps == list(range(1, 11))
    assert sorted(path.name[:3] for path in tmp_path.glob("*.h5")) == ["1-3", "2-1", "2-4"]


@pytest.mark.compiled("classifier")
@pytest.mark.parametrize("kind", ["classifier", "sequential"])
def test_jobs_with_a_time_limit_add_up_to_an_unbroken_run(kind, tmp_path, monkeypatch):
    clock, limit, lengths = Clock(monkeypatch), TimeLimit(24.5 * 3600), []
    while not lengths or limit.reached:
        before, found = clock.hours, runs.run(kind, tmp_path, [clock, limit])
        lengths.append(clock.hours - before)
    assert found == runs.run(kind, None)
    assert set(lengths[:-1]) == {25}


def test_a_time_limit_across_restarts(tmp_path, monkeypatch):
    clock, found = Clock(monkeypatch), []
    for hours, across in ((2.5, False), (6.5, True), (6.5, True), (0, False)):
        model, limit = counter(), TimeLimit(hours * 3600, across_restarts=across)
        history = count(model, [clock, limit, Resume(tmp_path)], 9, 4)
        found.append((w(model), len(history.get("loss", ())), limit.reached))
    assert found == [(3, 0, True), (7, 1, True), (7, 1, True), (8, 1, True)]


def test_a_paused_fit_ends_as_any_other(tmp_path, monkeypatch):
    model, table = counter(), keras.callbacks.CSVLogger(tmp_path / "log.csv")
    listed = [Clock(monkeypatch), TimeLimit(4.5 * 3600), callbacks.PolyakAveraging(), table]
    count(model, [*listed, Resume(tmp_path)], 3, 3)
    assert (w(model), table.csv_file.closed) == (3, True)


def test_without_resume_a_time_limit_cuts_the_epoch_short(monkeypatch):
    model = counter()
    history = count(model, [Clock(monkeypatch), TimeLimit(5.5 * 3600)], 9, 4, validate=True)
    assert (w(model), history["val_loss"]) == (6, [-4, -6])


@pytest.mark.only("tensorflow", "jax", reason="runs single steps")
def test_checkpoints_within_a_trainer_s_calls_change_no_bit(tmp_path):
    def train(*listed):
        keras.utils.set_random_seed(0)
        (model := kerasx.ensemble.Ensemble([mlp()])).compile("adam", "mse")
        model.fit(*DATA, 1, 2, 0, [*listed, callbacks.TerminateOnNonFinite()], steps_per_epoch=19)
        return outcome(model)

    assert train(Resume(tmp_path, every_steps=13, keep=9)) == train()
    assert saves(tmp_path) == ["000000-step-000013", "000001", "000001-step-000007", "000002"]


@pytest.mark.only("tensorflow", "torch", reason="has another signature for the step")
@pytest.mark.skipif(OLD_KERAS and BACKEND == "torch", reason="has no steps_per_execution")
@pytest.mark.parametrize("eagerly", [False, True])
def test_saves_are_exact_for_a_users_step_and_data_of_unknown_length(eagerly, tmp_path):
    class Own(keras.Model):
        def train_step(self, data):
            return super().train_step(data)

    data = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(ones(5))
    data = data.filter(lambda x, y: True).batch(1)
    model = counter(cls=Own, steps_per_execution=4, run_eagerly=eagerly)
    resume = Resume(tmp_path, every_epochs=9, every_steps=3, keep=9)
    model.fit(data, epochs=2, callbacks=[resume], shuffle=False, verbose=0)
    assert saves(tmp_path)[:3] == ["000000-step-000003", "000001-step-000001", "000001-step-000004"]
    assert w(model) == 10
