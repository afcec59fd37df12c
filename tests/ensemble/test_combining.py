"""Heads of each kind, stacking, calibration and uncertainty."""

import contextlib
import functools

import keras
import numpy as np
import pytest
from keras import layers, losses, ops
from scipy import optimize, special, stats
from sklearn.linear_model import LinearRegression, LogisticRegression

import kerasx
from kerasx.ensemble import Ensemble, Stacking
from tests.helpers import assert_same_weights, mlp, regression, seeded, values

X, Y = regression(200)
SPARSE = losses.SparseCategoricalCrossentropy(from_logits=True)
BINARY = losses.BinaryCrossentropy(from_logits=True)


def made(loss, outputs=3, activation=None, **arguments):
    def member(seed):
        model = mlp(seed=seed, outputs=outputs)
        return keras.Sequential([model, layers.Activation(activation)]) if activation else model

    ensemble = Ensemble(member, 3, **arguments)
    ensemble.compile("sgd", loss)
    return ensemble


def logits(outputs=3):
    return np.stack(values(mlp(seed=seed, outputs=outputs)(X) for seed in range(3))).astype(float)


def predicted(model, x=X):
    return model.predict(x, batch_size=256, verbose=0)


def uniform(*shape):
    return np.random.default_rng(shape).random(shape)


def drawn(probabilities):
    return (uniform(*probabilities.shape[:-1], 1) > probabilities.cumsum(-1)[..., :-1]).sum(-1)


CLASSES = drawn(special.softmax(0.4 * logits().mean(0) + 0.3 * logits()[0], -1))
LABELS = 1.0 * (uniform(200, 3) < special.expit(2 * logits().mean(0)))


def three_heads(seed):
    inputs = keras.Input((4,))
    heads = {name: layers.Dense(3, name=f"{name}_layer")(inputs) for name in ("z", "tags", "age")}
    return seeded(keras.Model(inputs, heads), seed)


HEAD_LOSSES = {"z": SPARSE, "tags": BINARY, "age": "mse"}


class Subclassed(keras.Model):
    def __init__(self, seed=0, **kwargs):
        super().__init__(**kwargs)
        self.seed, self.net = seed, mlp(seed=seed, outputs=3)

    def call(self, x):
        return self.net(x)


@pytest.mark.parametrize(
    "loss",
    [
        BINARY,
        losses.BinaryFocalCrossentropy(from_logits=True),
        functools.partial(losses.binary_crossentropy, from_logits=True),
        "hinge",
    ],
)
def test_labels_are_combined_one_by_one(loss):
    each = logits()
    for how, said in {"probabilities": special.expit(each), "vote": each > 0}.items():
        np.testing.assert_allclose(predicted(made(loss, combine=how)), said.mean(0), atol=1e-5)


def test_equal_members_have_their_own_loss_on_labels():
    def member():
        bias = keras.initializers.Constant([5, 5, -5])
        dense = layers.Dense(3, kernel_initializer="zeros", bias_initializer=bias)
        return keras.Sequential([keras.Input((4,)), dense])

    ensemble = Ensemble([member(), member()], combine="probabilities")
    ensemble.compile(loss=BINARY)
    found = ensemble.evaluate(X[:1], np.array([[1, 1, 0]]), verbose=0)
    assert found == pytest.approx(np.log1p(np.exp(-5)), rel=1e-3)


def test_each_head_has_its_own_way_also_when_loaded_uncompiled(tmp_path):
    ensemble = Ensemble(three_heads, 3, combine={"z": "vote", "tags": "probabilities"})
    ensemble.compile(loss=HEAD_LOSSES)
    ensemble.save(tmp_path / "all.keras")
    each = ensemble.predict_members(X, verbose=0)
    expected = {
        "z": (each["z"] == each["z"].max(-1, keepdims=True)).mean(0),
        "tags": special.expit(each["tags"]).mean(0),
        "age": each["age"].mean(0),
    }
    for model in (ensemble, keras.saving.load_model(tmp_path / "all.keras", compile=False)):
        for name, found in predicted(model).items():
            np.testing.assert_allclose(found, expected[name], atol=1e-5)


def test_listed_heads_go_by_their_layers_names_and_classes_by_the_losses_axis():
    def member(seed):
        inputs = keras.Input((4,))
        first = layers.Reshape((3, 2), name="first")(layers.Dense(6)(inputs))
        return seeded(keras.Model(inputs, [first, layers.Dense(2, name="a")(inputs)]), seed)

    ensemble = Ensemble(member, 2, combine={"first": "probabilities"})
    ensemble.compile(loss={"a": "mse", "first": losses.CategoricalCrossentropy(True, axis=1)})
    expected = special.softmax(ensemble.predict_members(X, verbose=0)[0], 2).mean(0)
    np.testing.assert_allclose(predicted(ensemble)[0], expected, atol=1e-5)


def test_a_loss_of_ones_own_needs_head_kinds():
    def own(y_true, y_pred):
        return BINARY(y_true, y_pred)

    with pytest.raises(ValueError, match="head_kinds"):
        predicted(made(own, combine="probabilities"))
    found = predicted(made(own, combine="probabilities", head_kinds="labels"))
    np.testing.assert_allclose(found, special.expit(logits()).mean(0), atol=1e-5)


def test_stacking_agrees_with_least_squares():
    y, weights = X[:, :1] + 3, np.linspace(0, 1, 200)
    ensemble = made("mse", 1, combine=Stacking())
    np.testing.assert_allclose(predicted(ensemble), logits(1).mean(0), atol=1e-5)
    before = [member.get_weights() for member in ensemble.members]
    ensemble.fit_combiner(X, y[:, 0], weights, batch_size=128)
    expected = LinearRegression().fit(logits(1)[..., 0].T, y, weights)
    np.testing.assert_allclose(
        predicted(ensemble), expected.predict(logits(1)[..., 0].T), atol=2e-3
    )
    for member, own in zip(ensemble.members, before, strict=True):
        assert_same_weights(member, own, 0)


@pytest.mark.parametrize(("loss", "activation"), [("bce", "sigmoid"), (BINARY, None)])
def test_stacking_agrees_with_logistic_regression(loss, activation):
    ensemble, each = made(loss, 1, activation, combine=Stacking()), logits(1)[..., 0].T
    ensemble.fit_combiner(kerasx.data.batches((X, LABELS[:, 0]), 64), batch_size=256)
    expected = LogisticRegression(C=1e9, tol=1e-9).fit(each, LABELS[:, 0]).predict_proba(each)
    found = predicted(ensemble) if activation else special.expit(predicted(ensemble))
    np.testing.assert_allclose(found, expected[:, 1:], atol=2e-3)


@pytest.mark.parametrize(("scale", "offset"), [(1e5, 3), (1e-5, 3), (1e3, 100), (1, -3000)])
def test_stacking_suits_targets_of_any_scale(scale, offset):
    def member(seed):
        shift = layers.Rescaling(scale, scale * offset)
        return keras.Sequential([mlp(seed=seed, outputs=1), shift])

    (ensemble := Ensemble(member, 3, combine=Stacking())).compile(loss="mse")
    each, y = logits(1)[..., 0].T, X[:, :1].astype(float)
    ensemble.fit_combiner(X, scale * (y + offset + 1), batch_size=256)
    expected = LinearRegression().fit(each, y).predict(each)
    np.testing.assert_allclose(predicted(ensemble) / scale - offset - 1, expected, atol=0.02)


def test_stacking_suits_units_with_different_means():
    offsets = np.array([1000, 0, -300])

    def member(seed):
        return keras.Sequential([mlp(seed=seed, outputs=3), layers.Rescaling(1.0, list(offsets))])

    (ensemble := Ensemble(member, 3, combine=Stacking())).compile(loss="mse")
    y = np.tensordot([0.9, -0.5, 0.2], logits(), 1) + offsets + [1, 2, 3]
    for _ in range(2):  # The second search starts from trained weights.
        ensemble.fit_combiner(X, y, batch_size=256)
        np.testing.assert_allclose(predicted(ensemble), y, atol=5e-3)


def test_weights_that_must_not_be_negative_agree_with_constrained_least_squares():
    class Positive(Stacking):
        def build(self, shape):
            self.kernel = self.add_weight((3,), "ones", constraint=keras.constraints.NonNeg())

    each = logits(1)[..., 0].T
    y, ensemble = each @ [2, -1, 1], made("mse", 1, combine=Positive(use_bias=False))
    ensemble.fit_combiner(X, y, batch_size=256)
    np.testing.assert_allclose(ensemble.get_weights()[-1], optimize.nnls(each, y)[0], atol=5e-3)


def test_stacking_after_a_fit_counts_its_class_weight():
    ensemble, y, weights = made(BINARY, 1, combine=Stacking()), LABELS[:, 0], uniform(200)
    ensemble.fit(X, y, 200, verbose=0, class_weight={0: 1, 1: 5}, validation_data=[X, y, weights])
    each = ensemble.predict_members(X, verbose=0)[..., 0].T
    expected = LogisticRegression(C=1e9, tol=1e-9, class_weight={0: 1, 1: 5}).fit(each, y, weights)
    found = special.expit(predicted(ensemble))
    np.testing.assert_allclose(found, expected.predict_proba(each)[:, 1:], atol=3e-3)


@pytest.mark.compiled("fit")
@pytest.mark.parametrize("way", ["fit", "fit_sequentially"])
def test_two_kinds_of_member_are_stacked_on_out_of_fold_predictions(way):
    def member(index):  # Each kind sees half of the features.
        inputs = keras.Input((4,))
        half = inputs[:, :2] if index < 2 else inputs[:, 2:]
        return keras.Model(inputs, layers.Dense(1)(half))

    ensemble, y = Ensemble(member, 4, folds=2, combine=Stacking()), Y[:, :1]
    ensemble.compile(keras.optimizers.SGD(0.3), "mse")
    getattr(ensemble, way)(X, y, 100, 3, 0)
    each, folds = ensemble.predict_members(X, verbose=0)[..., 0], ensemble.example_folds
    out_of_fold = np.stack([each[folds + first, np.arange(200)] for first in (0, 2)], axis=1)
    expected = LinearRegression().fit(out_of_fold, y).predict(each.reshape(2, 2, -1).mean(1).T)
    np.testing.assert_allclose(predicted(ensemble), expected, atol=5e-3)
    found = ensemble.predict_out_of_fold(X, verbose=0)
    np.testing.assert_allclose(found[:, 0], out_of_fold.mean(1), atol=1e-5)


@keras.saving.register_keras_serializable("tests")
class Scaled(keras.Layer):
    def build(self, shape):
        penalty = keras.regularizers.L2(0.5)
        self.factor = self.add_weight((), "ones", regularizer=penalty, name="factor")

    def call(self, stacked):
        return self.factor * ops.mean(stacked, axis=0)


def test_a_layer_is_trained_on_the_validation_data_with_its_penalty_and_saved(tmp_path):
    ensemble = Ensemble(lambda seed: mlp(seed=seed), 2, combine=(layer := Scaled()))
    ensemble.compile("sgd", "mse")
    ensemble.fit(X, Y, 50, 1, 0, validation_split=0.25)
    mean = ensemble.predict_members(X[150:], verbose=0).mean(0)
    expected = (mean * Y[150:]).mean() / ((mean**2).mean() + 0.5)
    assert values([layer.factor]) == pytest.approx([expected], abs=1e-3)
    ensemble.save(tmp_path / "all.keras")
    loaded = keras.saving.load_model(tmp_path / "all.keras")
    np.testing.assert_allclose(predicted(loaded), predicted(ensemble), atol=1e-6)
    for fit in (loaded.fit, loaded.fit_sequentially):
        with pytest.raises(ValueError, match="holds no examples out"):
            fit(X, Y, 50, 1, 0)
    np.testing.assert_allclose(predicted(loaded), predicted(ensemble), atol=1e-6)


def best_temperature(log_loss):
    return optimize.minimize_scalar(log_loss, bounds=(0.05, 20), options={"xatol": 1e-7}).x


def of_classes(z, y, weights=1):
    def log_loss(t):
        return -np.sum(
            weights * np.take_along_axis(special.log_softmax(z / t, -1), y[..., None], -1)[..., 0]
        )

    return best_temperature(log_loss)


def of_labels(z, y):
    return best_temperature(lambda t: np.sum(np.logaddexp(0, z / t) - y * z / t))


@pytest.mark.compiled("probabilities")
@pytest.mark.parametrize(
    ("loss", "activation", "how"),
    [
        (SPARSE, None, "probabilities"),
        (SPARSE, None, "mean"),
        ("categorical_crossentropy", "softmax", "mean"),
    ],
    ids=["probabilities", "mean of logits", "mean of softmax"],
)
def test_temperature_scaling(loss, activation, how):
    ensemble, weights = made(loss, 3, activation, combine=how), np.linspace(0, 1, 200)
    gives_logits = how == "mean" and not activation
    z = logits().mean(0) if gives_logits else np.log(special.softmax(logits(), -1).mean(0))
    y, t = np.eye(3)[CLASSES] if activation else CLASSES, of_classes(z, CLASSES, weights)
    before = predicted(ensemble), ensemble.evaluate(X, y, verbose=0)
    for _ in range(2):
        assert ensemble.calibrate(X, y, weights, batch_size=128) == pytest.approx(t, rel=1e-4)
    expected = z / t if gives_logits else special.softmax(z / t, -1)
    np.testing.assert_allclose(predicted(ensemble), expected, atol=1e-4)
    log_loss = -special.log_softmax(z / t, -1)[np.arange(200), CLASSES].mean()
    assert ensemble.evaluate(X, y, verbose=0) == pytest.approx(log_loss, rel=1e-4)
    assert (predicted(ensemble).argmax(-1) == before[0].argmax(-1)).all()
    ensemble.fit(X, y, 200, verbose=0)
    assert ensemble.temperature == 1


def test_probabilities_far_below_kerass_epsilon_count_in_the_temperature():
    sure = keras.Sequential([mlp(outputs=3), layers.Rescaling(15), layers.Activation("softmax")])
    (ensemble := Ensemble([sure])).compile(loss="sparse_categorical_crossentropy")
    assert predicted(ensemble).min() < 1e-12
    expected = 15 * of_classes(logits()[0], CLASSES)
    assert ensemble.calibrate(X, CLASSES, batch_size=256) == pytest.approx(expected, rel=1e-3)


def test_flawless_predictions_are_not_made_certain():
    ensemble, labels = made(SPARSE), logits().mean(0).argmax(-1)
    ensemble.calibrate(X, labels, batch_size=256)
    doubt = 1 - special.softmax(predicted(ensemble), -1).max(-1)
    assert 0.3 < doubt.sum() < 30  # Worth a few mistakes in these 200, as by Platt's rule.


def test_each_head_is_calibrated_stacked_and_saved(tmp_path):
    def make():
        ensemble = Ensemble(three_heads, 3, combine={"age": Stacking(), "tags": "probabilities"})
        ensemble.compile(loss=HEAD_LOSSES)
        return ensemble

    each = (ensemble := make()).predict_members(X, verbose=0)
    classes = drawn(special.softmax(2 * each["z"].mean(0), -1))
    labels = 1.0 * (uniform(200, 3) < special.expit(each["tags"].mean(0)))
    data = X, {"z": classes, "tags": labels, "age": X[:, :3]}
    ensemble.fit_combiner(data, batch_size=256, iterations=3)
    tags = special.logit(special.expit(each["tags"]).mean(0))
    expected = {
        "age": 1,
        "tags": of_labels(tags, labels),
        "z": of_classes(each["z"].mean(0), classes),
    }
    assert ensemble.calibrate(data, batch_size=256) == pytest.approx(expected, rel=1e-3)
    ensemble.save(tmp_path / "all.keras")
    ensemble.save_weights(tmp_path / "all.weights.h5")
    predicted(fresh := make())
    fresh.load_weights(tmp_path / "all.weights.h5")
    for loaded in (fresh, keras.saving.load_model(tmp_path / "all.keras")):
        assert loaded.temperature == ensemble.temperature
        keras.tree.map_structure(np.testing.assert_array_equal, *map(predicted, (loaded, ensemble)))
    assert ensemble.predict_entropy(X, verbose=0)["age"] is None


def test_members_without_a_graph_are_stacked_and_saved(tmp_path):
    ensemble = Ensemble(lambda seed: Subclassed(seed), 3, combine=Stacking())
    ensemble.compile("sgd", SPARSE)
    ensemble.fit(X, CLASSES, 100, 1, 0, validation_data=(X, CLASSES))
    assert values([ensemble.weights[-2]])[0].std() > 0.01
    ensemble.calibrate(X[:50], CLASSES[:50])
    ensemble.save(tmp_path / "all.keras")
    loaded = keras.saving.load_model(tmp_path / "all.keras", {"Subclassed": Subclassed})
    np.testing.assert_allclose(predicted(loaded), predicted(ensemble), atol=1e-6)


def test_padding_does_not_count_in_stacking_or_calibration():
    def tagger(seed):
        words = keras.Input((None,), dtype="int32")
        return seeded(keras.Model(words, layers.Embedding(9, 3, mask_zero=True)(words)), seed)

    words = np.random.default_rng(0).integers(1, 9, (60, 4))
    tags = drawn(special.softmax(3 * values([tagger(0)(words)])[0], -1))
    padded = [np.pad(array, ((0, 0), (0, 3))) for array in (words, tags)]
    found = []
    for data in ([(words, tags)], [(padded[0][:30], padded[1][:30]), (words[30:], tags[30:])]):
        ensemble = Ensemble(tagger, 2, combine=Stacking(use_bias=False))
        ensemble.compile(loss=SPARSE)
        temperature = ensemble.calibrate(iter(data), steps=9)
        ensemble.fit_combiner(iter(data), steps=9)
        found.append([temperature, *ensemble.get_weights()[-1]])
    np.testing.assert_allclose(*found, atol=5e-3)


@pytest.mark.parametrize("kind", ["classes", "labels"])
def test_entropy_and_mutual_information(kind):
    shares = np.array([0.5, 0.3, 0.2])
    ensemble = made(SPARSE if kind == "classes" else BINARY, member_weights=shares * 4)
    t = ensemble.calibrate(X, CLASSES if kind == "classes" else LABELS, batch_size=256)
    on = special.expit(logits() / t)
    p = special.softmax(logits() / t, -1) if kind == "classes" else np.stack([on, 1 - on], -1)
    total = stats.entropy(np.tensordot(shares, p, 1), axis=-1)
    mutual = total - np.tensordot(shares, stats.entropy(p, axis=-1), 1)
    np.testing.assert_allclose(ensemble.predict_entropy(X, verbose=0), total, atol=1e-5)
    np.testing.assert_allclose(ensemble.predict_mutual_information(X, verbose=0), mutual, atol=1e-5)
    spread = np.average((logits() - np.tensordot(shares, logits(), 1)) ** 2, 0, shares) ** 0.5
    np.testing.assert_allclose(ensemble.predict_spread(X, verbose=0), spread, atol=1e-5)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("replicas", [2, 1])
def test_a_stacked_and_calibrated_ensemble_is_exported(mirrored, tmp_path, replicas):
    import tensorflow as tf

    with mirrored.scope() if replicas == 2 else contextlib.nullcontext():
        ensemble = made(SPARSE, combine=Stacking())
    ensemble.fit_combiner(tf.data.Dataset.from_tensor_slices((X, CLASSES)).shuffle(200).batch(64))
    z = predicted(ensemble)
    t = ensemble.calibrate(X[:50], CLASSES[:50])
    assert t == pytest.approx(of_classes(z[:50], CLASSES[:50]), rel=1e-3) and abs(t - 1) > 0.01
    ensemble.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(X), z / t, atol=1e-5)


def mixed():
    members = [mlp(seed=0), mlp(seed=1)]
    for member, loss in zip(members, (SPARSE, BINARY), strict=True):
        member.compile(loss=loss)
    return Ensemble(members, combine="vote")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: made("mse", combine="probabilities"), "'head', which holds values"),
        (lambda: made(losses.Huber(), combine="vote"), "holds values"),
        (lambda: Ensemble(three_heads, 2, combine={"tag": "vote"}), "among the outputs"),
        (lambda: Ensemble(three_heads, 2, combine=Stacking()), "of its own for each"),
        (lambda: made(SPARSE, head_kinds="class"), "`head_kinds` must be one of"),
        (mixed, "gives logits of classes, and member 1"),
        (lambda: made("mse").calibrate(X, X[:, :3]), "predict_spread"),
        (lambda: made(SPARSE).calibrate(X), "`y` must be"),
        (lambda: made(SPARSE).calibrate(X, sample_weight=CLASSES), "`y` must be the targets"),
        (
            lambda: made(SPARSE).calibrate(kerasx.data.batches((X, CLASSES), 8), None, CLASSES),
            "`sample_weight` must be None when `x` is a dataset",
        ),
        (lambda: made(SPARSE).calibrate(X, CLASSES + 1), "from 0 to 2. Received: 3"),
        (lambda: made(SPARSE).calibrate(X, Y), "a target for each"),
        (lambda: made(SPARSE).calibrate(iter([(X, CLASSES)])), "finite dataset"),
        (lambda: made(SPARSE).fit_combiner(X, CLASSES), "`combine` must be a layer"),
        (lambda: made(None, combine=Stacking()).fit_combiner(X, CLASSES), "needs a loss"),
    ],
)
def test_what_has_no_meaning_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("loss", [None, "mse"])
def test_the_combined_loss_has_no_members_penalty(loss):
    members = [mlp(middle=[layers.Dense(8, kernel_regularizer="l2")], outputs=4) for _ in range(2)]
    for member in members:
        member.compile("sgd", "mse")
    (ensemble := Ensemble(members)).compile(loss=loss)
    logs = ensemble.evaluate(X, X, verbose=0, return_dict=True)
    assert logs["loss"] == pytest.approx(np.mean((predicted(ensemble) - X) ** 2), rel=1e-4)
