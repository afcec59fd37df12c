"""The way into `fit`: beside other wrappers, and when a call ends badly."""

import functools
import inspect
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks, schedules
from kerasx.callbacks import Resume
from kerasx.loop.order import BringsCallbacks
from tests.helpers import (
    BACKEND,
    HUNG,
    Scores,
    assert_same_weights,
    count,
    counter,
    downhill,
    mlp,
    ones,
    regression,
    w,
)


def control():
    return [callbacks.ExponentialDecay(2.0), callbacks.PolyakAveraging()]


AVERAGE = pytest.approx(np.mean([1, 1.5, 1.75]))


@pytest.mark.parametrize("kind", ["stock", "kerasx", "ensemble"])
def test_kerasx_fit_takes_the_arguments_of_fit(kind):
    model = counter(cls=kerasx.Model if kind == "kerasx" else keras.Model)
    if kind == "ensemble":
        model = kerasx.ensemble.Ensemble([model])
        model.compile(loss=downhill)
    history = kerasx.fit(model, *ones(), 1, 3, 0, control())
    assert history is model.history
    assert (history.epoch, w(model)) == ([0, 1, 2], AVERAGE)
    names = [list(inspect.signature(f).parameters)[1:] for f in (kerasx.fit, keras.Model.fit)]
    assert names[0] == names[1]


def test_kerasx_fit_refuses_what_is_no_model():
    with pytest.raises(ValueError, match="`model` must be"):
        kerasx.fit(*ones())


def test_a_call_with_nothing_of_kerasx_goes_straight_through():
    model, seen = counter(), []
    model.make_train_function()
    plain = model.train_function
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.train_function is plain)
    )
    listed = keras.callbacks.CallbackList([look], add_history=True, model=model)
    assert list(count(model, listed, 1)) == ["loss"]
    assert (seen, listed.callbacks) == ([True], [look, model.history])


@pytest.mark.parametrize("fit", [kerasx.fit, lambda model, *a, **k: model.fit(*a, **k)])
def test_a_subclasss_own_fit_runs_once(fit):
    class Doubling(keras.Model):
        def fit(self, x, y, **kwargs):
            return super().fit(2 * x, y, **kwargs)

        def evaluate(self, x=None, y=None, **kwargs):
            return super().evaluate(x, y, **kwargs)

    model = counter(SGD(0.5), Doubling)
    fit(
        model,
        *ones(),
        epochs=3,
        callbacks=[*control(), callbacks.Evaluate({"a": ones()})],
        verbose=0,
    )
    assert (w(model), -model.history.history["a_loss"][-1]) == (AVERAGE, AVERAGE)


def test_a_fit_that_calls_kerasx_fit_is_told_what_to_call():
    class Circular(keras.Model):
        def fit(self, *args, **kwargs):
            return kerasx.fit(self, *args, **kwargs)

    with pytest.raises(RuntimeError, match=r"super\(\).fit"):
        counter(cls=Circular).fit(*ones())


def test_another_library_may_patch_and_unpatch_fit(monkeypatch, tmp_path):
    original, logged = keras.Model.fit, []

    @functools.wraps(original)
    def autolog(model, *args, callbacks, **kwargs):
        log = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: logged.append((epoch, logs["learning_rate"]))
        )
        return original(model, *args, callbacks=[*callbacks, log], **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(keras.Model, "fit", autolog)
        for epochs in (1, 2):
            count(counter(), [*control(), Resume(tmp_path)], epochs)
    model = counter()
    count(model, [*control(), Resume(tmp_path)], 3)
    assert (logged, w(model)) == ([(0, 1), (1, 0.5)], AVERAGE)


@pytest.mark.parametrize("part", ["schedule", "optimizer"])
def test_a_schedule_or_an_optimizer_can_bring_a_callback(part):
    class Bringing(BringsCallbacks):
        def _brought_callbacks(self):
            return control()

    class Schedule(Bringing, schedules.ExponentialLR):
        pass

    class Wrapper(Bringing, kerasx.optimizers.RateMultipliers):
        pass

    model = counter(SGD(Schedule(1.0, 1.0)) if part == "schedule" else Wrapper(SGD(1.0), {}))
    count(model, None, 3)
    assert w(model) == AVERAGE


def test_an_error_in_validation_releases_everything(tmp_path):
    model, handler = counter(), signal.getsignal(signal.SIGTERM)
    before = set(vars(model))
    with pytest.raises(Exception, match=r"(?i)shape"):
        bad = np.ones((1, 3)), ones()[1]
        count(model, [*control(), Resume(tmp_path)], 2, validation_data=bad)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert not (set(vars(model)) - before) & {"make_train_function", "_eval_epoch_iterator"}
    with ThreadPoolExecutor() as pool:
        assert pool.submit(count, counter(), [Resume(tmp_path)], 2).result()["loss"] == [0, -1]


@pytest.mark.parametrize("refusal", ["folder", "monitor", "weights", "optimizer name"])
def test_no_file_is_touched_before_the_checks(refusal, tmp_path):
    count(counter(), [Resume(tmp_path / "run")], 1)
    (tmp_path / "log.csv").write_text("earlier rows")
    model = counter("adam") if refusal == "folder" else counter()
    listed = [keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    if BACKEND == "tensorflow":
        listed.append(keras.callbacks.TensorBoard(tmp_path / "board"))
    if refusal == "weights":
        model.set_weights([np.full((1, 1), np.nan)])
    listed += {
        "folder": [Resume(tmp_path / "run")],
        "monitor": [callbacks.ReduceLROnPlateau()],
        "weights": control(),
        "optimizer name": [callbacks.ExponentialDecay(2.0, optimizer="none")],
    }[refusal]
    with pytest.raises(ValueError):
        count(model, listed, 2)
    assert (tmp_path / "log.csv").read_text() == "earlier rows"
    assert not (tmp_path / "board").exists()


@pytest.mark.parametrize("bare", [False, True])
def test_batch_hooks_of_callbacks_given_to_resume_run_in_step(bare, tmp_path):
    path = str(tmp_path / "{epoch}-{batch}.weights.h5")
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=10)
    model, resume = counter(), Resume(tmp_path / "run", [checkpoint])
    count(model, resume if bare else [resume], 1, steps=30)
    for batch in (10, 20, 30):
        model.load_weights(tmp_path / f"1-{batch}.weights.h5")
        assert w(model) == batch


@pytest.mark.only("jax", "torch", reason="Keras calls no hook on another thread there")
def test_batch_hooks_stay_asynchronous_where_keras_has_them_so(tmp_path):
    threads = set()
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: threads.add(threading.current_thread())
    )
    note.async_safe = True
    count(counter(), [*control(), Resume(tmp_path), note], 1, steps=3)
    assert threads and threading.current_thread() not in threads


def test_one_batches_object_in_two_fits_at_once():
    def train(first, meet=lambda *_, **__: None):
        hooks = keras.callbacks.LambdaCallback(on_train_batch_begin=meet)
        model = models.pop()
        model.fit(data, initial_epoch=first, epochs=first + 3, callbacks=[hooks], verbose=0)
        return model

    data, barrier = kerasx.data.batches(regression(), 8), threading.Barrier(2, timeout=HUNG)
    models = [mlp() for _ in range(4)]
    for model in models:
        model.compile("sgd", "mse")
        model.test_on_batch(*regression())
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train, (0, 5), [lambda *_, **__: barrier.wait()] * 2))
    for model, first in zip(together, (0, 5), strict=True):
        assert_same_weights(model, train(first), 0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("once_it_runs", [False, True])
def test_a_forked_child_can_be_terminated(once_it_runs, tmp_path):
    context = multiprocessing.get_context("fork")
    running = context.Semaphore(0)

    def idle():
        running.release()
        threading.Event().wait()

    def fork(epoch, logs):
        (child := context.Process(target=idle)).start()
        if once_it_runs:
            assert running.acquire(timeout=HUNG)
        child.terminate()
        child.join(HUNG)
        codes.append(child.exitcode)
        child.kill()
        os.kill(os.getpid(), signal.SIGTERM)

    codes = []
    with pytest.raises(SystemExit, match="143"):  # The parent still listens.
        count(counter(), [Resume(tmp_path), keras.callbacks.LambdaCallback(on_epoch_end=fork)], 2)
    assert codes == [-signal.SIGTERM]


@pytest.mark.filterwarnings("ignore:The model does not have any trainable weights")
def test_a_model_with_nothing_to_train_trains_nothing():
    model = counter()
    model.trainable = False
    model.compile(SGD(1.0), downhill)
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
    history = count(model, [callbacks.ExponentialDecay(2.0), Scores([1, 1]), plateau], 2)
    assert (w(model), history["loss"]) == (0, [0, 0])


def test_raw_weights_are_validated_on_a_split():
    model, (x, y) = counter(), ones(4)
    x[3] = 2
    listed = [callbacks.ExponentialMovingAverage(0.5, warmup=False, log_raw=True)]
    history = model.fit(x, y, 1, 1, 0, listed, validation_split=0.25).history
    assert (history["val_loss"], history["val_raw_loss"]) == ([-4.5], [-6])
