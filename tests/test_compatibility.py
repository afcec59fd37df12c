"""The set-ups of docs/limits.md that need one process. tests/cluster has the others."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

from tests import jobs
from tests.helpers import BACKEND, skip_on_old_keras

SET_UPS = {
    "tensorflow": ["plain", "XLA", "mixed_float16", "MirroredStrategy"],
    "jax": ["plain", "mixed_float16", "DataParallel"],
    "torch": ["plain", "mixed_float16"],
}[BACKEND]


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("name", jobs.JOBS)
def test_it_ends_with_the_recorded_weights(name, set_up, request):
    scope = contextlib.nullcontext()
    if set_up == "MirroredStrategy":
        scope = request.getfixturevalue("mirrored").scope()
    elif set_up == "DataParallel":
        scope = keras.distribution.DataParallel(devices=keras.distribution.list_devices()).scope()
    elif set_up == "mixed_float16":
        keras.mixed_precision.set_global_policy("mixed_float16")
    with scope:
        model = jobs.JOBS[name]({} if BACKEND == "jax" else {"jit_compile": set_up == "XLA"})
    if set_up == "DataParallel":
        assert len(model.weights[0].value.devices()) == 2
    assert jobs.error(name, jobs.weights(model)) < (1e-2 if "float16" in set_up else 1e-4)


@pytest.mark.only("jax")
def test_with_nnx_enabled():
    """Keras reads the setting when it is imported."""
    skip_on_old_keras("may have no NNX")
    script = (
        "import keras; from tests import jobs; assert keras.config.is_nnx_enabled()\n"
        "print(max(jobs.error(name, jobs.weights(job({}))) for name, job in jobs.JOBS.items()))"
    )
    how = {"cwd": Path(__file__).parents[1], "env": os.environ | {"KERAS_NNX_ENABLED": "true"}}
    assert float(subprocess.check_output([sys.executable, "-c", script], **how)) < 1e-4
