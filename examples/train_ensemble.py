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
BAGGING = flags.DEFINE_bool(
    "bagging", None, "By default on with a shared start, to tell members apart."
)
SEQUENTIAL = flags.DEFINE_bool("sequential", False, "Trains one member after another.")
RATE = kerasx.flags.DEFINE_schedule("learning_rate", 0.05, "For each member.")
OPTIMIZER = kerasx.flags.DEFINE_optimizer("optimizer", "SGD(momentum=0.9)", "For each member.")
CALLBACKS = kerasx.flags.DEFINE_callbacks("callbacks", "", "For each member.")
flags.adopt_module_key_flags(common)


def main(argv: list[str]) -> None:
    job, data = common.Job("ensemble", argv), common.load_data()
    common.default(BATCH_SIZE, 128 if common.DATA_DIR.value else 32)
    common.default(BAGGING, SHARED_START.value)
    with job.scope():
        ensemble = kerasx.ensemble.Ensemble(
            lambda: common.classifier(data.train[0].shape[1]),
            MEMBERS.value,
            bagging=BAGGING.value,
            shared_start=SHARED_START.value,
            seed=common.SEED.value,
        )
        ensemble.compile(
            lambda: OPTIMIZER.value(learning_rate=RATE.value),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
    logger, *callbacks = job.start()
    fit = ensemble.fit_sequentially if SEQUENTIAL.value else ensemble.fit
    fit(
        kerasx.data.batches(data.train, BATCH_SIZE.value, common.SEED.value),
        validation_data=data.validation,
        validation_batch_size=512,
        epochs=EPOCHS.value,
        callbacks=[CALLBACKS.value, *callbacks, *([] if SEQUENTIAL.value else [logger])],
        verbose=common.VERBOSE.value,
    )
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
