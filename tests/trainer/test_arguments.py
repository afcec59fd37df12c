"""Nothing that is passed to a trainer or an ensemble is dropped: weights and the global seed."""

import random
import sys
from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import ops
from keras.optimizers import SGD

import kerasx
from kerasx.callbacks import Resume
from kerasx.ensemble import Ensemble
from kerasx.gan import AlternatingGAN
from tests.helpers import BACKEND, assert_same_weights, mlp, regression, values

X, Y = regression(8)
WEIGHTS, LABELS = np.arange(8, dtype="float32") % 3, Y.argmax(-1)
EAGER = {"run_eagerly": BACKEND == "tensorflow"}


def gan(**how):
    model = AlternatingGAN(mlp(outputs=4), mlp(seed=1, outputs=1), 4)
    model.compile(SGD(0.1), SGD(0.1), **how)
    return model


def one(initializer="zeros"):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=initializer)
    return keras.Sequential([keras.Input((1,)), layer])


def test_a_gan_applies_sample_weights_without_labels():
    models, how = [gan(**EAGER) for _ in range(4)], {"shuffle": False, "verbose": 0}
    models[0].fit(X, LABELS, sample_weight=WEIGHTS, **how)
    logs = models[1].fit(X, sample_weight=WEIGHTS, validation_data=(X, None, 0 * WEIGHTS), **how)
    models[2].train_on_batch(X, sample_weight=WEIGHTS)
    models[3].fit(X, **how)
    assert_same_weights(models[0], models[1])
    assert_same_weights(models[0].generator, models[2].generator)
    assert np.abs(models[0].get_weights()[0] - models[3].get_weights()[0]).max() > 1e-3
    assert logs.history["val_generator_loss"] == [0]
    assert models[3].evaluate(X, sample_weight=0 * WEIGHTS, verbose=0)[:2] == [0, 0]


class Climber(kerasx.Trainer):
    uses_weights = True

    def compute_objectives(self, batch, step):
        x, _, weights = keras.utils.unpack_x_y_sample_weight(batch)
        return {"a": -self.networks["a"](x)[:, 0] * (weights if self.uses_weights else 1)}


def test_a_trainer_uses_its_weights_or_raises():
    model, x = Climber({"a": one()}), np.ones((8, 1))
    model.compile({"a": SGD(1.0)})
    model.fit(x, sample_weight=WEIGHTS, verbose=0)
    assert model.get_weights()[0].item() == WEIGHTS.mean()
    model.uses_weights = False
    for given in ({"class_weight": {0: 1.0, 1: 5.0}}, {"sample_weight": WEIGHTS}):
        model.compile({"a": SGD(1.0)})
        with pytest.raises(ValueError, match="`compute_objectives` never uses them"):
            model.fit(x, LABELS, verbose=0, **given)
    with pytest.raises(ValueError, match="never uses them"):
        model.evaluate(x, LABELS, sample_weight=WEIGHTS)
    assert model.get_weights()[0].item() == WEIGHTS.mean()


def test_weights_that_keras_would_drop_are_refused():
    models = [mlp(kerasx.Model), Ensemble([mlp(), mlp(seed=1)], own_order=True)]
    for model in models:
        model.compile("sgd", "mse")
        with pytest.raises(ValueError, match="`y` must be given beside `sample_weight`"):
            model.fit(X, sample_weight=WEIGHTS)
    for model, data in ((gan(), X), (gan(), kerasx.data.batches(X, 4)), (models[0], X)):
        with pytest.raises(ValueError, match="`class_weight` must be None for data with"):
            model.fit(data, class_weight={0: 2.0})


@keras.saving.register_keras_serializable("tests")
class Noisy(kerasx.Trainer):
    def compute_objectives(self, x, step):
        return {"a": self.networks["a"](step.normal(1))}


def noisy():
    model = Noisy({"a": one()})
    model.compile({"a": SGD(1.0)}, **EAGER)
    return model, (X,)


def bagged(**how):
    model = Ensemble([mlp(), mlp(seed=1)], **how or {"bagging": True})
    model.compile("sgd", "mse", **EAGER)
    if "folds" in how:
        model.make_folds(X, stratify=LABELS)
    return model, (X, Y)


def shuffled():
    (model := mlp()).compile("sgd", "mse", **EAGER)
    return model, (kerasx.data.batches((X, Y), 4),)


SEEDED = {
    "trainer": noisy,
    "gan": lambda: (gan(**EAGER), (X,)),
    "bagging": bagged,
    "folds": lambda: bagged(folds=True),
    "batches": shuffled,
}


@pytest.mark.compiled("trainer", "folds")
@pytest.mark.filterwarnings("error:The run in")
@pytest.mark.parametrize("name", SEEDED)
def test_a_default_seed_is_the_global_one_and_is_saved(name, tmp_path):
    def train(seed, epochs, *listed):
        keras.utils.set_random_seed(seed)
        model, data = SEEDED[name]()
        model.fit(*data, epochs=epochs, callbacks=listed, shuffle=name == "folds", verbose=0)
        return model

    whole = train(1, 2)
    assert np.abs(whole.get_weights()[0] - train(2, 2).get_weights()[0]).max() > 1e-4
    train(1, 1, Resume(tmp_path))
    assert_same_weights(whole, train(3, 2, Resume(tmp_path)), 0)
    if name != "batches":
        whole.save(tmp_path / "a.keras")
        assert keras.saving.load_model(tmp_path / "a.keras").seed == 1


def test_the_global_seed_outlasts_clear_session():
    keras.utils.set_random_seed(7)
    assert random.random() == random.Random(7).random()
    keras.backend.clear_session(free_memory=False)
    if "tensorflow" in sys.modules:  # As if it were not installed: it keeps a copy.
        sys.modules["tensorflow"].random.set_seed(None)
    assert (noisy()[0].seed, bagged()[0].seed, shuffled()[1][0].seed) == (7, 7, 7)


def test_data_that_is_made_first_and_loaded_weights_leave_the_seed_to_the_run(tmp_path):
    (model, (data,)), (trainer, _) = shuffled(), noisy()
    trainer.save_weights(tmp_path / "a.weights.h5")
    keras.utils.set_random_seed(7)
    model.fit(data, verbose=0)
    (trainer := noisy()[0]).load_weights(tmp_path / "a.weights.h5")
    assert (data.seed, trainer.seed) == (7, 7)


def test_members_of_other_processes_need_a_seed_for_their_folds():
    keras.utils.set_random_seed(1)
    with pytest.raises(ValueError, match="`seed` must be given with `folds` and `fit_member`"):
        bagged(folds=True)[0].fit_member(0, X, Y)


def test_generate_draws_new_noise_unless_it_is_given_a_seed():
    model, twin = gan(), gan()
    first, second = model.generate(4), model.generate(4)
    assert not np.isin(first, second).any()
    np.testing.assert_equal([twin.generate(4), twin.generate(4)], [first, second])
    np.testing.assert_equal(model.generate(4, seed=3), model.generate(4, seed=3))


class Followed(kerasx.Trainer):
    """`calls` counts those of `after_batch`, and `target` sums the updates' numbers and results."""

    def compute_objectives(self, x, step):
        return {name: -self.networks[name](x) for name in "ab"}

    def after_batch(self, batches):
        self.networks["calls"].weights[0].assign_add(ops.ones((1, 1)))

    def after_update(self, name, updates):
        if name == "a":
            own = self.networks["a"].weights[0] + 100 * ops.cast(updates, "float32")
            self.networks["target"].weights[0].assign_add(own)


@pytest.mark.parametrize(
    "replicas", [False, pytest.param(True, marks=pytest.mark.only("tensorflow"))]
)
def test_a_target_follows_once_for_each_update(replicas, request):
    with request.getfixturevalue("mirrored").scope() if replicas else nullcontext():
        model = Followed({name: one() for name in ("a", "b", "calls", "target")})
        each = {n: SGD(1.0, gradient_accumulation_steps=k) for n, k in (("a", 4), ("b", 2))}
        model.compile(each)
    model.fit(np.ones((16, 1)), batch_size=2, verbose=0)
    assert [values(network.weights)[0].item() for network in model.networks.values()] == [
        2,
        4,
        4,
        1 + 2 + 100,
    ]
