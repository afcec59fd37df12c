"""`jit_compile=True` on several of TensorFlow's replicas."""

import keras
import pytest
from keras.optimizers import SGD

import kerasx
from tests import jobs
from tests.cluster.scripts import X, Y, contrastive
from tests.helpers import assert_same_logs, assert_same_weights, mlp

pytestmark = pytest.mark.only("tensorflow")


class Witness(keras.Layer):
    """Notes, for each trace on a replica, whether XLA will run it."""

    def __init__(self, seen):
        super().__init__()
        self.note = seen.add

    def call(self, x):
        import tensorflow as tf

        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            self.note(bool(tf.__internal__.get_enclosing_xla_context()))
        return x


class OwnStep(kerasx.Model):
    def train_step(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.compute_loss(data[0], data[1], self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def train(kind, seen, xla):
    def network(cls=keras.Model, **sizes):
        return mlp(cls, middle=[Witness(seen)], **sizes)

    if kind == "trainer":
        model = jobs.Translator({"generator": network(), "critic": network(seed=1, features=2)})
        model.compile({"critic": "sgd", "generator": "sgd"}, jit_compile=xla)
    else:
        model = network(OwnStep if kind == "own step" else kerasx.Model)
        if kind in ("ensemble", "in turn"):
            model = kerasx.ensemble.Ensemble([network(), network(seed=1)])
        optimizer = SGD(0.1, clipnorm=1.0)
        optimizer = kerasx.optimizers.SAM(optimizer) if kind == "SAM" else optimizer
        model.compile(optimizer, contrastive if kind == "gathering" else "mse", jit_compile=xla)
    fit = model.fit_sequentially if kind == "in turn" else model.fit
    history = fit(kerasx.data.batches((X, Y), 8), validation_data=(X[:9], Y[:9]), verbose=0)
    return model, keras.tree.flatten(history)[-1].history


@pytest.mark.filterwarnings("error:.*jit_compile")
@pytest.mark.parametrize("kind", ["model", "SAM", "trainer", "ensemble", "in turn"])
def test_each_replica_compiles_its_passes(kind, mirrored):
    with mirrored.scope():
        model, logs = train(kind, seen := set(), True)
    assert seen == {True}
    alone, expected = train(kind, set(), False)
    assert_same_weights(model, alone)
    assert_same_logs(logs, expected)


@pytest.mark.parametrize(
    ("kind", "reason"), [("gathering", "exchange values"), ("own step", "its own `train_step`")]
)
def test_a_step_that_cannot_be_compiled_warns_and_stays_right(kind, reason, mirrored):
    with mirrored.scope(), pytest.warns(match=f"no effect on the training.*{reason}"):
        model, _ = train(kind, set(), True)
    assert_same_weights(model, train(kind, set(), False)[0])
