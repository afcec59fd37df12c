"""Functions and formulas as schedules."""

import json
import math

import keras
import numpy as np
import pytest
from keras import ops

from kerasx.schedules import LambdaLR
from tests.helpers import BACKEND, count, counter, w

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
        ("1 if step < 3  # at first\n\telse \\\n 2\r\n", lambda t: 1 if t < 3 else 2),
        ("100 // step + 100 % step if step else 1", lambda t: 100 // t + 100 % t if t else 1),
        (lambda t: 100 // (t + 1) + 9 % (t - 5) + 5, None),
        (" max(0.1, cos(pi * step / 30))", lambda t: max(0.1, math.cos(math.pi * t / 30))),
    ],
)
def test_equals_plain_python_after_reloading(function, oracle):
    expected = [2 * (oracle or function)(step) for step in STEPS]
    np.testing.assert_allclose(reloaded(LambdaLR(2, function))(STEPS), expected, rtol=1e-5)


def test_is_kept_as_readable_text():
    schedule = LambdaLR(0.1, lambda t: ops.minimum(1, (t + 1) / 100))
    assert repr(schedule) == "LambdaLR(learning_rate=0.1, lr_lambda='min(1, (step + 1) / 100)')"


@pytest.mark.parametrize("dividend", ["6", "6.0", "-6", "0"])
@pytest.mark.parametrize("operator", ["//", "%"])
def test_a_later_divisor_of_zero_gives_what_floats_do(dividend, operator):
    schedule = LambdaLR(1, f"9 + {dividend} {operator} (step - 4)")
    with np.errstate(all="ignore"):
        expected = 9 + (np.mod if operator == "%" else np.floor_divide)(
            float(dividend), np.arange(-4.0, 4)
        )
    np.testing.assert_array_equal(ops.convert_to_numpy(schedule(range(8))), expected)


def test_a_divisor_of_zero_in_a_compiled_fit():
    schedule = LambdaLR(1, "min(9, 6 // step) + (5 % step if step > 0 else 0)")
    model = counter(keras.optimizers.SGD(schedule), jit_compile=BACKEND != "torch")
    count(model, [], 1, 5)
    assert w(model) == 9 + sum(6 // t + 5 % t for t in range(1, 5))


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
        ("1 + 100 // step", "gives inf for 0"),
        (lambda t: 1 + 100 // t, "gives inf for 0"),
        ("5 % (step - 1) + 5", "gives nan for 1"),
        ("1 if step < 9 else step // (1 - 1)", "`1 - 1` is always 0"),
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
