"""The examples, as a user runs them: in a process of their own, from another folder."""

import gzip
import re
from pathlib import Path

import numpy as np
import pytest

from tests import warm

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(tmp_path):
    def run(script, *arguments, code=0):
        done = warm.python(EXAMPLES / script, *arguments, cwd=tmp_path, code=code)
        return done.stderr if code else done.stdout

    return run


def accuracy(printed):
    return float(re.fullmatch(r"test accuracy: (\d\.\d{4})", printed.splitlines()[-1])[1])


def write_idx(folder, count=60):
    rng = np.random.default_rng(0)
    for part in ("train", "t10k"):
        for name, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))):
            head = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            body = rng.integers(10, size=shape, dtype="uint8").tobytes()
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(head + body))


def test_the_demo(run, tmp_path):
    printed = run("train_classifier.py", f"--flagfile={EXAMPLES}/demo.cfg")
    assert accuracy(printed) >= 0.95
    assert accuracy(printed) >= float(re.search(r"last weights: ([\d.]+),", printed)[1]) + 0.01
    written = {path.name for path in (tmp_path / "runs" / "classifier").iterdir()}
    assert written == {"flags.cfg", "history.csv", "history.png", "model.keras"}


def test_a_sweep_and_its_repeat_from_the_written_flags(run, tmp_path):
    last = {}
    for index, rate in enumerate(
        ["0.05", "StepLR(0.05, 21)", "OneCycleLR(0.1, 42, end_learning_rate=0.002)"]
    ):
        run(
            "train_classifier.py",
            f"--learning_rate={rate}",
            "--epochs=2",
            "--callbacks=PolyakAveraging",
            f"--output_dir={index}",
        )
        last[index] = np.genfromtxt(tmp_path / f"{index}/history.csv", delimiter=",", names=True)[
            -1
        ]
    assert [row["learning_rate"] for row in last.values()] == pytest.approx([0.05, 0.005, 0.002])
    run("train_classifier.py", "--flagfile=2/flags.cfg", "--output_dir=again")
    assert (tmp_path / "again/history.csv").read_text() == (tmp_path / "2/history.csv").read_text()


@pytest.mark.only("tensorflow")
def test_the_classifier_on_two_replicas_and_two_workers(run):
    one = accuracy(run("train_classifier.py", "--epochs=3"))
    two = run("train_classifier.py", "--epochs=3", "--strategy=mirrored", "--cpu_devices=2")
    script = EXAMPLES / "train_classifier.py"
    workers = run("launch_workers.py", "--", script, "--epochs=3", "--strategy=multi_worker")
    assert [accuracy(two), accuracy(workers)] == pytest.approx([one, one], abs=0.003)
    assert workers.count("test accuracy") == 1


@pytest.mark.parametrize(
    ("script", "arguments", "result"),
    [
        ("train_classifier.py", [f"--flagfile={EXAMPLES}/fashion_polyak.cfg"], "test accuracy"),
        ("train_gan.py", [f"--flagfile={EXAMPLES}/gan_2014.cfg"], "final generator"),
        ("train_inpainter.py", [], "with a critic: mean error"),
        ("train_ensemble.py", ["--members=2"], "greedy soup"),
    ],
)
def test_idx_files_and_resuming(run, tmp_path, script, arguments, result):
    write_idx(tmp_path)
    arguments = [*arguments, "--data_dir=.", "--resume_dir=state", "--epochs=2"]
    first, second = (run(script, *arguments) for _ in range(2))
    assert result in first
    assert "Epoch" in first and "Epoch" not in second
    assert first.split("results are in")[1] == second.split("results are in")[1]


def test_a_cut_off_file_is_named(run, tmp_path):
    write_idx(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:100])
    assert f"{path.name} is not a whole IDX file" in run("train_gan.py", "--data_dir=.", code=1)


def test_a_tilde_is_the_home_folder(run, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    write_idx(home)
    monkeypatch.setenv("HOME", str(home))
    folders = ["--data_dir=~", "--output_dir=~/out", "--resume_dir=~/state"]
    run("train_classifier.py", *folders, "--epochs=1")
    assert (home / "out" / "model.keras").is_file() and any((home / "state").iterdir())
    assert list(tmp_path.iterdir()) == [home]


def test_the_language_model_learns_and_a_pause_changes_nothing(run, tmp_path):
    small = ["--epochs=2", "--steps_per_epoch=40", "--blocks=1", "--length=16", "--verbose=0"]
    script = ["train_language_model.py", *small, f"--text_file={ROOT / 'docs' / 'resume.md'}"]
    whole = run(*script, "--output_dir=whole")
    assert float(whole.split()[-1]) < 5  # Guessing takes 8 bits.
    assert "paused" in run(*script, "--time_limit=0")
    assert run(*script) == whole
    assert len(list((tmp_path / "whole").glob("best-*"))) == 2


@pytest.mark.only("tensorflow", reason="the search is the same on each backend")
def test_a_search_from_flags(run, tmp_path):
    small = ["--rate=1e-6", "--rate=0.01", "--weight_decay=0.1", "--epochs=3", "--resume_dir=state"]
    printed = run("tune_classifier.py", *small)
    assert re.search(r"(?m)^ +1 +0.01 +0.1 +63 .* winner$", printed) and accuracy(printed) > 0.9
    assert (tmp_path / "state/trial-0").is_dir() and (tmp_path / "runs/search/search.png").is_file()


@pytest.mark.parametrize(
    ("script", "count", "logged"),
    [("custom_trainers.py", 5, "student_gap="), ("custom_gans.py", 4, "augment_probability=")],
)
def test_each_recipe_trains(run, script, count, logged):
    printed = run(script)
    assert printed.count("\n") == count and logged in printed
    assert np.isfinite([float(value) for value in re.findall(r"=([^,\s]+)", printed)]).all()
