"""Runs the Python blocks of each page in order, as one script in an empty folder.

The page's shell commands that run that script, or read its runs, come after it.
"""

import re
import shlex
from pathlib import Path

import pytest

from tests import warm

ROOT = Path(__file__).parents[1]
TEXTS = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


@pytest.mark.only("tensorflow", reason="the manual is written for the default backend")
@pytest.mark.parametrize("page", sorted(name for name in TEXTS if "```python" in TEXTS[name]))
def test_the_examples_run(page, tmp_path):
    text = TEXTS[page].replace("\\\n", "")
    (tmp_path / "train.py").write_text("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", text)))
    for command in ["train.py", *re.findall(r"(?m)^python ((?:train\.py|-m kerasx) .*)", text)]:
        assert warm.python(*shlex.split(command, comments=True), cwd=tmp_path).returncode == 0
