"""Planted faults. Each is in the third of four batches, unless it is in all."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD, Adam

import kerasx
from kerasx.callbacks import Diagnose
from tests.helpers import seeded, values

NAN, INF = np.nan, np.inf
FAULTS = {}


@dataclasses.dataclass
class Fault:
    model: keras.Model
    data: tuple
    stage: str
    layer: str | None
    rows: list[int]
    step: int = 2


def planted(make):
    FAULTS[make.__name__] = make
    return make


def data(x=None, y=None):
    """Positive inputs and targets, with the given values in rows of the third batch."""
    generator = np.random.default_rng(0)
    arrays = [generator.uniform(0.5, 1.5, (16, size)).astype("float32") for size in (3, 2)]
    for array, changes in zip(arrays, (x, y), strict=True):
        for row, value in (changes or {}).items():
            array[8 + row] = value
    return tuple(arrays)


def dense(name="hidden", **more):
    return layers.Dense(3, name=name, **more)


def net(*middle, loss="mse", optimizer=None, last=(), **how):
    head = layers.Dense(2, name="head")
    model = seeded(keras.Sequential([keras.Input((3,)), *middle, head, *last], name="net"), 0)
    model.compile(optimizer or Adam(0.001), loss, **how)
    return model


def apply(function, name):
    return layers.Lambda(function, name=name)


def masked_mse(y, output):
    is_known = ops.logical_not(ops.isnan(y))
    return ops.mean(ops.where(is_known, ops.where(is_known, y, 0.0) - output, 0.0) ** 2, -1)


def impute(x):
    return ops.where(ops.isnan(x), 1.0, x)


def without_last_class(x):
    return ops.where(ops.arange(3) < 2, x, -INF)


@planted
def nan_in_x():
    model = net(dense(), layers.BatchNormalization(), layers.Dropout(0.3), steps_per_execution=4)
    return Fault(model, data(x={1: NAN, 3: NAN}), "input", None, [1, 3])


@planted
def infinity_in_x():
    return Fault(net(apply(ops.exp, "exp")), data(x={0: INF}), "input", None, [0])


@planted
def nan_in_y():
    return Fault(net(dense()), data(y={2: NAN}), "input", None, [2])


@planted
def nan_in_x_and_y():
    return Fault(net(dense()), data(x={0: NAN}, y={2: -INF}), "input", None, [0, 2])


@planted
def nan_in_sample_weight():
    weights = np.where(np.arange(16) == 11, NAN, 1).astype("float32")
    return Fault(net(dense()), (*data(), weights), "input", None, [3])


@planted
def infinity_in_one_of_several_targets():
    inputs = {name: keras.Input((3,), name=name) for name in ("a", "b")}
    h = dense()(inputs["a"] + inputs["b"])
    model = keras.Model(inputs, {name: layers.Dense(2, name=name)(h) for name in ("c", "d")})
    model.compile("sgd", {"c": "mse", "d": "mae"})
    (x, y), bad = data(), data(y={1: INF})[1]
    return Fault(model, ({"a": x, "b": x}, {"c": y, "d": bad}), "input", None, [1])


@planted
def infinity_among_masked_targets():
    return Fault(net(loss=masked_mse), data(y={0: NAN, 2: INF, 3: NAN}), "input", None, [2])


@planted
def infinity_among_masked_targets_of_a_scalar_loss():
    model = net(loss=lambda y, output: ops.mean(masked_mse(y, output)))
    return Fault(model, data(y={0: NAN, 2: INF, 3: NAN}), "input", None, [2])


@planted
def logarithm_of_zero():
    return Fault(net(apply(ops.log, "log"), dense()), data(x={1: 0}), "layer", "log", [1])


@planted
def root_in_a_nested_model():
    inner = keras.Sequential([keras.Input((3,)), apply(ops.sqrt, "root"), dense()], name="inner")
    return Fault(net(inner, dense("after")), data(x={2: -1}), "layer", "root", [2])


@planted
def overflow_of_exp():
    model = net(apply(ops.exp, "exp"), dense())
    return Fault(model, data(x={0: 100, 1: 80}), "layer", "exp", [0])


@planted
def overflow_in_a_chain_of_huge_weights():
    model = net(dense("first"), dense("second"))
    for weight in model.weights[::2]:
        weight.assign(np.full(weight.shape, 1e25, "float32"))
    return Fault(model, data(), "layer", "second", [0, 1, 2, 3], step=0)


@planted
def overflow_of_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(SGD(0.001), initial_scale=4.0)
    model = net(apply(ops.square, "square"), dense(), optimizer=optimizer)
    return Fault(model, data(x={3: 300}), "layer", "square", [3])


@planted
def operation_in_a_graph():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, layers.Dense(2)(ops.log(inputs)))
    model.compile("sgd", "mse")
    return Fault(model, data(x={3: -1}), "layer", model.operations[1].name, [3])


class Dividing(keras.Model):
    def __init__(self):
        super().__init__(name="dividing")
        self.head = layers.Dense(2, name="head")

    def call(self, x):
        return self.head(x / ops.sum(x, -1, keepdims=True))


@planted
def code_between_layers():
    (model := Dividing()).compile("adam", "mse")
    model(data()[0])
    return Fault(model, data(x={1: 0}), "layer", "dividing", [1])


@planted
def layer_after_imputed_inputs():
    model = net(apply(impute, "impute"), apply(ops.log, "log"))
    return Fault(model, data(x={0: NAN, 2: -1}), "layer", "log", [2])


@planted
def layer_that_also_imputes():
    model = net(apply(lambda x: ops.log(impute(x)), "both"))
    return Fault(model, data(x={0: NAN, 2: -1}), "layer", "both", [2])


@planted
def layer_after_masked_logits():
    attention = [apply(without_last_class, "mask"), layers.Softmax()]
    model = net(*attention, apply(lambda x: 1 / (x - 0.5), "inverse"))
    return Fault(model, data(x={1: 1}), "layer", "inverse", [1])


@planted
def overflow_inside_attention():
    inputs = keras.Input((3,))
    h = layers.Reshape((3, 1))(inputs)
    h = layers.MultiHeadAttention(1, 2, kernel_initializer="ones", name="attention")(h, h)
    model = keras.Model(inputs, layers.Dense(2)(layers.Flatten()(h)))
    model.compile("sgd", "mse")
    return Fault(model, data(x={2: 1e20}), "layer", "attention", [2])


@planted
def layer_after_many_masks():
    masks = [x for i in range(20) for x in (apply(without_last_class, f"m{i}"), layers.Softmax())]
    model = net(*masks, apply(ops.log, "log"))
    return Fault(model, data(), "layer", "log", [0, 1, 2, 3], step=0)


@planted
def activity_regularizer():
    model = net(dense(activity_regularizer="l2"), layers.Activation("tanh"))
    return Fault(model, data(x={0: 1e25}), "loss", "hidden", [])


@planted
def logarithm_in_the_loss():
    model = net(loss=lambda y, output: ops.mean((ops.log(y) - output) ** 2, -1))
    return Fault(model, data(y={3: 0}), "loss", None, [3])


@planted
def overflow_in_the_loss():
    return Fault(net(dense()), data(y={1: 1e25}), "loss", None, [1])


@planted
def loss_beside_masked_targets():
    model = net(loss=lambda y, output: masked_mse(y, output) + ops.log(impute(y))[:, 0])
    return Fault(model, data(y={0: NAN, 1: -1}), "loss", None, [1])


@planted
def infinite_loss_with_a_finite_gradient():
    model = net(loss=lambda y, output: ops.mean(output**2 + 1 / y, -1))
    return Fault(model, data(y={2: 0}), "loss", None, [2])


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(ops.log(x)))
        return x


@planted
def added_loss():
    return Fault(net(Penalty(name="penalty")), data(x={0: -1}), "loss", "penalty", [])


@planted
def regularizer():
    model = net(dense(bias_regularizer=lambda bias: ops.sum(ops.log(bias))))
    return Fault(model, data(), "loss", "hidden", [], step=0)


@planted
def gradient_of_a_norm():
    norm = apply(lambda x: ops.sqrt(ops.sum(x * x, -1, keepdims=True)), "norm")
    return Fault(net(dense(use_bias=False), norm), data(x={2: 0}), "gradient", "norm", [2])


@planted
def gradient_behind_a_where():
    safe = apply(lambda x: ops.where(ops.abs(x) > 0, ops.log(ops.abs(x)), 0.0), "safe_log")
    model = net(dense(use_bias=False), safe, loss=masked_mse)
    return Fault(model, data(x={1: 0}, y={0: NAN}), "gradient", "safe_log", [1])


@planted
def gradient_of_the_loss():
    model = net(loss=lambda y, output: ops.sqrt(ops.sum((y * output) ** 2, -1)))
    return Fault(model, data(y={3: 0}), "gradient", "head", [3])


@planted
def gradient_of_a_regularizer():
    model = net(dense(bias_regularizer=lambda bias: ops.sqrt(ops.sum(bias * bias))))
    return Fault(model, data(), "gradient", "hidden", [], step=0)


@planted
def gradient_under_a_loss_scale():
    fault = gradient_of_a_norm()
    fault.model.compile(keras.optimizers.LossScaleOptimizer(Adam()), "mse")
    return fault


@planted
def gradient_that_is_clipped():
    def steep(y, output):
        return ops.sum(ops.sqrt(y + (output - ops.stop_gradient(output))), -1)

    model = net(loss=steep, optimizer=SGD(clipvalue=1.0))
    return Fault(model, data(y={1: 0}), "gradient", "head", [1])


@planted
def infinity_that_only_the_gradient_meets():
    model = net(dense(kernel_constraint="non_neg"), apply(ops.exp, "exp"), apply(ops.tanh, "tanh"))
    return Fault(model, data(x={0: 1e4}), "layer", "exp", [0])


class Pole(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01 / (2 - ops.cast(step, "float32"))


@planted
def infinite_learning_rate():
    return Fault(net(dense(), optimizer=SGD(Pole())), data(), "update", "hidden", [])


@planted
def adam_without_epsilon():
    x, y = data()
    x[:, 0] = 0
    return Fault(net(dense(), optimizer=Adam(epsilon=0)), (x, y), "update", "hidden", [], step=0)


@planted
def overflow_of_a_slot():
    return Fault(net(loss="mae"), data(x={0: 1e25}), "update", "head", [])


@planted
def constraint():
    model = net(dense(), dense("bound", kernel_constraint=ops.log))
    return Fault(model, data(), "update", "bound", [], step=0)


@pytest.mark.compiled(
    *("nan_in_x", "layer_after_masked_logits", "gradient_of_a_norm", "infinite_learning_rate"),
    "overflow_of_float16",
)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_and_undone(name):
    fault, diagnose, states = FAULTS[name](), Diagnose(), []
    model = fault.model

    def note(*_, **__):
        states.append(values([*model.variables, *model.optimizer.variables]))

    listed = [diagnose, keras.callbacks.LambdaCallback(on_train_batch_begin=note)]
    with pytest.raises(FloatingPointError, match=f"Step {fault.step}, .* Stage: {fault.stage}"):
        kerasx.fit(
            model,
            *fault.data[:2],
            sample_weight=[*fault.data, None][2],
            batch_size=4,
            shuffle=False,
            callbacks=listed,
            verbose=0,
        )
    report = diagnose.report
    assert (report.step, report.stage) == (fault.step, fault.stage)
    assert (report.layer, report.rows) == (fault.layer, fault.rows)
    batch = keras.tree.map_structure(lambda x: x[4 * fault.step :][:4], fault.data)
    keras.tree.map_structure(np.testing.assert_array_equal, report.batch, batch)
    assert int(model.optimizer.iterations.numpy()) == fault.step
    note()
    assert all(np.isfinite(array).all() for array in states[-1])
    if model.steps_per_execution == 1:
        np.testing.assert_equal(states[-1], states[-2])
