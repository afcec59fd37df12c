"""No password or token in a URL reaches a message, a repr or a stored file."""

import traceback
import zipfile
from pathlib import Path

import fsspec
import keras
import pytest
from absl import flags
from fsspec.implementations.memory import MemoryFileSystem

import kerasx
from kerasx import callbacks
from kerasx._util._secrets import hidden
from tests.helpers import Scores, count, counter, mlp

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:hunter2@host/a", "sftp://***@host/a"),
        ("s3://key:ab/hunter2@x+y@bucket/a", "s3://***@bucket/a"),
        ("cache::https://hunter2@host/a", "cache::https://***@host/a"),
        ("at 'az://box/a?sv=1&sig=hunter2'.", "at 'az://box/a?***'."),
        ("hf://datasets/a@main/b", "hf://datasets/a@main/b"),
        ("runs/a:b@c?d=1", "runs/a:b@c?d=1"),
    ],
)
def test_what_is_hidden(text, shown):
    assert hidden(text) == shown == hidden(shown)


def shown_by(action):
    with pytest.raises((OSError, ValueError, flags.Error)) as caught:
        action()
    return "".join(traceback.format_exception(caught.value))


def test_a_whole_run(tmp_path, capsys, recwarn):
    url = f"memory://me:{SECRET}@{tmp_path.name}"

    def train(epochs, rate=1.0, model=None):
        listed = [
            callbacks.SaveBest(url + "/best/{epoch}.keras", keep=2, verbose=1),
            callbacks.PolyakAveraging(filepath=url + "/mean.weights.h5"),
            callbacks.Resume(url + "/run", verbose=1),
        ]
        count(model or counter(keras.optimizers.SGD(rate)), [Scores([3, 2, 1]), *listed], epochs)
        return listed

    train(2)
    listed, other = train(3, 0.5), mlp(features=1, outputs=1)
    other.compile("sgd", "mse")
    texts = [
        repr(listed),
        shown_by(lambda: train(3)),
        shown_by(lambda: train(4, model=other)),
        shown_by(lambda: count(counter(), [Scores([0]), listed[1]], 1)),
        shown_by(lambda: callbacks.SaveBest(url)),
        shown_by(lambda: callbacks.PostHocAveraging(url).rebuild(other, 0.1)),
        shown_by(lambda: callbacks.SaveBest(Path(url, "a.keras"))),
        *capsys.readouterr(),
        *(str(warning.message) for warning in recwarn),
    ]
    system, root = fsspec.url_to_fs(url)
    for path in system.find(root):
        texts.append(str(system.cat(path)))
        if path.endswith("3.zip"):
            assert b"***@" in zipfile.ZipFile(system.open(path)).read("state.json")
    assert not [text for text in texts if SECRET in text]
    assert "Resuming from memory://***@" in "".join(texts)
    assert system.exists(listed[0].best_paths[0])


@pytest.mark.parametrize("method", ["ls", "pipe_file", "mv"])
def test_errors_of_the_file_system(method, tmp_path, monkeypatch):
    def fail(self, path, *args, **kwargs):
        try:
            raise KeyError(path.partition(":")[2])
        except KeyError as error:
            raise PermissionError(f"No access to {path}") from error

    monkeypatch.setattr(MemoryFileSystem, method, fail)
    resume = callbacks.Resume(f"memory://me:{SECRET}@{tmp_path.name}")
    shown = shown_by(lambda: count(counter(), [resume], 1))
    assert "PermissionError: No access to" in shown and SECRET not in shown


def test_flags():
    text, values = f"Resume('memory://me:{SECRET}@host/a'", flags.FlagValues()
    kerasx.flags.DEFINE_callbacks("listed", text + ")", "Help.", flag_values=values)
    texts = [repr(values["listed"].value), values.flags_into_string()]
    for wrong in (text, text + ", keep=0)", text + ", kept=1)"):
        texts.append(shown_by(lambda wrong=wrong: values(["main", f"--listed={wrong}"])))
    assert not [text for text in texts if SECRET in text]
