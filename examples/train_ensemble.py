"""Trains an ensemble, scores it and its soups, and merges fine-tunes on two tasks.

For the merges, one copy of a base model is fine-tuned on each half of the classes. If the base is
already good, as on the default digits, merging may not beat it.
"""

import common
import keras
import numpy as np
from absl import app, flags

import kerasx

MEMBERS = flags.DEFINE_integer("members", 5, "How many.", 1)
EPOCHS = flags.DEFINE_integer("epochs", 10, "How long to train.", 1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", None, "By default 128 with --data_dir, else 32.", 1)
SHARED_START = flags.DEFINE_bool(
    "shared_start", True, "Starts all from one point, as a soup needs."
)
SHARED_EPOCHS = flags.DEFINE_integer("shared_epochs", 2, "How long that point is trained first.", 0)
BAGGING = flags.DEFINE_bool("bagging", None, "By default on if nothing else tells members apart.")
WAY = flags.DEFINE_enum(
    "way",
    "joint",
    ["joint", "sequential", "own_orders"],
    "All members in one step; one after another; or singly, and always with --own_order.",
)
OWN_ORDER = flags.DEFINE_bool("own_order", True, "Gives each member its own order of examples.")
MERGE = flags.DEFINE_bool("merge", True, "Also merges two fine-tunes on different classes.")
RATE = kerasx.flags.DEFINE_schedule("learning_rate", 0.05, "For each member.")
OPTIMIZER = kerasx.flags.DEFINE_optimizer("optimizer", "SGD(momentum=0.9)", "For each member.")
CALLBACKS = kerasx.flags.DEFINE_callbacks("callbacks", "", "For each member.")
flags.adopt_module_key_flags(common)

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
QUIET = {"batch_size": 512, "verbose": 0}


def main(argv: list[str]) -> None:
    job, data = common.Job("ensemble", argv), common.load_data()
    common.default(BATCH_SIZE, 128 if common.DATA_DIR.value else 32)
    own_order = OWN_ORDER.value or WAY.value == "own_orders"
    common.default(BAGGING, SHARED_START.value and not own_order)

    def batches(offset: int = 0) -> object:
        return kerasx.data.batches(data.train, BATCH_SIZE.value, common.SEED.value + offset)

    def optimizer() -> keras.Optimizer:
        return OPTIMIZER.value(learning_rate=RATE.value)

    with job.scope():
        members = [common.classifier(data.train[0].shape[1]) for _ in range(MEMBERS.value)]
        if SHARED_START.value and SHARED_EPOCHS.value:
            first = kerasx.Model.adopt(members[0])
            first.compile(optimizer, LOSS)
            first.fit(batches(MEMBERS.value), epochs=SHARED_EPOCHS.value, verbose=0)
        ensemble = kerasx.ensemble.Ensemble(
            members,
            bagging=BAGGING.value,
            shared_start=SHARED_START.value,
            seed=common.SEED.value,
            own_order=own_order,
        )
        ensemble.compile(optimizer, LOSS, metrics=["accuracy"])
    logger, *resume = job.start()
    arguments = {
        "validation_data": data.validation,
        "validation_batch_size": 512,
        "epochs": EPOCHS.value,
        "callbacks": [CALLBACKS.value, *resume, *([logger] if WAY.value == "joint" else [])],
        "verbose": common.VERBOSE.value,
    }
    if WAY.value == "own_orders":
        for index in range(MEMBERS.value):
            ensemble.fit_member(index, batches(), **arguments)
    else:
        fit = ensemble.fit if WAY.value == "joint" else ensemble.fit_sequentially
        fit(batches(), **arguments)
    job.say(f"results are in {job.folder}")
    x, y = data.test
    each = ensemble.predict_members(x, **QUIET)
    table = {f"member {index}": scores(logits, y) for index, logits in enumerate(each)}
    table["mean member"] = np.mean(list(table.values()), axis=0)
    table["ensemble"] = scores(ensemble.predict(x, **QUIET), y)
    temperature = ensemble.calibrate(data.validation, batch_size=512)
    table[f"ensemble at temperature {temperature:.2f}"] = scores(ensemble.predict(x, **QUIET), y)
    if job.is_chief:
        ensemble.save(job.folder / "ensemble.keras")
    if SHARED_START.value:
        table["soup"] = scores(called(ensemble.uniform_soup(), x), y)
        table["greedy soup"] = scores(called(ensemble.greedy_soup(data.validation), x), y)
    show(job, ["accuracy", "log loss", "calibration error"], table)
    if MERGE.value:
        merge_two_tasks(job, data)


def merge_two_tasks(job: common.Job, data: common.Data) -> None:
    """Tunes a weak base on the classes 0 to 4 and on 5 to 9, and merges the two results."""

    def trained(rows: np.ndarray, start: keras.Model | None = None) -> keras.Model:
        with job.scope():
            model = kerasx.Model.adopt(common.classifier(x.shape[1]))
            model.compile(keras.optimizers.SGD(0.01, momentum=0.9), LOSS)
        if start is not None:
            model.set_weights(start.get_weights())
        model.fit(kerasx.data.batches((x[rows], y[rows]), BATCH_SIZE.value, 0), epochs=5, verbose=0)
        return model

    keras.utils.set_random_seed(common.SEED.value)
    x, y = data.train
    base = trained(np.arange(len(x))[:1000])
    tuned = [trained(y < 5, base), trained(y >= 5, base)]
    models = {"base": base, "tuned on 0 to 4": tuned[0], "tuned on 5 to 9": tuned[1]}
    merge = kerasx.ensemble.merge_models
    models["mean"] = merge(tuned)
    models["task arithmetic"] = merge(tuned, "task_arithmetic", base=base)
    models["ties"] = merge(tuned, "ties", base=base)
    models["slerp"] = merge(tuned, "slerp", base=base)
    x, y = data.test
    right = {name: called(model, x).argmax(axis=-1) == y for name, model in models.items()}
    table = {name: [r[y < 5].mean(), r[y >= 5].mean(), r.mean()] for name, r in right.items()}
    show(job, ["classes 0 to 4", "classes 5 to 9", "all classes"], table)


def called(model: keras.Model, x: np.ndarray) -> np.ndarray:
    return keras.ops.convert_to_numpy(model(x))


def scores(logits: np.ndarray, y: np.ndarray) -> list[float]:
    error = kerasx.metrics.ExpectedCalibrationError(from_logits=True)
    return [np.mean(logits.argmax(axis=-1) == y), float(LOSS(y, logits)), float(error(y, logits))]


def show(job: common.Job, columns: list[str], table: dict[str, list[float]]) -> None:
    job.say(f"\n{'':30}" + "".join(f"{column:>19}" for column in columns))
    for name, row in table.items():
        job.say(f"{name:30}" + "".join(f"{cell:19.4f}" for cell in row))


if __name__ == "__main__":
    app.run(main)
