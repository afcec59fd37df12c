"""Two worker processes over loopback."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from examples.launch_workers import start
from tests import jobs, workers
from tests.helpers import assert_same_logs

pytestmark = [pytest.mark.tensorflow, pytest.mark.slow]
# What docs/distribution.md promises, for the `timeout=30` of tests/runs.py.
SECONDS_TO_NOTICE = 60


@contextlib.contextmanager
def cluster(*arguments):
    command = ["-m", *map(str, arguments)]
    processes = start(command, 2, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2])
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def finish(*arguments):
    with cluster(*arguments) as processes:
        printed = [process.communicate(timeout=600)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0]
    return printed


def test_two_workers_equal_one_device_and_only_the_chief_writes(tmp_path):
    printed = finish("tests.workers", tmp_path)
    chief, other = (json.loads((tmp_path / f"{i}.json").read_text()) for i in range(2))
    assert chief == other
    for name, expected in workers.everything(tmp_path).items():
        assert len(expected["loss"]) == 3
        assert_same_logs(chief.pop(name), expected)
    for name, found in chief.items():
        assert jobs.error(name, found) < 1e-5, name
    written = [sorted(path.name for path in (tmp_path / str(i)).iterdir()) for i in range(2)]
    assert written == [["best.keras", "last.keras", "log.csv"], []]
    assert "SaveBest saves" in printed[0]
    assert not printed[1]


def test_a_signal_to_one_worker_ends_both_and_a_restart_is_exact(tmp_path):
    def run(name):
        return "tests.runs", "classifier", tmp_path / name, tmp_path / f"{name}-result"

    finish(*run("whole"))
    with cluster(*run("killed")) as (chief, other):
        assert "1\n" in other.stdout
        other.terminate()
        assert [chief.wait(SECONDS_TO_NOTICE), other.wait(SECONDS_TO_NOTICE)] == [143, 143]
    assert list((tmp_path / "killed").glob("epoch-*-step-*"))
    with cluster(*run("killed")) as (chief, other):
        assert "6\n" in other.stdout
        assert "3\n" in other.stdout
        other.kill()
        assert chief.wait(SECONDS_TO_NOTICE) != 0
    assert len(finish(*run("killed"))[1].split()) <= 5 * 7
    results = [path.read_text() for path in tmp_path.glob("*-result-*")]
    assert len(results) == 4
    assert len(set(results)) == 1
