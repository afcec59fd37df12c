"""Small models whose training can be worked out by hand."""

import os
import signal

import keras
import numpy as np
import pytest
from keras import ops

BACKEND = keras.backend.backend()
OLD_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)


def skip_on_old_keras(reason, *backends):
    """For what Keras itself lacks or gets wrong before its newest release. No backend means all."""
    if OLD_KERAS and BACKEND in (backends or [BACKEND]):
        pytest.skip(f"an older Keras {reason}")


# The seconds after which a wait has hung. No passing test comes near them.
HUNG = 1200


@keras.saving.register_keras_serializable("tests")
def downhill(y_true, y_pred):
    return -ops.mean(y_pred, axis=-1)


class Push(keras.Regularizer):
    """Gives each weight a constant gradient."""

    def __init__(self, gradient):
        self.gradient = gradient

    def __call__(self, weights):
        return self.gradient * ops.sum(weights)


def counter(optimizer=None, cls=keras.Model, **compile_args):
    """One weight w from 0 with gradient -1, so that plain SGD adds each step's rate to it."""
    inputs = keras.Input((1,))
    model = cls(inputs, keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(inputs))
    model.compile(optimizer or keras.optimizers.SGD(1.0), downhill, **compile_args)
    return model


def w(model):
    return float(model.get_weights()[0].item())


def ones(steps=1, batch_size=1):
    return np.ones((steps * batch_size, 1), "float32"), np.zeros((steps * batch_size, 1), "float32")


def count(model, callbacks, epochs, steps=1, batch_size=1, validate=False, **fit_args):
    """Fits a counter, and returns its history."""
    if validate:
        fit_args["validation_data"] = ones(1, batch_size)
    data = ones(steps, batch_size)
    return model.fit(
        *data, batch_size=batch_size, epochs=epochs, callbacks=callbacks, verbose=0, **fit_args
    ).history


class Scores(keras.callbacks.Callback):
    """Supplies the validation loss of each epoch. None leaves it out."""

    def __init__(self, scores, name="val_loss"):
        super().__init__()
        self.scores, self.name = scores, name

    def on_epoch_end(self, epoch, logs=None):
        if self.scores[epoch] is not None:
            logs[self.name] = self.scores[epoch]


class Trail(keras.callbacks.Callback):
    """Records w after each execution and each epoch."""

    def __init__(self):
        super().__init__()
        self.steps, self.epochs = [], []

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append(w(self.model))

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(w(self.model))


class Interrupt(keras.callbacks.Callback):
    """Raises from one hook, as Ctrl-C would, once `after` epochs are complete."""

    def __init__(self, after, hook="on_epoch_begin"):
        super().__init__()
        self.after, self.epoch = after, None
        setattr(self, hook, self.on_epoch_begin if hook == "on_epoch_begin" else self.fire)
        self.at_begin = hook == "on_epoch_begin"

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
        if self.at_begin:
            self.fire()

    def fire(self, *args, **kwargs):
        if self.epoch == self.after:
            raise KeyboardInterrupt


def regression(size=37, features=4, outputs=2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, features)).astype("float32")
    y = x @ rng.normal(size=(features, outputs)) + 0.1 * rng.normal(size=(size, outputs))
    return x, y.astype("float32")


def mlp(cls=keras.Model, seed=0, features=4, hidden=8, outputs=2, middle=(), name=None):
    """A small network whose first weights depend on `seed` alone, on any backend."""
    h = inputs = keras.Input((features,))
    for layer in [keras.layers.Dense(hidden, "tanh", name="hidden"), *middle]:
        h = layer(h)
    model = cls(inputs, keras.layers.Dense(outputs, name="head")(h), name=name)
    return seeded(model, seed)


def seeded(model, seed):
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("kernel", "embeddings", "vector_u"):
            weight.assign(0.5 * rng.normal(size=tuple(weight.shape)).astype("float32"))
    return model


def assert_same_weights(a, b, tolerance=1e-5):
    a, b = (m if isinstance(m, list) else m.get_weights() for m in (a, b))
    for left, right in zip(a, b, strict=True):
        np.testing.assert_allclose(left, right, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_logs(a, b, tolerance=1e-5):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(
            a[name], b[name], rtol=tolerance, atol=tolerance, err_msg=name, equal_nan=False
        )


def values(variables):
    return [np.array(ops.convert_to_numpy(variable)) for variable in variables]


def two_counters(cls=keras.Model, **compile_args):
    """Two weights as `counter`'s one. That of the layer "late" begins frozen."""
    inputs = keras.Input((1,))
    early, late = (
        keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name=name)
        for name in ("early", "late")
    )
    model = cls(inputs, early(inputs) + late(inputs))
    late.trainable = False
    model.compile(keras.optimizers.SGD(1.0), downhill, **compile_args)
    return model


def both(model):
    return [model.get_layer(name).get_weights()[0].item() for name in ("early", "late")]


class Terminate(keras.callbacks.Callback):
    """Sends the process SIGTERM after so many calls of the train function, and counts them all."""

    def __init__(self, after=None):
        super().__init__()
        self.after, self.calls = after, 0

    def on_train_batch_end(self, batch, logs=None):
        self.calls += 1
        if self.calls == self.after:
            os.kill(os.getpid(), signal.SIGTERM)


def in_jobs(script, *stops):
    """Runs `script(callback)` once for each SIGTERM, and to its end. Returns that and all calls."""
    jobs = [Terminate(after) for after in (*stops, None)]
    for job in jobs[:-1]:
        with pytest.raises(SystemExit, match="143"):
            script(job)
    return script(jobs[-1]), sum(job.calls for job in jobs)


def outcome(model):
    """All bits of a trained model and its optimizer, and its History."""
    state = values(model.variables + model.optimizer.variables)
    return [array.tobytes() for array in state], model.history.epoch, model.history.history
