"""What each worker of a cluster runs, and one device for comparison.

33 examples in batches of 8 end each epoch with a batch that leaves all replicas but one empty.

python -m tests.cluster.scripts STAGE FOLDER
"""

import json
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks
from kerasx.backends import backend
from kerasx.distribute import global_batch
from tests import jobs, quick, runs
from tests.helpers import BACKEND, mlp, regression, seeded

X, Y = regression(33)
TIMEOUT = 20 if BACKEND == "jax" else 60  # There it is for heartbeats, which no load delays.
# Keras cannot train a stock model on several of TensorFlow's workers.
STOCK = [] if BACKEND == "tensorflow" else ["stock"]
KINDS = [*STOCK, "classifier", "trainer", "ensemble", "gan"]


def outcome(model, history, **more):
    return history.history | {"weights": jobs.weights(model)} | more


def regress(source, steps, cls=kerasx.Model, folder=None, xla="auto", **settings):
    model = mlp(cls)
    optimizer = SGD(0.1, momentum=0.5, **settings)
    metrics = [keras.metrics.RootMeanSquaredError()]
    model.compile(optimizer, "mse", metrics=metrics, steps_per_execution=steps, jit_compile=xla)
    if source == "tf.data":
        import tensorflow as tf

        data = (tf.data.Dataset.from_tensor_slices((X, Y)).batch(7),)
    else:
        data = (X, Y, 8) if source == "arrays" else (kerasx.data.batches((X, Y), 8),)
    listed = [*jobs.control(), callbacks.PatienceStopping(0.9, 3, restore_best_weights=True)]
    if folder:
        listed += [
            callbacks.SaveBest(folder / "best.keras", verbose=1),
            callbacks.Evaluate({"test": (X[:5], Y[:5])}),
            callbacks.TerminateOnNonFinite(),
            callbacks.Rollback(every_steps=2),
            keras.callbacks.CSVLogger(folder / "log.csv"),
            keras.callbacks.ModelCheckpoint(folder / "last.keras"),
        ]
    history = model.fit(
        *data,
        epochs=5,
        validation_data=(X[:11], Y[:11]),
        shuffle=source == "arrays",
        callbacks=listed,
        verbose=2 if folder else 0,
    )
    assert len(history.epoch) == 3
    inputs = X if cls is kerasx.Model else kerasx.data.batches(X, 8)
    return outcome(model, history, predicted=model.predict(inputs, verbose=0).tolist())


def conditional_wgan():
    def network(seed, features, outputs):
        inputs = [keras.Input((features,)), keras.Input((2,))]
        inner = mlp(seed=seed, features=features + 2, hidden=3, outputs=outputs)
        return keras.Model(inputs, inner(layers.Concatenate()(inputs)))

    gan = kerasx.gan.AlternatingGAN(network(1, 3, 4), network(2, 4, 1), 3, 2)
    gan.compile(SGD(0.05), SGD(0.05), "wasserstein", penalties={"wgan_gp": 1.0})
    return outcome(gan, gan.fit(kerasx.data.batches((X, Y), 8), epochs=2, verbose=0))


def contrastive(a, b):
    """Each example is to pick its own partner out of the whole batch."""
    a, b = global_batch((a, b))
    scores = ops.matmul(a, ops.transpose(b))
    return ops.logsumexp(scores, axis=1) - ops.sum(a * b, axis=1)


class TwoTowers(kerasx.Trainer):
    def compute_objectives(self, batch, step):
        x, y = batch
        left = self.networks["left"](x + 0.1 * step.normal(4))
        # It differs from replica to replica, and depends on the rows of the others.
        spread = ops.square(left - ops.mean(global_batch(left), axis=0))
        loss = {"match": contrastive(left, self.networks["right"](y)), "spread": spread}
        return {"left": loss, "right": loss}


def towers():
    model = TwoTowers({"left": mlp(seed=1, hidden=3), "right": mlp(seed=2, features=2, hidden=3)})
    model.compile({"left": SGD(0.1), "right": SGD(0.1)}, [("left", "right")])
    data = kerasx.data.batches((X, Y), 8)
    return outcome(model, model.fit(data, epochs=2, validation_data=(X[:11], Y[:11]), verbose=0))


def masked():
    tokens = np.random.default_rng(0).integers(0, 4, (33, 5)) | np.eye(1, 5, dtype=int)
    inputs = keras.Input((5,), dtype="int32")
    logits = layers.Dense(4)(layers.Embedding(4, 3, mask_zero=True)(inputs))
    model = seeded(kerasx.Model(inputs, logits), 0)
    model.compile(SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return outcome(model, model.fit(kerasx.data.batches((tokens, tokens), 8), verbose=0))


def folds():
    model = kerasx.ensemble.Ensemble([mlp(seed=s, hidden=3) for s in (1, 2)], folds=2, bagging=True)
    model.compile(lambda: SGD(0.05), "mse")
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    listed = [watcher] * backend.workers(model).is_chief  # Calls must be as long on all the same.
    history = model.fit(X, Y, batch_size=8, epochs=2, verbose=0, callbacks=listed)
    return outcome(model, history, predicted=model.predict_out_of_fold(X, verbose=0).tolist())


class Slices(keras.utils.PyDataset):
    def __init__(self, ends):
        super().__init__()
        self.parts = list(zip(np.split(X, ends)[:-1], np.split(Y, ends)[:-1], strict=True))

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, index):
        return self.parts[index]


def other_data(folder):
    """A stock model on data that Keras alone would refuse, or predict only a part of."""
    (model := mlp()).compile(SGD(0.1), "mse")
    average = callbacks.PostHocAveraging(folder / "averages")
    data = (batch for batch in Slices([8, 16, 24, 32, 33]).parts * 2)
    history = model.fit(
        data, epochs=2, shuffle=False, steps_per_epoch=5, callbacks=[average], verbose=0
    )
    average.rebuild(model, 0.1)
    predicted = model.predict(Slices([8, 16, 24, 32]), verbose=0).tolist()
    found = outcome(model, history, predicted=predicted, score=model.evaluate(X, Y, verbose=0))
    listed = keras.callbacks.CallbackList([keras.callbacks.History()], model=model)
    model.fit(X, Y, callbacks=listed, verbose=0)
    return found | {"later": jobs.weights(model)}


def like_one_device(folder, shared):
    """Results that must not depend on where they are computed."""
    found = {
        "clipnorm": regress("arrays", 1, folder=folder, clipnorm=0.1),
        "clipvalue": regress("batches", 3, clipvalue=0.05, gradient_accumulation_steps=2),
    }
    if BACKEND == "tensorflow":
        found["global_clipnorm"] = regress("tf.data", 3, xla=True, global_clipnorm=0.1)
    else:
        found["stock"] = regress("batches", 2, keras.Model, clipnorm=0.1)
        found["other data"] = other_data(shared)
    return found | {job.__name__: job() for job in (conditional_wgan, towers, masked, folds)}


def table_rows(shared):
    found = {}
    if not STOCK:
        with pytest.raises(ValueError, match=r"kerasx\.Model\.adopt"):
            jobs.stock({})
    for name in list(jobs.JOBS)[not STOCK : -1]:
        found[name] = jobs.weights(model := jobs.JOBS[name]({}))
        if kerasx.distribute.is_chief():
            model.save(shared / "model.keras")
    return found | {"`Resume`": jobs.weights(jobs.resume({}, shared / "resume"))}


class Signal(keras.callbacks.Callback):
    """Signals its own process after so many batches, unless that is the chief."""

    def __init__(self, number=None, after=None):
        super().__init__()
        self.number, self.after, self.batches = number, after, 0

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1
        if self.batches == self.after and not kerasx.distribute.is_chief():
            os.kill(os.getpid(), self.number)


def long_run(kind, folder, signals):
    keras.utils.set_random_seed(0)
    is_ours = kind != "stock"
    saving = {"every_steps": 4, "keep": 99, "background": signals.number != signal.SIGKILL}
    found = runs.run(kind if is_ours else "classifier", folder, [signals], is_ours, **saving)
    return found | {"batches": signals.batches}


def first(shared, own):
    """Ends when the last run's second worker is killed."""
    results = {"same": like_one_device(own, shared), "table": table_rows(shared)}
    results["whole"] = {kind: long_run(kind, shared / kind, Signal()) for kind in KINDS}
    try:
        long_run("classifier", shared / "stopped", Signal(signal.SIGTERM, 9))
    except SystemExit as leaving:
        yield results | {"exit": leaving.code}
    long_run("classifier", shared / "stopped", Signal(signal.SIGKILL, 8))


def second(shared, own):
    if BACKEND == "jax":
        (model := mlp()).compile("sgd", "mse")
        with pytest.raises(ValueError, match="must have one shape"):
            model.fit(Slices([8, 12]), verbose=0)
    folders = {kind: shared / kind for kind in KINDS} | {"classifier": shared / "stopped"}
    yield {kind: long_run(kind, folder, Signal()) for kind, folder in folders.items()}


def main(stages, devices=2):
    quick.speed_up_tracing(optimizes=False)
    stage, shared = sys.argv[1], Path(sys.argv[2])
    config = json.loads(os.environ["TF_CONFIG"])
    if stage == "second":  # The same cluster, as other schedulers write it.
        chief, *others = config["cluster"]["worker"]
        task = {"type": "worker" if config["task"]["index"] else "chief", "index": "0"}
        config = {"cluster": {"chief": [chief], "worker": others}, "task": task}
    os.environ["TF_CONFIG"] = json.dumps(config)
    if BACKEND != "torch":
        kerasx.distribute.split_cpu(devices)
    strategy = kerasx.distribute.get_strategy("auto", timeout=TIMEOUT)
    own = shared / os.environ["LOCAL_RANK"]
    own.mkdir(exist_ok=True)
    assert kerasx.distribute.is_chief() == kerasx.distribute.is_chief(strategy) == (own.name == "0")
    with strategy.scope():
        for results in stages[stage](shared, own):
            (shared / f"{stage}-{own.name}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(globals())
