"""Fine-tunes a pretrained text encoder in stages: a new head, then LoRA from the top down.

By default it teaches all-MiniLM-L6-v2, from Hugging Face, four topics of Debian's package
`fortunes`. The head trains alone for two epochs. Then the adapters of the upper half of the blocks
join, and then all adapters. You can stop it at any time, and run it again to resume.

It writes the adapters and the head to `--output_dir`, for keras-hub's `load_lora_weights` and
`load_task_weights`. It needs
`pip install keras==3.15.1 keras-hub==0.32.0 huggingface_hub safetensors`.
"""

import csv
import logging
import os
from pathlib import Path

import common
import keras
import numpy as np
from absl import app, flags

import kerasx

PRESET = flags.DEFINE_string(
    "preset", "hf://sentence-transformers/all-MiniLM-L6-v2", "A keras-hub preset, or its folder."
)
TEXTS = flags.DEFINE_string(
    "texts", None, "A CSV file with the columns text and label. By default Debian's fortunes."
)
FORTUNES_DIR = flags.DEFINE_string("fortunes_dir", "/usr/share/games/fortunes", "Where those are.")
TOPICS = flags.DEFINE_list("topics", "computers,law,politics,science", "Their files: the classes.")
EXAMPLES = flags.DEFINE_integer("examples", 200, "The most examples to take of each class.", 5)
LENGTH = flags.DEFINE_integer("sequence_length", 48, "Texts are cut to so many tokens.", 3)
RANK = flags.DEFINE_integer("rank", 4, "That of the LoRA adapters.", 1)
EPOCHS = flags.DEFINE_integer("epochs", 6, "Over all three stages.", 1)
STAGE_EPOCHS = flags.DEFINE_integer("stage_epochs", 2, "The length of the first two stages.", 1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 16, "Over all replicas together.", 1)
RATE = kerasx.flags.DEFINE_schedule("learning_rate", "0.003", "That of the head.")
DECAY = flags.DEFINE_float("decay", 0.8, "The ratio of a block's rate to the next one's.", 0.01, 1)
flags.adopt_module_key_flags(common)


def read_texts() -> list[tuple[str, str]]:
    if TEXTS.value:
        try:
            with open(os.path.expanduser(TEXTS.value), encoding="utf-8-sig", newline="") as file:
                return [(row["text"], row["label"]) for row in csv.DictReader(file, restval="")]
        except (KeyError, OSError, UnicodeError, csv.Error) as error:
            rule = "--texts must be a UTF-8 CSV file with the columns text and label"
            raise app.UsageError(f"{rule}: {error!r}") from error
    rows = []
    for topic in TOPICS.value:
        if not (path := Path(FORTUNES_DIR.value, topic).expanduser()).is_file():
            raise app.UsageError(f"There is no {path}. Install Debian's fortunes, or pass --texts.")
        sayings = path.read_text(encoding="utf-8", errors="replace").split("\n%\n")
        rows += [(" ".join(saying.split()), topic) for saying in sayings if saying.strip()]
    return rows


def load_texts() -> tuple[common.Pair, common.Pair, int]:
    """The training and validation data, and the number of classes."""
    rows = read_texts()
    texts = np.array([text for text, _ in rows], object)
    names, labels = np.unique([label for _, label in rows], return_inverse=True)
    order = np.random.RandomState(0).permutation(len(rows))
    classes = [order[labels[order] == label][: EXAMPLES.value] for label in range(len(names))]
    if len(classes) < 2 or min(map(len, classes)) < 5:
        raise app.UsageError("The texts must have two labels or more, and five examples of each.")
    train = np.concatenate([rows[len(rows) // 5 :] for rows in classes])
    held_out = np.concatenate([rows[: len(rows) // 5] for rows in classes])
    return (texts[train], labels[train]), (texts[held_out], labels[held_out]), len(names)


def make_task(classes: int) -> keras.Model:
    import keras_hub

    for client in ("httpx", "httpx2"):  # They would log each request for a preset's files.
        logging.getLogger(client).setLevel(logging.WARNING)
    task = keras_hub.models.TextClassifier.from_preset(PRESET.value, num_classes=classes)
    task.preprocessor.sequence_length = LENGTH.value
    task.backbone.enable_lora(RANK.value)
    # `enable_lora` leaves biases trainable, and on TensorFlow `backbone.trainable` misses them.
    for weight in task.backbone.weights:
        weight.trainable = False
    adamw = keras.optimizers.AdamW(RATE.value, weight_decay=0.01)
    task.compile(
        kerasx.optimizers.LayerwiseDecay(adamw, DECAY.value, group_by="block"),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return task


def make_stages(task: keras.Model) -> dict[int, list[str]]:
    """The adapters of the upper half of the blocks, and then those of the lower half."""
    adapters = [
        f"{layer.name}/.*/lora_.*"
        for layer in task.backbone.layers
        if any(weight.name.startswith("lora_") for weight in layer.weights)
    ]
    if len(adapters) < 2:
        raise app.UsageError(f"--preset must have two blocks or more with LoRA: {PRESET.value}")
    half = len(adapters) // 2
    return {STAGE_EPOCHS.value: adapters[half:], 2 * STAGE_EPOCHS.value: adapters[:half]}


class Sizes(keras.callbacks.Callback):
    """Notes how many bytes each save has added to the folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.added = folder, []
        self.known = set(self.files())

    def files(self) -> list[Path]:
        return [*self.folder.glob("epoch-*.zip"), *self.folder.glob("shared-*.zip")]

    def look(self) -> None:
        new = [path for path in self.files() if path not in self.known]
        # A save that is being written may have its shared weights there already.
        if saves := sorted(path for path in new if path.name.startswith("epoch-")):
            shared = sum(path.stat().st_size for path in new if path not in saves)
            sizes = [path.stat().st_size for path in saves]
            self.added += [sizes[0] + shared, *sizes[1:]]
            self.known.update(new)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self.look()


def main(argv: list[str]) -> None:
    job = common.Job("fine_tune", argv)
    common.default(common.RESUME_DIR, job.folder / "saves")
    train, validation, classes = load_texts()
    with job.scope():
        task = make_task(classes)
    sizes = Sizes(Path(common.RESUME_DIR.value).expanduser())
    history = task.fit(
        kerasx.data.batches(train, BATCH_SIZE.value, common.SEED.value),
        validation_data=kerasx.data.batches(validation, 64),
        epochs=EPOCHS.value,
        callbacks=[kerasx.callbacks.Unfreeze(make_stages(task), verbose=1), sizes, *job.start()],
        verbose=common.VERBOSE.value,
    )
    if job.is_chief:
        task.optimizer = None  # Its state would go into the head's file.
        task.backbone.save_lora_weights(job.folder / "adapters.lora.h5")
        task.save_task_weights(job.folder / "head.weights.h5")
    job.say(f"results are in {job.folder}")
    whole = sum(weight.numpy().nbytes for weight in task.weights)
    job.say(f"model: {whole / 1e6:.1f} MB")
    sizes.look()
    for name, size in zip(("first", "last"), sizes.added[:1] + sizes.added[-1:], strict=False):
        job.say(f"{name} save: {size / 1e6:.1f} MB, {size / whole:.1%} of the model")
    job.say(f"validation accuracy: {history.history['val_accuracy'][-1]:.4f}")


if __name__ == "__main__":
    app.run(main)
