"""Structured examples, labels and logits, and losses of the user's own."""

from collections import OrderedDict

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

from kerasx.gan import (
    AlternatingGAN,
    FrechetScore,
    KernelScore,
    PrecisionRecallScore,
    kernel_distance,
    losses,
    precision_recall,
)
from tests.gan.nets import REAL, small_gan, train
from tests.helpers import assert_same_logs, assert_same_weights, mlp

PENALTIES = {"wgan_gp": 1.0, "r1": 0.5}


def compiled(generator, discriminator, **settings):
    gan = AlternatingGAN(generator, discriminator, 3, seed=5)
    gan.compile(*(SGD(0.1, momentum=0.5) for _ in range(2)), **settings)
    return gan


def with_outputs(model, function):
    inputs = keras.Input(model.input.shape[1:])
    return keras.Model(inputs, function(model(inputs)))


def test_examples_in_a_dict_train_as_they_do_side_by_side():
    flat = small_gan(penalties=PENALTIES)
    generator = with_outputs(mlp(seed=1, features=3), lambda y: {"a": y[:, :1], "b": y[:, 1:]})
    parts = {name: keras.Input((1,), name=name) for name in "ab"}
    judged = mlp(seed=2, features=2, outputs=1)(ops.concatenate(list(parts.values()), 1))
    nested = compiled(generator, keras.Model(parts, judged), penalties=PENALTIES)
    data = {"b": REAL[:, 1:], "a": REAL[:, :1]}
    scores = [[kind(x, count=9) for kind in (FrechetScore, KernelScore)] for x in (REAL, data)]
    logs = (
        train(flat, callbacks=scores[0]),
        train(nested, data=OrderedDict(data), callbacks=scores[1]),
    )
    assert_same_logs(*logs, 1e-4)
    assert_same_weights(flat, nested)
    assert_same_weights([flat.generate(5)[:, 1:]], [nested.generate(5)["b"]])


@pytest.mark.compiled("dict")
@pytest.mark.parametrize(
    "split",
    [
        lambda y: [y[:, :1], y[:, 1:]],
        lambda y: {"coarse": y[:, :1], "fine": ops.tile(y[:, 1:], (1, 4))},
        lambda y: {"logits": y, "features": 100 * y},
    ],
    ids=["list", "dict", "with features"],
)
def test_several_scales_count_alike(split):
    def gan(function):
        discriminator = with_outputs(mlp(seed=2, features=2), function)
        return compiled(mlp(seed=1, features=3), discriminator, loss="hinge", penalties=PENALTIES)

    whole, scales = gan(lambda y: y + 0), gan(split)
    assert_same_logs(train(whole), train(scales))
    assert_same_weights(whole, scales)


def test_labels_in_a_dict_train_as_they_do_side_by_side():
    def network(seed, width, outputs, labels):
        inputs = [
            keras.Input((width,)),
            keras.tree.map_structure(lambda n: keras.Input((n,)), labels),
        ]
        joined = layers.Concatenate()(keras.tree.flatten(inputs))
        return keras.Model(inputs, mlp(seed=seed, features=width + 2, outputs=outputs)(joined))

    flat, nested = (
        compiled(network(1, 3, 2, widths), network(2, 2, 1, widths), penalties=PENALTIES)
        for widths in (2, {"a": 1, "b": 1})
    )
    labels = REAL[::-1] - 1
    named = {"a": labels[:, :1], "b": labels[:, 1:]}
    for gan, y in ((flat, labels), (nested, named)):
        gan.fit(REAL, y, 4, shuffle=False, verbose=0)
    assert_same_weights(flat, nested)
    assert_same_weights([flat.generate(24, labels)], [nested.generate(24, named)])


@keras.saving.register_keras_serializable("tests")
def own_r1(score, real, fake, step):
    return ops.sum(ops.square(step.gradient(score, real)), axis=1)


def test_a_penalty_of_the_users_own_equals_the_named_one_and_is_saved(tmp_path):
    named, own = (small_gan(penalties=p, penalty_every=2) for p in ({"r1": 2.0}, {own_r1: 1.0}))
    assert_same_logs(train(named), train(own))
    own.save(tmp_path / "gan.keras")
    loaded = keras.saving.load_model(tmp_path / "gan.keras")
    assert_same_logs(train(named), train(loaded))
    assert_same_weights(named, loaded)


def test_a_subclasss_added_loss_counts():
    class Adding(AlternatingGAN):
        def compute_losses(self, real, fake):
            self.add_loss(ops.mean(ops.square(fake)))
            return super().compute_losses(real, fake)

    def summed(real, fake):
        return [loss + ops.square(fake) for loss in losses.non_saturating(real, fake)]

    adding, expected = small_gan(cls=Adding), small_gan(loss=summed)
    assert_same_logs(train(adding), train(expected))
    assert_same_weights(adding, expected)


def test_a_subclass_can_add_terms_to_the_objectives():
    class Matching(AlternatingGAN):
        def compute_objectives(self, batch, step):
            found = super().compute_objectives(batch, step)
            fake = self.generator(step.normal(3), training=step.training)
            terms = {"adversarial": found["generator"], "centre": 5 * ops.square(fake - 3)}
            return found | {"generator": terms}

    gan = small_gan(cls=Matching, optimizer=lambda: SGD(0.02))
    history = train(gan, 5)
    total = np.add(history["generator_adversarial"], history["generator_centre"])
    np.testing.assert_allclose(history["generator_loss"], total, rtol=1e-5)
    assert abs(gan.generate(200).mean() - 3) < 0.3


def test_the_scores_are_those_of_the_generated_samples():
    gan, features = small_gan(), mlp(features=2, outputs=3)
    listed = [KernelScore(REAL, features, count=30), PrecisionRecallScore(REAL, count=30, k=2)]
    history, samples = train(gan, callbacks=listed), gan.generate(30)
    pair = (features.predict(x, verbose=0) for x in (samples, REAL))
    assert history["kernel_distance"] == [pytest.approx(kernel_distance(*pair), rel=1e-4)]
    found = history["sample_precision"] + history["sample_recall"]
    assert tuple(found) == precision_recall(samples, REAL, 2)
