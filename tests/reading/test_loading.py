"""Reading a run: live, killed, finished, at a URL, damaged, and of an earlier release."""

import fcntl
import json
import math
import os
import shutil
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import keras
import numpy as np
import pandas
import pytest
from absl import flags
from keras.callbacks import LambdaCallback

import kerasx
from kerasx.callbacks import Resume, SaveBest, TimeLimit
from kerasx.runs import latest, load, saves, stores
from tests import s3, warm
from tests.helpers import BACKEND, HUNG, Interrupt, Scores, count, counter, ones, w
from tests.reading.scripts import eager, kinds

STORED = Path(__file__).parents[1] / "stored"
KILLED = """
import os, signal, sys
import keras, kerasx
from tests.helpers import Scores, count
from tests.reading.scripts import eager

def kill(epoch, logs):
    if epoch == 5:
        os.kill(os.getpid(), signal.SIGKILL)

listed = [Scores([9, 8, 7, 6, 5]), kerasx.callbacks.SaveBest("run/{epoch}.weights.h5", keep=1)]
listed += [kerasx.callbacks.Resume("run", every_epochs=3, background=False)]
count(eager(), [*listed, keras.callbacks.LambdaCallback(kill)], 7, 2)
"""


@pytest.fixture(params=["disk", "url"])
def folder(request, tmp_path):
    return str(tmp_path / "run") if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


def everything(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_the_history_is_a_table(tmp_path):
    def log(epoch, logs):
        logs.update({"pair": np.array([epoch, 1.5]), "odd": "text"} if epoch == 4 else {})

    listed = [LambdaCallback(on_epoch_end=log), Resume(tmp_path, every_epochs=4)]
    with pytest.raises(KeyboardInterrupt):
        how = {"validate": True, "validation_freq": 2, "initial_epoch": 1}
        count(eager(), [*listed, Interrupt(5)], 6, **how)
    between = pandas.DataFrame(load(tmp_path).history)  # The last row is in no checkpoint.
    history = count(eager(), listed, 6, **how)
    frame = pandas.DataFrame(load(tmp_path).history)
    assert list(frame["epoch"]) == [1, 2, 3, 4, 5] and list(frame["loss"]) == history["loss"]
    np.testing.assert_array_equal(frame["val_loss"], [-1, math.nan, -3, math.nan, -5])
    assert (frame["pair"][3], frame["odd"][3]) == ([4, 1.5], "text")
    pandas.testing.assert_frame_equal(between, frame[:4])


@pytest.mark.compiled("disk-10")
@pytest.mark.parametrize("every_epochs", [1, 10])
def test_a_live_run_is_read_up_to_date(every_epochs, folder):
    def look(epoch, logs):
        run = load(folder)
        seen.append((run.status, run.history["epoch"], kinds(run), run.settings["epochs"]))
        if epoch:
            run.load_weights(copy := counter(), "best")
            assert w(copy) == epoch

    seen, background = [], "://" not in folder
    resume = Resume(folder, every_epochs=every_epochs, keep=1, background=background)
    best = SaveBest(f"{folder}/{{epoch}}.weights.h5", "loss", keep=1)
    count(eager(), [best, resume, LambdaCallback(look)], 4)
    assert seen == [("running", list(range(n)), ["best"] * n, 4) for n in range(4)]
    assert (load(folder).status, load(folder).history["loss"]) == ("finished", [0, -1, -2, -3])


def test_a_killed_run_is_interrupted_at_once(tmp_path):
    (tmp_path / "job.py").write_text(KILLED)
    warm.python("job.py", cwd=tmp_path, code=-9)
    run = load(tmp_path / "run")
    assert (run.status, run.history["epoch"]) == ("interrupted", [0, 1, 2, 3, 4])
    assert [(c.epoch, c.step, Path(c).name) for c in run.checkpoints] == [
        (3, 6, "epoch-000003.zip")
    ]
    assert [(event.kind, event.epoch) for event in run.events] == [("best", n) for n in range(5)]
    for which, weight in ("raw", 6), ("best", 10):
        run.load_weights(model := counter(), which)
        assert w(model) == weight


def test_a_url_goes_by_the_heartbeat(monkeypatch):
    def note(epoch, logs):
        kept.append(system.cat_file(f"{url}/latest.json"))

    url, system, kept = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory"), []
    count(eager(), [Resume(url), LambdaCallback(note), TimeLimit(0)], 3, 2)
    assert load(url).status == "paused"
    system.pipe_file(f"{url}/latest.json", kept[0])  # As a kill would have left it.
    written = json.loads(kept[0])["time"]
    for seconds, status in (latest.HEARTBEAT, "running"), (latest.SILENCE + 1, "interrupted"):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: written + seconds)
        assert load(url).status == status


def test_training_does_not_wait_for_a_store_whose_heart_beats(monkeypatch):
    def write(store, name, content):
        if threading.current_thread() is not threading.main_thread():
            assert has_trained.wait(HUNG)
            beats.release()
        else:
            waited_for.append(json.loads(content)["status"])
        write_quickly(store, name, content)

    def wait_for_beats(epoch, logs):
        if epoch == 3:
            has_trained.set()
            assert all(beats.acquire(timeout=HUNG) for _ in range(4))
            assert (load(url).status, load(url).history["epoch"]) == ("running", [0, 1, 2])

    has_trained, beats, waited_for = threading.Event(), threading.Semaphore(0), []
    write_quickly, url = stores.RemoteStore.write_quickly, f"memory://{uuid.uuid4().hex}"
    monkeypatch.setattr(stores.RemoteStore, "write_quickly", write)
    monkeypatch.setattr(latest, "HEARTBEAT", 0.01)
    monkeypatch.setattr(latest, "_PAUSE", 0)
    count(eager(), [Resume(url, every_epochs=9), LambdaCallback(wait_for_beats)], 4)
    assert waited_for == ["running"]


def test_a_run_in_an_object_store_keeps_its_secrets(tmp_path, monkeypatch):
    pytest.importorskip("moto")
    url = f"s3://runs/{uuid.uuid4().hex}/lr[1]*"
    with s3.server():
        count(eager(), [SaveBest(f"{url}/best.keras", "loss"), Resume(url), TimeLimit(0)], 3)
        count(eager(), [SaveBest(f"{url}/best.keras", "loss"), Resume(url)], 3)
        run = load(url)
        assert (run.status, kinds(run)) == ("finished", ["paused", "resumed", *["best"] * 3])
        assert os.fspath(run.checkpoints[-1]) == f"{url}/epoch-000003.zip"
        run.load_weights(model := counter(), "best")
        assert w(model) == 3
    url = f"memory://me:hunter2@host/{uuid.uuid4().hex}"
    count(eager(), [SaveBest(f"{url}-best.keras", "loss"), Resume(url)], 2)
    (run := load(url)).load_weights(model, "best")
    assert w(model) == 2
    assert "hunter2" not in repr([run, run.name, run.checkpoints, run.settings, run.events])


def test_reading_changes_nothing_and_reads_no_weights(tmp_path, monkeypatch):
    count(eager(), [Resume(tmp_path), TimeLimit(0)], 2, 2)
    (tmp_path / "kerasx.lock").unlink()
    before = everything(tmp_path)
    monkeypatch.setattr("kerasx.runs.encoding.read_array", None)
    tmp_path.chmod(0o555)
    try:
        run = load(tmp_path)
    finally:
        tmp_path.chmod(0o755)
    assert (run.status, run.history, everything(tmp_path)) == ("paused", {"epoch": []}, before)
    assert [(c.epoch, c.step) for c in run.checkpoints] == [(0, 1)]
    assert os.fspath(run) == str(tmp_path) and load(run).events == run.events


def test_a_reader_in_its_probe_keeps_no_run_from_starting(tmp_path, monkeypatch):
    with (tmp_path / "kerasx.lock").open("w+") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        monkeypatch.setattr(time, "sleep", lambda _: file.close())
        assert count(eager(), [Resume(tmp_path)], 1)["loss"] == [0]
        assert file.closed


def test_a_reader_may_run_beside_a_run_that_prunes(tmp_path):
    def read():
        lengths = []
        while not is_over.is_set():
            run = load(tmp_path)
            epochs = run.history["epoch"]
            assert run.history.get("loss", []) == [-epoch for epoch in range(len(epochs))]
            assert run.status == ("running" if len(epochs) < 20 else run.status)
            lengths.append(len(epochs))
        return lengths

    is_over, reading = threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        begin = LambdaCallback(on_train_begin=lambda _: reading.append(pool.submit(read)))
        try:
            count(eager(), [Resume(tmp_path, keep=1), begin], 20)
        finally:
            is_over.set()
    assert (lengths := reading[0].result()) and lengths == sorted(lengths)


def test_a_checkpoint_may_be_pruned_between_listing_and_reading(tmp_path, monkeypatch):
    def train_first(store, name):
        if name == "epoch-000001.zip":
            count(eager(), [Resume(tmp_path, keep=1)], 2)
        return browsing(store, name)

    count(eager(), [Resume(tmp_path)], 1)
    browsing = saves.browsing
    monkeypatch.setattr(saves, "browsing", train_first)
    assert [checkpoint.epoch for checkpoint in load(tmp_path).checkpoints] == [2]


def test_damage_is_passed_over_or_named(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        count(eager(), [Resume(tmp_path), Interrupt(3)], 5)
    notes = json.loads((tmp_path / "latest.json").read_text())
    odd = [notes | {"version": 2}, notes | {"events": [[1]]}, notes | {"history": None}, []]
    for text in "", '{"job', *map(json.dumps, odd):
        (tmp_path / "latest.json").write_text(text)
        assert (load(tmp_path).status, load(tmp_path).events) == ("interrupted", [])
    (tmp_path / "latest.json").write_text(json.dumps(notes))
    for number in 1, 3:
        (tmp_path / f"epoch-00000{number}.zip").write_text("junk")
    with pytest.warns(match="damaged") as caught:
        run = load(tmp_path)
    assert (run.history["epoch"], len(run.checkpoints), len(caught)) == ([0, 1], 1, 2)
    (tmp_path / "epoch-000002.zip").write_text("junk")
    with pytest.raises(ValueError, match=r"No save in .* can be read"):
        load(tmp_path)


def test_deleted_checkpoints_take_their_record_with_them(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        count(eager(), [Resume(tmp_path), Interrupt(1)], 5)
    (tmp_path / "epoch-000001.zip").unlink()
    with pytest.raises(ValueError, match="holds no run"):
        load(tmp_path)
    count(eager(), [Resume(tmp_path)], 1)
    assert load(tmp_path).events == []


def test_a_finished_run_that_was_taken_further_is_not_finished(tmp_path):
    count(eager(), [Resume(tmp_path)], 1)
    with pytest.raises(KeyboardInterrupt):
        count(eager(), [Resume(tmp_path), Interrupt(1)], 5)
    assert (load(tmp_path).status, load(tmp_path).settings["epochs"]) == ("interrupted", 5)


def test_a_folder_without_a_run_gets_a_clear_error(tmp_path):
    count(eager(), [Resume(tmp_path / "runs" / "a")], 1)
    (tmp_path / "empty").mkdir()
    for name, advice in [
        ("missing", "There is no such folder"),
        ("empty", "Name the folder"),
        ("runs", "It has runs in folders such as a"),
        ("runs/a/epoch-000001.zip", "It is a file"),
    ]:
        with pytest.raises(ValueError, match=f"{name} holds no run of kerasx. {advice}"):
            load(tmp_path / name)
    with pytest.raises(ValueError, match="holds no run"):
        load("memory://nothing/here")
    with pytest.raises(ValueError, match="`directory` must be a path"):
        load(None)
    assert not (tmp_path / "missing").exists()


def test_settings_hold_versions_and_flags_which_may_change(tmp_path, recwarn):
    values = flags.FlagValues()
    kerasx.flags.DEFINE_schedule("rate", 0.5, "", values)
    kerasx.flags.DEFINE_optimizer("how", "adam", "", values)
    kerasx.flags.DEFINE_callbacks("with", "", "", values)
    kerasx.flags.DEFINE_strategy("where", "auto", "", values)
    for epochs, rate in (1, "0.25"), (2, "StepLR(0.1, 5)"):
        values(["-", f"--rate={rate}", "--with=SaveBest('memory://me:hunter2@host/a.keras')"])
        listed = [Scores([1, 2]), kerasx.callbacks.ReduceLROnPlateau(factor=0.5), Resume(tmp_path)]
        count(eager(), listed, epochs)
    run = load(tmp_path)
    assert kinds(run) == ["resumed"] and not [x for x in recwarn if "settings" in str(x.message)]
    expected = {
        "--rate": "StepLR(learning_rate=0.1, step_size=5)",
        "--how": "Adam()",
        "--with": "SaveBest('memory://***@host/a.keras')",
        "--where": "auto",
        "backend": BACKEND,
        "keras version": keras.__version__,
        f"{BACKEND} version": __import__(BACKEND).__version__,
        "epochs": 2,
        "batch_size": 1,
        "optimizer": "SGD",
        "optimizer 0 learning_rate": 1.0,
        "ReduceLROnPlateau factor": 0.5,
    }
    assert {name: run.settings[name] for name in expected} == expected
    assert run.settings["kerasx version"][0].isdigit()
    assert b"hunter2" not in Path(run.checkpoints[-1]).read_bytes()


def test_members_that_trained_in_sequence_are_one_run(tmp_path):
    def train(*listed):
        (ensemble := kerasx.ensemble.Ensemble([counter(), counter()])).compile("sgd", "mse")
        how = {"epochs": 2, "verbose": 0, "callbacks": [Resume(tmp_path), *listed]}
        return ensemble.fit_sequentially(ones()[0], ones()[0], **how)

    with pytest.raises(KeyboardInterrupt):
        train(lambda index: [Interrupt(1)] * index)
    run = load(tmp_path)
    assert [run.status, *(m.status for m in run.members.values())] == [
        *("interrupted", "finished", "interrupted")
    ]
    assert math.isnan(run.history["member_1_loss"][1])
    histories, run = train(), load(tmp_path)
    assert (run.status, run.events[-1].message[:9]) == ("finished", "Member 1:")
    assert [run.history[f"member_{i}_loss"] for i in (0, 1)] == [
        h.history["loss"] for h in histories
    ]


@pytest.mark.parametrize(
    ("name", "epochs", "step"),
    [
        ("resume_1", 2, 8),
        ("resume_1_ensemble", 2, 8),
        ("resume_1_members/member-1", 2, 8),
        ("resume_2", 2, 8),
        ("resume_2_in_epoch", 17, 70),
        ("resume_3", 2, 8),
    ],
)
def test_folders_of_earlier_releases(name, epochs, step):
    before = everything(STORED)
    run = load(STORED / name)
    assert (run.history["epoch"], run.events) == (list(range(epochs)), [])
    assert np.isfinite(run.history["loss"]).all() and "loss" in run.settings
    assert (run.checkpoints[-1].epoch, run.checkpoints[-1].step) == (epochs, step)
    assert everything(STORED) == before


def test_every_stored_folder_can_be_read(tmp_path):
    folders = {path.parent for path in STORED.rglob("epoch-*.zip")} | {STORED / "resume_1_members"}
    trials = set((STORED / "search_1").glob("trial-*"))
    assert sorted(load(trial).status for trial in trials) == ["interrupted", "paused"]
    for run in map(load, folders - trials):
        assert run.status in ("interrupted", "finished") and not pandas.DataFrame(run.history).empty
    shutil.copytree(STORED / "resume_2_in_epoch", tmp_path / "copy")
    assert load(tmp_path / "copy").status == "interrupted"
