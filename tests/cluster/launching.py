import contextlib
import json
import subprocess
from pathlib import Path

from examples.launch_workers import start
from tests import quick
from tests.helpers import BACKEND, HUNG


@contextlib.contextmanager
def cluster(module, stage, folder, count=2):
    """Worker processes over loopback. Their errors go to a file."""
    command = ["-m", f"tests.cluster.{module}", stage, str(folder)]
    how = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    env = {"XLA_FLAGS": quick.jax_flags()} if BACKEND == "jax" else {}
    with (folder / "errors").open("w") as errors:
        processes = start(command, count, env, stderr=errors, **how)
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stdout.close()


def results(stage, folder, count=2):
    paths = [folder / f"{stage}-{index}.json" for index in range(count)]
    assert all(path.exists() for path in paths), (folder / "errors").read_text()[-6000:]
    return [json.loads(path.read_text()) for path in paths]


def finish(module, stage, folder, count=2):
    with cluster(module, stage, folder, count) as processes:
        codes = [process.wait(timeout=HUNG) for process in processes]
    found = results(stage, folder, count)
    assert not any(codes), (folder / "errors").read_text()[-6000:]
    return found
