import contextlib
import itertools

import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import SGD

from kerasx import callbacks
from kerasx.gan import AlternatingGAN, FrechetScore, ParzenScore, SampleGrid, parzen_log_likelihood
from kerasx.gan.noise import Purpose, Stream
from tests.gan.nets import REAL, small_gan, train, updates
from tests.helpers import Push, Scores, assert_same_logs, assert_same_weights, mlp, seeded, values


def forward(weights, x):
    """`mlp` in NumPy, with the function that takes an output gradient back."""
    w1, b1, w2, b2 = weights
    hidden = np.tanh(x @ w1 + b1)

    def back(d_out):
        d_hidden = d_out @ w2.T * (1 - hidden**2)
        return [x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_out, d_out.sum(0)], d_hidden @ w1.T

    return hidden @ w2 + b2, back


def by_hand(gan, turns):
    """Non-saturating training with momentum. `turns` has each batch's updates: "D", "G", "DG"."""
    weights = {"G": gan.generator.get_weights(), "D": gan.discriminator.get_weights()}
    velocity = {name: [0] * 4 for name in weights}
    counts = {"G": 0, "D": 0}
    for index, turn in enumerate(turns):
        real = REAL[4 * index % len(REAL) :][:4]
        for learners in turn:
            purpose = Purpose.DISCRIMINATOR if "D" in learners else Purpose.GENERATOR
            (noise,) = values([Stream(5, purpose, counts[learners[0]], 0, 4).normal(3)])
            fake, through_generator = forward(weights["G"], noise)
            (on_real, through_real), (on_fake, through_fake) = (
                forward(weights["D"], x) for x in (real, fake)
            )
            p_real, p_fake = 1 / (1 + np.exp(-on_real)), 1 / (1 + np.exp(-on_fake))
            both = zip(through_real((p_real - 1) / 4)[0], through_fake(p_fake / 4)[0], strict=True)
            grads = {
                "D": [a + b for a, b in both],
                "G": through_generator(through_fake((p_fake - 1) / 4)[1])[0],
            }
            for name in learners:
                velocity[name] = [
                    0.5 * v - 0.1 * g for v, g in zip(velocity[name], grads[name], strict=True)
                ]
                weights[name] = [a + v for a, v in zip(weights[name], velocity[name], strict=True)]
                counts[name] += 1
    return weights["G"] + weights["D"], (counts["D"], counts["G"])


def networks(gan):
    return gan.generator.get_weights() + gan.discriminator.get_weights()


@pytest.mark.parametrize(
    ("k", "alternation", "turns", "settings"),
    [
        (1, "steps", [["D", "G"]] * 24, {}),
        (
            4,
            "steps",
            ([["D"]] * 3 + [["D", "G"]]) * 6,
            {"jit_compile": False, "steps_per_execution": 4},
        ),
        (3, "epochs", ([["D"]] * 9 + [["G"], ["D"], ["D"]]) * 2, {}),
        (1, "simultaneous", [["DG"]] * 24, {}),
        (2, "steps", [["D"], ["D", "G"]] * 12, {"run_eagerly": True}),
    ],
)
def test_plans_match_a_plain_loop(k, alternation, turns, settings):
    gan = small_gan(k, alternation, **settings)
    weights, counts = by_hand(gan, turns)
    train(gan, 4)
    assert updates(gan) == counts
    assert_same_weights(networks(gan), weights, 2e-5)


def test_turns_stay_even_when_a_32_bit_counter_wraps():
    gan, start = small_gan(3), 2**31 - 2
    gan._plan.discriminator_batches.assign(start)
    for step in range(1, 7):
        train(gan, data=REAL[:4])
        assert updates(gan) == (step, (start + step) // 3 - start // 3)


def test_spectral_normalization_is_differentiated_through_on_jax_alone():
    generator = keras.Sequential([layers.Dense(2, kernel_initializer="zeros")])
    normalized = layers.SpectralNormalization(layers.Dense(2, use_bias=False))
    gan = AlternatingGAN(generator, keras.Sequential([normalized]), 2)
    normalized.layer.kernel.assign(np.diag([4.0, 2.0]))
    normalized.vector_u.assign([[1.0, 0.0]])
    gan.compile(SGD(0.0), SGD(0.1), "wasserstein")
    train(gan, data=np.ones((4, 2), "float32"))
    kernel, gradient = np.diag([1, 0.5]), np.full((2, 2), -0.5)
    if keras.backend.backend() == "jax":
        gradient = (gradient - np.sum(gradient * kernel) * np.diag([1, 0])) / 4
    assert_same_weights(values([normalized.layer.kernel]), [kernel - 0.1 * gradient], 1e-5)


def test_the_epoch_plan_logs_no_loss_for_a_resting_generator(tmp_path, capsys):
    gan, logger = small_gan(2, "epochs"), keras.callbacks.CSVLogger(tmp_path / "log.csv")
    history = gan.fit(REAL, batch_size=2, epochs=4, callbacks=[logger], verbose=1).history
    assert updates(gan) == (40, 8)
    assert {name: len(series) for name, series in history.items()} == {
        "generator_loss": 2,
        **dict.fromkeys(
            ["discriminator_loss", "real_accuracy", "fake_accuracy", "learning_rate"], 4
        ),
        **dict.fromkeys(["learning_rate_generator", "learning_rate_discriminator"], 4),
    }
    assert "nan" not in capsys.readouterr().out
    table = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)
    assert list(np.isnan(table["generator_loss"])) == [True, False, True, False]


def test_the_resting_network_does_not_move():
    def middle():
        return [layers.BatchNormalization(), layers.SpectralNormalization(layers.Dense(4))]

    gan, changes = small_gan(1, "epochs", middle=middle, penalties={"r1": 1.0}), []

    def look(batch, logs):
        now = [
            values(net.weights + optimizer.variables)
            for net, optimizer in (
                (watch.model.discriminator, gan.discriminator_optimizer),
                (gan.generator, gan.generator_optimizer),
            )
        ]
        changes.append(now)

    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=look)
    train(gan, 2, batch_size=6, callbacks=[watch])
    moved = [
        [
            any((a != b).any() for a, b in zip(*net, strict=True))
            for net in zip(before, after, strict=True)
        ]
        for before, after in itertools.pairwise(changes)
    ]
    assert moved == [[True, False]] * 5 + [[False, True], [True, False]]


def test_regularizers_and_constraints_are_honoured():
    def middle():
        return [layers.Dense(4, bias_regularizer=Push(50), kernel_constraint="unit_norm")]

    gan = small_gan(middle=middle, optimizer=lambda: SGD(0.1))
    train(gan, data=REAL[:4])
    for network in (gan.generator, gan.discriminator):
        kernel, bias = network.get_weights()[2:4]
        np.testing.assert_allclose(np.linalg.norm(kernel, axis=0), 1, rtol=1e-4)
        np.testing.assert_allclose(bias, -5, atol=0.2)


@pytest.mark.compiled("epochs")
@pytest.mark.parametrize("alternation", ["steps", "epochs"])
def test_save_load_and_train_on_equals_never_having_saved(alternation, tmp_path, recwarn):
    def make():
        settings = {"loss": "hinge", "penalties": {"wgan_gp": 1.0}, "penalty_every": 4}
        return small_gan(4, alternation, optimizer=lambda: keras.optimizers.Adam(0.01), **settings)

    whole, first = make(), make()
    train(whole, 2)
    train(first, 1)
    first.save(tmp_path / "gan.keras")
    second = keras.saving.load_model(tmp_path / "gan.keras")
    train(second, 1)
    assert updates(second) == updates(whole)
    assert_same_weights(whole, second, 1e-6)
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_callbacks_steer_the_real_optimizers_and_average_the_generator_alone():
    gan, seen = small_gan(3), []
    average = callbacks.PolyakAveraging(layer="generator")
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: (
            batch % 3 == 2 and seen.append(networks(record.model))
        )
    )
    listed = [
        Scores([1, 1, 1]),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=0),
        callbacks.LinearDecayOverEpoch(1, 1, 0.1, optimizer="discriminator"),
        average,
        record,
    ]
    history = train(gan, 3, callbacks=listed)
    assert history["learning_rate_generator"] == pytest.approx([0.1, 0.1, 0.05])
    assert history["learning_rate_discriminator"] == pytest.approx([0.01, 0.01, 0.005])
    means = [np.mean(weight, axis=0) for weight in zip(*seen, strict=True)]
    assert_same_weights(networks(gan), means[:4] + seen[-1][4:])


def test_a_stock_plateau_lowers_the_real_rates():
    gan = small_gan()
    train(gan, 2, callbacks=[Scores([1, 1]), keras.callbacks.ReduceLROnPlateau(patience=1)])
    rates = values(
        [gan.generator_optimizer.learning_rate, gan.discriminator_optimizer.learning_rate]
    )
    assert rates == pytest.approx([0.01, 0.01])


def test_evaluation_repeats_and_changes_nothing():
    gan = small_gan(middle=lambda: [layers.BatchNormalization()])
    history = train(gan, validation_data=REAL)
    before = gan.get_weights()
    logs = gan.evaluate(REAL, batch_size=4, return_dict=True, verbose=0)
    assert_same_logs(logs, {name: history[f"val_{name}"][0] for name in logs})
    assert_same_weights(gan, before, 0)
    (logits,) = values([gan.discriminator(REAL)])
    assert logs["real_accuracy"] == pytest.approx((logits > 0).mean())


def test_mixed_float16_gives_each_network_its_own_scale():
    expected = small_gan(2)
    keras.mixed_precision.set_global_policy("mixed_float16")
    gan = small_gan(2, optimizer=lambda: keras.optimizers.LossScaleOptimizer(SGD(0.1, 0.5), 256.0))
    assert isinstance(small_gan().generator_optimizer, keras.optimizers.LossScaleOptimizer)
    for each in (gan, expected):
        train(each)
    assert_same_weights(networks(gan), networks(expected), 5e-3)


@pytest.mark.only("tensorflow")
@pytest.mark.compiled("penalty", "loss scale")
@pytest.mark.parametrize(
    ("k", "alternation", "settings"),
    [
        (5, "steps", {"penalties": {"wgan_gp": 1.0}, "penalty_every": 2}),
        (
            2,
            "epochs",
            {"optimizer": lambda: keras.optimizers.LossScaleOptimizer(SGD(0.1, clipnorm=0.1))},
        ),
        (1, "simultaneous", {"loss": "relativistic"}),
    ],
    ids=["penalty", "loss scale", "simultaneous"],
)
def test_two_replicas_give_one_devices_weights(mirrored, k, alternation, settings):
    results = []
    for scope in (contextlib.nullcontext(), mirrored.scope()):
        with scope:
            gan = small_gan(k, alternation, **settings)
        results.append((gan, train(gan, 4, REAL[:21], 5, validation_data=REAL[:7])))
    assert updates(results[1][0]) == {5: (20, 4), 2: (18, 2), 1: (20, 20)}[k]
    assert_same_weights(results[0][0], results[1][0])
    assert_same_logs(results[0][1], results[1][1])


def test_a_conditional_gan_learns_its_labels():
    def network(width, outputs):
        x, label = keras.Input((width,)), keras.Input((1,))
        hidden = layers.Dense(16, "tanh")(layers.Concatenate()([x, label]))
        return seeded(keras.Model([x, label], layers.Dense(outputs)(hidden)), width)

    gan = AlternatingGAN(network(2, 1), network(1, 1), 2)
    gan.compile(*[lambda: keras.optimizers.Adam(0.01, 0.5)] * 2, penalties={"r1": 0.1})
    labels = np.arange(64.0)[:, None] % 2
    gan.fit(4 * labels - 2 + REAL[:16, :1].repeat(4, 0) - 1, labels, 32, 1, 0)
    gan.fit(np.tile(4 * labels - 2, (100, 1)), np.tile(labels, (100, 1)), 32, 1, 0)
    samples = gan.generate(64, labels)
    assert samples[1::2].mean() - samples[::2].mean() > 2
    with pytest.raises(ValueError, match="labels"):
        gan.generate(4)
    with pytest.raises(ValueError, match=r"`fit\(x, labels\)`"):
        gan.fit((labels, labels))


def test_hooks_can_be_overridden():
    class Flipped(AlternatingGAN):
        def sample_noise(self, stream):
            return -stream.normal(3)

        def generator_inputs(self, noise, labels, training):
            return -noise

        def compute_losses(self, real_logits, fake_logits):
            return keras.ops.softplus(fake_logits - real_logits), keras.ops.softplus(
                real_logits - fake_logits
            )

    own, plain = small_gan(cls=Flipped), small_gan(loss="relativistic")
    for gan in (own, plain):
        train(gan)
    assert_same_weights(own, plain)


def test_scores_can_be_monitored_and_grids_are_written(tmp_path):
    gan = AlternatingGAN(mlp(outputs=4), mlp(outputs=1), 4)
    gan.compile("sgd", "sgd")
    data = np.hstack([REAL, REAL])
    listed = [
        callbacks.SaveBest(tmp_path / "best.keras", "parzen_log_likelihood"),
        callbacks.PatienceStopping(0.0, 9, monitor="frechet_distance"),
        ParzenScore(data, sigma=0.5, count=50, every_epochs=2),
        FrechetScore(data, mlp(), count=50),
        SampleGrid(tmp_path, 6, tensorboard=True),
    ]
    history = train(gan, 2, data, callbacks=listed)
    expected = parzen_log_likelihood(gan.generate(50), data, 0.5)[0]
    assert history["parzen_log_likelihood"] == pytest.approx([expected])
    assert len(history["frechet_distance"]) == 2
    assert keras.utils.load_img(tmp_path / "samples-0002.png").size == (12, 8)
    (events,) = tmp_path.glob("events.*")
    assert (tmp_path / "samples-0002.png").read_bytes() in events.read_bytes()


def ending(*last):
    return keras.Sequential([keras.Input((2,)), layers.Dense(1), *last])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"discriminator": lambda: ending(layers.Dense(1, "sigmoid"))}, "sigmoid"),
        (
            {"discriminator": lambda: ending(layers.Activation("sigmoid"), layers.Flatten())},
            "sigmoid",
        ),
        ({"discriminator": lambda: mlp(features=5)}, "discriminator does not take"),
        ({"latent_dim": lambda: 7}, "latent_dim=7"),
        ({"discriminator_steps": lambda: 0}, "discriminator_steps"),
        ({"alternation": lambda: "batches"}, "alternation"),
    ],
)
def test_bad_networks_and_plans(change, message):
    arguments = {"generator": mlp(), "discriminator": ending(), "latent_dim": 4}
    with pytest.raises(ValueError, match=message):
        AlternatingGAN(**arguments | {name: make() for name, make in change.items()})


def test_bad_training_is_refused_before_the_first_update():
    gan, optimizer = small_gan(6, "epochs"), SGD()
    with pytest.raises(ValueError, match=r"shape \(2,\).*shape \(4,\)"):
        train(gan, data=np.hstack([REAL, REAL]))
    with pytest.raises(ValueError, match="never reaches the generator"):
        train(gan)
    with pytest.raises(ValueError, match="same object"):
        gan.compile(optimizer, optimizer)
    with pytest.raises(ValueError, match="label_smoothing"):
        gan.compile("sgd", "sgd", "hinge", label_smoothing=0.1)
    gan.discriminator.trainable = False
    with pytest.raises(ValueError, match=r"discriminator .* is frozen"):
        train(gan, batch_size=2)
    assert updates(gan) == (0, 0)


@pytest.mark.only("tensorflow")
def test_it_covers_a_ring_of_eight_gaussians():
    def network(inputs, outputs):
        hidden = [layers.Dense(64, "relu") for _ in range(2)]
        return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs)])

    rng, angles = np.random.default_rng(0), np.arange(8) * np.pi / 4
    centres = 2 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    data = centres[rng.integers(8, size=25_600)] + rng.normal(0, 0.05, (25_600, 2))
    gan = AlternatingGAN(network(8, 2), network(2, 1), 8)
    gan.compile(*[lambda: keras.optimizers.Adam(1e-3, 0.5)] * 2, penalties={"r1": 0.1})
    average = callbacks.ExponentialMovingAverage(0.99, warmup=False, layer="generator")
    gan.fit(data, batch_size=256, epochs=60, callbacks=[average], verbose=0)
    near = np.linalg.norm(gan.generate(4000)[:, None] - centres, axis=-1) < 0.25
    assert near.any(axis=1).mean() > 0.75
    assert near.mean(axis=0).min() > 0.06


@keras.saving.register_keras_serializable("tests")
class Augmenting(AlternatingGAN):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.erase = layers.Dropout(1 - 1e-6, seed=0)

    def discriminator_inputs(self, examples, labels, training):
        return self.erase(examples, training=training)


def test_augmentation_acts_in_training_alone_and_optimizers_survive_a_save(tmp_path):
    gan, plain = small_gan(cls=Augmenting), small_gan()
    assert gan.evaluate(REAL, verbose=0) == pytest.approx(plain.evaluate(REAL, verbose=0), 1e-4)
    train(gan)
    assert_same_weights(gan.generator, plain.generator, 0)  # It got no gradient.
    gan.save(tmp_path / "gan.keras")
    assert updates(keras.saving.load_model(tmp_path / "gan.keras")) == (6, 6)


def test_a_weight_that_nothing_would_train_is_refused():
    class Stray(AlternatingGAN):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.mix = layers.Dense(3)

        def generator_inputs(self, noise, labels, training):
            return self.mix(noise)

    with pytest.raises(ValueError, match="in neither network"):
        train(small_gan(cls=Stray))
