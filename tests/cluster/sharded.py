"""Two JAX processes that each hold half of every kernel.

python -m tests.cluster.sharded STAGE FOLDER
"""

import signal

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks, optimizers
from tests import jobs
from tests.cluster.scripts import Signal, X, Y, main
from tests.helpers import assert_same_logs, mlp


def model_parallel():
    devices = keras.distribution.list_devices()
    mesh = keras.distribution.DeviceMesh((1, len(devices)), ["batch", "model"], devices)
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["hidden/kernel"], layouts["head/kernel"] = (None, "model"), ("model", None)
    return keras.distribution.ModelParallel(layout_map=layouts)


def make(kind):
    def optimizer():
        if kind == "model":
            inner = optimizers.PercentileClipping(optimizers.Prodigy(0.3, d0=0.05), 50)
            return optimizers.SAM(optimizers.SkipNonFinite(inner), 0.2)
        return optimizers.Lookahead(keras.optimizers.SGD(0.05, momentum=0.5), 3)

    if kind == "gan":
        model = kerasx.gan.AlternatingGAN(mlp(seed=1, outputs=4), mlp(seed=2, outputs=1), 4)
        model.compile(optimizer, optimizer)
        return model, X, "val_generator_loss"
    if kind == "trainer":
        model = jobs.Translator({"generator": mlp(), "critic": mlp(seed=2, features=2)})
        model.compile({"critic": optimizer, "generator": optimizer})
        return model, (X, Y), "val_generator_loss"
    model = {
        "stock": mlp,
        "model": lambda: mlp(kerasx.Model),
        "ensemble": lambda: kerasx.ensemble.Ensemble([mlp(seed=1), mlp(seed=2)]),
    }[kind]()
    model.compile(optimizer(), "mse")
    return model, (X, Y), "val_loss"


def train(kind, *extra, warmup=None):
    model, data, monitor = make(kind)
    listed = [
        callbacks.ExponentialMovingAverage(0.8, warmup=warmup),
        callbacks.PatienceStopping(0.9, 9, monitor=monitor, restore_best_weights=True),
        callbacks.Rollback(every_steps=4),
        *extra,
    ]
    batches = kerasx.data.batches(data, 11)
    model.fit(batches, epochs=3, validation_data=batches, callbacks=listed, verbose=0)
    return model


def result(model):
    from jax.experimental import multihost_utils

    arrays = [weight.value for weight in model.weights]
    if not arrays[0].is_fully_addressable:
        arrays = multihost_utils.process_allgather(arrays, tiled=True)
    return model.history.history | {"weights": np.concatenate(list(map(np.ravel, arrays))).tolist()}


KINDS = ("stock", "model", "gan", "ensemble", "trainer")


def saving(folder):
    return callbacks.Resume(folder, every_steps=4, keep=99)


def first(shared, own):
    with model_parallel().scope():
        with pytest.raises(ValueError, match="SaveBest needs whole weights"):
            train("stock", callbacks.SaveBest(own / "best.keras"))
        with pytest.raises(ValueError, match="ModelCheckpoint needs whole weights"):
            train("stock", keras.callbacks.ModelCheckpoint(own / "last.keras"))
        with pytest.raises(ValueError, match="all workers have mounted"):
            train("stock", callbacks.Resume(f"memory://{own.name}"))
        yield {kind: result(train(kind, saving(shared / kind))) for kind in KINDS}
        resume = callbacks.Resume(shared / "stopped", every_steps=4, keep=1, background=False)
        train("stock", resume, Signal(signal.SIGKILL, 5))


def second(shared, own):
    folders = {kind: shared / kind for kind in KINDS} | {"stock": shared / "stopped"}
    with model_parallel().scope():
        found = {kind: result(train(kind, saving(folder))) for kind, folder in folders.items()}
        stored = train("stock", watcher := Signal(), saving(shared / "stored"))
        assert watcher.batches == 5
        # The stored run keeps the default that it began with.
        assert_same_logs(result(stored), result(train("stock", warmup=False)), 1e-4)
        yield found


if __name__ == "__main__":
    main(globals(), devices=1)
