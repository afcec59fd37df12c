"""Resuming with another batch size: each example is still trained on once."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras.optimizers import SGD

import kerasx
from kerasx.callbacks import Resume
from kerasx.data.feed import Feed
from kerasx.loop import lengths
from tests.changing.scripts import examples, killed, seen, tally

pytestmark = pytest.mark.filterwarnings("ignore:The run in", "ignore:kerasx cannot restore")
X, Y = examples(24)


class Slices(keras.utils.PyDataset):
    def __init__(self, size, tells=True):
        super().__init__()
        self._size = size
        if tells:
            self.batch_size = size

    def __len__(self):
        return -(-24 // self._size)

    def __getitem__(self, index):
        rows = slice(index * self._size, (index + 1) * self._size)
        return X[rows], Y[rows]


def loader(size):
    torch = pytest.importorskip("torch")

    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(data, size, shuffle=True)


def pipeline(size, endless=False):
    data = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y))
    data = data.shuffle(24, seed=1)
    return (data.repeat() if endless else data).batch(size).prefetch(1)


def generator(size):
    for start in range(0, 10**6, size):
        rows = np.arange(start, start + size) % 24
        yield X[rows], Y[rows]


def grain(size):
    source = pytest.importorskip("grain").MapDataset.source(list(zip(X, Y, strict=True)))
    return source.shuffle(1).batch(size)


FINITE = {
    "arrays": lambda size: {"x": X, "y": Y, "batch_size": size},
    "batches": lambda size: {"x": kerasx.data.batches((X, Y), size)},
    "PyDataset": lambda size: {"x": Slices(size), "shuffle": False},
    "DataLoader": lambda size: {"x": loader(size), "shuffle": False},
    "tf.data": lambda size: {"x": pipeline(size), "shuffle": False},
    "Grain": lambda size: {"x": grain(size), "shuffle": False},
}
ENDLESS = {
    "batches": lambda size: kerasx.data.batches((X, Y), size),
    "generator": generator,
    "tf.data": lambda size: pipeline(size, endless=True),
}


def train(folder, *listed, model=None, **fit):
    keras.utils.set_random_seed(0)
    model = model or tally(24)
    model.fit(**fit, callbacks=[Resume(folder), *listed], verbose=0)
    return seen(model)


@pytest.mark.compiled("arrays", "tf.data")
@pytest.mark.parametrize("kind", FINITE)
def test_each_example_comes_once_in_each_epoch(kind, tmp_path):
    for size, after in ((2, 12 + 4), (6, 1), (5, 1), (5, 1)):
        killed(lambda kill, size=size: train(tmp_path, kill, epochs=3, **FINITE[kind](size)), after)
    assert train(tmp_path, epochs=3, **FINITE[kind](7)) == [3] * 24


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
@pytest.mark.parametrize("kind", ["arrays", "PyDataset"])
def test_more_replicas_may_take_larger_batches(kind, cls, mirrored, tmp_path):
    def script(size, *listed):
        return train(tmp_path, *listed, model=tally(24, cls=cls, loss=None), **FINITE[kind](size))

    killed(lambda kill: script(2, kill), 3)
    with mirrored.scope():
        found = script(8)
    assert sorted(found) == [1 / 8] * 16 + [1 / 2] * 8


def test_data_that_does_not_tell_its_batch_size_goes_on_as_far_into_the_epoch(tmp_path):
    killed(lambda kill: train(tmp_path, kill, x=Slices(2, False), shuffle=False), 4)
    assert train(tmp_path, x=Slices(6, False), shuffle=False) == [1] * 6 + [2] * 2 + [1] * 16


@pytest.mark.compiled("batches")
@pytest.mark.parametrize("kind", ENDLESS)
def test_a_stream_goes_on_with_its_next_example(kind, tmp_path):
    def script(size, steps, *listed):
        how = {"steps_per_epoch": steps, "epochs": 5, "shuffle": False}
        return train(tmp_path, *listed, x=ENDLESS[kind](size), **how)

    killed(lambda kill: script(2, 5, kill), 7)  # 14 examples.
    killed(lambda kill: script(6, 4, kill), 3)  # 4 + 6 + 6 end that epoch.
    killed(lambda kill: script(6, 4, kill), 3)  # 48, in the third.
    assert script(8, 1) == [3] * 24


@pytest.mark.compiled("None-stock", "3-Model")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model], ids=["stock", "Model"])
@pytest.mark.parametrize("micro_batches", [None, 2, 3])
def test_waiting_gradients_are_not_lost(micro_batches, cls, tmp_path):
    def script(steps, *listed):
        optimizer = keras.optimizers.LossScaleOptimizer(SGD(1.0, gradient_accumulation_steps=steps))
        model = tally(8, optimizer, cls, loss=None)
        return train(
            tmp_path, *listed, model=model, x=examples(8)[0], y=Y[:8], batch_size=1, shuffle=False
        )

    killed(lambda kill: script(4, kill), 6)
    found = script(micro_batches)
    assert found[:4] == [0.25] * 4
    if micro_batches is None:  # They make an update of their own.
        assert found[4:] == [0.5, 0.5, 1, 1]
    elif micro_batches == 3:
        assert found[4:] == pytest.approx([1 / 3] * 3 + [0])
    else:  # A stock model counts them as one batch.
        assert found[4:] == pytest.approx(
            [1 / 3] * 3 + [0] if cls is kerasx.Model else [0.25, 0.25, 0.5, 0]
        )


def test_a_stateful_layer_begins_anew_with_other_rows(tmp_path):
    def script(size, epochs):
        rnn = keras.layers.SimpleRNN(1, stateful=True)
        model = keras.Sequential([keras.Input((2, 1), batch_size=size), rnn])
        model.compile("sgd", "mse")
        return model.fit(np.ones((4, 2, 1)), Y[:4], size, epochs, 0, [Resume(tmp_path)]).epoch

    script(2, 1)
    assert script(4, 2) == [0, 1]


@given(st.data())
def test_the_coming_epochs_are_those_that_the_feed_would_deal(data):
    feed = Feed.__new__(Feed)
    feed.pass_length = data.draw(st.none() | st.integers(1, 9))
    feed.epoch_length = data.draw(
        st.integers(1, 9) | (st.none() if feed.pass_length else st.nothing())
    )
    count, read = data.draw(st.integers(0, 12)), data.draw(st.integers(0, feed.pass_length or 9))
    done = data.draw(st.integers(0, 9))
    found = lengths.coming_epochs(feed, count, done, read)
    expected, left = [0, 0], (feed.pass_length or 10**6) - read
    for index in range(count):
        batches = min(max((feed.epoch_length or 10**6) - done * (index == 0), 0), left)
        expected[index % 2], left = (
            expected[index % 2] + batches,
            left - batches or feed.pass_length,
        )
    assert [sum(e.number * e.batches for e in found if e.odd == odd) for odd in (0, 1)] == expected


@pytest.mark.compiled("arrays")
@pytest.mark.parametrize("kind", ["arrays", *ENDLESS])
def test_steps_per_epoch_may_follow_the_batch_size(kind, tmp_path):
    def script(size, *listed):
        data = (
            FINITE[kind](size) if kind == "arrays" else {"x": ENDLESS[kind](size), "shuffle": False}
        )
        return train(tmp_path, *listed, **data, steps_per_epoch=24 // size, epochs=3)

    for size, after in (2, 12 + 7), (6, 1), (3, 1):
        killed(lambda kill, size=size: script(size, kill), after)
    assert script(8) == [3] * 24


def test_a_generator_may_have_short_batches(tmp_path):
    def script(size, *listed):
        passes = (
            range(start, min(start + size, 10)) for _ in range(9) for start in range(0, 10, size)
        )
        data = ((X[list(rows)], Y[list(rows)]) for rows in passes)
        return train(
            tmp_path, *listed, x=data, steps_per_epoch=-(-10 // size), epochs=3, shuffle=False
        )

    killed(lambda kill: script(4, kill), 4)
    killed(lambda kill: script(5, kill), 1)
    assert script(5)[:10] == [3] * 10
