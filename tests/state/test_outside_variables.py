"""State that `model.variables` does not list, when a run is resumed, rewound or copied."""

import random
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD, Adagrad, Adam

import kerasx
from kerasx import callbacks
from kerasx.callbacks import Resume
from kerasx.ensemble import Ensemble, Snapshots
from tests.helpers import (
    Scores,
    assert_same_weights,
    count,
    counter,
    mlp,
    ones,
    regression,
    seeded,
    values,
    w,
)

X, Y = regression(16)
# On JAX a step is pure, so nothing outside the model's variables can change in it.
stateful_step = pytest.mark.only("tensorflow", "torch", reason="needs a step with side effects")
on_tensorflow, on_torch = pytest.mark.only("tensorflow"), pytest.mark.only("torch")
pytestmark = pytest.mark.filterwarnings("error:The (saved run|run in|training step)")


class Box:
    def __init__(self, content):
        self.content = content


class Noise(layers.Layer):
    """Adds `draw(generator)`, from a generator that Keras does not track."""

    def __init__(self, generator, draw):
        super().__init__()
        self.box, self.draw = Box({"deep": [generator]}), draw

    def call(self, x):
        return x + ops.cast(self.draw(self.box.content["deep"][0]), x.dtype)

    def compute_output_shape(self, shape):
        return shape


def network(*middle, eager=False):
    model = mlp(middle=middle)
    model.compile("adam", "mse", run_eagerly=eager)
    return model


def keras_noise(seed):
    return keras.random.normal((8,), seed=seed)


def noisy_loss():
    seed, model = keras.random.SeedGenerator(1), mlp()
    model.compile("adam", lambda y, p: ops.square(y - p + keras.random.normal((2,), seed=seed)))
    return model


def recurrent():
    parts = [layers.Reshape((2, 2)), layers.GRU(3, stateful=True), layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,), batch_size=8), *parts])
    model.compile("adam", "mse")
    return model


def torch_generator():
    import torch

    return network(Noise(torch.Generator().manual_seed(1), lambda g: torch.randn(8, generator=g)))


def torch_buffers():
    import torch

    inner = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    return network(layers.TorchModuleWrapper(inner, output_shape=(None, 8)))


def tensorflow_generator(use_global=False):
    import tensorflow as tf

    generator = tf.random.Generator.from_seed(1)
    if use_global:
        tf.random.set_global_generator(generator)
        return network(Noise(None, lambda _: tf.random.get_global_generator().normal((8,))))
    return network(Noise(generator, lambda g: g.normal((8,))))


def loose_variable():
    def step(variable):
        variable.assign_add(0.1)
        return variable.value

    return network(Noise(keras.Variable(0.0, trainable=False), step))


def noisy_optimizer():
    class Langevin(keras.Optimizer):
        def __init__(self, **arguments):
            super().__init__(**{"learning_rate": 0.01} | arguments)
            self.seed = keras.random.SeedGenerator(1)

        def update_step(self, gradient, variable, rate):
            noise = keras.random.normal(tuple(variable.shape), seed=self.seed)
            self.assign_sub(variable, rate * (gradient + noise))

    model = mlp()
    model.compile(Langevin(), "mse")
    return model


def drifting_teacher():
    teacher, model = mlp(seed=1), mlp()
    teacher.trainable = False

    def loss(y, output, teacher=teacher):
        teacher.weights[-1].assign_add(ops.ones(2))
        return ops.square(output - teacher.weights[-1])

    model.compile("adam", loss)
    return model


def odd_attributes():
    import tensorflow as tf

    module = tf.Module()
    module.labels = {0: "cat", "other": "?"}
    return network(Noise([module, tf.Variable(["a", "bc"])], lambda _: 0.0))


def eager_noise(make, draw):
    return lambda: network(Noise(make(1), draw), eager=True)


def case(make, *marks, name=None):
    return pytest.param(make, marks=marks, id=name or make.__name__)


MODELS = [
    case(lambda: network(layers.Dropout(0.3)), name="dropout without a seed"),
    case(recurrent),
    case(
        lambda: network(Noise(keras.random.SeedGenerator(1), keras_noise)),
        stateful_step,
        name="seed",
    ),
    case(lambda: network(Noise(None, keras_noise)), stateful_step, name="global seed"),
    case(noisy_loss, stateful_step),
    case(loose_variable, stateful_step),
    case(eager_noise(np.random.default_rng, lambda g: g.normal()), on_torch, name="numpy"),
    case(eager_noise(np.random.RandomState, lambda g: g.normal()), on_torch, name="legacy"),
    case(eager_noise(random.Random, lambda g: g.random()), on_torch, name="python"),
    case(noisy_optimizer, stateful_step),
    case(drifting_teacher, on_torch),
    case(odd_attributes, on_tensorflow),
    case(torch_generator, on_torch),
    case(torch_buffers, on_torch),
    case(tensorflow_generator, on_tensorflow),
    case(
        lambda: tensorflow_generator(True),
        pytest.mark.only("tensorflow"),
        name="tensorflow's global",
    ),
]


def train(make, epochs, *listed, before=lambda model: None, data=(X, Y)):
    keras.backend.clear_session(free_memory=False)  # As a new process, it has no global seed.
    keras.utils.set_random_seed(0)
    before(model := make())
    model.fit(*data, 8, epochs, 0, list(listed), shuffle=False)
    return model


@pytest.mark.compiled(
    "dropout without a seed",
    "recurrent",
    "noisy_loss",
    "tensorflow_generator",
    "odd_attributes",
    "tensorflow's global",
)
@pytest.mark.parametrize("make", MODELS)
def test_resuming_watching_and_a_range_test_change_no_bit(make, tmp_path):
    def range_test(model):
        kerasx.find_learning_rate(model, (X, Y), steps=10, batch_size=8, verbose=0)

    whole = train(make, 3, Resume(tmp_path / "whole"))
    train(make, 1, Resume(tmp_path), callbacks.Evaluate({"other": (X, Y)}), before=range_test)
    assert_same_weights(train(make, 3, Resume(tmp_path)), whole, 0)


@pytest.mark.parametrize("make", [case(recurrent, stateful_step), case(torch_buffers, on_torch)])
def test_layer_state_is_rewound_and_restored_with_the_best_weights(make):
    def outputs(model):
        return model.predict(X, 8, verbose=0)

    plateau = callbacks.ReduceLROnPlateau(patience=1, restore_best_weights=True)
    stopping = callbacks.PatienceStopping(0, 3, restore_best_weights=True)
    best = outputs(train(make, 1))
    for callback in (plateau, stopping):
        np.testing.assert_array_equal(outputs(train(make, 3, Scores([1, 2, 3]), callback)), best)


@stateful_step
def test_a_snapshot_holds_a_recurrent_layers_state():
    model = train(recurrent, 2, snapshots := Snapshots(2))
    copy = snapshots.members()[0]
    assert np.any(values(model.layers[1].states))
    assert_same_weights(values(copy.layers[1].states), values(model.layers[1].states), 0)


def test_generators_of_callbacks_and_data_go_on(tmp_path):
    class Batches(keras.utils.PyDataset):
        num_batches = 1

        def __init__(self):
            super().__init__()
            self.rng, self.scale = np.random.default_rng(0), 1.0

        def on_epoch_begin(self):
            self.scale = self.rng.random()

        def __getitem__(self, index):
            return ones()

    def logs(folder, epochs):
        data, rng = Batches(), np.random.default_rng(1)
        draw = keras.callbacks.LambdaCallback(None, lambda _, logs: logs.update(own=rng.random()))
        listed = [draw, Resume(tmp_path / folder)]
        return counter().fit(data, epochs=epochs, callbacks=listed, verbose=0).history, data.scale

    logs("halves", 2)
    assert logs("halves", 4) == logs("whole", 4)


@on_torch
def test_a_data_loaders_generator_and_a_torch_optimizer_go_on(tmp_path):
    import torch

    class Own(keras.Model):
        def train_step(self, data):
            (loss := ((self(data[0]) - data[1]) ** 2).mean()).backward()
            self.held["adam"].step()
            self.zero_grad()
            return {"loss": loss}

    def run(folder, epochs, test=False):
        pairs = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        data = torch.utils.data.DataLoader(
            pairs, 4, True, generator=torch.Generator().manual_seed(0)
        )
        if test:
            kerasx.find_learning_rate(network(), data, steps=10, verbose=0)
        model = mlp(Own)
        model.held = {"adam": torch.optim.Adam([weight.value for weight in model.weights], 0.05)}
        model.compile()
        model.fit(data, epochs=epochs, callbacks=[Resume(tmp_path / folder)], verbose=0)
        return model

    run("halves", 1, test=True)
    assert_same_weights(run("halves", 3), run("whole", 3), 0)


def test_a_copy_leaves_a_variable_alone_that_it_shares():
    box = Box(keras.Variable(0.0, trainable=False))

    class Shares(layers.Identity):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.box = box

    train(lambda: network(Shares()), 1, snapshots := Snapshots(1))
    box.content.assign(3.0)
    snapshots.members()
    assert values([box.content]) == [3]


@pytest.mark.only("tensorflow")
def test_tokens_may_be_any_bytes_of_any_length(tmp_path):
    import tensorflow as tf

    tokens = tf.constant([[b"caf\xe9"], [b"x" * 20_000], *([b"%d" % n] for n in range(998))])

    def run(sample, epochs):
        (lookup := layers.StringLookup()).adapt(sample)
        model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, layers.Dense(1)])
        model.compile(SGD(0.0), "mse")
        model.fit(tokens, np.ones(1000), 1000, epochs, 0, [Resume(tmp_path)])
        return lookup(tokens).numpy().tolist()

    assert run(tokens, 1) == run(tokens[:9], 2)
    assert (tmp_path / "epoch-000002.zip").stat().st_size < 100_000


def test_state_that_has_lost_its_owner_is_pointed_out(tmp_path):
    def make(**attributes):
        model = network()
        vars(model).update(attributes)
        return model

    train(lambda: make(rng=np.random.default_rng()), 1, Resume(tmp_path))
    with pytest.warns(UserWarning, match="no place for: layer 0 rng"):
        train(make, 2, Resume(tmp_path))


@pytest.mark.only("tensorflow")
def test_tensorflows_stateful_operations_are_pointed_out(tmp_path):
    import tensorflow as tf

    with pytest.warns(UserWarning, match=r"tf.random` \(RandomStandardNormal\)"):
        train(lambda: network(Noise(None, lambda _: tf.random.normal((8,)))), 1, Resume(tmp_path))


class Standardize(layers.Layer):
    """A user's layer that keeps what it learns as Keras's guide to saving says."""

    shift = 0.0

    def adapt(self, data):
        self.shift = float(data.mean())

    def call(self, x):
        return ops.cast(x, "float32") - self.shift

    def save_own_variables(self, store):
        store["shift"] = self.shift

    def load_own_variables(self, store):
        self.shift = float(store["shift"][()])


TOKENS = np.arange(64).reshape(16, 4) ** 2 % 11
WORDS = np.array([["a\nb", "c", "", "d e", "f"][n % 5] for n in TOKENS.flat]).reshape(16, 4)
lookup = {"marks": pytest.mark.only("tensorflow")}  # These layers need it to adapt.
ADAPTED = [
    pytest.param(layers.Normalization, 5 * X + 3, id="normalization"),
    pytest.param(lambda: layers.Discretization(num_bins=4), X, id="bins", **lookup),
    pytest.param(Standardize, X + 3, id="a user's"),
    pytest.param(layers.IntegerLookup, TOKENS, id="integers", **lookup),
    pytest.param(layers.StringLookup, WORDS, id="strings", **lookup),
    pytest.param(
        lambda: layers.TextVectorization(8, output_mode="tf_idf", pad_to_max_tokens=True),
        WORDS[:, :1],
        id="tf-idf",
        **lookup,
    ),
]


def adapted(make, x, sample=None):
    (layer := make()).adapt(x if sample is None else sample)
    inputs = keras.Input(x.shape[1:], dtype="string" if x.dtype.kind == "U" else x.dtype.name)
    outputs = layers.Dense(2, name="head")(ops.cast(layer(inputs), "float32"))
    model = seeded(keras.Model(inputs, outputs), 0)
    model.compile(SGD(0.001), "mse")
    return model


def as_input(x):
    return ops.convert_to_tensor(x.tolist()) if x.dtype.kind == "U" else x


@pytest.mark.parametrize(("make", "x"), ADAPTED)
def test_what_adapt_learned_is_resumed(make, x, tmp_path):
    """The second run adapts to another sample, as one that draws it at random would."""
    data = as_input(x), Y
    whole = train(lambda: adapted(make, x), 3, data=data)
    train(lambda: adapted(make, x), 1, Resume(tmp_path), data=data)
    resumed = train(
        lambda: adapted(make, x, x[:2]),
        3,
        Resume(tmp_path),
        before=lambda model: model.predict(data[0], verbose=0),
        data=data,
    )
    np.testing.assert_array_equal(*(m.predict(data[0], verbose=0) for m in (resumed, whole)))


@pytest.mark.parametrize(("make", "x"), ADAPTED)
def test_what_adapt_learned_is_copied(make, x):
    model = train(lambda: adapted(make, x), 1, snapshots := Snapshots(1), data=(as_input(x), Y))
    ensemble = Ensemble([model, adapted(make, x, x[:2])], shared_start=True)
    expected = model.predict(as_input(x), verbose=0)
    for copy in (snapshots.members()[0], ensemble.members[1], ensemble.uniform_soup()):
        np.testing.assert_allclose(copy.predict(as_input(x), verbose=0), expected, 1e-6)


def test_merged_normalizations_use_their_mean():
    members = [adapted(lambda: layers.Normalization(name="norm"), X + shift) for shift in (0, 2)]
    ensemble = Ensemble(members, merge_layers=["norm"])
    ensemble.predict_members(X, verbose=0)
    ensemble.merge_sub_models()
    expected = adapted(layers.Normalization, X + 1).predict(X, verbose=0)
    np.testing.assert_allclose(ensemble.predict_members(X, verbose=0), [expected] * 2, atol=1e-5)


@pytest.mark.only("tensorflow")
def test_a_soup_of_members_with_other_bins_is_refused():
    members = [adapted(lambda: layers.Discretization(num_bins=4), X + shift) for shift in (0, 2)]
    with pytest.raises(ValueError, match="different vocabularies or bins"):
        Ensemble(members).uniform_soup()


class TwoSteps(keras.Model):
    """A counter that makes a second update, with an optimizer that it keeps in some container."""

    def train_step(self, data):
        logs = super().train_step(data)
        self.second().apply([-ops.ones((1, 1))], self.trainable_weights)
        return logs


def two_steps(hold, second):
    model = counter(cls=TwoSteps)
    model.extra = hold(second)
    type(model).second = lambda self: second
    return model


HOLDERS = [lambda o: o, lambda o: [o], lambda o: {"a": (o,)}, Box]


@stateful_step
@pytest.mark.parametrize("hold", HOLDERS)
def test_an_optimizer_in_any_container_is_steered_and_resumed(hold, tmp_path):
    for epochs in (2, 4):
        model = two_steps(hold, SGD(1.0, momentum=0.5))
        count(model, [callbacks.ExponentialDecay(2.0), Resume(tmp_path)], epochs)
    assert w(model) == pytest.approx((1 + 0.5 + 0.25 + 0.125) + (1 + 1 + 0.75 + 0.5))


@stateful_step
@pytest.mark.parametrize("hold", HOLDERS[:2])
def test_a_range_test_resets_an_optimizer_that_it_has_built(hold):
    model = two_steps(hold, Adagrad(1.0, 3.0, 0.0))
    kerasx.find_learning_rate(model, ones(), steps=10, verbose=0)
    count(model, [], 1)
    assert w(model) == 1 + 1 / 2


@stateful_step
def test_the_optimizer_of_a_model_inside_is_resumed_but_said_to_be_unsteered(tmp_path):
    def compiled(optimizer):
        inner = keras.Sequential([keras.Input((1,)), layers.Identity()])
        inner.compile(optimizer)
        return inner

    for epochs in (2, 3):
        model = two_steps(compiled, SGD(1.0, momentum=0.5))
        with pytest.warns(UserWarning, match="do not steer the optimizer"):
            count(model, [callbacks.ExponentialDecay(2.0), Resume(tmp_path)], epochs)
    assert w(model) == pytest.approx((1 + 0.5 + 0.25) + (1 + 1.5 + 1.75))


def test_a_model_inside_that_was_compiled_for_another_purpose_is_left_alone(tmp_path):
    def make(pretrain):
        inner = mlp()
        if pretrain:
            inner.compile(Adam(), "mse")
            inner.fit(X, Y, verbose=0)
        model = keras.Sequential([keras.Input((4,)), inner])
        model.compile("sgd", "mse")
        return model

    train(lambda: make(True), 1, callbacks.ExponentialDecay(2.0), Resume(tmp_path))
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = train(lambda: make(False), 2, callbacks.ExponentialDecay(2.0), Resume(tmp_path))
    assert model.history.history["learning_rate"] == pytest.approx([0.005, 0.00125])
