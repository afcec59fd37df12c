"""Scripts that leave to the defaults all that has changed since format 2.

`stored/resume_2_defaults` is what they wrote with that release in 2 epochs, in a folder called
"then". Its `expected.json` has the weights that they gave with that release in 4 epochs.
"""

import keras

import kerasx
from kerasx import callbacks, optimizers
from tests.helpers import Scores, mlp, regression, seeded

X, Y = regression(16)


def tuned(folder, epochs):
    keras.utils.set_random_seed(7)
    names = ["block_1_a", "block_1_b", "block_2_a", "head"]
    model = keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(2, name=n) for n in names)])
    sgd = keras.optimizers.SGD(kerasx.schedules.ExponentialLR(0.1, 0.99))
    seeded(model, 0).compile(optimizers.LayerwiseDecay(sgd, 0.5), "mse")
    best = callbacks.SaveBest(f"{folder}/best/{{epoch}}-{{val_loss}}.weights.h5", keep=2)
    listed = [
        Scores([1, 3, 2, 4]),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=0),
        callbacks.ExponentialMovingAverage(0.9, filepath=f"{folder}/mean.weights.h5"),
        callbacks.PostHocAveraging(f"{folder}/averages", [0.1]),
        callbacks.Resume(f"{folder}/tuned", keep=1),
    ]
    model.fit(kerasx.data.batches((X, Y), 4), epochs=epochs, callbacks=[*listed, best], verbose=0)
    model.best_paths = best.best_paths
    return model


def gan(folder, epochs):
    keras.utils.set_random_seed(7)
    model = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(seed=1, outputs=1), 4)
    model.compile(optimizers.Averaged("sgd", 0.9), "sgd")
    listed = [
        kerasx.gan.SampleGrid(f"{folder}/grids", 4),
        callbacks.Resume(f"{folder}/gan", keep=1),
    ]
    model.fit(X, None, 4, epochs, 0, listed, shuffle=False)
    return model


def folded(folder, epochs):
    keras.utils.set_random_seed(7)
    model = kerasx.ensemble.Ensemble([mlp(seed=1), mlp(seed=2)], folds=True, bagging=True)
    model.compile("sgd", "mse")
    model.make_folds(X, stratify=Y.argmax(-1))
    model.fit(X, Y, 4, epochs, 0, [callbacks.Resume(f"{folder}/folded", keep=1)])
    return model


SCRIPTS = [tuned, gan, folded]
