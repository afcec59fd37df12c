"""Runs the Python blocks of each page in order, as one script in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[] if page == "README.md" else pytest.mark.slow) for page in PAGES],
)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(PAGES[page]))
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
