"""Training control for Keras 3 that composes, compiles, distributes and resumes."""

from kerasx import callbacks, data, distribute, ensemble, flags, gan, optimizers, plots, schedules
from kerasx.fitting.entry import fit
from kerasx.range_finder import find_learning_rate
from kerasx.training.model import Model

__all__ = [
    "Model",
    "callbacks",
    "data",
    "distribute",
    "ensemble",
    "find_learning_rate",
    "fit",
    "flags",
    "gan",
    "optimizers",
    "plots",
    "schedules",
]
