"""Each member trains as it would alone, however many steps run in a call."""

import contextlib

import keras
import pytest
from keras import layers

import kerasx
from kerasx import callbacks
from kerasx.ensemble import Ensemble
from tests.helpers import Interrupt, assert_same_logs, assert_same_weights, regression, seeded

X, Y = regression(size=45)
FIT = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def chain(index, *middle):
    parts = [layers.Dense(5, "tanh"), *middle, layers.Dense(2)]
    return seeded(keras.Sequential([keras.Input((4,)), *parts]), index)


def graph(index):
    x = keras.Input((4,))
    hidden = layers.Dense(4, "relu", kernel_regularizer="l2", activity_regularizer="l1")(x)
    output = layers.Dense(2)(layers.BatchNormalization()(hidden + 2 * x))
    return seeded(keras.Model(x, output), index)


def sgd(index=0, **settings):
    return keras.optimizers.SGD(**{"learning_rate": 0.05, "momentum": 0.9} | settings)


def assert_as_alone(ensemble, member, optimizer):
    for index, own in enumerate(ensemble.members):
        alone = member(index)
        alone.compile(optimizer(index), "mse", run_eagerly=True)
        alone.fit(X, Y, **FIT)
        assert_same_weights(own, alone, 1e-4)


def fitted(member, optimizer):
    ensemble = Ensemble([member(index) for index in range(4)])
    ensemble.compile([optimizer(index) for index in range(4)], "mse")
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
def test_members_train_as_they_would_alone(member, optimizer):
    ensemble = fitted(member, optimizer)
    assert_as_alone(ensemble, member, optimizer)


@pytest.mark.compiled("bagging")
@pytest.mark.parametrize(
    "how",
    [{"bagging": True}, {"own_order": True}, {"folds": True}],
    ids=["bagging", "own_order", "folds"],
)
def test_own_examples_give_the_weights_and_logs_of_single_steps(how):
    ensembles, histories = [], []
    for steps in ("auto", 1):
        ensembles.append(Ensemble([chain(index) for index in range(4)], seed=1, **how))
        ensembles[-1].compile(sgd, "mse", metrics=["mae"], steps_per_execution=steps)
        histories.append(ensembles[-1].fit(X, Y, **FIT | {"shuffle": "bagging" not in how}).history)
    assert_same_weights(*ensembles)
    assert_same_logs(*histories)


def test_each_member_draws_its_own_masks():
    def member(index):
        return chain(index, layers.Dropout(0.5, seed=index))

    ensemble = fitted(member, sgd)
    assert_as_alone(ensemble, member, sgd)


def test_what_is_changed_between_calls_is_seen():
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

    assert_same_weights(run("auto"), run(1))


def test_a_resumed_run_ends_on_the_same_bits(tmp_path):
    def run(folder, *listed):
        ensemble = Ensemble([graph(index) for index in range(4)])
        ensemble.compile(adam, "mse")
        resume = callbacks.Resume(tmp_path / folder, every_steps=4)
        with contextlib.suppress(KeyboardInterrupt):
            ensemble.fit(
                kerasx.data.batches((X, Y), 8), epochs=3, verbose=0, callbacks=[resume, *listed]
            )
        return ensemble

    assert int(run("cut", Interrupt(1)).optimizer.iterations.numpy()) < 18
    assert_same_weights(run("cut"), run("whole"), 0)
