"""Controllers and annealing, with each other, with schedules and with stock callbacks."""

import csv

import keras
import numpy as np
import pytest
from keras import ops
from keras.optimizers import SGD

from kerasx import callbacks, schedules
from tests.helpers import BACKEND, Scores, Trail, count, counter, ones, w

FLAT = [1.0] * 20


def halving(**arguments):
    return callbacks.ReduceLROnPlateau(factor=0.5, patience=0, **arguments)


def rates(model, listed, epochs, **arguments):
    trail, start = Trail(), w(model)
    history = count(model, [*listed, trail], epochs, **arguments)
    used = np.diff([start, *trail.epochs])
    np.testing.assert_allclose(history["learning_rate"], used, rtol=1e-4, atol=1e-6)
    return pytest.approx(used, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "schedule",
    [schedules.ExponentialLR(1.0, 0.9), keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.9)],
)
def test_plateau_cuts_a_schedule(schedule):
    plateau = halving()
    assert rates(counter(SGD(schedule)), [Scores(FLAT), plateau], 4) == [1, 0.9, 0.405, 0.18225]
    assert plateau.cut_epochs == [2, 3, 4]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("warm_up", ["schedule", "callback"])
def test_cuts_outlast_a_warm_up(warm_up, first):
    listed, rate = [Scores(FLAT), halving()], schedules.LinearWarmup(1.0, 1, 0.5, 1.0)
    if warm_up == "callback":
        rate = 1.0
        listed.append(keras.callbacks.LearningRateScheduler(lambda e, _: 1.0 if e else 0.5))
    listed = listed if first else listed[::-1]
    assert rates(counter(SGD(rate)), listed, 5) == [0.5, 1, 0.5, 0.25, 0.125]


def test_a_schedule_that_has_ended_at_zero_is_not_reduced():
    model, plateau = counter(SGD(schedules.WarmupDecay(1.0, 0.0, "linear"))), halving()
    assert rates(model, [Scores(FLAT), plateau], 2) == [1, 0.5]
    assert plateau.cut_epochs == []
    assert rates(model, [], 4, initial_epoch=2) == [0.5, 0.25]


def test_a_schedule_that_passes_through_zero_is_reduced(capsys):
    model = counter(SGD(schedules.PiecewiseLR([2, 3], [1, 0, 1])))
    assert rates(model, [Scores([1, 1, 0, -1]), halving(verbose=1)], 4) == [1, 1, 0, 0.5]
    assert "from 1 to 0.5" in capsys.readouterr().out


def test_a_relative_scheduler_applies_each_cut_once():
    scheduler = keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9)
    assert rates(counter(), [scheduler, Scores(FLAT), halving()], 3) == [0.9, 0.81, 0.3645]


def test_overwriting_a_cut_rate_is_reported():
    model = counter()
    overwrite = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: setattr(model.optimizer, "learning_rate", 1.0)
    )
    with pytest.warns(UserWarning, match="overwritten a learning rate"):
        count(model, [Scores(FLAT), overwrite, halving()], 4)


def test_stock_plateau_does_not_compound_annealing():
    stock = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1)
    listed = [Scores(FLAT), stock, callbacks.AnnealedLearningRate(1)]
    assert rates(counter(), listed, 4) == [1, 1, 0.5 / 2, 0.25 / 3]


def test_a_threshold_points_the_same_way_below_zero():
    assert rates(counter(), [Scores([-1, -0.95, -1.05, -1.2, 0]), halving(threshold=0.1)], 5) == [
        *(1, 1, 0.5, 0.25, 0.25)
    ]


def test_everything_multiplies():
    listed = [
        Scores(FLAT),
        callbacks.ExponentialDecay(2.0),
        callbacks.LinearDecayOverEpoch(2, 3, 0.5),
        halving(),
    ]
    expected = [1, 2 * 0.5 * 0.75, 3 * 0.25 * 0.5 * 0.5]
    assert rates(counter(SGD(schedules.PiecewiseLR([1, 2], [1, 2, 3]))), listed, 3) == expected


def test_a_floor_does_not_lift_a_warm_up():
    model = counter(SGD(schedules.LinearWarmup(1.0, 4, 0.0, 1.0)))
    assert rates(model, [callbacks.ExponentialDecay(10.0, min_lr=0.6)], 5) == [
        0,
        0.25,
        0.5,
        0.6,
        0.6,
    ]


def test_slow_decay_is_right_after_a_million_steps():
    model = counter()
    model.optimizer.iterations.assign(1_000_000)
    assert rates(model, [callbacks.ExponentialDecay(1.000004)], 1) == [1.000004**-1e6]


def test_a_float_rate_keeps_cuts_but_not_annealing(tmp_path):
    model, path = counter(), tmp_path / "model.keras"
    checkpoint = keras.callbacks.ModelCheckpoint(path)
    count(model, [Scores(FLAT), checkpoint, halving(), callbacks.ExponentialDecay(2.0)], 3)
    assert float(model.optimizer.learning_rate.numpy()) == 0.25
    assert float(keras.saving.load_model(path).optimizer.learning_rate.numpy()) == 0.25
    before = w(model)
    count(model, [], 1)
    assert w(model) - before == 0.25


def test_going_back_to_the_best_weights_at_a_cut():
    trail = Trail()
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=1, restore_best_weights=True)
    count(counter(), [Scores([3, 1, 2, 2, 0]), plateau, trail], 5)
    assert trail.epochs == [1, 2, 3, 4, 2.5]


def test_going_back_restarts_the_average_too():
    model, average = counter(), callbacks.ExponentialMovingAverage(0.5, warmup=False)
    count(model, [Scores([3, 1, 2, 0]), halving(restore_best_weights=True), average], 4)
    assert w(model) == (1.5 + 2.0) / 2


def test_steps_are_updates_under_accumulation():
    model = counter(SGD(schedules.ExponentialLR(1.0, 0.5), gradient_accumulation_steps=3))
    assert rates(model, [callbacks.AnnealedLearningRate(1)], 3, steps=3) == [1, 0.5, 0.125]


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a newer Keras")
@pytest.mark.parametrize("chosen", [None, "fast"])
def test_groups_keep_their_ratio(chosen):
    inputs = keras.Input((1,))
    a, b = (keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name=n) for n in "ab")
    model = keras.Model(inputs, a(inputs) + b(inputs))
    slow, fast = (
        SGD(schedules.LinearWarmup(rate, 1, rate / 2, rate), name=name)
        for name, rate in (("slow", 0.01), ("fast", 0.1))
    )
    optimizer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(slow, {"b/.*": fast}))
    model.compile(optimizer, counter().loss)
    history = count(model, [Scores([1, 1, 0, -1]), halving(optimizer=chosen)], 4)
    assert history["learning_rate_fast"] == pytest.approx([0.05, 0.1, 0.05, 0.05])
    expected = [0.035 if chosen else 0.025, 0.25]
    assert [weight.item() for weight in model.get_weights()] == pytest.approx(expected)


def test_an_unknown_optimizer_name_lists_the_known():
    with pytest.raises(ValueError, match="one of the model's optimizers: main"):
        count(counter(SGD(name="main")), [callbacks.LinearDecay(1, 2, 0.5, optimizer="mian")], 1)


def test_loggers_show_the_rate_in_force(tmp_path):
    listed = [keras.callbacks.CSVLogger(tmp_path / "log.csv"), callbacks.ExponentialDecay(2.0)]
    count(counter(), listed, 3, validate=True, validation_freq=2)
    with open(tmp_path / "log.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["learning_rate"]) for row in rows] == pytest.approx([1, 0.5, 0.25])
    assert [row["val_loss"] for row in rows] == ["NA", "-1.5", "NA"]


@pytest.mark.only("tensorflow")
def test_tensorboard_shows_the_rate_in_force(tmp_path):
    import tensorflow as tf

    board = keras.callbacks.TensorBoard(tmp_path, write_graph=False)
    count(counter(), [board, callbacks.ExponentialDecay(2.0)], 3)
    (events,) = (tmp_path / "train").iterdir()
    logged = [
        float(tf.make_ndarray(value.tensor))
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
        if value.tag == "epoch_learning_rate"
    ]
    assert logged == pytest.approx([1, 0.5, 0.25])


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_momentum_follows_its_ramp(steps_per_execution):
    model = counter(SGD(1.0, momentum=0.5), steps_per_execution=steps_per_execution)
    history = count(model, [callbacks.MomentumAdjustor(0.9, 1, 5)], 6, steps=2)
    ramp, velocity, expected = [0.5, 0.6, 0.7, 0.8, 0.9, 0.9], 0, 0
    for momentum in np.repeat(ramp, 2):
        velocity = momentum * velocity + 1
        expected += velocity
    assert history["momentum"] == pytest.approx(ramp)
    assert w(model) == pytest.approx(expected, rel=1e-5)


def test_momentum_cannot_be_raised_from_zero():
    with pytest.raises(ValueError, match="momentum above 0"):
        count(counter(), [callbacks.MomentumAdjustor(0.9, 1, 5)], 1)


@pytest.mark.parametrize("unit", ["step", "epoch"])
def test_weight_decay_follows_a_schedule(unit):
    model = counter(jit_compile=BACKEND != "torch", steps_per_execution=2)
    count(model, [callbacks.Anneal("weight_decay", schedules.ExponentialLR(0.5, 0.5), unit)], 2, 2)
    expected = 0
    for step in range(4):
        expected = expected * (1 - 0.5 * 0.5 ** (step if unit == "step" else step // 2)) + 1
    assert w(model) == pytest.approx(expected)
    assert model.optimizer.weight_decay is None


def test_adams_beta_follows_a_schedule():
    driven, plain = counter(keras.optimizers.Adam(0.1)), counter(keras.optimizers.Adam(0.1, 0.5))
    x = np.arange(1, 5, dtype="float32")[:, None]
    for model, listed in ((driven, [callbacks.Anneal("beta_1", 0.5)]), (plain, [])):
        model.fit(x, x, batch_size=1, shuffle=False, callbacks=listed, verbose=0)
    assert w(driven) == pytest.approx(w(plain))


def test_one_losss_weight_follows_a_schedule():
    inputs = keras.Input((1,))
    heads = [
        keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name=n) for n in "ab"
    ]
    model = keras.Model(inputs, [head(inputs) for head in heads])
    model.compile(SGD(1.0), [counter().loss] * 2, loss_weights=[2.0, 1.0])
    x, y = ones(3)
    anneal = callbacks.Anneal("loss_weights.b", schedules.ExponentialLR(1.0, 0.5))
    model.fit(x, [y, y], batch_size=1, callbacks=[anneal], verbose=0)
    assert [weight.item() for weight in model.get_weights()] == pytest.approx([6, 1.75])


def test_any_variable_follows_a_schedule():
    beta = keras.Variable(0.0, trainable=False, name="beta")
    model = counter()
    model.compile(SGD(1.0), lambda y, output: -beta * keras.ops.mean(output))
    anneal = callbacks.Anneal(beta, schedules.ExponentialLR(1.0, 0.5))
    history = count(model, [anneal], 2, steps=2, validate=True)
    assert history["beta"] == pytest.approx([0.5, 0.125])
    assert history["val_loss"] == pytest.approx([-0.5 * 1.5, -0.125 * 1.875])


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([callbacks.Anneal("momentun", 0.5)], "hyperparameter of SGD: .*momentum"),
        ([callbacks.Anneal("loss_weights.c", 0.5)], "an index or one of"),
        (
            [callbacks.Anneal("momentum", 0.5), callbacks.MomentumAdjustor(0.9, 1, 2)],
            "Two callbacks",
        ),
    ],
)
def test_a_bad_target_is_refused_before_the_first_step(listed, message):
    model = counter(SGD(1.0, momentum=0.5))
    with pytest.raises(ValueError, match=message):
        count(model, listed, 1)
    assert w(model) == 0


class Constant(SGD):
    @SGD.learning_rate.getter
    def learning_rate(self):
        return ops.convert_to_tensor(1.0)


class Halved(SGD):
    @SGD.learning_rate.getter
    def learning_rate(self):
        return super().learning_rate / 2


class OwnUpdate(SGD):
    def apply(self, grads, trainable_variables=None):
        self.iterations.assign_add(1)


def test_an_optimizer_that_ignores_its_rate_is_refused_before_it_trains():
    model = counter(Constant(1.0))
    with pytest.raises(RuntimeError, match="learning rate of Constant"):
        count(model, [callbacks.ExponentialDecay(2.0)], 3)
    assert w(model) == 0


def test_an_update_that_never_asks_for_the_rate_is_refused():
    with pytest.raises(RuntimeError, match="learning rate of OwnUpdate"):
        count(counter(OwnUpdate(1.0)), [callbacks.ExponentialDecay(2.0)], 3)


@pytest.mark.parametrize(
    ("optimizer", "callback", "expected"),
    [
        (Halved, callbacks.ExponentialDecay(2.0), [2, 1, 0.5]),
        (Constant, callbacks.StochasticWeightAveraging(9, every_steps=1), [1, 1, 1]),
        (Constant, callbacks.TerminateOnNonFinite(), [1, 1, 1]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*averages nothing")
def test_an_overridden_rate_is_logged_as_used(optimizer, callback, expected):
    assert rates(counter(optimizer(4.0)), [callback], 3) == expected


@pytest.mark.parametrize(
    "ours", [callbacks.ExponentialDecay(1.0), callbacks.TerminateOnNonFinite()]
)
def test_a_rate_that_is_changed_after_the_step_is_logged_as_used(ours):
    model = counter()
    halve = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(
            halve.model.optimizer, "learning_rate", halve.model.optimizer.learning_rate / 2
        )
    )
    assert rates(model, [halve, ours], 3) == [1, 0.5, 0.25]


def test_an_unsteered_schedule_under_accumulation_is_logged_as_used():
    model = counter(SGD(schedules.ExponentialLR(1.0, 0.5), gradient_accumulation_steps=2))
    history = count(model, [callbacks.TerminateOnNonFinite()], 1, steps=3)
    assert history["learning_rate"] == pytest.approx([w(model)])


def test_a_new_rate_between_fits_is_a_new_base():
    model = counter()
    listed = [Scores([1, 1, 1, 0, -1]), halving()]
    count(model, listed, 3)
    model.optimizer.learning_rate = 2.0
    relative = keras.callbacks.LearningRateScheduler(lambda _, rate: min(rate, 3.0))
    assert rates(model, [*listed, relative], 5, initial_epoch=3) == [2, 2]
