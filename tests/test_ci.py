"""The parts of the checks that could hide a failure: the choice of cases, and the stages."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import warm
from tests.helpers import BACKEND

ROOT = Path(__file__).parents[1]
OTHER = "jax" if BACKEND == "torch" else "torch"
CASES = f"""
import pytest

@pytest.mark.parametrize("case", "ab")
def test_unmarked(case): ...

@pytest.mark.only({OTHER!r})
def test_elsewhere(): ...

@pytest.mark.{{}}
@pytest.mark.parametrize("case", ["a", "b", pytest.param("c", marks=pytest.mark.only({OTHER!r}))])
def test_marked(case): ...
"""


def run_pytest(folder, mark, *options, code=0):
    (folder / "test_cases.py").write_text(CASES.format(mark))
    options = "-p", "tests.selection", "-rp", *options
    return warm.python("-m", "pytest", *options, cwd=folder, code=code).stdout


@pytest.mark.parametrize("options", [[], ["--all-cases"]], ids=["by default", "all cases"])
def test_only_a_mark_leaves_cases_out(options, tmp_path):
    passed = re.findall(r"PASSED \S+::test_(\S+)", run_pytest(tmp_path, "compiled('b')", *options))
    marked = ["marked[a]", "marked[b]"] if options or BACKEND == "torch" else ["marked[b]"]
    assert passed == ["unmarked[a]", "unmarked[b]", *marked]


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ("compiled('b', 'd')", "`compiled` must name some of ['a', 'b', 'c']"),
        ("compiled('c')", f"`compiled` must name a case that runs on {BACKEND}"),
        ("only('tf')", "`only` must name some of ['tensorflow', 'jax', 'torch']"),
    ],
)
def test_a_mark_that_would_drop_a_test_is_refused(mark, message, tmp_path):
    assert f"test_marked: {message}" in run_pytest(tmp_path, mark, code=2)


@pytest.mark.parametrize(("stages", "code"), [("good", 0), ("bad good misspelt", 1)])
def test_every_stage_runs_and_the_end_lists_the_failures(stages, code):
    script = f"""
        source "{ROOT}/.ci/stages.sh"
        good() {{ true; }}
        bad() {{ echo "FAILED a_test"; false; true; }}
        run_stages {stages} &
        wait $! && report
    """
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    end = re.sub(r", in \d+ s", "", done.stdout).partition("== all stages\n")[2]
    failed = "FAILED: bad\n    FAILED a_test\npassed: good\nFAILED: misspelt\n"
    assert (done.returncode, end) == (code, failed if code else "passed: good\n")


def test_each_requirement_is_pinned_to_a_version_that_it_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text())
    pinned = {canonicalize_name(name): version for name, version in pins}
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for wanted in map(Requirement, group):
            if wanted.name != "kerasx":
                assert pinned[canonicalize_name(wanted.name)] in wanted.specifier, wanted
