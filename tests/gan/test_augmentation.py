import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

from kerasx import callbacks
from kerasx.gan import AlternatingGAN, DiffAugment
from tests.helpers import assert_same_logs, assert_same_weights, in_jobs, outcome, seeded, values
from tests.trainer.by_hand import Noise
from tests.trainer.nets import Given

IMAGES = np.random.default_rng(0).uniform(-1, 1, (12, 8, 11, 3)).astype("float32")


def color(image, u):
    image = image + u[0] - 0.5
    gray = image.mean(axis=2, keepdims=True)
    image = gray + (image - gray) * 2 * u[1]
    return image.mean() + (image - image.mean()) * (u[2] + 0.5)


def translation(image, u):
    down, right = (int(3 * x) for x in u[:2])  # An eighth of either side rounds to 1.
    return np.pad(image, [(1, 1), (1, 1), (0, 0)])[down:, right:][:8, :11]


def cutout(image, u):
    top, left = int(9 * u[0]) - 2, int(12 * u[1]) - 3
    image = image.copy()
    image[max(top, 0) : top + 4, max(left, 0) : left + 6] = 0
    return image


def test_it_matches_numpy_and_rests_in_validation():
    expected, noise = IMAGES.astype("float64"), Noise(0, 0, 0, len(IMAGES))
    for change in (color, translation, cutout):
        pairs = zip(expected, noise.uniform(4), strict=True)
        expected = np.array([change(x, u) if u[3] < 0.7 else x for x, u in pairs])
    augment = DiffAugment(probability=0.7)

    def objectives(networks, batch, step):
        (x, y), sevens = batch, ops.full_like(batch[0], 7, "int32")
        both = augment({"image": x, "twin": x, "number": x[:, 0, 0], "map": sevens}, step=step)
        step.log("other_classes", both["map"] % 7)
        step.log("error", ops.max(ops.abs(ops.stack([both["image"], both["twin"]]) - y)))
        return {"a": networks["a"](both["number"])}

    model = Given({"a": layers.Dense(1)}, objectives)
    model.compile({"a": "sgd"})
    logs = model.fit(IMAGES, expected, validation_data=(IMAGES, IMAGES), shuffle=False, verbose=0)
    assert logs.history["error"][0] < 1e-5
    assert logs.history["val_error"] == logs.history["other_classes"] == [0]


def image_gan(augmentation, rate=0.05, **settings):
    shape = IMAGES.shape[1:]
    generator = [keras.Input((2,)), layers.Dense(IMAGES[0].size, "tanh"), layers.Reshape(shape)]
    discriminator = [keras.Input(shape), layers.Flatten(), layers.Dense(2, "tanh"), layers.Dense(1)]
    networks = (seeded(keras.Sequential(x), 1) for x in (generator, discriminator))
    gan = AlternatingGAN(*networks, 2, augmentation=augmentation)
    gan.compile(SGD(rate), SGD(rate), **settings)
    return gan


def fit(gan, epochs=2, **arguments):
    return gan.fit(IMAGES, None, 3, epochs, 0, shuffle=False, **arguments).history


def adaptive():
    return DiffAugment(probability=0.5, target=0.6, adapt_examples=60)


def test_the_generator_learns_through_it():
    plain, never, always = (image_gan(a) for a in (None, DiffAugment(probability=0), DiffAugment()))
    start = always.generator.get_weights()[0]
    for gan in (plain, never, always):
        fit(gan, 1)
    assert_same_weights(plain, never)
    for other in (start, plain.generator.get_weights()[0]):
        assert np.abs(always.generator.get_weights()[0] - other).max() > 1e-4


@pytest.mark.parametrize(("bias", "expected"), [(9, [0.5, 0.7, 0.9, 1]), (-9, [0.5, 0.3, 0.1, 0])])
def test_the_probability_follows_the_verdicts_on_real_examples(bias, expected):
    gan = image_gan(adaptive(), 0.0)
    gan.discriminator.layers[-1].bias.assign([bias])
    history = fit(gan, 4, validation_data=IMAGES, callbacks=[callbacks.PolyakAveraging()])
    np.testing.assert_allclose(history["augment_probability"], expected, atol=1e-6)


def test_it_resumes_and_is_saved(tmp_path):
    def script(*listed):
        fit(gan := image_gan(adaptive(), penalties={"r1": 0.1}), 3, callbacks=list(listed))
        return gan

    whole = script()
    resumed, _ = in_jobs(lambda job: script(callbacks.Resume(tmp_path / "run"), job), 6)
    assert outcome(resumed) == outcome(whole)
    whole.save(tmp_path / "gan.keras")
    loaded = keras.saving.load_model(tmp_path / "gan.keras")
    assert_same_logs(fit(loaded), fit(whole))
    assert_same_weights(values(loaded.weights), values(whole.weights))


@pytest.mark.only("tensorflow")
def test_two_replicas_equal_one(mirrored):
    results = []
    for scope in (contextlib.nullcontext(), mirrored.scope()):
        with scope:
            gan = image_gan(adaptive(), 0.01, penalties={"r1": 0.1})
        results.append((fit(gan, 3), gan))
    assert_same_logs(results[0][0], results[1][0], 1e-4)
    assert_same_weights(results[0][1], results[1][1])


def test_what_it_cannot_work_with_is_refused():
    with pytest.raises(ValueError, match=r"`loss` must be .*'wasserstein'"):
        image_gan(adaptive(), loss="wasserstein")
    with pytest.raises(ValueError, match="`policy` must be"):
        DiffAugment("color,cutout")
    flat = [keras.Sequential([layers.Dense(n)]) for n in (4, 1)]
    with pytest.raises(ValueError, match="batch of images"):
        AlternatingGAN(*flat, 2, augmentation=DiffAugment())
