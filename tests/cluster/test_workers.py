"""Two worker processes. On TensorFlow and JAX each has two devices."""

import re
import subprocess

import numpy as np
import pytest

from tests import jobs
from tests.cluster import ranks, scripts
from tests.cluster.launching import cluster, finish, results
from tests.helpers import HUNG, assert_same_logs

pytestmark = pytest.mark.cluster


def test_workers_equal_one_device_and_resume_exactly_after_a_kill(tmp_path, pytestconfig):
    # The manual's promise is a time, so only the release check holds the workers to it. Otherwise
    # the limit is far above their timeout, and below the default one.
    to_notice = scripts.TIMEOUT + 30 if pytestconfig.getoption("--all-cases") else 240
    with cluster("scripts", "first", tmp_path) as processes:
        printed_by_other = processes[1].communicate(timeout=HUNG)[0]  # It is killed at its end.
        printed_by_chief = processes[0].communicate(timeout=to_notice)[0]
        codes = [process.returncode for process in processes]
    chief, other = results("first", tmp_path)
    assert chief == other
    for name, expected in scripts.like_one_device(tmp_path, tmp_path / "alone").items():
        assert_same_logs(chief["same"][name], expected)
    assert set(jobs.JOBS) - set(chief["table"]) == (
        set() if scripts.STOCK else {"callbacks on a stock model"}
    )
    for name, found in chief["table"].items():
        assert jobs.error(name, found) < 1e-5, name

    written = [sorted(path.name for path in (tmp_path / str(i)).iterdir()) for i in range(2)]
    assert written == [["best.keras", "last.keras", "log.csv"], []]
    assert "SaveBest saves" in printed_by_chief
    assert not re.search("Epoch|loss|SaveBest", printed_by_other)  # Gloo prints a line too.

    assert chief["exit"] == 143
    assert list((tmp_path / "stopped").glob("epoch-000001-step-000002.zip"))
    assert codes[0] not in (0, -9)
    assert codes[1] == -9
    # The other runs are left as that kill would have left them, after 16 batches.
    for save in tmp_path.glob("*/epoch-*.zip"):
        if save.stem > "epoch-000002-step-000002":
            save.unlink()
    for resumed in finish("scripts", "second", tmp_path):
        for kind, whole in chief["whole"].items():
            assert resumed[kind] == whole | {"batches": whole["batches"] - 16}, kind


@pytest.mark.only("torch")
def test_ranks_with_their_own_data_and_seeds_train_one_model(tmp_path):
    chief, *others = finish("ranks", "own_data", tmp_path, 3)
    assert others == [chief, chief]
    assert_same_logs(chief["same"], ranks.unequal_parts(slice(None), 11))
    assert chief["resumed"] == chief["whole"]
    np.testing.assert_allclose(chief["loaders"], [ranks.from_loader(False)] * 2, atol=1e-5)


@pytest.mark.compiled("training-19")
@pytest.mark.parametrize(("stalls", "last"), [("training", 19), ("validation", 24)])
def test_a_signal_ends_all_workers_while_one_waits_for_its_data(stalls, last, tmp_path):
    with cluster("stalled", stalls, tmp_path) as processes:
        while not (tmp_path / "stalled").exists() or (tmp_path / "steps").read_text() != str(last):
            with pytest.raises(subprocess.TimeoutExpired):
                processes[0].wait(0.05)
        for process in processes:
            process.terminate()
        codes = [process.wait(HUNG) for process in processes]
        assert codes == [143, 143], (tmp_path / "errors").read_text()[-6000:]
    assert (tmp_path / "run" / f"epoch-000001-step-{last - 12:06d}.zip").exists()
    for resumed, whole in finish("stalled", "resumed", tmp_path):
        assert resumed == whole
