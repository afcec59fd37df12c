"""Losses, penalties and noise against NumPy and SciPy."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras.optimizers import SGD
from scipy import special, stats

from kerasx.gan import losses
from kerasx.gan.noise import Purpose, Stream
from tests.gan.nets import REAL, small_gan, train
from tests.gan.test_gan import forward
from tests.helpers import values

log_p = special.log_expit
EXPECTED = {
    "non_saturating": lambda r, f: (-log_p(r) - log_p(-f), -log_p(f)),
    "minimax": lambda r, f: (-log_p(r) - log_p(-f), log_p(-f)),
    "wasserstein": lambda r, f: (f - r, -f),
    "hinge": lambda r, f: (np.maximum(0, 1 - r) + np.maximum(0, 1 + f), -f),
    "least_squares": lambda r, f: (((r - 1) ** 2 + f**2) / 2, (f - 1) ** 2 / 2),
    "relativistic": lambda r, f: (-log_p(r - f), -log_p(f - r)),
}
LOGITS = st.lists(st.floats(-200, 200, width=32, allow_subnormal=False), min_size=4, max_size=4)


@pytest.mark.parametrize("name", losses.__all__)
@given(real=LOGITS, fake=LOGITS)
def test_each_loss(name, real, fake):
    tensors = [keras.ops.convert_to_tensor(x, "float32") for x in (real, fake)]
    expected = EXPECTED[name](np.array(real), np.array(fake))
    np.testing.assert_allclose(values(getattr(losses, name)(*tensors)), expected, 1e-5, 1e-4)


def test_label_smoothing():
    real, fake = (keras.ops.convert_to_tensor([x]) for x in (0.7, -0.2))
    entropy = -0.9 * log_p(0.7) - 0.1 * log_p(-0.7) - log_p(0.2)
    for loss, expected in ((losses.minimax, entropy), (losses.least_squares, 0.04)):
        assert values(loss(real, fake, 0.1))[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["wgan_gp", "r1", "r2"])
def test_each_penalty_and_its_gradient(name):
    settings = {"loss": lambda real, fake: (0 * (real + fake), fake), "penalties": {name: 3.0}}
    gan = small_gan(9, optimizer=lambda: SGD(1.0), penalty_every=2, **settings)
    noise, mix = values(
        [
            Stream(5, Purpose.DISCRIMINATOR, 0, 0, 4).normal(3),
            Stream(5, Purpose.PENALTY, 0, 0, 4).uniform(1),
        ]
    )
    fake = forward(gan.generator.get_weights(), noise)[0]
    at = {"wgan_gp": mix * REAL[:4] + (1 - mix) * fake, "r1": REAL[:4], "r2": fake}[name]

    def penalty(weights):
        norm = np.linalg.norm(forward(weights, at)[1](np.ones((4, 1)))[1], axis=1)
        return 2 * 3 * np.mean((norm - 1) ** 2 if name == "wgan_gp" else norm**2 / 2)

    before = [weight.astype(float) for weight in gan.discriminator.get_weights()]
    nudged = [weight.copy() for weight in before]
    nudged[0][0, 0] += 1e-6
    history = train(gan, 2, REAL[:4])
    assert history["discriminator_loss"] == pytest.approx([penalty(before), 0], rel=1e-4)
    moved = before[0][0, 0] - gan.discriminator.get_weights()[0][0, 0]
    assert moved == pytest.approx((penalty(nudged) - penalty(before)) / 1e-6, rel=1e-3)


def test_noise_is_normal_and_independent():
    draws = [(0, 1, 0), (0, 1, 1), (0, 2, 0), (1, 1, 0)]
    streams = values(
        [Stream(seed, Purpose(p), count, 0, 500).normal(40) for seed, p, count in draws]
    )
    assert stats.kstest(np.ravel(streams), "norm").pvalue > 0.01
    first = streams[0]
    others = [*streams[1:], np.roll(first, 1, 0), np.roll(first, 1, 1)]
    assert max(abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) for other in others) < 0.03


def test_noise_depends_on_the_place_in_the_global_batch_and_is_fixed_for_good():
    whole, part = values(
        [Stream(7, Purpose.GENERATOR, 3, *at).uniform(2) for at in ((0, 5), (3, 2))]
    )
    np.testing.assert_array_equal(whole[3:], part)
    np.testing.assert_array_equal(whole[0] * 2**23, [1570713.5, 6313785.5])
