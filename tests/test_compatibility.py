"""Runs each "yes" in the first table of docs/compatibility.md. tests/cluster runs the second."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

from tests import jobs
from tests.helpers import BACKEND

PAGE = (Path(__file__).parents[1] / "docs" / "compatibility.md").read_text()
HEAD, _, *ROWS = [
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in next(part for part in PAGE.split("\n\n") if part.startswith("|")).splitlines()
]
HERE = {
    "tensorflow": ["TensorFlow", "XLA", "`mixed_float16`", "Mirrored"],
    "jax": ["JAX", "`mixed_float16`", "JAX `DataParallel`"],
    "torch": ["torch", "`mixed_float16`"],
}[BACKEND]
CELLS = [
    (row[0], column)
    for row in ROWS
    for column, cell in zip(HEAD, row, strict=True)
    if column in HERE and cell.startswith("yes")
]


def test_the_table_has_a_row_for_each_job():
    assert [row[0] for row in ROWS] == list(jobs.JOBS)
    assert set(HERE) <= set(HEAD)


@pytest.mark.parametrize(("name", "column"), CELLS)
def test_it_ends_with_the_recorded_weights(name, column, request):
    scope = contextlib.nullcontext()
    if column == "Mirrored":
        scope = request.getfixturevalue("mirrored").scope()
    elif column == "JAX `DataParallel`":
        scope = keras.distribution.DataParallel(devices=keras.distribution.list_devices()).scope()
    elif column == "`mixed_float16`":
        keras.mixed_precision.set_global_policy("mixed_float16")
    with scope:
        model = jobs.JOBS[name]({} if BACKEND == "jax" else {"jit_compile": column == "XLA"})
    if column == "JAX `DataParallel`":
        assert len(model.weights[0].value.devices()) == 2
    assert jobs.error(name, jobs.weights(model)) < (1e-2 if "float16" in column else 1e-4)


@pytest.mark.only("jax")
def test_with_nnx_enabled():
    """Keras reads the setting when it is imported."""
    script = (
        "import keras; from tests import jobs; assert keras.config.is_nnx_enabled()\n"
        "print(max(jobs.error(name, jobs.weights(job({}))) for name, job in jobs.JOBS.items()))"
    )
    how = {"cwd": Path(__file__).parents[1], "env": os.environ | {"KERAS_NNX_ENABLED": "true"}}
    assert float(subprocess.check_output([sys.executable, "-c", script], **how)) < 1e-4
