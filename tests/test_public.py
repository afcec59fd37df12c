"""What holds for every public name. `python -m tests.test_public` records their signatures."""

import inspect
import json
import re
import subprocess
import sys
import types
from pathlib import Path

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks, ensemble, gan, metrics, optimizers, schedules
from tests.helpers import mlp

RECORD = Path(__file__).parent / "reference" / "public_api.txt"
BASES = (callbacks.Callback, schedules.Schedule)
DATA = np.ones((2, 4), "float32")


def public(module=kerasx):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_module = isinstance(value, types.ModuleType)
        found |= public(value) if is_module else {f"{module.__name__}.{name}": value}
    return found


def signature(function):
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return re.sub(r"<\S+ object at \w+>", "...", str(inspect.Signature(parameters)))


def signatures():
    """Each public function and class, with the methods that kerasx gives it, less its base's."""
    for name, value in public().items():
        if not inspect.isclass(value):
            yield name + (signature(value) if callable(value) else f" = {value!r}")
            continue
        yield name + signature(value.__init__)
        ours = [cls for cls in value.__mro__ if cls.__module__.startswith("kerasx.")]
        stock = next(cls for cls in value.__mro__[1:] if cls in BASES or cls not in ours)
        for member in sorted({m for cls in ours for m in vars(cls) if not m.startswith("_")}):
            found = inspect.getattr_static(value, member)
            if member == "compile" or not hasattr(stock, member):
                if isinstance(found, property):
                    yield f"{name}.{member}"
                elif inspect.isroutine(found) and not member.endswith("_config"):
                    yield f"{name}.{member}{signature(getattr(value, member))}"


def sgd(**settings):
    return keras.optimizers.SGD(0.25, name="inner", **settings)


# Arguments for each class, with numbers that are not the defaults. Schedules have their own table.
ARGUMENTS = {
    kerasx.Model: lambda: {"inputs": (model := mlp()).inputs, "outputs": model.outputs},
    kerasx.Phase: lambda: {"networks": ("a", "b"), "every_batches": 2, "end_batch": 9},
    kerasx.Trainer: lambda: {"networks": {"a": mlp(), "b": [mlp(), mlp()]}, "seed": 3},
    callbacks.Anneal: lambda: {"target": "weight_decay", "schedule": schedules.StepLR(0.1, 3)},
    callbacks.AnnealedLearningRate: lambda: {"anneal_start": 3, "optimizer": "generator"},
    callbacks.Callback: dict,
    callbacks.Diagnose: lambda: {"max_events": 3},
    callbacks.EvaluateAverage: dict,
    callbacks.Evaluate: lambda: {
        "datasets": {"test": (DATA, DATA)},
        "batch_size": 2,
        "every_epochs": 2,
    },
    callbacks.ExponentialDecay: lambda: {"decay_factor": 1.1, "min_lr": 0.01},
    callbacks.ExponentialMovingAverage: lambda: {"decay": 0.5, "start_epoch": 1, "warmup": True},
    callbacks.LinearDecay: lambda: {"start_step": 1, "end_step": 3, "decay_factor": 0.5},
    callbacks.LinearDecayOverEpoch: lambda: {"start_epoch": 1, "end_epoch": 3, "decay_factor": 0.5},
    callbacks.LogSteps: lambda: {"every_steps": 2},
    callbacks.MomentumAdjustor: lambda: {"final_momentum": 0.9, "start_epoch": 1, "end_epoch": 3},
    callbacks.MonitorBasedLRAdjuster: lambda: {"shrink_amt": 0.5, "grow_amt": 2, "max_lr": 3},
    callbacks.OneOverEpoch: lambda: {"start_epoch": 2, "half_life": 5, "min_lr": 0.1},
    callbacks.PatienceStopping: lambda: {
        "prop_decrease": 0.1,
        "initial_patience": 3,
        "mode": "max",
    },
    callbacks.PolyakAveraging: lambda: {
        "start_epoch": 2,
        "filepath": Path("a.keras"),
        "save_every_epochs": 2,
    },
    callbacks.PostHocAveraging: lambda: {
        "directory": "averages",
        "widths": (0.1,),
        "every_epochs": 2,
    },
    callbacks.ReduceLROnPlateau: lambda: {"factor": 0.5, "cooldown": 2, "threshold_mode": "abs"},
    callbacks.Resume: lambda: {"directory": "run", "every_epochs": 2, "keep": 5},
    callbacks.Rollback: lambda: {"every_steps": 2, "spike": 1e6, "factor": 0.5},
    callbacks.SaveBest: lambda: {"filepath": "best.keras", "mode": "max"},
    callbacks.StochasticWeightAveraging: lambda: {
        "start_epoch": 1,
        "every_steps": 7,
        "log_raw": True,
    },
    callbacks.TerminateOnNonFinite: dict,
    callbacks.TimeLimit: lambda: {"seconds": 1e6, "across_restarts": True},
    callbacks.Unfreeze: lambda: {"stages": {2: "hidden"}, "batch_norm": False},
    ensemble.Ensemble: lambda: {
        "members": [mlp(), mlp()],
        "combine": "vote",
        "seed": 3,
        "own_order": True,
        "folds": 2,
        "head_kinds": "labels",
    },
    ensemble.Stacking: lambda: {"use_bias": False},
    metrics.ExpectedCalibrationError: lambda: {"bins": 7, "from_logits": True, "multi_label": True},
    ensemble.Snapshots: lambda: {"every_epochs": 2, "keep": 3},
    gan.AlternatingGAN: lambda: {
        "generator": mlp(outputs=4),
        "discriminator": mlp(outputs=1),
        "latent_dim": 4,
        "discriminator_steps": 2,
        "noise": "uniform",
    },
    gan.DiffAugment: lambda: {"policy": ["cutout"], "probability": 0.5, "target": 0.6},
    gan.FrechetScore: lambda: {"data": DATA, "count": 5, "every_epochs": 2},
    gan.KernelScore: lambda: {"data": DATA, "count": 5, "every_epochs": 2},
    gan.ParzenScore: lambda: {"data": DATA, "sigma": 0.2, "count": 5},
    gan.PrecisionRecallScore: lambda: {"data": DATA, "count": 5, "k": 1},
    gan.SampleGrid: lambda: {"directory": "grids", "count": 4, "value_range": (0, 1)},
    optimizers.AdaBelief: lambda: {"learning_rate": 0.25, "beta_2": 0.5, "epsilon_root": 0.125},
    optimizers.AdaptiveClipping: lambda: {"optimizer": sgd(), "clipping": 0.5, "min_norm": 0.25},
    optimizers.Cautious: lambda: {"optimizer": sgd()},
    optimizers.DecayMultipliers: lambda: {
        "optimizer": sgd(weight_decay=0.5),
        "multipliers": {"head": 0.5},
    },
    optimizers.GradientTreatment: lambda: {"optimizer": sgd()},
    optimizers.LARS: lambda: {"learning_rate": 0.25, "nesterov": True, "weight_decay": 0.5},
    optimizers.LazyAdam: lambda: {"learning_rate": 0.25, "beta_1": 0.5, "tables": ["head"]},
    optimizers.Muon: lambda: {"learning_rate": 0.25, "momentum": 0.5, "beta_2": 0.875},
    optimizers.NovoGrad: lambda: {"learning_rate": 0.25, "beta_2": 0.5, "clipnorm": 0.5},
    optimizers.PercentileClipping: lambda: {"optimizer": sgd(), "percentile": 50, "window": 3},
    optimizers.Prodigy: lambda: {
        "learning_rate": 0.25,
        "beta_3": 0.5,
        "d0": 0.01,
        "growth_rate": 2,
    },
    optimizers.RAdam: lambda: {"learning_rate": 0.25, "beta_2": 0.875, "threshold": 4.5},
    optimizers.SAM: lambda: {"optimizer": sgd(), "rho": 0.5, "adaptive": True},
    optimizers.SOAP: lambda: {"learning_rate": 0.25, "precondition_every": 3, "max_side": 8},
    optimizers.SkipNonFinite: lambda: {"optimizer": sgd()},
    optimizers.Yogi: lambda: {"learning_rate": 0.25, "initial_accumulator_value": 0.5},
    optimizers.Averaged: lambda: {"optimizer": sgd(), "decay": 0.5, "every_steps": 2},
    optimizers.LayerwiseDecay: lambda: {"optimizer": sgd(), "decay": 0.5, "layers": ["a", "b"]},
    optimizers.Lookahead: lambda: {"optimizer": sgd(), "sync_period": 2, "slow_step_size": 0.3},
    optimizers.RateMultipliers: lambda: {"optimizer": sgd(), "multipliers": {"head": 0.5}},
}
each_class = pytest.mark.parametrize("cls", ARGUMENTS, ids=lambda cls: cls.__name__)


def test_every_class_has_arguments_here():
    classes = {v for name, v in public().items() if inspect.isclass(v) and "schedules" not in name}
    assert classes == set(ARGUMENTS)


def test_names_and_signatures_are_as_recorded():
    """Released programs rely on each recorded line: one may gain arguments, and never lose any."""
    assert list(signatures()) == RECORD.read_text().splitlines()


def test_everything_is_documented_and_registered_by_its_own_name():
    for name, value in public().items():
        assert inspect.getdoc(value), name
        if inspect.isclass(value):
            assert keras.saving.get_registered_name(value) == f"kerasx>{value.__name__}"


@each_class
def test_config_survives_json(cls):
    def described(thing):
        text = json.dumps(keras.saving.serialize_keras_object(thing))
        return re.sub(r'"shared_object_id": \d+|keras_tensor_?\d*', "", text)

    arguments = ARGUMENTS[cls]()
    made = cls(**arguments)
    stored = json.loads(json.dumps(keras.saving.serialize_keras_object(made)))
    copy = keras.saving.deserialize_keras_object(stored)
    assert type(copy) is type(made)
    assert described(copy) == described(made)
    for name, value in arguments.items():
        if isinstance(value, int | float | str):
            assert copy.get_config()[name] == value


@each_class
def test_each_bad_argument_is_named(cls):
    for name, value in ARGUMENTS[cls]().items():
        if isinstance(value, int | float | str):
            for bad in (float("nan"), -1, object()):
                with pytest.raises(ValueError, match=f"`{name}` must be"):
                    cls(**ARGUMENTS[cls]() | {name: bad})


def test_importing_gives_everything_and_defines_no_flags():
    script = (
        "import sys, keras, absl.flags\n"
        "flags, modules = set(absl.flags.FLAGS), set(sys.modules)\n"
        "import kerasx\n"
        "kerasx.gan.losses, kerasx.flags.parse_schedule\n"
        "new = {name.split('.')[0] for name in set(sys.modules) - modules}\n"
        "print(set(absl.flags.FLAGS) - flags or '', new & {'matplotlib', 'tensorflow'} or '')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not done.stdout.strip()


if __name__ == "__main__":
    RECORD.write_text("\n".join(signatures()) + "\n")
