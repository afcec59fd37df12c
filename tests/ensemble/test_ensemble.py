import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import SGD, Adam
from scipy import special

import kerasx
from kerasx import callbacks
from kerasx.ensemble import Ensemble, Snapshots
from kerasx.ensemble.bagging import draws
from tests.helpers import (
    Scores,
    assert_same_logs,
    assert_same_weights,
    count,
    counter,
    downhill,
    mlp,
    ones,
    regression,
    seeded,
    values,
    w,
)

X, Y = regression(33)


def members(varied=True):
    extra = [layers.BatchNormalization(), layers.Dropout(0.2, seed=1)] if varied else []
    regularized = [layers.Dense(3, kernel_regularizer="l2")]
    return [mlp(seed=0), mlp(seed=1, hidden=5, middle=regularized), mlp(seed=2, middle=extra)]


def optimizer():
    return SGD(0.1, momentum=0.5, global_clipnorm=0.5)


def alone(models, listed=list, **arguments):
    histories = []
    for model in models:
        model.compile(optimizer(), "mse", metrics=["mae"], jit_compile=False)
        histories.append(model.fit(X, Y, 8, 3, 0, listed(), shuffle=False, **arguments).history)
    return models, histories


def compiled(models, given=optimizer, **arguments):
    ensemble = Ensemble(models, **arguments)
    ensemble.compile(given, "mse", metrics=[keras.metrics.MeanAbsoluteError("mae")])
    return ensemble


def control():
    return [
        callbacks.ReduceLROnPlateau("val_mae", 0.5, 0, threshold=0.9),
        callbacks.ExponentialDecay(1.01),
        callbacks.PolyakAveraging(1),
    ]


@pytest.mark.compiled("fit")
@pytest.mark.parametrize("way", ["fit", "fit_sequentially"])
def test_members_equal_models_trained_alone(way):
    expected, histories = alone(members(), control, validation_data=(X, Y))
    ensemble = compiled(members(), optimizer())
    result = getattr(ensemble, way)(X, Y, 8, 3, 0, control, validation_data=(X, Y), shuffle=False)
    for index, member in enumerate(ensemble.members):
        assert_same_weights(member, expected[index])
        assert_same_logs(
            (member.history if way == "fit" else result[index]).history, histories[index]
        )


def test_logs_hold_the_ensembles_metrics_and_each_members_loss(capsys):
    expected, histories = alone(members(), validation_data=(X, Y))
    ensemble = compiled(members())
    history = ensemble.fit(X, Y, 8, 3, 2, validation_data=(X, Y), shuffle=False).history
    error = np.mean([model.predict(X, verbose=0) for model in expected], axis=0) - Y
    assert history["val_loss"][-1] == pytest.approx(np.mean(error**2), rel=1e-4)
    assert ensemble.evaluate(X, Y, verbose=0)[1] == pytest.approx(np.abs(error).mean(), rel=1e-4)
    for index, own in enumerate(histories):
        assert history[f"member_{index}_loss"] == pytest.approx(own["loss"], rel=1e-4)
        assert history[f"val_member_{index}_loss"] == pytest.approx(own["val_loss"], rel=1e-4)
    assert "member" not in capsys.readouterr().out


@pytest.mark.only("tensorflow")
# test_own_examples.py runs `fit` on two replicas.
@pytest.mark.compiled("fit_sequentially")
@pytest.mark.parametrize("way", ["fit", "fit_sequentially"])
def test_two_replicas(mirrored, way):
    expected, _ = alone(members(False)[1:], control, validation_data=(X, Y))
    with mirrored.scope():
        models = members(False)[1:]
    ensemble = compiled(models)
    getattr(ensemble, way)(X, Y, 8, 3, 0, control, validation_data=(X, Y), shuffle=False)
    for member, model in zip(ensemble.members, expected, strict=True):
        assert_same_weights(member, model)


def counters(size=3, cls=Ensemble, **arguments):
    ensemble = cls([counter() for _ in range(size)], **arguments)
    ensemble.compile(lambda: SGD(1.0), downhill)
    return ensemble


def test_each_member_stops_by_itself_and_merging_comes_once_after_restoring():
    merged = []

    class Merging(Ensemble):
        def merge_sub_models(self):
            merged.append([w(member) for member in self.members])

    def own(index):
        scores = [[1, 2, 3], [3, 2, 1, 4, 4, 4], [3, 1, 2, 2]][index]
        return [Scores(scores), callbacks.PatienceStopping(0, 2, restore_best_weights=index > 0)]

    assert len(count(counters(cls=Merging), own, 9)["loss"]) == 6
    counters(cls=Merging).fit_sequentially(*ones(), epochs=9, callbacks=own, verbose=0)
    assert merged == [[2, 3, 2]] * 2


def test_a_stopped_members_statistics_stand_still():
    ensemble = compiled(members()[::-1])
    stop = [Scores([1, 2, 3]), callbacks.PatienceStopping(0, 1, 1)]
    ensemble.fit(X, Y, 8, 3, 0, lambda index: [] if index else stop, shuffle=False)
    (expected,), _ = alone(members()[2:], lambda: stop)
    assert_same_weights(values(ensemble.members[0].variables), values(expected.variables))


def test_the_ensembles_and_a_members_callbacks_multiply_and_continue():
    ensemble = counters(2)
    listed = [
        callbacks.ExponentialDecay(2.0),
        lambda i: [callbacks.PolyakAveraging(), callbacks.LinearDecay(0, 0, i + 1)],
    ]
    count(ensemble, listed, 1)
    count(ensemble, listed, 3, initial_epoch=1)
    assert [w(m) for m in ensemble.members] == pytest.approx(
        np.mean([1, 1.5, 1.75]) * np.array([1, 2])
    )


def test_a_members_batch_hooks_are_called():
    seen = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(logs["loss"])
    )
    count(counters(1), lambda: watch, 1, steps=3)
    assert seen == [0, -0.5, -1]


@pytest.mark.compiled("batches")
@pytest.mark.parametrize("source", ["arrays", "batches"])
def test_bagging_is_a_fixed_resample_for_each_member(source):
    def run(model, way="fit", weights=None):
        data = (X, Y) if weights is None else (X, Y, weights)
        if source == "batches":
            return getattr(model, way)(kerasx.data.batches(data, 8), epochs=2, verbose=0)
        weights = None if weights is None else np.pad(weights, (0, 33))
        doubled = [np.concatenate([array, array]) for array in (X, Y)]
        return getattr(model, way)(
            *doubled, 8, 2, 0, validation_split=0.5, sample_weight=weights, shuffle=False
        )

    joint, in_turn = (compiled([mlp(), mlp()], bagging=True, seed=3) for _ in range(2))
    run(joint)
    run(in_turn, "fit_sequentially")
    resamples = [draws(3, index, 33) for index in range(2)]
    assert [r.sum() for r in resamples] == [33, 33]
    assert (resamples[0] != resamples[1]).any()
    expected = mlp()
    expected.compile(optimizer(), "mse")
    run(expected, weights=resamples[1])
    assert_same_weights(joint.members[1], expected)
    assert_same_weights(joint, in_turn)


def test_a_builder_gives_different_and_repeatable_members():
    def build():
        return keras.Sequential([keras.Input((4,)), layers.Dense(2)])

    first, again, other = (Ensemble(build, 2, seed=seed).get_weights() for seed in (0, 0, 1))
    assert_same_weights(first, again, 0)
    assert (first[0] != first[2]).all() and (first[0] != other[0]).all()

    def seeding():
        keras.utils.set_random_seed(0)
        return build()

    for builder, how in ((lambda: mlp(), {}), (seeding, {"own_order": True})):
        with pytest.raises(ValueError, match="equal weights"):
            Ensemble(builder, 2, **how)
        assert len(Ensemble(builder, 2, shared_start=True).members) == 2
    assert len(Ensemble(lambda: mlp(), 2, bagging=True).members) == 2
    assert len(Ensemble(lambda: mlp(middle=[layers.Dropout(0.5)]), 2).members) == 2


def test_saving_keeps_every_member_and_optimizer(tmp_path, recwarn):
    ensemble = compiled(
        [mlp(seed=i, name="same") for i in range(3)], Adam(0.01), member_weights=[1, 2, 3]
    )
    ensemble.fit(X, Y, verbose=0)
    ensemble.save(tmp_path / "all.keras")
    for index, member in enumerate(ensemble.members):
        member.save(tmp_path / f"{index}.keras")
    loaded = keras.saving.load_model(tmp_path / "all.keras")
    gathered = compiled([keras.saving.load_model(tmp_path / f"{i}.keras") for i in range(3)], None)
    for each in (ensemble, loaded, gathered):
        each.fit(X, Y, shuffle=False, verbose=0)
    assert len(loaded.members) == 3
    assert_same_weights(ensemble, loaded, 1e-6)
    assert_same_weights(ensemble, gathered, 1e-6)
    np.testing.assert_allclose(loaded.predict(X, verbose=0), ensemble.predict(X, verbose=0), 1e-5)
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_one_file_loaded_twice_and_one_member_trained(tmp_path):
    counter().save(tmp_path / "a.keras")
    ensemble = Ensemble([keras.saving.load_model(tmp_path / "a.keras") for _ in range(2)])
    ensemble.compile(loss=downhill)
    ensemble.fit_member(1, *ones(3), batch_size=1, verbose=0)
    assert [w(member) for member in ensemble.members] == [0, 3]
    ensemble.fit_sequentially(*ones(), keep_optimizers=False, verbose=0)
    assert not any(member.optimizer.built for member in ensemble.members)
    count(ensemble, [], 1)
    assert [w(member) for member in ensemble.members] == [2, 5]


def test_each_member_has_its_own_loss_scale():
    keras.mixed_precision.set_global_policy("mixed_float16")
    ensemble = Ensemble([counter(), counter()])
    ensemble.compile(SGD(0.1), "mse")
    ensemble.members[1].set_weights([np.full((1, 1), 100.0)])
    ensemble.fit(ones()[0], np.full((1, 1), 0.5), verbose=0)
    assert [w(member) for member in ensemble.members] == pytest.approx([0.1, 100])
    assert values(m.optimizer.dynamic_scale for m in ensemble.members) == [2**15, 2**14]


@pytest.mark.parametrize("outputs", [1, 3])
def test_ways_to_combine(outputs):
    models = [mlp(seed=seed, outputs=outputs) for seed in range(3)]
    each = np.stack(values(model(X) for model in models))
    binary, shares = outputs == 1, np.array([0.5, 0.25, 0.25])
    probabilities = special.expit(each) if binary else special.softmax(each, -1)
    votes = each > 0 if binary else each == each.max(-1, keepdims=True)
    for how, said in {"mean": each, "probabilities": probabilities, "vote": votes}.items():
        (found,) = values([Ensemble(models, combine=how, member_weights=[2, 1, 1])(X)])
        np.testing.assert_allclose(found, np.tensordot(shares, said, 1), atol=1e-5)
    ensemble = Ensemble(models, combine=lambda stacked: keras.ops.max(stacked, axis=0))
    np.testing.assert_allclose(ensemble.predict_members(X, verbose=0), each, atol=1e-5)
    np.testing.assert_allclose(ensemble.predict(X, verbose=0), each.max(0), atol=1e-5)
    np.testing.assert_allclose(ensemble.predict_spread(X, verbose=0), each.std(0), atol=1e-5)


def test_a_loss_on_logits_suits_combined_probabilities():
    ensemble = Ensemble([mlp(seed=seed) for seed in range(2)], combine="probabilities")
    ensemble.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    expected = -np.log(ensemble.predict(X, verbose=0)[:, 1]).mean()
    assert ensemble.evaluate(X, np.ones(33), verbose=0) == pytest.approx(expected, rel=1e-5)


def test_a_taggers_transitions_are_merged():
    def tagger(seed):
        words, flag = keras.Input((5,), dtype="int32"), keras.Input((1,))
        h = layers.Embedding(4, 3, mask_zero=True)(words)
        tags = layers.Dense(3, use_bias=False, name="transitions")(layers.Dense(3)(h))
        intent = layers.Dense(2, name="intent")(
            layers.Concatenate()([layers.GlobalAveragePooling1D()(h), flag])
        )
        return seeded(keras.Model([words, flag], {"tags": tags, "intent": intent}), seed)

    words = np.random.default_rng(0).integers(1, 4, (8, 5)) * (np.arange(5) < 4)
    x, y = [words, np.ones((8, 1))], {"tags": words % 3, "intent": words[:, 0] % 2}
    loss = dict.fromkeys(y, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ensemble, expected = Ensemble(tagger, 2, merge_layers=["transitions"]), [tagger(0), tagger(1)]
    for model in (ensemble, *expected):
        model.compile(SGD(0.5), loss, metrics={"intent": ["accuracy"]})
        model.fit(x, y, 4, 2, 0, shuffle=False)
    mean = np.mean([model.get_layer("transitions").get_weights()[0] for model in expected], axis=0)
    for member, model in zip(ensemble.members, expected, strict=True):
        model.get_layer("transitions").set_weights([mean])
        assert_same_weights(member, model)
    predicted = ensemble.predict(x, verbose=0)
    for head in y:
        each = values(model(x)[head] for model in expected)
        np.testing.assert_allclose(predicted[head], np.mean(each, axis=0), atol=1e-5)


def test_soups():
    ensemble = counters(4)
    ensemble.compile(loss="mae")
    for member, weight in zip(ensemble.members, [1, 4, 2.5, 20], strict=True):
        member.set_weights([np.full((1, 1), weight)])
    soup = ensemble.uniform_soup()
    assert (type(soup), w(soup)) == (type(counter()), 27.5 / 4)
    assert w(ensemble.greedy_soup((ones()[0], np.full((1, 1), 3.0)))) == 3.25


def test_a_soups_batch_norm_is_recomputed():
    ensemble = compiled(
        [mlp(seed=s, middle=[layers.BatchNormalization()]) for s in (0, 1)], shared_start=True
    )
    soup = ensemble.uniform_soup(batch_norm_data=X)
    (hidden,) = values([soup.get_layer("hidden")(X)])
    np.testing.assert_allclose(soup.get_weights()[4], hidden.mean(0), atol=1e-5)


def test_a_soup_of_independent_members_is_refused():
    ensemble = Ensemble([mlp(seed=seed, hidden=32) for seed in range(2)])
    with pytest.raises(ValueError, match=r"member 0 .* member 1 .* starting point"):
        ensemble.uniform_soup()
    assert ensemble.uniform_soup(force=True).count_params() == ensemble.count_params() / 2


def test_snapshots():
    model, snapshots = (
        counter(SGD(kerasx.schedules.CosineWarmRestartsLR(1.0, 2))),
        Snapshots(2, keep=2),
    )
    count(model, [snapshots], 7)
    assert snapshots.epochs == [4, 6]
    assert Ensemble(snapshots.members()).predict(ones()[0], verbose=0).item() == pytest.approx(3.75)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ensemble([]), "at least one"),
        (lambda: Ensemble([mlp()] * 2), "member 0 .* member 1 .* same model"),
        (
            lambda: Ensemble([mlp(), mlp(outputs=3, name="wide")]),
            r"member 1 \('wide'\) do not match",
        ),
        (lambda: Ensemble([mlp(), mlp(hidden=3)]).uniform_soup(), "member 1 .* architecture"),
        (lambda: Ensemble([mlp(), mlp(hidden=3)], merge_layers=["head"]), "differ in their layer"),
        (lambda: Ensemble([mlp()], merge_layers=["haed"]), "hidden, head"),
        (lambda: Ensemble([mlp()], member_weights=[1, 2]), "member_weights"),
        (lambda: Ensemble(mlp), "count"),
        (lambda: compiled([mlp(), mlp()], lambda same=SGD(): same), "share an optimizer"),  # noqa: B008
        (lambda: count(counters(), lambda: callbacks.SaveBest("a.keras", "loss"), 1), "both write"),
        (lambda: counters(bagging=True).fit(batch for batch in [ones()]), "Bagging needs arrays"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_loss_weight_is_annealed_in_every_member():
    def two_heads():
        inputs = keras.Input((4,))
        hidden = layers.Dense(3)(inputs)
        return seeded(keras.Model(inputs, [layers.Dense(2, name=n)(hidden) for n in "pq"]), 0)

    ensemble, expected = Ensemble([two_heads()]), two_heads()
    ensemble.compile(SGD(0.1), ["mse", "mse"])
    expected.compile(SGD(0.1), ["mse", "mse"], loss_weights=[1, 0.25])
    ensemble.fit(X, [Y, -Y], 8, 1, 0, [callbacks.Anneal("loss_weights.q", 0.25)], shuffle=False)
    expected.fit(X, [Y, -Y], 8, 1, 0, shuffle=False)
    assert_same_weights(ensemble, expected)


def test_gathered_members_keep_their_own_losses_through_a_save(tmp_path):
    ensemble = Ensemble([counter(), counter()])
    ensemble.members[1].compile(SGD(1.0), "mae")
    ensemble.compile()
    ensemble.save(tmp_path / "all.keras")
    loaded = keras.saving.load_model(tmp_path / "all.keras")
    loaded.fit(ones()[0], -ones()[0], verbose=0)
    assert [w(member) for member in loaded.members] == [1, -1]
