"""A batch that `SkipNonFinite` leaves out leaves no trace in BatchNorm's statistics."""

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, LossScaleOptimizer

import kerasx
from kerasx.optimizers import SkipNonFinite
from tests.helpers import assert_same_weights, mlp, regression

X, Y = regression(12)
BAD = np.where(np.arange(12)[:, None] == 5, np.nan, X)
GOOD = np.r_[0:4, 8:12]


def normalizing(cls=keras.Model, seed=0):
    return mlp(cls, seed, middle=[keras.layers.BatchNormalization(momentum=0.5)])


def without_the_batch(seed=0):
    (model := normalizing(seed=seed)).compile(SGD(0.1), "mse")
    model.fit(X[GOOD], Y[GOOD], 4, shuffle=False, verbose=0)
    return model


class Opaque(keras.Model):
    """Its step hides Keras's own."""

    def train_step(self, *args):
        return STOCK_STEP(self, *args)


STOCK_STEP = next(
    vars(cls)["train_step"] for cls in keras.Model.__mro__[1:] if "train_step" in vars(cls)
)


@pytest.mark.parametrize("kind", ["stock", "kerasx", "own step", "scaled", "on batch", "targets"])
def test_a_model(kind):
    model = normalizing({"kerasx": kerasx.Model, "own step": Opaque}.get(kind, keras.Model))
    skipping = SkipNonFinite(SGD(0.1))
    model.compile(LossScaleOptimizer(skipping, 8.0) if kind == "scaled" else skipping, "mse")
    x, y = (X, Y + 0 * BAD[:, :2]) if kind == "targets" else (BAD, Y)
    if kind == "on batch":
        for start in (0, 4, 8):
            model.train_on_batch(x[start : start + 4], y[start : start + 4])
    else:
        model.fit(x, y, 4, shuffle=False, verbose=0)
    assert_same_weights(model, without_the_batch())


def test_only_the_member_that_skips_drops_its_statistics():
    members = [normalizing(seed=seed) for seed in (0, 1)]
    members[0].compile(SkipNonFinite(SGD(0.1)), "mse")
    members[1].compile(SkipNonFinite(SGD(0.1)), lambda y, y_pred: y_pred[:, 0] ** 2)
    (alone := normalizing(seed=1)).compile(SGD(0.1), lambda y, y_pred: y_pred[:, 0] ** 2)
    (ensemble := kerasx.ensemble.Ensemble(members)).compile()
    for model in (ensemble, alone):
        model.fit(X, Y + 0 * BAD[:, :2], 4, shuffle=False, verbose=0)
    assert_same_weights(members[0], without_the_batch())
    assert_same_weights(members[1], alone)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_on_two_replicas(cls, mirrored):
    with mirrored.scope():
        models = [normalizing(cls) for _ in range(2)]
        for model, rows in zip(models, (slice(None), GOOD), strict=True):
            model.compile(SkipNonFinite(SGD(0.1)), "mse")
            model.fit(BAD[rows], Y[rows], 4, shuffle=False, verbose=0)
    assert_same_weights(*models)
