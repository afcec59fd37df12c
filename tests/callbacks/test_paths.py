"""Arguments that name a file, and file systems that lack something."""

import errno
import fcntl
import json
import os
import zipfile

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks
from kerasx.callbacks import Resume
from tests.helpers import Scores, count, counter, mlp, w


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


WRITERS = [
    lambda path: callbacks.SaveBest(path, "v1.0_loss"),
    lambda path: callbacks.PolyakAveraging(filepath=path),
    lambda path: callbacks.ExponentialMovingAverage(filepath=path),
    lambda path: callbacks.StochasticWeightAveraging(filepath=path),
]


@pytest.mark.parametrize("writer", WRITERS)
def test_home_and_fields_mean_the_same_in_every_path(writer, home):
    listed = [writer("~/{'a': 1}/{epoch:02d}-{v1.0_loss:.1f}.keras"), Scores([2, 1], "v1.0_loss")]
    count(counter(), listed, 2)
    assert files(home) == ["{'a': 1}/01-2.0.keras", "{'a': 1}/02-1.0.keras"]
    assert not os.listdir()


@pytest.mark.parametrize("writer", WRITERS[:2])
def test_a_field_that_cannot_be_filled_is_named(writer, home):
    with pytest.raises(ValueError, match="braces enclose fields"):
        writer("{epoch.keras")
    for path, message in [("{los}.keras", "fields from .*'loss'"), ("{loss:d}.keras", "suit")]:
        with pytest.raises(ValueError, match=message):
            count(counter(), [Scores([1], "v1.0_loss"), writer(path)], 1)


def test_a_field_of_an_epoch_without_validation_is_nan(home):
    saver = callbacks.SaveBest("~/{epoch}_{val_loss:.0f}.keras", "loss")
    count(counter(), [saver], 2, validate=True, validation_freq=2)
    assert files(home) == ["1_nan.keras", "2_-2.keras"]


def test_a_save_that_waits_for_its_metric_comes_before_a_rewind(tmp_path):
    plateau = callbacks.ReduceLROnPlateau(patience=0, restore_best_weights=True)
    saver = callbacks.SaveBest(tmp_path / "a.keras", "late_loss")
    count(counter(), [Scores([1, 2]), plateau, saver, Scores([2, 1], "late_loss")], 2)
    assert w(keras.saving.load_model(tmp_path / "a.keras")) == 2


def test_a_sample_grid_takes_home_and_fields(home):
    pytest.importorskip("PIL")
    gan = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1), 4)
    gan.compile("sgd", "sgd")
    grid = kerasx.gan.SampleGrid("~/grids/{epoch}", 4)
    gan.fit(np.ones((4, 4), "float32"), epochs=2, callbacks=[grid], verbose=0)
    assert files(home) == ["grids/1/samples-0001.png", "grids/2/samples-0002.png"]


def test_resume_goes_to_the_home_folder(home):
    count(counter(), [Resume("~/runs")], 1)
    assert "runs/epoch-000001.zip" in files(home)
    assert not os.listdir()
    with pytest.warns(UserWarning, match="not filled in"):
        Resume("~/{epoch}")


def test_a_folder_named_tilde_is_not_the_home_folder(home):
    count(counter(), [Resume("./~/runs")], 2)
    assert count(counter(), [Resume("~/runs")], 1)["loss"] == [0]
    assert "epoch-000002.zip" in os.listdir("./~/runs")
    assert "runs/epoch-000001.zip" in files(home)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: {},
        lambda state: None,
        lambda state: [],
        lambda state: state | {"epochs": None},
        lambda state: state | {"variables": {}},
        lambda state: state | {"callbacks": None},
    ],
)
def test_a_save_that_is_intact_but_makes_no_sense_is_an_error(change, tmp_path):
    count(counter(), [Resume(tmp_path)], 3)
    with zipfile.ZipFile(path := tmp_path / "epoch-000003.zip") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    state = change(json.loads(entries["state.json"])["state"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (
            entries | {"state.json": json.dumps({"version": 1, "state": state})}
        ).items():
            archive.writestr(name, data)
    with pytest.raises(ValueError, match=r"epoch-000003\.zip is undamaged, but"):
        count(model := counter(), [Resume(tmp_path)], 4)
    assert w(model) == 0


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_folder_that_cannot_be_flushed_is_used_but_a_failed_flush_is_an_error(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    count(counter(), [Resume(tmp_path), callbacks.SaveBest(tmp_path / "a.keras", "loss")], 2)
    assert w(keras.saving.load_model(tmp_path / "a.keras")) == 2
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match="Earlier saves are intact"):
        count(counter(), [Resume(tmp_path / "other")], 3)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_killed_run_keeps_nobody_out(code, tmp_path, monkeypatch):
    count(counter(), [Resume(tmp_path)], 2)
    (tmp_path / "kerasx.lock").write_text("1\nanother-host\n")
    monkeypatch.setattr(fcntl, "flock", failing(code))
    with pytest.warns(UserWarning, match="has no locks"):
        assert count(counter(), [Resume(tmp_path)], 3)["loss"] == [0, -1, -2]
