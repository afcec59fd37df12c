"""A kill, and a model that shows which examples it has trained on."""

import keras
import numpy as np
import pytest

from tests.helpers import Terminate, downhill


def killed(script, after):
    """Runs `script(callback)` until a SIGTERM after so many calls of the train function."""
    with pytest.raises(SystemExit, match="143"):
        script(Terminate(after))


@keras.saving.register_keras_serializable("tests")
def summed(y_true, y_pred):
    return -keras.ops.sum(y_pred)


def tally(size, optimizer=None, cls=keras.Model, loss=summed):
    """With `examples`, plain SGD adds 1 to a weight for each time that it trains on its example."""
    inputs = keras.Input((size,))
    model = cls(inputs, keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(inputs))
    model.compile(optimizer or keras.optimizers.SGD(1.0), loss or downhill)
    return model


def examples(size):
    return np.eye(size, dtype="float32"), np.zeros((size, 1), "float32")


def seen(model):
    return model.get_weights()[0].ravel().tolist()
