"""Training control for Keras 3 that composes, compiles, distributes and resumes."""

from kerasx import (
    callbacks,
    data,
    distribute,
    ensemble,
    flags,
    gan,
    metrics,
    optimizers,
    plots,
    runs,
    schedules,
)
from kerasx.loop.entry import fit
from kerasx.range_finder import find_learning_rate
from kerasx.training.model import Model
from kerasx.training.plan import Phase
from kerasx.training.trainer import Trainer
from kerasx.tuning.search import tune

__all__ = [
    "Model",
    "Phase",
    "Trainer",
    "callbacks",
    "data",
    "distribute",
    "ensemble",
    "find_learning_rate",
    "fit",
    "flags",
    "gan",
    "metrics",
    "optimizers",
    "plots",
    "runs",
    "schedules",
    "tune",
]
