"""Starts processes as forks of one that has imported Keras, which saves seconds on each.

The backend has not started in that process, so a script can still set its devices up. A test of
what importing or `atexit` does needs `subprocess` instead.
"""

import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import quick

# Keras imports TensorFlow on any backend if it is installed. A missing module is passed over.
PRELOADED = ["keras", "tensorflow", "kerasx", "matplotlib", "sklearn"]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED)


def python(*arguments, cwd=".", code=0):
    """Runs `python SCRIPT ...` or `python -m MODULE ...`, which must exit with `code`."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = CONTEXT.Process(target=_run, args=(arguments, cwd, dict(os.environ), outputs))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        done = subprocess.CompletedProcess(
            arguments, process.exitcode, *(path.read_text() for path in outputs)
        )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def _run(arguments, cwd, environment, outputs):
    quick.speed_up_tracing()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path.insert(0, os.getcwd() if is_module else str(Path(sys.argv[0]).resolve().parent))
    run = functools.partial(runpy.run_module, alter_sys=True) if is_module else runpy.run_path
    try:
        run(sys.argv[0], run_name="__main__")
    finally:
        # A fork skips the exit hook that ends joblib's idle workers, and would wait for them.
        for child in multiprocessing.active_children():
            child.terminate()
