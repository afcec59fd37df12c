"""Ensembles: train the members, together or in turn, then combine or merge them."""

from kerasx.ensemble.merge import merge_models
from kerasx.ensemble.model import Ensemble
from kerasx.ensemble.snapshots import Snapshots
from kerasx.ensemble.stacking import Stacking

__all__ = ["Ensemble", "Snapshots", "Stacking", "merge_models"]
