"""Stores and disks that fail, and URLs that hold any character."""

import collections
import errno
import gc
import io
import os
import resource
import shutil
import uuid
import warnings
from contextlib import nullcontext

import fsspec
import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kerasx
from kerasx import callbacks
from kerasx._util import _urls
from kerasx.callbacks import PostHocAveraging, Resume, SaveBest
from kerasx.runs import reading
from tests import s3
from tests.helpers import BACKEND, Interrupt, Scores, count, counter, downhill, mlp, w

pytestmark = pytest.mark.filterwarnings("error:.*(damaged|not at|not in)")
pytest.importorskip("moto")
KINDS = ["LIST", "HEAD", "GET", "PUT", "COPY", "DELETE"]


def eager():
    return counter(run_eagerly=BACKEND != "jax")


def script(folder, epochs, *listed):
    """Returns the weight, that of the best file, and that of a rebuilt average."""
    post_hoc, best = PostHocAveraging(f"{folder}/averages"), f"{folder}/best-{{epoch}}.weights.h5"
    listed = [*listed, Scores([3, 1, 2, 4]), post_hoc, saver := SaveBest(best, keep=1)]
    count(model := eager(), [*listed, Resume(f"{folder}/run", keep=1)], epochs, 5)
    last = w(model)
    post_hoc.rebuild(model, 0.1)
    return last, saver.best_paths[0].removeprefix(folder), w(model)


def files(folder):
    """The bytes of each file, by its path in the folder."""
    system, root = _urls.resolve(folder if "://" in folder else f"file://{folder}")
    return {path.removeprefix(root): system.cat_file(path) for path in system.find(root)}


def names(folder):
    return sorted(name for name in files(folder) if "shared-" not in name)  # Those are random.


@pytest.fixture
def url():
    return f"s3://runs/{uuid.uuid4().hex}"


def test_a_run_goes_on_if_each_request_fails_at_first(url, tmp_path):
    tries, failed, is_flaky = collections.Counter(), set(), True

    def fault(kind, path):
        tries[kind, path] += 1
        if is_flaky and tries[kind, path] == 1:
            failed.add(kind)
            return "ExpiredToken"

    with s3.server(fault):
        script(url, 1)
        tries.clear()
        script(str(tmp_path), 1)
        assert script(url, 3) == script(str(tmp_path), 3)
        is_flaky = False
        assert names(url) == names(str(tmp_path))
    assert failed == set(KINDS)


@pytest.mark.compiled("GET-SlowDown", "PUT-ExpiredToken")
@pytest.mark.parametrize(
    ("kind", "code"), [("GET", "SlowDown"), *((kind, "ExpiredToken") for kind in KINDS)]
)
def test_a_lasting_error_is_raised_with_its_path_and_loses_nothing(kind, code, url):
    tries, is_down = [], False

    def fault(asked, path):
        name = {"LIST": "", "GET": "epoch-000002"}.get(kind, "epoch")  # The older can be read.
        if is_down and asked == kind and name in path:
            tries.append(path)
            return code

    with s3.server(fault):
        count(eager(), [Resume(url, keep=2)], 2)
        is_down, cause = True, "Bad Request" if kind == "HEAD" else code
        with pytest.raises(OSError, match=f"Could not .* {url}.*{cause}") as caught:
            count(eager(), [Resume(url, keep=2)], 3)
        is_down = False
        assert len(tries) >= 6 and "delete them" not in str(caught.value)
        assert count(eager(), [Resume(url, keep=2)], 4)["loss"] == [0, -1, -2, -3]


def test_each_part_of_a_large_upload_may_fail(url, monkeypatch, request):
    failed = []

    def fault(kind, path):
        if ".zip" in path and kind in ("POST", "PUT"):
            failed.append(len(failed) in (0, 2, 5))
            return "ExpiredToken" * failed[-1]

    def train(epochs):
        (model := mlp(features=1, hidden=500_000, outputs=1)).compile("sgd", "mse")
        count(model, [Resume(url)], epochs)
        return model.get_weights()[0].tobytes()

    monkeypatch.setattr("s3fs.S3FileSystem.default_block_size", 5 * 2**20)
    request.addfinalizer(gc.enable)
    gc.disable()
    with s3.server(fault):
        assert train(1) == train(1)
        requests = len(failed)
        gc.collect()  # fsspec completes a file that is still open when it is collected.
        assert len(failed) == requests
        assert not fsspec.filesystem("s3").list_multipart_uploads("runs")
    assert sum(failed) == 3


def test_a_file_that_cannot_be_read_is_not_taken_for_another_runs(url):
    is_down = False
    with s3.server(
        lambda kind, path: "ExpiredToken" * (is_down and kind == "GET" and "h5" in path)
    ):
        expected, is_down = script(url, 2), True
        with pytest.raises(OSError, match=r"best-2\.weights\.h5.*ExpiredToken"):
            script(url, 2)
        is_down = False
        assert script(url, 2) == expected


class Unreadable(io.FileIO):
    def read(self, size=-1):
        raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.parametrize("failures", [3, 99])
def test_a_mounted_disk_that_fails_is_not_taken_for_damage(failures, tmp_path, monkeypatch):
    count(eager(), [Resume(tmp_path)], 2)
    kinds = iter([Unreadable] * failures)
    monkeypatch.setattr(reading, "open", lambda *a: next(kinds, open)(*a), raising=False)
    if failures == 3:
        assert count(eager(), [Resume(tmp_path)], 3)["loss"] == [0, -1, -2]
    else:
        with pytest.raises(OSError, match=r"epoch-000002\.zip: Input/output error"):
            count(eager(), [Resume(tmp_path)], 3)


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=r"Could not list .*loop: Too many levels"):
        count(eager(), [Resume(tmp_path / "loop")], 1)


@settings(max_examples=15 if BACKEND == "torch" else 2)
@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_any_changed_byte_is_damage_or_harmless(tmp_path_factory, place, flipped):
    folder = tmp_path_factory.mktemp("run")
    count(eager(), [Resume(folder)], 2)
    content = bytearray((newest := folder / "epoch-000002.zip").read_bytes())
    # Mostly in the directory at the file's end, which has no checksum of its own.
    content[-1 - int(place**4 * len(content))] ^= flipped
    newest.write_bytes(content)
    warnings.filterwarnings("ignore", ".*damaged")
    assert count(eager(), [Resume(folder)], 3)["loss"] == [0, -1, -2]


@pytest.mark.parametrize("refused_by", ["Resume", "SaveBest"])
def test_a_refused_run_leaves_a_live_one_its_folder(refused_by, url):
    def intrude(epoch, logs):
        if epoch == 1:
            before = files(url)
            model = counter("adam") if refused_by == "Resume" else eager()
            with pytest.raises(ValueError, match=r"different optimizer|would overwrite"):
                count(model, [SaveBest(f"{url}/taken.keras", "loss"), Resume(f"{url}/run")], 9)
            assert files(url) == before

    with s3.server():
        fsspec.filesystem("s3").pipe_file(f"{url}/taken.keras", b"another run's")
        listed = [SaveBest(f"{url}/own.keras", "loss"), Resume(f"{url}/run", background=False)]
        intruder = keras.callbacks.LambdaCallback(on_epoch_begin=intrude)
        assert count(eager(), [*listed, intruder], 3)["loss"] == [0, -1, -2]


def test_a_deleted_folder_is_named_as_such(url):
    def delete(epoch, logs):
        if epoch == 1:
            fsspec.filesystem("s3").rm(url, recursive=True)

    deleting = keras.callbacks.LambdaCallback(on_epoch_begin=delete)
    with s3.server(), pytest.raises(FileNotFoundError, match=f"{url}/epoch-000002.*was deleted"):
        count(eager(), [Resume(url, background=False), deleting], 3)


@pytest.mark.parametrize("left", ['{"/a/log.csv": [{"epo', "", "[]", "\0\0\0\0"])
def test_truncated_notes_do_not_keep_a_run_from_resuming(left, tmp_path):
    for epochs in (2, 3):
        table = keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True)
        assert len(count(eager(), [table, Resume(tmp_path / "run")], epochs)["loss"]) == epochs
        for name in ("appended-rows.json", "new-run.json"):
            (tmp_path / "run" / name).write_text(left)
    rows = (tmp_path / "log.csv").read_text().splitlines()
    assert [row.partition(",")[0] for row in rows] == ["epoch", "0", "1", "2"]


@pytest.mark.parametrize("every_epochs", [2, 9])
def test_damaged_notes_leave_no_row_twice_without_a_warning(every_epochs, tmp_path):
    def train(*listed):
        table = keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True)
        count(eager(), [table, Resume(tmp_path, every_epochs=every_epochs), *listed], 4)

    with pytest.raises(KeyboardInterrupt):
        train(Interrupt(3))
    (tmp_path / "appended-rows.json").write_text("{")
    # With no checkpoint, nothing tells this run's rows from those of another.
    with pytest.warns(match="may be there twice") if every_epochs == 9 else nullcontext():
        train()
    epochs = [row[0] for row in (tmp_path / "log.csv").read_text().splitlines()[1:]]
    assert "".join(epochs) == {2: "0123", 9: "0120123"}[every_epochs]


@pytest.mark.parametrize("name", ["best.keras", "best.weights.h5", "averages"])
def test_a_full_disk_is_named_with_the_file(name, tmp_path):
    def fill_disk(epoch, logs):
        if epoch == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    limits, path = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / name
    # HDF5 crashes if the write that fails is a small one.
    (model := mlp(features=1, hidden=30_000, outputs=1)).compile("sgd", downhill)
    writer = PostHocAveraging(path) if name == "averages" else SaveBest(path, "loss")
    try:
        with pytest.raises(OSError, match=f"Could not write {path}.*: File too large"):
            count(model, [writer, keras.callbacks.LambdaCallback(fill_disk)], 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.rebuild(model, 0.1) if name == "averages" else model.load_weights(path)
    assert model.get_weights()[-1] == pytest.approx(0.01)  # The bias after the first epoch.
    assert not list(tmp_path.rglob(".partial-*"))


@settings(max_examples=3)
@given(st.text("[]*?#%&=+@:; ü'\\a", min_size=1, max_size=8), st.just("memory://"))
@example("lr[0.1] a*b?c=1&d#2::e%20@f:ü", "s3://runs/")
@example("lr[0.1] a*b?c=1&d#2::e%20@f:ü", "memory://")
def test_a_url_is_like_a_path_of_the_same_name(tmp_path_factory, name, store):
    local = str(tmp_path_factory.mktemp("runs"))
    remote = store + uuid.uuid4().hex
    with s3.server():
        for root in (local, remote):
            script(f"{root}/x{name}", 1)
        assert script(f"{remote}/x{name}", 3) == script(f"{local}/x{name}", 3)
        assert names(remote) == names(local)


def test_a_pattern_in_a_url_touches_no_other_folder(url):
    with s3.server():
        script(f"{url}/a1", 2)
        before = files(f"{url}/a1")
        assert script(f"{url}/a[12]", 3)[0] == script(f"{url}/a*", 3)[0] == 15
        assert files(f"{url}/a1") == before


def test_the_best_file_follows_a_run_from_a_url_to_a_disk(url, tmp_path):
    with s3.server():
        for folder, epochs in (url, 1), (tmp_path, 2):
            listed = [Scores([1, 2]), SaveBest(f"{folder}/best.keras"), Resume(tmp_path / "run")]
            count(eager(), listed, epochs)
    assert w(keras.saving.load_model(tmp_path / "best.keras")) == 1


def test_a_best_file_that_cannot_be_fetched_is_not_taken_for_lost(url, tmp_path):
    def train(folder, epochs, overwrite=False, run="run"):
        best = SaveBest(f"{folder}/best.keras", overwrite=overwrite)
        count(eager(), [Scores([1, 2]), best, Resume(tmp_path / run)], epochs)

    is_down = False
    with s3.server(lambda kind, path: "ExpiredToken" * is_down):
        train(url, 1)
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        is_down = True
        with pytest.raises(OSError, match=r"best\.keras.*Run again once it can be read"):
            train(tmp_path, 2)
        train(tmp_path / "copy", 2, overwrite=True, run="copy")  # The checkpoint has those weights.
        is_down = False
        train(tmp_path, 2)
    for folder in tmp_path, tmp_path / "copy":
        assert w(keras.saving.load_model(folder / "best.keras")) == 1


def test_pictures_and_events_at_a_url(url, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    gan = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1), 4)
    gan.compile("sgd", "sgd")
    listed = [kerasx.gan.SampleGrid(url, 4, tensorboard=True), callbacks.LogSteps(url)]
    with s3.server():
        gan.fit(np.ones((4, 4), "float32"), batch_size=2, epochs=2, callbacks=listed, verbose=0)
        fsspec.filesystem("s3").get(f"{url}/", str(tmp_path), recursive=True)
    assert len(list(tmp_path.glob("samples-*.png"))) == 2
    images, steps = (EventAccumulator(str(tmp_path / part)).Reload() for part in ("", "steps"))
    assert [image.step for image in images.Images("samples")] == [0, 1]
    tag = next(tag for tag in steps.Tags()["scalars"] if "rate_discriminator" in tag)
    assert [event.step for event in steps.Scalars(tag)] == list(range(len(steps.Scalars(tag))))
    assert len(steps.Scalars(tag)) > 1


def test_a_file_is_flushed_once_when_it_is_complete(tmp_path, monkeypatch):
    sizes, flush = [], os.fsync

    def note(descriptor):
        if os.path.samestat(found := os.fstat(descriptor), os.stat(tmp_path)):
            return flush(descriptor)
        sizes.append(found.st_size)

    monkeypatch.setattr(os, "fsync", note)
    (model := mlp(features=1, hidden=3_000_000, outputs=1)).compile("sgd", "mse")
    count(model, [Resume(tmp_path)], 1)
    assert sizes == [(tmp_path / "epoch-000001.zip").stat().st_size]


def test_members_are_noticed_without_their_lock_files(tmp_path):
    (ensemble := kerasx.ensemble.Ensemble([eager()])).compile("sgd", "mse")
    ones = np.ones((2, 1), "float32")
    ensemble.fit_sequentially(ones, ones, callbacks=[Resume(tmp_path)], verbose=0)
    (tmp_path / "member-0" / "kerasx.lock").unlink()  # As on Windows.
    with pytest.raises(ValueError, match="a run of `fit_sequentially`"):
        ensemble.fit(ones, ones, callbacks=[Resume(tmp_path)], verbose=0)
