"""What keeps a checkpoint cheap must not change what it holds."""

import json
import zipfile

import keras
import numpy as np
import pytest

from kerasx._util import _files
from kerasx.callbacks import Resume
from kerasx.runs import identity, layout, locating
from kerasx.runs import optimizers as stored
from kerasx.state.inventory import Inventory
from tests.helpers import mlp, regression


def fit(folder, change=None):
    """Three epochs, with `change(model)` before the last. Gives the last checkpoint's JSON."""
    (model := mlp()).compile(keras.optimizers.SGD(momentum=0.9), "mse")
    changer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: change and epoch == 2 and change(model)
    )
    model.fit(*regression(), epochs=3, callbacks=[Resume(folder), changer], verbose=0)
    with zipfile.ZipFile(folder / "epoch-000003.zip") as archive:
        return model, json.loads(archive.read("state.json"))["state"]


def test_an_unchanged_model_is_described_once(tmp_path, monkeypatch):
    made, real = [], layout.Layout
    monkeypatch.setattr(layout, "Layout", lambda *parts: made.append(0) or real(*parts))
    fit(tmp_path)
    assert len(made) == 1


def with_another_optimizer(model):
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")


def with_a_frozen_layer(model):
    model.get_layer("hidden").trainable = False
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")


def with_more_weights(model):
    model.get_layer("hidden").enable_lora(2)
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")


@pytest.mark.parametrize("change", [with_another_optimizer, with_a_frozen_layer, with_more_weights])
def test_a_checkpoint_describes_the_model_as_it_has_become(change, tmp_path):
    _, before = fit(tmp_path / "same")
    model, saved = fit(tmp_path / "changed", change)
    state = Inventory(model).save()
    assert saved["identity"] == identity.identity(model, None)
    assert saved["places"] == locating.describe(model, state)
    slots = {key: own["slots"] for key, own in saved["slots"].items()}
    assert slots == stored.slots_in(model, state)
    assert saved["slots"] != before["slots"]


def test_state_that_is_attached_during_the_run_is_saved(tmp_path):
    def attach(model):
        model.get_layer("head").helpers = {"noise": [np.random.default_rng(0)]}

    assert list(fit(tmp_path, attach)[1]["held"]) == ["layer 3 helpers.noise.0"]


def test_small_and_large_writes_keep_their_order(tmp_path):
    sizes = [10, 2**20, 2**21, 0, 2**19, 2**19, 2**19, 7]
    pieces = [bytes([index]) * size for index, size in enumerate(sizes)]
    with _files.writing_behind(tmp_path / "file") as file:
        assert [file.write(piece) for piece in pieces] == sizes
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)
