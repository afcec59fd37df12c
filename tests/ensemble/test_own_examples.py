"""Bagging, own orders and folds: which examples each member sees."""

import contextlib

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from keras.optimizers import SGD
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import kerasx
from kerasx import callbacks
from kerasx.ensemble import Ensemble, Stacking
from kerasx.ensemble.bagging import draws
from kerasx.ensemble.folds import Folds
from tests.helpers import (
    BACKEND,
    Scores,
    Terminate,
    assert_same_logs,
    assert_same_weights,
    in_jobs,
    mlp,
    outcome,
    regression,
    seeded,
    skip_on_old_keras,
)

X, Y = regression(35)
MODES = [
    {"folds": True, "own_order": True, "bagging": True},
    {"own_order": True},
    {"folds": True},
    {"own_order": True, "bagging": True},
]


def compiled(varied=True, count=3, **arguments):
    def member(seed):
        # Without a seed, torch's Dropout draws from one generator for all members.
        dropout = layers.Dropout(0.2, seed=seed if BACKEND == "torch" else None)
        return mlp(seed=seed, middle=[layers.BatchNormalization(), dropout] * varied)

    ensemble = Ensemble(member, count, seed=5, **arguments)
    ensemble.compile(SGD(0.1, momentum=0.5), "mse", metrics=["mae"])
    return ensemble


def sequences(masked=False, seed=0):
    words = keras.Input((4,), dtype="int32")
    tags = layers.Dense(3)(layers.Embedding(5, 3, mask_zero=masked)(words))
    return seeded(keras.Model(words, tags), seed)


def images(seed=0):
    pixels = keras.Input((4, 4, 1))
    return seeded(keras.Model(pixels, layers.Conv2D(1, 1)(pixels)), seed)


def per_image(y_true, y_pred):
    return ops.mean((y_true - y_pred) ** 2, axis=(1, 2, 3))


def per_unit(y_true, y_pred):
    return (y_true - y_pred) ** 2


WORDS = np.random.default_rng(0).integers(0, 5, (10, 4))
PIXELS = np.random.default_rng(0).normal(size=(10, 4, 4, 1)).astype("float32")
CROSSENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
BY_WEIGHT = keras.losses.MeanSquaredError("mean_with_sample_weight")
# A model, its data, its loss and weighted metric, and the shape of the loss's values.
SHAPED = {
    "masked": (lambda: sequences(True), WORDS, WORDS % 3, CROSSENTROPY, "accuracy", (4,)),
    "sequence": (sequences, WORDS, WORDS % 3, CROSSENTROPY, "accuracy", (4,)),
    "image": (images, PIXELS, 1.0 * (PIXELS > 0), BY_WEIGHT, "precision", (4, 4)),
    "by name": (images, PIXELS, -PIXELS, BY_WEIGHT, "root_mean_squared_error", (4, 4)),
    "per image": (images, PIXELS, -PIXELS, per_image, "mae", ()),
    "per unit": (lambda: mlp(outputs=4), X[:10], -X[:10], per_unit, None, (4,)),
}


@pytest.mark.compiled("fit-masked", "fit-by name", "fit_sequentially-per unit")
@pytest.mark.parametrize("name", SHAPED)
@pytest.mark.parametrize("way", ["fit", "fit_sequentially"])
def test_bagging_weights_whole_examples(way, name):
    """Batches of 4 are as long as the sequences, and the last batch is not."""
    if name in ("masked", "image", "by name"):
        skip_on_old_keras("drops masks, and gives NaN for a batch of no weight", "torch")
    make, x, y, loss, metric, shape = SHAPED[name]
    ensemble, expected = Ensemble([make()], bagging=True, seed=1), make()
    for model in (ensemble, expected):
        own = keras.metrics.Precision(0.0, name="precision") if metric == "precision" else metric
        model.compile(SGD(0.1), loss, weighted_metrics=own and [own])
    getattr(ensemble, way)(x, y, 4, 2, 0, lambda: callbacks.TerminateOnNonFinite(), shuffle=False)
    weights = draws(1, 0, 10).reshape(-1, *[1] * len(shape)) * np.ones(shape)
    expected.fit(x, y, 4, 2, 0, sample_weight=weights, shuffle=False)
    assert_same_weights(ensemble, expected)
    logs = ensemble.members[0].history.history
    if (name, BACKEND) != ("masked", "jax"):  # There stock Keras drops the mask of its metrics.
        assert_same_logs({k: logs[k] for k in expected.history.history}, expected.history.history)


def test_own_orders_and_folds_are_the_same_in_all_three_ways(mode=MODES[0], source="batches"):
    def own():
        return [callbacks.ReduceLROnPlateau("loss", 0.5, 0, threshold=0.9)]

    weights = np.linspace(0.5, 1.5, len(X))
    data = {"x": X, "y": Y, "sample_weight": weights, "batch_size": 8}
    if source == "batches":
        data = {"x": kerasx.data.batches((X, Y, weights), 8, seed=5)}
    data |= {"epochs": 2, "verbose": 0, "callbacks": [own]}
    joint, in_turn, singly = (compiled(**mode) for _ in range(3))
    joint.fit(**data)
    histories = in_turn.fit_sequentially(**data)
    singly.fit_member(1, **data)
    assert_same_weights(joint, in_turn, 1e-4)
    assert_same_weights(joint.members[1], singly.members[1], 1e-4)
    for member, history in zip(joint.members, histories, strict=True):
        assert_same_logs(member.history.history, history.history, 1e-4)


@pytest.mark.compiled("folds own_order bagging")
@pytest.mark.parametrize("mode", MODES, ids=" ".join)
def test_the_three_ways_agree_on_arrays(mode):
    test_own_orders_and_folds_are_the_same_in_all_three_ways(mode, "arrays")


@pytest.mark.compiled("3")
@pytest.mark.parametrize("steps", [None, 3])
def test_dense_members_with_own_orders_resume_and_go_on_with_other_data(tmp_path, steps):
    """On TensorFlow their joint step picks its rows from the whole arrays."""

    def member(seed):
        inputs = {"b": keras.Input((3,)), "a": keras.Input((1,))}
        joined = layers.Concatenate()([inputs["a"], inputs["b"]])
        return seeded(keras.Model(inputs, layers.Dense(2)(joined)), seed)

    def script(way, *listed):
        (ensemble := Ensemble(member, 2, own_order=True, seed=1)).compile(SGD(0.1), CROSSENTROPY)
        how = {"class_weight": {0: 1.0, 1: 3.0}, "steps_per_epoch": steps}
        for x, own in ((X, list(listed)), (-X[:27], [])):
            labels = (x[:, 0] > 0).astype(int)
            getattr(ensemble, way)({"b": x[:, 1:], "a": x[:, :1]}, labels, 8, 2, 0, own, **how)
        return ensemble

    resumed, _ = in_jobs(lambda job: script("fit", callbacks.Resume(tmp_path), job), 4)
    assert_same_weights(resumed, script("fit_sequentially"))


@pytest.mark.only("tensorflow")
def test_members_can_have_own_orders_of_text():
    def member(seed):
        text = keras.Input((1,), dtype="string")
        counts = layers.TextVectorization(output_mode="count", vocabulary=["a", "é"])(text)
        return seeded(keras.Model(text, layers.Dense(2)(ops.cast(counts, "float32"))), seed)

    texts, results = np.array([["a a"], ["é"], ["a é c"], ["c"], ["é é"]]), []
    for way in ("fit", "fit_sequentially"):
        results.append(Ensemble(member, 2, own_order=True, seed=1))
        results[-1].compile(SGD(0.1), "mse")
        getattr(results[-1], way)(texts, Y[:5], 2, 2, 0)
    assert_same_weights(*results)


def seen_by_members(size, epochs=2, fit=None, **arguments):
    """The examples that each of three members is called on in training, in their order."""
    seen = [[] for _ in range(3)]

    class Spy(keras.Model):
        def __init__(self, index):
            super().__init__()
            self.index, self.dense = index, layers.Dense(1)

        def call(self, x, training=False):
            if training and self.dense.built:
                seen[self.index] += ops.convert_to_numpy(x)[:, 0].astype(int).tolist()
            return self.dense(x)

    ensemble, x = Ensemble(Spy, 3, **arguments), np.arange(size, dtype="float32")[:, None]
    ensemble.compile(SGD(0.0), "mse", run_eagerly=True)
    ensemble.fit(x, x, 4, epochs, 0, **fit or {})
    return ensemble, seen


@pytest.mark.only("tensorflow", "torch", reason="JAX traces for its gradients")
def test_each_member_has_a_new_order_of_all_examples_in_each_epoch():
    _, seen = seen_by_members(21, own_order=True)
    orders = np.reshape(seen, (6, 21))
    assert (np.sort(orders) == np.arange(21)).all()
    assert len(set(map(tuple, orders))) == 6


@pytest.mark.only("tensorflow", "torch", reason="JAX traces for its gradients")
@pytest.mark.parametrize("fit", [{}, {"steps_per_epoch": 3}])
def test_a_member_is_never_called_on_its_fold_in_training(fit):
    ensemble, seen = seen_by_members(22, 4, fit, folds=True)
    for index, own in enumerate(seen):
        assert set(own) == set(np.flatnonzero(ensemble.example_folds != index))


def test_the_training_logs_of_own_orders_pool_the_members():
    ensemble = compiled(False, own_order=True)
    logs = ensemble.fit(X, Y, 8, 1, 0, validation_split=0.2).history
    assert logs["loss"] == pytest.approx(np.mean([logs[f"member_{i}_loss"] for i in range(3)], 0))
    error = ensemble.predict(X[28:], verbose=0) - Y[28:]
    assert logs["val_mae"] == pytest.approx([np.abs(error).mean()], rel=1e-4)


def test_a_member_equals_a_stock_model_on_the_other_folds():
    """The folds differ in size, and so do the last batches of training and of validation."""
    labels = (Y[:, 0] > 0).astype(int)
    ensemble = Ensemble(lambda seed: mlp(seed=seed), 3, folds=True)
    ensemble.compile(SGD(0.1), CROSSENTROPY, metrics=["accuracy"])
    how = {"epochs": 2, "verbose": 0, "shuffle": False, "class_weight": {0: 1.0, 1: 3.0}}
    logs = ensemble.fit(X, labels, 5, **how).history
    folds, predicted = ensemble.example_folds, np.zeros((35, 2))
    for index, member in enumerate(ensemble.members):
        (expected := mlp(seed=index)).compile(SGD(0.1), CROSSENTROPY)
        out = folds == index
        own = expected.fit(X[~out], labels[~out], 5, validation_data=(X[out], labels[out]), **how)
        assert_same_weights(member, expected)
        assert logs[f"val_member_{index}_loss"] == pytest.approx(own.history["val_loss"], rel=1e-4)
        predicted[out] = expected.predict(X[out], verbose=0)
    np.testing.assert_allclose(ensemble.predict_out_of_fold(X, verbose=0), predicted, atol=1e-5)
    assert logs["val_accuracy"][-1] == pytest.approx(np.mean(predicted.argmax(-1) == labels))


def test_folds_agree_with_scikit_learn():
    def linear():
        return keras.Sequential([keras.Input((4,)), layers.Dense(2)])

    ensemble, groups = Ensemble(linear, 3, folds=True), np.arange(35) // 4
    ensemble.compile(SGD(0.3, momentum=0.5), "mse")
    folds = ensemble.make_folds(X, groups=groups)
    ensemble.fit(X, Y, 64, 70, 0, validation_freq=70)
    expected = cross_val_predict(LinearRegression(), X, Y, cv=PredefinedSplit(folds))
    np.testing.assert_allclose(ensemble.predict_out_of_fold(X, verbose=0), expected, atol=1e-3)


@given(st.lists(st.integers(0, 3), min_size=5, max_size=60), st.integers(2, 5), st.integers(0, 9))
def test_stratified_folds_share_out_each_class(classes, count, seed):
    folds = Folds(True, count, seed).make(np.zeros(len(classes)), np.eye(4)[classes])
    table = np.zeros((count, 4))
    np.add.at(table, (folds, classes), 1)
    assert np.ptp(table, axis=0).max() <= 1 and np.ptp(table.sum(axis=1)) <= 1


@given(st.lists(st.integers(1, 9), min_size=4, max_size=20), st.integers(2, 4))
def test_grouped_folds_keep_groups_whole_and_even(sizes, count):
    groups = np.repeat([f"group {i}" for i in range(len(sizes))], sizes)
    folds = Folds(True, count, 0).make(np.zeros(len(groups)), groups=groups)
    assert len(set(zip(groups, folds, strict=True))) == len(sizes)
    assert np.ptp(np.bincount(folds, minlength=count)) <= max(sizes) and len(set(folds)) == count


def test_grouped_folds_can_be_stratified():
    groups = np.arange(60) // 2
    folds = Folds(True, 3, 0).make(np.zeros(60), stratify=groups < 3, groups=groups)
    assert sorted(folds[:6:2]) == [0, 1, 2] and np.bincount(folds).tolist() == [20] * 3


def test_a_member_stops_by_its_own_fold_while_others_go_on():
    def own(index):
        return [Scores([1, 2, 3]), callbacks.PatienceStopping(0, 1, 1)] * (index == 0)

    joint, in_turn = compiled(folds=True), compiled(folds=True)
    joint.fit(X, Y, 8, 3, 0, own)
    assert [len(h.epoch) for h in in_turn.fit_sequentially(X, Y, 8, 3, 0, own)][1:] == [3, 3]
    assert len(joint.members[0].history.epoch) < 3
    assert_same_weights(joint, in_turn, 1e-4)


@pytest.mark.only("tensorflow")
@pytest.mark.compiled("fit")
@pytest.mark.parametrize("way", ["fit", "fit_sequentially"])
def test_two_replicas_train_stack_and_validate_as_one(mirrored, way):
    results = []
    for scope in (contextlib.nullcontext(), mirrored.scope()):
        with scope:
            ensemble = compiled(False, 4, **MODES[0] | {"folds": 2}, combine=Stacking())
        # The last batches of 17 and 18 examples leave a replica empty.
        history = getattr(ensemble, way)(X, Y, 8, 2, 0)
        results.append((ensemble, (history if way == "fit" else history[0]).history))
    (one, one_logs), (two, two_logs) = results
    for a, b in zip(one.members, two.members, strict=True):
        assert_same_weights(a, b)
    assert_same_logs(one_logs, two_logs, 1e-4)
    np.testing.assert_allclose(*(e.predict(X, verbose=0) for e in (one, two)), atol=5e-3)


def test_a_run_resumes_exactly_within_an_epoch(tmp_path):
    def script(*extra):
        ensemble = compiled(count=2, **MODES[0], combine=Stacking())
        ensemble.fit(X, Y, 4, 2, 0, [lambda: callbacks.PolyakAveraging(), *extra])
        return ensemble

    resumed, calls = in_jobs(lambda job: script(callbacks.Resume(tmp_path), job), 7)
    assert calls == 10
    assert outcome(resumed) == outcome(script(Terminate()))


@pytest.mark.compiled("fit")
@pytest.mark.parametrize("way", ["fit", "fit_sequentially"])
def test_resume_refuses_other_folds(tmp_path, way):
    getattr(compiled(False, folds=True), way)(X, Y, 8, 1, 0, [callbacks.Resume(tmp_path)])
    ensemble = compiled(False, folds=True)
    ensemble.make_folds(X, stratify=Y[:, 0] > 0)
    with pytest.raises(ValueError, match="different choice of folds"):
        getattr(ensemble, way)(X, Y, 8, 1, 0, [callbacks.Resume(tmp_path)])


def test_folds_are_saved_and_kept_for_a_second_fit(tmp_path):
    ensemble = compiled(False, folds=True)
    folds = ensemble.make_folds(kerasx.data.batches((X, Y), 8), groups=np.arange(35) // 3)
    ensemble.fit(X.astype("float64"), Y, verbose=0)
    ensemble.save(tmp_path / "all.keras")
    loaded = keras.saving.load_model(tmp_path / "all.keras")
    for each in (ensemble, loaded):
        each.fit(X, Y, verbose=0)
        np.testing.assert_array_equal(each.example_folds, folds)
    np.testing.assert_allclose(
        *(e.predict_out_of_fold(X, verbose=0) for e in (ensemble, loaded)), 1e-5
    )
    for other in (X, X[::-1], X[1:]):
        with pytest.raises(ValueError, match="trained on other folds"):
            loaded.make_folds(other)
    np.testing.assert_array_equal(loaded.make_folds(X[1:], folds=folds[1:] + 7), folds[1:])
    assert len(loaded.make_folds(X + 1)) == len(X)
    with pytest.raises(ValueError, match="trained on other folds"):  # They are not forgotten.
        loaded.make_folds(X[::-1])


def test_two_swapped_examples_among_many_are_noticed():
    (folds := Folds(True, 2, 0)).make(x := np.arange(9000))
    x[[8996, 8998]] = x[[8998, 8996]]
    assert not folds.is_for(x)


def test_training_examples_in_another_form_are_predicted_out_of_fold(tmp_path):
    ensemble = compiled(False, folds=True, combine=Stacking(use_bias=False))
    ensemble.fit(X, Y, verbose=0)
    ensemble.save(tmp_path / "all.keras")
    loaded = keras.saving.load_model(tmp_path / "all.keras")
    unseen = loaded.predict_out_of_fold(X, verbose=0)
    for rows in (slice(1, None), slice(9, None, -1)):
        x, y = X[rows], Y[rows]
        scale = (unseen[rows] * y).sum() / (unseen[rows] ** 2).sum()
        for data in ((x, y), iter([(x.astype(float), y)])):
            expected = pytest.approx(((scale * unseen[rows] - y) ** 2).mean(), 1e-3)
            assert loaded.fit_combiner(data, steps=9) == expected


def test_out_of_fold_predictions_count_member_weights():
    ensemble = compiled(False, 4, folds=2, member_weights=[1, 0, 3, 0])
    folds, each = ensemble.make_folds(X), ensemble.predict_members(X, verbose=0)
    expected = np.where(folds[:, None], each[1::2].mean(0), 0.25 * each[0] + 0.75 * each[2])
    np.testing.assert_allclose(ensemble.predict_out_of_fold(X, verbose=0), expected, atol=1e-5)


def with_folds():
    (ensemble := compiled(False, folds=True)).make_folds(X)
    return ensemble


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_folds().fit(X[::-1], Y[::-1]), "same order"),
        (lambda: with_folds().predict_out_of_fold(X[:9]), "the 35 examples"),
        (lambda: with_folds().fit(X, Y, validation_split=0.2), "validation_split"),
        (lambda: with_folds().make_folds(X, groups=np.arange(35) % 2), "3 folds need"),
        (lambda: with_folds().make_folds(X, stratify=Y), "`stratify` must be 35 whole"),
        (lambda: compiled(folds=True).predict_out_of_fold(X), "no folds yet"),
        (lambda: compiled().make_folds(X), "`folds` must be"),
        (lambda: compiled(folds=2), "divisor"),
        (lambda: compiled(folds=True, merge_layers=["head"]), "has seen every fold"),
        (lambda: compiled(count=1, folds=True), "two or more"),
        (lambda: compiled(own_order=True).fit(X, Y, shuffle=False), "`shuffle` must be"),
        (lambda: compiled(own_order=True).fit(iter([(X, Y)])), "`own_order` needs arrays"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
