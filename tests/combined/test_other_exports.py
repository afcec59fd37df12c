"""The exports that test_contract.py leaves, several to a compiled fit that is ended and resumed."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kerasx
from kerasx import callbacks, ensemble, gan, schedules
from kerasx.metrics import ExpectedCalibrationError
from tests.combined import test_contract
from tests.gan.test_augmentation import IMAGES, adaptive, image_gan
from tests.helpers import BACKEND, in_jobs, mlp, ones, outcome, regression, values
from tests.jobs import translator
from tests.schedules.test_contract import EXAMPLES as SCHEDULES
from tests.test_public import public

X, Y = regression(12)
LABELS = Y.argmax(axis=1)
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
GAN_LOSSES = list(public(gan.losses).values())
COMPILED = {"run_eagerly": False, "jit_compile": BACKEND != "torch"}


def classifier():
    model, metric = mlp(kerasx.Model), ExpectedCalibrationError(from_logits=True)
    model.compile(SGD(0.1, 0.5), CROSS_ENTROPY, metrics=[metric], **COMPILED)
    return model, (X, LABELS)


def trainer():
    model, plan = translator()
    model.compile({"critic": SGD(0.1, 0.5), "generator": SGD(0.1, 0.5)}, plan, **COMPILED)
    return model, (X, Y)


def all_losses(real, fake):
    return tuple(map(sum, zip(*(loss(real, fake) for loss in GAN_LOSSES), strict=True)))


def augmented_gan():
    return image_gan(adaptive(), 0.001, loss=all_losses, **COMPILED), IMAGES


def stacked_ensemble():
    model = ensemble.Ensemble([mlp(seed=1), mlp(seed=2)], combine=ensemble.Stacking())
    model.compile(lambda: SGD(0.1, 0.5), "mse", **COMPILED)
    return model, (X, Y)


# Each model, and the exports that it has in it.
MODELS = {
    classifier: [kerasx.Model, ExpectedCalibrationError, kerasx.data.batches, kerasx.fit],
    trainer: [kerasx.Trainer, kerasx.Phase],
    augmented_gan: [gan.AlternatingGAN, gan.DiffAugment, *GAN_LOSSES],
    stacked_ensemble: [ensemble.Ensemble, ensemble.Stacking],
}
# These work before or after a fit, and have nothing to resume. tests/cluster has `distribute`.
OUTSIDE_A_FIT = [
    *(public(kerasx.distribute) | public(kerasx.flags) | public(kerasx.plots)).values(),
    *public(kerasx.runs).values(),
    *(gan.choose_parzen_sigma, gan.frechet_distance, gan.kernel_distance),
    *(gan.parzen_log_likelihood, gan.precision_recall),
    *(ensemble.merge_models, kerasx.find_learning_rate, kerasx.tune),
]


def test_no_export_is_left_out():
    tested = [*test_contract.EXPORTS, *map(type, SCHEDULES), schedules.Schedule, *OUTSIDE_A_FIT]
    tested += [export for exports in MODELS.values() for export in exports]
    assert [name for name, export in public().items() if export not in tested] == []


@pytest.mark.parametrize("make", MODELS)
def test_a_model_resumes_exactly_within_an_epoch(make, tmp_path):
    def script(*listed):
        model, data = make()
        held_out = regression(8, seed=1) if make is stacked_ensemble else None
        how = {"epochs": 2, "validation_data": held_out, "callbacks": listed, "verbose": 0}
        kerasx.fit(model, kerasx.data.batches(data, 3), **how)
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
        return outcome(model)

    resumed, calls = in_jobs(lambda job: script(job, callbacks.Resume(tmp_path)), 5)
    assert calls == 8
    assert resumed == script(callbacks.TerminateOnNonFinite())  # Which logs the rate too.


def test_each_schedule_is_followed_in_the_step_and_resumed(tmp_path):
    """Each schedule sets the gradient of one weight, which ends as the sum of its values."""

    def script(job):
        driven = [keras.Variable(0.0, trainable=False, name=type(s).__name__) for s in SCHEDULES]
        dense = layers.Dense(len(driven), use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), dense])

        def loss(_, outputs):
            return -ops.sum(outputs * ops.stack([each.value for each in driven]), axis=-1)

        model.compile(SGD(1.0), loss, **COMPILED)
        listed = [*map(callbacks.Anneal, driven, SCHEDULES), job, callbacks.Resume(tmp_path)]
        model.fit(*ones(4), batch_size=1, epochs=2, callbacks=listed, verbose=0)
        return model.get_weights()[0][0]

    sums, calls = in_jobs(script, 5)
    assert calls == 8
    expected = np.sum(values(schedule(range(8)) for schedule in SCHEDULES), axis=1)
    np.testing.assert_allclose(sums, expected, rtol=1e-5)
