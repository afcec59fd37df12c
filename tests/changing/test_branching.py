"""`start_from` and `keep_every_epochs`."""

import os
import shutil

import keras
import numpy as np
import pytest
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks, runs
from kerasx.callbacks import Resume, SaveBest
from tests.changing.scripts import killed
from tests.helpers import Scores, count, counter, downhill, mlp, ones, outcome, regression, w

pytestmark = pytest.mark.filterwarnings("ignore:The run in")


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}


def kept(folder):
    return [checkpoint.epoch for checkpoint in runs.load(folder).checkpoints]


def test_a_branch_is_the_run_that_would_have_gone_on_and_needs_its_source_no_more(tmp_path):
    def script(name, *listed, **arguments):
        model = mlp(hidden=512, middle=[keras.layers.Dropout(0.5)])
        model.get_layer("hidden").trainable = False  # So that checkpoints share a file.
        model.compile("adam", "mse")
        listed = [callbacks.PolyakAveraging(), Resume(tmp_path / name, **arguments), *listed]
        model.fit(kerasx.data.batches(regression(16), 8), epochs=4, callbacks=listed, verbose=0)
        return outcome(model)

    whole, before = script("a", keep_every_epochs=1), files(tmp_path / "a")
    first = runs.load(tmp_path / "a").checkpoints[0]
    keras.utils.set_random_seed(1)
    killed(lambda kill: script("b", kill, start_from=first), 3)
    assert files(tmp_path / "a") == before
    shutil.rmtree(tmp_path / "a")
    for _ in range(2):
        keras.utils.set_random_seed(1)
        assert script("b", start_from=first) == whole
    assert os.fspath(first) in runs.load(tmp_path / "b").events[0].message


@pytest.mark.parametrize("where", ["folder", "run", "url", "file at a URL"])
def test_what_a_run_may_start_from(where, tmp_path):
    source = f"memory://{tmp_path.name}/a" if "url" in where.lower() else tmp_path / "a"
    count(counter(), [Resume(source)], 2)
    start = {"run": runs.load(source), "file at a URL": f"{source}/epoch-000002.zip"}
    resume = Resume(tmp_path / "b", start_from=start.get(where, source))
    history = count(model := counter(SGD(0.25)), [resume], 4)
    assert (w(model), history["learning_rate"]) == (2.5, [1, 1, 0.25, 0.25])
    assert runs.load(tmp_path / "b").history["epoch"] == [0, 1, 2, 3]


def test_a_live_run_can_be_branched(tmp_path):
    def branch(epoch, logs):
        if epoch == 2:
            count(other, [Resume(tmp_path / "b", start_from=tmp_path / "a")], 3)

    other, watch = counter(SGD(8.0)), keras.callbacks.LambdaCallback(on_epoch_begin=branch)
    count(model := counter(), [Resume(tmp_path / "a", background=False), watch], 3)
    assert (w(model), w(other)) == (3, 10)


def test_a_branch_may_reset_an_optimizer_of_the_same_kind_once(tmp_path):
    def script(name, epochs, **arguments):
        count(
            model := counter(SGD(1.0, momentum=0.5)), [Resume(tmp_path / name, **arguments)], epochs
        )
        return w(model)

    assert script("a", 2) == 2.5
    arguments = {"start_from": tmp_path / "a", "reset_optimizer": True}
    assert [script("b", epochs, **arguments) for epochs in (3, 4)] == [3.5, 5]


def test_a_branch_copies_the_best_model_and_leaves_the_sources_files_alone(tmp_path):
    def script(name, path, epochs, **arguments):
        best = SaveBest(tmp_path / path)
        count(
            counter(), [Scores([0, 1, 2, -1]), best, Resume(tmp_path / name, **arguments)], epochs
        )
        return best.best_epoch, w(keras.saving.load_model(tmp_path / path))

    source = tmp_path / "a"
    assert script("a", "a/best.keras", 2) == (1, 1)
    before = files(source)
    with pytest.raises(ValueError, match="`filepath` must be no path of the run of `start_from`"):
        script("b", "a/best.keras", 4, start_from=source)
    with pytest.raises(ValueError, match="`filename` must be no path of the run of `start_from`"):
        logger = keras.callbacks.CSVLogger(source / "log.csv")
        count(counter(), [logger, Resume(tmp_path / "b", start_from=source)], 4)
    assert script("b", "b/best.keras", 3, start_from=source) == (1, 1)
    assert script("b", "b/best.keras", 4, start_from=source) == (4, 4)
    assert files(source) == before


@pytest.mark.compiled("True")
@pytest.mark.parametrize("averages", [False, True])
def test_a_branch_takes_a_replaced_best_model_from_its_checkpoint(averages, tmp_path):
    def script(name, scores, **arguments):
        best, resume = (
            SaveBest(tmp_path / name / "best.keras"),
            Resume(tmp_path / name, **arguments),
        )
        average = [callbacks.PolyakAveraging()] * averages
        count(counter(), [Scores(scores), *average, best, resume], 4)
        return best.best_epoch, w(keras.saving.load_model(best.filepath))

    script("a", [2, 1, 3, 0], keep_every_epochs=1)
    _, second, third, _ = runs.load(tmp_path / "a").checkpoints
    assert script("b", [2, 1, 3, 4], start_from=second) == (2, 1.5 if averages else 2)
    assert script("b", [2, 1, 3, 4], start_from=second)[0] == 2
    with pytest.warns(UserWarning, match=r"epoch 2, is not at \S*a.best\.keras any more, so it"):
        assert script("c", [2, 1, 3, 4], start_from=third)[0] == 4


def test_a_branch_gets_advice_for_a_branch(tmp_path):
    def script(name, rate, epochs, **arguments):
        model = counter(SGD(kerasx.schedules.WarmupDecay(rate)))
        count(model, [Resume(tmp_path / name, **arguments)], epochs)

    script("a", 1.0, 2)
    with pytest.raises(ValueError, match="Either raise `epochs`, or give an earlier checkpoint"):
        script("b", 0.5, 2, start_from=tmp_path / "a")
    change = r"0 schedule's learning_rate was 1\.0 and is 0\.5.* It starts from \S*000002\.zip\.$"
    with pytest.warns(UserWarning, match=change):
        script("b", 0.5, 3, start_from=tmp_path / "a")
    table = runs.compare([tmp_path / "a", tmp_path / "b"])
    assert table["optimizer 0 learning_rate learning_rate"] == [1.0, 0.5]
    assert "optimizer 0 schedule's learning_rate" in repr(table)


def test_a_run_that_has_diverged_goes_on_from_an_earlier_checkpoint(tmp_path):
    def script(name, epochs, *listed, **arguments):
        count(model := counter(), [*listed, Resume(tmp_path / name, **arguments)], epochs)
        return w(model)

    ruin = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: epoch and ruin.model.set_weights([np.full((1, 1), np.nan)])
    )
    script("a", 2, ruin)
    with pytest.raises(ValueError, match=r"000002\.zip holds NaN .*kernel.*`start_from`.*delete"):
        script("a", 3)
    with pytest.raises(ValueError, match=r"000002\.zip holds NaN .* Give an earlier checkpoint"):
        script("b", 3, start_from=tmp_path / "a")
    assert script("b", 3, start_from=tmp_path / "a" / "epoch-000001.zip") == 3


def test_members_that_train_in_turn_start_from_theirs(tmp_path):
    def script(name, rate, epochs, **arguments):
        model = kerasx.ensemble.Ensemble([counter(), counter()])
        model.compile(lambda: SGD(rate), downhill)
        model.fit_sequentially(*ones(), 1, epochs, 0, [Resume(tmp_path / name, **arguments)])
        return [w(member) for member in model.members]

    script("a", 1.0, 2)
    shutil.rmtree(tmp_path / "a" / "member-1")
    assert script("b", 4.0, 3, start_from=tmp_path / "a") == [6, 12]


def test_a_start_that_is_no_run_is_refused(tmp_path):
    count(counter(), [Resume(tmp_path / "a")], 1)
    for start, message in (
        (tmp_path / "typo", "folder of a run of `fit`"),
        (tmp_path / "a" / "epoch-000007.zip", "such as epoch-000001.zip"),
        (tmp_path / "b" / "epoch-000001.zip", "another folder than `directory`"),
        (3, "a path or a URL"),
    ):
        with pytest.raises(ValueError, match=f"`start_from` must be.*{message}"):
            count(counter(), [Resume(tmp_path / "b", start_from=start)], 2)
    assert not (tmp_path / "typo").exists()
    for name, value in ("keep_every_epochs", 0), ("reset_optimizer", "yes"):
        with pytest.raises(ValueError, match=name):
            Resume(tmp_path, **{name: value})


def test_milestones_are_kept_beside_the_last_and_for_good(tmp_path):
    count(counter(), [Resume(tmp_path)], 4)
    count(counter(), [Resume(tmp_path, every_epochs=2, keep=2, keep_every_epochs=3)], 10)
    assert kept(tmp_path) == [3, 6, 9, 10]
    count(counter(), [Resume(tmp_path, keep=1, every_steps=1)], 12, steps=2)
    assert kept(tmp_path) == [3, 6, 9, 12]
    count(counter(), [Resume(tmp_path / "b", keep=1, start_from=tmp_path / "epoch-000003.zip")], 7)
    assert kept(tmp_path / "b") == [7]


@pytest.mark.parametrize(
    ("make", "message"),
    [(SaveBest, "would overwrite"), (keras.callbacks.ModelCheckpoint, "no path of the run")],
)
def test_a_branch_does_not_replace_the_sources_file_outside_its_folder(make, message, tmp_path):
    count(counter(), [make(tmp_path / "best.keras", "loss"), Resume(tmp_path / "a")], 1)
    branch = Resume(tmp_path / "b", start_from=tmp_path / "a")
    with pytest.raises(ValueError, match=message):
        count(counter(), [make(tmp_path / "best.keras", "loss"), branch], 2)


def test_a_branch_with_nothing_to_train_is_a_run_of_its_own(tmp_path):
    count(counter(), [Resume(tmp_path / "a")], 2)
    for _ in range(2):
        count(model := counter(), [Resume(tmp_path / "b", start_from=tmp_path / "a")], 2)
        assert (w(model), runs.load(tmp_path / "b").status) == (2, "finished")
        shutil.rmtree(tmp_path / "a", ignore_errors=True)


@pytest.mark.compiled("False")
@pytest.mark.parametrize("branches", [False, True])
def test_changes_are_for_the_members_that_have_yet_to_finish(branches, tmp_path):
    def script(name, rate, *listed, **arguments):
        model = kerasx.ensemble.Ensemble([counter(), counter()])
        model.compile(lambda: SGD(rate), downhill)
        model.fit_sequentially(*ones(), 1, 2, 0, [Resume(tmp_path / name, **arguments), *listed])
        return [w(member) for member in model.members]

    killed(lambda kill: script("a", 1.0, kill), 3)
    name, arguments = ("b", {"start_from": tmp_path / "a"}) if branches else ("a", {})
    assert script(name, 4.0, **arguments) == [2, 5]
    shutil.rmtree(tmp_path / "a" if branches else tmp_path / "none", ignore_errors=True)
    assert script(name, 4.0, **arguments) == [2, 5]
    with pytest.raises(ValueError, match="finished run of another experiment"):
        script(name, 8.0, **arguments)
