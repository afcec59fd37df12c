"""Two pieces that touch the same weights or the same hyperparameter."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import ops
from keras.callbacks import LambdaCallback, SwapEMAWeights
from keras.optimizers import SGD, Adam, AdamW, LossScaleOptimizer

import kerasx
from kerasx import callbacks
from kerasx.callbacks import Resume
from kerasx.optimizers import Averaged, Lookahead, RateMultipliers
from tests.helpers import (
    Scores,
    Trail,
    assert_same_weights,
    both,
    count,
    counter,
    mlp,
    ones,
    regression,
    two_counters,
    w,
)

X, Y = regression(16)


def trained(optimizer, epochs=3, listed=(), **arguments):
    model = mlp()
    model.compile(optimizer, "mse")
    model.fit(X, Y, 8, epochs, 0, list(listed), shuffle=False, **arguments)
    return model


def put(model, value):
    model.set_weights([np.full((1, 1), value, "float32")])


def rewinding(patience=0, factor=0.5):
    return callbacks.ReduceLROnPlateau("val_loss", factor, patience, restore_best_weights=True)


INSIDE = {
    "lookahead": lambda rate: Lookahead(SGD(rate), 2),
    "averaged": lambda rate: Averaged(SGD(rate), 0.5),
    "use_ema": lambda rate: AdamW(rate, 0.5, use_ema=True, ema_momentum=0.5),
    "all": lambda rate: LossScaleOptimizer(
        Lookahead(SGD(rate, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=2), 2), 4.0
    ),
}


@pytest.mark.compiled("all")
@pytest.mark.parametrize("inside", INSIDE.values(), ids=INSIDE)
def test_a_multiplier_around_anything_is_a_larger_rate(inside):
    nested = RateMultipliers(RateMultipliers(inside(0.02), {".*": 2}), {".*": 1.5})
    assert_same_weights(trained(nested), trained(inside(0.06)))
    still = trained(RateMultipliers(inside(0.02), {"hidden": 0}))
    assert_same_weights(still.get_weights()[:2], mlp().get_weights()[:2], 1e-7)


@pytest.mark.only("tensorflow")
@pytest.mark.compiled("lookahead-keras", "use_ema-kerasx", "averaged-kerasx")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model], ids=["keras", "kerasx"])
@pytest.mark.parametrize("kind", ["lookahead", "averaged", "use_ema"])
def test_a_multiplier_around_anything_on_two_replicas(kind, cls):
    with kerasx.distribute.get_strategy("mirrored").scope():
        model = mlp(cls)
        model.compile(RateMultipliers(INSIDE[kind](0.02), {".*": 3}), "mse")
    model.fit(X, Y, 8, 3, 0, shuffle=False)
    assert_same_weights(model, trained(INSIDE[kind](0.06)))


def test_a_constraint_comes_after_all_multipliers():
    model = counter(RateMultipliers(RateMultipliers(SGD(1.0), {".*": 0.25}), {".*": 2}))
    model.weights[0].constraint = keras.constraints.MaxNorm(0.75)
    count(model, [trail := Trail()], 2)
    assert trail.epochs == pytest.approx([0.5, 0.75])


def test_lookahead_follows_a_rewind():
    model = counter(Lookahead(SGD(1.0), 4))
    count(model, [Scores([0] + [1] * 11), rewinding(8, 1e-9)], 12)
    assert w(model) == pytest.approx(1)


@pytest.mark.parametrize("via", ["nothing", "a file"])
@pytest.mark.parametrize("wrapper", [lambda inner: Lookahead(inner, 4), Averaged])
def test_a_wrapper_follows_weights_that_were_set_between_fits(wrapper, via, tmp_path):
    count(model := counter(wrapper(SGD(1.0))), [], 2)
    if via == "a file":
        model.save(tmp_path / "a.keras")
        model = keras.saving.load_model(tmp_path / "a.keras")
    put(model, 100)
    model.optimizer.learning_rate = 0.0
    count(model, [], 2)
    assert w(model) == 100


def test_setting_one_weight_leaves_the_average_of_the_others():
    model = two_counters()
    (late := model.get_layer("late")).trainable = True
    model.compile(Averaged(SGD(1.0)), model.loss)
    count(model, [LambdaCallback(None, lambda *_: late.kernel.assign([[0.0]]))], 5)
    assert both(model) == [3, 0]


def test_lookahead_follows_a_callback_that_sets_the_weights_and_no_other():
    def reset(epoch, logs):
        if epoch == 1:
            put(model, 100)

    count(model := counter(Lookahead(SGD(1.0), 4)), [LambdaCallback(reset)], 5)
    assert w(model) == 102
    model, average = counter(Lookahead(SGD(1.0), 4)), callbacks.PolyakAveraging()
    count(model, [average], 1)
    count(model, [average], 3, initial_epoch=1)
    with average.raw_weights():
        model.train_on_batch(*ones())
        assert w(model) == 2


@pytest.mark.parametrize("wrapper", [Averaged, lambda o: SGD(1.0, use_ema=True, ema_momentum=0.5)])
def test_an_optimizers_average_follows_a_rewind(wrapper):
    count(model := counter(wrapper(SGD(1.0))), [Scores([0, 1, 1, 1]), rewinding(2)], 4)
    assert w(model) == 1


@pytest.mark.parametrize(
    ("optimizer", "listed"),
    [
        (lambda: SGD(1.0), lambda: [callbacks.PolyakAveraging(3)]),
        (lambda: Adam(1.0), lambda: [callbacks.ExponentialMovingAverage(0.5, warmup=False)]),
        (lambda: Averaged(Lookahead(SGD(1.0, 0.5), 3), start_step=3), list),
        (lambda: SGD(1.0, use_ema=True), lambda: [SwapEMAWeights(True)]),
    ],
)
def test_a_rewind_leaves_no_nan_behind(optimizer, listed):
    model, (x, y) = counter(optimizer()), ones()
    hooks = keras.callbacks.CallbackList([rewinding(), *listed()], model=model)
    hooks.on_train_begin()
    for epoch, score in enumerate([5, np.nan, 4, 3, 2]):
        hooks.on_epoch_begin(epoch)
        model.train_on_batch(x + 0 * score, y)
        hooks.on_epoch_end(epoch, {"val_loss": score, "loss": 0})
    model.optimizer.finalize_variable_values(model.trainable_weights)
    hooks.on_train_end()
    assert 1 < w(model) < 4


def test_polyak_after_a_rewound_nan():
    spoil = LambdaCallback(lambda epoch, logs: epoch == 1 and put(model, np.nan))
    listed = [spoil, Scores([5, np.nan, 4, 3, 2]), rewinding(), callbacks.PolyakAveraging(3)]
    count(model := counter(), listed, 5)
    assert w(model) == 2.25


def test_an_optimizer_that_recomputes_the_weights_cannot_be_rewound():
    with pytest.raises(ValueError, match="Ftrl recomputes"):
        count(counter(keras.optimizers.Ftrl()), [Scores([1]), rewinding()], 1)
    with pytest.raises(ValueError, match="not recomputes"):
        count(counter(Lookahead(keras.optimizers.Ftrl())), [], 1)


def with_ema():
    return Adam(0.05, use_ema=True, ema_momentum=0.7)


@pytest.mark.compiled("wrapped-True")
@pytest.mark.parametrize("on_epoch", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda o: o, lambda o: Lookahead(RateMultipliers(o, {}), 4)], ids=["bare", "wrapped"]
)
def test_swapping_the_ema_changes_no_bit_and_resumes(wrap, on_epoch, tmp_path):
    for epochs in (1, 3):
        listed = [SwapEMAWeights(on_epoch), Resume(tmp_path)]
        model = trained(wrap(with_ema()), epochs, listed, validation_data=(X, Y))
    assert_same_weights(model, trained(wrap(with_ema())), 0)
    last = model.history.history["val_loss"][-1]
    assert model.evaluate(X, Y, 8, verbose=0) == pytest.approx(last)


@pytest.mark.parametrize("on_epoch", [False, True])
def test_the_best_weights_are_the_validated_ema(on_epoch, tmp_path):
    model, trail = counter(SGD(1.0, use_ema=True, ema_momentum=0.5)), Trail()
    listed = [
        callbacks.SaveBest(tmp_path / "a.keras"),
        callbacks.PatienceStopping(0.9, 4, 1),
        trail,
        SwapEMAWeights(on_epoch),
    ]
    assert count(model, listed, 9, validate=True)["val_loss"] == [-1, -1.5, -2.25, -3.125]
    assert w(keras.saving.load_model(tmp_path / "a.keras")) == w(model) == 3.125
    assert trail.epochs[:3] == ([1, 1.5, 2.25] if on_epoch else [1, 2, 3])


@pytest.mark.parametrize("on_epoch", [False, True])
def test_a_swap_alone_looks_through_wrappers_and_does_not_disturb_them(on_epoch):
    def inner():
        return RateMultipliers(SGD(1.0, use_ema=True, ema_momentum=0.5), {})

    count(counter(Lookahead(inner(), 3)), [SwapEMAWeights(on_epoch), trail := Trail()], 2, steps=2)
    assert trail.steps == [1, 2, 1.5, 2.5]
    model = counter(RateMultipliers(inner(), {}))
    assert count(model, [SwapEMAWeights(on_epoch)], 2, validate=True)["val_loss"] == [-1, -1.5]


def test_a_swap_without_an_ema_or_of_the_users_own_is_refused():
    class Own(SwapEMAWeights):
        def on_test_end(self, logs=None):
            pass

    with pytest.raises(ValueError, match="use_ema=True"):
        count(counter(), [SwapEMAWeights(), callbacks.TerminateOnNonFinite()], 1)
    with pytest.raises(ValueError, match="Own swaps"):
        count(counter(), [Own(), callbacks.TerminateOnNonFinite()], 1)


def test_weights_that_are_set_while_the_average_is_shown_are_kept(tmp_path):
    for epochs in (2, 3):
        model, average = counter(), callbacks.ExponentialMovingAverage(0.5, warmup=False)
        reset = LambdaCallback(None, lambda epoch, _, m=model: epoch == 1 and put(m, 100))
        with pytest.warns(UserWarning, match="changed while") if epochs == 2 else nullcontext():
            count(model, [reset, average, Resume(tmp_path)], epochs)
    assert w(model) == 100.5
    with average.raw_weights():
        assert w(model) == 101


class Holds(keras.layers.Layer):
    def __init__(self, value, dtype="float32", trainable=False):
        super().__init__()
        initializer = keras.initializers.Constant(value)
        self.held = self.add_weight(
            np.shape(value), initializer, dtype, trainable=trainable, name="held"
        )

    def call(self, x):
        return x + 0 * ops.sum(ops.exp(ops.cast(self.held, x.dtype)))


def holding(*arguments, **keywords):
    model = mlp(middle=[layer := Holds(*arguments, **keywords)])
    model.compile(SGD(0.1, weight_decay=1.0), "mse")
    return model, layer.held


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(("unit", "last"), [("step", 5), ("epoch", 2)])
def test_a_driven_variable_is_neither_averaged_nor_trained(unit, last, trainable):
    model, variable = holding(0.0, trainable=trainable)
    anneal = callbacks.Anneal(variable, kerasx.schedules.LambdaLR(1.0, "step"), unit)
    history = model.fit(X, Y, 8, 3, 0, [anneal, callbacks.PolyakAveraging()]).history
    assert history["held"][-1] == float(ops.convert_to_numpy(variable)) == last


@pytest.mark.parametrize(("value", "dtype"), [([0.0, -np.inf], "float32"), (0.5, "bfloat16")])
def test_an_unusual_constant_passes_through_every_callback(value, dtype, tmp_path):
    for epochs in (1, 2):
        model, variable = holding(value, dtype)
        listed = [
            callbacks.TerminateOnNonFinite(),
            callbacks.PolyakAveraging(),
            callbacks.PatienceStopping(0, 9, monitor="loss", restore_best_weights=True),
            Resume(tmp_path),
        ]
        assert np.isfinite(model.fit(X, Y, 8, epochs, 0, listed).history["loss"]).all()
    assert ops.convert_to_numpy(ops.cast(variable, "float32")).tolist() == value


@pytest.mark.parametrize("wrap", [Lookahead, lambda o: Averaged(LossScaleOptimizer(o, 2.0))])
def test_a_wrappers_hyperparameters_are_those_of_the_optimizer_inside(wrap):
    wrapper = wrap(inner := SGD(1.0, 0.0, weight_decay=0.25))
    assert (wrapper.weight_decay, wrapper.momentum, wrapper.clipnorm) == (0.25, 0, None)
    wrapper.weight_decay, wrapper.clipvalue = 0.5, 0.5
    count(counter(wrapper), [trail := Trail()], 2)
    assert (inner.weight_decay, trail.epochs) == (0.5, [0.5, 0.75])
    assert not hasattr(wrapper, "beta_1")


def test_a_trainers_hyperparameters_are_those_of_its_optimizers():
    ensemble = kerasx.ensemble.Ensemble([counter(), counter()])
    ensemble.compile(lambda: Lookahead(SGD(weight_decay=0.1)), "mse")
    assert ensemble.optimizer.weight_decay == 0.1
    ensemble.optimizer.weight_decay = 0.2
    assert [m.optimizer.inner_optimizer.weight_decay for m in ensemble.members] == [0.2, 0.2]


def test_a_hyperparameter_that_would_not_be_read_is_refused():
    class Forgetful(SGD):
        def __init__(self):
            super().__init__(1.0)
            self.strength = 1.0

    with pytest.raises(ValueError, match="clips in one way"):
        count(counter(SGD(clipnorm=1.0)), [callbacks.Anneal("clipvalue", 0.1)], 1)
    with pytest.raises(ValueError, match="Two callbacks drive"):
        count(counter(), [callbacks.Anneal(name, 0.1) for name in ("clipvalue", "clipnorm")], 1)
    with pytest.raises(ValueError, match="a value that Forgetful uses"):
        count(counter(Forgetful()), [callbacks.Anneal("strength", 0.1)], 1)
    late = counter(SGD(1.0, gradient_accumulation_steps=2))
    count(late, [callbacks.Anneal("clipvalue", 0.25)], 2)
    assert w(late) == 0.25


def test_a_second_fit_goes_on_from_the_ema():
    model = counter(SGD(1.0, use_ema=True, ema_momentum=0.5))
    for _ in range(2):
        count(model, [callbacks.TerminateOnNonFinite()], 2)
    assert w(model) == 2.75
