"""Fills in the masked half of small images, with an L1 loss alone and with a critic beside it.

L1 alone gives a smooth image: the median of all plausible halves. With the critic, the halves are
distributed more like real ones, at the cost of a little more error in each pixel.
"""

import math
from typing import Any

import common
import keras
import numpy as np
from absl import app, flags
from keras import layers, ops

import kerasx

EPOCHS = flags.DEFINE_integer("epochs", None, "By default 12 with --data_dir, and else 100.", 1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Over all replicas together.", 1)
L1_WEIGHT = flags.DEFINE_float("l1_weight", 20, "Of the L1 loss, beside the critic's verdict.", 0)
RATE = kerasx.flags.DEFINE_schedule("learning_rate", 5e-4, "For both networks.")
OPTIMIZER = kerasx.flags.DEFINE_optimizer("optimizer", "Adam(beta_1=0.5)", "For both networks.")
CALLBACKS = kerasx.flags.DEFINE_callbacks(
    "callbacks", "ExponentialMovingAverage(0.99, layer='painter')", "For each of the two runs."
)
flags.adopt_module_key_flags(common)
NOISE = 16


@keras.saving.register_keras_serializable("examples")
class Inpainter(kerasx.Trainer):
    """Paints the lower half of a flat image from the upper. The critic is optional."""

    def __init__(self, networks: dict[str, Any], l1_weight: float, **kwargs: Any) -> None:
        super().__init__(networks, **kwargs)
        self.l1_weight = l1_weight

    def compute_objectives(self, images: Any, step: Any) -> dict[str, Any]:
        upper, lower = ops.split(images, 2, axis=1)
        painted = self.networks["painter"](ops.concatenate([upper, step.normal(NOISE)], axis=1))
        l1 = self.l1_weight * ops.abs(painted - lower)
        if "critic" not in self.networks:
            return {"painter": {"l1": l1}}
        critic, fake = self.networks["critic"], ops.concatenate([upper, painted], axis=1)
        d, g = kerasx.gan.losses.non_saturating(critic(images), critic(fake))
        return {"critic": d, "painter": {"l1": l1, "adversarial": g}}


def dense(inputs: int, widths: tuple[int, int], *last: keras.Layer) -> keras.Model:
    hidden = [layers.Dense(width, "leaky_relu") for width in widths]
    return keras.Sequential([keras.Input((inputs,)), layers.Rescaling(2, -1), *hidden, *last])


def train(job: common.Job, images: np.ndarray, name: str, with_critic: bool) -> keras.Model:
    keras.utils.set_random_seed(common.SEED.value)
    half = images.shape[1] // 2
    with job.scope():
        networks = {"painter": dense(half + NOISE, (512, 512), layers.Dense(half, "sigmoid"))}
        if with_critic:
            networks = {"critic": dense(2 * half, (512, 256), layers.Dense(1))} | networks
        model = Inpainter(networks, L1_WEIGHT.value, seed=common.SEED.value)
        model.compile({key: OPTIMIZER.value(learning_rate=RATE.value) for key in networks})
    model.fit(
        kerasx.data.batches(images, BATCH_SIZE.value, common.SEED.value),
        epochs=EPOCHS.value,
        callbacks=[*CALLBACKS.value(), *job.start(name)],
        verbose=common.VERBOSE.value,
    )
    return model.networks["painter"]


def draw(rows: list[np.ndarray], path: Any, count: int = 16) -> None:
    side = math.isqrt(rows[0].shape[1])
    tiles = np.stack([row[:count].reshape(-1, side, side) for row in rows])
    tiles = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=1)
    picture = np.vstack([np.hstack(list(row)) for row in tiles]).repeat(2, 0).repeat(2, 1)
    keras.utils.save_img(path, 255 * picture[..., None], scale=False)


def main(argv: list[str]) -> None:
    job, data = common.Job("inpainter", argv), common.load_data()
    common.default(EPOCHS, 12 if common.DATA_DIR.value else 100)
    upper, lower = np.split(data.test[0], 2, axis=1)
    noise = np.random.default_rng(0).normal(size=(len(upper), NOISE)).astype("float32")
    rows = [np.hstack([upper, np.full_like(lower, 0.5)])]

    def report(name: str, halves: np.ndarray) -> None:
        job.say(
            f"{name}: mean error {np.abs(halves - lower).mean():.4f}, "
            f"Frechet distance {kerasx.gan.frechet_distance(halves, lower):.2f}, "
            f"recall {kerasx.gan.precision_recall(halves, lower)[1]:.2f}"
        )

    for name, with_critic in (("l1", False), ("critic", True)):
        painter = train(job, data.train[0], name, with_critic)
        painted = ops.convert_to_numpy(painter(np.hstack([upper, noise])))
        rows.append(np.hstack([upper, painted]))
    if job.is_chief:
        draw([*rows, data.test[0]], job.folder / "inpainted.png")
    job.say(f"results are in {job.folder}")
    for name, row in (("L1 alone", rows[1]), ("with a critic", rows[2])):
        report(name, np.split(row, 2, axis=1)[1])
    report("other real images", np.split(np.resize(data.train[0], rows[0].shape), 2, axis=1)[1])


if __name__ == "__main__":
    app.run(main)
