import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD, RMSprop

import kerasx
from kerasx.optimizers import SAM
from tests.helpers import assert_same_logs, assert_same_weights, mlp, regression, values
from tests.trainer.nets import Given

X, Y = regression(16)


def gradient(weights, x, y):
    a, b, c, d = weights
    h = np.tanh(x @ a + b)
    out = 2 * (h @ c + d - y) / y.size
    back = out @ c.T * (1 - h * h)
    return [x.T @ back, back.sum(0), h.T @ out, out.sum(0)]


def by_hand(rho=0.3, adaptive=False, together=1, seed=0):
    """Two epochs of SGD at batch 8, where `together` batches make an update."""
    weights, found = [np.float64(w) for w in mlp(seed=seed).get_weights()], []
    for x, y in [*zip(np.split(X, 2), np.split(Y, 2), strict=True)] * 2:
        sizes = [abs(w) if adaptive else 1 for w in weights]
        slopes = [s * g for s, g in zip(sizes, gradient(weights, x, y), strict=True)]
        norm = np.sqrt(sum(np.sum(g * g) for g in slopes))
        up = [w + rho * s * g / norm for w, s, g in zip(weights, sizes, slopes, strict=True)]
        found.append(gradient(up, x, y))
        if len(found) == together:
            weights = [w - 0.1 * np.mean(gs, 0) for w, *gs in zip(weights, *found, strict=True)]
            found = []
    return weights


def fit(model, optimizer, epochs=2, batch=8, **settings):
    model.compile(optimizer, "mse", **settings)
    model.fit(X, Y, batch, epochs, 0, shuffle=False)
    return model


@pytest.mark.parametrize(
    ("adaptive", "together", "cls"),
    [(False, 1, keras.Model), (True, 1, kerasx.Model), (False, 2, keras.Model)],
)
def test_it_matches_numpy(adaptive, together, cls):
    inner = SGD(0.1, gradient_accumulation_steps=together if together > 1 else None)
    assert_same_weights(fit(mlp(cls), SAM(inner, 0.3, adaptive)), by_hand(0.3, adaptive, together))


def noisy(seed=None):
    keras.utils.set_random_seed(1)
    return mlp(middle=[layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5, seed=seed)])


class Codebook(layers.Layer):
    def build(self, shape):
        self.book = self.add_weight((), "zeros", trainable=False, name="embeddings")

    def call(self, x):
        self.book.assign_add(0.125)
        return x + self.book


def stateful():
    keras.utils.set_random_seed(1)
    first = [keras.Input((4,), 8), layers.Reshape((2, 2)), Codebook()]
    return keras.Sequential([*first, layers.SimpleRNN(2, stateful=True)])


class Lazy(keras.Model):
    """Its layers are built by the first step."""

    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(1)
        start = keras.initializers.Constant(np.arange(8).reshape(4, 2) / 8)
        self.dense, self.noise = layers.Dense(2, kernel_initializer=start), layers.Dropout(0.5)

    def call(self, x, training=False):
        self.add_loss(0.1 * ops.mean(ops.square(out := self.dense(x))))
        return self.noise(out, training=training)


@pytest.mark.parametrize("make", [noisy, Lazy, stateful])
def test_at_no_distance_it_is_its_optimizer(make):
    """So the second pass has the masks of the first, and moves no statistic, seed or metric."""
    ours, plain = (
        fit(make(), optimizer, metrics=["mae"]) for optimizer in (SAM(SGD(0.1), 0), SGD(0.1))
    )
    assert_same_weights(values(ours.variables), values(plain.variables))
    assert_same_logs(ours.history.history, plain.history.history)


def test_logs_and_statistics_are_those_of_the_first_pass():
    ours, plain = (
        fit(noisy(), optimizer, 1, 16, metrics=["mae"])
        for optimizer in (SAM(SGD(0.1), 1), SGD(0.1))
    )
    assert_same_logs(ours.history.history, plain.history.history)
    assert_same_weights(*(values(model.non_trainable_variables) for model in (ours, plain)))
    assert np.abs(ours.get_weights()[0] - plain.get_weights()[0]).max() > 0.01


def squared(networks, batch, step):
    return {name: ops.square(net(batch[0]) - batch[1]) for name, net in networks.items()}


def several(kind):
    nets = [mlp(), mlp(seed=1)]
    if kind == "ensemble":
        return fit(kerasx.ensemble.Ensemble(nets), lambda: SAM(SGD(0.1), 0.3)), nets
    model = Given(dict(zip("ab", nets, strict=True)), squared)
    model.compile({name: SAM(SGD(0.1), 0.3) for name in "ab"}, [("a", "b")])
    model.fit(X, Y, 8, 2, 0, shuffle=False)
    return model, nets


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.only("tensorflow"))])
@pytest.mark.parametrize("kind", ["trainer", "ensemble"])
def test_each_network_of_a_trainer_has_its_own_ascent(kind, replicas, request):
    scope = request.getfixturevalue("mirrored").scope if replicas == 2 else contextlib.nullcontext
    with scope():
        _, nets = several(kind)
    for seed, net in enumerate(nets):
        assert_same_weights(net, by_hand(seed=seed))


def test_both_passes_of_a_gan_have_the_same_noise():
    def trained(wrap):
        gan = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(seed=1, outputs=1), 4, 2)
        gan.compile(wrap(SGD(0.1)), wrap(SGD(0.1)), "wasserstein", penalties={"wgan_gp": 1.0})
        gan.fit(X, None, 4, 2, 0, shuffle=False)
        return gan

    assert_same_weights(trained(lambda inner: SAM(inner, 0)), trained(lambda inner: inner))


def test_a_step_that_calls_the_stock_one_has_both_passes():
    class Logging(keras.Model):
        def train_step(self, *args):
            return super().train_step(*args)

    assert_same_weights(fit(mlp(Logging), SAM(SGD(0.1), 0.3)), by_hand())


def test_rho_is_its_own():
    optimizer = SAM(RMSprop(rho=0.5), 0.25)
    assert (optimizer.rho, optimizer.optimizer.rho) == (0.25, 0.5)


def test_without_a_second_pass_it_raises():
    weight = keras.Variable(1.0)
    with pytest.raises(ValueError, match="SAM needs a second"):
        SAM("sgd").apply([ops.ones(())], [weight])
    assert float(weight) == 1
    with pytest.raises(ValueError, match="no SAM inside"):
        SAM(kerasx.optimizers.Lookahead(SAM("sgd")))


@pytest.mark.only("torch")
def test_torchs_own_modules_see_one_pass():
    import torch

    def trained(optimizer):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))
        model = mlp(middle=[layers.TorchModuleWrapper(module, output_shape=(None, 8))])
        return [*fit(model, optimizer).get_weights(), module[0].running_mean.numpy()]

    assert_same_weights(trained(SAM(SGD(0.1), 0)), trained(SGD(0.1)))
