import subprocess
import sys

import pytest

from benchmarks import networks
from tests import warm

ROWS = ["kerasx, TensorFlow", "recipe, tuned, TensorFlow", "matmul limit, TensorFlow"]
ROWS += ["Resume", "save_weights"]
once = pytest.mark.only("tensorflow", reason="tests a command, and no code of a backend")


def run(module, *arguments):
    """In a new interpreter, since these commands choose their processes' backends themselves."""
    return subprocess.check_output([sys.executable, "-m", module, *arguments], text=True)


def test_flops_match_a_count_by_hand():
    assert networks.classifier_flops((4, 3, 2)) == 2 * (2 * 12 + 3 * 6)
    assert networks.gan_flops((2, 3), (3, 1)) == 2 * (6 + 2 * 2 * 3 + 2 * 6 + 2 * 3)


@once
@pytest.mark.compiled("these rows")
@pytest.mark.parametrize("chosen", [ROWS, []], ids=["these rows", "all rows"])
def test_the_command_prints_a_row_for_each_contender(chosen):
    rows = [f"--row={row}" for row in chosen]
    printed = run("benchmarks", "--works=gan,resume", "--rounds=2", "--scale=0.02", *rows)
    for name in ROWS:
        assert f"| {name} | " in printed
    assert ("| none | " in printed) == (not chosen)


@pytest.mark.only("jax")
def test_a_contender_on_another_backend_can_be_profiled():
    chosen = ["--work=small_ensemble", "--row=plain JAX", "--scale=0.01"]
    first, _, later = run("benchmarks.profiling", *chosen).partition("== Later rounds")
    assert "backend_compile" in first
    assert "function calls" in later


@once
def test_the_quality_of_optimizers_is_printed():
    small = ["--scale=0.001", "--seeds=1", "--only=^Muon", "--tasks=cnn"]
    assert "| `Muon` | 2 | **0.01** | " in warm.python("-m", "benchmarks.quality", *small).stdout


@once
def test_searches_are_compared():
    small = ["--scale=0.001", "--rates=1", "--tasks=regression"]
    assert "| +0.0% in " in warm.python("-m", "benchmarks.search", *small).stdout


@once
def test_the_figures_of_a_long_run_are_printed():
    small = ["--weights=100000", "--rounds=2", "--epochs=40"]
    printed = run("benchmarks.long_runs", *small)
    for start in ("pause over", "peak memory above a bare fit, resumed", "a small save"):
        assert start in printed
