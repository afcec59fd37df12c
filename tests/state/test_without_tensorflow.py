"""On JAX and torch, importing TensorFlow would take more time and memory than a small run."""

import subprocess
import sys

import keras
import pytest

pytestmark = pytest.mark.only("jax", "torch")

SCRIPT = """
import sys, keras, numpy as np
import kerasx
from kerasx import callbacks as c

def network():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(1)])

x, y, loss = np.ones((16, 4), "float32"), np.ones((16, 1), "float32"), keras.losses.Huber()
for epochs in 1, 2:
    (model := network()).compile(keras.optimizers.AdamW(kerasx.schedules.WarmupDecay(0.01)), loss)
    listed = [c.ReduceLROnPlateau(), c.PolyakAveraging(), c.Resume("run"), c.SaveBest("best.keras")]
    listed += [c.LogSteps(), c.Rollback(2)]
    data = kerasx.data.batches((x, y), 4)
    model.fit(data, validation_data=(x, y), epochs=epochs, callbacks=listed, verbose=0)
(model := kerasx.ensemble.Ensemble(network, 2)).compile("sgd", loss)
model.fit(x, y, callbacks=[c.Resume("members")], verbose=0)
assert "tensorflow" not in sys.modules
"""


def test_a_run_does_not_import_tensorflow(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_tensorflows_own_objects_are_still_serialized():
    tf = pytest.importorskip("tensorflow")
    spec = tf.TensorSpec((None, 2), tf.int32)
    shape, dtype, whole = keras.saving.serialize_keras_object([spec.shape, spec.dtype, spec])
    assert (shape, dtype, whole["config"]) == ([None, 2], "int32", [[None, 2], "int32", None])
