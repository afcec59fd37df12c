"""Loading a run's raw, averaged and best weights into a model that was never compiled."""

import shutil
from pathlib import Path

import keras
import pytest
from keras.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks, optimizers
from kerasx.callbacks import Resume, SaveBest
from kerasx.runs import load
from tests import runs, test_stored
from tests.helpers import (
    Scores,
    Terminate,
    assert_same_weights,
    count,
    counter,
    mlp,
    ones,
    regression,
    values,
    w,
)
from tests.reading.scripts import eager

STORED = Path(__file__).parents[1] / "stored"
SCORES = [3, 2, 1, 4]


def weight(folder, which):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    load(folder).load_weights(model, which)
    return w(model)


def moving(steps, decay=0.5):
    average = 1.0
    for value in range(2, steps + 1):
        average = decay * average + (1 - decay) * value
    return average


# The weight takes the values 1, 2, 3 and so on.
AVERAGES = {
    "Polyak": (lambda: (None, [callbacks.PolyakAveraging()]), lambda steps: (steps + 1) / 2),
    "EMA": (lambda: (None, [callbacks.ExponentialMovingAverage(0.5, warmup=False)]), moving),
    "Averaged": (
        lambda: (optimizers.Lookahead(optimizers.Averaged(SGD(1.0)), 99), []),
        lambda steps: (steps + 1) / 2,
    ),
    "use_ema": (lambda: (SGD(1.0, use_ema=True, ema_momentum=0.5), []), moving),
    "swapped": (
        lambda: (SGD(1.0, use_ema=True, ema_momentum=0.5), [keras.callbacks.SwapEMAWeights(True)]),
        moving,
    ),
}


@pytest.mark.compiled("Polyak", "Averaged", "use_ema")
@pytest.mark.parametrize("kind", AVERAGES)
def test_raw_and_averaged_inside_an_epoch_and_after_it(kind, tmp_path):
    def train(*listed):
        optimizer, own = make()
        count(eager(optimizer), [*own, Resume(tmp_path), *listed], 2, 4, validate=True)

    make, average = AVERAGES[kind]
    with pytest.raises(SystemExit):
        train(Terminate(6))
    assert [weight(tmp_path, "raw"), weight(tmp_path, "averaged")] == pytest.approx([6, average(6)])
    train()
    assert [weight(tmp_path, "raw"), weight(tmp_path, "averaged")] == pytest.approx([8, average(8)])


BEST = {
    "SaveBest": lambda: SaveBest("work/out/best.keras"),
    "inside": lambda: SaveBest("work/run/{epoch}-{val_loss:.1f}.weights.h5"),
    "ModelCheckpoint": lambda: ModelCheckpoint("work/out/{epoch:02d}.keras", save_best_only=True),
    "weights": lambda: ModelCheckpoint(
        "work/run/best.weights.h5", save_best_only=True, save_weights_only=True
    ),
    "Patience": lambda: callbacks.PatienceStopping(0, 9, restore_best_weights=True),
    "EarlyStopping": lambda: EarlyStopping(patience=9, restore_best_weights=True),
    "Plateau": lambda: callbacks.ReduceLROnPlateau(restore_best_weights=True),
}


@pytest.mark.compiled("SaveBest", "ModelCheckpoint", "EarlyStopping")
@pytest.mark.parametrize("kind", BEST)
def test_the_best_weights_from_anywhere_after_any_move(kind, tmp_path, monkeypatch):
    (home := tmp_path / "{home} [1]").mkdir()
    monkeypatch.chdir(home)
    count(eager(), [Scores(SCORES), BEST[kind](), Resume("work/run")], 4)
    monkeypatch.chdir(tmp_path)
    assert (weight(home / "work/run", "best"), weight(home / "work/run", "raw")) == (3, 4)
    shutil.copytree(home / "work/run", "the folder alone")
    assert weight("the folder alone", "best") == 3
    shutil.move(home / "work", "{all} of it")
    assert weight("{all} of it/run", "best") == 3


def test_the_best_file_leaves_a_compiled_model_its_optimizer(tmp_path, recwarn):
    listed = [Scores(SCORES), SaveBest(tmp_path / "best.keras"), Resume(tmp_path)]
    count(model := eager(SGD(1.0, momentum=0.5)), listed, 4)
    before, other = values(model.optimizer.variables), counter("adam")
    for each in model, other:
        load(tmp_path).load_weights(each, "best")
        assert w(each) == 1 + 1.5 + 1.75
    assert_same_weights(values(model.optimizer.variables), before, 0)
    assert not values(other.optimizer.variables)[0]
    assert not [x for x in recwarn if "optimizer" in str(x.message)]


def test_what_a_run_lacks_is_named(tmp_path):
    def look(epoch, logs):
        for which, lack in ("raw", "no checkpoint yet"), ("best", "no best weights"):
            with pytest.raises(ValueError, match=lack):
                weight(tmp_path / "plain", which)

    listed = [callbacks.PolyakAveraging(5), ModelCheckpoint(tmp_path / "last.keras")]
    count(eager(), [*listed, LambdaCallback(look), Resume(tmp_path / "plain")], 1)
    for which, lack in [
        ("averaged", "no averaged weights"),
        ("best", "no best weights"),
        ("last", "`which` must be one of 'raw', 'averaged', 'best'"),
    ]:
        with pytest.raises(ValueError, match=lack):
            weight(tmp_path / "plain", which)
    with pytest.raises(ValueError, match="`model` must be a Keras model"):
        load(tmp_path / "plain").load_weights("raw")


def test_another_runs_file_is_not_the_best(tmp_path):
    def train(name, *listed):
        best = SaveBest(tmp_path / "best.keras", overwrite=True)
        count(eager(), [Scores(SCORES), best, *listed, Resume(tmp_path / name)], 4)

    train("first", callbacks.PatienceStopping(0, 9, monitor="loss", restore_best_weights=True))
    train("second", callbacks.PatienceStopping(0, 9, restore_best_weights=True))
    with pytest.raises(ValueError, match=r"are not at .*best\.keras"):
        weight(tmp_path / "first", "best")
    (tmp_path / "best.keras").unlink()
    assert weight(tmp_path / "second", "best") == 3  # Kept by the same metric.


def test_a_model_that_does_not_fit_is_left_as_it_was(tmp_path):
    (model := mlp()).compile("sgd", "mse", run_eagerly=True)
    listed = [SaveBest(tmp_path / "best.weights.h5", "loss"), Resume(tmp_path)]
    model.fit(*regression(4), callbacks=listed, verbose=0)
    shorter = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)])
    for which in "raw", "best":
        for other, error in (mlp(outputs=3), r"shape \(8, 2\) where"), (shorter, "has 4 weights"):
            before = other.get_weights()
            with pytest.raises(ValueError, match=error):
                load(tmp_path).load_weights(other, which)
            assert_same_weights(other, before, 0)
    with pytest.raises(ValueError, match="Build it"):
        load(tmp_path).load_weights(keras.Sequential([keras.layers.Dense(8)]), "raw")
    # The same shapes in other layers, which Keras notices only halfway through the file.
    nested = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)])
    nested.add(keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)]))
    before = nested.get_weights()
    with pytest.raises(ValueError, match="could not be loaded"):
        load(tmp_path).load_weights(nested, "best")
    assert_same_weights(nested, before, 0)


def test_narrow_weights_and_what_adapt_learned(tmp_path):
    def network(*middle):
        layers = [keras.layers.Normalization(), *middle, keras.layers.Dense(2, dtype="bfloat16")]
        return keras.Sequential([keras.Input((4,)), *layers])

    (x, y), model = regression(), network(keras.layers.Dropout(0.1))
    model.layers[0].adapt(3 * x + 1)
    model.compile("sgd", "mse")
    average = callbacks.PolyakAveraging()
    model.fit(x, y, batch_size=8, callbacks=[average, Resume(tmp_path)], verbose=0)
    for which, showing in ("averaged", average.averaged_weights), ("raw", average.raw_weights):
        load(tmp_path).load_weights(copy := network(), which)
        with showing():
            assert [a.tobytes() for a in values([copy(x), *copy.weights])] == [
                a.tobytes() for a in values([model(x), *model.weights])
            ]


@pytest.mark.compiled("fit")
@pytest.mark.parametrize("method", ["fit", "fit_sequentially"])
def test_an_ensemble_whose_members_have_their_own(method, tmp_path):
    def own(index):
        scores = Scores([[1, 2, 3], [2, 1, 3]][index])
        saver = SaveBest(tmp_path / "best.keras")
        keeper = callbacks.PatienceStopping(0, 9, restore_best_weights=True)
        return [scores, callbacks.PolyakAveraging(), keeper if index else saver]

    def make():
        return kerasx.ensemble.Ensemble([counter(), counter()])

    rates = iter([1.0, 10.0])
    (ensemble := make()).compile(lambda: SGD(next(rates)), counter().loss)
    getattr(ensemble, method)(*ones(), epochs=3, callbacks=[own, Resume(tmp_path)], verbose=0)
    for which, expected in ("raw", [3, 30]), ("averaged", [2, 20]), ("best", [1, 15]):
        load(tmp_path).load_weights(copy := make(), which)
        assert list(map(w, copy.members)) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"has 2 weights|members \[0, 1\]"):
        load(tmp_path).load_weights(counter(), "raw")


def test_a_gan_whose_generator_is_averaged(tmp_path):
    def make(seed):
        return kerasx.gan.AlternatingGAN(runs.noisy(seed, outputs=4), mlp(outputs=1), 4)

    (gan := make(1)).compile("sgd", "sgd")
    average = callbacks.ExponentialMovingAverage(0.5, layer="generator")
    best = SaveBest(tmp_path / "best.keras", "generator_loss")
    gan.fit(regression(16)[0], batch_size=4, callbacks=[average, best, Resume(tmp_path)], verbose=0)
    for which in "raw", "averaged", "best":
        load(tmp_path).load_weights(copy := make(2), which)
        with average.raw_weights() if which == "raw" else average.averaged_weights():
            assert_same_weights(copy, gan, 0)


@pytest.mark.compiled("resumable-resume_1")
@pytest.mark.parametrize(
    ("script", "name"),
    [
        (test_stored.resumable, "resume_1"),
        (test_stored.resumable, "resume_2"),
        (test_stored.resumable_ensemble, "resume_1_ensemble"),
    ],
)
def test_the_weights_of_earlier_releases_are_those_of_a_new_run(script, name):
    def noting(which):
        return lambda *_, **__: seen.update({which: note.model.get_weights()})

    seen = {}
    note = LambdaCallback(on_train_batch_end=noting("raw"), on_epoch_end=noting("averaged"))
    model = script(2, note)
    seen |= {"best": model.get_weights()} if script is test_stored.resumable else {}
    for which, expected in seen.items():
        model.set_weights([0 * array for array in expected])
        load(STORED / name).load_weights(model, which)
        assert_same_weights(model, expected, 1e-4)


def test_the_best_file_of_an_earlier_release(tmp_path):
    shutil.copytree(STORED / "resume_2_defaults", tmp_path / "then")
    models = [
        keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(2) for _ in range(4))])
        for _ in range(2)
    ]
    models[0].load_weights(tmp_path / "then/best/1-1.weights.h5")
    load(tmp_path / "then/tuned").load_weights(models[1], "best")
    assert_same_weights(*models, 0)
