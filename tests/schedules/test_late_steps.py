"""Steps past 2**31, against plain Python in exact arithmetic."""

import contextlib
import math

import keras
import numpy as np
import pytest
from keras import ops

from kerasx import callbacks
from kerasx import schedules as s
from kerasx.schedules.base import evaluate
from tests.helpers import BACKEND, count, counter, w

LAST = 2**31 - 1
STEPS = [LAST - 2, LAST, LAST + 1, LAST + 6, 2**32 - 1, 2**32 + 5, 3 * 2**40 + 1]
stock = keras.optimizers.schedules


def wave(t):
    return (1 + math.cos(math.pi * (t % 14) / 7)) / 2


def restarts(t):
    start, period = 0, 3
    while start + period <= t:
        start, period = start + period, 2 * period
    return math.sin(math.pi / 2 * (start + period - t) / period) ** 2


def triangle(t):
    return min(t % 7 / 3, (7 - t % 7) / 4)


WAVE, SLOW = s.CosineAnnealingLR(1, 7), 1 - 1e-12
MIXED = (
    "abs(max(step, 9) % 7 - min(9, -step % 11)) + (step % 5 if step != 5 else 9) + step // 3 % 2"
)
CASES = [
    (WAVE, wave),
    (s.CosineWarmRestartsLR(1, 7), lambda t: wave(t % 7)),
    (s.CosineWarmRestartsLR(1, 3, 2), restarts),
    (s.CyclicLR(0, 1, 3, 4), triangle),
    (s.CyclicLR(0, 1, 3, 4, "exp_range", SLOW), lambda t: triangle(t) * SLOW**t),
    (s.CyclicLR(0, 1, 3, 4, scale_fn="1 / step"), lambda t: triangle(t) / (t // 7 + 1)),
    (s.ExponentialLR(1, SLOW), lambda t: SLOW**t),
    (s.InverseTimeLR(1, 1e-9), lambda t: 1 / (1 + 1e-9 * t)),
    (s.LambdaLR(1e4, lambda t: (t + 5) ** -0.5), lambda t: 1e4 * (t + 5) ** -0.5),
    (s.LambdaLR(1, "step > 2147483652"), lambda t: t > LAST + 5),
    (s.LambdaLR(1, MIXED), lambda t: abs(t % 7 - min(9, -t % 11)) + t % 5 + t // 3 % 2),
    (s.LinearLR(1, 10), lambda t: 1),
    (s.LinearWarmup(WAVE, 3, 0, 1), lambda t: wave(t - 3)),
    (s.MultiStepLR(1, [9, LAST], 0.5), lambda t: 0.5 if t < LAST else 0.25),
    (s.NaturalExpLR(1, 1e-12), lambda t: math.exp(-1e-12 * t)),
    (s.NoamLR(1, 10, 1e4), lambda t: 1e4 * t**-0.5),
    (s.OneCycleLR(1, 100, end_learning_rate=0.5), lambda t: 0.5),
    (s.PerEpoch(WAVE, 3), lambda t: wave(t // 3)),
    (s.PiecewiseLR([9, LAST], [3, 2, 1]), lambda t: 2 if t < LAST else 1),
    (s.PolynomialLR(1, 10, 0.5), lambda t: 0.5),
    (s.PolynomialLR(1e4, 7, 0, 0.5, True), lambda t: 1e4 * (-t % 7 / (t + -t % 7)) ** 0.5),
    (
        s.Product(WAVE, 2, stock.InverseTimeDecay(1.0, 10**9, 1)),
        lambda t: 2 * wave(t) / (1 + t / 1e9),
    ),
    (s.Sequential([5, WAVE, WAVE], [9, LAST]), lambda t: wave(t - (9 if t < LAST else LAST))),
    (s.Shifted(WAVE, -3), lambda t: wave(t - 3)),
    (s.Shifted(WAVE, 3), lambda t: wave(t + 3)),
    (s.Shifted(stock.PiecewiseConstantDecay([9], [2.0, 1.0]), 0), lambda t: 1),
    (
        s.Shifted(stock.CosineDecay(0.0, 9, 0.5, warmup_target=1.0, warmup_steps=9), 0),
        lambda t: 0.5,
    ),
    (s.StepLR(1, 2**29, 0.9999), lambda t: 0.9999 ** (t // 2**29)),
    (s.WarmupDecay(1, total_steps=99, end_lr=0.5), lambda t: 0.5),
    (s.WarmupStableDecay(1, 9, 9, 9, end_lr=0.5), lambda t: 0.5),
]
every = pytest.mark.parametrize(
    ("schedule", "oracle"), CASES, ids=[type(schedule).__name__ for schedule, _ in CASES]
)


def assert_close(found, expected):
    np.testing.assert_allclose(ops.convert_to_numpy(found), expected, rtol=2e-5, atol=1e-7)


def trained_from(step, model, steps, listed=()):
    """The sum of the rates of `steps` steps, with the counter as Keras would have it at `step`."""
    model.optimizer.build(model.trainable_variables)
    iterations = model.optimizer.iterations
    iterations.assign(np.asarray(step).astype(iterations.dtype))
    count(model, list(listed), 1, steps)
    return w(model)


def test_cases_cover_the_package():
    assert {type(schedule).__name__ for schedule, _ in CASES} == {*s.__all__} - {"Schedule"}


@every
def test_values(schedule, oracle):
    assert_close(schedule(STEPS), [oracle(step) for step in STEPS])
    assert ops.dtype(schedule(LAST + 6)) == "float32"
    assert_close(schedule(LAST + 6), oracle(LAST + 6))


def test_any_kind_of_step():
    step = LAST + 6
    kinds = [float(step), np.int64(step), np.uint32(step), np.array([step]), range(step, step + 1)]
    if BACKEND != "jax":
        kinds += [ops.convert_to_tensor(step, "int64")]
        kinds += [keras.Variable(step, dtype="int64", trainable=False)]
    for kind in kinds:
        assert_close(WAVE(kind), wave(step))
    assert_close(evaluate(stock.InverseTimeDecay(1.0, step, 1), step), 0.5)
    assert_close(s.PerEpoch(s.Shifted(WAVE, LAST), 2)([8, 10]), [wave(LAST + 4), wave(LAST + 5)])


def test_an_unsigned_tensor_does_not_start_over():
    assert_close(s.LinearLR(1, 10)(ops.convert_to_tensor(np.uint32(LAST + 6))), 1)


@pytest.mark.parametrize("step", [2**63, 10**400, math.inf, math.nan, "5", None], ids=type)
def test_a_step_that_no_integer_holds_is_refused(step):
    with pytest.raises(ValueError, match=r"`step` must be a number up to 2\*\*62"):
        WAVE([step])


@pytest.mark.parametrize("x64", [False, True] if BACKEND == "jax" else [False])
def test_training_across_the_end_of_int32(x64):
    holds = BACKEND == "jax" and not x64
    # A shift forward would hold from an earlier step.
    cases = [case for case in CASES if not (holds and getattr(case[0], "steps", 0) > 0)]
    total = s.Product([s.Shifted(Plus(schedule), 0) for schedule, _ in cases])
    steps = [min(step, LAST) if holds else step for step in range(LAST - 2, LAST + 8)]
    expected = sum(math.prod(1 + oracle(step) / 4 for _, oracle in cases) for step in steps)
    with pytest.importorskip("jax").enable_x64(True) if x64 else contextlib.nullcontext():
        model = counter(keras.optimizers.SGD(total), jit_compile=BACKEND != "torch")
        assert trained_from(LAST - 2, model, 10) == pytest.approx(expected, rel=1e-4)


class Plus(s.Schedule):
    """A factor near 1, so that one product shows every schedule."""

    def __init__(self, schedule):
        self.schedule = schedule

    def call(self, step):
        return 1 + self.schedule(step) / 4


def test_a_steered_rate_does_not_start_over():
    model = counter(keras.optimizers.SGD(s.Shifted(s.LinearWarmup(2, 100, 0, 1), 5)))
    plateau = callbacks.ReduceLROnPlateau("loss")
    assert trained_from(LAST - 1, model, 4, [plateau]) == pytest.approx(8)
