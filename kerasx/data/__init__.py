"""Batches for `fit`, shuffled in a reproducible order."""

from kerasx.data.batching import batches

__all__ = ["batches"]
