"""Whole training scripts, to interrupt and take up again."""

import hashlib

import keras
import numpy as np
from keras import layers

import kerasx
from kerasx import callbacks, schedules
from tests import jobs
from tests.helpers import BACKEND, mlp, regression, values

KINDS = ("classifier", "gan", "ensemble", "sequential")
EPOCHS = 6
X, Y = regression(50)
LABELS = Y.argmax(axis=1)


def noisy(seed=0, cls=keras.Model, **sizes):
    return mlp(
        cls, seed, middle=[layers.BatchNormalization(), layers.Dropout(0.2, seed=seed)], **sizes
    )


def optimizer():
    return keras.optimizers.Adam(
        schedules.LinearWarmup(schedules.CosineAnnealingLR(0.05, 60), 5, 0, 0.05)
    )


def control(monitor="val_loss"):
    return [
        callbacks.ReduceLROnPlateau(monitor, 0.5, 0, threshold=0.3),
        callbacks.PolyakAveraging(1),
        callbacks.PatienceStopping(0.05, 5, monitor=monitor, restore_best_weights=True),
    ]


def run(kind, directory, extra=(), distributed=False, loader=None, **saving):
    """Trains, and returns a digest of all weights and optimizer state, and the history."""
    listed = [*extra, *([callbacks.Resume(directory, **saving)] if directory else [])]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    data = X if kind == "gan" else (X, LABELS)
    if kind == "gan":
        model = kerasx.gan.AlternatingGAN(noisy(1, outputs=4), noisy(2, outputs=1), 4, 2, "epochs")
        model.compile(optimizer, optimizer)
        listed += control("val_discriminator_loss")
    elif kind == "trainer":
        networks = {"generator": noisy(1), "critic": noisy(2, features=2, outputs=1)}
        model, data = jobs.Translator(networks), (X, Y)
        model.compile({"critic": optimizer, "generator": optimizer})
        listed += control("val_generator_loss")
    elif kind == "loader":
        (model := noisy()).compile(optimizer(), "mse")
        listed += control()
    elif kind == "classifier":
        model = noisy(cls=kerasx.Model if distributed else keras.Model)
        model.compile(optimizer(), loss, metrics=["accuracy"])
        listed += control()
    else:
        model = kerasx.ensemble.Ensemble([noisy(0), noisy(1)], merge_layers=["head"], bagging=True)
        model.compile(optimizer, loss, jit_compile=(BACKEND == "tensorflow") or "auto")
        listed.append(control)
    fit = model.fit_sequentially if kind == "sequential" else model.fit
    result = fit(
        loader() if loader else kerasx.data.batches(data, 8),
        epochs=3 if loader else EPOCHS,
        validation_data=loader() if loader else data,
        shuffle=False,
        callbacks=listed,
        verbose=0,
    )
    state = values(model.variables + model.optimizer.variables)
    assert all(np.isfinite(array).all() for array in state)
    return {
        "state": hashlib.sha256(b"".join(array.tobytes() for array in state)).hexdigest(),
        "history": [[each.epoch, each.history] for each in keras.tree.flatten(result)],
    }
