"""Callbacks that work together, in any order, on any compiled Keras model."""

from kerasx.callbacks.anneal import Anneal, MomentumAdjustor
from kerasx.callbacks.annealing import (
    AnnealedLearningRate,
    ExponentialDecay,
    LinearDecay,
    LinearDecayOverEpoch,
    OneOverEpoch,
)
from kerasx.callbacks.averaging import (
    ExponentialMovingAverage,
    PolyakAveraging,
    StochasticWeightAveraging,
)
from kerasx.callbacks.controllers import MonitorBasedLRAdjuster, ReduceLROnPlateau
from kerasx.callbacks.evaluate import Evaluate
from kerasx.callbacks.guard import TerminateOnNonFinite
from kerasx.callbacks.patience import PatienceStopping
from kerasx.callbacks.resume import Resume
from kerasx.callbacks.save_best import SaveBest

__all__ = [
    "Anneal",
    "AnnealedLearningRate",
    "Evaluate",
    "ExponentialDecay",
    "ExponentialMovingAverage",
    "LinearDecay",
    "LinearDecayOverEpoch",
    "MomentumAdjustor",
    "MonitorBasedLRAdjuster",
    "OneOverEpoch",
    "PatienceStopping",
    "PolyakAveraging",
    "ReduceLROnPlateau",
    "Resume",
    "SaveBest",
    "StochasticWeightAveraging",
    "TerminateOnNonFinite",
]
