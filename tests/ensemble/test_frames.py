"""Ensembles on pandas data."""

import keras
import numpy as np
import pandas
import pytest

from kerasx.data import batches
from kerasx.ensemble import Ensemble, Stacking

X = pandas.DataFrame(np.random.default_rng(0).normal(size=(8, 3)), columns=["a", "b", "c"])
Y = pandas.DataFrame({"no": [1.0, 0.0] * 4, "yes": [0.0, 1.0] * 4})
SWAPPED = X[["b", "a", "c"]]


def made(*first, **how):
    def member():
        return keras.Sequential([*(first or [keras.Input((3,))]), keras.layers.Dense(2, "softmax")])

    ensemble = Ensemble(member, 1 if first else 2, seed=0, **how)
    ensemble.compile("sgd", "categorical_crossentropy", run_eagerly=not first)
    return ensemble


def test_other_columns_are_refused_by_every_method_also_after_loading(tmp_path):
    trained = made(folds=True, combine=Stacking())
    trained.fit(X, Y, verbose=0)
    trained.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    of_inputs = ["__call__", "make_folds", *(x for x in dir(Ensemble) if x.startswith("predict"))]
    of_both = ["fit", "fit_sequentially", "fit_combiner", "calibrate", "evaluate"]
    for ensemble in (trained, loaded):
        calls = [
            *((name, (SWAPPED,), {}) for name in of_inputs if name != "predict_step"),
            *((name, (SWAPPED, Y), {}) for name in [*of_both, "train_on_batch", "test_on_batch"]),
            *((name, (batches((SWAPPED, Y), 4),), {}) for name in [*of_both, "predict"]),
            ("fit_member", (0, SWAPPED, Y), {}),
            ("greedy_soup", ((SWAPPED, Y),), {}),
            ("uniform_soup", (), {"batch_norm_data": SWAPPED}),
        ]
        for name, args, kwargs in calls:
            with pytest.raises(ValueError, match=r"`x` must have the columns.*\['b', 'a', 'c'\]"):
                getattr(ensemble, name)(*args, **kwargs)
    with pytest.raises(ValueError, match="`y` must have the columns"):
        loaded.evaluate(X, Y[["yes", "no"]])
    with pytest.raises(ValueError, match=r"Missing: \['c'\]. New: \['d'\]"):
        loaded.predict(X.rename(columns={"c": "d"}))
    expected = trained.predict(X, verbose=0)
    for same in (X, X.to_numpy(), pandas.DataFrame(X.to_numpy())):
        np.testing.assert_allclose(loaded.predict(same, verbose=0), expected, 1e-6)


def test_a_refused_fit_leaves_the_columns_open():
    ensemble = made()
    with pytest.raises(ValueError, match="`x` must have the columns"):
        ensemble.fit(X, Y, validation_data=(SWAPPED, Y))
    ensemble.fit_member(0, batches((SWAPPED, Y), 8), verbose=0)
    with pytest.raises(ValueError, match="`x` must have the columns"):
        ensemble.predict(X)


@pytest.mark.parametrize("how", [{}, {"own_order": True}], ids=["plain", "own_order"])
def test_text_is_named(how):
    ensemble, words = made(**how), pandas.Series(["no", "yes"] * 4, name="answer")
    for method in (ensemble.fit, ensemble.evaluate, ensemble.calibrate):
        with pytest.raises(ValueError, match=r"`x` .* text in \['c'\].*get_dummies"):
            method(X.assign(c=words), Y)
        with pytest.raises(ValueError, match=r"`y` .* text in \['answer'\].*cat\.codes"):
            method(X, words.astype("category"))


@pytest.mark.parametrize("how", ["own_order", "folds", "bagging"])
def test_class_names_are_refused_as_keys_of_class_weight(how):
    with pytest.raises(ValueError, match=r"`class_weight` .* class indices"):
        made(**{how: True}).fit_member(0, X, Y, class_weight={"yes": 9})


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("declared", [True, False])
def test_members_that_look_text_up_take_it(declared):
    lookup = keras.layers.StringLookup(vocabulary=["no", "yes"], output_mode="multi_hot")
    ensemble = made(*[keras.Input((1,), dtype="string")][:declared], lookup, own_order=True)
    words = pandas.DataFrame({"answer": ["no", "yes"] * 4})
    ensemble.fit(words, Y, verbose=0)
    assert ensemble.predict(batches(words, 8), verbose=0).shape == (8, 2)
