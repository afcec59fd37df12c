"""One small deterministic job for each kind of piece, to compare between set-ups.

`reference/jobs.json` holds the weights that each ends with on TensorFlow, on one CPU, without XLA.
"""

import json
import tempfile
from pathlib import Path

import keras
import numpy as np

import kerasx
from kerasx import callbacks, optimizers, schedules
from tests.helpers import mlp, regression

RECORD = Path(__file__).parent / "reference" / "jobs.json"
X, Y = regression(32)


def sgd():
    optimizer = keras.optimizers.SGD(schedules.CosineAnnealingLR(0.05, 20), momentum=0.5)
    # The usual first scale overflows, and the skipped steps would change the result.
    half = keras.config.dtype_policy().name == "mixed_float16"
    return keras.optimizers.LossScaleOptimizer(optimizer, 64.0) if half else optimizer


def control(monitor="val_loss"):
    return [
        callbacks.ReduceLROnPlateau(monitor, 0.5, 0, threshold=0.9),
        callbacks.ExponentialDecay(1.01),
        callbacks.MomentumAdjustor(0.7, 1, 3),
        callbacks.PolyakAveraging(1),
    ]


def fit(model, data, listed, epochs=3):
    batches = kerasx.data.batches(data, 8)
    model.fit(batches, epochs=epochs, validation_data=data, callbacks=listed, verbose=0)
    return model


def stock(settings, cls=keras.Model, optimizer=sgd, extra=(), epochs=3):
    model = mlp(cls, hidden=3)
    model.compile(optimizer(), "mse", **settings)
    return fit(model, (X, Y), [*control(), *extra], epochs)


def model(settings, **arguments):
    return stock(settings | {"steps_per_execution": 2}, kerasx.Model, **arguments)


def wrappers(settings):
    def optimizer():
        inner = keras.optimizers.SGD(0.05, momentum=0.5)
        wrapped = optimizers.Lookahead(optimizers.RateMultipliers(inner, {"head": 0.5}), 3)
        half = keras.config.dtype_policy().name == "mixed_float16"
        return keras.optimizers.LossScaleOptimizer(wrapped, 64.0) if half else wrapped

    return model(settings, optimizer=optimizer)


def pack(settings):
    def optimizer():
        inner = optimizers.PercentileClipping(optimizers.Prodigy(0.3, d0=0.05), 50)
        wrapped = optimizers.SAM(optimizers.SkipNonFinite(inner), 0.2)
        half = keras.config.dtype_policy().name == "mixed_float16"
        return keras.optimizers.LossScaleOptimizer(wrapped, 64.0) if half else wrapped

    (trained := mlp(kerasx.Model, hidden=3)).compile(optimizer(), "mse", **settings)
    return fit(trained, (X, Y), [callbacks.ExponentialDecay(1.1)])


def gan(settings):
    networks = mlp(seed=1, hidden=3, outputs=4), mlp(seed=2, hidden=3, outputs=1)
    trainer = kerasx.gan.AlternatingGAN(*networks, 4, 2)
    trainer.compile(sgd, sgd, penalties={"r1": 0.1}, **settings)
    return fit(trainer, X, control("val_discriminator_loss"))


@keras.saving.register_keras_serializable("tests")
class Translator(kerasx.Trainer):
    def compute_objectives(self, batch, step):
        x, y = batch
        fake = self.networks["generator"](x + 0.1 * step.normal(4), training=step.training)
        scores = [self.networks["critic"](each, training=step.training) for each in (y, fake)]
        d, g = kerasx.gan.losses.least_squares(*scores)
        return {"critic": d, "generator": {"adversarial": g, "l2": keras.ops.square(y - fake)}}


def translator():
    networks = {"generator": mlp(seed=1, hidden=3), "critic": mlp(keras.Model, 2, 2, 3, 1)}
    return Translator(networks), [kerasx.Phase("critic", every_batches=2), "generator"]


def trainer(settings):
    model, plan = translator()
    model.compile({"critic": sgd, "generator": sgd}, plan, **settings)
    return fit(model, (X, Y), control("val_generator_loss"))


def ensemble(settings):
    trainer = kerasx.ensemble.Ensemble([mlp(seed=1, hidden=3), mlp(seed=2, hidden=2)], bagging=True)
    trainer.compile(sgd, "mse", **settings)
    return fit(trainer, (X, Y), [control])


def resume(settings, directory=None):
    with tempfile.TemporaryDirectory() as own:
        model(settings, extra=[callbacks.Resume(directory or own)], epochs=2)
        return model(settings, extra=[callbacks.Resume(directory or own)])


JOBS = {
    "callbacks on a stock model": stock,
    "`kerasx.Model`": model,
    "optimizer wrappers": wrappers,
    "`SAM`, treatments and `Prodigy`": pack,
    "`Trainer`": trainer,
    "`AlternatingGAN`": gan,
    "`Ensemble`": ensemble,
    "`Resume`": resume,
}


def weights(trained):
    return np.concatenate([np.ravel(array) for array in trained.get_weights()]).tolist()


def error(name, found):
    """How far the weights of a job are from the record. NaN counts as infinitely far."""
    gaps = np.abs(np.subtract(found, json.loads(RECORD.read_text())[name]))
    return float(np.nan_to_num(gaps, nan=np.inf).max())


if __name__ == "__main__":
    made = {name: weights(job({"jit_compile": False})) for name, job in JOBS.items()}
    RECORD.write_text(json.dumps({name: np.round(made[name], 7).tolist() for name in made}) + "\n")
