"""A worker of a job whose faults are in rows that only the second worker trains on.

python -m tests.cluster.diagnosed faults FOLDER
"""

import os

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasx
from kerasx.callbacks import Diagnose
from tests.cluster.scripts import main
from tests.helpers import BACKEND, regression, seeded, values

X, Y = regression(24)


def diagnosed(value, rows=slice(None), size=8):
    """The report for a `value` in the last row of the second batch."""
    inputs, x = keras.Input((4,)), X.copy()
    x[15] = value
    norm = layers.Lambda(lambda x: ops.sqrt(ops.sum(x * x, -1, keepdims=True)), name="norm")
    h = norm(layers.Dense(3, use_bias=False)(inputs))
    model = seeded(kerasx.Model(inputs, layers.Dense(2)(layers.Dropout(0.1, seed=1)(h))), 0)
    model.compile("sgd", "mse", steps_per_execution=1 if value else 2)
    with pytest.raises(FloatingPointError):
        model.fit(
            x[rows], Y[rows], size, shuffle=False, callbacks=[diagnose := Diagnose()], verbose=0
        )
    report = diagnose.report
    np.testing.assert_equal(report.batch, (x[8:16], Y[8:16]))
    assert all(np.isfinite(array).all() for array in values(model.weights))
    return [report.step, report.stage, report.layer, report.rows]


def faults(shared, own):
    found = [diagnosed(np.nan), diagnosed(1e30), diagnosed(0)]
    if BACKEND != "tensorflow":  # There the workers always read the same arrays.
        halves = np.arange(24).reshape(3, 2, 4)
        found.append(diagnosed(1e30, halves[:, int(os.environ["LOCAL_RANK"])].ravel(), 4))
    yield found


if __name__ == "__main__":
    main(globals())
