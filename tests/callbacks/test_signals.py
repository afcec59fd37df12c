"""Signals as schedulers send them: to every process of the job, at any moment."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading

import keras
import pytest

import kerasx
from kerasx import callbacks
from kerasx.callbacks import Resume
from tests import signalled
from tests.helpers import (
    BACKEND,
    HUNG,
    OLD_KERAS,
    Terminate,
    count,
    counter,
    mlp,
    outcome,
    regression,
    w,
)


def newest(folder):
    return max(path.stem for path in folder.glob("epoch-*"))


CASES = {
    "processes": ("processes", "training"),
    "processes, validating": ("processes", "validation"),
    "DataLoader with workers": ("DataLoader with workers", "training"),
    "DataLoader with workers, validating": ("DataLoader with workers", "validation"),
    "DataLoader": ("DataLoader", "training"),
    "noisy PyDataset": ("noisy PyDataset", "training"),
    "tf.data, 3 steps": ("tf.data", "training", 3),
    "Grain, kerasx.Model": ("Grain", "training", 1, kerasx.Model),
}


@pytest.mark.compiled("processes", "processes, validating", "noisy PyDataset", "tf.data, 3 steps")
@pytest.mark.parametrize("name", CASES)
def test_a_job_that_waits_for_its_data_saves_its_last_step(name, tmp_path):
    kind, stalls, *more = CASES[name]
    signalled.skip_if_impossible(kind)
    if OLD_KERAS and more:
        pytest.skip("needs a newer Keras")
    number = signal.SIGUSR1 if kind == "DataLoader with workers" else signal.SIGTERM
    with signalled.job(tmp_path / "result", signalled.train, tmp_path, *CASES[name]) as job:
        signalled.wait_until((tmp_path / "stalled").exists, job)
        # Seven batches of the second epoch can be read, of which calls of three steps take six.
        last = 24 if stalls == "validation" else 18 if more == [3] else 19
        signalled.wait_until(lambda: (tmp_path / "steps").read_text() == str(last), job)
        os.killpg(job.pid, number)
        job.join(HUNG)
        assert job.exitcode == 143
    assert newest(tmp_path / "run") == f"epoch-000001-step-{last - 12:06d}"
    for resume, result in (True, tmp_path / "resumed"), (False, tmp_path / "whole"):
        arguments = tmp_path, kind, None, *(more or [1]), *[keras.Model] * (len(more) < 2), resume
        with signalled.job(result, signalled.train, *arguments) as job:
            job.join(HUNG)
    assert json.loads((tmp_path / "resumed").read_text()) == json.loads(result.read_text())


class InValidation(keras.callbacks.Callback):
    """Signals in the validation of one epoch, and holds other weights during each."""

    def __init__(self, epoch=None):
        super().__init__()
        self.signals_in, self.batches = epoch, 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_test_begin(self, logs=None):
        self.kept, self.batches = self.model.get_weights(), 0
        self.model.set_weights([0.5 * array for array in self.kept])

    def on_test_batch_end(self, batch, logs=None):
        self.batches += 1
        if self.epoch == self.signals_in and batch == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_test_end(self, logs=None):
        self.model.set_weights(self.kept)


@pytest.mark.compiled("True")
@pytest.mark.parametrize("background", [True, False])
def test_validation_is_cut_short_and_repeated(background, tmp_path):
    def train(hook, *listed):
        keras.utils.set_random_seed(0)
        model = mlp(middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)])
        model.compile("adam", "mse", metrics=["mae"])
        listed = [*listed, hook, callbacks.ExponentialMovingAverage(), callbacks.Rollback(3)]
        model.fit(*regression(40), 8, 3, 0, listed, validation_data=regression(80, seed=1))
        return outcome(model)

    resume = lambda: Resume(tmp_path, every_epochs=5, background=background)  # noqa: E731
    for epoch in (1, 1, 2):
        with pytest.raises(SystemExit, match="143"):
            train(hook := InValidation(epoch), resume())
        assert (hook.batches, newest(tmp_path)) == (2, f"epoch-{epoch:06d}-step-000005")
    assert train(InValidation(), resume()) == train(InValidation())


def test_a_run_that_was_stopping_stops_after_its_validation(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

        def on_test_begin(self, logs=None):
            if not any(tmp_path.glob("epoch-*")):
                os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        count(counter(), [Stop(), Resume(tmp_path)], 3, 5, validate=True)
    history = count(model := counter(), [Stop(), Resume(tmp_path)], 3, 5, validate=True)
    assert (w(model), history["val_loss"]) == (2, [-2])


def test_a_signal_does_not_excuse_a_checkpoint_that_failed(tmp_path):
    def spoil(logs):
        (tmp_path / ".partial-epoch-000000-step-000002.zip").mkdir()
        os.kill(os.getpid(), signal.SIGTERM)

    spoiling = keras.callbacks.LambdaCallback(on_test_begin=spoil)
    with pytest.raises(OSError, match="Could not write"):
        count(counter(), [spoiling, Resume(tmp_path)], 1, 2, validate=True)


def test_a_waiting_script_gets_system_exit_and_keeps_its_handlers(tmp_path):
    if BACKEND == "tensorflow":
        pytest.skip("TensorFlow waits where no exception can be raised")
    x, y = regression(4, 1, 1)

    def batches():
        yield from [(x, y)] * 5
        os.kill(os.getpid(), signal.SIGUSR1)
        threading.Event().wait(HUNG)

    noted, (reader, writer) = [], socket.socketpair()
    writer.setblocking(False)
    before = signal.signal(signal.SIGUSR1, handler := lambda number, frame: noted.append(number))
    former = signal.set_wakeup_fd(writer.fileno())  # As an event loop does.
    try:
        with pytest.raises(SystemExit, match="143"):
            counter().fit(batches(), callbacks=[Resume(tmp_path)], shuffle=False, verbose=0)
    finally:
        found = signal.signal(signal.SIGUSR1, before), signal.set_wakeup_fd(former)
    assert found == (handler, writer.fileno())
    assert noted == [signal.SIGUSR1] == list(reader.recv(1))
    assert newest(tmp_path) == "epoch-000000-step-000005"


@pytest.mark.only("torch", reason="torch and TensorFlow are not loaded into one process")
def test_a_worker_that_dies_alone_is_an_error_that_tells_how(tmp_path):
    import torch

    def collate(examples):
        if (tmp_path / "armed").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.utils.data.default_collate(examples)

    loader = torch.utils.data.DataLoader(signalled.Rows(), 4, num_workers=1, collate_fn=collate)
    (model := mlp()).compile("sgd", "mse")
    with pytest.raises(RuntimeError, match="killed by signal: Killed"):
        model.fit(loader, epochs=2, callbacks=[signalled.Telling(tmp_path), Resume(tmp_path)])


def test_a_fit_that_cannot_get_signals_says_so(tmp_path):
    thread = threading.Thread(target=count, args=(counter(), [Resume(tmp_path)], 1))
    with pytest.warns(UserWarning, match="main thread gets signals"):
        thread.start()
        thread.join(HUNG)
    assert newest(tmp_path) == "epoch-000001"


def test_a_slow_callback_finishes_its_file_while_the_run_is_saved(tmp_path):
    def write(epoch, logs):
        os.kill(os.getpid(), signal.SIGTERM)
        for _ in range(50 * HUNG):
            if any(tmp_path.glob("epoch-*")):
                break
            threading.Event().wait(0.02)
        threading.Event().wait(0.5)  # In which an interruption would come.
        (tmp_path / "whole").touch()

    writing = keras.callbacks.LambdaCallback(on_epoch_end=write)
    with pytest.raises(SystemExit, match="143"):
        count(counter(), [writing, Resume(tmp_path)], 2, 3, validate=True)
    assert (tmp_path / "whole").exists() and newest(tmp_path) == "epoch-000000-step-000003"


def test_a_signal_while_fit_cleans_up_still_ends_the_script(tmp_path):
    class Late(callbacks.Callback):
        def on_train_end(self, logs=None):
            self._run.cleanup.callback(os.kill, os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        count(counter(), [Late(), Resume(tmp_path)], 1)
    assert newest(tmp_path) == "epoch-000001"


def test_a_users_handler_exits_after_the_checkpoint(tmp_path):
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(7))
    try:
        with pytest.raises(SystemExit, match="7"):
            count(counter(), [Terminate(2), Resume(tmp_path)], 1, 5)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert newest(tmp_path) == "epoch-000000-step-000002"


@pytest.mark.only("torch", reason="it needs a process that really exits, which starts slowly")
def test_a_script_exits_although_a_thread_of_its_loader_is_stuck(tmp_path):
    if OLD_KERAS:
        pytest.skip("Keras reads Grain only since 3.11")
    signalled.skip_if_impossible("Grain")
    script = "import sys, tests.signalled as s; s.train(sys.argv[1], 'Grain', 'training')"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as process:
        try:
            while not (tmp_path / "stalled").exists():
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.05)
            process.terminate()
            assert process.wait(HUNG) == 143
        finally:
            process.kill()
    assert newest(tmp_path / "run").startswith("epoch-000001-step-")


@pytest.mark.only("torch", reason="torch and TensorFlow are not loaded into one process")
def test_a_worker_that_dies_late_of_the_signal_does_not_replace_the_exit(tmp_path):
    import torch

    loader = torch.utils.data.DataLoader(signalled.Rows(), 4, num_workers=1)
    (model := mlp()).compile("sgd", "mse")
    with pytest.raises(SystemExit, match="143"):
        model.fit(loader, callbacks=[Terminate(2), Resume(tmp_path)], verbose=0)
    batches = iter(loader)
    next(batches)
    (worker,) = batches._workers
    worker.kill()
    worker.join()  # torch's own handler of SIGCHLD would raise here.
    assert worker.exitcode == -signal.SIGKILL
