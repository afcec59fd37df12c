"""Every exported callback, optimizer and wrapper, against every event. A new export is found."""

import inspect
from pathlib import Path

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks, ensemble, gan, optimizers
from kerasx.optimizers.wrapper import Wrapper
from tests.combined.script import SCORE, Script, Setup, assert_equals_unbroken, eager, unbroken
from tests.helpers import BACKEND, assert_same_weights, regression, seeded, values
from tests.test_public import ARGUMENTS, public

X, _ = regression(6)
EXPORTS = [
    value
    for package in (callbacks, gan, ensemble, optimizers)
    for value in public(package).values()
    if inspect.isclass(value) and issubclass(value, keras.callbacks.Callback | keras.Optimizer)
]
# Where the general arguments would not act within a few epochs, or not fit these models.
CHANGES = {
    callbacks.AnnealedLearningRate: {"optimizer": None},
    callbacks.MomentumAdjustor: {"start_epoch": 3, "end_epoch": 4},
    callbacks.PatienceStopping: {
        "initial_patience": 9,
        "prop_decrease": 0.01,
        "restore_best_weights": True,
    },
    callbacks.PolyakAveraging: {"start_epoch": 0, "filepath": None},
    callbacks.PostHocAveraging: {"every_epochs": 1},  # Or the end of a first fit adds a snapshot.
    callbacks.ReduceLROnPlateau: {"patience": 0, "threshold": 100.0, "cooldown": 1},
    callbacks.Resume: {"every_steps": 1},
    callbacks.SaveBest: {"filepath": "best.weights.h5"},
    callbacks.StochasticWeightAveraging: {"start_epoch": 0, "every_steps": 3},
    callbacks.Unfreeze: {"stages": {2: "head"}},
    optimizers.LARS: {"momentum": 1e-9},  # It holds the rate, and so outlasts a cut.
    optimizers.LayerwiseDecay: {"layers": ["body", "head"]},
    optimizers.Lookahead: {"sync_period": 5},
    optimizers.SOAP: {"max_side": 2},  # Rounding would decide a part of the longer axis's basis.
}
TRAIN = ["train"]
EVENTS = {
    "resume": ["interrupt", "on_epoch_begin"],
    "resume_in_mid_epoch": ["interrupt", "on_train_batch_end"],
    "recompile": ["recompile", "twin"],
    "second_fit": ["second_fit"],
    "save_and_load": ["save_and_load", "keras"],
    "pickle": ["pickle"],
}
each_export = pytest.mark.parametrize("cls", EXPORTS, ids=lambda cls: cls.__name__)


def make(cls, folder=None, **given):
    arguments = ARGUMENTS.get(cls, dict)() | CHANGES.get(cls, {}) | given
    for name in {"filepath", "directory"} & set(arguments):
        arguments[name] = arguments[name] and folder / Path(arguments[name])
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        pytest.fail(
            f"{cls.__name__} is exported, but cannot be made: {error}. Give it arguments in "
            "ARGUMENTS of tests/test_public.py and, if these tests need others, in CHANGES of "
            "tests/combined/test_contract.py."
        )
    return cls(**arguments)


def network(outputs, seed):
    inputs = keras.Input((4,))
    hidden = keras.layers.Dense(2, "tanh", use_bias=False, name="body")(inputs)
    head = keras.layers.Dense(outputs, use_bias=False, name="head")
    return seeded(keras.Model(inputs, head(hidden)), seed)


class Alone(Setup):
    """One callback, optimizer or wrapper, on a GAN if it needs one."""

    momentum, saves_each_step = 0.5, True

    def __init__(self, cls, compiled=True):
        self.cls, self.compiled = cls, compiled
        self.is_gan = cls.__module__.startswith("kerasx.gan")
        self.is_optimizer = issubclass(cls, keras.Optimizer)
        # Such a wrapper changes the weights as each fit ends, so two fits are not one.
        self.seamless = not issubclass(cls, Wrapper) or (
            cls.finalize_variable_values is Wrapper.finalize_variable_values
        )

    def model(self):
        if self.is_gan:
            return kerasx.gan.AlternatingGAN(network(4, 0), network(1, 1), 4, seed=0)
        return network(4, 0)

    def compile(self, model, same_optimizer=False):
        decay = 0.1 if self.cls is optimizers.DecayMultipliers else None
        sgd = [keras.optimizers.SGD(0.1, self.momentum, weight_decay=decay) for _ in range(2)]
        inner = {"optimizer": sgd[0]} if issubclass(self.cls, Wrapper) else {}
        optimizer = make(self.cls, **inner) if self.is_optimizer else sgd[0]
        model.compile(
            optimizer,
            sgd[1] if self.is_gan else "mse",
            run_eagerly=not self.compiled,
            jit_compile=self.compiled and BACKEND == "jax",
        )

    def callbacks(self, folder, first_epoch, **given):
        if self.is_optimizer:
            return []
        monitor = {"monitor": SCORE, "mode": "min"}
        monitors = set(monitor) <= set(inspect.signature(self.cls).parameters)
        inside = folder if self.cls is callbacks.Resume else folder / "out"
        return [make(self.cls, inside, **given, **monitor if monitors else {})]

    def fit_arguments(self):
        data = {"x": X} if self.is_gan else {"x": X, "y": X}
        if "log_raw" in ARGUMENTS.get(self.cls, dict)() or self.cls is callbacks.EvaluateAverage:
            data["validation_data"] = (X, X)
        return data | {"batch_size": 3, "shuffle": False}


class Rewound(Alone):
    """With a plateau that goes back to the best weights, and cuts the rate to next to nothing."""

    momentum = 1e-9  # Velocity outlasts a cut, but some callbacks need one to exist.

    def compile(self, model, same_optimizer=False):
        super().compile(model)
        self.trail = []

    def callbacks(self, folder, first_epoch):
        plateau = callbacks.ReduceLROnPlateau(SCORE, 1e-9, 0, restore_best_weights=True)
        floor = {"min_lr": 0} if "min_lr" in inspect.signature(self.cls).parameters else {}
        return [*super().callbacks(folder, first_epoch, **floor), plateau]

    def watch(self, model):
        self.trail.append(values(w for w in model.weights if w.name == "kernel"))
        return {}


def run_and_compare(setup, events, folder):
    script = Script(setup, events, folder / "broken")
    assert_equals_unbroken(script, events, folder / "unbroken")
    assert sorted(script.happened) == sorted(event for event in events if event != TRAIN)
    return script


def test_exports_are_found_and_one_without_arguments_is_told_where_they_go():
    class Newcomer(callbacks.Callback):
        def __init__(self, needed):
            super().__init__()

    assert {callbacks.Resume, gan.SampleGrid, ensemble.Snapshots, optimizers.Averaged} < {*EXPORTS}
    with pytest.raises(pytest.fail.Exception, match=r"Newcomer .*'needed'.* tests/test_public\.py"):
        make(Newcomer)


@each_export
def test_all_events_in_one_compiled_run_change_nothing(cls, tmp_path):
    events = [TRAIN, TRAIN, EVENTS["resume_in_mid_epoch"], EVENTS["recompile"], TRAIN]
    events += [EVENTS["save_and_load"], EVENTS["pickle"], EVENTS["second_fit"], TRAIN]
    script = run_and_compare(Alone(cls), events, tmp_path)
    if BACKEND != "torch":  # A value that tracing froze would be the same in both of those runs.
        setup = Alone(cls, compiled=False)
        with eager(True):
            uncompiled = Script(setup, unbroken(setup, events), tmp_path / "eager")
        assert_same_weights(script.model, uncompiled.model, 1e-4)


@pytest.mark.compiled("PolyakAveraging-resume", "ReduceLROnPlateau-second_fit", "Lookahead-pickle")
@pytest.mark.parametrize("event", EVENTS)
@each_export
def test_each_event_alone_changes_nothing(cls, event, tmp_path):
    events = [TRAIN, TRAIN, TRAIN] if "resume" in event else [TRAIN, TRAIN]
    run_and_compare(Alone(cls), [*events, EVENTS[event], TRAIN], tmp_path)


# Those that keep weights of their own, or act on a divergence themselves.
@pytest.mark.compiled(
    *("PolyakAveraging-diverged", "ExponentialMovingAverage-worse", "Rollback-diverged"),
    *("TerminateOnNonFinite-diverged", "Averaged-diverged", "Lookahead-worse", "Prodigy-diverged"),
)
@pytest.mark.parametrize("how", ["diverged", "worse"])
@each_export
def test_nothing_pulls_the_weights_away_from_a_rewind(cls, how, tmp_path):
    setup, events = Rewound(cls), [TRAIN, ["rewind", how], TRAIN]
    if cls in (callbacks.TerminateOnNonFinite, callbacks.Diagnose) and how == "diverged":
        with pytest.raises(FloatingPointError, match="epoch 2"):
            Script(setup, events, tmp_path / "run")
        return
    Script(setup, events, tmp_path / "run")
    best, bad, *later = setup.trail
    # Rollback has undone the divergence before the plateau sees it.
    assert np.allclose(best[0], bad[0]) == (cls is callbacks.Rollback and how == "diverged")
    assert len(later) == 2
    for weights in later:
        assert_same_weights(weights, best, 1e-6)
