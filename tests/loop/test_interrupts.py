"""Ctrl-C at the worst moments leaves a model that can be saved and trained."""

import signal

import keras
import pytest

import kerasx
from kerasx import callbacks
from tests.helpers import count, counter, ones, w


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_after_call(model, kind, number):
    """Sends SIGINT when the compiled function has just returned, for the `number`th time."""
    make, calls = getattr(model, f"make_{kind}_function"), []

    def make_function(force=False):
        if getattr(model, f"{kind}_function") is not None:
            return
        make()
        inner = getattr(model, f"{kind}_function")

        def function(*args):
            calls.append(result := inner(*args))
            if len(calls) == number:
                signal.raise_signal(signal.SIGINT)
            return result

        setattr(model, f"{kind}_function", function)

    setattr(model, f"make_{kind}_function", make_function)
    return calls


@pytest.mark.parametrize("kind", ["train", "test"])
@pytest.mark.parametrize("ours", ["average", "schedule"])
def test_between_a_call_and_the_storing_of_its_results(ours, kind, tmp_path):
    rate = kerasx.schedules.ExponentialLR(1.0, 1.0) if ours == "schedule" else 1.0
    model, handler = counter(keras.optimizers.SGD(rate)), signal.getsignal(signal.SIGINT)
    listed = [callbacks.PolyakAveraging()] * (ours == "average")
    calls = interrupt_after_call(model, kind, 2)
    with pytest.raises(KeyboardInterrupt):
        count(model, listed, 1, 3, validation_data=ones(5))
    assert (len(calls), signal.getsignal(signal.SIGINT)) == (2, handler)
    left = 3 if (ours, kind) == ("schedule", "test") else 2  # Or the average that was validated.
    model.save(tmp_path / "model.keras")
    assert w(keras.saving.load_model(tmp_path / "model.keras")) == left
    count(model, [], 1)
    assert w(model) == left + 1


def test_a_second_ctrl_c_does_not_wait():
    model, reached = counter(keras.optimizers.SGD(kerasx.schedules.ExponentialLR(1.0, 1.0))), []

    def function(*args):
        for press in range(3):
            reached.append(press)
            signal.raise_signal(signal.SIGINT)

    model.train_function = function
    with pytest.raises(KeyboardInterrupt):
        count(model, [], 1)
    assert reached == [0, 1]


@pytest.mark.parametrize("where", ["validation", "predict"])
def test_an_error_in_the_first_batch_of_another_loop_loses_no_weight(where):
    model, (x, y) = counter(), ones()
    bad = x.repeat(3, axis=1)
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.predict(bad, verbose=0))
    data = bad if where == "validation" else x
    with pytest.raises(Exception, match=r"(?i)shape"):
        count(model, [callbacks.ExponentialDecay(1.0), look], 1, 3, validation_data=(data, y))
    count(model, [], 1)
    assert w(model) == 4


def test_ctrl_c_does_not_wait_for_a_whole_prediction():
    model = counter()
    calls = interrupt_after_call(model, "predict", 2)
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.predict(ones(9)[0], 1, verbose=0)
    )
    with pytest.raises(KeyboardInterrupt):
        count(model, [callbacks.ExponentialDecay(1.0), look], 1)
    assert (len(calls), w(look.model)) == (2, 1)
