"""`kerasx.tune`, against plain fits and NumPy."""

import collections
import gc
import itertools
import json
import math
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import kerasx
from kerasx import callbacks
from tests.helpers import (
    BACKEND,
    Terminate,
    counter,
    mlp,
    ones,
    regression,
    skip_on_old_keras,
    values,
    w,
)

X, Y = regression(30)
HELD_OUT = regression(30)
RATES = [0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128]
pytestmark = [pytest.mark.optimized, pytest.mark.filterwarnings("ignore:The winner|`shuffle=")]
once = pytest.mark.only("torch", reason="the rounds are the same on each backend")


def counting(rate):
    """Its loss is `-rate * steps`."""
    return counter(keras.optimizers.SGD(rate))


def counted(build=counting, rates=RATES, **given):
    how = {"batch_size": 1, "epochs": 4, "validation_data": ones(), "verbose": 0} | given
    return kerasx.tune(build, *ones(8), space={"rate": rates}, **how)


def averaged(weights):
    mean = 0.0
    for t, weight in enumerate(weights, 1):
        mean += (weight - mean) * (1 - (1 - 1 / t) ** 7.937)
    return mean


def noisy(rate, cls=keras.Model):
    inputs = keras.Input((4,))
    hidden = layers.BatchNormalization()(layers.Dense(8, "tanh")(inputs))
    model = cls(inputs, layers.Dense(2)(layers.Dropout(0.2)(hidden)))
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def state(model):
    arrays = values([*model.variables, *model.optimizer.variables])
    return [x.tobytes() for x in arrays], model.history.history["loss"]


def plain(build, params, x, y=None, seed=0, **fit):
    keras.utils.set_random_seed(seed)
    model = build(**params)
    model.fit(x() if callable(x) else x, y, **fit)
    return model


@once
def test_the_worse_half_is_dropped_by_the_score_of_the_average(capsys):
    alive, most = weakref.WeakSet(), []

    def build(rate):
        gc.collect()
        most.append(len(alive))
        alive.add(model := counting(rate))
        return model

    with pytest.warns(UserWarning, match="rate=0.128 is at the edge of its range"):
        search = counted(build, verbose="auto")
    assert [trial.steps for trial in search.trials] == [4, 4, 4, 4, 8, 8, 16, 32]
    for rate, trial in zip(RATES[:-1], search.trials, strict=False):
        expected = {n: -averaged(rate * np.arange(1, n + 1)) for n in trial.scores}
        assert trial.scores == pytest.approx(expected, rel=1e-4)
        assert (trial.params, trial.score) == ({"rate": rate}, trial.scores[trial.steps])
    assert search.params == {"rate": 0.128} and most == [0] * 15
    assert w(search.model) == pytest.approx(32 * 0.128) == -search.trials[-1].score
    assert str(search).splitlines()[-1].split() == ["7", "0.128", "32", "-4.096", "winner"]
    assert "Trial 7 (rate=0.128) has val_loss -4.096 at step 32." in capsys.readouterr().out
    assert [len(line.get_xdata()) for line in search.plot().lines] == [4, 3, 2, 2, 1, 1, 1, 1]


def test_the_winner_is_a_plain_fit_bit_for_bit():
    how = {"batch_size": 4, "epochs": 3, "validation_split": 0.2, "verbose": 0}
    x = pd.DataFrame(X)
    search = kerasx.tune(noisy, x, Y, space={"rate": [1e-5, 0.03]}, seed=3, **how)
    assert search.params == {"rate": 0.03}
    assert [trial.steps for trial in search.trials] == [2, 18]
    assert state(search.model) == state(plain(noisy, search.params, x, Y, 3, **how))


class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(len(X))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.order[5 * index : 5 * index + 5]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def pipeline():
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(30).batch(5)


def generator():
    while True:
        rows = np.random.randint(len(X), size=5)
        yield X[rows], Y[rows]


def loader():
    torch = pytest.importorskip("torch")

    rows, draws = list(zip(X, Y, strict=True)), torch.Generator().manual_seed(1)
    return torch.utils.data.DataLoader(rows, 5, shuffle=True, generator=draws)


DATA = {
    "batches": lambda: kerasx.data.batches((X, Y), 5),
    "PyDataset": Shuffling,
    "DataLoader": loader,
    "tf.data": lambda: pipeline,
    "generator": lambda: generator,
}


@pytest.mark.compiled("tf.data")
@pytest.mark.parametrize("kind", DATA)
def test_each_kind_of_data_gives_all_trials_the_batches_of_a_plain_fit(kind):
    if (kind, BACKEND) == ("tf.data", "torch"):
        pytest.skip("torch and TensorFlow are not loaded into one process")
    how = {"epochs": 9, "validation_data": HELD_OUT, "verbose": 0}
    how |= {"steps_per_epoch": 6, "shuffle": False} if kind == "generator" else {}
    search = kerasx.tune(noisy, DATA[kind](), space={"rate": [0.03, 0.03]}, **how)
    assert search.trials[0].scores[6] == search.trials[1].scores[6]
    skip_on_old_keras("has a TensorFlow whose loops round differently", "tensorflow")
    assert state(search.model) == state(plain(noisy, search.params, DATA[kind](), **how))


class Halving(keras.callbacks.Callback):
    """Has a state, but no `get_state`."""

    def __init__(self, log):
        super().__init__()
        self.log, self.losses, self.count = log, {"by epoch": {}}, np.zeros(1)
        self.all = collections.defaultdict(list)

    def on_train_begin(self, logs=None):
        self.epochs = 0

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1
        self.count += 1
        self.losses["by epoch"][epoch] = logs["loss"]
        self.all[epoch].append(logs["loss"])
        assert len(self.losses["by epoch"]) == len(self.all) == self.count[0] == epoch + 1
        self.log.append(epoch)
        if self.epochs % 3 == 0:
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2


@once
def test_each_trial_has_callbacks_of_its_own_whose_state_outlasts_its_waits(tmp_path):
    def listed():
        plateau = keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9)
        return [plateau, callbacks.ExponentialMovingAverage(0.9), callbacks.Rollback(3)]

    def own(index):
        return [Halving(log), callbacks.SaveBest(tmp_path / f"{index}.weights.h5")]

    log, how = [], {"batch_size": 8, "epochs": 16, "validation_data": HELD_OUT, "verbose": 0}
    search = kerasx.tune(noisy, X, Y, space={"rate": RATES[3:7]}, callbacks=[*listed(), own], **how)
    assert len(log) == 2 + 2 + 4 + 16
    alone = plain(noisy, search.params, X, Y, callbacks=[*listed(), *own(9)], **how)
    assert state(search.model) == state(alone)


class Tally:
    count = 0

    def __call__(self):
        self.count += 1
        return self.count


def closure():
    count = 0

    def draw():
        nonlocal count
        return (count := count + 1)

    return draw


def drawing(base, draw):
    class Drawing(base):
        def __init__(self):
            super().__init__()
            self.draw, self.fixed = draw(), Tally()
            self.recent = {"draws": collections.deque(maxlen=2)}

        def on_train_begin(self, logs=None):
            super().on_train_begin(logs)
            self.kernel = self.model.weights[0]

        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)
            self.recent["draws"].append(self.draw())
            self.kernel.assign_add(np.full(self.kernel.shape, sum(self.recent["draws"]), "float32"))

    return Drawing


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self):
        return self.generator.random()


@pytest.mark.compiled("Callback1")
@pytest.mark.parametrize(
    "base", [keras.callbacks.Callback, callbacks.Callback, keras.callbacks.EarlyStopping]
)
def test_a_callbacks_generator_and_data_go_on_as_in_a_plain_fit(base):
    made = drawing(base, Noise)
    search = counted(rates=RATES[:2], epochs=16, callbacks=[made()])
    draws = np.random.default_rng(0).random(16)
    expected = 128 * RATES[1] + draws.sum() + draws[:-1].sum()
    assert w(search.model) == pytest.approx(expected, rel=1e-5)


@once
@pytest.mark.parametrize(
    "draw",
    [Tally, closure, lambda: itertools.count().__next__, lambda: (n for n in range(99)).__next__],
)
def test_other_state_is_refused_unless_the_callback_saves_it(draw):
    made = drawing(keras.callbacks.Callback, draw)
    with pytest.raises(ValueError, match=r"`Drawing.draw` changes in training.*`get_state`"):
        counted(rates=RATES[:2], epochs=16, callbacks=made)

    class Saving(made):
        def get_state(self):
            return {"count": self.draw.count, "draws": list(self.recent["draws"])}

        def set_state(self, state):
            self.draw.count = state["count"]
            self.recent["draws"].extend(state["draws"])

    if draw is Tally:
        search = counted(rates=RATES[:2], epochs=16, callbacks=[Saving()])
        assert w(search.model) == pytest.approx(128 * RATES[1] + 16**2)


@once
@pytest.mark.parametrize("after", [10, 22])
def test_a_killed_search_resumes_exactly_and_its_trials_are_runs(after, tmp_path):
    def script(directory, stop=None):
        job = Terminate(stop)
        passing = lambda: keras.callbacks.LambdaCallback(on_train_batch_end=job.on_train_batch_end)  # noqa: E731
        how = {"batch_size": 4, "epochs": 4, "validation_data": HELD_OUT, "verbose": 0}
        how |= {"space": {"rate": RATES[4:]}, "directory": directory, "callbacks": passing}
        search = kerasx.tune(noisy, X, Y, **how)
        return (str(search), [t.scores for t in search.trials], state(search.model)), job.calls

    whole, calls = script(None)
    with pytest.raises(SystemExit, match="143"):
        script(tmp_path, after)
    assert calls == 48 and script(tmp_path) == (whole, 48 - after)
    assert script(tmp_path) == (whole, 0)
    statuses = [kerasx.runs.load(tmp_path / f"trial-{index}").status for index in range(4)]
    assert sorted(statuses) == ["finished"] + ["paused"] * 3


@once
def test_a_folder_serves_one_search(tmp_path):
    counted(rates=RATES[:2], directory=tmp_path)
    for change, message in [
        ({"rates": RATES[1:3]}, "trial 0 rate was 0.001 and is 0.002"),
        ({"epochs": 5}, "epochs was 4 and is 5"),
        ({"batch_size": 2}, "batch_size was 1 and is 2"),
        ({"build": lambda rate: counting(2 * rate)}, "another"),
    ]:
        with pytest.raises(ValueError, match=message):
            counted(**{"rates": RATES[:2], "directory": tmp_path} | change)
    assert json.loads((tmp_path / "search.json").read_text())["version"] == 1
    (tmp_path / "search.json").write_text("{")
    with pytest.raises(ValueError, match=r"search\.json is lost or damaged"):
        counted(rates=RATES[:2], directory=tmp_path)


@once
def test_an_unfinished_search_refuses_other_data_or_another_build_and_goes_on(tmp_path):
    def failing(rate):
        if len([*tmp_path.glob("trial-*")]) == 2:
            raise FloatingPointError("a fault in build")
        return counting(rate)

    how = {"rates": RATES[:2], "directory": tmp_path}
    with pytest.raises(ValueError, match="a result of `evaluate`: val_loss"):
        counted(monitor="val_lss", **how)
    with pytest.raises(FloatingPointError, match="a fault in build"):
        counted(failing, **how)
    with pytest.raises(ValueError, match="holds another search: validation_data"):
        counted(validation_data=ones(2), **how)
    with pytest.raises(ValueError, match=r"holds a trial of another search.*0\.004"):
        counted(lambda rate: counting(0.004 if rate == 0.002 else rate), **how)
    assert w(counted(**how).model) == pytest.approx(32 * 0.002)


@once
def test_a_trial_that_diverges_is_dropped_at_once_and_the_next_best_goes_on():
    def build(rate):
        late = keras.optimizers.schedules.PiecewiseConstantDecay([200], [1.0, 3e38])
        return counting(late if rate == "late" else rate)

    search = counted(build, [3e38, "late", 0.001, 0.002], epochs=64)
    assert [(trial.status, trial.steps) for trial in search.trials] == [
        *(("diverged", 2), ("diverged", 256), ("dropped", 64), ("finished", 512))
    ]
    assert math.isnan(search.trials[0].score) and search.params == {"rate": 0.002}
    with pytest.raises(FloatingPointError, match="All 1 trials diverged"):
        counted(rates=[3e38])


@once
def test_several_finalists_and_early_stops_are_compared_by_their_final_models():
    search = counted(rates=np.arange(1, 10) / 100, mode="max", monitor="loss")
    assert [trial.steps for trial in search.trials] == [32, 32, 16, 8, 8, 4, 4, 4, 4]
    assert search.params == {"rate": 0.01} and w(search.model) == pytest.approx(0.32)
    stopping = keras.callbacks.EarlyStopping(min_delta=1, patience=1)
    search = counted(rates=[0.001, 0.01], epochs=32, callbacks=[stopping])
    assert [(trial.status, trial.steps) for trial in search.trials] == [("finished", 16)] * 2
    assert w(search.model) == pytest.approx(0.16)


def gan(rate):
    model = kerasx.gan.AlternatingGAN(mlp(outputs=4), mlp(outputs=1), 4)
    model.compile(keras.optimizers.SGD(rate), keras.optimizers.SGD(rate))
    return model


def ensemble(rate):
    model = kerasx.ensemble.Ensemble(lambda: noisy(rate), 2, own_order=True)
    model.compile(keras.optimizers.Adam(kerasx.schedules.WarmupDecay(rate)), "mse")
    return model


@pytest.mark.compiled("gan")
@pytest.mark.parametrize("build", [gan, ensemble])
def test_a_trainer_is_tuned(build):
    data, how = (X, Y if build is ensemble else None), {"batch_size": 5, "epochs": 2, "verbose": 0}
    monitor = "discriminator_loss" if build is gan else "loss"
    search = kerasx.tune(build, *data, space={"rate": [0.001, 0.01]}, monitor=monitor, **how)
    alone = plain(build, search.params, *data, **how)
    assert all(map(np.array_equal, search.model.get_weights(), alone.get_weights()))


def test_the_score_of_the_average_is_logged_and_the_training_is_left_alone():
    model, listed = counter(), [callbacks.EvaluateAverage(), callbacks.PolyakAveraging()]
    how = {"batch_size": 1, "epochs": 2, "callbacks": listed, "verbose": 0}
    history = model.fit(*ones(150), validation_data=ones(), **how).history
    expected = [-averaged(range(1, steps + 1)) for steps in (150, 300)]
    assert history["val_averaged_loss"] == pytest.approx(expected, rel=1e-4)
    assert history["val_loss"] == pytest.approx([-75.5, -150.5])
    with pytest.raises(ValueError, match="needs a `fit` with validation data"):
        model.fit(*ones(), **how)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"build": None}, "`build` must be a function"),
        ({"build": lambda rate: mlp()}, "returns a compiled model"),
        ({"epochs": 0}, "`epochs` must be"),
        ({"seed": -1}, "`seed` must be"),
        ({"validation_data": None}, "without `val_`, if there is no validation data"),
        ({"validation_data": iter([])}, "`validation_data` must be a function"),
        ({"callbacks": [callbacks.TimeLimit(1)]}, "give `tune` a `directory`"),
        ({"callbacks": [keras.callbacks.CSVLogger("log")]}, "Trials 0 and 1 would both write"),
        ({"callbacks": lambda same=Terminate(): same}, "make new callbacks"),  # noqa: B008
        ({"callbacks": [keras.callbacks.TensorBoard("log")]}, "would both write"),
        ({"callbacks": ["plateau"]}, "functions that return callbacks"),
    ],
)
def test_a_bad_argument_is_refused_before_any_training(given, message):
    with pytest.raises(ValueError, match=message):
        counted(**given)


@once
def test_mistakes_that_show_in_the_first_trials_are_named():
    with pytest.raises(TypeError, match="has an argument `epoch`"):
        counted(epoch=3)
    faulty = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: np.float32(1) / 0)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match="divide by zero"):
        counted(callbacks=[faulty])
    with pytest.raises(ValueError, match="`steps_per_epoch` must be given"):
        kerasx.tune(noisy, generator, space={"rate": RATES}, monitor="loss", shuffle=False)
    shared = counting(0.1)
    with pytest.raises(ValueError, match="has been trained by an earlier trial"):
        counted(lambda rate: shared)
