"""The real torchrun, on loopback."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import quick
from tests.cluster import restarted
from tests.cluster.launching import results
from tests.helpers import BACKEND, HUNG

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.only("jax", "torch"),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torchrun comes with torch"),
]


@pytest.mark.parametrize("rendezvous", ["static", "standalone"])
def test_workers_join_and_resume_after_a_restart(rendezvous, tmp_path, pytestconfig):
    if (rendezvous == "static") != (BACKEND == "jax") and not pytestconfig.getoption("--all-cases"):
        pytest.skip("the other backend runs this form, and --all-cases runs both")
    with socket.create_server(("127.0.0.1", 0)) as free:
        static = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += static if rendezvous == "static" else ["--standalone", "--local-addr=127.0.0.1"]
    command += ["--max-restarts=1", "-m", "tests.cluster.restarted", tmp_path]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "no_proxy": "127.0.0.1"}
    env |= {"XLA_FLAGS": quick.jax_flags()} if BACKEND == "jax" else {}
    with (tmp_path / "errors").open("w") as errors:
        launcher = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=env, stderr=errors)
    try:
        expected = restarted.train()
        code = launcher.wait(HUNG)
    finally:
        launcher.terminate()  # It ends its workers.
        launcher.wait()
    found = results("restarted", tmp_path)
    assert code == 0
    assert [worker["chief"] for worker in found] == [True, False]
    for worker in found:
        assert worker["epochs"] == [1, 2]
        assert worker["torch"] == (BACKEND == "torch")
        np.testing.assert_allclose(worker["weights"], expected, atol=1e-5)
