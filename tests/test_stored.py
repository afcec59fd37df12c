"""Files that every later release must open whole. Never write those in `stored/` again.

`python -m tests.test_stored` adds the ones that are missing. `resume_2_sharded` is the folder that
tests/cluster/test_sharded.py leaves as `stopped`, and is opened there.
"""

import contextlib
import functools
import itertools
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam

import kerasx
from kerasx import callbacks, optimizers, schedules
from tests import jobs, stored_defaults, stored_positions
from tests.ensemble.test_combining import Scaled
from tests.helpers import (
    BACKEND,
    OLD_KERAS,
    Terminate,
    assert_same_logs,
    assert_same_weights,
    counter,
    mlp,
    values,
    w,
)
from tests.jobs import X, Y
from tests.schedules.test_contract import EXAMPLES
from tests.test_public import ARGUMENTS

STORED = Path(__file__).parent / "stored"


def compiled(optimizer, cls=keras.Model):
    model = mlp(cls, hidden=3)
    model.compile(optimizer, "mse")
    return model


def schedule():
    fading = schedules.LambdaLR(0.05, "0.9 ** step")
    return compiled(SGD(schedules.LinearWarmup(fading, 3, 0, 0.05), momentum=0.5))


def wrapped():
    inner = optimizers.RateMultipliers(Adam(0.01), {"head": 0.5})
    return compiled(optimizers.Lookahead(inner, 3), kerasx.Model)


def gan():
    model = kerasx.gan.AlternatingGAN(mlp(seed=1, outputs=4), mlp(seed=2, outputs=1), 4, 3)
    model.compile(jobs.sgd, jobs.sgd, "hinge", penalties={"r1": 0.1})
    return model


def trainer():
    model, plan = jobs.translator()
    model.compile({"critic": jobs.sgd, "generator": jobs.sgd}, plan)
    return model


def ensemble():
    model = kerasx.ensemble.Ensemble([mlp(seed=1), mlp(seed=2, hidden=3)], member_weights=[1, 2])
    model.compile(jobs.sgd, "mse")
    return model


def stacked():
    members = [mlp(seed=seed, hidden=3) for seed in (1, 2)]
    how = {"combine": kerasx.ensemble.Stacking(), "folds": True, "own_order": True}
    model = kerasx.ensemble.Ensemble(members, **how)
    model.compile(jobs.sgd, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.make_folds(X, groups=np.arange(len(X)) // 3)
    model.fit(X, Y.argmax(-1), 8, 2, 0)
    model.calibrate(X[:9], np.arange(9) % 2)
    return model


def adopted():
    model = kerasx.Model.adopt(keras.Sequential([mlp(hidden=3)]))
    model.compile(optimizers.LayerwiseDecay(SGD(0.05, momentum=0.5), 0.5), "mse")
    return model


def averaged():
    inner = optimizers.Lookahead(optimizers.Averaged(SGD(0.05, momentum=0.5), every_steps=2), 5)
    return compiled(keras.optimizers.LossScaleOptimizer(inner, 4.0, 3))


def pack():
    inner = optimizers.DecayMultipliers(optimizers.Prodigy(d0=0.01, weight_decay=0.1), {"bias": 0})
    return compiled(optimizers.SAM(optimizers.SkipNonFinite(optimizers.PercentileClipping(inner))))


def soap():
    return compiled(optimizers.SOAP(0.01, epsilon=0.01, precondition_every=3, max_side=2))


def muon():
    return compiled(optimizers.Muon(0.01))


MODELS = [schedule, wrapped, pack, soap, muon, trainer, gan, ensemble, adopted]


def train(model, epochs):
    model.fit(X, Y, 8, epochs, 0, shuffle=False)
    return model


def resumable(epochs, *extra):
    model = compiled(jobs.sgd())
    listed = [*jobs.control(), callbacks.PatienceStopping(0, 9, restore_best_weights=True), *extra]
    return jobs.fit(model, (X, Y), listed, epochs)


def resumable_gan(epochs, *extra):
    return jobs.fit(gan(), X, [*jobs.control("val_discriminator_loss"), *extra], epochs)


def resumable_trainer(epochs, *extra):
    return jobs.fit(trainer(), (X, Y), [*jobs.control("val_generator_loss"), *extra], epochs)


def resumable_ensemble(epochs, *extra):
    return jobs.fit(ensemble(), (X, Y), [jobs.control, *extra], epochs)


def resumable_members(epochs, *extra):
    model, data = ensemble(), kerasx.data.batches((X, Y), 8)
    listed = [jobs.control, *extra]
    model.history = model.fit_sequentially(data, None, None, epochs, 0, listed, 0, (X, Y))[-1]
    return model


class Sharing(Scaled):
    """Has a weight of its own, and uses one of a member's."""

    def __init__(self, members):
        super().__init__()
        self.head = members[0].layers[-1]

    def call(self, stacked):
        return super().call(stacked) + self.head.bias


def resumable_combined(epochs, *extra, combine=lambda members: Scaled()):
    """A layer with a weight in `combine`, and callbacks that keep copies of all weights."""
    members = [mlp(seed=1), mlp(seed=2, hidden=3)]
    model = kerasx.ensemble.Ensemble(members, combine=combine(members))
    model.compile(jobs.sgd, "mse")
    listed = [
        lambda: [callbacks.PatienceStopping(0, 9, restore_best_weights=True)],
        callbacks.PolyakAveraging(1),
        callbacks.ReduceLROnPlateau("val_loss", 0.5, 1, threshold=0.9, restore_best_weights=True),
        keras.callbacks.EarlyStopping(min_delta=9, patience=9, restore_best_weights=True),
    ]
    return jobs.fit(model, (X, Y), [*listed, *extra], epochs)


class Tied(keras.Model):
    """Holds a weight of its layer as its own too."""

    def __init__(self):
        super().__init__()
        self.net = mlp(hidden=3)
        self.bias = self.net.layers[-1].bias

    def call(self, x):
        return self.net(x) + self.bias


def resumable_twins(epochs, *extra):
    """A float rate that has been cut, callbacks of one class, stock ones, and a tied weight."""
    model = Tied()
    model.compile(SGD(0.05, momentum=0.5), "mse")
    listed = [
        callbacks.ReduceLROnPlateau("val_loss", 0.5, 0, threshold=0.9, min_lr=0.004),
        callbacks.ReduceLROnPlateau("loss", 0.8, 1, threshold=0.9, restore_best_weights=True),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        kerasx.ensemble.Snapshots(1),
    ]
    return jobs.fit(model, (X, Y), [*listed, *extra], epochs)


def resumable_wrappers(epochs, *extra):
    return jobs.fit(averaged(), (X, Y), [callbacks.TerminateOnNonFinite(), *extra], epochs)


def resumable_in_epoch(*extra):
    """It has a frozen weight in a shared file, a journal of its history, and a rollback's copy."""
    model = mlp(hidden=600)
    model.get_layer("hidden").trainable = False
    model.compile(SGD(schedules.WarmupDecay(0.002), momentum=0.5), "mse")
    listed = [callbacks.PolyakAveraging(start_epoch=9), callbacks.Rollback(every_steps=2), *extra]
    model.fit(kerasx.data.batches((X, Y), 8), epochs=18, callbacks=listed, verbose=0)
    return model


def store_in_epoch(folder):
    def interrupt(batch, logs):
        if next(batches) == 17 * len(kerasx.data.batches(X, 8)) + 2:
            raise KeyboardInterrupt

    batches = itertools.count()
    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        resumable_in_epoch(callbacks.Resume(folder, every_steps=1, keep=1), watch)


FOLDERS = {
    "resume_1": resumable,
    "resume_1_gan": resumable_gan,
    "resume_1_ensemble": resumable_ensemble,
    "resume_1_combined": resumable_combined,
    "resume_1_members": resumable_members,
    "resume_1_sharing": functools.partial(resumable_combined, combine=Sharing),
    "resume_1_twins": resumable_twins,
    "resume_1_wrappers": resumable_wrappers,
    "resume_2": resumable,
    "resume_2_trainer": resumable_trainer,
    "resume_3": resumable,
}


def configurable():
    """One of each class that is no model."""
    classes = [cls for cls in ARGUMENTS if not issubclass(cls, keras.Model)]
    return {type(x).__name__: x for x in [*EXAMPLES, *(cls(**ARGUMENTS[cls]()) for cls in classes)]}


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stored_model_trains_on_as_if_never_saved(make):
    if OLD_KERAS and make in (adopted, trainer, pack, soap, muon):
        pytest.skip("Keras 3.16 wrote it, and earlier ones cannot read its layers")
    loaded = keras.saving.load_model(STORED / f"{make.__name__}.keras")
    assert_same_weights(train(loaded, 1), train(make(), 2), 1e-4)


@pytest.mark.compiled("resume_1", "resume_1_gan", "resume_1_ensemble", "resume_2", "resume_3")
@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.filterwarnings("error:The run in")
def test_a_stored_folder_resumes(name, tmp_path):
    folder, epochs = shutil.copytree(STORED / name, tmp_path / "run"), []
    watch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: epochs.append(epoch))
    resumed, expected = FOLDERS[name](4, callbacks.Resume(folder), watch), FOLDERS[name](4)
    assert epochs == [2, 3] * (2 if "members" in name else 1)
    # L-BFGS fits a combining layer as `fit` ends, and where it stops depends on the last bits.
    combining = [layer for layer in resumed.layers if isinstance(layer, Scaled)]
    fitted = {id(weight) for layer in combining for weight in layer.weights}
    for found, wanted in zip(resumed.weights, expected.weights, strict=True):
        tolerance = 1e-3 if id(found) in fitted else 1e-4
        assert_same_weights(values([found]), values([wanted]), tolerance)
    assert_same_logs(resumed.history.history, expected.history.history, 1e-4)


@pytest.mark.filterwarnings("error:The run in")
def test_a_stored_folder_resumes_inside_an_epoch(tmp_path):
    folder, batches = shutil.copytree(STORED / "resume_2_in_epoch", tmp_path / "run"), []
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: batches.append(n))
    resumed, expected = resumable_in_epoch(callbacks.Resume(folder), watch), resumable_in_epoch()
    assert len(batches) == len(kerasx.data.batches(X, 8)) - 2
    assert_same_weights(resumed, expected, 1e-4)
    assert_same_logs(resumed.history.history, expected.history.history, 1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.skipif(OLD_KERAS, reason="Keras 3.16 wrote it, and earlier ones cannot read it")
def test_a_stored_optimizer_has_all_its_state():
    loaded, made = keras.saving.load_model(STORED / "averaged.keras"), train(averaged(), 1)
    assert values([loaded.optimizer.dynamic_scale]) == values([made.optimizer.dynamic_scale]) != [4]
    for model in (loaded, made):
        model.set_weights([0 * weight for weight in model.get_weights()])
    with (
        loaded.optimizer.inner_optimizer.optimizer.averaged_weights(),
        made.optimizer.inner_optimizer.optimizer.averaged_weights(),
    ):
        assert_same_weights(loaded, made)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.skipif(OLD_KERAS, reason="Keras 3.16 wrote it, and earlier ones cannot read it")
def test_a_stored_ensemble_has_its_folds_combiner_and_temperature():
    # It was written on torch, where Keras stores the path of an SGD that needs torch.
    loaded, made = keras.saving.load_model(STORED / "stacked.keras", {"SGD": SGD}), stacked()
    assert (loaded.temperature, loaded.logit_bias) == (100, 0)
    found, expected = (model.predict_out_of_fold(X, verbose=0) for model in (loaded, made))
    np.testing.assert_allclose(found, expected, rtol=0.02, atol=0.02)
    expected = values([made.combining_layers[0](made.predict_members(X, verbose=0))])[0]
    found = 100 * loaded.predict(X, verbose=0)
    # The loss decides only the difference between the two logits.
    np.testing.assert_allclose(np.diff(found), np.diff(expected), rtol=0.02, atol=0.02)


@pytest.mark.skipif(OLD_KERAS, reason="Keras 3.16 wrote it, and earlier ones cannot read it")
def test_a_stored_ensemble_that_lacks_the_weights_of_its_combining_layer():
    with pytest.warns(UserWarning, match="holds no weights of `combine`"):
        loaded = keras.saving.load_model(STORED / "layer_combined.keras", {"tests>Scaled": Scaled})
    expected = np.mean(values(mlp(seed=seed, hidden=3)(X) for seed in (1, 2)), axis=0)
    np.testing.assert_allclose(loaded.predict(X, verbose=0), expected, atol=1e-5)


def test_a_folder_that_lacked_its_combining_layer_can_be_resumed_twice(tmp_path):
    folder = shutil.copytree(STORED / "resume_1_combined", tmp_path / "run")
    resumable_combined(3, callbacks.Resume(folder))
    resumed, expected = resumable_combined(4, callbacks.Resume(folder)), resumable_combined(4)
    assert_same_weights(resumed, expected, 1e-4)
    assert_same_logs(resumed.history.history, expected.history.history, 1e-4)


def test_a_stream_that_version_1_had_no_position_for_goes_on_after_its_epochs(tmp_path):
    shutil.copytree(STORED / "resume_1_stream", tmp_path / "run")  # Two epochs of this fit.
    model, resume = counter(), kerasx.callbacks.Resume(tmp_path / "run")
    data = ((np.full((1, 1), n, "float32"),) * 2 for n in itertools.count(1))
    model.fit(data, epochs=3, steps_per_epoch=3, shuffle=False, callbacks=[resume], verbose=0)
    assert w(model) == sum(range(1, 10))


@pytest.mark.compiled("tuned")
@pytest.mark.parametrize("script", stored_defaults.SCRIPTS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stored_run_keeps_its_defaults_and_its_files(script, tmp_path):
    folder = shutil.copytree(STORED / "resume_2_defaults", tmp_path / "now")
    expected = json.loads((folder / "expected.json").read_text())[script.__name__]
    for epochs in (2, 3, 4):
        model = script(folder, epochs)
    assert_same_weights(model, expected, 1e-4)
    if script is stored_defaults.tuned:
        assert model.best_paths == [f"{folder}/best/{n}.weights.h5" for n in ("1-1", "3-2")]
        assert sorted(map(str, folder.glob("best/*"))) == model.best_paths


@pytest.mark.skipif(OLD_KERAS, reason="shuffles in another way than Keras 3.16, which wrote it")
@pytest.mark.parametrize("name", stored_positions.NAMES[BACKEND])
@pytest.mark.filterwarnings("error:.*(not exact|other settings)")
def test_a_stored_run_goes_on_from_its_position_in_the_data(name, tmp_path):
    stored = STORED / "resume_2_positions" / BACKEND
    folder = shutil.copytree(stored / stored_positions.folder_name(name), tmp_path / "run")
    model = stored_positions.script(name, callbacks.Resume(folder))
    assert_same_weights(model, json.loads((stored / "expected.json").read_text())[name], 1e-5)


def test_a_stored_run_owns_no_other_file_without_a_stamp(tmp_path):
    folder = shutil.copytree(STORED / "resume_2", tmp_path / "run")
    (path := tmp_path / "other.weights.h5").write_text("the user's")
    listed = [
        callbacks.PolyakAveraging(c.start_epoch, path)
        if type(c) is callbacks.PolyakAveraging
        else c
        for c in jobs.control()
    ]
    listed += [
        callbacks.PatienceStopping(0, 9, restore_best_weights=True),
        callbacks.Resume(folder),
    ]
    with pytest.raises(ValueError, match="would overwrite"):
        jobs.fit(compiled(jobs.sgd()), (X, Y), listed, 4)


def searched(folder, kill=None):
    job = Terminate(kill)
    how = {"batch_size": 8, "epochs": 4, "validation_data": (X, Y), "shuffle": False, "verbose": 0}
    how["callbacks"] = lambda: keras.callbacks.LambdaCallback(on_batch_end=job.on_train_batch_end)
    space = {"rate": [0.001, 0.05]}
    search = kerasx.tune(
        lambda rate: compiled(SGD(rate)), X, Y, space=space, directory=folder, **how
    )
    return search, job.calls


def test_a_stored_search_goes_on(tmp_path):
    whole, calls = searched(None)
    resumed, left = searched(shutil.copytree(STORED / "search_1", tmp_path / "stored"))
    assert left == calls - 7
    assert [t.score for t in resumed.trials] == pytest.approx([t.score for t in whole.trials], 1e-4)


def averaged_afterwards(folder):
    compiled(SGD(0.05)).fit(X, Y, 8, 2, 0, [callbacks.PostHocAveraging(folder)], shuffle=False)


@pytest.mark.compiled("averages_2")
@pytest.mark.parametrize("name", ["averages_1", "averages_2"])
def test_stored_snapshots_give_the_same_average(name, tmp_path):
    averaged_afterwards(tmp_path)
    models = [mlp(seed=seed, hidden=3) for seed in (1, 2)]
    for model, folder in zip(models, (STORED / name, tmp_path), strict=True):
        callbacks.PostHocAveraging(folder).rebuild(model, 0.09)
    assert_same_weights(*models, 1e-4)


def stored_configs():
    files = sorted(STORED.glob("configs_*.json"))
    return {name: x for file in files for name, x in json.loads(file.read_text()).items()}


def test_stored_configs_give_the_same_objects():
    made = configurable()
    assert stored_configs().keys() == made.keys()
    for name, config in stored_configs().items():
        loaded = keras.saving.deserialize_keras_object(config)
        assert type(loaded) is type(made[name])
        ours, theirs = (x.get_config() | {"name": ""} for x in (loaded, made[name]))
        if "warmup" in config["config"]:  # It keeps the default that it was made with.
            theirs["warmup"] = config["config"]["warmup"]
        assert json.dumps(ours) == json.dumps(theirs)


def changed(folder, batch_size, stage, kill=None):
    model = compiled(optimizers.Lookahead(Adam(schedules.WarmupDecay(0.05)), 3))
    listed = [callbacks.Unfreeze({stage: "hidden"}), callbacks.PolyakAveraging(), Terminate(kill)]
    listed.append(callbacks.Resume(folder, keep=1, keep_every_epochs=1))
    with contextlib.suppress(SystemExit):
        model.fit(kerasx.data.batches((X, Y), batch_size), epochs=4, callbacks=listed, verbose=0)
    return model


def store_changed(folder):
    changed(folder, 4, 9, kill=11)
    changed(folder, 8, 9, kill=1)


@pytest.mark.filterwarnings("ignore:The run in")
def test_a_stored_run_that_was_changed_is_read_and_changed_again(tmp_path):
    folder = shutil.copytree(STORED / "resume_3_changed", tmp_path / "stored")
    run = kerasx.runs.load(folder)
    assert (run.status, [c.step for c in run.checkpoints]) == ("interrupted", [8, 12])
    kinds = ["interrupted", "resumed", "settings_changed", "interrupted"]
    assert [event.kind for event in run.events] == kinds
    store_changed(tmp_path / "new")
    assert_same_weights(changed(folder, 16, 1), changed(tmp_path / "new", 16, 1), 1e-4)


if __name__ == "__main__":
    for make in [*MODELS, averaged]:
        if not (path := STORED / f"{make.__name__}.keras").exists():
            train(make(), 1).save(path)
    if not (path := STORED / "stacked.keras").exists():
        stacked().save(path)
    for name, run in FOLDERS.items():
        if not (path := STORED / name).exists():
            run(2, callbacks.Resume(path, keep=1))
    if not (path := STORED / "resume_2_in_epoch").exists():
        store_in_epoch(path)
    if not (path := STORED / "resume_3_changed").exists():
        store_changed(path)
    if not (path := STORED / "search_1").exists():
        with contextlib.suppress(SystemExit):
            searched(path, kill=7)
    for lock in STORED.rglob("kerasx.lock"):
        lock.unlink()
    if not (path := STORED / "averages_2").exists():
        averaged_afterwards(path)
    if new := {name: x for name, x in configurable().items() if name not in stored_configs()}:
        path = STORED / f"configs_{len(list(STORED.glob('configs_*.json'))) + 1}.json"
        path.write_text(json.dumps(keras.saving.serialize_keras_object(new)) + "\n")
