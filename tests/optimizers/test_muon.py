"""Which weights Muon orthogonalizes, and how. test_pack.py has what holds for every optimizer."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasx
from kerasx.callbacks import Resume, Unfreeze
from kerasx.optimizers import Lookahead, Muon, RateMultipliers
from tests.helpers import assert_same_weights, in_jobs, mlp, outcome, regression, values

X, Y = regression(16)


def rules(optimizer):
    """The matrix of each weight that is orthogonalized."""
    rows = [re.split(r"\s\s+", line) for line in optimizer.summary().splitlines()[1:]]
    return [(path, rule.removeprefix("Muon, ")) for path, rule in rows if rule != "AdamW"]


def matrices(optimizer):
    return [matrix for _, matrix in rules(optimizer)]


def compiled(model, optimizer=None):
    model.compile(optimizer or Muon(), "mse")
    return model


def attending(layer):
    return lambda x: layer(x, x)


SEQUENCE, IMAGE = (5, 6), (5, 5, 6)
LAYERS = {
    "Dense": (SEQUENCE, lambda: layers.Dense(4), ["6 x 4"]),
    "TimeDistributed": (SEQUENCE, lambda: layers.TimeDistributed(layers.Dense(4)), ["6 x 4"]),
    "EinsumDense": (SEQUENCE, lambda: layers.EinsumDense("abc,dec->abde", (5, 2, 4)), ["6 x 8"]),
    "stacked": (SEQUENCE, lambda: layers.EinsumDense("abc,cbd->abd", (5, 4)), ["5 of 6 x 4"]),
    "elementwise": (SEQUENCE, lambda: layers.EinsumDense("abc,bc->abc", (5, 6)), []),
    "attention": (
        SEQUENCE,
        lambda: attending(layers.MultiHeadAttention(2, 4)),
        ["6 x 8", "6 x 8", "6 x 8", "8 x 6"],
    ),
    "grouped queries": (
        SEQUENCE,
        lambda: attending(layers.GroupQueryAttention(4, 2, 1)),
        ["6 x 8", "6 x 4", "6 x 4", "8 x 6"],
    ),
    "Conv2D": (IMAGE, lambda: layers.Conv2D(4, 3), ["54 x 4"]),
    "Conv2DTranspose": (IMAGE, lambda: layers.Conv2DTranspose(4, 3), ["54 x 4"]),
    "SeparableConv2D": (IMAGE, lambda: layers.SeparableConv2D(4, 3), ["6 x 4"]),
    "DepthwiseConv2D": (IMAGE, lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), []),
    "a group a channel": (IMAGE, lambda: layers.Conv2D(6, 3, groups=6), []),
    "LSTM": (SEQUENCE, lambda: layers.LSTM(2), ["6 x 8", "2 x 8"]),
    "GRU": (SEQUENCE, lambda: layers.Bidirectional(layers.GRU(2)), ["6 x 6", "2 x 6"] * 2),
    "ConvLSTM1D": (IMAGE, lambda: layers.ConvLSTM1D(2, 3), ["18 x 8", "6 x 8"]),
    "LayerNormalization": (SEQUENCE, lambda: layers.LayerNormalization((1, 2)), []),
    "Embedding": ((5,), lambda: layers.Embedding(7, 4), []),
    "LoRA": (SEQUENCE, lambda: layers.Dense(4, lora_rank=2), []),
}


@pytest.mark.compiled("attention", "GRU")
@pytest.mark.parametrize("name", LAYERS)
def test_each_layers_kernels_are_found_with_and_without_a_model(name):
    shape, make, expected = LAYERS[name]
    inputs = keras.Input(shape)
    model = keras.Model(inputs, layers.Dense(3)(make()(inputs)))
    assert matrices(compiled(model).optimizer) == expected
    (alone := Muon()).build(model.trainable_variables)
    assert matrices(alone) == expected


class Towers(keras.Model):
    """Its layers are made in another order than they are used in, and built by the first batch."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.heads = [layers.Dense(2, name=name) for name in ("left", "right")]
        self.body = layers.Dense(3, "tanh", name="body")

    def call(self, x):
        hidden = self.body(x)
        return self.heads[0](hidden) + self.heads[1](hidden)


def test_a_subclassed_model_has_its_heads_found_and_follows_the_default_schedule(tmp_path):
    model = compiled(Towers(name="towers"))
    history = model.fit(X, Y, 4, 5, 0).history
    assert rules(model.optimizer) == [("towers/body/kernel", "4 x 3")]
    rate = model.optimizer.get_config()["learning_rate"]["config"]
    assert (rate["learning_rate"], rate["total_steps"]) == (0.01, 20)
    assert history["loss"][-1] < history["loss"][0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Towers": Towers})
    assert matrices(loaded.optimizer) == ["4 x 3"]
    assert_same_weights(values(loaded.optimizer.variables), values(model.optimizer.variables), 0)


def test_so_has_one_that_requires_training():
    class Strict(Towers):
        def call(self, x, training):
            return super().call(x)

    (model := Strict())(X, training=False)
    assert matrices(compiled(model).optimizer) == ["4 x 3"]


class Projection(layers.Layer):
    def build(self, shape):
        self.matrix = self.add_weight((shape[-1], 2))

    def call(self, x):
        return x @ self.matrix


def test_a_matrix_of_the_users_can_be_the_head():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), Projection()])
    assert matrices(compiled(model).optimizer) == ["4 x 3"]


def test_each_network_of_a_model_without_call_has_a_head():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.decoder, self.encoder = mlp(hidden=3), mlp(hidden=5)

    pair = compiled(Pair())
    assert matrices(pair.optimizer) == ["4 x 3", "4 x 5"]
    pair.optimizer.build(pair.trainable_variables)
    edited = Muon.from_config(pair.optimizer.get_config() | {"exclude": ["hidden"]})
    assert matrices(compiled(pair, edited).optimizer) == []


def native(x):
    """As an operation of the backend, it takes no symbolic tensor."""
    assert not isinstance(x, keras.KerasTensor)
    return x * 2


class Native(Towers):
    def __init__(self, forward):
        super().__init__(name="net")
        self.forward_pass, self.last = forward, layers.Activation("tanh", dtype="float32")

    def call(self, x):
        return self.forward_pass(self, self.body(x), *self.heads)


KNOWN = {
    "before the head": lambda m, h, a, b: b(native(a(h))),
    "before an activation": lambda m, h, a, b: m.last(b(native(a(h)))),
    "after the head": lambda m, h, a, b: native(b(a(h))),
}
UNKNOWN = {
    "two outputs": lambda m, h, a, b: (a(native(h)), b(h)),
    "two heads in one output": lambda m, h, a, b: native(a(h)) + b(h),
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_head_is_found_in_spite_of_a_native_operation(name):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    (model := Native(KNOWN[name]))(X)
    assert [path for path, _ in rules(compiled(model).optimizer)] == [
        *("net/left/kernel", "net/body/kernel")
    ]


@pytest.mark.compiled("two heads in one output")
@pytest.mark.parametrize("name", UNKNOWN)
def test_heads_that_cannot_be_found_must_be_named(name):
    (model := Native(UNKNOWN[name]))(X)
    y = (Y, Y) if name == "two outputs" else Y
    before = model.get_weights()
    losses = ["mse"] * len(keras.tree.flatten(y))
    model.compile(Muon(), losses)
    with pytest.raises(ValueError, match=r"`heads` must be given.*'net'.*net/left/kernel"):
        model.fit(X, y, verbose=0)
    assert_same_weights(model, before, 0)
    with pytest.raises(ValueError, match="`heads` must be patterns that each match a weight"):
        compiled(model, Muon(heads=["left", "rihgt"])).optimizer.summary()
    model.compile(Muon(heads=["left", "right"]), losses)
    model.fit(X, y, verbose=0)
    assert rules(model.optimizer) == [("net/body/kernel", "4 x 3")]
    assert Muon.from_config(model.optimizer.get_config()).heads == ("left", "right")


def test_so_must_those_of_a_model_that_cannot_be_traced():
    class Bits(Towers):
        def call(self, x):
            assert "int" in str(x.dtype)  # A trace has only the shape to go by.
            return super().call(ops.cast(x, "float32"))

    (model := Bits())(X.astype("int32"))
    with pytest.raises(ValueError, match="`heads` must be given"):
        compiled(model).optimizer.summary()
    assert matrices(compiled(model, Muon(heads="left|right")).optimizer) == ["4 x 3"]


def test_the_default_rate_is_refused_in_a_loop_of_the_users():
    weights = mlp().trainable_variables
    with pytest.raises(ValueError, match=r"`learning_rate` must be a number.*Muon's default"):
        Muon().apply([ops.ones(weight.shape) for weight in weights], weights)


def test_a_frozen_head_is_still_the_head():
    model = mlp()
    model.get_layer("head").trainable = False
    assert rules(compiled(model).optimizer) == [("hidden/kernel", "4 x 8")]


def test_patterns_override_the_layers():
    inputs = keras.Input((5,))
    h = layers.Dense(4, name="hidden")(layers.Embedding(7, 6, name="table")(inputs))
    model = keras.Model(inputs, layers.Dense(3, name="head")(h))
    optimizer = Muon(include=["table", "head", "hidden"], exclude="hidden")
    assert rules(compiled(model, optimizer).optimizer) == [
        ("table/embeddings", "7 x 6"),
        ("head/kernel", "4 x 3"),
    ]
    with pytest.warns(UserWarning, match="`exclude=.'hiden'.` matches no trainable variable"):
        compiled(model, Muon(exclude="hiden")).optimizer.summary()
    with pytest.raises(ValueError, match="no weights yet"):
        Muon().summary()


def test_each_network_of_a_trainer_or_ensemble_has_its_own_head():
    gan = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1, hidden=3), 4)
    gan.compile(Muon, lambda: Lookahead(Muon()))
    gan.fit(X, batch_size=8, verbose=0)
    assert matrices(gan.generator_optimizer) == ["4 x 8"]
    assert matrices(gan.discriminator_optimizer.inner_optimizer) == ["4 x 3"]
    ensemble = compiled(kerasx.ensemble.Ensemble([mlp(), mlp(hidden=3)]))
    ensemble.fit(X, Y, 4, shuffle=False, verbose=0)
    (alone := compiled(mlp(hidden=3))).fit(X, Y, 4, shuffle=False, verbose=0)
    assert_same_weights(ensemble.members[1], alone)


def every_kind():
    inputs = keras.Input((4, 3))
    h = layers.Conv1DTranspose(5, 2)(layers.Conv1D(9, 2)(inputs))
    h = layers.MultiHeadAttention(2, 3)(h, h)
    h = layers.EinsumDense("abc,cbd->abd", (4, 3))(h)
    return keras.Model(inputs, layers.Dense(2)(h))


def steps_by(update, model):
    """Twenty steps of `update(grads)`, with the same random gradients each time."""
    random = np.random.default_rng(0)
    for _ in range(20):
        update([random.normal(size=w.shape).astype("float32") for w in model.trainable_weights])


# The axes of inputs and outputs of each kernel of `every_kind`, by its place among the weights.
AXES = {0: ((0, 1), (2,)), 2: ((0, 2), (1,)), 10: ((0, 1), (2,)), 12: ((0,), (2,))}
AXES |= dict.fromkeys((4, 6, 8), ((0,), (1, 2)))


@pytest.mark.only("jax", reason="optax needs JAX")
def test_the_update_is_that_of_optax():
    import jax
    import optax

    model = compiled(every_kind(), Muon(0.02, weight_decay=0.1))
    weights = values(model.trainable_weights)
    numbers = [
        optax.contrib.MuonDimensionNumbers(*AXES[i]) if i in AXES else None
        for i in range(len(weights))
    ]
    muon = optax.contrib.muon(
        0.02, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=numbers
    )
    # Its own Adam has Nesterov's momentum, which AdamW lacks.
    transforms = muon, optax.adamw(0.02, weight_decay=0.1)
    runs = [[weights, transform.init(weights)] for transform in transforms]
    updates = [jax.jit(transform.update) for transform in transforms]

    def update(grads):
        model.optimizer.apply(list(map(ops.convert_to_tensor, grads)), model.trainable_weights)
        for changed, run in zip(updates, runs, strict=True):
            changes, run[1] = changed(grads, run[1], run[0])
            run[0] = optax.apply_updates(run[0], changes)

    steps_by(update, model)
    assert_same_weights(model, [runs[i not in AXES][0][i] for i in range(len(weights))], 2e-5)


def test_a_first_update_has_the_singular_vectors_of_the_gradient():
    model = compiled(mlp(hidden=16), Muon(0.1, weight_decay=None))
    before = model.get_weights()[0]
    grads = [np.random.normal(size=w.shape).astype("float32") for w in model.trainable_weights]
    model.optimizer.apply(list(map(ops.convert_to_tensor, grads)), model.trainable_weights)
    u, sizes, v = np.linalg.svd(grads[0], full_matrices=False)
    sizes /= np.linalg.norm(sizes)
    for _ in range(5):
        sizes = 3.4445 * sizes - 4.775 * sizes**3 + 2.0315 * sizes**5
    expected = 0.1 * 0.2 * 4 * (u * sizes) @ v
    np.testing.assert_allclose(before - model.get_weights()[0], expected, atol=1e-5)


@pytest.mark.compiled("mixed_float16")
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_it_resumes_exactly_under_a_wrapper_while_a_layer_is_unfrozen(policy, tmp_path):
    keras.mixed_precision.set_global_policy(policy)

    def script(*listed):
        model = compiled(mlp(), RateMultipliers(muon := Muon(), {"head": 0.5}))
        listed = [Unfreeze({1: "hidden"}), *listed]
        model.fit(kerasx.data.batches((X, Y), 4), epochs=4, callbacks=listed, verbose=0)
        assert matrices(muon) == ["4 x 8"]
        return outcome(model)

    assert in_jobs(lambda job: script(job, Resume(tmp_path)), 10)[0] == script()


@pytest.mark.only("torch", reason="the checkpoint is rewritten alike on each backend")
def test_a_weight_whose_rule_is_changed_in_a_resumed_run_starts_over(tmp_path):
    def fitted(optimizer, epochs):
        model = compiled(mlp(), optimizer)
        model.fit(X, Y, 16, epochs, 0, [Resume(tmp_path)], shuffle=False)
        return model.get_weights()[0]

    before = fitted(Muon(0.01, weight_decay=None), 50)
    with pytest.warns(UserWarning, match="exclude"):
        after = fitted(Muon(0.01, weight_decay=None, exclude="hidden"), 51)
    np.testing.assert_allclose(abs(after - before), 0.01, rtol=1e-3)  # Adam's first step.
    with pytest.raises(ValueError, match="has kerasx's Muon where this one has Muon"):
        fitted(keras.optimizers.Muon(), 52)
