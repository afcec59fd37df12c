"""Trains a GAN on small images, writes grids of samples, and scores them by a Parzen window.

`--flagfile=gan_2014.cfg` selects the networks and settings of Goodfellow et al. 2014.
"""

import common
import keras
from absl import app, flags
from keras import layers

import kerasx

EPOCHS = flags.DEFINE_integer("epochs", None, "By default 14 with --data_dir, and else 200.", 1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Over all replicas together.", 1)
NETWORKS = flags.DEFINE_enum("networks", "small", ["small", "2014"], "Which two networks.")
LATENT_DIM = flags.DEFINE_integer("latent_dim", 64, "The width of the noise.", 1)
NOISE = flags.DEFINE_enum("noise", "normal", ["normal", "uniform"], "Its distribution.")
ALTERNATION = flags.DEFINE_enum(
    "alternation", "steps", ["steps", "epochs", "simultaneous"], "The plan."
)
K = flags.DEFINE_integer("discriminator_steps", 1, "For each step of the generator.", 1)
LOSS = flags.DEFINE_enum("loss", "non_saturating", kerasx.gan.losses.__all__, "The loss.")
RATE = kerasx.flags.DEFINE_schedule("learning_rate", 2e-4, "For both networks.")
OPTIMIZER = kerasx.flags.DEFINE_optimizer("optimizer", "Adam(beta_1=0.5)", "For both networks.")
CALLBACKS = kerasx.flags.DEFINE_callbacks("callbacks", None, "By default a generator average.")
flags.adopt_module_key_flags(common)


def small_networks(features: int) -> tuple[keras.Model, keras.Model]:
    # Inside, pixels run from -1 to 1. From 0 to 1 the generator drops whole classes.
    generator = [layers.Dense(width, "relu") for width in (256, 512)]
    generator += [layers.Dense(features, "tanh"), layers.Rescaling(0.5, 0.5)]
    hidden = [layers.Dense(width, "leaky_relu") for width in (256, 128)]
    discriminator = [layers.Rescaling(2, -1), *hidden, layers.Dense(1)]
    return (
        keras.Sequential([keras.Input((LATENT_DIM.value,)), *generator]),
        keras.Sequential([keras.Input((features,)), *discriminator]),
    )


def networks_of_2014(features: int) -> tuple[keras.Model, keras.Model]:
    def dense(units: int, limit: float, activation: str | None = None) -> keras.Layer:
        initializer = keras.initializers.RandomUniform(-limit, limit)
        return layers.Dense(units, activation, kernel_initializer=initializer)

    hidden = [dense(1200, 0.05, "relu") for _ in range(2)]
    generator = keras.Sequential(
        [keras.Input((LATENT_DIM.value,)), *hidden, dense(features, 0.05, "sigmoid")]
    )
    x = images = keras.Input((features,))
    for dropout in (0.2, 0.5):
        pieces = dense(240 * 5, 0.005)(layers.Dropout(dropout)(x))
        x = keras.ops.max(layers.Reshape((240, 5))(pieces), axis=-1)
    return generator, keras.Model(images, dense(1, 0.005)(layers.Dropout(0.5)(x)))


def main(argv: list[str]) -> None:
    job, data = common.Job("gan", argv), common.load_data()
    images = data.train[0]
    common.default(EPOCHS, 14 if common.DATA_DIR.value else 200)
    decay = 0.999 if common.DATA_DIR.value else 0.99
    common.default(CALLBACKS, f"ExponentialMovingAverage({decay}, layer='generator')")
    with job.scope():
        networks = small_networks if NETWORKS.value == "small" else networks_of_2014
        gan = kerasx.gan.AlternatingGAN(
            *networks(images.shape[1]),
            LATENT_DIM.value,
            K.value,
            ALTERNATION.value,
            noise=NOISE.value,
            seed=common.SEED.value,
        )
        gan.compile(*[OPTIMIZER.value(learning_rate=RATE.value) for _ in range(2)], LOSS.value)
    callbacks = CALLBACKS.value()
    grid = kerasx.gan.SampleGrid(
        job.folder, value_range=(0, 1), every_epochs=max(EPOCHS.value // 10, 1), overwrite=True
    )
    gan.fit(
        kerasx.data.batches(images, BATCH_SIZE.value, common.SEED.value),
        epochs=EPOCHS.value,
        callbacks=[*callbacks, grid, *job.start()],
        verbose=common.VERBOSE.value,
    )
    if not job.is_chief:
        return
    gan.save(job.folder / "gan.keras")
    job.say(f"results are in {job.folder}")

    def report(name: str, samples: object) -> None:
        sigma = kerasx.gan.choose_parzen_sigma(samples, data.validation[0][:1000])
        mean, error = kerasx.gan.parzen_log_likelihood(samples, data.test[0], sigma)
        job.say(f"Parzen log-likelihood, {name}: {mean:.1f} +- {error:.1f} (sigma {sigma:.3f})")

    count = min(len(images), 10_000)
    report("real images", images[:count])
    for callback in callbacks:
        if hasattr(callback, "raw_weights"):
            with callback.raw_weights():
                report("last weights", gan.generate(count, seed=gan.seed))
    report("final generator", gan.generate(count, seed=gan.seed))


if __name__ == "__main__":
    app.run(main)
