"""Ensembles: train the members, together or in turn, then combine or merge them."""

from kerasx.ensemble.model import Ensemble
from kerasx.ensemble.snapshots import Snapshots

__all__ = ["Ensemble", "Snapshots"]
