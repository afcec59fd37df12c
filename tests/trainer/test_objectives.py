import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kerasx
from kerasx import Phase
from tests.helpers import Push, assert_same_logs, assert_same_weights, skip_on_old_keras
from tests.trainer.by_hand import Noise
from tests.trainer.nets import ONES, Given, counter, counters, counts, fit, uphill
from tests.trainer.recipes import X, Y, net


def test_terms_are_averaged_then_summed_and_logged_over_uneven_batches():
    def objectives(networks, x, step):
        y = networks["a"](x)
        step.log("input", x)
        return {"a": {"wide": ops.tile(y, (1, 5)), "square": ops.square(y), "constant": 2}}

    model = Given({"a": counter(3.0)}, objectives)
    model.compile({"a": SGD(0.0)})
    x = np.arange(5, dtype="float32")[:, None]
    history = model.fit(x, batch_size=2, validation_data=x[:3], verbose=0).history
    expected = {"a_wide": 6, "a_square": 54, "a_constant": 2, "a_loss": 62, "input": 2}
    held_out = {"a_wide": 3, "a_square": 15, "a_constant": 2, "a_loss": 20, "input": 1}
    expected |= {f"val_{name}": value for name, value in held_out.items()}
    assert_same_logs({k: v[0] for k, v in history.items() if "rate" not in k}, expected)
    assert_same_logs(model.evaluate(x[:3], verbose=0, return_dict=True), held_out)


class Adds(layers.Layer):
    def call(self, x):
        self.add_loss(-10 * ops.mean(x))
        return x


@pytest.mark.parametrize("plan", [["a", "b"], [("a", "b")]])
def test_regularizers_and_added_losses_go_to_their_own_network(plan):
    class Twice(kerasx.Trainer):
        def compute_objectives(self, x, step):
            a, b, frozen = self.networks.values()
            self.add_loss(-1000 * ops.mean(b(x)))
            return {"a": -a(x) - 0 * a(x) - 0 * frozen(b(x)), "b": -b(x) - 0 * frozen(b(x))}

    a = keras.Sequential([counter(kernel_regularizer=Push(-100)), Adds()])
    model = Twice({"a": a, "b": counter(), "frozen": keras.Sequential([counter(1.0), Adds()])})
    model.compile({"a": SGD(1.0), "b": SGD(1.0)}, plan)
    fit(model, batches=2)
    assert counts(model) == [2 * (1 + 2 * 10 + 100), 2 * (1 + 1000), 1]


def test_an_activity_regularizer_does_not_depend_on_the_batch_size():
    model = Given({"a": counter(activity_regularizer=Push(-10))}, uphill)
    model.compile({"a": SGD(1.0)})
    model.fit(ONES, verbose=0)
    stock = counter(activity_regularizer=Push(-10))
    stock.compile(SGD(1.0), lambda _, y: -ops.mean(y))
    stock.fit(ONES, ONES, verbose=0)
    assert_same_weights(model.networks["a"], stock)


def test_noise_is_new_for_each_draw_entry_and_batch_and_fixed_in_validation():
    def objectives(networks, x, step):
        first, second = step.uniform(1), step.normal((None, 2, 3))[:, 1, 2:]
        return {"a": -networks["a"](x) * (first + second), "b": -networks["b"](x) * first}

    model = Given({"a": counter(), "b": counter()}, objectives, seed=3)
    model.compile({"a": SGD(1.0), "b": SGD(1.0)})
    model.fit(ONES, batch_size=2, epochs=2, verbose=0)
    a, b = ([Noise(3, entry, batch, 2) for batch in range(4)] for entry in range(2))
    expected = [
        sum(np.mean(n.uniform(1) + n.normal(6)[:, 5:]) for n in a),
        sum(n.uniform(1).mean() for n in b),
    ]
    np.testing.assert_allclose(counts(model), expected, atol=1e-5)
    once, again = (model.evaluate(ONES, batch_size=2, verbose=0) for _ in range(2))
    assert once == again != model.evaluate(ONES[:2], verbose=0)


def test_the_step_tells_what_the_pass_is_for():
    seen = set()

    def objectives(networks, x, step):
        seen.add((step.training, step.learning, step.phase, step.needs("a"), step.needs("b")))
        return uphill(networks, x, step)

    fit(counters(["a", Phase(("b", "a"), name="both")], objectives), validation_data=ONES)
    assert seen == {
        (True, ("a",), None, True, False),
        (True, ("b", "a"), "both", True, True),
        (False, (), None, True, True),
    }


def test_a_gradient_by_nested_inputs_trains_and_moves_no_statistics():
    def objectives(networks, x, step):
        def score(inputs):
            networks["a"][1](inputs["x"], training=True)
            return ops.square(networks["a"][0](inputs["x"]))

        slopes = step.gradient(score, {"x": 3 * x, "unused": x})
        return {"a": slopes["x"] + slopes["unused"]}  # 6 w^2

    norm = layers.BatchNormalization()
    model = Given({"a": [counter(1.0), norm]}, objectives)
    model.compile({"a": SGD(0.5)})
    fit(model, batches=1)
    assert [w.item() for w in model.get_weights()[:5]] == [1 - 0.5 * 12, 1, 0, 0, 1]


@keras.saving.register_keras_serializable("tests")
class Scored(kerasx.Trainer):
    def __init__(self, networks):
        super().__init__(networks)
        self.total, self.f1 = keras.metrics.Sum("total"), keras.metrics.F1Score("micro", name="f1")

    def compute_objectives(self, batch, step):
        x, y = batch
        step.update_metric(self.total, ops.ones_like(x[:, 0]))
        step.update_metric(self.f1, y > 0, y)
        return {name: ops.square(net(x) - y) for name, net in self.networks.items()}


@pytest.mark.filterwarnings("error::UserWarning")
def test_metrics_count_each_batch_once_and_networks_built_late_are_saved(tmp_path):
    model = Scored({name: keras.Sequential([layers.Dense(3)]) for name in "ab"})
    model.compile({"a": "adam", "b": "adam"}, [Phase("a", every_batches=2), "b", "b"])
    history = model.fit(X, Y, 4, 2, validation_data=(X[:5], Y[:5]), verbose=0).history
    assert (history["total"], history["val_total"]) == ([13, 13], [5, 5])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    logs = [m.fit(X, Y, 4, shuffle=False, verbose=0).history for m in (model, loaded)]
    assert_same_logs(*logs, 1e-6)
    assert_same_weights(model, loaded, 1e-6)


def test_single_batches_and_sample_weights_reach_the_objectives():
    skip_on_old_keras("leaves the arrays of `train_on_batch` unconverted", "torch")

    def objectives(networks, batch, step):
        x, _, weights = batch
        return {"a": -networks["a"](x)[:, 0] * weights}

    model, weights = counters(None, objectives, "a"), np.array([1, 2, 3, 6], "float32")
    assert model.train_on_batch(ONES, ONES, weights, return_dict=True) == {"a_loss": 0}
    model.reset_metrics()
    assert model.test_on_batch(ONES, ONES, weights, return_dict=True) == {"a_loss": -9}


def test_a_learning_network_that_is_not_told_of_training_is_refused():
    model = Given({"a": net(1, 1, 1, lambda: [layers.Dropout(0.5)])}, uphill)
    model.compile({"a": "sgd"})
    with pytest.raises(ValueError, match=r"'a' is called without `training`.*Dropout"):
        fit(model)


@pytest.mark.parametrize("plan", [["a", "b"], [("a", "b")]])
def test_an_objective_that_misses_its_network_raises(plan):
    model = counters(plan, lambda networks, x, step: dict.fromkeys("ab", networks["b"](x)))
    with pytest.raises(ValueError, match="objective of 'a' does not depend"):
        fit(model)
    assert counts(model) == [0, 0]


def logging(name, *more):
    def objectives(networks, x, step):
        for each in (name, *more):
            step.log(each, x)
        return uphill(networks, x, step)

    return objectives


@pytest.mark.parametrize(
    ("objectives", "message"),
    [
        (lambda n, x, s: {"a": n["a"](x)}, "no objective for 'b'"),
        (lambda n, x, s: uphill(n, x, s) | {"c": x}, "objective for 'c'.*a, b"),
        (lambda n, x, s: n["a"](x), "must return a dict"),
        (lambda n, x, s: dict.fromkeys("ab", (x, x)), "'a' must be a tensor"),
        (lambda n, x, s: {"a": {"loss": x}, "b": x}, "logged as 'a_loss'"),
        (lambda n, x, s: s.needs("c"), "`name` must be.*'c'"),
        (lambda n, x, s: s.normal((3, 2)), "`shape` must be"),
        (lambda n, x, s: s.gradient(n["a"], ops.cast(x, "int32")), "`x.dtype` must be a float"),
        (lambda n, x, s: s.update_metric(keras.metrics.Mean(), x), "`metric` must be made in"),
        (lambda n, x, s: n["b"].weights[0].assign_add([[1.0]]), "assigns to .*`after_update`"),
        (logging("val_x"), "does not begin with 'val_'"),
        (logging("x", "x"), "only once"),
        (logging("b_loss"), "logged as 'b_loss'"),
    ],
)
def test_a_mistake_in_the_objectives_raises_before_any_update(objectives, message):
    model = counters(None, objectives)
    with pytest.raises(ValueError, match=message):
        fit(model)
    assert counts(model) == [0, 0]


@pytest.mark.parametrize(
    ("optimizers", "plan", "message"),
    [
        (lambda: SGD(), None, "`optimizers` must be a dict"),
        (lambda: {"c": "sgd"}, None, "names of networks: a, b.*'c'"),
        (lambda: dict.fromkeys("ab", SGD()), None, "the same object"),
        (lambda: {"a": "sgd"}, ["a", "b"], "that have an optimizer.*'b'"),
        (lambda: {"a": "sgd"}, ["a", "c"], "names: a, b.*'c'"),
        (lambda: {"a": "sgd", "b": "sgd"}, ["a"], "trains 'b'"),
        (lambda: {"a": "sgd", "b": "sgd"}, ("a", "b"), "`plan` must be a list"),
        (lambda: {"a": "sgd"}, [("a", "a")], "different names"),
        (lambda: {"a": "sgd"}, ["a"] * 65, "1 to 64"),
    ],
)
def test_a_mistake_in_compile_raises(optimizers, plan, message):
    with pytest.raises(ValueError, match=message):
        Given({"a": counter(), "b": counter()}, uphill).compile(optimizers(), plan)


def test_weights_must_be_in_exactly_one_network():
    shared = counter()
    model = Given({"a": shared, "b": [counter(), shared]}, uphill)
    with pytest.raises(ValueError, match="share trainable weights"):
        model.compile({"a": "sgd", "b": "sgd"})
    model = Given({"a": counter()}, uphill)
    model.stray = counter()
    with pytest.raises(ValueError, match="in no network"):
        model.compile({"a": "sgd"})
