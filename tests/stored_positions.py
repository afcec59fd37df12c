"""Scripts whose data has a position, and whose order depends on the backend.

`stored/resume_2_positions` is what they wrote with the release of format 2, on each backend, when
SIGTERM came after ten batches. Its `expected.json` has the weights of that release's whole runs.
"""

import keras

import kerasx
from tests.data.sources import SOURCES
from tests.helpers import mlp

NAMES = {
    "tensorflow": ["arrays", "tf.data repeated", "PyDataset"],
    "jax": ["arrays", "tf.data shuffled"],
    "torch": ["arrays, 3 steps", "DataLoader, 7 steps", "StatefulDataLoader"],
}


def script(name, *listed):
    keras.utils.set_random_seed(0)
    model, rate = mlp(hidden=2), kerasx.schedules.ExponentialLR(0.1, 0.9)
    model.compile(keras.optimizers.SGD(rate, gradient_accumulation_steps=3), "mse")
    model.fit(**{"epochs": 3, "shuffle": False} | SOURCES[name](), callbacks=listed, verbose=0)
    return model


def folder_name(name):
    return "_".join(name.replace(",", "").replace(".", " ").lower().split())
