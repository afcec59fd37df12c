import json
import os
import random
import resource
import signal
import zipfile

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks
from kerasx.callbacks import Resume
from tests import runs
from tests.helpers import (
    Interrupt,
    Scores,
    assert_same_weights,
    count,
    counter,
    mlp,
    regression,
    skip_on_old_keras,
    w,
)


def interrupted(make, directory, after, epochs, optimizer=lambda: None, **arguments):
    """Runs a counter's script twice, the first time until `after` epochs are complete."""
    with pytest.raises(KeyboardInterrupt):
        count(
            counter(optimizer()),
            [Resume(directory, **arguments), *make(), Interrupt(after)],
            epochs,
        )
    model = counter(optimizer())
    return model, count(model, [*make(), Resume(directory, **arguments)], epochs)


def saves(directory):
    return sorted(path.name for path in directory.glob("epoch-*"))


# test_resume_steps.py compiles the other kinds.
@pytest.mark.compiled("gan", "sequential")
@pytest.mark.parametrize("kind", runs.KINDS)
def test_an_interrupted_run_ends_bit_identical(kind, tmp_path):
    expected = runs.run(kind, None)
    with pytest.raises(KeyboardInterrupt):  # Its batch hook also changes the steps per call.
        runs.run(kind, tmp_path, [Interrupt(3, "on_train_batch_end")])
    assert runs.run(kind, tmp_path) == expected


@pytest.mark.parametrize(
    "saver",
    [callbacks.SaveBest, lambda path: keras.callbacks.ModelCheckpoint(path, save_best_only=True)],
)
def test_a_worse_model_does_not_overwrite_the_best(saver, tmp_path):
    path = tmp_path / "best.keras"
    interrupted(lambda: [Scores([0.5, 0.1, 0.6, 0.7, 0.8]), saver(path)], tmp_path, 3, 5)
    assert w(keras.saving.load_model(path)) == 2


def test_stock_early_stopping_is_kept_and_stays_stopped(tmp_path):
    def make():
        stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        return [Scores([0.5, 0.1] + [0.6] * 20), stopping]

    model, history = interrupted(make, tmp_path, 4, 10)
    assert (len(history["loss"]), w(model)) == (5, 2)
    again = counter()
    scores, stopping = make()
    assert count(again, [scores, Resume(tmp_path, [stopping])], 20) == history
    assert w(again) == 2


def test_stock_best_weights_may_hold_a_scalar(tmp_path):
    for epochs in (2, 3):
        (model := mlp(middle=[keras.layers.Normalization()])).compile("sgd", "mse")
        stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        model.fit(*regression(), 64, epochs, 0, [Scores([0, 1, 2]), stopping, Resume(tmp_path)])
    assert_same_weights(model, stopping.best_weights, 0)


def test_stock_plateau_is_kept(tmp_path):
    def make():
        return [Scores([1] * 6), keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=3)]

    assert interrupted(make, tmp_path, 3, 6)[1]["learning_rate"] == [1, 1, 1, 1, 0.5, 0.5]


def test_a_users_callback_joins_and_csv_rows_are_whole(tmp_path):
    class Total(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.total = np.zeros(2)

        def on_epoch_end(self, epoch, logs=None):
            self.total += epoch
            logs["total"] = self.total[0]

        def get_state(self):
            return {"total": self.total}

        def set_state(self, state):
            self.total = state["total"]

    path = tmp_path / "log.csv"
    interrupted(lambda: [Total(), keras.callbacks.CSVLogger(path)], tmp_path, 3, 5, every_epochs=2)
    assert list(np.genfromtxt(path, delimiter=",", names=True)["total"]) == [0, 1, 3, 6, 10]


def test_a_finished_run_stays_finished_until_epochs_are_raised(tmp_path):
    for epochs, expected in ((4, 3.125), (4, 3.125), (6, 5.03125)):
        model = counter()
        count(
            model,
            [callbacks.ExponentialMovingAverage(0.5, warmup=False), Resume(tmp_path, keep=2)],
            epochs,
        )
        assert w(model) == expected
    assert saves(tmp_path) == ["epoch-000005.zip", "epoch-000006.zip"]
    assert len(count(model, [], 3)["loss"]) == 3


def test_kerass_own_shuffling_of_arrays_goes_on(tmp_path):
    skip_on_old_keras("shuffles with no seed", "tensorflow")

    def train(*listed):
        keras.utils.set_random_seed(0)
        model = mlp()
        model.compile("sgd", "mse")
        model.fit(*regression(), 8, 4, 0, [*listed, kerasx.callbacks.TerminateOnNonFinite()])
        return model

    with pytest.raises(KeyboardInterrupt):
        train(Resume(tmp_path), Interrupt(2))
    assert_same_weights(train(Resume(tmp_path)), train(), 0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b.replace(b"\0\0\x40\x40", b"\1\0\x40\x40"),
    ],
)
def test_a_damaged_save_is_passed_over_but_never_all(damage, tmp_path):
    count(counter(), [Resume(tmp_path)], 3)
    newest = tmp_path / "epoch-000003.zip"
    newest.write_bytes(damage(newest.read_bytes()))
    model = counter()
    with pytest.warns(UserWarning, match="epoch-000002.zip, since"):
        count(model, [Resume(tmp_path)], 4)
    assert w(model) == 4
    for path in tmp_path.glob("epoch-*"):
        path.write_bytes(b"rubbish")
    with pytest.raises(ValueError, match=r"No save .* can be read"):
        count(counter(), [Resume(tmp_path)], 4)


def test_a_folder_of_another_run_is_refused(tmp_path):
    count(counter(), [Resume(tmp_path)], 1)
    wide = mlp(features=1, outputs=1)
    wide.compile("sgd", "mse")
    for model, listed, message in [
        (wide, [], r"different model: .*\(1, 1\) where"),
        (
            counter(keras.optimizers.Adam()),
            [],
            "different optimizer: it has SGD where this one has Adam",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            count(model, [Resume(tmp_path), *listed], 2)
    with pytest.warns(UserWarning, match="learning_rate was 1.0 and is 0.5"):
        count(counter(keras.optimizers.SGD(0.5)), [Resume(tmp_path)], 2)
    with zipfile.ZipFile(tmp_path / "epoch-000002.zip", "w") as archive:
        archive.writestr("state.json", json.dumps({"version": 4}))
    with pytest.raises(ValueError, match="format version 4"):
        count(counter(), [Resume(tmp_path)], 2)


def test_it_deletes_only_its_own_files(tmp_path):
    theirs = ["notes.txt", "epoch-1.keras", "epoch-best.zip", "epoch-0.zip"]
    for name in [*theirs, ".partial-epoch-000009.zip"]:
        (tmp_path / name).touch()
    count(counter(), [Resume(tmp_path, keep=1)], 3)
    assert {path.name for path in tmp_path.iterdir()} - {"kerasx.lock"} == {
        *theirs,
        "epoch-000003.zip",
    }


def test_two_runs_cannot_share_a_folder(tmp_path):
    second = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: count(counter(), [Resume(tmp_path)], 1)
    )
    with pytest.raises(RuntimeError, match="Another run"):
        count(counter(), [Resume(tmp_path), second], 1)


def test_a_full_disk_leaves_the_last_save_whole(tmp_path):
    count(counter(), [Resume(tmp_path, keep=1)], 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    shrink = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    )
    try:
        with pytest.raises(OSError, match="Earlier saves are intact"):
            count(counter(), [Resume(tmp_path, keep=1), shrink], 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in tmp_path.iterdir()} - {"kerasx.lock", "latest.json"} == {
        "epoch-000002.zip"
    }
    assert count(counter(), [Resume(tmp_path)], 3)["loss"] == [-0.0, -1, -2]


@pytest.mark.parametrize(("hook", "saved"), [("on_epoch_begin", 2), ("on_epoch_end", 3)])
def test_sigterm_stops_promptly_and_leaves_a_save(hook, saved, tmp_path):
    def terminate(epoch, logs):
        if epoch == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    model, handler = counter(), signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        count(
            model,
            [Resume(tmp_path, every_epochs=2), keras.callbacks.LambdaCallback(**{hook: terminate})],
            9,
            5,
        )
    assert (w(model), saves(tmp_path)[-1]) == (5 * saved, f"epoch-00000{saved}.zip")
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("replicas_first", [True, False])
def test_the_number_of_replicas_may_change(mirrored, replicas_first, tmp_path):
    def train(distributed, epochs, listed):
        with (mirrored if distributed else kerasx.distribute.get_strategy("one_device")).scope():
            model = mlp(kerasx.Model)
        model.compile("adam", "mse")
        data = kerasx.data.batches(regression(), 8)
        model.fit(data, epochs=epochs, callbacks=[callbacks.PolyakAveraging(), *listed], verbose=0)
        return model

    train(replicas_first, 2, [Resume(tmp_path)])
    assert_same_weights(train(not replicas_first, 4, [Resume(tmp_path)]), train(False, 4, []))


@pytest.mark.parametrize(
    ("change", "named"),
    [({"loss": "mae"}, "loss was"), ({"shift": 1}, "checksum"), ({"seed": 1}, "seed was")],
)
def test_another_experiment_on_a_finished_folder_is_refused(change, named, tmp_path, capsys):
    def train(loss="mse", shift=0, seed=0):
        model, (x, y) = mlp(), regression()
        model.compile("sgd", loss)
        model.fit(kerasx.data.batches((x + shift, y), 64, seed), callbacks=[Resume(tmp_path)])

    train()
    with pytest.raises(ValueError, match=named):
        train(**change)
    train()
    assert "Nothing is left to train" in capsys.readouterr().out


@pytest.mark.filterwarnings("error:The run in")
@pytest.mark.parametrize("stock", [False, True])
def test_callbacks_of_one_class_may_change_places(stock, tmp_path):
    def make():
        def saver(name, monitor):
            path = tmp_path / f"{name}.keras"
            if stock:
                return keras.callbacks.ModelCheckpoint(path, monitor, 0, True, mode="min")
            return callbacks.SaveBest(path, monitor)

        scores = [Scores([1, 2, 3, 4], "a_loss"), Scores([9, 8, 7, 8], "b_loss")]
        return scores, [saver("a", "a_loss"), saver("b", "b_loss")]

    for epochs, direction in ((2, 1), (4, -1)):
        scores, savers = make()
        count(counter(), [*scores, *savers[::direction], Resume(tmp_path / "run")], epochs)
    assert [w(keras.saving.load_model(tmp_path / f"{name}.keras")) for name in "ab"] == [1, 3]


def test_a_changed_callback_is_known_among_its_like(tmp_path):
    def plateau(monitor, patience):
        return callbacks.ReduceLROnPlateau(monitor, 0.5, patience)

    scores = [Scores([1, 2, 2, 2], "a_loss"), Scores([9, 8, 7, 6], "b_loss")]
    count(counter(), [*scores, plateau("a_loss", 5), plateau("b_loss", 0), Resume(tmp_path)], 2)
    first, second = plateau("a_loss", 2), plateau("b_loss", 0)
    with pytest.warns(
        UserWarning, match=r"settings: ReduceLROnPlateau 2 patience was 5 and is 2\."
    ):
        count(counter(), [*scores, second, first, Resume(tmp_path)], 4)
    assert (first.cut_epochs, second.cut_epochs) == ([4], [])


def test_what_a_callback_has_counted_does_not_decide_which_it_is(tmp_path):
    class Total(keras.callbacks.Callback):
        def __init__(self, amount):
            super().__init__()
            self.total, self.step = 0, lambda: amount

        def on_epoch_end(self, epoch, logs=None):
            self.total += self.step()

        def get_state(self):
            return {"total": self.total}

        def set_state(self, state):
            self.total = state["total"]

    model, first, second = counter(), [Total(1), Total(0)], [Total(1), Total(0)]
    count(model, first, 1)
    count(model, [*first, Resume(tmp_path)], 2, initial_epoch=1)
    count(counter(), [*second, Resume(tmp_path)], 3)
    assert [callback.total for callback in second] == [3, 0]


def test_pythons_and_numpys_generators_go_on(tmp_path):
    def draw(epoch, logs):
        logs.update(python=random.random(), numpy=np.random.normal())

    def make():
        keras.utils.set_random_seed(1)
        return [keras.callbacks.LambdaCallback(on_epoch_end=draw)]

    def train(directory, epochs):
        return count(counter(), [*make(), Resume(directory)], epochs)

    train(tmp_path / "halves", 1)
    assert train(tmp_path / "halves", 3) == train(tmp_path / "whole", 3)


def test_a_subclass_of_resume_hands_all_its_settings_to_the_members(tmp_path):
    class KeepOne(Resume):
        def __init__(self, folder):
            super().__init__(folder, keep=1)

    (ensemble := kerasx.ensemble.Ensemble([mlp(seed=0)])).compile("sgd", "mse")
    data = kerasx.data.batches(regression(8), 8)
    ensemble.fit_sequentially(data, epochs=2, callbacks=[KeepOne(tmp_path)], verbose=0)
    assert [path.name for path in tmp_path.glob("*/epoch-*")] == ["epoch-000002.zip"]
