"""A finished run is returned only to the same experiment."""

import inspect
import random

import keras
import numpy as np
import pytest
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks
from kerasx.callbacks import Resume
from kerasx.runs import contents
from kerasx.runs.settings import changes, described
from tests.helpers import BACKEND, assert_same_weights, mlp, regression
from tests.test_public import ARGUMENTS

X, Y = regression(24, outputs=1)
OTHER = "finished run of another experiment"
RATE = 0.1


def train(folder, seed=1, listed=lambda model: [], start=None, initializer="he_normal", **data):
    if seed is not None:
        keras.utils.set_random_seed(seed)
    keras.backend.clear_session(free_memory=False)  # Keras now forgets the seed.
    layers = [keras.layers.Dense(n, kernel_initializer=initializer) for n in (3, 2, 1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    if start is not None:
        layers[0].bias.assign(np.full(3, start))
    model.compile(SGD(0.01, 0.5), "mse", run_eagerly=BACKEND == "tensorflow")
    data = data or {"x": X, "y": Y, "validation_data": (X, Y)}
    model.fit(**data, callbacks=[*listed(model), Resume(folder)], verbose=0)
    return model


def global_rate(n):
    global RATE
    RATE = 0.1 + n
    return keras.callbacks.LearningRateScheduler(lambda epoch: RATE / 100)


def listed_rates(rates):
    return keras.callbacks.LearningRateScheduler(lambda epoch: rates[epoch] / 100)


CHANGES = {
    "the global seed was 1 and is 2": lambda n: {"seed": 1 + n},
    "initial weights": lambda n: {"start": 0.1 + n},
    "kernel_initializer was": lambda n: {"initializer": ["he_normal", "he_uniform"][n]},
    "Unfreeze stages keys": lambda n: {
        "listed": lambda model: [callbacks.Unfreeze({5 + n: model.layers[0]})]
    },
    "Unfreeze stages 0 0 place": lambda n: {
        "listed": lambda model: [callbacks.Unfreeze({0: model.layers[n]})]
    },
    "layer place": lambda n: {
        "listed": lambda model: [callbacks.PolyakAveraging(layer=model.layers[n])]
    },
    "Rollback factor": lambda n: {"listed": lambda _: [callbacks.Rollback(factor=1 - n / 2)]},
    "further callbacks": lambda n: {"listed": lambda _: [callbacks.Rollback()] * n},
    "Evaluate datasets": lambda n: {"listed": lambda _: [callbacks.Evaluate({"a": (X + n, Y)})]},
    "rates was": lambda n: {"listed": lambda _: [listed_rates([0.1 + n])]},
    "globals was": lambda n: {"listed": lambda _: [global_rate(n)]},
    "code on": lambda n: {
        "listed": lambda _: [
            keras.callbacks.LearningRateScheduler([lambda e: 0.1 + e, lambda e: 0.1 - e][n])
        ]
    },
}


@pytest.mark.compiled("the global seed was 1 and is 2", "Rollback factor")
@pytest.mark.parametrize("named", CHANGES)
def test_a_difference_is_named(named, tmp_path):
    first = train(tmp_path, **CHANGES[named](0))
    with pytest.raises(ValueError, match=f"{OTHER}.*{named}"):
        train(tmp_path, **CHANGES[named](1))
    assert_same_weights(first, train(tmp_path, **CHANGES[named](0)), 0)


def test_a_script_that_draws_other_weights_is_the_same_experiment(tmp_path):
    first = train(tmp_path, seed=None)
    random.seed(5)
    assert_same_weights(first, train(tmp_path, seed=None, listed=lambda _: [callbacks.LogSteps()]))


def test_a_start_that_the_script_does_not_repeat_is_not_compared(tmp_path):
    def script():
        keras.utils.set_random_seed(1)
        model, best = mlp(outputs=1), callbacks.SaveBest(tmp_path / "best.weights.h5", "loss")
        for stage in "ab":
            model.compile(SGD(0.01), "mse", run_eagerly=BACKEND == "tensorflow")
            model.fit(X, Y, callbacks=[best, Resume(tmp_path / stage)], verbose=0)
            model.load_weights(best.filepath)  # The next start finds the second stage's there.
        random.seed()
        late = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        keras.utils.set_random_seed(1)
        late.compile("sgd", "mse", run_eagerly=BACKEND == "tensorflow")
        late.fit(X, Y, callbacks=[Resume(tmp_path / "late")], verbose=0)
        return model.get_weights() + late.get_weights()

    assert_same_weights(script(), script(), 0)


def test_what_a_dataset_holds_counts_by_examples_in_any_order():
    class Held(keras.utils.PyDataset):
        def __init__(self, x, y, weights=None, pairs=()):
            self.x, self.y, self.weights, self.pairs = x, y, weights, pairs
            self.order = np.random.default_rng().permutation(len(x))

    hot, pairs = np.eye(3)[np.arange(24) % 3], [(f"{n}.png", n % 2) for n in range(2000)]
    first = of_dataset(Held(X, hot, pairs=pairs))
    assert first == of_dataset(Held(X[::-1], hot[::-1], pairs=pairs[::-1]))
    for other in ((X, hot[::-1]), (X[:, ::-1], hot), (X, hot, np.ones(24))):
        assert changes(first, of_dataset(Held(*other, pairs=pairs)))
    assert changes(first, of_dataset(Held(X, hot, pairs=[*pairs[:-1], ("1999.png", 0)])))


def of_dataset(data):
    return described(contents.of_dataset(data))


FREE = ("callbacks", "directory", "filepath", "log_dir", "overwrite", "verbose")


def test_every_argument_of_every_callback_is_kept_where_it_is_compared():
    kinds = [cls for cls in ARGUMENTS if issubclass(cls, callbacks.Callback)]
    assert len(kinds) > 25
    for cls in set(kinds) - {Resume, callbacks.TimeLimit}:
        names = inspect.signature(cls).parameters.keys() - FREE
        assert names <= cls(**ARGUMENTS[cls]())._details().keys(), cls


class Rows(keras.utils.PyDataset):
    """It shuffles its rows when it is made, with no seed."""

    def __init__(self, rows):
        super().__init__()
        self.order = np.random.default_rng().permutation(rows)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return X[self.order], Y[self.order]


def pipeline(rows):
    data = pytest.importorskip("tensorflow").data
    return data.Dataset.from_tensor_slices((X[rows], Y[rows])).shuffle(9).batch(12).prefetch(1)


def filtered(rows):
    tf, low = pytest.importorskip("tensorflow"), int(rows[0])
    numbered = tf.data.Dataset.from_tensor_slices((X, Y)).enumerate()
    return numbered.filter(lambda n, _: n >= low).map(lambda _, pair: pair).take(12).batch(12)


def loader(rows):
    torch = pytest.importorskip("torch")
    whole = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    return torch.utils.data.DataLoader(torch.utils.data.Subset(whole, rows.tolist()), 12, True)


def generator(rows):
    while True:
        yield X[rows], Y[rows]


@pytest.mark.compiled("pipeline", "filtered", "Rows")
@pytest.mark.filterwarnings("ignore:kerasx cannot restore")
@pytest.mark.parametrize("kind", [pipeline, filtered, Rows, loader, generator])
def test_another_fold_of_a_dataset_is_refused(kind, tmp_path):
    def fold(number, seed=None):
        return train(tmp_path, seed, x=kind(np.arange(12) + 6 * number), steps_per_epoch=1)

    first = fold(0)
    with pytest.raises(ValueError, match=f"{OTHER}: the data's content"):
        fold(1)
    assert_same_weights(first, fold(0), 0)


class OnDisk(keras.utils.PyDataset):
    """Nothing in it shows what it will read."""

    shift, noise = 0, 0

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return X + self.shift + self.noise * np.random.default_rng().normal(size=X.shape), Y


def test_other_validation_data_shows_in_the_score(tmp_path, monkeypatch):
    def again(folder, *listed):
        return train(tmp_path / folder, 1, lambda _: listed, x=X, y=Y, validation_data=OnDisk())

    first = again("a", callbacks.PolyakAveraging())
    assert_same_weights(first, again("a", callbacks.PolyakAveraging()), 0)
    monkeypatch.setattr(OnDisk, "shift", 1)
    with pytest.raises(ValueError, match=f"{OTHER}: on the validation data, val_loss was"):
        again("a", callbacks.PolyakAveraging())
    monkeypatch.setattr(OnDisk, "noise", 1)  # Such data never repeats a score.
    assert_same_weights(again("b"), again("b"), 0)


def test_members_trained_in_turn_are_not_returned_for_another_seed(tmp_path):
    def build():
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])

    def train(seed):
        ensemble = kerasx.ensemble.Ensemble(build, 2, seed=seed)
        ensemble.compile("sgd", "mse", run_eagerly=BACKEND == "tensorflow")
        ensemble.fit_sequentially(X, Y, callbacks=[Resume(tmp_path)], verbose=0)
        return ensemble

    assert_same_weights(train(1), train(1))
    with pytest.raises(ValueError, match="the ensemble's seed was 1 and is 2"):
        train(2)
