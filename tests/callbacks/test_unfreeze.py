"""Unfreeze, against NumPy and against runs that were never broken."""

import pickle

import keras
import numpy as np
import pytest
from keras.layers import BatchNormalization, Dense
from keras.optimizers import SGD, Adam, AdamW, LossScaleOptimizer

import kerasx
from kerasx import callbacks, optimizers
from kerasx._util._variables import to_numpy
from kerasx.callbacks import Unfreeze
from tests.helpers import (
    BACKEND,
    OLD_KERAS,
    Interrupt,
    Scores,
    assert_same_logs,
    assert_same_weights,
    both,
    count,
    counter,
    downhill,
    in_jobs,
    mlp,
    regression,
    seeded,
    skip_on_old_keras,
    two_counters,
    values,
    w,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Unfreeze has a stage")
X, Y = regression(12)
# Tracing takes most of the time, so only the tests of the compiled step have it.
EAGER = {"run_eagerly": BACKEND == "tensorflow"}


def fit(model, listed, epochs, **arguments):
    arguments = {"batch_size": 6, "shuffle": False, "verbose": 0} | arguments
    return model.fit(X, Y, epochs=epochs, callbacks=listed, **arguments).history


def counters(optimizer, **arguments):
    model = two_counters()
    model.compile(optimizer, downhill, **EAGER | arguments)
    return model


def trained(model):
    return ["/".join(weight.path.split("/")[-2:]) for weight in model.trainable_weights]


def chain(names="abc"):
    return seeded(keras.Sequential([keras.Input((4,)), *(Dense(2, name=n) for n in names)]), 0)


def adamw_by_hand(weights, first_steps, decayed, steps):
    """Two linear layers without biases, on all of the data in each step."""
    (a, b), moments = [w.astype("float64") for w in weights], np.zeros((2, 2)).tolist()
    for step in range(steps):
        error = 2 * (X @ a @ b - Y) / Y.size
        for i, (own, g) in enumerate([(a, X.T @ error @ b.T), (b, (X @ a).T @ error)]):
            if step >= first_steps[i]:
                m, v = moments[i] = (
                    0.9 * moments[i][0] + 0.1 * g,
                    0.999 * moments[i][1] + g * g / 1e3,
                )
                t = step + 1 - first_steps[i]
                rate = 0.05 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
                own -= own * 0.05 * 0.5 * decayed[i] + rate * m / (np.sqrt(v) + 1e-7)
    return [a, b]


def twins(cls=keras.Model):
    """Two kernels with one path and one shape."""
    inputs = keras.Input((4,))
    # On torch, Keras itself never clears the gradient of one of them.
    names = ["first", "second"] if BACKEND == "torch" else ["twin", "twin"]
    layers = [Dense(4, use_bias=False, name=name) for name in names]
    for layer in layers:
        layer.build((None, 4))
    first, second = (keras.Sequential([layer]) for layer in layers)
    assert [layer.kernel.path for layer in layers] == [f"{name}/kernel" for name in names]
    return seeded(cls(inputs, second(first(inputs))[:, :2]), 0), layers


def check_adamw(model, layers, optimizer):
    start = model.get_weights()
    optimizer.exclude_from_weight_decay([layers[0].kernel])
    model.compile(optimizer, "mse")
    fit(model, [Unfreeze({2: layers[0]})], 4, batch_size=12)
    a, b = adamw_by_hand([start[0], start[1][:, :2]], (2, 0), (False, True), 4)
    assert_same_weights([model.get_weights()[0], model.get_weights()[1][:, :2]], [a, b], 1e-4)
    assert model.optimizer is optimizer
    assert to_numpy(optimizer.iterations) == 4


def test_adamw_keeps_its_slots_and_exclusions():
    check_adamw(*twins(), AdamW(0.05, weight_decay=0.5))


@pytest.mark.only("tensorflow")
def test_on_two_replicas(mirrored):
    with mirrored.scope():
        check_adamw(*twins(kerasx.Model), AdamW(0.05, weight_decay=0.5))


@pytest.mark.only("tensorflow")
def test_a_stock_model_on_two_replicas(mirrored):
    with mirrored.scope():
        check_adamw(*twins(), AdamW(0.05, weight_decay=0.5))


@pytest.mark.compiled("Adam", "RAdam", "accumulating")
@pytest.mark.parametrize("name", ["Adam", "Adamax", "Lamb", "AdaBelief", "RAdam", "accumulating"])
def test_a_weight_that_is_thawed_late_trains_as_under_a_new_optimizer(name):
    def made():
        if name == "accumulating":
            return optimizers.Lookahead(Adam(0.01, gradient_accumulation_steps=2), 99)
        return (getattr(keras.optimizers, name, None) or getattr(optimizers, name))(0.01)

    model, new, late = two_counters(), counter(made()), 1000
    model.compile(made(), downhill)
    count(model, [stages := Unfreeze({2: "late"})], 1, steps=2)
    leaf = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    leaf.variables[0].assign(late)  # As after so many batches.
    count(model, [stages], 3, steps=2, initial_epoch=1)
    count(model, [], 4, steps=8, initial_epoch=3)
    count(new, [], 1, steps=10)
    assert both(model)[1] == pytest.approx(w(new), 1e-4)
    if name == "Adam":  # Under a steady gradient, each update is the learning rate.
        assert w(new) == pytest.approx(0.1, 1e-3)


STOCK = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl", "Lamb", "Lion", "Muon", "Nadam"]


@pytest.mark.parametrize("name", [*STOCK, "RMSprop", "ScheduleFreeAdamW"])
def test_any_optimizer_trains_the_rest_as_if_nothing_were_thawed(name):
    if not hasattr(keras.optimizers, name):
        pytest.skip("not in this Keras")
    if name == "Muon":
        skip_on_old_keras("has a Muon that cannot train", "tensorflow")
    ends = []
    for listed in ([], [Unfreeze({2: "late"})]):
        model = two_counters()
        model.get_layer("early").set_weights([np.ones((1, 1))])
        model.compile(getattr(keras.optimizers, name)(0.1), downhill)
        if not listed:  # Built inside a trace, ScheduleFreeAdamW would start anew at every step.
            model.optimizer.build(model.trainable_variables)
        count(model, listed, 4, steps=2)
        ends.append(both(model))
    assert ends[0][0] == ends[1][0] != 1
    assert ends[0][1] == 0 != ends[1][1]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        # Three steps an epoch, of which "late" sits out the first three.
        (lambda: SGD(1.0, gradient_accumulation_steps=2), [3, 1.5]),
        (lambda: optimizers.Lookahead(SGD(1.0), 2), [3, 1.5]),
        (lambda: optimizers.Averaged(SGD(1.0)), [3.5, 1]),
        (lambda: SGD(1.0, use_ema=True, ema_momentum=0.5), [5.03125, 2.125]),
    ],
    ids=["accumulation", "lookahead", "averaged", "use_ema"],
)
def test_state_that_derives_from_the_weights(make, expected):
    model = counters(make())
    model.set_weights([np.full((1, 1), 10.0)] * 2)
    count(model, [Unfreeze({1: "late"})], 2, steps=3)
    assert both(model) == pytest.approx([10 + x for x in expected])


def test_the_loss_scale_goes_on():
    model = counters(LossScaleOptimizer(optimizers.Lookahead(SGD(1.0), 2), 4.0, 2))
    count(model, [Unfreeze({1: "late"})], 2, steps=3)
    assert float(model.optimizer.dynamic_scale.numpy()) == 32
    assert both(model) == [3, 1.5]


def test_a_wrapper_still_notices_weights_that_were_set():
    model = counters(optimizers.Averaged(SGD(1.0)))
    early = model.get_layer("early")
    setter = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: epoch or early.set_weights([np.full((1, 1), 100.0)])
    )
    count(model, [Unfreeze({1: "late"}), setter], 2, steps=2)
    assert both(model) == pytest.approx([100.75, 0.75])


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="not in this Keras")
def test_a_part_of_a_multioptimizer_that_had_nothing_to_train():
    parts = keras.optimizers.OptimizerMap(SGD(1.0, momentum=0.5), {"late/.*": SGD(0.25)})
    model = counters(keras.optimizers.MultiOptimizer(parts))
    count(model, [Unfreeze({1: "late"})], 3)
    assert both(model) == [4.25, 0.5]


@pytest.mark.parametrize("rate", [1.0, kerasx.schedules.ExponentialLR(1.0, 1.0)], ids=repr)
def test_cuts_the_average_and_the_best_score_are_kept(rate):
    steps = 1 if BACKEND == "torch" and OLD_KERAS else 2
    model = counters(optimizer := SGD(rate), run_eagerly=False, steps_per_execution=steps)
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=0, optimizer=optimizer)
    listed = [Scores([1, 2, 1.5, 0]), Unfreeze({2: "late"}), plateau, callbacks.PolyakAveraging()]
    history = count(model, listed, 4, steps=2)
    rates = np.repeat([1, 1, 0.5, 0.25], 2)
    assert history["learning_rate"] == list(rates[::2])
    late = np.cumsum(rates * (np.arange(8) >= 4))
    assert both(model) == pytest.approx([np.cumsum(rates).mean(), late.mean()])


def test_a_rollback_within_a_later_stage():
    model = counters(SGD(1.0, momentum=0.5))
    spoil = keras.callbacks.LambdaCallback()
    batches = iter(range(9))
    spoil.on_train_batch_end = lambda *_, **__: (
        next(batches) == 2 and spoil.model.set_weights([np.full((1, 1), np.nan)] * 2)
    )
    with pytest.warns(UserWarning, match="diverged"):
        count(model, [Unfreeze({1: "late"}), callbacks.Rollback(1), spoil], 2, steps=2)
    assert both(model) == [4.25, 1]


def staged(folder=None):
    model = mlp(middle=[BatchNormalization(name="norm"), Dense(3, name="middle")])
    inner = optimizers.LayerwiseDecay(Adam(0.05), 0.5, model.layers)
    model.compile(optimizers.Lookahead(inner, 4), "mse", **EAGER)
    stages = {1: model.get_layer("middle"), 2: ["hidden", "norm"]}
    listed = [Unfreeze(stages), callbacks.ExponentialMovingAverage(0.5)]
    return model, listed + ([callbacks.Resume(folder)] if folder else [])


@pytest.fixture(scope="module")
def unbroken():
    model, listed = staged()
    return fit(model, listed, 3), model.get_weights()


def test_resuming_before_and_after_a_thaw(unbroken, tmp_path):
    def script(job):
        model, listed = staged(tmp_path)
        return fit(model, [*listed, job], 3), model

    # Two batches an epoch: within the first epoch of a stage, and just before the next stage.
    (history, model), calls = in_jobs(script, 3, 1)
    assert calls == 6
    assert_same_logs(history, unbroken[0], 0)
    assert_same_weights(model, unbroken[1], 0)


def test_a_model_that_is_ahead_of_its_save_is_frozen_again(unbroken, tmp_path):
    model, listed = staged(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(model, [*listed, Interrupt(1, "on_epoch_end")], 3)
    fit(model, listed, 3)
    assert_same_weights(model, unbroken[1], 0)


@pytest.mark.parametrize("copy", [False, True])
def test_a_second_fit(unbroken, copy):
    model, listed = staged()
    fit(model, listed, 2)
    if copy:
        model, listed = pickle.loads(pickle.dumps((model, listed)))
    fit(model, listed, 3, initial_epoch=2)
    assert_same_weights(model, unbroken[1], 1e-6)


def test_the_checkpoint_of_each_stage_goes_on_with_its_optimizer(tmp_path):
    model, (unfreeze, _) = staged()
    fit(model, [unfreeze, keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")], 3)
    for epoch in (1, 2, 3):
        loaded = keras.saving.load_model(tmp_path / f"{epoch}.keras")
        assert int(loaded.optimizer.iterations) == 2 * epoch
        fit(loaded, [Unfreeze.from_config(unfreeze.get_config())], 3, initial_epoch=epoch)
        assert_same_weights(loaded, model, 1e-6)
        assert_same_weights(values(loaded.optimizer.variables), values(model.optimizer.variables))


def stages_of(model, unfreeze, epochs=3):
    seen = []
    model.compile(SGD(0.01), "mse", **EAGER)
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(trained(model)))
    fit(model, [unfreeze, look], epochs, batch_size=12)
    return seen


def test_a_layer_within_a_listed_model_has_its_own_epoch(tmp_path):
    base = chain("abc")
    base.trainable = False
    model = keras.Sequential([keras.Input((4,)), base, Dense(2, use_bias=False, name="head")])
    seen = stages_of(model, Unfreeze({2: base, 1: ["c", base.layers[1].bias], 9: "a"}))
    assert seen[0] == ["head/kernel"]
    assert seen[1] == ["b/bias", "c/kernel", "c/bias", "head/kernel"]
    assert seen[2] == ["b/kernel", *seen[1]]
    model.save(tmp_path / "a.keras")
    assert trained(keras.saving.load_model(tmp_path / "a.keras")) == seen[2]


def test_lora_keeps_its_kernel_frozen():
    model = chain("ab")
    model.layers[0].enable_lora(1)
    kernel = model.layers[0].get_weights()[0]
    seen = stages_of(model, Unfreeze({1: "a/lora_.*", 2: model.layers[0]}))
    assert seen[1] == ["a/lora_kernel_a", "a/lora_kernel_b", *seen[0]]
    assert seen[2] == ["a/bias", *seen[1]]
    assert (model.layers[0].get_weights()[0] == kernel).all()


@pytest.mark.parametrize("batch_norm", [True, False])
def test_batch_normalization_may_stay_frozen(batch_norm):
    model = mlp(middle=[norm := BatchNormalization()])
    before = norm.get_weights()
    stages_of(model, Unfreeze({1: model.layers[:-1]}, batch_norm=batch_norm), 2)
    same = [(a == b).all() for a, b in zip(before, norm.get_weights(), strict=True)]
    assert same == [not batch_norm] * 4
    assert "hidden/kernel" in trained(model)


def test_a_model_that_fit_builds():
    layers = [Dense(1, use_bias=False, kernel_initializer="ones", name=n) for n in "ab"]
    model = keras.Sequential(layers)
    layers[0].trainable = False
    model.compile(optimizers.RateMultipliers(SGD(1.0), {"a": 0.25}), downhill, **EAGER)
    count(model, [Unfreeze({1: "a"})], 2)
    assert [w.item() for w in model.get_weights()] == [1.5, 3]


def test_in_a_loop_of_ones_own():
    model = counters(SGD(1.0, momentum=0.5))
    model.test_on_batch(*(batch := [np.ones((1, 1))] * 2))
    listed = keras.callbacks.CallbackList([Unfreeze({1: "late"})], model=model)
    listed.on_train_begin()
    for epoch in range(2):
        listed.on_epoch_begin(epoch)
        listed.on_epoch_begin(epoch)
        model.train_on_batch(*batch)
        listed.on_epoch_end(epoch)
    listed.on_train_end()
    assert both(model) == [2.5, 1]


@pytest.mark.parametrize("layers", [lambda m: m.layers, lambda m: ["early", "late"]])
def test_depths_count_what_is_yet_to_be_thawed(layers):
    model = two_counters()
    model.compile(optimizers.LayerwiseDecay(SGD(1.0), 0.5, layers(model)), downhill, **EAGER)
    count(model, [Unfreeze({1: "late"})], 3)
    assert both(model) == [1.5, 2]


def test_a_thawed_layer_that_has_no_depth_is_warned_of():
    model = counters(optimizers.LayerwiseDecay(SGD(1.0), 0.5, ["early"]))
    with pytest.warns(UserWarning, match="late/kernel.*full rate"):
        count(model, [Unfreeze({1: "late"})], 1)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda m: {}, "with an entry"),
        (lambda m: {-1: "a"}, "whole numbers of epochs.*-1"),
        (lambda m: {1: []}, "made of layers"),
        (lambda m: {1: "nothing"}, r"'nothing' matches nothing.* include a, b, c"),
        (lambda m: {1: "batch"}, r"the pattern 'batch_\.\*', which matches .*gamma"),
        (lambda m: {1: "batch_normalisation"}, "Did you mean 'batch_normalization"),
        (lambda m: {1: Dense(1, name="stranger")}, "parts of .*'stranger'"),
        (lambda m: {1: "a", 2: m.layers[0]}, "one epoch.*a'"),
        (lambda m: {1: m.layers[-1].moving_mean}, "gradients can train.*moving_mean"),
        (lambda m: {1: m}, "nothing to train in epoch 1"),
    ],
)
def test_bad_stages_are_refused_and_freeze_nothing(stages, message):
    model = chain()
    model.add(BatchNormalization())
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=message):
        fit(model, [Unfreeze(stages(model))], 2)
    assert len(model.trainable_weights) == 8


def test_a_stage_that_the_fit_does_not_reach_is_reported():
    with pytest.warns(UserWarning, match="starts after 2 epochs, so this fit of 2 leaves it"):
        count(counters(SGD()), [Unfreeze({2: "late"})], 2)


def test_what_cannot_work_is_refused_before_training():
    ensemble = kerasx.ensemble.Ensemble([mlp(), mlp()])
    ensemble.compile("sgd", "mse")
    with pytest.raises(ValueError, match="has several"):
        fit(ensemble, [Unfreeze({1: "hidden"})], 2)
    with pytest.raises(ValueError, match="one Unfreeze"):
        count(counters(SGD()), [Unfreeze({1: "late"}), Unfreeze({2: "early"})], 1)
