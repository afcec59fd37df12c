"""Runs the examples of docs/reading.md, and draws their run into docs/images/night.png."""

import contextlib
import re
import runpy
import tempfile
from pathlib import Path

from PIL import Image

from kerasx.__main__ import main

DOCS = Path(__file__).resolve().parent

if __name__ == "__main__":
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / "reading.md").read_text())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("page.py").write_text("\n".join(blocks))
        runpy.run_path("page.py")
        main(["show", "runs/fast"])
        main(["plot", "runs/fast", "--output=night.png"])
        # A small palette makes the file a third of the size.
        picture = Image.open("night.png").convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)
        picture.save(DOCS / "images" / "night.png")
