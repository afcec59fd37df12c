"""Trains a small transformer on the bytes of a text file, as a long run that survives anything.

An endless generator draws pieces from a memory map of the file, whose last tenth is held out. The
run validates averaged weights every `--steps_per_epoch` steps, rolls back a divergence, keeps its
three best checkpoints, and logs each step for TensorBoard. After a kill or a pause, run the same
command again. It prints a sample when it has finished:

    python examples/train_language_model.py --text_file=book.txt --time_limit=60
"""

import os
from collections.abc import Iterator

import common
import keras
import numpy as np
from absl import app, flags
from keras import layers, ops

import kerasx
from kerasx import callbacks

TEXT_FILE = flags.DEFINE_string("text_file", None, "By default Python's own language reference.")
EPOCHS = flags.DEFINE_integer("epochs", 10, "How many times to validate.", 1)
STEPS = flags.DEFINE_integer("steps_per_epoch", 200, "The steps between two validations.", 1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Over all replicas together.", 1)
LENGTH = flags.DEFINE_integer("length", 64, "The bytes of context.", 1)
WIDTH = flags.DEFINE_integer("width", 64, "Of the residual stream.", 4)
BLOCKS = flags.DEFINE_integer("blocks", 2, "The depth.", 1)
RATE = kerasx.flags.DEFINE_schedule("learning_rate", "WarmupDecay(0.005)", "The schedule.")
SAVE_STEPS = flags.DEFINE_integer("save_every_steps", 100, "Between saves, and between checks.", 1)
TIME_LIMIT = flags.DEFINE_float("time_limit", None, "Pauses after so many seconds.", 0)
PROMPT = flags.DEFINE_string("prompt", "The ", "What the final sample begins with.")
flags.adopt_module_key_flags(common)


def read_text() -> np.ndarray:
    """The file's bytes, which stay on disk."""
    if TEXT_FILE.value is None:
        from pydoc_data import topics

        return np.frombuffer("".join(topics.topics.values()).encode(), "uint8")
    path = os.path.expanduser(TEXT_FILE.value)
    if not os.path.isfile(path) or os.path.getsize(path) < 20 * (LENGTH.value + 1):
        least = 20 * (LENGTH.value + 1)
        raise app.UsageError(
            f"--text_file must be a file of {least} bytes or more. Received: {path}"
        )
    return np.memmap(path, "uint8", "r")


def windows(text: np.ndarray, starts: np.ndarray) -> common.Pair:
    pieces = text[starts[:, None] + np.arange(LENGTH.value + 1)].astype("int32")
    return pieces[:, :-1], pieces[:, 1:]


def stream(text: np.ndarray) -> Iterator[common.Pair]:
    """Pieces from anywhere in the text, without end. The seed is all that `Resume` needs."""
    generator = np.random.default_rng(common.SEED.value)
    while True:
        yield windows(text, generator.integers(len(text) - LENGTH.value, size=BATCH_SIZE.value))


@keras.saving.register_keras_serializable("examples")
class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return ops.add(x, self.table)


def transformer() -> keras.Model:
    width, tokens = WIDTH.value, keras.Input((LENGTH.value,), dtype="int32")
    x = Positions()(layers.Embedding(256, width)(tokens))
    for _ in range(BLOCKS.value):
        h = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, width // 4)(h, h, use_causal_mask=True)
        x += layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    return kerasx.Model(tokens, layers.Dense(256)(layers.LayerNormalization()(x)))


def sample(model: keras.Model, count: int = 100) -> str:
    text, generator = list(PROMPT.value.encode()), np.random.default_rng(0)
    for _ in range(count):
        context = np.array([([32] * LENGTH.value + text)[-LENGTH.value :]], "int32")
        logits = ops.convert_to_numpy(model(context))[0, -1]
        text.append(int(np.argmax(logits / 0.7 + generator.gumbel(size=256))))
    return bytes(text).decode(errors="replace")


def main(argv: list[str]) -> None:
    job, text = common.Job("language_model", argv), read_text()
    train, held_out = np.split(text, [len(text) * 9 // 10])
    validation = windows(held_out, np.arange(0, len(held_out) - LENGTH.value, LENGTH.value)[:512])
    with job.scope():
        model = transformer()
        model.compile(
            keras.optimizers.AdamW(RATE.value, global_clipnorm=1.0),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )
    limits = [] if TIME_LIMIT.value is None else [callbacks.TimeLimit(TIME_LIMIT.value)]
    common.default(common.RESUME_DIR, job.folder / "resume")
    model.fit(
        stream(train),
        shuffle=False,
        steps_per_epoch=STEPS.value,
        epochs=EPOCHS.value,
        validation_data=validation,
        callbacks=[
            callbacks.ExponentialMovingAverage(0.99),
            callbacks.Rollback(SAVE_STEPS.value, factor=0.5),
            callbacks.SaveBest(job.folder / "best-{epoch:03d}.weights.h5", keep=3),
            callbacks.LogSteps(job.folder / "steps"),
            *limits,
            *job.start(every_steps=SAVE_STEPS.value),
        ],
        verbose=common.VERBOSE.value,
    )
    if any(limit.reached for limit in limits):
        job.say("paused: run the same command to go on")
        return
    job.say(f"sample: {sample(model)!a}")
    job.say(f"bits per byte: {model.evaluate(*validation, verbose=0) / np.log(2):.6f}")


if __name__ == "__main__":
    app.run(main)
