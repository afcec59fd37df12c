"""Precision and counters after very many steps."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks
from kerasx.optimizers import Averaged, Lookahead
from kerasx.step import average
from tests.helpers import BACKEND, Trail, count, counter, ones, values, w


def aged(samples, weighting=average.uniform, value=1.0):
    """A weight, and its average as the first release held it after so many samples."""
    weight = keras.Variable([value, 0.1])
    held = average.Average([weight], weighting)
    held.active.assign(1)
    held.steps.assign(samples)
    held.variables[2].assign([value, 0.1])
    return weight, held


def shown(weight, held):
    with held.showing(True):
        return values([weight])[0]


@settings(max_examples=25 if BACKEND == "torch" else 4)
@given(st.integers(1, 2**31 - 1), st.floats(-3, 3), st.integers(1, 300))
def test_a_mean_takes_in_every_sample_however_old_it_is(samples, value, more):
    weight, held = aged(samples - min(samples - 1, more))
    before = int(values([held.steps])[0])
    weight.assign([value, 0.1])
    for _ in range(more):
        held.update()
    mean, constant = shown(weight, held)
    assert mean == pytest.approx((before + more * value) / (before + more), abs=4e-6)
    assert constant == np.float32(0.1)


@pytest.mark.parametrize("wrapper", [False, True])
def test_a_mean_keeps_moving(wrapper):
    """After 200,000 steps at 1, each step at 1.01 moves it by less than float32's last bit."""
    optimizer, polyak = Averaged(SGD(0.0)) if wrapper else SGD(0.0), callbacks.PolyakAveraging()
    model, steps = counter(optimizer, steps_per_execution=4), 1024

    def age(epoch, logs):
        if epoch == 1:
            (optimizer if wrapper else polyak)._average.steps.assign(200_000)

    def move(batch, logs):
        if batch < 4 and model.history.epoch:
            listed[0].model.set_weights([np.full((1, 1), 1.01)])

    model.set_weights([np.ones((1, 1))])
    listed = [keras.callbacks.LambdaCallback(age, on_train_batch_end=move)]
    count(model, listed + [polyak] * (not wrapper), 2, steps=steps // 2)
    assert w(model) == pytest.approx(1 + 0.01 * (steps // 2 - 4) / (200_000 + steps), abs=2e-7)


@pytest.mark.only("tensorflow", "jax", reason="ten million steps need a compiled loop")
@pytest.mark.parametrize("kind", ["polyak", "ema"])
def test_ten_million_steps(kind):
    from benchmarks.precision import largest_error

    assert largest_error(kind, 10**7) < 1e-5


def at_step(model, step):
    model.optimizer.build(model.trainable_variables)
    optimizer = model.optimizer
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    optimizer.iterations.assign(step)
    return model


@pytest.mark.filterwarnings("ignore:The step counter")
@pytest.mark.parametrize(
    ("optimizer", "listed", "expected"),
    [
        (lambda: SGD(1.0), lambda: [callbacks.PolyakAveraging()], 3.5),
        (lambda: Averaged(SGD(1.0), start_step=9), list, 3.5),
        (lambda: Lookahead(SGD(1.0), 3), list, 3),
        (lambda: SGD(1.0), lambda: [callbacks.LinearDecay(0, 9, 0.5)], 3),
        (lambda: SGD(1.0), lambda: [callbacks.AnnealedLearningRate(2**30)], 3),
        (lambda: SGD(1.0), lambda: [callbacks.ExponentialDecay(2 ** (2.0**-31))], 3),
        (lambda: SGD(kerasx.schedules.PiecewiseLR([9], [1.0, 0.5])), list, 3),
    ],
)
def test_steps_go_on_past_2_to_the_31(optimizer, listed, expected):
    count(model := at_step(counter(optimizer()), 2**31 - 3), listed(), 2, steps=3)
    assert w(model) == pytest.approx(expected, rel=1e-5)


@pytest.mark.only("jax", "torch", reason="TensorFlow counts in 64 bits")
def test_a_counter_that_wraps_around_is_pointed_out():
    with pytest.warns(UserWarning, match=r"passed 2\*\*31"):
        count(at_step(counter(), 2**31 - 1), [callbacks.TerminateOnNonFinite()], 1)


@pytest.mark.parametrize(
    ("cls", "listed"), [(keras.Model, [callbacks.TerminateOnNonFinite()]), (kerasx.Model, [])]
)
def test_gradients_that_were_never_applied_are_pointed_out(cls, listed, recwarn):
    model = counter(SGD(1.0, gradient_accumulation_steps=4), cls)
    with pytest.warns(UserWarning, match="applied nothing.*gradient_accumulation_steps=4"):
        count(model, listed, 3)
    model.fit(*ones(2), 1, callbacks=[*listed, trail := Trail()], verbose=0)
    assert trail.epochs == [1]
    assert not [warning for warning in recwarn if "applied nothing" in str(warning.message)]
