"""Each optimizer and treatment, under each way of running that must leave its weights alone."""

import contextlib
import functools
import inspect
import itertools

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam, LossScaleOptimizer

import kerasx
from kerasx import callbacks, schedules
from kerasx import optimizers as pack
from tests.helpers import (
    BACKEND,
    Push,
    assert_same_weights,
    count,
    counter,
    mlp,
    regression,
    values,
    w,
)

X, Y = regression(32, outputs=4)
RULES = {
    "RAdam": functools.partial(pack.RAdam, beta_2=0.75),
    "AdaBelief": pack.AdaBelief,
    "Yogi": pack.Yogi,
    "Muon": pack.Muon,
    "NovoGrad": pack.NovoGrad,
    "LARS": functools.partial(pack.LARS, trust_coefficient=0.5),
    "LazyAdam": functools.partial(pack.LazyAdam, tables="hidden/kernel"),
    "Prodigy": functools.partial(pack.Prodigy, d0=0.5),
    "SOAP": functools.partial(pack.SOAP, epsilon=1e-2, precondition_every=3),
}
WRAPPERS = {
    "AdaptiveClipping": lambda inner: pack.AdaptiveClipping(inner, 0.2, 0.1),
    "PercentileClipping": lambda inner: pack.PercentileClipping(inner, 30, 4),
    "SkipNonFinite": pack.SkipNonFinite,
    "Cautious": pack.Cautious,
    "DecayMultipliers": lambda inner: pack.DecayMultipliers(inner, {"head": 3, "hidden": 0}),
    "SAM": lambda inner: pack.SAM(inner, 0.3),
}
NAMES = [*RULES, *WRAPPERS, "all nested"]
each = pytest.mark.parametrize("name", NAMES)


def make(name, rate=0.05, **settings):
    settings = {"weight_decay": 0.1} | settings
    if name in RULES:
        return RULES[name](rate, **settings)
    if name in WRAPPERS:
        return WRAPPERS[name](SGD(rate, 0.8, **settings))
    inner = pack.Lookahead(RULES["NovoGrad"](rate, **settings), 3)
    return functools.reduce(lambda so_far, wrap: wrap(so_far), WRAPPERS.values(), inner)


def trained(optimizer, cls=keras.Model, batch=8, listed=(), scope=contextlib.nullcontext, **given):
    with scope():
        model = mlp(cls, hidden=4, outputs=4)
        model.compile(optimizer(), "mse", **{"jit_compile": BACKEND == "jax"} | given)
    model.fit(X, Y, batch, 2, 0, list(listed), shuffle=False)
    return model


@pytest.fixture
def mirrored():
    """The default collectives of a stock model would collide with those of other tests."""
    return kerasx.distribute.get_strategy("mirrored")


@functools.cache
def plain(name):
    weights = trained(lambda: make(name)).get_weights()
    assert np.abs(weights[0] - mlp(hidden=4, outputs=4).get_weights()[0]).max() > 0.04
    return weights


@pytest.mark.compiled("RAdam", "LARS", "Prodigy", "all nested")
@each
def test_callbacks_steer_its_rate_and_its_numbers(name):
    listed = [callbacks.ExponentialDecay(1.25), callbacks.Anneal("weight_decay", 0.3)]
    steered = trained(lambda: make(name), listed=listed)
    rate = schedules.ExponentialLR(0.05, 0.8)
    assert_same_weights(steered, trained(lambda: make(name, rate, weight_decay=0.3)), 1e-4)


@pytest.mark.parametrize("name", RULES)
def test_each_number_can_be_annealed_or_is_refused(name):
    made = make(name)
    numbers = {k: v for k, v in made.get_config().items() if isinstance(v, float)}
    own = inspect.signature(type(made)).parameters.keys() - {"learning_rate"}
    changed = {k: 0.9 * v for k, v in numbers.items() if k in own}
    for key in changed.keys() & {"initial_accumulator_value", "d0"}:
        with pytest.raises(ValueError, match=key):
            trained(lambda: make(name), listed=[callbacks.Anneal(key, changed.pop(key))])
    steered = trained(lambda: made, listed=[callbacks.Anneal(*pair) for pair in changed.items()])
    assert_same_weights(steered, trained(lambda: make(name, **changed)), 1e-4)


def test_a_wrappers_numbers_can_be_annealed():
    def nested(rho, clipping, percentile):
        inner = pack.PercentileClipping(SGD(0.5), percentile)
        return pack.SAM(pack.AdaptiveClipping(inner, clipping), rho)

    numbers = {"rho": 0.3, "clipping": 0.2, "percentile": 30}
    listed = [callbacks.Anneal(*pair) for pair in numbers.items()]
    steered = trained(lambda: nested(0.0, 9.0, 100), listed=listed)
    assert_same_weights(steered, trained(lambda: nested(**numbers)), 1e-4)
    with pytest.raises(ValueError, match="RMSprop and SAM do not share"):
        trained(lambda: pack.SAM("rmsprop"), listed=listed[:1])


@pytest.mark.compiled("NovoGrad", "Prodigy", "PercentileClipping", "Cautious")
@pytest.mark.parametrize("name", [n for n in NAMES if n not in ("SAM", "all nested")])
def test_two_accumulated_halves_are_one_batch(name):
    model = trained(lambda: make(name, gradient_accumulation_steps=2), batch=4)
    assert_same_weights(model, plain(name), 1e-4)


@pytest.mark.compiled("LazyAdam", "AdaptiveClipping", "SkipNonFinite", "SAM")
@each
def test_a_loss_scale_changes_nothing(name):
    model = trained(lambda: LossScaleOptimizer(make(name), 64.0, 3))
    assert_same_weights(model, plain(name), 1e-4)


@pytest.mark.compiled("AdaBelief", "Prodigy", "DecayMultipliers")
@each
def test_mixed_precision_comes_close(name):
    expected = plain(name)
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = trained(lambda: LossScaleOptimizer(make(name), 64.0))
    assert_same_weights(model, expected, 0.1 if name in ("Cautious", "all nested") else 0.02)


@pytest.mark.only("tensorflow")
@pytest.mark.compiled("Prodigy", "SOAP", "all nested")
@each
def test_xla_changes_nothing(name):
    model = trained(lambda: make(name), jit_compile=True, steps_per_execution=2)
    assert_same_weights(model, plain(name), 1e-4)


@pytest.mark.only("tensorflow")
@pytest.mark.compiled(
    "Muon-kerasx", "Prodigy-kerasx", "all nested-keras", "SOAP-keras", "all nested-kerasx"
)
@pytest.mark.parametrize(
    ("name", "cls"),
    [*zip(NAMES, itertools.cycle([keras.Model, kerasx.Model])), (NAMES[-1], keras.Model)],
    ids=lambda part: part if isinstance(part, str) else part.__module__.partition(".")[0],
)
def test_two_replicas_give_the_weights_of_one(name, cls, mirrored):
    assert_same_weights(trained(lambda: make(name), cls, scope=mirrored.scope), plain(name), 1e-4)


@pytest.mark.only("tensorflow")
@pytest.mark.compiled("all nested")
@pytest.mark.parametrize("name", ["SOAP", "all nested"])
def test_uneven_replicas_with_accumulation_and_a_loss_scale(name, mirrored):
    def optimizer():
        return LossScaleOptimizer(make(name, gradient_accumulation_steps=2), 64.0)

    one, two = (
        trained(optimizer, kerasx.Model, 7, scope=scope)
        for scope in (contextlib.nullcontext, mirrored.scope)
    )
    assert_same_weights(two, one, 1e-4)


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", ["LazyAdam", "Muon", "Prodigy", "SOAP", "all nested"])
def test_data_parallel_gives_the_weights_of_one_device(name):
    expected = plain(name)
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices()).scope():
        model = trained(lambda: make(name))
    assert_same_weights(model, expected, 1e-4)


@pytest.mark.compiled("LazyAdam", "Prodigy")
@pytest.mark.parametrize("name", RULES)
def test_a_thawed_layer_trains_and_resumes(name, tmp_path):
    def run(epochs, *extra):
        model = mlp(hidden=4, outputs=4)
        model.get_layer("hidden").trainable = False
        model.compile(make(name, **{"tables": ()} if name == "LazyAdam" else {}), "mse")
        model.fit(X, Y, 8, epochs, 0, [callbacks.Unfreeze({1: "hidden"}), *extra], shuffle=False)
        return model.get_weights()

    early, late = (run(epochs, callbacks.Resume(tmp_path)) for epochs in (2, 3))
    assert 0.01 < np.abs(early[0] - mlp(hidden=4, outputs=4).get_weights()[0]).max() < 1
    assert_same_weights(late, run(3), 0)


@pytest.mark.compiled("LARS", "NovoGrad")
@pytest.mark.parametrize("name", RULES)
def test_multipliers_scale_its_decay(name):
    def optimizer():
        return pack.DecayMultipliers(make(name, weight_decay=0.05), {".*": 2, "bias": 0})

    def expected():
        (inner := make(name)).exclude_from_weight_decay(var_names=["bias"])
        return inner

    assert_same_weights(trained(optimizer), trained(expected), 1e-4)


def test_decay_and_rate_multipliers_by_hand():
    weights = [keras.Variable(1.0, name=name) for name in "abc"]
    decays = pack.DecayMultipliers(SGD(0.5, weight_decay=0.25), {"a": 0, "b": 2})
    optimizer = pack.RateMultipliers(pack.DecayMultipliers(decays, {"b": 2}), {"c": 0.5})
    optimizer.apply([keras.ops.ones(()) / 4] * 3, weights)
    assert values(weights) == [1 - 0.125, 1 - 0.5 - 0.125, 1 - (0.125 + 0.125) / 2]
    assert decays.summary().splitlines()[2].split() == ["b", "2", "0.5"]


def test_slow_weights_are_shown_and_taken_back():
    optimizer, weight, seen = pack.Lookahead(SGD(1.0), 3), keras.Variable(1.0), []
    for _ in range(5):
        with optimizer.slow_weights():
            seen.append(float(weight))
        optimizer.apply([-keras.ops.ones(())], [weight])
    assert (seen, float(weight)) == ([1, 1, 1, 2.5, 2.5], 4.5)


def test_weights_that_were_set_are_the_slow_ones():
    count(model := counter(pack.Lookahead(SGD(1.0), 3)), [], 2)
    model.set_weights([np.full((1, 1), 7.0)])
    with model.optimizer.slow_weights():
        assert w(model) == 7


def test_a_multiplier_scales_a_decay_that_is_below_the_last_bit():
    weight = keras.Variable(1.0, name="a")
    pack.DecayMultipliers(SGD(1e-5, weight_decay=1e-3), {"a": 1e4}).apply(
        [keras.ops.zeros(())], [weight]
    )
    assert 1 - float(weight) == pytest.approx(1e-4, 1e-2)


@pytest.mark.parametrize("name", [*RULES, *WRAPPERS])
def test_it_is_in_the_flags(name):
    more = ", {'head': 2}" if name == "DecayMultipliers" else ""
    text = f"{name.lower()}(clipnorm=2)" if name in RULES else f"{name}(AdamW(clipnorm=2){more})"
    made = kerasx.flags.parse_optimizer(text)(learning_rate=0.25)
    assert (type(made).__name__, float(made.learning_rate), made.clipnorm) == (name, 0.25, 2)


@pytest.mark.parametrize(
    ("cls", "argument", "value"),
    [
        (pack.RAdam, "learning_rate", -1),
        (pack.RAdam, "threshold", 4),
        (pack.AdaBelief, "beta_1", 1),
        (pack.AdaBelief, "clipnorm", 0),
        (pack.Yogi, "epsilon", float("nan")),
        (pack.Yogi, "gradient_accumulation_steps", 2.5),
        (pack.NovoGrad, "weight_decay", "much"),
        (pack.LARS, "exclude_from_trust", ["("]),
        (pack.LazyAdam, "tables", 3),
        (pack.Prodigy, "growth_rate", 0.5),
        (pack.SOAP, "max_side", 10**6),
        (pack.SOAP, "precondition_every", 0),
        (functools.partial(pack.SAM, "sgd"), "rho", -1),
        (functools.partial(pack.SAM, "sgd"), "adaptive", "yes"),
        (functools.partial(pack.AdaptiveClipping, "sgd"), "clipping", 0),
        (functools.partial(pack.PercentileClipping, "sgd"), "percentile", 101),
        (functools.partial(pack.DecayMultipliers, multipliers={}), "optimizer", "sgd"),
        (pack.Cautious, "optimizer", "ftrl"),
    ],
)
def test_a_bad_argument_is_named(cls, argument, value):
    with pytest.raises((TypeError, ValueError), match=argument):
        cls(**{argument: value})


def embedded(optimizer, regularizer=None, scope=contextlib.nullcontext, **settings):
    ids = np.array([[1, 1], [3, 1], [0, 3], [0, 0], [2, 1], [4, 4], [1, 2], [4, 1]], "int32")
    with scope():
        start = keras.initializers.Constant(np.arange(12).reshape(6, 2) / 10)
        table = keras.layers.Embedding(6, 2, start, embeddings_regularizer=regularizer)
        model = keras.Sequential([keras.Input((2,), dtype="int32"), table])
        model.compile(optimizer(), "mse", **settings)
    model.fit(ids, -np.ones((8, 2, 2)), 2, 1, 0, shuffle=False)
    return model.get_weights()[0], ids.reshape(4, 4)


def lazy_by_hand(batches, decay):
    w, m, v = np.arange(12).reshape(6, 2) / 10, np.zeros((6, 2)), np.zeros((6, 2))
    for t, ids in enumerate(batches, 1):
        for row in set(ids):
            g = 2 * (w[row] + 1) * np.mean(ids == row) / 2
            m[row], v[row] = 0.9 * m[row] + 0.1 * g, 0.999 * v[row] + 0.001 * g * g
            size = np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            w[row] -= 0.1 * (size * m[row] / (np.sqrt(v[row]) + 1e-7) + decay * w[row])
    return w


@pytest.mark.parametrize(
    "how",
    ["plain", "accumulated", "treated"]
    + [pytest.param(how, marks=pytest.mark.only("tensorflow")) for how in ("xla", "mirrored")],
)
def test_lazy_adam_moves_only_the_rows_of_a_batch(how, request):
    def optimizer():
        steps = 2 if how == "accumulated" else None
        lazy = pack.LazyAdam(0.1, weight_decay=0.5, gradient_accumulation_steps=steps)
        return pack.SkipNonFinite(lazy) if how == "treated" else lazy

    settings = {"jit_compile": True} if how == "xla" else {}
    settings |= {"scope": request.getfixturevalue("mirrored").scope} if how == "mirrored" else {}
    found, ids = embedded(optimizer, **settings)
    batches = ids.reshape(2, 8) if how == "accumulated" else ids
    np.testing.assert_allclose(found, lazy_by_hand(batches, 0.5), atol=1e-5)


def test_lazy_adam_finds_its_rows_in_a_large_table():
    table, optimizer = (
        keras.Variable(np.zeros((5000, 2)), dtype="float32", name="embeddings"),
        pack.LazyAdam(1.0),
    )
    expected = np.zeros((5000, 2))
    for size, rows in ((1, np.r_[:600:2, 4999]), (0.1 / 0.19 * 1.999**0.5, [1]), (0, [])):
        (grad := np.zeros((5000, 2), "float32"))[rows, 1] = 1
        optimizer.apply([keras.ops.convert_to_tensor(grad)], [table])
        expected -= size * grad
    np.testing.assert_allclose(values([table])[0], expected, atol=1e-4)


@pytest.mark.only("tensorflow")
@pytest.mark.compiled(
    "RAdam", "Yogi", "LazyAdam", "Cautious", "SAM", "Prodigy", "SOAP", "AdaptiveClipping"
)
@pytest.mark.parametrize("name", [name for name in NAMES[:-1] if name != "DecayMultipliers"])
def test_a_sparse_gradient_is_its_dense_one(name):
    def optimizer():
        # The rows of zeros leave SOAP's first basis open.
        special = {"LazyAdam": {"tables": "embeddings"}, "SOAP": {"max_side": 2}}
        return make(name, **special.get(name, {}))

    sparse, dense = (embedded(optimizer, r)[0] for r in (None, Push(0.0)))
    np.testing.assert_allclose(sparse, dense, atol=1e-5)


def test_lazy_adam_is_adam_elsewhere_and_says_when_it_has_no_table():
    with pytest.warns(UserWarning, match="matches no trainable variable"):
        lazy = trained(lambda: pack.LazyAdam(0.05, weight_decay=0.1))
    assert_same_weights(lazy, trained(lambda: Adam(0.05, weight_decay=0.1)), 1e-4)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_leaves_what_it_is_given_alone(name):
    weight, grad = keras.Variable(X[:4], name="kernel"), keras.ops.convert_to_tensor(Y[:4])
    optimizer = RULES[name](0.05, weight_decay=0.1, **{"tables": []} if name == "LazyAdam" else {})
    for _ in range(2):
        optimizer.apply([grad], [weight])
    state = [weight, *optimizer.variables]
    assert not any(getattr(slot.value, "requires_grad", False) for slot in state[1:])
    if BACKEND != "tensorflow":  # There Keras has no `stateless_apply`.
        before, tensors = [v.numpy().copy() for v in state], [v.value for v in state]
        (moved,), _ = optimizer.stateless_apply(tensors[1:], [grad], tensors[:1])
        np.testing.assert_equal([v.numpy() for v in state], before)
        optimizer.apply([grad], [weight])
        np.testing.assert_equal(keras.ops.convert_to_numpy(moved), weight.numpy())
    np.testing.assert_equal(keras.ops.convert_to_numpy(grad), Y[:4])
