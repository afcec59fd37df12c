"""A run that is ended by SIGTERM again and again equals one that never had `Resume`."""

import importlib.util
import itertools
import os
import random
import signal

import keras
import numpy as np
import pytest

import kerasx
from kerasx.callbacks import Resume, TerminateOnNonFinite
from tests.helpers import BACKEND, OLD_KERAS, Terminate, in_jobs, mlp, outcome, regression

X, Y = regression(28)  # Seven batches of 4.
pytestmark = pytest.mark.filterwarnings("error:.*(not exact|cannot restore)")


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


def grain_data(repeat):
    if OLD_KERAS:
        pytest.skip("Keras reads Grain only since 3.11")
    grain = pytest.importorskip("grain")
    data = grain.MapDataset.source(Rows()).shuffle(3).repeat(repeat).batch(4)
    return data.to_iter_dataset(grain.ReadOptions(0, 0))


def loader(stateful=False, seeded=False, **arguments):
    if BACKEND != "torch" and importlib.util.find_spec("tensorflow"):
        pytest.skip("torch and TensorFlow are not loaded into one process")
    cls = pytest.importorskip("torch").utils.data.DataLoader
    if stateful:
        cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    pytest.importorskip("torch").manual_seed(0)
    if seeded:
        arguments["generator"] = pytest.importorskip("torch").Generator().manual_seed(1)
    return cls(Rows(), 4, shuffle=True, **arguments)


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
}


def train(source, *listed, steps=1, **arguments):
    keras.utils.set_random_seed(0)
    model = mlp(middle=[keras.layers.Dropout(0.2)] * (BACKEND == "torch"))
    model.compile(keras.optimizers.SGD(0.05), "mse", steps_per_execution=steps)
    given = {"epochs": 4, "shuffle": False, "verbose": 0} | source() | arguments
    model.fit(**given, callbacks=[*listed, TerminateOnNonFinite()])  # Which logs the rate too.
    return outcome(model)


# Each backend reads data in its own way, so each kind of source has a case.
@pytest.mark.compiled(
    "batches, 5 steps",
    "arrays",
    "tf.data shuffled",
    "tf.data repeated",
    "tf.data with a random map",
    "generator",
    "PyDataset",
    "PyDataset with workers",
    "Grain repeated",
    "arrays, 3 steps",
    "tf.data of unknown length",
)
@pytest.mark.parametrize("name", SOURCES)
def test_no_batch_is_lost_or_repeated(name, tmp_path):
    # Stock Keras shifts what workers make by a number of batches that depends on their speed.
    unbroken = [Resume(tmp_path / "whole")] * ("workers" in name)
    expected = train(SOURCES[name], whole := Terminate(), *unbroken)
    # In the first epoch, at the end of the second or near it, and later.
    found, calls = in_jobs(lambda job: train(SOURCES[name], job, Resume(tmp_path)), 2, 12, 3)
    assert (found, calls) == (expected, whole.calls)


@pytest.mark.parametrize(
    "name", ["arrays, 3 steps", "tf.data shuffled", "tf.data repeated", "PyDataset", "DataLoader"]
)
def test_from_the_end_of_an_epoch(name, tmp_path):
    train(SOURCES[name], Resume(tmp_path), epochs=2)
    assert train(SOURCES[name], Resume(tmp_path)) == train(SOURCES[name])


@pytest.mark.skipif(OLD_KERAS and BACKEND == "torch", reason="has no steps_per_execution")
@pytest.mark.compiled("batches", "tf.data repeated")
@pytest.mark.parametrize("name", ["batches", "tf.data repeated", "generator", "Grain repeated"])
def test_several_steps_a_call_and_then_another_number(name, tmp_path):
    expected = train(SOURCES[name], whole := Terminate(), steps=2)
    script = lambda job: train(SOURCES[name], job, Resume(tmp_path / "a"), steps=2)  # noqa: E731
    assert in_jobs(script, 5) == (expected, whole.calls)
    with pytest.raises(SystemExit):
        train(SOURCES[name], Terminate(9 if "batches" not in name else 10), Resume(tmp_path / "b"))
    found = train(SOURCES[name], Resume(tmp_path / "b"), steps=2)
    np.testing.assert_allclose(found[2]["loss"], expected[2]["loss"], rtol=1e-5)


@pytest.mark.parametrize("name", ["Grain repeated", "StatefulDataLoader"])
def test_a_source_with_a_state_is_not_read_again(name, tmp_path):
    def source():
        return SOURCES[name]() | ({"steps_per_epoch": 30} if "Grain" in name else {})

    def reads(after):
        Rows.reads = 0
        with pytest.raises(SystemExit):
            train(source, Terminate(after), Resume(tmp_path))
        return Rows.reads

    first = reads(70 if "Grain" in name else 6)
    assert reads(1) <= first * 2 / 3


@pytest.mark.only("tensorflow")
def test_an_endless_pipeline_is_not_read_again(tmp_path, capsys):
    in_jobs(lambda job: train(SOURCES["tf.data repeated"], job, Resume(tmp_path, verbose=1)), 14)
    assert "Skipping" not in capsys.readouterr().out


def test_skipping_shows_its_progress(tmp_path, capsys):
    in_jobs(lambda job: train(SOURCES["generator"], job, Resume(tmp_path, verbose=1)), 14)
    printed = capsys.readouterr().out
    assert "after epoch 2 and 2 batches" in printed
    assert "Skipping 14 batches" in printed
    assert "14/14" in printed


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tf_data().shuffle(9).batch(4), "shuffles with no seed"),
        (lambda: tf_data().batch(4).map(jitter(None)), "`tf.random`"),
        (lambda: tf_data().batch(4).map(jitter(1), 2), "a parallel step"),
        (lambda: tf_data().batch(4).map(lambda *b: b, 2, deterministic=False), "deterministic"),
        (lambda: loader(num_workers=1, persistent_workers=True), "persistent workers"),
    ],
)
def test_an_order_that_cannot_be_reproduced_is_warned_of_at_the_first_save(make, cause, tmp_path):
    def source():
        if "workers" not in cause:
            pytest.importorskip("tensorflow").random.set_seed(None)
        return {"x": make()}

    with pytest.warns(UserWarning, match=f"cannot restore the order.*{cause}") as caught:
        train(source, Resume(tmp_path), epochs=2)
    assert sum("cannot restore" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("default")
def test_a_generator_that_gives_other_batches_is_noticed(tmp_path):
    def source():
        draw = np.random.default_rng(random.SystemRandom().getrandbits(64)).permutation
        return {"x": stream(draw), "steps_per_epoch": 6}

    with pytest.warns(UserWarning, match="gives other batches"):
        in_jobs(lambda job: train(source, job, Resume(tmp_path)), 8)


@pytest.mark.filterwarnings("default")
def test_a_part_of_shuffled_validation_data_is_warned_of(tmp_path):
    validation = {"validation_data": Reshuffling(), "validation_steps": 2, "epochs": 1}
    with pytest.warns(UserWarning, match="a part of shuffled `validation_data`"):
        train(SOURCES["batches"], Resume(tmp_path), **validation)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("listed", [list, lambda: [kerasx.callbacks.PolyakAveraging()]])
def test_a_smaller_batch_may_be_the_first_after_resuming(listed, tmp_path):
    def script(*more):
        model = mlp(hidden=32, middle=[keras.layers.BatchNormalization()])
        model.compile("adam", "mse")
        model.fit(
            *regression(45), 8, 3, 0, [*more, *listed(), TerminateOnNonFinite()], shuffle=False
        )
        return outcome(model)

    assert in_jobs(lambda job: script(job, Resume(tmp_path)), 5) == (script(), 18)


@pytest.mark.filterwarnings("default")
def test_a_generator_that_this_process_has_read_goes_on_from_where_it_is(tmp_path):
    numbers = itertools.count()
    data = ((X[:4], Y[:4]) for _ in numbers)
    train(lambda: {"x": data, "steps_per_epoch": 50}, Resume(tmp_path), epochs=5)
    with pytest.warns(UserWarning, match="An earlier `fit` has read this data"):
        train(lambda: {"x": data, "steps_per_epoch": 50}, Resume(tmp_path), epochs=6)
    assert 300 <= next(numbers) < 500


def test_sigterm_does_not_wait_for_the_skipping(tmp_path):
    read = []

    def source(signal_at=None):
        def watched():
            for number, batch in enumerate(stream()):
                read.append(number)
                if number == signal_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                yield batch

        return {"x": watched(), "steps_per_epoch": 300}

    for listed, given in ([Terminate(299)], source), ([], lambda: source(5)):
        with pytest.raises(SystemExit):
            train(given, *listed, Resume(tmp_path))
    assert read[-1] < 250
