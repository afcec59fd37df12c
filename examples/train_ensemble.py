"""Trains an ensemble, and compares its members, their combination and their soup."""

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
    "All members in one step; one after another; or each with its own order of examples.",
)
RATE = kerasx.flags.DEFINE_schedule("learning_rate", 0.05, "For each member.")
OPTIMIZER = kerasx.flags.DEFINE_optimizer("optimizer", "SGD(momentum=0.9)", "For each member.")
CALLBACKS = kerasx.flags.DEFINE_callbacks("callbacks", "", "For each member.")
flags.adopt_module_key_flags(common)


def main(argv: list[str]) -> None:
    job, data = common.Job("ensemble", argv), common.load_data()
    common.default(BATCH_SIZE, 128 if common.DATA_DIR.value else 32)
    common.default(BAGGING, SHARED_START.value and WAY.value != "own_orders")

    def batches(offset: int = 0) -> object:
        return kerasx.data.batches(data.train, BATCH_SIZE.value, common.SEED.value + offset)

    def optimizer() -> keras.Optimizer:
        return OPTIMIZER.value(learning_rate=RATE.value)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    with job.scope():
        members = [common.classifier(data.train[0].shape[1]) for _ in range(MEMBERS.value)]
        if SHARED_START.value and SHARED_EPOCHS.value:
            first = kerasx.Model.adopt(members[0])
            first.compile(optimizer, loss)
            first.fit(batches(MEMBERS.value), epochs=SHARED_EPOCHS.value, verbose=0)
        ensemble = kerasx.ensemble.Ensemble(
            members, bagging=BAGGING.value, shared_start=SHARED_START.value, seed=common.SEED.value
        )
        ensemble.compile(optimizer, loss, metrics=["accuracy"])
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
            ensemble.fit_member(index, batches(index), **arguments)
    else:
        fit = ensemble.fit if WAY.value == "joint" else ensemble.fit_sequentially
        fit(batches(), **arguments)
    if job.is_chief:
        ensemble.save(job.folder / "ensemble.keras")
    job.say(f"results are in {job.folder}")
    x, y = data.test

    def accuracy(logits: np.ndarray) -> str:
        return f"{np.mean(logits.argmax(axis=-1) == y):.4f}"

    each = ensemble.predict_members(x, batch_size=512, verbose=0)
    table = {f"member {index}": accuracy(logits) for index, logits in enumerate(each)}
    table["mean member"] = accuracy(each)
    table["ensemble"] = accuracy(ensemble.predict(x, batch_size=512, verbose=0))
    if SHARED_START.value:
        soups = {
            "soup": ensemble.uniform_soup(),
            "greedy soup": ensemble.greedy_soup(data.validation),
        }
        table |= {
            name: accuracy(keras.ops.convert_to_numpy(soup(x))) for name, soup in soups.items()
        }
    for row in (table, table.values()):
        job.say(
            "  ".join(f"{cell:>{max(len(name), 6)}}" for name, cell in zip(table, row, strict=True))
        )


if __name__ == "__main__":
    app.run(main)
