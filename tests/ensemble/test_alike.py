"""Members of one architecture are traced once. Each must still train as it would alone."""

import contextlib

import keras
import pytest
from keras import layers

import kerasx
from kerasx import callbacks
from kerasx.ensemble import Ensemble, alike, joint
from tests.helpers import Interrupt, assert_same_logs, assert_same_weights, regression, seeded

BACKEND = keras.backend.backend()
pytestmark = pytest.mark.only("tensorflow", "jax", reason="torch traces nothing")
X, Y = regression(size=45)
FIT = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


@pytest.fixture
def traced(monkeypatch):
    """The members whose own step has been traced."""
    seen, train_one = set(), joint._train_one

    def noting(member, *args):
        seen.add(member)
        return train_one(member, *args)

    monkeypatch.setattr(joint, "_train_one", noting)
    return seen


def chain(index, *middle, **first):
    parts = [layers.Dense(5, **{"activation": "tanh"} | first), *middle, layers.Dense(2)]
    return seeded(keras.Sequential([keras.Input((4,)), *parts]), index)


def graph(index, join=lambda a, b: a + 2 * b, **call):
    x = keras.Input((4,))
    hidden = layers.Dense(4, "relu", kernel_regularizer="l2", activity_regularizer="l1")(x)
    output = layers.Dense(2)(layers.BatchNormalization()(join(hidden, x), **call))
    return seeded(keras.Model(x, output), index)


def sgd(index=0, **settings):
    return keras.optimizers.SGD(**{"learning_rate": 0.05, "momentum": 0.9} | settings)


def assert_as_alone(ensemble, member, optimizer):
    for index, own in enumerate(ensemble.members):
        alone = member(index)
        alone.compile(optimizer(index), "mse", run_eagerly=True)
        alone.fit(X, Y, **FIT)
        assert_same_weights(own, alone, 1e-4)


def fitted(member, optimizer, **settings):
    ensemble = Ensemble([member(index) for index in range(4)])
    ensemble.compile([optimizer(index) for index in range(4)], "mse", **settings)
    ensemble.fit(X, Y, **FIT)
    return ensemble


def adam(index):
    return keras.optimizers.AdamW(0.01 * (index + 1), 0.5, global_clipnorm=0.1)


@pytest.mark.parametrize(
    ("member", "optimizer"),
    [
        (graph, adam),
        (chain, lambda i: sgd(learning_rate=kerasx.schedules.WarmupDecay(0.1), use_ema=True)),
    ],
    ids=["graph", "chain"],
)
def test_like_members_are_traced_once_and_train_as_they_would_alone(member, optimizer, traced):
    ensemble = fitted(member, optimizer, jit_compile=True)
    assert traced == {ensemble.members[0]}
    assert_as_alone(ensemble, member, optimizer)


def undecayed():
    optimizer = sgd(weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


def frozen(index):
    member = chain(index)
    member.layers[0].trainable = False
    return member


def scaled(factor):
    return lambda index: chain(index, activation=lambda x: factor * x)


def tight(index):
    return chain(index, kernel_constraint=keras.constraints.MaxNorm(0.1))


def twice(place):
    def member(index):
        middle = [layers.Activation("relu"), layers.Dense(5), layers.Dense(5)]
        return chain(index, *middle[:place], middle[0], *middle[place:])

    return member


def overwritten(index):
    member = chain(index)
    member.weights[0].overwrite_with_gradient = True
    return member


def scheduled(steps):
    return lambda: sgd(learning_rate=keras.optimizers.schedules.CosineDecay(0.1, steps))


ODD_ONES = {
    "activation": (chain, lambda i: chain(i, activation="relu"), sgd, sgd),
    "closure": (scaled(1), scaled(0.5), sgd, sgd),
    "constraint": (chain, tight, sgd, sgd),
    "frozen": (chain, frozen, sgd, sgd),
    "constant": (graph, lambda i: graph(i, lambda a, b: a + 3 * b), sgd, sgd),
    "wiring": (graph, lambda i: graph(i, lambda a, b: b + 2 * a), sgd, sgd),
    "inference": (graph, lambda i: graph(i, training=False), sgd, sgd),
    "reuse": (twice(2), twice(3), sgd, sgd),
    "overwritten": (chain, overwritten, sgd, sgd),
    "momentum": (chain, chain, sgd, lambda: sgd(momentum=0.5)),
    "decay": (chain, chain, lambda: sgd(weight_decay=0.5), undecayed),
    "schedule": (chain, chain, scheduled(9), scheduled(5)),
    "function": (chain, chain, *(lambda r=r: sgd(learning_rate=lambda: r) for r in (0.1, 0.01))),
}


@pytest.mark.compiled("closure", "frozen", "schedule")
@pytest.mark.parametrize("name", ODD_ONES)
def test_a_member_that_differs_keeps_its_own_step(name, traced):
    usual, odd, usual_optimizer, odd_optimizer = ODD_ONES[name]
    ensemble = Ensemble([usual(0), usual(1), usual(2), odd(3)])
    ensemble.compile([*(usual_optimizer() for _ in range(3)), odd_optimizer()], "mse")
    ensemble.fit(X[:8], Y[:8], verbose=0)
    assert len(traced) == 4
    if name not in ("closure", "function"):  # Those are never known to be alike.
        ensemble = Ensemble([usual(index) for index in range(4)])
        ensemble.compile([usual_optimizer() for _ in range(4)], "mse")
        for member in ensemble.members:
            member.optimizer.build(member.trainable_weights)
        assert alike.rows(ensemble)


def freeze(layer):
    def change(members):
        for member in members:
            for index, own in enumerate(member.layers):
                own.trainable = index != layer

    return change


CHANGES = {
    "clipping": [lambda m: None, lambda m: setattr(m[0].optimizer, "clipnorm", 0.01)],
    "one frozen": [lambda m: None, lambda m: freeze(0)(m[:1])],
    "another frozen": [lambda m: None, freeze(1), freeze(2)],
    "own loss": [lambda m: m[0].compile(m[0].optimizer, "mae")],
}


@pytest.mark.compiled("one frozen")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_compile_does_what_it_does_on_the_plain_path(name):
    def run(steps):
        ensemble = Ensemble([chain(i, layers.Dense(5), layers.Dense(5)) for i in range(4)])
        ensemble.compile(sgd, "mse", steps_per_execution=steps, jit_compile=True)
        for size, change in enumerate(CHANGES[name], 4):
            change(ensemble.members)
            ensemble.train_on_batch(X[:size], Y[:size])
        return ensemble

    assert_same_weights(run("auto"), run(1))


def test_a_loss_that_reads_the_members_sees_each_one(traced):
    members = [chain(index) for index in range(4)]
    ensemble = Ensemble(members)

    def loss(y_true, y_pred):
        return keras.losses.mean_squared_error(y_true, y_pred) + members[3].weights[0][0, 0]

    ensemble.compile("sgd", loss)
    ensemble.fit(X[:8], Y[:8], verbose=0)
    assert len(traced) == 4


@pytest.mark.compiled("bagging")
@pytest.mark.parametrize(
    "how",
    [{"bagging": True}, {"own_order": True}, {"folds": True}],
    ids=["bagging", "own_order", "folds"],
)
def test_own_examples_give_the_weights_and_logs_of_the_plain_path(how, traced):
    ensembles, histories = [], []
    for steps, count in (("auto", 1), (1, 5)):
        ensembles.append(Ensemble([chain(index) for index in range(4)], seed=1, **how))
        ensembles[-1].compile(sgd, "mse", metrics=["mae"], steps_per_execution=steps)
        histories.append(ensembles[-1].fit(X, Y, **FIT | {"shuffle": "bagging" not in how}).history)
        assert len(traced) == count
    assert_same_weights(*ensembles)
    assert_same_logs(*histories)


@pytest.mark.only("jax", reason="TensorFlow does not stack Dropout")
def test_each_member_draws_its_own_masks(traced):
    def member(index):
        return chain(index, layers.Dropout(0.5, seed=index))

    ensemble = fitted(member, sgd)
    assert len(traced) == 1
    assert_as_alone(ensemble, member, sgd)


def test_what_is_changed_between_calls_is_seen(traced):
    def run(steps):
        def change(epoch, logs):
            ensemble.members[2].optimizer.learning_rate = 0.01 * epoch
            ensemble.members[1].set_weights(ensemble.members[3].get_weights())

        ensemble = Ensemble([chain(index) for index in range(4)])
        ensemble.compile(sgd, "mse", steps_per_execution=steps)
        ensemble.fit(X, Y, **FIT, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=change)])
        ensemble.fit_member(3, X, Y, **FIT)
        ensemble.train_on_batch(X[:8], Y[:8])
        return ensemble

    stacked = run("auto")
    assert len(traced) == 1
    assert_same_weights(stacked, run(1))


def test_a_resumed_run_ends_on_the_same_bits(tmp_path, traced):
    def run(folder, *listed):
        traced.clear()
        ensemble = Ensemble([graph(index) for index in range(4)])
        ensemble.compile(adam, "mse", jit_compile=True)
        resume = callbacks.Resume(tmp_path / folder, every_steps=4)
        with contextlib.suppress(KeyboardInterrupt):
            ensemble.fit(
                kerasx.data.batches((X, Y), 8), epochs=3, verbose=0, callbacks=[resume, *listed]
            )
        assert len(traced) == 1
        return ensemble

    assert int(run("cut", Interrupt(1)).optimizer.iterations.numpy()) < 18
    assert_same_weights(run("cut"), run("whole"), 0)
