"""The folder of format 2, on a disk and at a URL."""

import json
import pickle
import threading
import tracemalloc
import uuid
import zipfile

import fsspec
import keras
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from kerasx import callbacks
from kerasx._util import _constants
from kerasx.callbacks import Resume, SaveBest
from kerasx.runs import encoding
from tests import s3
from tests.helpers import HUNG, Scores, count, counter, in_jobs, mlp, outcome, regression, w


@pytest.fixture(params=["memory", "s3"])
def url(request):
    if request.param == "memory":
        yield f"memory://{uuid.uuid4().hex}"
    else:
        pytest.importorskip("moto")
        with s3.server():
            yield f"s3://runs/{uuid.uuid4().hex}"


class Faulty(MemoryFileSystem):
    """A store in memory that calls `hook(path)` in the middle of writing a zip file."""

    protocol, hook = "faulty", None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("faulty://", "memory://"))

    def _open(self, path, mode="rb", **arguments):
        file = super()._open(path, mode, **arguments)
        if "w" in mode and path.endswith((".zip", ".keras")) and Faulty.hook:
            file.write(b"half")
            file.commit()
            Faulty.hook(path)
            file.seek(0)
        return file


@pytest.fixture
def faulty():
    fsspec.register_implementation("faulty", Faulty, clobber=True)
    yield f"faulty://{uuid.uuid4().hex}"
    Faulty.hook = None


def names(url):
    system, path = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return sorted(name.removeprefix(f"{path}/") for name in system.find(path))


def load(url, folder):
    system, path = fsspec.url_to_fs(url)
    system.get_file(path, str(folder / "copy.keras"))
    return keras.saving.load_model(folder / "copy.keras")


def test_a_run_and_its_checkpoints_at_a_url(url, tmp_path):
    def script(job):
        listed = [
            Scores([3, 1, 2]),
            SaveBest(url + "/best-{epoch}.keras", keep=1),
            callbacks.PolyakAveraging(filepath=f"{url}/mean.keras", save_every_epochs=9),
            keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True),
        ]
        return count(counter(), [*listed, job, Resume(f"{url}/run", keep=2)], 3, 2)

    history, calls = in_jobs(script, 3)
    assert (history["loss"], calls) == ([-0.5, -2.5, -4.5], 6)
    assert [name for name in names(url) if "shared" not in name] == [
        "best-2.keras",
        "mean.keras",
        *("run/appended-rows.json", "run/epoch-000002.zip", "run/epoch-000003.zip"),
        "run/kerasx.lock",
    ]
    assert [w(load(f"{url}/{name}.keras", tmp_path)) for name in ("best-2", "mean")] == [2.5, 3.5]


def test_at_a_url_the_newer_of_two_runs_wins(url):
    def take_over(epoch, logs):
        if epoch == 1:
            count(counter(), [Resume(url)], 1)

    second = keras.callbacks.LambdaCallback(on_epoch_begin=take_over)
    with pytest.raises(RuntimeError, match="Another run has taken over"):
        count(counter(), [Resume(url, background=False), second], 3)
    assert [name for name in names(url) if "epoch" in name] == ["epoch-000001.zip"]


def test_a_failed_write_is_raised_and_never_taken_for_a_save(faulty):
    def fail(path):
        if "epoch-000003" in path:
            raise OSError("the line is down")

    Faulty.hook = fail
    with pytest.raises(OSError, match=r"epoch-000003.zip: the line is down\. Earlier saves"):
        count(counter(), [Resume(faulty)], 9)
    assert [name for name in names(faulty) if "epoch" in name][-1] == "epoch-000002.zip"
    Faulty.hook = None
    assert count(counter(), [Resume(faulty)], 4)["loss"] == [0, -1, -2, -3]


def test_training_goes_on_while_a_save_is_written_from_a_copy(faulty):
    moved_on, waits = threading.Event(), []
    Faulty.hook = lambda path: waits.append(moved_on.wait(HUNG))

    def tell(batch, logs):
        if batch == 4:
            moved_on.set()
            raise KeyboardInterrupt

    telling = keras.callbacks.LambdaCallback(on_train_batch_end=tell)
    with pytest.raises(KeyboardInterrupt):
        count(counter(), [Resume(faulty, every_steps=3), telling], 1, 6)
    assert waits == [True]
    count(model := counter(), [Resume(faulty)], 1, 6)
    assert w(model) == 6


@pytest.mark.parametrize("path", ["nonesuch://a/b.keras", "", None])
def test_an_unknown_kind_of_url_is_refused_at_once(path):
    for make in (Resume, SaveBest, lambda path: callbacks.PolyakAveraging(filepath=path or 1)):
        with pytest.raises(ValueError, match=r"must be a path,? or a URL"):
            make(path)


def fine_tune(folder, epochs, *listed, hidden=2000):
    keras.utils.set_random_seed(0)
    model = mlp(features=100, hidden=hidden, outputs=1)
    model.get_layer("hidden").trainable = False
    model.compile("adam", "mse")
    best = callbacks.PatienceStopping(0, 99, monitor="loss", restore_best_weights=True)
    listed = [*listed, best, Resume(folder, keep=2)]
    model.fit(*regression(8, 100, 1), epochs=epochs, shuffle=False, callbacks=listed, verbose=0)
    return model


def test_frozen_weights_are_stored_once_also_after_resuming(tmp_path):
    fine_tune(tmp_path / "a", 2)
    large = [
        (p, p.stat().st_mtime_ns) for p in (tmp_path / "a").iterdir() if p.stat().st_size > 4e5
    ]
    found = fine_tune(tmp_path / "a", 7)
    assert [(p, p.stat().st_mtime_ns) for p, _ in large] == large
    assert sum(path.stat().st_size for path in (tmp_path / "a").iterdir()) < 1.2 * 8e5
    assert outcome(found) == outcome(fine_tune(tmp_path / "b", 7))
    large[0][0].unlink()
    with pytest.raises(ValueError, match=r"No save .* it needs shared-"):
        fine_tune(tmp_path / "a", 8)


def test_a_large_state_waits_on_disk(tmp_path, monkeypatch):
    expected = outcome(fine_tune(tmp_path / "a", 3, callbacks.PolyakAveraging()))
    monkeypatch.setattr(_constants, "LARGE", 0)
    fine_tune(tmp_path / "b", 2, callbacks.PolyakAveraging())
    assert outcome(fine_tune(tmp_path / "b", 3, callbacks.PolyakAveraging())) == expected
    (model := mlp(features=100, hidden=2000)).compile(keras.optimizers.SGD(0.0), "mse")
    best = callbacks.PatienceStopping(0, 99, monitor="loss", restore_best_weights=True)
    model.fit(*regression(8, 100), callbacks=[best], verbose=0)
    tracemalloc.start()
    state = best.get_state()["best_weights"]
    assert tracemalloc.get_traced_memory()[1] < 1e5 < np.asarray(state[0]).nbytes
    tracemalloc.stop()
    assert (pickle.loads(pickle.dumps(state))[0] == model.get_weights()[0]).all()


def test_a_save_does_not_grow_with_the_run(tmp_path):
    def train(epochs):
        def fill(epoch, logs):
            logs.update({f"figure {i}": epoch / (i + 7) for i in range(50)}, pair=np.full(2, epoch))

        filling = keras.callbacks.LambdaCallback(on_epoch_end=fill)
        model = counter(run_eagerly=keras.backend.backend() == "torch")
        history = count(model, [filling, Resume(tmp_path, every_epochs=16, keep=1)], epochs)
        return history, (tmp_path / f"epoch-{epochs:06d}.zip").stat().st_size

    early, (history, late) = train(17)[1], train(65)
    assert late < 1.1 * early
    assert history["loss"] == [-epoch for epoch in range(65)]
    assert [pair[1] for pair in history["pair"]] == list(range(65))
    with zipfile.ZipFile(tmp_path / "epoch-000065.zip") as archive:
        needs = json.loads(archive.read("state.json"))["needs"]
    assert sorted(path.name for path in tmp_path.glob("shared-*")) == needs


@given(st.lists(st.integers(0, 70), max_size=4))
def test_a_journal_comes_back_whole_from_few_parts(additions):
    journal = encoding.Journal()
    for more in additions:
        journal.extend([len(journal) + i, {"a": 0.5}] for i in range(more))
        arrays = []
        encoded = encoding.encode(journal, arrays)
        for index, (node, _) in enumerate(arrays):
            node[encoding.ARRAY] = index
        assert (
            encoding.decode(encoded, lambda node, a=arrays: a[node[encoding.ARRAY]][1]) == journal
        )
        assert len(arrays) <= len(journal).bit_length()


def test_the_best_three_are_kept_across_a_restart_and_nothing_else_is_deleted(tmp_path):
    (tmp_path / "0.keras").touch()
    scores = [5, 3, np.nan, 4, 6, 1, 4, 3.5]
    for epochs in (5, 8):
        saver = SaveBest(tmp_path / "{epoch}.keras", keep=3)
        count(counter(), [Scores(scores), saver, Resume(tmp_path / "run")], epochs)
    assert sorted(path.stem for path in tmp_path.glob("*.keras")) == ["0", "2", "6", "8"]
    assert [w(keras.saving.load_model(path)) for path in saver.best_paths] == [6, 2, 8]
    assert saver.best_epoch == 6
    with pytest.raises(ValueError, match=r"a field such as \{epoch\}"):
        SaveBest("best.keras", keep=2)


def test_a_worse_epoch_does_not_replace_a_better_file_of_its_name(tmp_path):
    saver = SaveBest(tmp_path / "{val_loss:.0f}.keras", keep=2)
    count(counter(), [Scores([1.2, 1.3, 2.2, 2.1, 1.1]), saver], 5)
    assert [w(keras.saving.load_model(path)) for path in saver.best_paths] == [5, 4]


def test_a_missing_bucket_is_refused_before_training_and_not_made():
    pytest.importorskip("moto")
    with s3.server():
        with pytest.raises(ValueError, match="a URL that can be written to"):
            count(counter(), [SaveBest("s3://misspelt/{epoch}.keras", "loss")], 1)
        with pytest.raises(FileNotFoundError):
            count(model := counter(), [Resume("s3://misspelt/run")], 1)
        assert not w(model)
        assert not fsspec.filesystem("s3").exists("misspelt")
