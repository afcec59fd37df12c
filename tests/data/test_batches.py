import tracemalloc

import keras
import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasx.data import batches

X = np.arange(1, 12, dtype="float32")[:, None]


def order(data, epoch):
    data.epoch = epoch
    return [row for batch in data for row in batch[0][:, 0].tolist()]


def seen(data, steps_per_execution=1, **fit_args):
    """The examples that `fit` trained on, epoch by epoch."""

    class Recorder(keras.layers.Dense):
        def call(self, x, training=None):
            if training:
                epochs[-1] += keras.ops.convert_to_numpy(x)[:, 0].tolist()
            return super().call(x)

    epochs = []
    model = keras.Sequential([keras.Input((1,)), Recorder(1)])
    model.compile("adam", "mse", run_eagerly=True, steps_per_execution=steps_per_execution)
    begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: epochs.append([]))
    model.fit(data, callbacks=[begin], verbose=0, **fit_args)
    return epochs


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 2**40), st.integers(0, 1000))
def test_each_epoch_holds_each_example_once_with_its_label(size, batch_size, seed, epoch):
    x = np.arange(size)[:, None]
    data = batches(({"x": x}, -x), batch_size, seed)
    data.epoch = epoch
    served = np.concatenate([np.hstack([inputs["x"], y]) for inputs, y in data])
    assert sorted(served[:, 0]) == list(range(size))
    assert (served.sum(axis=1) == 0).all()


def test_orders_are_fixed_for_good():
    assert order(batches(X, 4, seed=0), 0) == [7, 2, 1, 6, 4, 9, 8, 11, 3, 10, 5]


def test_fit_follows_seed_and_epoch_alone():
    expected = [order(batches(X, 3), epoch) for epoch in range(4)]
    assert len({*map(tuple, expected), tuple(order(batches(X, 3, seed=1), 0))}) == 5
    data = batches((X, X), 4)
    assert seen(data, epochs=4, validation_data=data) == expected
    assert seen(data, epochs=4, initial_epoch=2) == expected[2:]


@settings(max_examples=8)
@given(st.integers(1, 7), st.integers(0, 3), st.booleans(), st.booleans())
def test_with_steps_per_epoch_each_epoch_goes_on_from_the_last(steps, first, drop, shuffle):
    orders = [order(batches(X, 3), n) if shuffle else list(X[:, 0]) for n in range(21)]
    stream = [rows[start : start + 4] for rows in orders for start in range(0, 11 - 3 * drop, 4)]
    data = batches((X, X), 4, drop_remainder=drop, shuffle=shuffle)
    found = seen(data, initial_epoch=first, epochs=first + 3, steps_per_epoch=steps)
    epochs = [stream[e * steps : (e + 1) * steps] for e in range(first, first + 3)]
    assert found == [[row for batch in epoch for row in batch] for epoch in epochs]


def test_predict_and_evaluate_get_every_example_in_order():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(loss="mae")
    data = batches((X, 0 * X), 4, drop_remainder=True)
    np.testing.assert_array_equal(model.predict(data, verbose=0), X)
    assert model.evaluate(data, verbose=0) == pytest.approx(6)
    assert [len(rows) for rows in seen(data, epochs=2)] == [8, 8]


@pytest.mark.compiled("text")
@pytest.mark.parametrize("key", [1, "1"], ids=["number", "text"])
def test_class_weights_apply(key):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    history = model.fit(batches((X, np.ones(11)), 4), class_weight={key: 3.0}, verbose=0).history
    assert history["loss"] == pytest.approx([3])


@pytest.mark.parametrize(
    "arguments",
    [
        ((X, X[1:]), 4),
        (X[:0], 4),
        ((X,) * 4, 4),
        ("text", 4),
        (X, 0),
        (X, 2.5),
        (X, 4, -1),
        ([], 4),
    ],
)
def test_bad_input(arguments):
    with pytest.raises(ValueError, match="must"):
        batches(*arguments)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("dtype", [object, str])
def test_text(dtype):
    words = np.array(["a", "b b", "a b"], dtype)
    counting = keras.layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
    model = keras.Sequential([keras.Input((), dtype="string"), counting])
    predicted = model.predict(batches(words, 2), verbose=0)
    assert predicted[:, 1:].tolist() == [[1, 0], [0, 2], [1, 1]]


def in_place_inputs(tmp_path):
    table = np.random.default_rng(0).normal(size=(50_000, 9))
    np.save(tmp_path / "a.npy", table)
    windows = np.lib.stride_tricks.sliding_window_view(table[:, 0], 8)
    on_disk = np.load(tmp_path / "a.npy", mmap_mode="r")
    return [pandas.DataFrame(table), table[:, :-1].astype("float32")[::2], windows, on_disk[:, 1:]]


def test_a_batch_copies_only_its_own_rows(tmp_path):
    for x in in_place_inputs(tmp_path):
        tracemalloc.start()
        data = batches(x, 32, shuffle=False)
        (batch,) = data[3]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 50_000 and batch.dtype == "float32" and batch.flags.c_contiguous
        np.testing.assert_allclose(batch, np.asarray(x)[96:128], 1e-6)


def test_a_data_frame_of_mixed_types_is_numbers():
    frame = pandas.DataFrame({"a": [True, False], "b": [1.5, 2], "c": pandas.array([3, 4])})
    np.testing.assert_equal(batches(frame, 2, shuffle=False)[0][0], [[1, 1.5, 3], [0, 2, 4]])


def test_targets_in_place_of_the_batch_size_are_explained():
    with pytest.raises(ValueError, match=r"`batches\(\(x, y\), batch_size\)`"):
        batches(X, pandas.Series(X[:, 0]), 4)


def test_text_where_numbers_belong_is_named():
    model, words = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), ["a"] * 11
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"`x` .* mix text and numbers.* \['town'\]"):
        batches(pandas.DataFrame({"age": X[:, 0], "town": words}), 4)
    with pytest.raises(ValueError, match=r"`x` must hold numbers, but has text in \['town'\]"):
        model.predict(batches(pandas.DataFrame({"town": words}), 4))
    for dtype in ("object", "string", "category"):
        with pytest.raises(ValueError, match=r"`y` must hold numbers.*cat\.codes"):
            model.fit(batches((X, pandas.Series(words, dtype=dtype)), 4))
    with pytest.raises(ValueError, match=r"`class_weight` .* class indices.*churn"):
        model.fit(batches((X, np.ones(11)), 4), class_weight={"churn": 9})
