"""Callbacks that work together, in any order, on any compiled Keras model."""

from kerasx.callbacks.anneal import Anneal, MomentumAdjustor
from kerasx.callbacks.averaging import (
    ExponentialMovingAverage,
    PolyakAveraging,
    StochasticWeightAveraging,
)
from kerasx.callbacks.controllers import MonitorBasedLRAdjuster, ReduceLROnPlateau
from kerasx.callbacks.decay import (
    AnnealedLearningRate,
    ExponentialDecay,
    LinearDecay,
    LinearDecayOverEpoch,
    OneOverEpoch,
)
from kerasx.callbacks.diagnose import Diagnose
from kerasx.callbacks.evaluate import Evaluate
from kerasx.callbacks.evaluate_average import EvaluateAverage
from kerasx.callbacks.guard import TerminateOnNonFinite
from kerasx.callbacks.log_steps import LogSteps
from kerasx.callbacks.patience import PatienceStopping
from kerasx.callbacks.post_hoc import PostHocAveraging
from kerasx.callbacks.resume import Resume
from kerasx.callbacks.rollback import Rollback
from kerasx.callbacks.save_best import SaveBest
from kerasx.callbacks.time_limit import TimeLimit
from kerasx.callbacks.unfreeze import Unfreeze
from kerasx.loop.callback import Callback

__all__ = [
    "Anneal",
    "AnnealedLearningRate",
    "Callback",
    "Diagnose",
    "Evaluate",
    "EvaluateAverage",
    "ExponentialDecay",
    "ExponentialMovingAverage",
    "LinearDecay",
    "LinearDecayOverEpoch",
    "LogSteps",
    "MomentumAdjustor",
    "MonitorBasedLRAdjuster",
    "OneOverEpoch",
    "PatienceStopping",
    "PolyakAveraging",
    "PostHocAveraging",
    "ReduceLROnPlateau",
    "Resume",
    "Rollback",
    "SaveBest",
    "StochasticWeightAveraging",
    "TerminateOnNonFinite",
    "TimeLimit",
    "Unfreeze",
]
