"""Searches for a classifier's learning rate and weight decay, at the price of a few runs."""

import common
import keras
from absl import app, flags

import kerasx

RATES = flags.DEFINE_multi_float(
    "rate", [0.0005, 0.002, 0.008, 0.032], "A peak learning rate to try. Repeat it for more.", 0
)
DECAYS = flags.DEFINE_multi_float("weight_decay", [0.004, 0.1], "Likewise, a weight decay.", 0)
TRIALS = flags.DEFINE_integer("trials", None, "How many pairs to try. By default all.", 1)
OPTIMIZER = kerasx.flags.DEFINE_optimizer("optimizer", "AdamW", "The optimizer.")
EPOCHS = flags.DEFINE_integer("epochs", 16, "The length of a whole run.", 1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Over all replicas together.", 1)
flags.adopt_module_key_flags(common)


def main(argv: list[str]) -> None:
    job, data = common.Job("search", argv), common.load_data()
    job.write_flags()

    def build(rate: float, weight_decay: float) -> keras.Model:
        with job.scope():
            model = kerasx.Model.adopt(common.classifier(data.train[0].shape[1]))
            optimizer = OPTIMIZER.value(learning_rate=kerasx.schedules.WarmupDecay(rate))
            optimizer.weight_decay = weight_decay
            model.compile(
                optimizer,
                keras.losses.SparseCategoricalCrossentropy(from_logits=True),
                metrics=["accuracy"],
            )
        return model

    search = kerasx.tune(
        build,
        kerasx.data.batches(data.train, BATCH_SIZE.value),
        space={"rate": RATES.value, "weight_decay": DECAYS.value},
        trials=TRIALS.value,
        directory=common.RESUME_DIR.value or None,
        seed=common.SEED.value,
        validation_data=data.validation,
        validation_batch_size=512,
        epochs=EPOCHS.value,
        verbose="auto" if common.VERBOSE.value else 0,
    )
    if job.is_chief:
        search.model.save(job.folder / "model.keras")
        search.plot().figure.savefig(job.folder / "search.png", dpi=100, bbox_inches="tight")
    job.say(f"{search}\nresults are in {job.folder}")
    job.say(f"test accuracy: {search.model.evaluate(*data.test, 512, 0)[1]:.4f}")


if __name__ == "__main__":
    app.run(main)
