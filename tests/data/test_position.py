"""A run that is ended by SIGTERM again and again equals one that never had `Resume`."""

import contextlib
import itertools
import os
import random
import signal

import keras
import numpy as np
import pytest

import kerasx
from kerasx.callbacks import Resume, TerminateOnNonFinite, Unfreeze
from tests.data.sources import (
    SOURCES,
    Reshuffling,
    Rows,
    X,
    Y,
    grain_loader,
    jitter,
    loader,
    stream,
    tf_data,
)
from tests.helpers import BACKEND, OLD_KERAS, Terminate, in_jobs, mlp, outcome, regression, seeded

pytestmark = pytest.mark.filterwarnings("error:.*(not exact|cannot restore)")


def train(source, *listed, steps=1, **arguments):
    keras.utils.set_random_seed(0)
    model = mlp(middle=[keras.layers.Dropout(0.2)])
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
    "Grain with noise",
    "arrays, 3 steps",
    "tf.data of unknown length",
)
@pytest.mark.parametrize("name", SOURCES)
def test_no_batch_is_lost_or_repeated(name, tmp_path):
    expected = train(SOURCES[name], whole := Terminate())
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


@pytest.mark.parametrize(
    "name", ["Grain repeated", pytest.param("StatefulDataLoader", marks=pytest.mark.only("torch"))]
)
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


@pytest.mark.filterwarnings("default")
def test_grain_goes_on_with_another_number_of_workers(tmp_path):
    with pytest.raises(SystemExit):
        train(SOURCES["Grain's DataLoader"], Terminate(9), Resume(tmp_path))
    with pytest.warns(UserWarning, match="gives other batches"), pytest.raises(SystemExit):
        train(
            lambda: {"x": grain_loader(lambda: list(zip(X, Y, strict=True)), 2)},
            Terminate(1),
            Resume(tmp_path),
        )
    assert (tmp_path / "epoch-000001-step-000003.zip").exists()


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


KINDS = ["arrays", "tf.data shuffled", "PyDataset with workers", "generator", "DataLoader", "Grain"]


@pytest.mark.parametrize("name", KINDS)
def test_unfreezing_takes_no_batch_and_changes_no_order(name, tmp_path):
    def script(*listed, **arguments):
        return train(SOURCES[name], *listed, Unfreeze({1: "hidden"}), **arguments)

    expected = script(whole := Terminate())
    assert whole.calls == 4 * SOURCES[name]().get("steps_per_epoch", 7)
    # In the first stage, in the second, and then from the end of an epoch.
    for after in (3, 7):
        with pytest.raises(SystemExit):
            script(Terminate(after), Resume(tmp_path))
    script(Resume(tmp_path), epochs=3)
    assert script(Resume(tmp_path)) == expected


def test_workers_give_the_batches_of_a_dataset_without_workers():
    results = [train(lambda n=n: {"x": Reshuffling(workers=n), "shuffle": True}) for n in (1, 2)]
    assert results[0] == results[1]


@pytest.mark.skipif(OLD_KERAS, reason="shuffles arrays with no seed")
@pytest.mark.compiled("arrays-2-6", "batches-5-2")
@pytest.mark.parametrize(("before", "after"), [(2, 6), (5, 2), (4, 30)])
@pytest.mark.parametrize("kind", ["arrays", "batches"])
def test_another_batch_size_takes_each_example_once(kind, before, after, tmp_path):
    def script(size, *listed):
        inputs, x = keras.Input((24,)), np.eye(24, dtype="float32")
        visits = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Model(inputs, visits(inputs))
        model.compile(keras.optimizers.SGD(1.0), keras.losses.MeanAbsoluteError("sum"))
        data = (x, np.full(24, 99.0)), size
        given = (*data[0], size) if kind == "arrays" else (kerasx.data.batches(*data),)
        model.fit(*given, epochs=2, callbacks=[*listed, Resume(tmp_path)], verbose=0)
        return model.get_weights()[0].ravel().tolist()

    with pytest.raises(SystemExit):
        script(before, Terminate(4))
    with pytest.warns(UserWarning, match="other settings"), pytest.raises(SystemExit):
        script(after, Terminate(1))
    assert script(after) == [2] * 24


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_batches_that_python_reads_reach_the_graph_unchanged(cls, mirrored, tmp_path):
    """With `Resume` they pass through a queue. These vary in size, and hold a sparse tensor."""
    import scipy.sparse

    def script(*listed):
        def batches():
            for size in [4, 2] * 5:
                yield (
                    (X[:size], Y[:size])
                    if replicas
                    else (scipy.sparse.csr_matrix(X[:size]), Y[:size])
                )

        with mirrored.scope() if replicas else contextlib.nullcontext():
            inputs = keras.Input((4,), sparse=not replicas)
            model = seeded(cls(inputs, keras.layers.Dense(2)(inputs)), 0)
            model.compile("adam", "mse", steps_per_execution=3)
            listed = [*listed, TerminateOnNonFinite()]
            model.fit(batches(), callbacks=listed, shuffle=False, verbose=0)
        return outcome(model)

    replicas = cls is kerasx.Model
    assert in_jobs(lambda job: script(job, Resume(tmp_path)), 2)[0] == script()


@pytest.mark.only("tensorflow")
def test_a_users_train_function_may_read_several_batches(tmp_path):
    class Twice(keras.Model):
        def make_train_function(self, force=False):
            self.train_function = lambda data: [self.train_step(next(data)) for _ in "12"][-1]

    (model := mlp(Twice)).compile("sgd", "mse")
    model.fit(stream(), steps_per_epoch=3, callbacks=[Resume(tmp_path)], shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 6


@pytest.mark.only("tensorflow")
def test_a_shuffle_keeps_its_seed_when_its_pass_has_just_run_out(tmp_path):
    def source():
        return SOURCES["tf.data of unknown length"]() | {"steps_per_epoch": 4}

    assert in_jobs(lambda job: train(source, job, Resume(tmp_path)), 7)[0] == train(source)


@pytest.mark.only("torch", reason="only there Keras learns the length from a short last call")
@pytest.mark.skipif(OLD_KERAS, reason="has no steps_per_execution")
def test_data_of_unknown_length_whose_last_call_is_short(tmp_path):
    train(SOURCES["Grain"], Resume(tmp_path), steps=2, epochs=1)
    assert train(SOURCES["Grain"], Resume(tmp_path), steps=2) == train(SOURCES["Grain"], steps=2)


@pytest.mark.only("tensorflow")
def test_a_pipeline_that_calls_python_may_hold_none(tmp_path):
    import tensorflow as tf

    def source():
        def same(x, y):
            return tf.ensure_shape(tf.numpy_function(np.copy, [x], x.dtype), x.shape), y, None

        return {"x": tf_data().batch(4).map(same), "epochs": 1}

    assert train(source, Resume(tmp_path), steps=3) == train(source, steps=3)
