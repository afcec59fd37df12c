"""What holds for every schedule: calling, compiling, saving and refusing bad arguments."""

import inspect
import json

import keras
import numpy as np
import pytest
from keras import ops

from kerasx import schedules as s

EXAMPLES = [
    s.CosineAnnealingLR(0.5, 5, 0.1),
    s.CosineWarmRestartsLR(0.5, 2, 2),
    s.CyclicLR(0.1, 0.5, 2, 3, "exp_range", 0.9),
    s.ExponentialLR(0.5, 0.9),
    s.InverseTimeLR(0.5, 0.1),
    s.LambdaLR(0.5, lambda step: ops.where(step % 2 == 0, 0.9**step, 1 / (1 + step // 3))),
    s.LinearLR(0.5, 4),
    s.LinearWarmup(keras.optimizers.schedules.CosineDecay(0.5, 6), 3, 0.1, 0.5),
    s.MultiStepLR(0.5, [2, 5]),
    s.NaturalExpLR(0.5, 0.1),
    s.NoamLR(16, 3),
    s.OneCycleLR(0.5, 7, three_phase=True),
    s.PerEpoch(s.ExponentialLR(0.5, 0.5), 3),
    s.PiecewiseLR([2, 5], [0.5, 0.2, 0.1]),
    s.PolynomialLR(0.5, 3, power=0.5, cycle=True),
    s.Product(s.StepLR(0.5, 2), 0.5),
    s.Sequential([0.1, s.ExponentialLR(0.5, 0.5)], [3]),
    s.Shifted(s.ExponentialLR(0.5, 0.5), 2),
    s.StepLR(0.5, 3),
    s.WarmupDecay(0.5, 0.3, total_steps=8, end_lr=0.1),
    s.WarmupStableDecay(0.5, 2, 2, 3, anneal_strategy="sqrt"),
]
every = pytest.mark.parametrize("schedule", EXAMPLES, ids=lambda one: type(one).__name__)


def test_examples_cover_the_package():
    assert [type(schedule).__name__ for schedule in EXAMPLES] == [
        n for n in s.__all__ if n != "Schedule"
    ]


@every
def test_takes_any_kind_of_step(schedule):
    rates = ops.convert_to_numpy(schedule(range(8)))
    assert rates.shape == (8,)
    variable = keras.Variable(5, dtype="int32", trainable=False)
    for step in (5, 5.0, np.int64(5), ops.convert_to_tensor(5), variable):
        rate = schedule(step)
        assert (tuple(rate.shape), ops.dtype(rate)) == ((), "float32")
        assert float(rate) == pytest.approx(rates[5])
    assert 0 <= float(schedule(2**31 - 1)) <= 0.5


@every
def test_ignores_a_narrow_floatx(schedule):
    expected = float(schedule(70_001))
    keras.config.set_floatx("float16")
    try:
        assert float(schedule(70_001)) == pytest.approx(expected)
    finally:
        keras.config.set_floatx("float32")


@every
def test_config_survives_json(schedule):
    config = json.loads(json.dumps(keras.optimizers.schedules.serialize(schedule)))
    copy = keras.optimizers.schedules.deserialize(config)
    assert type(copy) is type(schedule)
    assert ops.all(copy(range(8)) == schedule(range(8)))


@every
def test_every_argument_is_checked(schedule):
    arguments = {name: getattr(schedule, name) for name in schedule.get_config()}
    for name in arguments:
        for bad in ("nonsense", float("nan"), -0.5, [None]):
            with pytest.raises(ValueError, match=name):
                type(schedule)(**{**arguments, name: bad})
        assert f"{name}:" in inspect.getdoc(type(schedule))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.PiecewiseLR([5, 4], [1, 1, 1]), "increasing order"),
        (lambda: s.CyclicLR(0, 1, 0), r"step_size_up \+ step_size_down"),
        (lambda: s.CosineAnnealingLR(0.1, 0), "T_max"),
        (lambda: s.PiecewiseLR([5], [1]), "one more than"),
        (lambda: s.Sequential([1, 2], []), "one fewer than"),
        (lambda: s.Product([]), "at least one"),
        (lambda: s.StepLR(0.1, 2.5), "step_size"),
        (lambda: s.ExponentialLR(0.1, 1.1), "gamma"),
        (lambda: s.CosineAnnealingLR(0.1, 10, eta_min=0.2), "eta_min"),
        (lambda: s.LinearWarmup(0.1, 10, 0.1, 0.0), "end_lr"),
        (lambda: s.OneCycleLR(0.1, 10, phase_pct=0.5, three_phase=True), "phase_pct"),
        (lambda: s.CyclicLR(0.1, 0.01, 10), "max_learning_rate"),
        (lambda: s.PerEpoch(lambda epoch: 0.1, 10), "LearningRateSchedule"),
    ],
)
def test_arguments_that_do_not_fit_together(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_repr_reads_as_the_call():
    schedule = s.PerEpoch(s.StepLR(0.5, 3), 10)
    assert repr(schedule) == (
        "PerEpoch(schedule=StepLR(learning_rate=0.5, step_size=3), steps_per_epoch=10)"
    )


def test_all_of_them_in_a_compiled_fit_across_a_save(tmp_path):
    # The gradient is -1, so the weight is the sum of the rates. Each schedule gets 8 steps.
    chain = s.Sequential(EXAMPLES, range(8, 8 * len(EXAMPLES), 8))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    xla = keras.backend.backend() != "torch"
    model.compile(keras.optimizers.SGD(chain), "mae", jit_compile=xla)
    steps = 4 * len(EXAMPLES)
    x, y = np.ones((steps, 1)), np.full((steps, 1), 1e3)
    model.fit(x, y, batch_size=1, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.fit(x, y, batch_size=1, verbose=0)
    expected = sum(float(ops.sum(schedule(range(8)))) for schedule in EXAMPLES)
    assert model.get_weights()[0].item() == pytest.approx(expected, rel=1e-5)
