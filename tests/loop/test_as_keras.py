"""kerasx's loop against Keras's: with idle callbacks, the same bits and the same hooks."""

import re

import keras
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import kerasx
from kerasx import callbacks
from tests.data.sources import SOURCES, Reshuffling, X, Y, stream
from tests.helpers import BACKEND, OLD_KERAS, Trail, count, counter, mlp, ones, outcome, w

pytestmark = [pytest.mark.optimized, pytest.mark.filterwarnings("ignore:.*ran out of data")]
SEVERAL = 1 if OLD_KERAS and BACKEND == "torch" else 3


class Hooks(keras.callbacks.Callback):
    """Notes every hook, with its batch or epoch."""

    def __init__(self):
        super().__init__()
        self.calls = []
        for name in vars(keras.callbacks.Callback):
            if name.startswith(("on_train", "on_test", "on_epoch")):
                setattr(self, name, lambda *args, name=name, **_: self._note(name, *args))

    def _note(self, name, first=None, *_):
        if name != "on_train_batch_end" and self.calls and "train_batch_begin" in self.calls[-1][0]:
            self.calls.pop()  # Keras begins a call even where it could know that no batch is left.
        first = 0 if OLD_KERAS and "batch_end" in name else first  # There it is the call's first.
        self.calls.append((name, first if isinstance(first, int) else self.params["steps"]))


def train(source, idle, steps=1, **arguments):
    keras.utils.set_random_seed(0)
    model = mlp(middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)])
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"], steps_per_execution=steps)
    stock = [
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, 0, min_delta=0.1),
        keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True),
        keras.callbacks.TerminateOnNaN() if "Rollback" not in repr(idle) else Hooks(),
        hooks := Hooks(),
    ]
    given = {"epochs": 3, "shuffle": False, "verbose": 0} | source() | arguments
    if hasattr(given["x"], "shape") and BACKEND == "tensorflow":
        given["shuffle"] = False  # The one thing that is meant to differ.
    model.fit(**given, callbacks=[*idle, *stock])
    bits, epochs, history = outcome(model)
    history.pop("learning_rate")
    return bits, epochs, repr(history), hooks.calls


def idle(folder):
    return [callbacks.Resume(folder), callbacks.ExponentialDecay(1.0), callbacks.TimeLimit(1e6)]


NAMES = [name for name in SOURCES if not re.search("batches|workers|Stateful,|Grain with", name)]


@pytest.mark.compiled(
    *("arrays-1", "tf.data shuffled-1", "PyDataset-1", "DataLoader-1", "Grain-1"),
    *("arrays, 3 steps-3", "tf.data of unknown length-3", "generator-3"),
)
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_each_kind_of_data(name, steps, tmp_path):
    steps = min(steps, SEVERAL)
    assert train(SOURCES[name], idle(tmp_path), steps) == train(SOURCES[name], [], steps)


VALIDATION = {
    "split": lambda: {"validation_split": 0.3, "validation_batch_size": 3, "validation_freq": 2},
    "weights": lambda: {"validation_data": (X, Y, X[:, 0] ** 2), "validation_freq": [1, 3]},
    "generator": lambda: {"validation_data": stream(), "validation_steps": 2, "initial_epoch": 1},
    "PyDataset": lambda: {"validation_data": Reshuffling(), "sample_weight": X[:, 1] ** 2},
}


@pytest.mark.filterwarnings("ignore:kerasx cannot restore")
@pytest.mark.compiled("split", "generator")
@pytest.mark.parametrize("name", VALIDATION)
def test_validation(name, tmp_path):
    def source():
        return SOURCES["arrays"]() | VALIDATION[name]()

    assert train(source, idle(tmp_path)) == train(source, [])


@settings(max_examples=60 if BACKEND == "torch" else 3)
@given(
    st.sampled_from(["arrays", "PyDataset", "tf.data shuffled", "tf.data of unknown length"]),
    st.sampled_from([None, -1, 2, 3, 5, 7, 9]),
    st.integers(1, SEVERAL),
    st.integers(1, 8),
)
@example("tf.data of unknown length", 9, SEVERAL, 7)
def test_any_epoch_and_any_events(name, steps_per_epoch, steps, every):
    """Calls that an event cuts short have hooks of their own, and train the same."""
    events = [callbacks.Rollback(every, spike=None)]
    # On TensorFlow, a dataset that is read ahead meets its own shuffling at no fixed moment.
    is_racy = name == "PyDataset" and BACKEND == "tensorflow"
    how = {"steps_per_epoch": None if is_racy else steps_per_epoch, "epochs": 4}
    found, expected = (train(SOURCES[name], listed, steps, **how) for listed in (events, []))
    # After an epoch with no batch, Keras on JAX puts back the state of the epoch before.
    assume(BACKEND != "jax" or not re.search(r"\b0\.0[],]", found[2]))
    assert found[:3] == expected[:3]


def orders(seed, cls, epochs=(0, 3), **arguments):
    """The order of six examples in each epoch."""
    keras.utils.set_random_seed(seed)
    model, trail = counter(cls=cls), Trail()
    listed = [trail, *[callbacks.TerminateOnNonFinite()] * (cls is keras.Model)]
    x = np.arange(1, 7, dtype="float32")[:, None]
    model.fit(x, x, 1, epochs[1], 0, listed, initial_epoch=epochs[0], **arguments)
    return np.diff([0, *trail.steps]).reshape(-1, 6).tolist()


@pytest.mark.only("tensorflow")
@pytest.mark.skipif(OLD_KERAS, reason="shuffles with no seed")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model])
def test_arrays_get_a_new_order_in_each_epoch_and_for_each_seed(cls):
    first = orders(1, cls)
    assert all(sorted(order) == [1, 2, 3, 4, 5, 6] for order in first)
    assert len(set(map(tuple, [*first, *orders(2, cls)]))) == 6
    assert orders(1, cls, epochs=(1, 3)) == first[1:]


@pytest.mark.only("tensorflow")
@pytest.mark.skipif(OLD_KERAS, reason="shuffles with no seed")
def test_replicas_get_the_order_of_one_device(mirrored):
    with mirrored.scope():
        found = orders(1, kerasx.Model)
    assert found == orders(1, kerasx.Model)


@pytest.mark.parametrize("ours", [[], [callbacks.TerminateOnNonFinite]])
def test_a_callback_that_is_listed_twice_is_called_twice(ours):
    ends = []
    twice = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: ends.append(epoch))
    (model := mlp()).compile("sgd", "mse")
    model.fit(Reshuffling(), callbacks=[twice, *(cls() for cls in ours), twice], verbose=0)
    assert ends == [0, 0]


def test_a_callback_that_resume_brings_is_called_once(tmp_path):
    halving = keras.callbacks.ReduceLROnPlateau("loss", 0.5, 0, min_delta=99)
    history = count(counter(), [halving, callbacks.Resume(tmp_path, [halving])], 3)
    assert history["learning_rate"] == [1, 1, 0.5]


def test_a_users_callback_list_keeps_its_hooks_beside_what_an_optimizer_brings():
    class Own(keras.callbacks.CallbackList):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs | {"own": 1})

    model = counter(kerasx.optimizers.SkipNonFinite(keras.optimizers.SGD(1.0)))
    listed = Own(add_history=True, model=model)
    assert count(model, listed, 1) == {"loss": [0], "own": [1], "skipped_batches": [0]}
    assert listed.callbacks == [model.history]


def test_backup_and_restore_chooses_the_first_epoch(tmp_path):
    def script(epochs):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)
        model = counter(cls=kerasx.Model)
        return count(model, [backup], epochs)["loss"], w(model)

    assert [script(2), script(3)] == [([0, -1], 2), ([-2], 3)]


@pytest.mark.parametrize("base", [keras.Model, kerasx.Model], ids=["keras", "kerasx"])
def test_a_subclass_may_make_its_own_train_function(base, tmp_path):
    calls = []

    class Counting(base):
        def make_train_function(self):
            super().make_train_function()
            inner = self.train_function
            self.train_function = lambda *args: calls.append(1) or inner(*args)

    model = counter(cls=Counting, steps_per_execution=SEVERAL)
    count(model, [callbacks.PolyakAveraging(), callbacks.Resume(tmp_path, every_steps=2)], 1, 5)
    assert (w(model), len(calls)) == (3, 4 if SEVERAL > 1 else 5)


def test_a_bad_validation_freq_is_refused_before_training():
    with pytest.raises(ValueError, match="`validation_freq` must be"):
        count(model := counter(cls=kerasx.Model), [], 1, validate=True, validation_freq="2")
    assert w(model) == 0


def test_max_epochs_limits_the_run_and_its_schedule():
    model = counter(keras.optimizers.SGD(kerasx.schedules.WarmupDecay(1.0)))
    keras.config.set_max_epochs(2)
    try:
        with pytest.warns(UserWarning, match="2 epochs"):
            assert model.fit(*ones(4), 1, 9, 0).epoch == [0, 1]
    finally:
        keras.config.set_max_epochs(None)
    assert model.optimizer.get_config()["learning_rate"]["config"]["total_steps"] == 8
