"""The events of a run: each once, at its epoch and step, however often the run was killed."""

import threading

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks
from kerasx.callbacks import Resume, SaveBest
from kerasx.runs import load, stores
from tests.helpers import Interrupt, Scores, Terminate, count, counter, ones
from tests.reading.scripts import eager, kinds, places

SCORES = [5, 4, 3, 3.5, 2, 6, 7, 8, 9, 9]


class Notes(callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.add_event("begun")

    def on_epoch_begin(self, epoch, logs=None):
        self.add_event("epoch", str(epoch))

    def on_train_batch_end(self, batch, logs=None):
        if batch == 1:
            self.add_event("batch")


def script(folder, *listed, **saving):
    listed = [
        Scores(SCORES),
        Notes(),
        SaveBest(folder / "best.weights.h5"),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
        callbacks.PatienceStopping(0, 2, 1.5, restore_best_weights=True),
        Resume(folder, **saving),
        *listed,
    ]
    count(eager(), listed, 10, 3)
    return load(folder)


def test_each_event_has_its_epoch_and_step(tmp_path):
    run = script(tmp_path)
    assert places(run, "best") == [(0, 3), (1, 6), (2, 9), (4, 15)]
    assert places(run, "rate_reduced") == [(6, 21)]
    assert places(run, "epoch") == [(epoch, 3 * epoch) for epoch in range(8)]
    assert places(run, "batch") == [(epoch, 3 * epoch + 2) for epoch in range(8)]
    assert run.events[0] == ("begun", 0, 0, "")
    assert run.events[-1] == ("stopped", 7, 24, "PatienceStopping stops the training.")
    messages = {event.kind: event.message for event in run.events}
    assert messages["best"] == "val_loss=2 is the best so far."
    assert messages["rate_reduced"] == "ReduceLROnPlateau reduces the learning rate from 1 to 0.5."
    assert run.status == "stopped"


@pytest.mark.compiled("saving1")
@pytest.mark.parametrize("saving", [{}, {"every_epochs": 2}, {"every_epochs": 9, "every_steps": 7}])
def test_repeated_steps_do_not_repeat_events(saving, tmp_path):
    """The best file is then ahead of the checkpoint, by one best epoch or by several."""
    for stop in Interrupt(3, "on_epoch_end"), Interrupt(5), Interrupt(4, "on_train_batch_end"):
        with pytest.raises(KeyboardInterrupt):
            script(tmp_path / "killed", stop, **saving)
        if stop.after == 5 and not saving:
            break
    with pytest.raises(SystemExit):
        script(tmp_path / "killed", Terminate(4), **saving)
    killed, whole = script(tmp_path / "killed", **saving), script(tmp_path / "whole")
    of_jobs = [event for event in killed.events if event.kind in ("interrupted", "resumed")]
    assert [event for event in killed.events if event not in of_jobs] == whole.events
    assert [event.kind for event in of_jobs] == ["interrupted", "resumed"] * (4 if saving else 3)
    assert "Ctrl-C" in of_jobs[0].message and "signal" in of_jobs[-2].message
    assert killed.history == whole.history


def test_how_each_job_ended_is_kept(tmp_path):
    def fail(epoch, logs):
        if epoch == 3:
            raise MemoryError("out of it, at s3://me:hunter2@bucket")

    def train(*listed, rate=1.0):
        model = eager(keras.optimizers.SGD(1.0, momentum=1 - rate))
        count(model, [Resume(tmp_path, every_epochs=2), *listed], 4, 2)

    with pytest.raises(MemoryError):
        train(keras.callbacks.LambdaCallback(on_epoch_begin=fail))
    assert load(tmp_path).status == "interrupted"
    with pytest.warns(match="other settings"), pytest.raises(KeyboardInterrupt):
        train(Interrupt(2), rate=0.5)
    assert kinds(load(tmp_path)) == ["failed", "resumed", "settings_changed", "interrupted"]
    assert load(tmp_path).settings["optimizer 0 momentum"] == 0.5
    train(callbacks.TimeLimit(0))
    assert (load(tmp_path).status, kinds(load(tmp_path))[-1]) == ("paused", "paused")
    with pytest.warns(match="other settings"):
        train(rate=0.75)  # In the middle of an epoch, where the run is restored twice.
    run = load(tmp_path)
    assert [event[:3] for event in run.events] == [
        *[("failed", 3, 6), ("resumed", 2, 4), ("interrupted", 2, 4), ("resumed", 2, 4)],
        *[("paused", 2, 5), ("resumed", 2, 5), ("settings_changed", 2, 5)],
    ]
    assert run.events[0].message == "MemoryError: out of it, at s3://***@bucket"
    assert run.events[1].message == "The run continues from epoch-000002.zip, and repeats 1 epoch."
    assert run.events[-1].message == "optimizer 0 momentum was 0.0 and is 0.25."
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*[!k]")}
    train(rate=0.75)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*[!k]")} == before
    assert (load(tmp_path).status, load(tmp_path).events) == ("finished", run.events)


def test_a_pause_that_trains_nothing_is_kept_too(tmp_path):
    for _ in range(3):
        count(eager(), [callbacks.TimeLimit(0, across_restarts=True), Resume(tmp_path)], 2, 3)
    assert kinds(load(tmp_path)) == ["paused", "resumed", "paused", "resumed", "paused"]
    (tmp_path / "latest.json").unlink()  # As in a copy of the checkpoint alone.
    assert (load(tmp_path).status, kinds(load(tmp_path))) == ("paused", ["paused"])


def test_a_run_from_a_checkpoint_has_the_events_up_to_it(tmp_path):
    def train(name, *listed, **how):
        count(eager(), [Notes(), Resume(tmp_path / name, **how), *listed], 4)
        return load(tmp_path / name)

    first = train("first")
    how = {"start_from": first.checkpoints[0], "every_epochs": 9}
    with pytest.raises(KeyboardInterrupt):
        train("second", Interrupt(3), **how)
    second = train("second", **how)
    assert kinds(second) == [
        *("begun", "epoch", "epoch", "resumed", "interrupted", "resumed", "epoch", "epoch")
    ]
    assert "first/epoch-000002.zip" in second.events[3].message
    assert second.events[5].message.endswith("and repeats 1 epoch.")
    assert second.history == first.history


def test_an_error_that_is_being_handled_is_not_the_runs(tmp_path):
    try:
        raise KeyError("earlier")
    except KeyError:
        count(eager(), [Resume(tmp_path)], 1)
    assert (load(tmp_path).status, load(tmp_path).events) == ("finished", [])


def test_stock_callbacks_have_events(tmp_path):
    listed = [
        Scores([3, 1, 2, 2, 0]),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        keras.callbacks.ReduceLROnPlateau(factor=0.25, patience=2),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    ]
    model = eager(keras.optimizers.SGD(1.0, gradient_accumulation_steps=2))
    count(model, [*listed, Resume(tmp_path)], 5, 4)
    assert load(tmp_path).events == [
        ("best", 0, 2, "val_loss=3 is the best so far."),
        ("best", 1, 4, "val_loss=1 is the best so far."),
        ("rate_reduced", 3, 8, "ReduceLROnPlateau reduces the learning rate from 1 to 0.25."),
        ("stopped", 3, 8, "EarlyStopping stops the training."),
    ]
    assert [(c.epoch, c.step) for c in load(tmp_path).checkpoints] == [(2, 4), (3, 6), (4, 8)]


@pytest.mark.compiled("on_train_batch_end-LambdaCallback")
@pytest.mark.parametrize(
    ("hook", "name"), [("on_train_batch_end", "LambdaCallback"), ("on_epoch_begin", "A callback")]
)
def test_any_callback_may_stop_the_run(hook, name, tmp_path):
    model = eager()
    stop = keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: setattr(model, *stopping)})
    stopping = "stop_training", True
    count(model, [stop, Resume(tmp_path)], 3, 2)
    assert load(tmp_path).events == [("stopped", 0, 1, f"{name} stops the training.")]


def test_members_are_named(tmp_path):
    def own(index):
        adjust = callbacks.MonitorBasedLRAdjuster(1, 0.5, 0.5, 2, max_lr=9)
        return [Scores([[2, 3], [2, 1.9]][index]), adjust, callbacks.PatienceStopping(0.5, 2)]

    (ensemble := kerasx.ensemble.Ensemble([counter(), counter()])).compile("sgd", "mse")
    ensemble.fit(*ones(2), batch_size=1, epochs=2, callbacks=[own, Resume(tmp_path)], verbose=0)
    rate = "MonitorBasedLRAdjuster {} the learning rate from 0.01 to {}."
    assert [(event.kind, event.message) for event in load(tmp_path).events] == [
        ("rate_reduced", "Member 0: " + rate.format("reduces", 0.005)),
        ("stopped", "Member 0: PatienceStopping stops the training."),
        ("rate_raised", "Member 1: " + rate.format("raises", 0.02)),
        ("stopped", "Member 1: PatienceStopping stops the training."),
        ("stopped", "Every member has stopped."),
    ]


def test_an_event_at_the_end_of_training_is_kept_once(tmp_path):
    class Exports(callbacks.Callback):
        def on_train_end(self, logs=None):
            self.add_event("exported")

    for epochs, expected in (2, ["exported"]), (2, ["exported"]), (3, ["resumed", "exported"]):
        count(eager(), [Exports(), Resume(tmp_path)], epochs)
        assert (load(tmp_path).status, kinds(load(tmp_path))) == ("finished", expected)


def test_bad_events_are_refused_also_without_resume():
    class Adds(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.add_event("fine", np.str_("text"))
            for name, given in ("kind", ("",)), ("kind", (3,)), ("message", ("odd", 0.5)):
                with pytest.raises(ValueError, match=f"`{name}` must be a text"):
                    self.add_event(*given)

    count(eager(), [adds := Adds()], 1)
    for outside in adds, Adds():
        with pytest.raises(RuntimeError, match="only while its model trains"):
            outside.add_event("late")


def test_an_event_at_every_batch_is_not_a_write_at_every_batch(tmp_path, monkeypatch):
    class Chatty(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.add_event("batch")

    def write(store, name, content):
        sizes.extend([len(content)] * (threading.current_thread() is threading.main_thread()))
        write_quickly(store, name, content)

    sizes, write_quickly = [], stores.Store.write_quickly
    monkeypatch.setattr(stores.Store, "write_quickly", write)
    count(eager(), [Chatty(), Resume(tmp_path)], 12, 10)
    assert len(load(tmp_path).events) == 120
    assert len(sizes) <= 1 + 2 * 12 and sizes[-1] < 1.1 * sizes[8]  # Nor does a write grow.
