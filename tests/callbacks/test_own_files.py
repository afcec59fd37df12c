"""A run changes only its own files, and what a callback says is on disk is on disk."""

import csv
import json
import random
import shutil
from pathlib import Path

import fsspec
import keras
import numpy as np
import pytest
from keras.callbacks import BackupAndRestore, CSVLogger, ModelCheckpoint

import kerasx
from kerasx import callbacks
from kerasx.callbacks import PolyakAveraging, PostHocAveraging, Resume, SaveBest
from tests.helpers import Interrupt, Scores, count, counter, mlp, ones, w

TAKEN = "would overwrite .* another run or an earlier `fit`"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def eager():
    return counter(run_eagerly=keras.backend.backend() == "tensorflow")


def weight_in(path):
    (model := counter()).load_weights(path)
    return w(model)


def run(scores, *listed, model=None, **fit):
    count(model := model or eager(), [Scores(scores), *listed], len(scores), **fit)
    return model


def killed(after, scores, *listed, **how):
    with pytest.raises(KeyboardInterrupt):
        run(scores, *listed, Interrupt(after), **how)


@pytest.mark.parametrize("copied", ["everything", "the checkpoints"])
def test_a_copy_of_a_run_leaves_the_original_alone(copied, tmp_path, monkeypatch):
    def train(name, scores):
        run(scores, best := SaveBest(name + "/{epoch}.keras", keep=2), Resume(name))
        return best.best_paths

    monkeypatch.chdir(tmp_path)
    assert train("a", [3, 2, 4]) == ["a/2.keras", "a/1.keras"]
    left_out = shutil.ignore_patterns("" if copied == "everything" else "*.keras")
    shutil.copytree("a", "b", ignore=left_out)
    before = contents("a")
    assert train("b", [3, 2, 4, 2.5]) == ["b/2.keras", "b/4.keras"]
    assert {path.name: weight_in(path) for path in Path("b").glob("*.keras")} == {
        "2.keras": 2,
        "4.keras": 4,
    }
    with pytest.raises(ValueError, match=TAKEN):  # The user has changed only one of the paths.
        run([3, 2, 4, 2.5, 1], SaveBest("a/{epoch}.keras", keep=2), Resume("b"))
    assert contents("a") == before


def test_a_copy_does_not_delete_the_files_that_it_shares_with_the_original(tmp_path):
    path = tmp_path / "best" / "{epoch}.keras"
    run([3, 2], SaveBest(path, keep=1), Resume(tmp_path / "a"))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ValueError, match=TAKEN):
        run([3, 2, 1], SaveBest(path, keep=1), Resume(tmp_path / "b"))
    shutil.rmtree(tmp_path / "a")  # Now it has been moved.
    run([3, 2, 1], SaveBest(path, keep=1), Resume(tmp_path / "b"))
    assert [file.name for file in contents(tmp_path / "best")] == ["3.keras"]


@pytest.mark.compiled("True")
@pytest.mark.parametrize("same_callback", [True, False])
def test_a_second_fit_replaces_the_best_only_by_a_better_one(same_callback, tmp_path):
    path = tmp_path / "best.weights.h5"
    model = run([1, 0.034], best := SaveBest(path), model=counter())
    for scores, expected in (([1.01, 2], 2), ([0.5, 0.03], 6)):
        run(scores, best := best if same_callback else SaveBest(path), model=model)
        assert (weight_in(path), best.best_epoch, best.best_paths) == (expected, 2, [str(path)])


WRITERS = {
    "best": lambda f, **more: SaveBest(f / "a.keras", **more),
    "best by epoch": lambda f, **more: SaveBest(f / "{epoch:02d}/{val_loss}.weights.h5", **more),
    "average": lambda f, **more: PolyakAveraging(filepath=f / "a.weights.h5", **more),
    "average by epoch": lambda f, **more: PolyakAveraging(filepath=f / "{epoch}.keras", **more),
    "post hoc": lambda f, **more: PostHocAveraging(f, **more),
}


@pytest.mark.compiled("best by epoch", "post hoc")
@pytest.mark.parametrize("name", WRITERS)
def test_another_run_is_refused_before_it_trains_or_writes(name, tmp_path):
    first = run([2, 1], writer := WRITERS[name](tmp_path))
    before, other = contents(tmp_path), eager()
    for model in (other, *[first] * ("best" not in name)):
        with pytest.raises(ValueError, match=TAKEN):
            run([0.5, 0.1], CSVLogger(tmp_path / "log.csv"), writer, model=model)
    assert (contents(tmp_path), w(other)) == (before, 0)
    run([2, 1, 0], WRITERS[name](tmp_path, overwrite=True))
    assert contents(tmp_path) != before


def test_a_file_that_kerasx_did_not_write_is_not_replaced(tmp_path):
    (tmp_path / "a.keras").write_text("the user's")
    (tmp_path / "empty.keras").touch()
    with pytest.raises(ValueError, match=TAKEN):
        run([1], SaveBest(tmp_path / "a.keras"))
    with pytest.raises(ValueError, match="PolyakAveraging and SaveBest would both write"):
        run([1], SaveBest(tmp_path / "b.keras"), PolyakAveraging(filepath=tmp_path / "b.keras"))
    run([1], SaveBest(tmp_path / "{epoch}.keras"), SaveBest(tmp_path / "empty.keras"))
    assert (tmp_path / "a.keras").read_text() == "the user's"


def test_a_run_that_starts_at_the_same_time_is_noticed_at_the_write(tmp_path):
    other = keras.callbacks.LambdaCallback(lambda *_: run([1], SaveBest(tmp_path / "a.keras")))
    with pytest.raises(ValueError, match=TAKEN):
        run([0], SaveBest(tmp_path / "a.keras"), other)


def test_a_loaded_model_with_an_initial_epoch_goes_on_with_the_files(tmp_path):
    path = tmp_path / "best.keras"
    run([2, 1, 3], SaveBest(path)).save(tmp_path / "last.keras")
    loaded = keras.saving.load_model(tmp_path / "last.keras")
    with pytest.raises(ValueError, match=TAKEN):  # The file is not from before this epoch.
        run([2, 0], SaveBest(path), initial_epoch=1)
    (other := mlp(features=1, outputs=1)).compile("sgd", "mse")
    with pytest.raises(ValueError, match=TAKEN):
        run([2, 1, 3, 0], SaveBest(path), model=other, initial_epoch=3)
    run([2, 1, 3, 1.5], best := SaveBest(path), model=loaded, initial_epoch=3)
    assert (best.best_epoch, weight_in(path)) == (2, 2)


def test_beside_backup_and_restore(tmp_path):
    def listed():
        return SaveBest(tmp_path / "best.keras"), BackupAndRestore(tmp_path / "backup")

    killed(2, [2, 1, 3], *listed())
    run([2, 1, 3], *listed())
    assert weight_in(tmp_path / "best.keras") == 2


def test_stages_with_folders_of_their_own_share_their_files(tmp_path):
    def script(*more):
        model, best = eager(), SaveBest(tmp_path / "best.keras")
        run([3, 2], best, Resume(tmp_path / "first"), model=model)
        run([2.5, 1, 4], best, Resume(tmp_path / "second"), *more, model=model)
        return weight_in(best.best_paths[0])

    with pytest.raises(KeyboardInterrupt):
        script(Interrupt(2))
    assert script() == script() == 4


def test_experiments_that_share_their_first_stage_do_not_share_their_files(tmp_path):
    def trial(name):
        model = run([5], Resume(tmp_path / "first"))
        best = SaveBest(tmp_path / "{epoch}.keras", keep=1)
        run([5, 4], best, Resume(tmp_path / name), model=model, initial_epoch=1)

    trial("a")
    with pytest.raises(ValueError, match=TAKEN):
        trial("b")


def test_scores_on_other_data_are_not_ranked_together(tmp_path):
    model, (x, y) = eager(), ones()
    model.fit(x, y, None, 1, 0, [SaveBest(tmp_path / "a.keras")], validation_data=(x, y))
    with pytest.raises(ValueError, match=TAKEN):
        model.fit(x, y, None, 1, 0, [SaveBest(tmp_path / "a.keras")], validation_data=(-x, y))


def test_a_copy_in_an_object_store(tmp_path):
    url = f"memory://{tmp_path.name}"
    run([2], SaveBest(url + "/{epoch}.keras", keep=1), Resume(f"{url}/a"))
    fsspec.filesystem("memory").copy(f"{url}/a", f"{url}/b", recursive=True)
    with pytest.raises(ValueError, match=TAKEN):
        run([2, 1], SaveBest(url + "/{epoch}.keras", keep=1), Resume(f"{url}/b"))
    assert fsspec.filesystem("memory").exists(f"{url}/1.keras")


def test_another_experiment_does_not_inherit_from_a_run_without_a_checkpoint(tmp_path):
    killed(1, [1, 2], SaveBest(tmp_path / "a.keras"), Resume(tmp_path, every_epochs=2))
    with pytest.raises(ValueError, match=TAKEN):
        run([3], SaveBest(tmp_path / "a.keras"), Resume(tmp_path), model=counter("adam"))


def test_a_finished_run_does_not_claim_the_snapshots_that_replaced_its_own(tmp_path):
    run([1], PostHocAveraging(tmp_path), Resume(tmp_path))
    run([1], PostHocAveraging(tmp_path, overwrite=True))
    with pytest.raises(ValueError, match=TAKEN):
        run([1], PostHocAveraging(tmp_path), Resume(tmp_path))
    (tmp_path / "averages.json").unlink()
    with pytest.raises(ValueError, match=TAKEN):
        run([1], PostHocAveraging(tmp_path))


def test_a_best_model_that_is_lost_is_not_claimed(tmp_path):
    def train(scores):
        run(scores, best := SaveBest(path), Resume(tmp_path / "run"))
        return best

    path = tmp_path / "best.keras"
    train([1, 3])
    path.unlink()
    with pytest.raises(
        ValueError, match=r"epoch 1, is not at .*best\.keras any more, and no epoch is left"
    ):
        train([1, 3])
    with pytest.warns(UserWarning, match="is not at"):
        best = train([1, 3, 2, 4])
    assert (best.best_epoch, best.best_paths, weight_in(path)) == (3, [str(path)], 3)


def test_a_stock_checkpoint_that_is_lost_is_written_again(tmp_path):
    path = tmp_path / "best.keras"
    run([1], ModelCheckpoint(path, save_best_only=True), Resume(tmp_path))
    path.unlink()
    with pytest.warns(UserWarning, match="ModelCheckpoint starts anew"):
        run([1, 2], ModelCheckpoint(path, save_best_only=True), Resume(tmp_path))
    assert weight_in(path) == 2


@pytest.mark.compiled("2")
@pytest.mark.parametrize("every", [2, 9])
def test_a_repeated_epoch_does_not_replace_a_better_one(every, tmp_path):
    def listed():
        return SaveBest(tmp_path / "best.keras"), Resume(tmp_path / "run", every_epochs=every)

    killed(3, [5, 4, 1, 9], *listed())
    best, resume = listed()
    run([5, 4, 3, 2], best, resume)
    assert (best.best_epoch, weight_in(tmp_path / "best.keras")) == (3, 3)
    assert not (tmp_path / "run" / "new-run.json").exists()


def test_snapshots_from_before_a_rewind_outlive_it_and_lost_ones_are_dropped(tmp_path):
    def train(scores, *more):
        plateau = callbacks.ReduceLROnPlateau(patience=0, factor=0.5, restore_best_weights=True)
        listed = [plateau, PostHocAveraging(tmp_path, [0.288]), Resume(tmp_path, every_epochs=2)]
        return run(scores, *listed, *more)

    train([4, 3])
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train([4, 3, 9, 2, 1], Interrupt(3, "on_epoch_end"))
    assert all(path.read_bytes() == before[path] for path in tmp_path.glob("step-*2-0.npz"))
    (tmp_path / "step-000000001-0.npz").unlink()
    with pytest.warns(UserWarning, match="1 of this run's 2 snapshots are not in"):
        model = train([4, 3, 2])
    assert json.loads((tmp_path / "averages.json").read_text())["steps"] == [2, 3]
    PostHocAveraging(tmp_path).rebuild(model, 0.288)
    assert w(model) == pytest.approx(2, 0.02)


def test_a_pause_does_not_put_other_weights_under_an_epochs_name(tmp_path):
    for seconds in (0, 0, 0):
        average = PolyakAveraging(filepath=tmp_path / "{epoch}.weights.h5")
        count(eager(), [average, callbacks.TimeLimit(seconds), Resume(tmp_path)], 2, steps=2)
    assert {p.name: weight_in(p) for p in tmp_path.glob("*.h5")} == {"1.weights.h5": 1.5}


def test_a_second_fit_adds_to_the_snapshots():
    model, snapshots = eager(), kerasx.ensemble.Snapshots(2)
    for _ in range(2):
        count(model, [snapshots], 2)
    assert list(map(w, snapshots.members())) == [2, 4]


def test_sample_grids_are_a_runs_own(tmp_path):
    def train(*listed):
        gan = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1), 4)
        gan.compile("sgd", "sgd", run_eagerly=keras.backend.backend() == "tensorflow")
        listed = [kerasx.gan.SampleGrid(tmp_path / "grids", 4), *listed]
        gan.fit(np.ones((4, 4), "float32"), epochs=2, callbacks=listed, verbose=0)

    with pytest.raises(KeyboardInterrupt):
        train(Resume(tmp_path / "a", every_epochs=2), Interrupt(1))
    before = contents(tmp_path / "grids")
    with pytest.raises(ValueError, match=TAKEN):
        train(Resume(tmp_path / "b"))
    train(Resume(tmp_path / "a", every_epochs=2))
    assert before.items() < contents(tmp_path / "grids").items()


class Experiment:
    """A script with every writer, whose folder is killed, copied, moved and damaged."""

    def __init__(self, folder, rng):
        self.folder, self.epochs, self.every = folder, 0, rng.choice([1, 2, 3])
        self.best = np.inf

    def train(self, rng, kill):
        """Each start has other scores. The weight after an epoch is its number."""
        self.epochs += 3
        scores, folder = [rng.random() for _ in range(self.epochs)], self.folder
        savers = [SaveBest(folder / "top/{epoch}.weights.h5", keep=2), SaveBest(folder / "a.keras")]
        others = [
            callbacks.ExponentialMovingAverage(0.0, filepath=folder / "mean/{epoch}.weights.h5"),
            PostHocAveraging(folder / "averages", [0.1]),
            CSVLogger(folder / "log.csv", append=True),
            Resume(folder / "run", every_epochs=self.every),
        ]
        folder.mkdir(exist_ok=True)
        if kill:
            hook = rng.choice(["on_epoch_begin", "on_epoch_end"])
            with pytest.raises(KeyboardInterrupt):
                run(scores, *savers, *others, Interrupt(self.epochs - rng.choice([1, 2]), hook))
        else:
            model = run(scores, *savers, *others)
            others[1].rebuild(model, 0.1)
            with open(folder / "log.csv") as file:
                assert [int(row["epoch"]) for row in csv.DictReader(file)] == [*range(self.epochs)]
            assert weight_in(folder / f"mean/{self.epochs}.weights.h5") == self.epochs
            assert savers[0].best_paths and len(list(folder.glob("top/*"))) <= 2
        for saver in savers:
            assert all(Path(path).exists() for path in saver.best_paths)
            assert not saver.best_paths or weight_in(saver.best_paths[0]) == saver.best_epoch
        if savers[1].best_paths:
            ((cost, _, _),) = savers[1].get_state()["files"]
            assert cost <= self.best
            self.best = cost


@pytest.mark.compiled("0")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(8))
def test_whatever_happens_no_foreign_file_changes_and_no_named_file_is_missing(seed, tmp_path):
    rng = random.Random(seed)
    runs = [Experiment(tmp_path / "first", rng)]
    runs[0].train(rng, kill=True)
    events = ["run", "kill", "kill", "copy", "move", "lose", "intrude"]
    for number, event in enumerate([*rng.sample(events, len(events)), "run"]):
        own, place = rng.choice(runs), tmp_path / str(number)
        if event == "copy":
            runs.append(Experiment(shutil.copytree(own.folder, place), rng))
            runs[-1].epochs, runs[-1].best, own = own.epochs, own.best, runs[-1]
        elif event == "move":
            own.folder = own.folder.rename(place)
        elif event == "lose":
            files = [p for p in sorted(contents(own.folder)) if "run" not in p.parts]
            (lost := rng.choice(files)).unlink()
            own.best = np.inf if lost.name == "a.keras" else own.best
        foreign = {p: x for p, x in contents(tmp_path).items() if own.folder not in p.parents}
        if event == "intrude":
            foreign = contents(tmp_path)
            with pytest.raises(ValueError, match=TAKEN):
                writers = (
                    SaveBest(own.folder / "a.keras"),
                    PostHocAveraging(own.folder / "averages"),
                )
                run([0], *writers)
        else:
            own.train(rng, kill=event == "kill")
        assert foreign.items() <= contents(tmp_path).items()
