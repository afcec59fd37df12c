"""Draws what to train, as JSON, and makes the model, optimizer and callbacks from it."""

import keras
import numpy as np
from hypothesis import strategies as st
from keras import layers, ops

import kerasx
from tests.combined.script import SCORE, Setup
from tests.helpers import BACKEND, OLD_KERAS, regression, seeded, values

STEPS, BATCH, RATE = 3, 4, 0.05
X, Y = regression(STEPS * BATCH)
HELD_OUT = regression(BATCH, seed=1)
# The first value and the target of each `Probe`. The body may be frozen.
PROBES = {"head": (1.0, 4.0), "body": (-1.0, -3.0)}
AVERAGING = ("PolyakAveraging", "ExponentialMovingAverage", "StochasticWeightAveraging")


@keras.saving.register_keras_serializable("tests")
class Probe(layers.Layer):
    """A linear layer with one more weight, whose gradient is `weight - target` in any network."""

    def build(self, shape):
        first = keras.initializers.Constant(PROBES[self.name][0])
        self.level = self.add_weight(shape=(), initializer=first, name="level")
        self.kernel = self.add_weight(shape=(shape[-1], 2), initializer="zeros", name="kernel")

    def call(self, inputs):
        self.add_loss(0.5 * ops.square(self.level - PROBES[self.name][1]))
        return ops.matmul(inputs, self.kernel)

    def compute_output_shape(self, shape):
        return (*shape[:-1], 2)


def one(*options):
    return st.sampled_from(options)


def part(name, **arguments):
    """A class's name and its arguments. A tuple stands for a choice."""
    drawn = {k: one(*v) if isinstance(v, tuple) else st.just(v) for k, v in arguments.items()}
    return st.fixed_dictionaries(drawn).map(lambda chosen: [name, chosen])


EITHER = (False, True)
LEAVES = [
    part("SGD", momentum=(0.5, 0.5, 0.0)),
    part("Adam", beta_1=0.8, beta_2=0.9),
    part("RMSprop", rho=0.8),
]
WRAPPERS = [
    part("Lookahead", sync_period=(2, 4, 5), slow_step_size=(0.5, 0.25)),
    part("RateMultipliers", multipliers=({"head": 2.0}, {"head": 0.5, "head/kernel": 0.0})),
    part("LayerwiseDecay", decay=0.5, layers=["head", "kernel"]),
]
AVERAGED = part("Averaged", decay=(None, 0.75), warmup=False, start_step=(0, 4), every_steps=(1, 2))
SCALER = part("keras.LossScaleOptimizer", initial_scale=1024.0, dynamic_growth_steps=4)
AVERAGES = [
    part("PolyakAveraging", start_epoch=(0, 1, 3), log_raw=EITHER),
    part("ExponentialMovingAverage", decay=0.75, start_epoch=(0, 2), warmup=EITHER),
    part("StochasticWeightAveraging", start_epoch=(0, 1), every_steps=(None, 2, 4)),
]
PLATEAU = part("ReduceLROnPlateau", monitor=SCORE, factor=0.5, patience=0)
CALLBACKS = [
    part("ExponentialDecay", decay_factor=1.05),
    part("AnnealedLearningRate", anneal_start=4),
    part("LinearDecay", start_step=2, end_step=12, decay_factor=0.25),
    part("LinearDecayOverEpoch", start_epoch=2, end_epoch=5, decay_factor=0.25),
    part("OneOverEpoch", start_epoch=1, half_life=2),
    part("MonitorBasedLRAdjuster", monitor=SCORE, shrink_amt=0.75, low_trigger=0.5, grow_amt=1.1),
    part("Anneal", target="weight_decay", unit=("step", "epoch")),
    part(
        "PatienceStopping",
        prop_decrease=0.01,
        initial_patience=(4, 20),
        patience_increase=1.25,
        monitor=SCORE,
        restore_best_weights=EITHER,
    ),
    part("SaveBest", monitor=SCORE),
    part("Evaluate", every_epochs=(1, 2)),
    part("Snapshots", every_epochs=2),
    part("keras.EarlyStopping", monitor=SCORE, mode="min", patience=2, restore_best_weights=EITHER),
    part("keras.ModelCheckpoint", monitor=SCORE, mode="min", save_best_only=EITHER),
    part("keras.CSVLogger", append=EITHER),
]
FOR_MOMENTUM = [part("MomentumAdjustor", final_momentum=0.8, start_epoch=1, end_epoch=4)]
FOR_FLOAT_RATES = [
    part("keras.LearningRateScheduler"),
    part("keras.ReduceLROnPlateau", monitor=SCORE, mode="min", factor=0.5, patience=1),
]
SWAP = part("keras.SwapEMAWeights", swap_on_epoch=EITHER)


@st.composite
def recipes(draw):
    def sometimes(one_in):
        return draw(one(*range(one_in))) == one_in - 1

    resume = {"place": draw(one(0, 1, 9)), "every": draw(one(1, 2)), "always": sometimes(4)}
    leaf, schedule = draw(st.one_of(LEAVES)), draw(one(None, None, "keras", "kerasx"))
    leaf[1] |= {"weight_decay": 0.1} if sometimes(3) else {}
    leaf[1] |= {"gradient_accumulation_steps": 2} if sometimes(4) else {}
    wrappers = draw(st.lists(st.one_of(WRAPPERS), max_size=3))
    wrappers += [draw(SCALER)] if sometimes(5) else []

    choices = CALLBACKS + FOR_MOMENTUM * bool(leaf[1].get("momentum"))
    choices += FOR_FLOAT_RATES * (schedule is None)
    listed = draw(st.lists(st.one_of(choices), max_size=4, unique_by=lambda chosen: chosen[0]))
    if not sometimes(4):
        listed.append(draw(PLATEAU))
        listed[-1][1]["restore_best_weights"] = not sometimes(5)

    # Most pairs of averages are refused, so a second one is rare.
    for _ in range(1 + sometimes(12)):
        average = draw(one("callback", "wrapper", "use_ema", "callback", None))
        listed += [draw(st.one_of(AVERAGES))] if average == "callback" else []
        wrappers += [draw(AVERAGED)] if average == "wrapper" else []
        if average == "use_ema" and "use_ema" not in leaf[1]:
            leaf[1] |= {"use_ema": True, "ema_momentum": 0.75}
            listed += [] if sometimes(3) else [draw(SWAP)]

    features = ["adapted", "batch_norm", "seeded_dropout", "dropout", "frozen", "kerasx_model"]
    return {
        "model": [feature for feature in features if draw(st.booleans())],
        "optimizer": [*draw(st.permutations(wrappers)), leaf],
        "schedule": schedule,
        "callbacks": list(draw(st.permutations(listed))),
        # Old Keras shuffles arrays in a way that cannot be resumed.
        "data": draw(one("batches", "arrays", "arrays" if OLD_KERAS else "shuffled")),
        "validation_freq": draw(one(1, 2, None)),
        "steps_per_execution": 2 if BACKEND != "torch" and sometimes(4) else 1,
        "compiled": BACKEND != "torch" and sometimes(4),
        "resume": resume,
    }


def refusal(recipe):
    """The error that kerasx must give for a recipe. No other combination may be refused."""
    wrapped = any(name == "Averaged" for name, _ in recipe["optimizer"])
    use_ema = recipe["optimizer"][-1][1].get("use_ema")
    averages = sum(name in AVERAGING for name, _ in recipe["callbacks"])
    if wrapped and use_ema:
        return "use_ema, which is a second average"
    if averages and (wrapped or use_ema):
        return "The optimizer keeps an average too"
    return "Two callbacks average the same weights" if averages > 1 else None


def _class(name):
    if name.startswith("keras."):
        modules, name = (keras.callbacks, keras.optimizers), name.removeprefix("keras.")
    else:
        modules = (kerasx.callbacks, kerasx.ensemble, kerasx.optimizers, keras.optimizers)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


class Drawn(Setup):
    """The setup that a recipe describes."""

    def __init__(self, recipe):
        self.recipe, listed = recipe, dict(recipe["callbacks"])
        self.resume_place, self.resume_every = recipe["resume"]["place"], recipe["resume"]["every"]
        # Beside no kerasx callback the swap is Keras's own, with other bits and another order.
        if "keras.SwapEMAWeights" in listed and all(name.startswith("keras.") for name in listed):
            self.always_resumes = True
        self.shares_arrays = BACKEND == "jax" and "use_ema" in recipe["optimizer"][-1][1]
        self.restores_at_end = listed.get("PatienceStopping", {}).get("restore_best_weights")
        # Each fit ends with these averages as the weights, and begins the rest afresh.
        averaged = any(n == "Averaged" or a.get("use_ema") for n, a in recipe["optimizer"])
        counting = {"keras.EarlyStopping", "keras.ReduceLROnPlateau", "keras.ModelCheckpoint"}
        self.seamless = not (averaged or counting & set(listed) or recipe["data"] == "shuffled")

    def changes_nothing(self, event):
        new_stage = event[0] == "recompile" and self.restores_at_end
        return super().changes_nothing(event) and not new_stage

    def model(self):
        has = self.recipe["model"]
        stack = [layers.Normalization()] if "adapted" in has else []
        for layer in stack:
            layer.adapt(2 * X + np.float32(1))
        stack += [Probe(name="body")]
        stack += [layers.BatchNormalization(momentum=0.5)] if "batch_norm" in has else []
        stack += [layers.Dropout(0.25, seed=3)] if "seeded_dropout" in has else []
        stack += [layers.Dropout(0.25)] if "dropout" in has else []
        outputs = inputs = keras.Input((4,))
        for layer in [*stack, Probe(name="head")]:
            outputs = layer(outputs)
            layer.trainable = not ("frozen" in has and layer.name == "body")
        cls = kerasx.Model if "kerasx_model" in has else keras.Model
        return seeded(cls(inputs, outputs), 0)

    def compile(self, model, same_optimizer=False):
        compiled = self.recipe["compiled"]
        model.compile(
            model.optimizer if same_optimizer else self._optimizer(),
            "mse",
            run_eagerly=not compiled,
            jit_compile=compiled and BACKEND == "jax",
            steps_per_execution=self.recipe["steps_per_execution"],
        )

    def _optimizer(self):
        rate = {
            None: RATE,
            "keras": keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.95),
            "kerasx": kerasx.schedules.StepLR(RATE, 4, 0.75),
        }[self.recipe["schedule"]]
        optimizer = rate
        for name, arguments in reversed(self.recipe["optimizer"]):
            optimizer = _class(name)(optimizer, **arguments)
        return optimizer

    def callbacks(self, folder, first_epoch):
        (out := folder / "out").mkdir(exist_ok=True)
        beyond_json = {
            "Anneal": {"schedule": kerasx.schedules.StepLR(0.2, 2, 0.5)},
            "Evaluate": {"datasets": {"extra": HELD_OUT}},
            "SaveBest": {"filepath": out / "best.weights.h5"},
            "keras.CSVLogger": {"filename": out / f"from-{first_epoch}.csv"},
            "keras.LearningRateScheduler": {"schedule": lambda epoch: RATE / (1 + epoch % 3)},
            "keras.ModelCheckpoint": {
                "filepath": out / "stock.weights.h5",
                "save_weights_only": True,
            },
        }
        if not self.recipe["validation_freq"]:
            beyond_json["PolyakAveraging"] = {"log_raw": False}
        return [
            _class(name)(**arguments | beyond_json.get(name, {}))
            for name, arguments in self.recipe["callbacks"]
        ]

    def fit_arguments(self):
        data, frequency = self.recipe["data"], self.recipe["validation_freq"]
        arguments = {"x": X, "y": Y, "batch_size": BATCH, "shuffle": data == "shuffled"}
        if data == "batches":
            arguments = {"x": kerasx.data.batches((X, Y), BATCH)}
        validation = {"validation_data": HELD_OUT, "validation_freq": frequency}
        return arguments | (validation if frequency else {})

    def watch(self, model):
        return {name: values([model.get_layer(name).level])[0].item() for name in PROBES}
