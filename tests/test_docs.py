"""Runs the Python blocks of each page in order, as one script in an empty folder."""

import re
from pathlib import Path

import pytest

from tests import warm

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.only("tensorflow", reason="the manual is written for the default backend")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(PAGES[page]))
    assert warm.python("page.py", cwd=tmp_path).returncode == 0
