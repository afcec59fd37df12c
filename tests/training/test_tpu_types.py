"""What a step exchanges between replicas, against what a TPU's compiler and collective take."""

import keras
import numpy as np
import pytest
from keras import ops

import kerasx
from kerasx import optimizers
from kerasx.distribute import global_batch
from tests.gan.test_augmentation import IMAGES, adaptive, image_gan
from tests.helpers import BACKEND, mlp, regression

if BACKEND == "tensorflow":
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

pytestmark = pytest.mark.only("tensorflow")

WHOLE = {
    "int64": [2**63 - 1, -(2**63), -1, 2**40 + 1],
    "int32": [2**31 - 1, -(2**31), -1, 2**24 + 1],
    "uint8": [255, 0, 1, 128],
    "bool": [True, False, False, True],
    "complex64": [1 + 2j, -1j, 0, 3],
}


@pytest.fixture
def summed(mirrored, monkeypatch):
    """The types that replicas sum inside a traced step. A TPU gives each to `CrossReplicaSum`."""
    types, reduce_to = set(), mirrored.extended._reduce_to

    def record(operation, value, *args, **kwargs):
        if tf.inside_function():
            types.add(mirrored.experimental_local_results(value)[0].dtype)
        return reduce_to(operation, value, *args, **kwargs)

    monkeypatch.setattr(mirrored.extended, "_reduce_to", record)
    yield types
    (attribute,) = op_def_registry.get("CrossReplicaSum").attr
    assert types and types <= set(map(tf.as_dtype, attribute.allowed_values.list.type))


class Gathering(kerasx.Model):
    """Its loss is 0 if each replica gets the whole of each target."""

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        pairs = zip(global_batch(y), WHOLE.items(), strict=True)
        wrong = [tf.reduce_any(found != tf.constant(rows, dtype)) for found, (dtype, rows) in pairs]
        return ops.cast(tf.reduce_any(wrong), "float32") + 0 * ops.mean(global_batch(y_pred))


def every_type():
    targets = tuple(tf.constant(rows, dtype) for dtype, rows in WHOLE.items())
    return tf.data.Dataset.from_tensor_slices((regression(4)[0], targets)).batch(4, True)


def test_global_batch_gathers_every_type_exactly(mirrored, summed):
    with mirrored.scope():
        (model := mlp(Gathering)).compile("sgd")
    assert model.fit(every_type(), shuffle=False, verbose=0).history["loss"] == [0]


def test_optimizers_losses_and_trainers_sum_only_such_types(mirrored, summed):
    x, y = regression(8)
    with mirrored.scope():
        model = mlp(kerasx.Model, middle=[keras.layers.BatchNormalization()])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
        model.compile(optimizers.SAM(keras.optimizers.SGD(gradient_accumulation_steps=2)), loss)
        adversaries = image_gan(adaptive(), 0.001)
    model.fit(x, y.argmax(1), verbose=0)
    adversaries.fit(IMAGES, verbose=0)
    assert np.isfinite(model.history.history["loss"]).all()


def test_xla_compiles_global_batch_where_one_program_runs_on_all_replicas(monkeypatch):
    """As the second of a TPU's two replicas, whose sums XLA cannot know while it compiles."""
    from kerasx.backends.tensorflow import replicas

    class Tpu:
        num_replicas_in_sync = 2

    @tf.function(jit_compile=True, autograph=False)
    def step(x):
        with monkeypatch.context() as patch:
            patch.setattr(tf.distribute, "TPUStrategy", Tpu)
            patch.setattr(tf.distribute, "get_strategy", Tpu)
            patch.setattr(replicas.cluster, "count_hosts", lambda _: 1)
            patch.setattr(replicas, "_replica_id", lambda: tf.random.uniform((), 1, 2, tf.int32))
            patch.setattr(replicas, "_sum", lambda x: x + tf.roll(x, x.shape[0] // 2, 0))
            with replicas.setting(replicas._place, replicas._find_place(x)):
                return global_batch(x), global_batch(tf.cast(x, tf.int64))

    for whole in step(tf.constant([1.0, 2.0])):
        assert whole.numpy().tolist() == [1, 2, 1, 2]
