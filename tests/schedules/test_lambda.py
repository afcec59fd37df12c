"""Functions and formulas as schedules."""

import json
import math

import keras
import numpy as np
import pytest
from keras import ops

from kerasx.schedules import LambdaLR

STEPS = [0, 1, 2, 3, 7, 10, 11, 50]


def reloaded(schedule):
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(schedule)))
    return keras.saving.deserialize_keras_object(config)


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (lambda t: 0.95**t, None),
        (lambda t: 1, None),
        (lambda t: t, None),
        (lambda t: (t + 1) ** -0.5, None),
        (lambda t: 0.5 ** (t // 10) * (2 - t % 2) / np.float64(3), None),
        (lambda t: abs(-t + 5) + (-1) ** t + 1, None),
        (lambda t: (t % 2 == 0) * 0.5 + (t != 3) + ((t > 1) & (t <= 10)), None),
        (lambda t: 0.9 ** ops.cast(t, "float32"), lambda t: 0.9**t),
        (lambda t: ops.cast(t / 4, "int32"), lambda t: t // 4),
        (lambda t: ops.minimum(1.0, t / 10), lambda t: min(1, t / 10)),
        (lambda t: ops.clip(1 - t / 10, 0.2, 0.9), lambda t: min(max(1 - t / 10, 0.2), 0.9)),
        (lambda t: ops.where(ops.floor(t / 4) == 0, 1, 1 / t), lambda t: 1 if t < 4 else 1 / t),
        (lambda t: ops.exp(-t / 9) * ops.sqrt(4.0), lambda t: 2 * math.exp(-t / 9)),
        ("1 if step < 3 or step == 10 else 1 / step", lambda t: 1 if t < 3 or t == 10 else 1 / t),
        (" max(0.1, cos(pi * step / 30))", lambda t: max(0.1, math.cos(math.pi * t / 30))),
    ],
)
def test_equals_plain_python_after_reloading(function, oracle):
    expected = [2 * (oracle or function)(step) for step in STEPS]
    np.testing.assert_allclose(reloaded(LambdaLR(2, function))(STEPS), expected, rtol=1e-5)


def test_is_kept_as_readable_text():
    schedule = LambdaLR(0.1, lambda t: ops.minimum(1, (t + 1) / 100))
    assert repr(schedule) == "LambdaLR(learning_rate=0.1, lr_lambda='min(1, (step + 1) / 100)')"


def test_is_accurate_late():
    assert float(LambdaLR(1, lambda t: 0.999997**t)(10**6)) == pytest.approx(0.999997**1e6, 1e-5)
    edge = 2**24 + 1
    np.testing.assert_array_equal(LambdaLR(1, lambda t: t >= edge)([edge - 1, edge]), [0, 1])
    assert float(LambdaLR(1, lambda t: t * t)(10**6)) == pytest.approx(1e12)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: 1.0 if t < 10 else 0.1,
        lambda t: 1.0 if t == 0 else t**-0.5,
        lambda t: min(1, t / 10),
        lambda t: math.exp(-t),
        lambda t: np.exp(-t),
        lambda t: [1.0, 0.5][t],
        lambda: 1.0,
    ],
)
def test_untraceable_function_is_refused(function):
    with pytest.raises(ValueError, match="`lr_lambda` cannot be traced"):
        LambdaLR(0.1, function)
    assert keras.KerasTensor(()) not in [0]


def test_other_operations_need_a_registered_function():
    def soft(step):
        return ops.sigmoid(step - 3)

    with pytest.raises(ValueError, match=r"no operation Sigmoid.*register_keras_serializable"):
        LambdaLR(1, soft)
    keras.saving.register_keras_serializable("test_lambda")(soft)
    expected = [1 / (1 + math.exp(3 - step)) for step in STEPS]
    np.testing.assert_allclose(reloaded(LambdaLR(1, soft))(STEPS), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t**-0.5, "gives inf for 0"),
        (lambda t: -t, "gives -1.0 for 1"),
        (lambda t: None, "not None"),
        ("0.9 ** epoch", "`epoch` is not `step`"),
        ("step.real", "`step.real` is not"),
        ("print(step)", "is not `step`"),
        ("min(step)", "takes 2 arguments"),
        ("0.9 **", "cannot be read"),
        ("9" * 400, "cannot be read"),
        ("-" * 100 + "1", "nests more than"),
        ("1 + " * 1000 + "1", "longer than"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_formula_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        LambdaLR(0.1, function)
