"""`LogSteps`, against gradients that are worked out in NumPy."""

import json
from collections import defaultdict

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import ops
from keras.optimizers import SGD, Adam, LossScaleOptimizer
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import kerasx
from kerasx import callbacks, schedules
from kerasx.callbacks import LogSteps, Resume
from kerasx.ensemble import Ensemble
from kerasx.optimizers import Lookahead
from tests.gan.nets import small_gan, train
from tests.helpers import (
    BACKEND,
    OLD_KERAS,
    Interrupt,
    assert_same_weights,
    count,
    counter,
    downhill,
    mlp,
    ones,
    regression,
    seeded,
)

pytestmark = pytest.mark.filterwarnings("error:LogSteps has missed")
X, Y = regression(26)
XLA = BACKEND != "torch"


def written(folder):
    """Each tag's steps and values, in the order of writing."""
    found = defaultdict(list)
    files = [list(LegacyEventFileLoader(str(f)).Load()) for f in (folder / "steps").iterdir()]
    for events in sorted(files, key=lambda events: events[0].wall_time):
        for event in events:
            for value in event.summary.value:
                found[value.tag].append((event.step, value.simple_value))
    return dict(found)


def assert_written(folder, **expected):
    found = written(folder)
    for tag, values in expected.items():
        np.testing.assert_allclose(found[tag], list(enumerate(values)), rtol=2e-4, err_msg=tag)


def linear(optimizer, cls=keras.Model, seed=0, **how):
    inputs = keras.Input((4,))
    model = seeded(cls(inputs, keras.layers.Dense(2)(inputs)), seed)
    model.compile(optimizer, "mse", **how)
    return model


def fit(model, listed, epochs=2, **arguments):
    arguments = {"batch_size": 4, "shuffle": False, "verbose": 0} | arguments
    return model.fit(X, Y, epochs=epochs, callbacks=listed, **arguments).history


def by_hand(rate, epochs=2, accumulation=None, clip=np.inf, seed=0, by_examples=False):
    """The epochs, rates and norms of SGD on `linear`."""
    weights = np.vstack([0.5 * np.random.default_rng(seed).normal(size=(4, 2)), np.zeros(2)])
    x, waiting, rows = np.hstack([X, np.ones((len(X), 1))]), [], []
    sizes = []
    for epoch in range(epochs):
        for start in range(0, len(X), 4):
            error = x[start : start + 4] @ weights - Y[start : start + 4]
            waiting.append(2 * x[start : start + 4].T @ error / error.size)
            sizes.append(len(error) if by_examples else 1)
            if len(waiting) == (accumulation or 1):
                grad, waiting = np.average(waiting, 0, sizes[-len(waiting) :]), []
                rows.append((epoch, rate(len(rows)), norm := np.linalg.norm(grad)))
                weights -= rows[-1][1] * grad * min(1, clip / norm)
    return np.array(rows).T


WRAPPERS = {
    "plain": lambda inner: inner,
    "scaled": lambda inner: LossScaleOptimizer(inner, dynamic_growth_steps=2),
    "scaled outside": lambda inner: LossScaleOptimizer(Lookahead(inner, 99), 8.0, 3),
    "scaled inside": lambda inner: Lookahead(LossScaleOptimizer(inner, 8.0, 3), 99),
}


@settings(max_examples=20 if BACKEND == "torch" else 1)
@given(
    each=st.integers(1, 8),
    accumulation=st.sampled_from([None, 2, 3]),
    wrapper=st.sampled_from(list(WRAPPERS)),
    cls=st.sampled_from([keras.Model, kerasx.Model]),
    factor=st.sampled_from([None, 64.0]),
    xla=st.booleans(),
)
@example(3, 2, "scaled", keras.Model, None, True)
@example(4, 3, "scaled inside", kerasx.Model, None, False)
def test_every_update_is_logged(tmp_path_factory, each, accumulation, wrapper, cls, factor, xla):
    sgd = SGD(
        schedules.ExponentialLR(0.1, 0.9),
        global_clipnorm=1.5,
        gradient_accumulation_steps=accumulation,
        loss_scale_factor=factor,
    )
    jit = BACKEND == "jax" or (xla and XLA)
    each = 1 if OLD_KERAS and BACKEND == "torch" else each
    model = linear(WRAPPERS[wrapper](sgd), cls, steps_per_execution=each, jit_compile=jit)
    folder, seen = tmp_path_factory.mktemp("log"), []
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    history = fit(model, [watch, LogSteps(folder)])
    by_examples = cls is kerasx.Model  # The last batch of an epoch is smaller.
    epochs, rates, norms = by_hand(lambda t: 0.1 * 0.9**t, 2, accumulation, 1.5, 0, by_examples)
    assert norms.max() > 1.5
    assert_written(folder, learning_rate=rates, gradient_norm=norms)
    for name, summary in (("gradient_norm", np.mean), ("max_gradient_norm", np.max)):
        expected = [summary(norms[epochs == epoch]) for epoch in (0, 1)]
        assert history[name] == pytest.approx(expected, rel=2e-4)
    last = seen[-1]["learning_rate"], seen[-1]["gradient_norm"]
    assert last == pytest.approx((rates[-1], norms[-1]), rel=2e-4)


def test_the_weights_do_not_change_by_a_bit():
    def trained(listed):
        keras.utils.set_random_seed(0)
        # Without a barrier, JAX rounds this one otherwise.
        more = [keras.layers.Dense(8, kernel_regularizer="l2"), keras.layers.BatchNormalization()]
        model, each = (linear("sgd"), 1) if BACKEND == "tensorflow" else (mlp(middle=more), 3)
        model.compile(Adam(0.01, clipnorm=1.0), "mse", steps_per_execution=each, jit_compile=XLA)
        fit(model, listed)
        return model

    assert_same_weights(trained([]), trained([LogSteps()]), tolerance=0)


def test_a_skipped_update_is_left_out_and_the_rate_is_the_steered_one(tmp_path):
    model = counter(LossScaleOptimizer(SGD(1.0)), steps_per_execution=4)
    x = np.array([[1], [1e36], [2], [3]], "float32")
    listed = [LogSteps(tmp_path), callbacks.ExponentialDecay(2.0, 0.0)]
    history = model.fit(x, x, 1, shuffle=False, callbacks=listed, verbose=0).history
    rates = [rate for _, rate in written(tmp_path)["learning_rate"]]
    assert_written(tmp_path, gradient_norm=[1, 2, 3], learning_rate=rates[0] / 2 ** np.arange(3))
    assert model.get_weights()[0].item() == pytest.approx(np.dot(rates, [1, 2, 3]))
    assert (history["gradient_norm"], history["max_gradient_norm"]) == ([2], [3])


@pytest.mark.parametrize(("accumulation", "xla"), [(None, XLA), (2, BACKEND == "jax")])
def test_slices_of_one_row_are_added_up(tmp_path, accumulation, xla):
    inputs = keras.Input((4,), dtype="int32")
    model = keras.Model(inputs, ops.sum(keras.layers.Embedding(9, 1)(inputs), axis=1))
    sgd = SGD(0.1, gradient_accumulation_steps=accumulation)
    model.compile(sgd, lambda _, y: y, jit_compile=xla)
    x = np.array([[7, 2, 7, 7], [2, 2, 0, 5]])
    model.fit(x, x[:, :1], 1, shuffle=False, callbacks=[LogSteps(tmp_path)], verbose=0)
    norms = [20**0.5 / 2] if accumulation else [10**0.5, 6**0.5]
    assert_written(tmp_path, gradient_norm=norms)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_replicas_log_the_whole_gradient(tmp_path, mirrored, cls):
    n = 2 if cls is kerasx.Model else None  # Stock Keras can do neither on replicas.
    with mirrored.scope():
        model = linear(SGD(0.1, gradient_accumulation_steps=n), cls, steps_per_execution=n or 1)
    fit(model, [LogSteps(tmp_path)])
    assert_written(tmp_path, gradient_norm=by_hand(lambda _: 0.1, 2, n, by_examples=True)[2])


def test_a_gan_logs_each_optimizer_by_its_own_count(tmp_path):
    def norm(network, before):
        """With plain SGD, from how far one update has moved the weights."""
        moves = [(a - b).ravel() for a, b in zip(network.get_weights(), before, strict=True)]
        return np.linalg.norm(np.concatenate(moves)) / 0.1

    wrap = WRAPPERS["plain" if BACKEND == "tensorflow" else "scaled outside"]
    gan = small_gan(5, "epochs", optimizer=lambda: wrap(SGD(0.1)))
    before, plateau = gan.generator.get_weights(), callbacks.ReduceLROnPlateau
    history = train(gan, 2, callbacks=[LogSteps(tmp_path), plateau("gradient_norm", mode="min")])
    expected = [norm(gan.generator, before)]
    assert_written(
        tmp_path, gradient_norm_generator=expected, learning_rate_discriminator=[0.1] * 11
    )
    assert history["gradient_norm"] == history["max_gradient_norm_generator"]
    assert history["gradient_norm"] == pytest.approx(expected, rel=1e-3)
    assert len(history["gradient_norm_discriminator"]) == 2


def test_members_log_what_they_would_alone(tmp_path, capsys):
    ensemble = Ensemble([linear("sgd", seed=seed) for seed in (0, 1)])
    ensemble.compile(lambda index: SGD(0.1 / (index + 1)), "mse")
    with pytest.raises(ValueError, match="Give LogSteps to the ensemble's `fit` itself"):
        fit(ensemble, [lambda: LogSteps()])
    # The first member stops after an epoch.
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(stop.model, "stop_training", True)
    )
    fit(ensemble, [LogSteps(tmp_path), lambda index: [] if index else stop], verbose=1)
    assert_written(
        tmp_path,
        gradient_norm_member_0=by_hand(lambda _: 0.1, epochs=1)[2],
        gradient_norm_member_1=by_hand(lambda _: 0.05, seed=1)[2],
    )
    assert "member_" not in capsys.readouterr().out


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a newer Keras")
def test_the_parts_of_a_multi_optimizer_get_their_own_variables():
    parts = {".*bias": SGD(0.1, name="biases")}
    mapping = keras.optimizers.OptimizerMap(SGD(0.1, name="kernels"), parts)
    history = fit(linear(keras.optimizers.MultiOptimizer(mapping)), [LogSteps()], 1, batch_size=26)
    error = X @ linear("sgd").get_weights()[0] - Y
    for name, grad in (("kernels", X.T @ error), ("biases", error.sum(axis=0))):
        assert history[f"gradient_norm_{name}"] == pytest.approx([np.linalg.norm(grad) / 26], 1e-4)


def test_a_step_of_ones_own_may_update_twice(tmp_path):
    class Twice(keras.Model):
        def train_step(self, *args):
            first = super().train_step(*args)
            return super().train_step(*([first[1], args[1]] if BACKEND == "jax" else args))

    model = counter(SGD(schedules.ExponentialLR(1.0, 0.5)), Twice, steps_per_execution=2)
    count(model, [LogSteps(tmp_path)], epochs=1, steps=2)
    assert_written(tmp_path, learning_rate=0.5 ** np.arange(4), gradient_norm=[1] * 4)


def test_an_exception_loses_nothing_and_a_resumed_run_goes_on(tmp_path):
    def run(*more):
        board = keras.callbacks.TensorBoard(tmp_path, write_graph=False)
        listed = [*more, board, LogSteps(), Resume(tmp_path / "run")]
        return fit(linear(SGD(0.1), steps_per_execution=3), listed, 3)

    with pytest.raises(KeyboardInterrupt):
        run(Interrupt(1, "on_train_batch_end"))
    norms = by_hand(lambda _: 0.1, epochs=3)[2]
    assert_written(tmp_path, gradient_norm=norms[:10])
    assert run() == fit(linear(SGD(0.1), steps_per_execution=3), [LogSteps()], 3)
    steps = [*range(10), *range(7, 21)]
    np.testing.assert_allclose(written(tmp_path)["gradient_norm"], np.c_[steps, norms[steps]], 2e-4)


def test_its_state_carries_a_summary_over_and_is_on_disk_when_taken(tmp_path):
    first, states = LogSteps(tmp_path, every_steps=2), []

    def save(batch, logs):
        if batch == 2:
            states.append(json.dumps(first.get_state()))
            assert [step for step, _ in written(tmp_path)["gradient_norm"]] == [0, 2]
            states.append(first.model.get_weights())

    model, hook = linear(SGD(0.1)), keras.callbacks.LambdaCallback
    whole = fit(model, [first, hook(on_train_batch_end=save)], 1)
    second = LogSteps()
    restore = hook(on_epoch_begin=lambda *_: second.set_state(json.loads(states[0])))
    model.set_weights(states[1])
    rest = model.fit(X[12:], Y[12:], 4, shuffle=False, callbacks=[second, restore], verbose=0)
    for name in ("gradient_norm", "max_gradient_norm"):
        assert rest.history[name] == whole[name]


def test_a_loop_without_batch_hooks_is_told_what_it_has_missed():
    model, history = counter(), keras.callbacks.History()
    listed = keras.callbacks.CallbackList([LogSteps(), history], model=model)
    listed.on_train_begin()
    listed.on_epoch_begin(0)
    for _ in range(2050):
        model.train_on_batch(*ones())
    with pytest.warns(UserWarning, match="LogSteps has missed 2 updates"):
        listed.on_epoch_end(0)
    listed.on_train_end()
    assert history.history["gradient_norm"] == [1]


def test_it_follows_a_model_that_is_compiled_anew():
    def anew(epoch, logs):
        if epoch == 0:
            model.compile(SGD(schedules.WarmupDecay(0.5, 0, "linear")), downhill)

    model, seen = counter(SGD(schedules.WarmupDecay(1.0, 0, "linear"))), []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=anew, on_train_batch_end=lambda _, logs: seen.append(logs["learning_rate"])
    )
    assert count(model, [LogSteps(), watch], epochs=3, steps=2)["gradient_norm"] == [1] * 3
    assert seen == pytest.approx([1, 5 / 6, 0.5, 0.375, 0.25, 0.125])


@pytest.mark.only("jax")
def test_data_parallel_logs_the_whole_gradient(tmp_path):
    with keras.distribution.DataParallel().scope():
        fit(linear(SGD(0.1)), [LogSteps(tmp_path)])
    assert_written(tmp_path, gradient_norm=by_hand(lambda _: 0.1)[2])


def test_bad_arguments(tmp_path):
    for name, bad in (("log_dir", 3), ("log_dir", ""), ("every_steps", 0)):
        with pytest.raises(ValueError, match=f"`{name}` must be"):
            LogSteps(**{name: bad})
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="`log_dir` must be"):
        count(counter(), [LogSteps(tmp_path / "file")], epochs=1)
