"""What each of two workers runs. 33 examples in batches of 8 leave the second one empty.

python -m tests.workers FOLDER
"""

import json
import os
import sys
from pathlib import Path

import keras
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks
from tests import jobs
from tests.helpers import mlp, regression

X, Y = regression(33)


def train(source, steps, folder=None, **settings):
    import tensorflow as tf

    model = mlp(kerasx.Model)
    optimizer = SGD(0.1, momentum=0.5, **settings)
    metrics = [keras.metrics.RootMeanSquaredError()]
    model.compile(optimizer, "mse", metrics=metrics, steps_per_execution=steps)
    data = {
        "arrays": (X, Y, 8),
        "tf.data": (tf.data.Dataset.from_tensor_slices((X, Y)).batch(7),),
        "batches": (kerasx.data.batches((X, Y), 8),),
    }[source]
    listed = [*jobs.control(), callbacks.PatienceStopping(0.9, 3, restore_best_weights=True)]
    if folder:
        listed += [
            callbacks.SaveBest(folder / "best.keras", verbose=1),
            callbacks.Evaluate({"test": (X[:5], Y[:5])}),
            callbacks.TerminateOnNonFinite(),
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
    ).history
    return history | {
        "weights": jobs.weights(model),
        "predicted": model.predict(X, verbose=0).tolist(),
    }


def everything(folder):
    return {
        "clipnorm": train("arrays", 1, folder, clipnorm=0.1),
        "global_clipnorm": train("tf.data", 3, global_clipnorm=0.1),
        "clipvalue": train("batches", 3, clipvalue=0.05, gradient_accumulation_steps=2),
    }


if __name__ == "__main__":
    shared = Path(sys.argv[1])
    index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    own = shared / str(index)
    own.mkdir()
    with kerasx.distribute.get_strategy("auto", timeout=60).scope():
        results = everything(own)
        for name in list(jobs.JOBS)[2:-1]:
            model = jobs.JOBS[name]({})
            results[name] = jobs.weights(model)
            if kerasx.distribute.is_chief(model.distribute_strategy):
                model.save(shared / "model.keras")
        results["`Resume`"] = jobs.weights(jobs.resume({}, shared / "resume"))
    (shared / f"{index}.json").write_text(json.dumps(results))
