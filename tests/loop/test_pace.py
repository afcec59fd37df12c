"""kerasx runs many steps in a call where nothing looks between them, and that changes no bit."""

import functools
import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import kerasx
from kerasx import callbacks
from kerasx.ensemble import Ensemble
from tests.helpers import (
    BACKEND,
    assert_same_logs,
    assert_same_weights,
    count,
    downhill,
    mlp,
    regression,
    skip_on_old_keras,
    two_counters,
)

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.only("tensorflow", "jax", reason="runs single steps"),
]
X, Y = regression(size=301)
FIT = {"batch_size": 3, "epochs": 2, "shuffle": False, "validation_data": (X, Y), "verbose": 0}
MIDDLES = {
    "dense": list,
    "normalized": lambda: [layers.BatchNormalization(), layers.Dropout(0.3, seed=1), layers.ELU()],
    "convolution": lambda: [layers.Reshape((8, 1)), layers.Conv1D(2, 3), layers.Flatten()],
    "recurrent": lambda: [layers.Reshape((4, 2)), layers.GRU(3)],
}


class Calls:
    """The first batch of each call, as the progress bar is told of it."""

    def __init__(self):
        self.train, self.test = [], []
        self.bar = keras.callbacks.ProgbarLogger()
        self.bar.on_train_batch_begin = lambda batch, logs=None: self.train.append(batch)
        self.bar.on_test_batch_begin = lambda batch, logs=None: self.test.append(batch)


def stock(middle=list, cls=keras.Model, **how):
    keras.utils.set_random_seed(0)
    model = mlp(cls, middle=[*middle(), layers.Dense(16)])
    model.compile(keras.optimizers.AdamW(0.01), "mse", metrics=["mae"], **how)
    return model


def ensemble(middle=list, **how):
    keras.utils.set_random_seed(0)
    made = Ensemble([mlp(seed=seed, middle=middle()) for seed in range(2)])
    made.compile("adam", "mse", **how)
    return made


def fitted(model, *listed, x=X, y=Y, **changes):
    """The history and the calls of a fit that has only a bystander of kerasx's in it."""
    calls = Calls()
    listed = [callbacks.TimeLimit(1e6), calls.bar, *listed]
    history = model.fit(x, y, callbacks=listed, **FIT | changes).history
    return {name: own for name, own in history.items() if "learning_rate" not in name}, calls


@pytest.mark.compiled("normalized", "convolution", "recurrent")
@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
def test_a_stock_model_gets_the_bits_of_a_stock_fit_in_fewer_calls(middle):
    if middle is MIDDLES["normalized"]:
        skip_on_old_keras("has a TensorFlow whose loops round differently", "tensorflow")
    theirs, ours = stock(middle), stock(middle)
    expected, jit_compile = theirs.fit(X, Y, **FIT).history, ours.jit_compile
    history, calls = fitted(ours)
    assert_same_weights(ours, theirs, 0)
    assert history == expected
    assert max(len(calls.train), len(calls.test)) < 202
    assert (ours.jit_compile, ours.steps_per_execution) == (jit_compile, 1)


@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_the_readme_s_pieces_give_the_same_bits_one_step_at_a_time(cls, tmp_path):
    def run(name, *more):
        model = mlp(cls, hidden=16)
        model.compile(keras.optimizers.AdamW(kerasx.schedules.WarmupDecay(0.01)), "mse")
        listed = [callbacks.ReduceLROnPlateau(patience=1), callbacks.PolyakAveraging()]
        listed += [callbacks.Resume(tmp_path / name, every_steps=70), callbacks.LogSteps()]
        return model, *fitted(model, *listed, *more)

    seen = []
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: seen.append(i))
    (many, history, calls), (single, expected, each) = run("many"), run("single", watcher)
    assert_same_weights(many, single, 0)
    assert history == expected
    assert len(calls.train) < 202
    assert seen == each.train == [*range(101)] * 2
    assert len(each.test) < 202  # Nothing watches those.


@pytest.mark.skipif(not hasattr(keras.optimizers, "ScheduleFreeAdamW"), reason="not in this Keras")
def test_so_does_a_model_of_two_weights():
    theirs, ours = two_counters(), two_counters()
    for model, listed in ((theirs, []), (ours, [callbacks.TimeLimit(1e6)])):
        model.get_layer("early").set_weights([np.ones((1, 1))])
        model.compile(keras.optimizers.ScheduleFreeAdamW(0.1), downhill)
        model.optimizer.build(model.trainable_variables)
        count(model, listed, 2, steps=20)
    assert_same_weights(ours, theirs, 0)


@settings(max_examples=3)
@given(st.integers(1, 40), st.integers(1, 45), st.sampled_from([7, 9]))
def test_steps_per_epoch_and_validation_steps_are_exact(steps, validation_steps, size):
    theirs, ours = stock(), stock()
    how = {"steps_per_epoch": steps, "validation_steps": validation_steps, "batch_size": size}
    with warnings.catch_warnings(action="ignore"):  # In some examples the data runs out.
        expected = theirs.fit(X, Y, **FIT | how).history
        history, _ = fitted(ours, **how)
    assert_same_weights(ours, theirs, 0)
    assert history == expected


@pytest.mark.compiled("normalized", "convolution")
@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
def test_any_ensemble_runs_many_steps_and_a_batch_hook_changes_no_bit(middle):
    many, single, seen = ensemble(middle), ensemble(middle), []
    how = {"steps_per_epoch": 50, "validation_steps": 7}
    watcher = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda i, logs: seen.append(i),
        on_test_batch_end=lambda i, logs: seen.append(i),
    )
    (history, calls), (expected, _) = fitted(many, **how), fitted(single, watcher, **how)
    assert seen == [*range(50), *range(7)] * 2
    assert len(calls.train) < 100
    assert_same_weights(many, single, 0)
    assert_same_logs(history, expected)


@pytest.mark.parametrize(
    ("make", "steps"), [(stock, 10), (ensemble, 10), (ensemble, 1)], ids=["stock", "ten", "one"]
)
def test_the_user_s_steps_per_execution_is_kept(make, steps):
    _, calls = fitted(make(steps_per_execution=steps), epochs=1)
    assert calls.train == calls.test == [*range(0, 101, steps)]


def test_terminate_on_nan_stops_at_the_same_batch():
    x, model = X.copy(), stock()
    x[200] = np.nan
    fitted(model, keras.callbacks.TerminateOnNaN(), x=x)
    assert model.optimizer.iterations.numpy() == 67


def test_a_stop_before_an_epoch_lets_one_step_through_as_in_keras():
    def stop(epoch, logs):
        model.stop_training = epoch == 1

    model = stock()
    fitted(model, keras.callbacks.LambdaCallback(on_epoch_begin=stop))
    assert model.optimizer.iterations.numpy() == 102


def test_so_does_a_stop_before_validation():
    def stopping(model):
        return keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: epochs.append(epoch),
            on_test_begin=lambda logs: setattr(model, "stop_evaluating", epochs[-1] == 1),
        )

    theirs, ours, epochs = stock(), stock(), []
    expected = theirs.fit(X, Y, callbacks=[stopping(theirs)], **FIT).history
    assert fitted(ours, stopping(ours))[0] == expected


@pytest.mark.parametrize("resumes", [False, True])
def test_an_error_in_the_data_comes_after_the_steps_before_it(resumes, tmp_path):
    tf = pytest.importorskip("tensorflow")
    x, model = X.copy(), stock()
    x[38 * 3] = np.nan
    data = tf.data.Dataset.from_tensor_slices((x, Y)).batch(3)
    data = data.map(lambda x, y: (tf.debugging.check_numerics(x, "x"), y))
    with pytest.raises(tf.errors.InvalidArgumentError):
        fitted(model, *[callbacks.Resume(tmp_path)] * resumes, x=data, y=None, batch_size=None)
    assert model.optimizer.iterations.numpy() == 38


@pytest.mark.parametrize("extra", [lambda x: None, lambda x: [x[:, 0], x[0, 0]]])
def test_the_logs_of_a_step_of_the_user_s_are_left_as_they_are(extra):
    if extra(X) is None:
        skip_on_old_keras("cannot show None in its progress bar")
    skip_on_old_keras("cannot log a list of tensors with different shapes", "tensorflow")

    class Own(keras.Model):
        def train_step(self, *args):
            found, logs = super().train_step(*args), {"extra": extra(args[-1][0])}
            return (found[0] | logs, found[1]) if BACKEND == "jax" else found | logs

    expected = stock(cls=Own).fit(X, Y, **FIT).history["extra"]
    assert repr(fitted(stock(cls=Own))[0]["extra"]) == repr(expected)


def test_a_callback_list_of_the_user_s_sees_every_batch():
    class Own(keras.callbacks.CallbackList):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(batch)

    model, seen = stock(), []
    model.fit(X, Y, 3, callbacks=Own([callbacks.TimeLimit(1e6)], model=model))
    assert seen == [*range(101)]


def test_a_function_that_the_user_has_wrapped_is_called_for_every_batch():
    model, seen = stock(), []
    model.make_train_function()
    inner = model.train_function
    model.train_function = functools.wraps(inner)(lambda *args: seen.append(None) or inner(*args))
    fitted(model, epochs=1)
    assert len(seen) == 101


def test_a_second_fit_does_not_trace_again():
    class Counting(layers.Layer):
        def call(self, x):
            traces.append(None)
            return x

    traces = []
    model = stock(lambda: [Counting()])
    fitted(model)
    traces.clear()
    fitted(model)
    assert not traces


def test_batches_of_changing_shapes_in_a_pipeline_of_unknown_length():
    skip_on_old_keras("trains on too many batches of such a pipeline", "tensorflow")
    tf = pytest.importorskip("tensorflow")
    ends = np.cumsum([0, *[4] * 20, 7, 7, 3, *[4] * 20, 2])
    spans = tf.data.Dataset.from_tensor_slices((ends[:-1], ends[1:])).filter(lambda *_: True)
    data = spans.map(lambda start, stop: (tf.constant(X)[start:stop], tf.constant(Y)[start:stop]))
    how = {"batch_size": None, "validation_data": data}
    theirs, ours = stock(), stock()
    expected = theirs.fit(data, **FIT | how).history
    history, calls = fitted(ours, x=data, y=None, **how)
    assert_same_weights(ours, theirs, 0)
    assert history == expected
    assert len(calls.train) < 88


def test_single_batches_and_generators_can_follow_a_fit_on_arrays():
    def stream():
        yield from ((X[:size], Y[:size]) for size in (4, 4, 7, 3))

    def run(model):
        model.fit(X[:20], Y[:20], 4, shuffle=False, verbose=0)
        found = [model.train_on_batch(X[:5], Y[:5]), model.test_on_batch(X[:5], Y[:5])]
        found.append(model.evaluate(stream(), verbose=0))
        found += model.fit(stream(), shuffle=False, verbose=0).history["loss"]
        return [*found, model.optimizer.iterations.numpy()]

    np.testing.assert_allclose(run(ensemble()), run(ensemble(steps_per_execution=1)), rtol=1e-5)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="JAX always uses XLA")
def test_xla_is_chosen_by_the_operations_of_a_trainer_s_step():
    import tensorflow as tf

    from kerasx.backends.tensorflow.compiling import trained_by_xla

    def in_python(x):
        return tf.ensure_shape(x + tf.numpy_function(np.zeros_like, [x], x.dtype), x.shape)

    def as_text(x):
        return x + tf.strings.to_number(tf.strings.as_string(tf.stop_gradient(x)))

    def table(x):
        return keras.ops.cast(keras.ops.abs(x) > 1, "int32")

    middles = {
        "own": lambda: [layers.Lambda(lambda x: x * keras.ops.tanh(x))],
        "python": lambda: [layers.Lambda(in_python, output_shape=(8,))],
        "noise": lambda: [layers.GaussianNoise(0.1)],
        "stateful": lambda: [layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))],
        "checked": lambda: [layers.Lambda(lambda x: tf.debugging.check_numerics(x, "x"))],
        "picked": lambda: [layers.Lambda(lambda x: x + tf.gather([1.0, 2.0], table(x)))],
        "text": lambda: [layers.Lambda(as_text, output_shape=(8,))],
        "table": lambda: [layers.Lambda(table), layers.Embedding(2, 2), layers.Flatten()],
    }
    found = []
    for name, middle in (MIDDLES | middles).items():
        model = ensemble(middle)
        model.fit(X[:6], Y[:6], 3, verbose=0)
        found += [name] * (model in trained_by_xla)
    assert found == ["dense", "normalized", "own"]


@pytest.mark.compiled("float32", "mixed_bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16", "mixed_float16"])
@pytest.mark.skipif(BACKEND != "tensorflow", reason="JAX always uses XLA")
def test_members_under_xla_drop_the_units_that_they_drop_alone(dtype):
    def middle():
        return [layers.Dropout(0.5, seed=1, dtype=dtype)]

    joint, alone = ensemble(middle), ensemble(middle)
    joint.fit(X[:30], Y[:30], 7, shuffle=False, verbose=0)
    alone.fit_sequentially(X[:30], Y[:30], 7, shuffle=False, verbose=0)
    assert_same_weights(joint, alone, 1e-4)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="JAX always uses XLA")
def test_usual_trainers_get_xla_with_kerasx_s_pieces():
    from kerasx.backends.tensorflow.compiling import trained_by_xla

    members = Ensemble([mlp(), mlp(seed=1)], own_order=True)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    rate = kerasx.schedules.WarmupDecay(0.01)
    members.compile(lambda: keras.optimizers.AdamW(rate), loss, metrics=["accuracy"])
    listed = [callbacks.PolyakAveraging(), callbacks.LogSteps()]
    members.fit(X[:10], Y[:10].argmax(1), 4, verbose=0, callbacks=listed)
    gan = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1), 4)
    gan.compile("adam", "adam")
    gan.fit(X[:10], batch_size=4, verbose=0)
    assert {members, gan} <= set(trained_by_xla)
