"""Changes to `AlternatingGAN` to copy: one-hot labels, feature matching, a penalty, augmentation.

Run it to train each for an epoch on scikit-learn's digits. To load such a GAN from a file, register
its class or function with `keras.saving.register_keras_serializable()`.
"""

import keras
from keras import layers, ops
from sklearn.datasets import load_digits

import kerasx
from kerasx.gan import AlternatingGAN, DiffAugment


class OneHotGAN(AlternatingGAN):
    """Appends one-hot labels to the single input of each network."""

    def generator_inputs(self, noise, labels, training):
        return ops.concatenate([noise, ops.one_hot(labels, 10)], axis=1)

    discriminator_inputs = generator_inputs


class FeatureMatchingGAN(AlternatingGAN):
    """The generator matches the mean features of real examples (Salimans et al. 2016)."""

    def compute_losses(self, real, fake):
        for_discriminator, _ = super().compute_losses(real, fake)
        # The mean comes before the square, so it needs the examples of all replicas.
        gap = ops.mean(kerasx.distribute.global_batch(real["features"] - fake["features"]), axis=0)
        return for_discriminator, ops.sum(gap * gap)


def drift(score, real, fake, step):
    """A penalty that keeps the discriminator's logits near 0."""
    return ops.square(score(real))


def network(outputs):
    return keras.Sequential([layers.Dense(32, "relu"), layers.Dense(outputs)])


def adam():
    return keras.optimizers.Adam(1e-3, beta_1=0.5)


def train(name, gan, *data, **settings):
    gan.compile(adam, adam, **settings)
    logs = gan.fit(*data, verbose=0).history
    print(name, ", ".join(f"{key}={logs[key][0]:.3g}" for key in logs))


def main():
    images, labels = load_digits(return_X_y=True)
    images, labels = images[:256] / 8 - 1, labels[:256]

    gan = OneHotGAN(network(64), network(1), latent_dim=16, conditional=True)
    train("labels:", gan, images, labels)

    inputs = keras.Input((64,))
    features = layers.Dense(32, "relu")(inputs)
    judge = keras.Model(inputs, {"features": features, "logits": layers.Dense(1)(features)})
    train("feature matching:", FeatureMatchingGAN(network(64), judge, latent_dim=16), images)

    gan = AlternatingGAN(network(64), network(1), latent_dim=16)
    train("penalties:", gan, images, loss="wasserstein", penalties={"wgan_gp": 10, drift: 0.001})

    painter = keras.Sequential([layers.Dense(64, "tanh"), layers.Reshape((8, 8, 1))])
    judge = keras.Sequential([layers.Flatten(), network(1)])
    augmentation = DiffAugment(["translation", "cutout"], target=0.6)
    gan = AlternatingGAN(painter, judge, latent_dim=16, augmentation=augmentation)
    train("augmentation:", gan, images.reshape(-1, 8, 8, 1))


if __name__ == "__main__":
    main()
