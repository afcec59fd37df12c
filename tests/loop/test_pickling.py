import pickle
import shutil

import cloudpickle
import keras
import pytest

import kerasx
from kerasx import callbacks
from tests.helpers import Scores, assert_same_logs, assert_same_weights, count, counter, mlp
from tests.test_public import ARGUMENTS, DATA

CLASSES = [cls for cls in ARGUMENTS if issubclass(cls, keras.callbacks.Callback)]


# combined/test_contract.py pickles each of them in a compiled run.
@pytest.mark.compiled("Anneal", "PolyakAveraging", "Unfreeze")
@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_a_pickled_callback_goes_on_as_the_original_does(cls, tmp_path, monkeypatch):
    def fit(model, callback, first, last):
        arguments = {"validation_data": (DATA, DATA), "callbacks": [callback], "verbose": 0}
        return model.fit(DATA, DATA, 1, last, initial_epoch=first, **arguments).history

    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    arguments = ARGUMENTS[cls]() | ({"optimizer": None} if "Annealed" in cls.__name__ else {})
    if cls.__module__.startswith("kerasx.gan"):
        model = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1), 4)
        model.compile("sgd", "sgd", jit_compile=False)
    else:
        model = mlp(outputs=4)
        model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse")
    callback = cloudpickle.loads(cloudpickle.dumps(pickle.loads(pickle.dumps(cls(**arguments)))))
    assert repr(callback) == repr(cls(**arguments))
    fit(model, callback, 0, 3)
    assert type(cloudpickle.loads(cloudpickle.dumps(callback))) is cls
    copied, copy = pickle.loads(pickle.dumps((model, callback)))
    shutil.copytree(".", tmp_path / "copy")  # Neither may overwrite what the other writes.
    expected = fit(model, callback, 3, 5)
    monkeypatch.chdir(tmp_path / "copy")
    assert_same_logs(fit(copied, copy, 3, 5), expected, 1e-6)
    assert_same_weights(copied, model, 1e-6)


def test_a_copy_from_mid_fit_goes_on_with_the_parts_of_its_own_model():
    model, dumps = mlp(outputs=4), []
    model.compile("sgd", "mse")
    listed = [
        callbacks.PolyakAveraging(layer=model.layers[-1]),
        callbacks.ExponentialDecay(1.5, optimizer=model.optimizer),
    ]
    dump = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: dumps.append(pickle.dumps((model, listed)))
    )
    model.fit(DATA, DATA, epochs=4, callbacks=[*listed, dump], verbose=0)
    copied, copies = pickle.loads(dumps[1])
    copied.fit(DATA, DATA, epochs=4, initial_epoch=2, callbacks=copies, verbose=0)
    assert_same_weights(copied, model, 1e-6)


def test_a_copy_gives_no_cut_to_a_new_optimizer():
    def optimizer():
        return keras.optimizers.SGD(kerasx.schedules.StepLR(1.0, 99))

    model, plateau = counter(optimizer()), callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
    count(model, [Scores([1, 2, 0]), plateau], 2)
    model, plateau = pickle.loads(pickle.dumps((model, plateau)))
    model.compile(optimizer(), model.loss)
    assert count(model, [Scores([1, 2, 0]), plateau], 3, initial_epoch=2)["learning_rate"] == [1]
