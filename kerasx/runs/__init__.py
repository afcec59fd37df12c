"""A run on disk: its checkpoints, the stores that hold them, and how to read and compare runs."""

from kerasx.runs.comparing import compare
from kerasx.runs.loading import load

__all__ = ["compare", "load"]
