"""Each kind of data that `fit` takes, as its arguments."""

import importlib.util

import keras
import numpy as np
import pytest

import kerasx
from tests.helpers import BACKEND, OLD_KERAS, regression

X, Y = regression(28)  # Seven batches of 4.
KEPT = []


def tf_data():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y))


def jitter(seed):
    tf = pytest.importorskip("tensorflow")
    return lambda x, y: (x + tf.random.normal(tf.shape(x), seed=seed), y)


class Rows:
    """Counts how often it is read."""

    reads = 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        Rows.reads += 1
        return X[index], Y[index]


def grain_data(repeat, rows=Rows):
    if OLD_KERAS:
        pytest.skip("Keras reads Grain only since 3.11")
    grain = pytest.importorskip("grain")
    data = grain.MapDataset.source(rows()).shuffle(3).repeat(repeat).batch(4)
    return data.to_iter_dataset(grain.ReadOptions(0, 0))


class Augmented(Rows):
    def __getitem__(self, index):
        import torch

        x, y = super().__getitem__(index)
        return x + torch.randn(4).numpy() + np.float32(np.random.normal()), y


def shuffling_stream(torch):
    class Stream(torch.utils.data.IterableDataset):
        """As with streamed datasets, its state has its place but not its shuffle buffer."""

        start = place = 0

        def __iter__(self):
            (self.place, self.start), waiting = (self.start, 0), []
            while self.place < len(X) or waiting:
                while self.place < len(X) and len(waiting) < 6:
                    waiting.append(self.place)
                    self.place += 1
                row = waiting.pop(len(waiting) // 2)
                yield X[row], Y[row]

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.start = state["place"]

    return Stream()


def loader(stateful=False, seeded=False, rows=Rows, order="shuffled", **arguments):
    if BACKEND != "torch" and importlib.util.find_spec("tensorflow"):
        pytest.skip("torch and TensorFlow are not loaded into one process")
    cls = (torch := pytest.importorskip("torch")).utils.data.DataLoader
    if stateful:
        cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    torch.manual_seed(0)
    if seeded:
        arguments["generator"] = torch.Generator().manual_seed(1)
    if order == "weighted":
        arguments["sampler"] = torch.utils.data.WeightedRandomSampler(range(1, 29), 28)
    dataset = shuffling_stream(torch) if order == "stream" else rows()
    return cls(dataset, 4, shuffle=order == "shuffled", **arguments)


class NoisyRows(Rows):
    def __getitem__(self, index):
        return X[index] + np.float32(np.random.normal()), Y[index]


def grain_loader(rows=Rows, workers=0):
    """Grain puts the source's `repr` in the state, and that of `Rows` has its address."""
    if OLD_KERAS:
        pytest.skip("Keras reads Grain only since 3.11")
    grain = pytest.importorskip("grain")
    KEPT.append(source := rows())  # So that the next one has another address.
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(len(X), shuffle=True, num_epochs=1, seed=1),
        operations=[grain.transforms.Batch(4)],
        worker_count=workers,
        read_options=grain.ReadOptions(0, 0),
    )


def stream(draw=None):
    draw = draw or np.random.default_rng(0).permutation
    while True:
        for rows in draw(len(X)).reshape(-1, 4):
            yield X[rows], Y[rows]


class Reshuffling(keras.utils.PyDataset):
    """As in Keras's own guides: it shuffles in place, from the global generator."""

    def __init__(self, noise=0.0, **arguments):
        super().__init__(**arguments)
        self.order, self.noise = np.arange(len(X)), noise

    def __len__(self):
        return 7

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows] + np.float32(self.noise and np.random.normal()), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Keeping(Reshuffling):
    """Its order comes from what no generator holds."""

    turns = 0

    def on_epoch_end(self):
        self.turns += 1
        self.order = np.roll(self.order, self.turns)

    def get_state(self):
        return {"order": self.order, "turns": self.turns}

    def set_state(self, state):
        vars(self).update(state)


def arrays(**more):
    if OLD_KERAS and BACKEND == "tensorflow":
        pytest.skip("shuffles with no seed")
    return {"x": X, "y": Y, "batch_size": 4, "shuffle": True} | more


SOURCES = {
    "batches": lambda: {"x": kerasx.data.batches((X[:26], Y[:26]), 4)},
    "batches, 5 steps": lambda: {
        "x": kerasx.data.batches((X[:26], Y[:26]), 4),
        "steps_per_epoch": 5,
    },
    "arrays": arrays,
    "arrays, 3 steps": lambda: arrays(x=X[:24], y=Y[:24], steps_per_epoch=3, epochs=7),
    "tf.data shuffled": lambda: {"x": tf_data().shuffle(9, seed=1).batch(4).prefetch(2)},
    "tf.data of unknown length": lambda: {
        "x": tf_data().filter(lambda x, y: True).shuffle(9, seed=1).batch(4)
    },
    "tf.data repeated": lambda: {
        "x": tf_data().shuffle(9, seed=1).repeat().batch(4).prefetch(2),
        "steps_per_epoch": 6,
    },
    "tf.data twice an epoch": lambda: {"x": tf_data().shuffle(9, seed=1).repeat(2).batch(8)},
    "tf.data with a random map": lambda: {"x": tf_data().batch(4).map(jitter(2))},
    "generator": lambda: {"x": stream(), "steps_per_epoch": 6},
    "generator of NumPy's": lambda: {"x": stream(np.random.permutation), "steps_per_epoch": 6},
    "PyDataset": lambda: {"x": Reshuffling(), "shuffle": True},
    "PyDataset with noise": lambda: {"x": Reshuffling(1.0)},
    "PyDataset with a state": lambda: {"x": Keeping()},
    "PyDataset with workers": lambda: {"x": Reshuffling(workers=2), "shuffle": True},
    "Grain": lambda: {"x": grain_data(1)},
    "Grain repeated": lambda: {"x": grain_data(None), "steps_per_epoch": 6},
    "DataLoader": lambda: {"x": loader()},
    "DataLoader, 7 steps": lambda: {"x": loader(), "steps_per_epoch": 7},
    "DataLoader with a generator": lambda: {"x": loader(seeded=True)},
    "StatefulDataLoader": lambda: {"x": loader(stateful=True)},
    "Stateful, augmented": lambda: {"x": loader(True, rows=Augmented)},
    "Stateful, augmented in workers": lambda: {"x": loader(True, rows=Augmented, num_workers=2)},
    "Stateful, weighted": lambda: {"x": loader(True, order="weighted")},
    "Stateful, weighted, 5 steps": lambda: {
        "x": loader(True, order="weighted"),
        "steps_per_epoch": 5,
        "epochs": 6,
    },
    "Stateful, also validated on": lambda: {
        "x": (both := loader(True)),
        "validation_data": both,
        "steps_per_epoch": 5,
        "epochs": 5,
    },
    "Stateful, a stream": lambda: {"x": loader(True, order="stream")},
    "Grain with noise": lambda: {"x": grain_data(1, NoisyRows)},
    "Grain's DataLoader": lambda: {"x": grain_loader()},
}
