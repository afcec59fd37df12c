"""Resuming with other settings than those that were saved."""

import csv
import warnings

import keras
import numpy as np
import pytest
from keras.callbacks import CSVLogger, EarlyStopping, LearningRateScheduler, ModelCheckpoint
from keras.losses import Huber
from keras.optimizers import SGD
from keras.optimizers.schedules import CosineDecay, ExponentialDecay

import kerasx
from kerasx import callbacks, schedules
from kerasx.callbacks import Resume
from kerasx.optimizers import Lookahead, RateMultipliers
from tests.helpers import (
    Interrupt,
    Scores,
    assert_same_weights,
    count,
    counter,
    downhill,
    mlp,
    ones,
    regression,
    skip_on_old_keras,
    w,
)

X, Y = regression(80, outputs=1)
Y = (Y > 0).astype("float32")


def scaled_loss(scale):
    return lambda y, output: scale * keras.ops.square(y - output)


def one_row_changed():
    x = X.copy()
    x[1, 0] += 1
    return x


def train(
    folder, optimizer="sgd", loss="mse", middle=(), listed=(), x=X, compiled=(), epochs=1, **fit
):
    model = mlp(outputs=1, middle=middle)
    model.compile(optimizer, loss, **dict(compiled))
    model.fit(x, Y, 80, epochs, 0, [*listed, Resume(folder)], shuffle=False, **fit)


# What the message must name, and the arguments of `train` before (0) and after (1).
CHANGES = {
    "learning_rate was CosineDecay and is Exp": lambda n: {
        "optimizer": SGD([CosineDecay(0.1, 9), ExponentialDecay(0.1, 9, 0.5)][n])
    },
    "decay_steps was 9 and is 10": lambda n: {"optimizer": SGD(CosineDecay(0.1, 9 + n))},
    "T_max was 9 and is 10": lambda n: {
        "optimizer": SGD(schedules.LinearWarmup(schedules.CosineAnnealingLR(0.1, 9 + n), 2, 0, 0.1))
    },
    "weight_decay was None and is 0.1": lambda n: {
        "optimizer": Lookahead(SGD(weight_decay=[None, 0.1][n]))
    },
    "factors was": lambda n: {"optimizer": RateMultipliers(SGD(), {"head": 1 + n})},
    "loss delta was 1.0 and is 2.0": lambda n: {"loss": Huber(1.0 + n)},
    r"loss numbers was \[1\] and is \[2\]": lambda n: {"loss": scaled_loss(1 + n)},
    "loss_weights was None": lambda n: {"compiled": {"loss_weights": [None, [2.0]][n]}},
    "class_weight was None": lambda n: {"class_weight": [None, {0: 1.0, 1: 2.0}][n]},
    "sample_weight was an array": lambda n: {"sample_weight": np.ones(80) + n},
    "validation_data 0 was an array": lambda n: {"validation_data": (X + n, Y)},
    r"the data was an array of shape \(40, 4\)": lambda n: {"validation_split": 0.5 + 0.25 * n},
    "the data was an array": lambda n: {"x": [X, one_row_changed()][n]},
    "layer 3 activity_regularizer l2 was": lambda n: {
        "middle": [keras.layers.Identity(activity_regularizer=keras.regularizers.L2(0.1 + n))]
    },
    "layer 3 negative_slope was 0.0": lambda n: {"middle": [keras.layers.LeakyReLU(0.5 * n)]},
    "EarlyStopping patience was 2 and is 3": lambda n: {
        "listed": [EarlyStopping("loss", patience=2 + n)]
    },
    "LearningRateScheduler 0 numbers": lambda n: {
        "listed": [LearningRateScheduler(lambda epoch: 0.1 + n)]
    },
    "Anneal schedule gamma was": lambda n: {
        "listed": [callbacks.Anneal("weight_decay", schedules.ExponentialLR(0.1, 0.5 + 0.1 * n))]
    },
}


@pytest.mark.compiled(
    "learning_rate was CosineDecay and is Exp",
    "loss_weights was None",
    "the data was an array",
    "Anneal schedule gamma was",
)
@pytest.mark.parametrize("named", CHANGES)
def test_a_change_is_named(named, tmp_path):
    if "delta" in named:
        skip_on_old_keras("leaves it out of the loss's config")
    train(tmp_path, **CHANGES[named](0))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The run in")
        train(tmp_path, **CHANGES[named](0))
    with pytest.raises(ValueError, match=f"finished run of another experiment.*{named}"):
        train(tmp_path, **CHANGES[named](1))
    with pytest.warns(UserWarning, match=named):
        train(tmp_path, epochs=2, **CHANGES[named](1))


@pytest.mark.filterwarnings("error:The run in")
def test_names_paths_and_how_steps_are_run_may_change(tmp_path):
    for n in (1, 2):
        middle = [keras.layers.Dense(8)]
        compiled = {"steps_per_execution": n, "metrics": [keras.metrics.AUC()]}
        listed = [
            EarlyStopping("loss", 0.1, verbose=n),
            callbacks.SaveBest(tmp_path / f"{n}.keras", "loss"),
        ]
        train(tmp_path, middle=middle, compiled=compiled, listed=listed)
    assert_same_weights(*(keras.saving.load_model(tmp_path / f"{n}.keras") for n in (1, 2)), 0)


def test_fewer_epochs_than_were_saved_are_refused(tmp_path):
    count(counter(), [Resume(tmp_path)], 3)
    with pytest.raises(ValueError, match="epochs was at least 3 and is 2"):
        count(model := counter(), [Resume(tmp_path)], 2)
    assert w(model) == 0


@pytest.mark.parametrize(
    "saver",
    [
        lambda path, monitor, mode: callbacks.SaveBest(path, monitor, mode=mode),
        lambda path, monitor, mode: ModelCheckpoint(path, monitor, 0, True, mode=mode),
    ],
)
@pytest.mark.parametrize(
    ("monitor", "mode", "best"), [("b_loss", "min", 3), ("loss", "max", 3), ("loss", "min", 1)]
)
def test_another_monitor_or_direction_starts_its_best_afresh(saver, monitor, mode, best, tmp_path):
    scores, path = (
        [Scores([-9, 9, -8, -8.5], "loss"), Scores([0, 0, 5, 6], "b_loss")],
        tmp_path / "a.keras",
    )
    count(counter(), [*scores, saver(path, "loss", "auto"), Resume(tmp_path)], 2)
    count(counter(), [*scores, saver(path, monitor, mode), Resume(tmp_path)], 4)
    assert w(keras.saving.load_model(path)) == best


def test_a_plateau_with_another_monitor_keeps_its_cuts_and_no_old_weights(tmp_path):
    def run(monitor, epochs):
        plateau = callbacks.ReduceLROnPlateau(monitor, 0.5, 0, restore_best_weights=True)
        scores = [Scores([0, 1, 1, 1], "a_loss"), Scores([9, 9, 9, 8], "b_loss")]
        model = counter(SGD(schedules.ExponentialLR(1.0, 1.0)))
        return count(model, [*scores, plateau, Resume(tmp_path)], epochs)["learning_rate"], w(model)

    assert run("a_loss", 2) == ([1, 1], 1)
    with pytest.warns(UserWarning, match="monitor was"):
        assert run("b_loss", 4) == ([1, 1, 0.5, 0.5], 2)


STOPPERS = [
    lambda patience: EarlyStopping(patience=patience - 1, restore_best_weights=True),
    lambda patience: callbacks.PatienceStopping(0, patience, 1, restore_best_weights=True),
]


def stopped(folder, *listed, **arguments):
    model = counter()
    history = count(model, [Scores(range(20)), *listed, Resume(folder, **arguments)], 20)
    return history["loss"], w(model)


@pytest.mark.parametrize("stopper", STOPPERS)
def test_more_patience_gives_the_run_that_would_have_had_it(stopper, tmp_path):
    assert stopped(tmp_path, stopper(2)) == ([0, -1], 1)
    with pytest.warns(UserWarning, match="goes on with other settings.*patience"):
        assert stopped(tmp_path, stopper(5)) == ([0, -1, -2, -3, -4], 1)
    assert stopped(tmp_path, stopper(5)) == ([0, -1, -2, -3, -4], 1)


@pytest.mark.parametrize("stopper", STOPPERS)
def test_less_patience_does_not_train_further(stopper, tmp_path):
    stopped(tmp_path, stopper(4))
    with pytest.raises(ValueError, match=r"patience was.*reopen=True"):
        stopped(tmp_path, stopper(2))


@pytest.mark.parametrize(("stopper", "epochs"), [*zip(STOPPERS, [5, 6], strict=True)])
def test_reopening_gives_the_patience_anew(stopper, epochs, tmp_path):
    assert len(stopped(tmp_path, stopper(3), reopen=True)[0]) == 3
    assert len(stopped(tmp_path, stopper(3), reopen=True)[0]) == epochs


def test_a_change_to_another_callback_does_not_reopen_the_run(tmp_path):
    stopped(tmp_path, STOPPERS[1](2), callbacks.ExponentialDecay(1.0))
    with pytest.raises(ValueError, match=r"decay_factor was 1\.0.*reopen=True"):
        stopped(tmp_path, STOPPERS[1](2), callbacks.ExponentialDecay(2.0))


@pytest.mark.parametrize("kept", [False, True])
def test_a_stop_by_the_users_callback(kept, tmp_path):
    class Limit(keras.callbacks.Callback):
        def __init__(self, most):
            super().__init__()
            self.most = most

        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = w(self.model) >= self.most

    if kept:
        Limit.get_state, Limit.set_state = lambda self: {}, lambda self, state: None
    stopped(tmp_path, Limit(2))
    assert stopped(tmp_path, Limit(3))[1] == (3 if kept else 2)
    assert stopped(tmp_path, Limit(4), reopen=True)[1] == 4


def test_an_argument_that_a_stopper_sets_itself_is_no_change(tmp_path):
    class Stop(keras.callbacks.Callback):
        def __init__(self, best=None, limit=None):
            super().__init__()
            self.best, self.limit = best, limit

        def on_train_begin(self, logs=None):
            self.limit = self.limit or 1

        def on_epoch_end(self, epoch, logs=None):
            self.best, self.model.stop_training = epoch, epoch >= self.limit

        def get_state(self):
            return {"best": self.best}

        def set_state(self, state):
            self.best = state["best"]

    assert [stopped(tmp_path, Stop(best))[1] for best in (None, None, 5)] == [2, 2, 2]


@pytest.mark.parametrize("changed", [{"loss": scaled_loss(1e3)}, {"loss_weights": [1e3]}])
def test_a_loss_with_other_arguments_starts_its_best_afresh(changed, tmp_path):
    for epochs, arguments in ((1, {}), (2, changed)):
        model, best = mlp(outputs=1), callbacks.SaveBest(tmp_path / "a.keras", "loss")
        model.compile(SGD(0.0), **{"loss": scaled_loss(0.01)} | arguments)
        model.fit(X, Y, 80, epochs, 0, [best, Resume(tmp_path)])
    assert best.best_epoch == 2


@pytest.mark.filterwarnings("error:The run in")
def test_a_second_fit_after_a_cut_is_no_change(tmp_path):
    model, plateau = counter(), callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
    for epochs in (2, 3):
        count(model, [Scores([1, 2, 0]), plateau, Resume(tmp_path)], epochs)
    assert w(model) == 2.5


def ensemble():
    model = kerasx.ensemble.Ensemble([counter(), counter()])
    model.compile(loss=downhill)
    return model


@pytest.mark.parametrize("method", ["fit", "fit_sequentially"])
def test_members_go_on_by_the_same_rules(method, tmp_path):
    def run(patiences, **arguments):
        def own(index):
            return [Scores(range(20)), callbacks.PatienceStopping(0, patiences[index], 1)]

        model = ensemble()
        getattr(model, method)(*ones(), 1, 9, 0, [own, Resume(tmp_path, **arguments)])
        return [w(member) for member in model.members]

    assert run([2, 3]) == [2, 3]
    with pytest.warns(UserWarning, match="initial_patience was 2 and is 4"):
        assert run([4, 3]) == [4, 3]
    assert run([4, 3]) == [4, 3]
    assert run([4, 3], reopen=True) == [8, 6]


def table(path):
    with open(path) as file:
        rows = list(csv.DictReader(file))
    return {name: [row[name] for row in rows] for name in rows[0]}


def test_a_csv_file_gets_the_columns_that_its_first_row_lacks(tmp_path):
    listed = [
        callbacks.Evaluate({"other": ones()}, every_epochs=2),
        callbacks.PolyakAveraging(log_raw=True),
        CSVLogger(tmp_path / "a.csv"),
    ]
    count(counter(), listed, 3, validate=True, validation_freq=2)
    found = table(tmp_path / "a.csv")
    assert found["other_loss"] == found["val_loss"] == ["NA", "-1.5", "NA"]
    assert (found["val_raw_loss"], found["epoch"]) == (["NA", "-2.0", "NA"], ["0", "1", "2"])


def test_a_csv_logger_of_the_users_keeps_its_own_column(tmp_path):
    class Timed(CSVLogger):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs | {"seconds": 1})

    count(
        counter(), [callbacks.Evaluate({"b": ones()}, every_epochs=2), Timed(tmp_path / "a.csv")], 2
    )
    assert [table(tmp_path / "a.csv")[n] for n in ("seconds", "b_loss")] == [
        ["1", "1"],
        ["NA", "-2.0"],
    ]


def test_a_table_of_another_kind_is_only_appended_to(tmp_path):
    (path := tmp_path / "a.csv").write_text("epoch;loss\n0;1\n")
    count(
        counter(),
        [callbacks.Evaluate({"b": ones()}, every_epochs=2), CSVLogger(path, append=True)],
        2,
    )
    assert path.read_text().splitlines()[:3] == ["epoch;loss", "0;1", "0,1.0,0.0"]


@pytest.mark.parametrize("after", [2, 5])
def test_appending_writes_each_row_once_and_keeps_those_of_other_runs(after, tmp_path):
    def run(*listed):
        count(
            counter(), [CSVLogger(path, append=True), Resume(tmp_path, every_epochs=3), *listed], 7
        )

    (path := tmp_path / "a.csv").write_text("epoch,z,loss\n4,1,9\n")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(Interrupt(after))
    path.write_text(path.read_text() + "6,1,1,1\n")
    run()
    found = table(path)
    ours = [i for i, z in enumerate(found["z"]) if z == "NA"]
    assert [(found["epoch"][i], float(found["loss"][i])) for i in ours] == [
        (str(e), -e) for e in range(7)
    ]
    assert (found["z"].count("1"), found["loss"][0]) == (2, "9")
    path.unlink()
    run()
    assert table(path)["epoch"] == list("0123456")


@pytest.mark.parametrize("append", [False, True])
def test_a_members_csv_file_is_whole(append, tmp_path):
    def run(*listed):
        own = [lambda index: CSVLogger(tmp_path / f"{index}.csv", append=append)]
        count(ensemble(), [*own, Resume(tmp_path, every_epochs=2), *listed], 5)

    with pytest.raises(KeyboardInterrupt):
        run(Interrupt(3))
    run()
    assert list(map(float, table(tmp_path / "1.csv")["loss"])) == [0, -1, -2, -3, -4]
