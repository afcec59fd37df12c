"""The formulas, against recorded tables and against plain Python in exact arithmetic."""

import json
import math
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from kerasx import schedules as s
from kerasx.schedules.base import evaluate
from tests.helpers import BACKEND, count, counter, w

CASES = json.loads((Path(__file__).parents[1] / "reference" / "schedules.json").read_text())
LAST = 2**31 - 1
stock = keras.optimizers.schedules


def build(case):
    args = {k: build(v) if isinstance(v, dict) else v for k, v in case["args"].items()}
    return getattr(s, case["class"])(**args)


def values(schedule, steps, dtype="int32"):
    # One shape for all, since JAX compiles each operation again for each shape.
    steps = np.asarray(steps, dtype)
    found = ops.convert_to_numpy(schedule(np.resize(steps, (2, 80))))
    assert found.shape == (2, 80)
    return np.resize(found, steps.shape)


def assert_rates(schedule, steps, expected):
    np.testing.assert_allclose(values(schedule, steps), expected, rtol=2e-5, atol=1e-12)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["class"])
def test_reference_table(case):
    for dtype in ("int32", "int64"):
        found = values(build(case), case["steps"], dtype)
        np.testing.assert_allclose(found, case["rates"], rtol=2e-5, atol=1e-6 * max(case["rates"]))


@given(st.integers(1, 2**26), st.integers(1, 4), st.integers(0, LAST))
def test_restarts_fall_on_the_exact_step(first, growth, step):
    start, period = (step - step % first, first) if growth == 1 else (0, first)
    while start + period <= step:
        start, period = start + period, period * growth
    steps = [start, step, min(start + period - 1, LAST)]
    expected = [math.sin(math.pi / 2 * (start + period - t) / period) ** 2 for t in steps]
    np.testing.assert_allclose(
        values(s.CosineWarmRestartsLR(1.0, first, growth), steps), expected, rtol=2e-5
    )


@given(st.integers(1, 1000), st.integers(1, 1000), st.integers(2**24, LAST))
def test_periodic_schedules_keep_their_phase_late(up, down, step):
    place = step % (up + down)
    triangle = place / up if place < up else (up + down - place) / down
    assert_rates(s.CyclicLR(0, 1, up, down), step, triangle)
    cosine = (1 + math.cos(math.pi * (step % (2 * up)) / up)) / 2
    assert_rates(s.CosineAnnealingLR(1, up), step, cosine)
    span = -(-step // up) * up
    assert_rates(s.PolynomialLR(1, up, 0, 0.5, cycle=True), step, ((span - step) / span) ** 0.5)


@pytest.mark.parametrize(
    ("strategy", "shape"),
    [
        ("linear", lambda p: 1 - p),
        ("cos", lambda p: (1 + np.cos(np.pi * p)) / 2),
        ("sqrt", lambda p: 1 - np.sqrt(p)),
    ],
)
def test_warmup_stable_decay(strategy, shape):
    schedule = s.WarmupStableDecay(0.5, 4, 2**25, 10, 0.1, 0.01, strategy)
    assert_rates(schedule, [0, 1, 2, 3, 4, 999], [0.1, 0.2, 0.3, 0.4, 0.5, 0.5])
    into = np.arange(-2, 14)
    assert_rates(schedule, 4 + 2**25 + into, 0.01 + 0.49 * shape(np.clip(into / 10, 0, 1)))


def test_warmup_stable_decay_without_the_first_phases():
    assert_rates(s.WarmupStableDecay(1, 0, 0, 2), range(4), [1, 0.5, 0, 0])


HALVING = s.ExponentialLR(1, 0.5)
WITH_AN_EMPTY_PART = [
    (s.LinearWarmup(HALVING, 0, 0, 9), [1, 0.5, 0.25, 0.125]),
    (s.WarmupStableDecay(1, 2, 0, 0), [0, 0.5, 1, 1]),
    (s.WarmupStableDecay(1, 0, 0, 0), [1, 1, 1, 1]),
    (s.NoamLR(4, 0, 2), [1, 1, 2**-0.5, 3**-0.5]),
    (s.LinearLR(2, 0), [2, 2, 2, 2]),
    (s.PolynomialLR(2, 0), [2, 2, 2, 2]),
    (s.PolynomialLR(2, 0, cycle=True), [2, 2, 2, 2]),
    (s.OneCycleLR(4, 3, 2, phase_pct=1, anneal_strategy="linear"), [2, 3, 4, 4]),
    (s.PiecewiseLR([0, 2, 2], [9, 1, 9, 3]), [1, 1, 3, 3]),
    (s.MultiStepLR(4, [2, 2], 0.5), [4, 4, 1, 1]),
    (s.Sequential([9, 3, 9, HALVING], [0, 2, 2]), [3, 3, 1, 0.5]),
    (s.CyclicLR(0, 3, 0, 3), [3, 2, 1, 3]),
    (s.CyclicLR(0, 3, 3, 0), [0, 1, 2, 0]),
]


@pytest.mark.parametrize(("schedule", "rates"), WITH_AN_EMPTY_PART, ids=lambda x: type(x).__name__)
def test_a_part_of_no_length_means_none(schedule, rates):
    copy = stock.deserialize(json.loads(json.dumps(stock.serialize(schedule))))
    assert_rates(copy, range(4), rates)


def test_parts_of_no_length_in_a_compiled_fit():
    schedules, rates = zip(*WITH_AN_EMPTY_PART, strict=True)
    chain = s.Sequential(schedules, range(4, 4 * len(rates), 4))
    model = counter(keras.optimizers.SGD(chain), jit_compile=BACKEND != "torch")
    count(model, [], 1, 4 * len(rates))
    assert w(model) == pytest.approx(np.sum(rates))


@given(st.integers(4, 300), st.floats(0.26, 0.49), st.booleans())
def test_one_cycle_joins_its_points_and_holds_the_last(total, fraction, three_phase):
    peak = fraction * total - 1
    points = [(0, 0.1), (peak, 1), *[(2 * peak, 0.1)] * three_phase, (total - 1, 0.01)]
    steps = [0, 1, int(peak), int(peak) + 1, int(2 * peak) + 1, total - 1, total, LAST]
    schedule = s.OneCycleLR(1, total, 10, 0.01, fraction, "linear", three_phase)
    assert_rates(schedule, steps, np.interp(steps, *zip(*points, strict=True)))


def test_one_cycle_too_short_to_rise():
    assert_rates(s.OneCycleLR(1, 2, end_learning_rate=0, phase_pct=0.5), range(3), [1, 0, 0])


def test_cyclic_scale_fn():
    by_cycle = s.CyclicLR(0, 1, 2, scale_fn=lambda cycle: 1 / cycle)
    assert_rates(by_cycle, [2, 6, 10], [1, 1 / 2, 1 / 3])
    by_step = s.CyclicLR(0, 1, 2, scale_fn="1 / (1 + step)", scale_mode="iterations")
    assert_rates(by_step, [2, 6, 10], [1 / 3, 1 / 7, 1 / 11])


def test_combinators():
    halving = s.ExponentialLR(1, 0.5)
    assert_rates(s.PerEpoch(halving, 2), range(5), [1, 1, 0.5, 0.5, 0.25])
    assert_rates(s.Shifted(halving, 2), range(2), [0.25, 0.125])
    assert_rates(s.Shifted(halving, -2), range(4), [1, 1, 1, 0.5])
    assert_rates(s.Shifted(s.PiecewiseLR([LAST], [1, 2]), 5), [LAST - 6, LAST], [1, 2])
    assert_rates(s.Sequential([halving, 3, halving], [2, 3]), range(5), [1, 0.5, 3, 1, 0.5])
    assert_rates(s.Product(halving, 3, halving), range(3), [3, 0.75, 0.1875])
    assert_rates(s.Product([halving]), range(2), [1, 0.5])
    assert_rates(s.PiecewiseLR([], [2]), range(2), [2, 2])


@pytest.mark.parametrize(
    "inner",
    [
        stock.CosineDecay(0.0, 6, warmup_target=1.0, warmup_steps=3),
        stock.CosineDecayRestarts(1.0, 3),
        stock.PiecewiseConstantDecay([2, 5], [1.0, 0.5, 0.1]),
        stock.PolynomialDecay(1.0, 4, cycle=True),
    ],
    ids=lambda inner: type(inner).__name__,
)
def test_stock_schedules_inside_every_combinator(inner):
    nested = s.Product(2, s.PerEpoch(s.Shifted(s.Sequential([9, inner], [3]), 1), 2))
    schedule = s.LinearWarmup(nested, 2, 0, 1)
    expected = [0, 0.5, 18, 18, 18, 18] + [2 * float(inner(t // 2)) for t in range(14)]
    assert_rates(schedule, np.arange(20).reshape(4, 5), np.reshape(expected, (4, 5)))
    assert float(schedule(13)) == pytest.approx(expected[13])


def test_a_part_sees_only_steps_of_its_own_stretch():
    class Strict(stock.LearningRateSchedule):
        def __call__(self, step):
            assert 0 <= int(step) < 4
            return 1.0

    for step in (0, 4, 50):
        s.Sequential([1, Strict(), 1], [3, 7])(step)
    s.LinearWarmup(Strict(), 5, 0, 1)(0)


def test_evaluate_a_number():
    np.testing.assert_array_equal(ops.convert_to_numpy(evaluate(2, range(3))), [2.0, 2.0, 2.0])
