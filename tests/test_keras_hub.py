"""keras-hub's tasks. Only the test of the example downloads a model."""

import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks
from kerasx.data import batches
from tests import warm
from tests.helpers import BACKEND, Terminate, assert_same_logs, assert_same_weights

keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)

ROOT = Path(__file__).parents[1]
WORDS = ["good", "bad", "fine", "film", "book", "very"]
TEXTS = np.array([" ".join(row) for row in np.random.default_rng(0).choice(WORDS, (10, 3))])
LABELS = np.array(["good" in text for text in TEXTS], "int32")


def task(dropout=0.0, lora=False):
    keras.utils.set_random_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = keras_hub.models.BertTokenizer(vocabulary)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, 6)
    backbone = keras_hub.models.BertBackbone(len(vocabulary), 1, 1, 4, 4, 0.0, 6)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=dropout)
    if lora:
        backbone.enable_lora(1)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5, momentum=0.5), loss, jit_compile=BACKEND == "jax")
    return model


def test_batches_of_text_come_in_their_order_from_any_epoch():
    model, by_hand, data = task(), task(), batches((TEXTS, LABELS), 5, seed=3)
    history = model.fit(
        data, validation_data=(TEXTS.tolist(), LABELS), initial_epoch=1, epochs=3, verbose=0
    ).history
    for epoch in (1, 2):
        order = np.random.RandomState(np.random.MT19937([3, epoch])).permutation(10)
        for rows in order.reshape(2, 5):
            by_hand.train_on_batch(TEXTS[rows].tolist(), LABELS[rows])
    assert_same_weights(model, by_hand)
    loss = model.evaluate(TEXTS.tolist(), LABELS, batch_size=5, verbose=0, return_dict=True)["loss"]
    assert history["val_loss"][-1] == pytest.approx(loss)
    assert model.evaluate(data, verbose=0, return_dict=True)["loss"] == pytest.approx(loss)
    expected = model.predict(TEXTS.tolist(), batch_size=5, verbose=0)
    np.testing.assert_allclose(model.predict(batches(TEXTS, 5), verbose=0), expected, atol=1e-6)
    history = model.fit(TEXTS.tolist(), LABELS, 5, validation_data=data, verbose=0).history
    loss = model.evaluate(data, verbose=0, return_dict=True)["loss"]
    assert history["val_loss"] == [pytest.approx(loss)]


@pytest.mark.filterwarnings("error::UserWarning:kerasx")
def test_a_staged_run_with_lora_is_resumed_exactly(tmp_path):
    def run(model, *listed):
        stages = callbacks.Unfreeze({1: "transformer_layer_0"})
        data = batches((TEXTS, LABELS), 5)
        return model.fit(data, epochs=3, callbacks=[stages, *listed], verbose=0).history

    whole = task(0.2, True)
    kernels = [w for w in whole.weights if re.search("(query|key)/kernel", w.path)]
    before = [kernel.numpy().copy() for kernel in kernels]
    history = run(whole)
    assert [(k.numpy() == b).all() for k, b in zip(kernels, before, strict=True)] == [True, False]
    with pytest.raises(SystemExit):  # In the middle of the second epoch.
        run(task(0.2, True), callbacks.Resume(tmp_path), Terminate(3))
    assert_same_logs(run(resumed := task(0.2, True), callbacks.Resume(tmp_path)), history, 0)
    assert_same_weights(resumed, whole, 0)


def test_the_range_test_takes_text_and_leaves_no_trace():
    model, settings = task(), {"steps": 10, "stop": 0.1, "batch_size": 5, "verbose": 0}
    before = [weight.copy() for weight in model.get_weights()]
    found = kerasx.find_learning_rate(model, (TEXTS.tolist(), LABELS.tolist()), **settings)
    assert_same_weights(model, before, 0)
    tokens = keras.tree.map_structure(
        keras.ops.convert_to_numpy, model.preprocessor(TEXTS.tolist())
    )
    model.preprocessor = None
    expected = kerasx.find_learning_rate(model, (tokens, LABELS), **settings)
    assert len(found.losses) == 10
    np.testing.assert_allclose(found.losses, expected.losses, rtol=1e-5)


def test_adopting_does_not_drop_a_preprocessor():
    model = task()
    with pytest.raises(ValueError, match="BertTextClassifier runs its preprocessor"):
        kerasx.Model.adopt(model)
    tokens, model.preprocessor = model.preprocessor(TEXTS.tolist()), None
    outputs = [keras.ops.convert_to_numpy(m(tokens)) for m in (model, kerasx.Model.adopt(model))]
    np.testing.assert_array_equal(*outputs)


def test_keras_hub_may_be_imported_first():
    script = (
        "import numpy as np, keras_hub\n"
        "backbone = keras_hub.models.BertBackbone(2, 0, 1, 2, 2)\n"
        "task = keras_hub.models.BertTextClassifier(backbone, 2)\n"
        "import kerasx\n"
        "x = {name: np.zeros((3, 2), 'int32') for name in task.input}\n"
        "assert task.predict(kerasx.data.batches(x, 3)).shape == (3, 2)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_example(tmp_path):
    rows = [f"{text},{label}" for label in ("a", "b") for text in TEXTS]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows]))
    flags = ["--texts=texts.csv", "--epochs=3", "--stage_epochs=1", "--sequence_length=8"]
    printed = warm.python(ROOT / "examples" / "fine_tune.py", *flags, cwd=tmp_path).stdout
    assert re.findall(r"Unfreeze trains ([\d,]+)", printed) == ["112,130", "223,490"]
    first, last = map(float, re.findall(r"([\d.]+)% of the model", printed))
    assert first > 50
    assert last < 5
