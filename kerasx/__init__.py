"""Training control for Keras 3 that composes, compiles, distributes and resumes."""

from kerasx import callbacks, data, distribute, ensemble, gan, optimizers, plots, schedules
from kerasx.training.model import Model

__all__ = [
    "Model",
    "callbacks",
    "data",
    "distribute",
    "ensemble",
    "gan",
    "optimizers",
    "plots",
    "schedules",
]
