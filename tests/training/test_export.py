"""An exported ensemble, GAN or adopted model predicts what the model does."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasx
from kerasx.ensemble import Ensemble
from kerasx.gan import AlternatingGAN
from tests.helpers import BACKEND, OLD_KERAS, mlp

RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.normal(size=(8, width)).astype("float32") for width in (4, 2))
IDS = RANDOM.integers(5, size=8).astype("int32")


@keras.saving.register_keras_serializable("tests")
class Summing(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.dropout = layers.Dense(2), layers.Dropout(0.5)

    def call(self, inputs, training=False):
        return self.dropout(self.dense(sum(keras.tree.flatten(inputs))), training=training)


def with_ids(width, outputs, nest=list):
    x, ids = keras.Input((width,), name="x"), keras.Input((), dtype="int32", name="ids")
    joined = layers.Concatenate()([x, layers.Embedding(5, 2)(ids)])
    return keras.Model(nest([x, ids]), layers.Dense(outputs)(joined))


def by_name(pair):
    return dict(zip(("x", "ids"), pair, strict=True))


def fitted(model, x):
    model.compile("sgd", "mse")
    average = kerasx.callbacks.ExponentialMovingAverage(0.5)
    model.fit(x, Y, batch_size=4, callbacks=[average], verbose=0)
    return model, x


def fitted_gan(generator, discriminator, labels=None):
    gan = AlternatingGAN(generator, discriminator, 4)
    gan.compile("adam", "adam")
    gan.fit(Y, labels, batch_size=4, verbose=0)
    return gan, X if labels is None else [X, labels]


def dense(units):
    return keras.Sequential([layers.Dense(3, "tanh"), layers.Dense(units)])


MODELS = {
    "ensemble": lambda: fitted(Ensemble([Summing(), dense(2), mlp(features=4, outputs=2)]), X),
    "ensemble of dicts": lambda: fitted(
        Ensemble(lambda: with_ids(4, 2, by_name), 2), by_name([X, IDS])
    ),
    "ensemble of subclasses": lambda: fitted(Ensemble([Summing(), Summing()]), [X, 2 * X]),
    "gan": lambda: fitted_gan(Summing(), dense(1)),
    "conditional gan": lambda: fitted_gan(with_ids(4, 2), with_ids(2, 1), IDS),
    "adopted subclass": lambda: fitted(kerasx.Model.adopt(Summing()), {"a": X, "b": 2 * X}),
    "adopted sequential": lambda: fitted(kerasx.Model.adopt(dense(2)), X),
    "adopted graph": lambda: fitted(kerasx.Model.adopt(with_ids(4, 2)), [X, IDS]),
}


def served(model, path, x, **arguments):
    """Exports the model in its backend's own format, and runs the artifact."""
    if BACKEND == "torch":
        import torch

        if OLD_KERAS:
            pytest.skip("needs Keras's export of torch programs")
        model.export(f"{path}.pt2", "torch", verbose=False, **arguments)
        program = torch.export.load(f"{path}.pt2").module()

        def one(row):  # Keras fixes a program's batch size at 1.
            return program(keras.tree.map_structure(lambda a: torch.tensor(a[[row]]), x))

        return ops.convert_to_numpy(torch.cat([one(row) for row in range(8)]))
    tf = pytest.importorskip("tensorflow")
    model.export(path, verbose=False, **arguments)
    artifact = tf.saved_model.load(str(path))
    return artifact.serve(x).numpy()


@pytest.mark.compiled("ensemble of dicts", "conditional gan", "adopted subclass")
@pytest.mark.parametrize("kind", MODELS)
def test_after_fit_and_after_loading(kind, tmp_path):
    model, x = MODELS[kind]()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    found = [served(model, tmp_path / "fitted", x), served(loaded, tmp_path / "loaded", x)]
    np.testing.assert_allclose(found, [model.predict(x, verbose=0)] * 2, atol=1e-5)


@pytest.mark.only("tensorflow")
def test_after_fit_on_two_replicas(mirrored, tmp_path):
    with mirrored.scope():
        model, x = MODELS["ensemble of subclasses"]()
    found = served(model, tmp_path / "model", x)
    np.testing.assert_allclose(found, model.predict(x, verbose=0), atol=1e-5)


def test_a_given_signature_is_kept(tmp_path):
    model = Ensemble([mlp(features=4, outputs=2), mlp(seed=1, features=4, outputs=2)])
    x = X.astype("float16")
    signature = [keras.InputSpec("float16", (None, 4))]
    found = served(model, tmp_path / "half", x, input_signature=signature)
    np.testing.assert_allclose(found, model.predict(x, verbose=0), atol=1e-5)


def test_an_unbuilt_ensemble_is_refused(tmp_path):
    with pytest.raises(ValueError, match="must be built"):
        served(Ensemble([dense(2), Summing()]), tmp_path / "model", X)
