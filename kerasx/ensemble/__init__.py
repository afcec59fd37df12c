"""Ensembles: train the members, together or in turn, then combine or merge them.

Arguments such as `combine` and `head_kinds` take a dict by output name. An output's name is its key
if the members return a dict, otherwise its layer's name, and otherwise its index as a string.

Probabilities, votes, calibration and entropies depend on what an output holds. kerasx reads that
from a final softmax or sigmoid, or else from the loss, so compile before you predict:

- `"classes"`, of which one is true: a softmax, a categorical cross-entropy or hinge, KL divergence
    or CTC.
- Independent `"labels"`: a sigmoid, or a binary cross-entropy or hinge.
- Regression `"values"`: squared or absolute error, Huber and the like. These have no probabilities
    or votes.

With a custom loss, state the kind in `head_kinds`. If the kind is still unknown, one unit is
treated as a label. Several units raise an error, or are treated as classes if they have no loss.
"""

from kerasx.ensemble.merge import merge_models
from kerasx.ensemble.model import Ensemble
from kerasx.ensemble.snapshots import Snapshots
from kerasx.ensemble.stacking import Stacking

__all__ = ["Ensemble", "Snapshots", "Stacking", "merge_models"]
