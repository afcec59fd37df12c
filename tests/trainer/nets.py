import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import SGD

import kerasx
from tests.helpers import values

ONES = np.ones((4, 1), "float32")


class Given(kerasx.Trainer):
    """Its objectives are `function(networks, batch, step)`."""

    def __init__(self, networks, function, **kwargs):
        super().__init__(networks, **kwargs)
        self.function = function

    def compute_objectives(self, batch, step):
        return self.function(self.networks, batch, step)


@keras.saving.register_keras_serializable("tests")
def uphill(networks, x, step):
    """On `ONES`, plain SGD adds its rate to the weight of each `counter` that learns."""
    return {name: -ops.mean(network(x)) for name, network in networks.items()}


def counter(start=0.0, **arguments):
    initializer = keras.initializers.Constant(start)
    dense = layers.Dense(1, use_bias=False, kernel_initializer=initializer, **arguments)
    return keras.Sequential([keras.Input((1,)), dense])


def counters(plan=None, function=uphill, names="ab", **settings):
    model = Given({name: counter() for name in names}, function)
    model.compile({name: SGD(1.0) for name in names}, plan, **settings)
    return model


def counts(model):
    return [values(network.weights)[0].item() for network in model.networks.values()]


def fit(model, epochs=1, batches=4, **arguments):
    x = np.ones((batches, 1), "float32")
    return model.fit(x, None, 1, epochs, 0, shuffle=False, **arguments).history
