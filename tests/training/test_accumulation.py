"""Gradient accumulation: what a schedule counts, and micro-batches against one whole batch."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from keras.optimizers import SGD, Adam, LossScaleOptimizer

import kerasx
from kerasx import callbacks, optimizers, schedules
from tests.helpers import (
    BACKEND,
    Scores,
    assert_same_weights,
    count,
    counter,
    in_jobs,
    mlp,
    ones,
    outcome,
    regression,
    seeded,
    skip_on_old_keras,
    w,
)

LISTS = {
    "none": list,
    "plateau": lambda: [callbacks.ReduceLROnPlateau("loss", patience=99)],
    "annealing": lambda: [callbacks.ExponentialDecay(1.0)],
}


@pytest.mark.parametrize("listed", LISTS)
def test_a_kerasx_schedule_counts_updates(listed):
    model = counter(SGD(schedules.StepLR(1, 4), gradient_accumulation_steps=4))
    count(model, LISTS[listed](), 1, 16)
    assert (w(model), float(model.optimizer.learning_rate)) == pytest.approx((4, 0.1))


def test_a_kerasx_schedule_counts_updates_outside_fit_too():
    model = counter(SGD(schedules.StepLR(1, 4), gradient_accumulation_steps=4))
    for _ in range(16):
        model.train_on_batch(*ones())
    assert w(model) == 4


@pytest.mark.parametrize("listed", LISTS)
def test_a_keras_schedule_keeps_its_clock_on_a_stock_model(listed):
    rate = keras.optimizers.schedules.ExponentialDecay(1.0, 4, 0.1, staircase=True)
    count(model := counter(SGD(rate, gradient_accumulation_steps=4)), LISTS[listed](), 1, 16)
    assert w(model) == pytest.approx(1.111)


def test_a_reduced_keras_schedule_keeps_its_clock_afterwards():
    rate = keras.optimizers.schedules.ExponentialDecay(1.0, 2, 0.1, staircase=True)
    model = counter(SGD(rate, gradient_accumulation_steps=2))
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
    count(model, [Scores([1, 2]), plateau], 2, 2)
    count(model, [], 1, 2)
    assert w(model) == pytest.approx(1 + 0.1 + 0.5 * 0.01)


class Batches(keras.utils.PyDataset):
    def __init__(self, arrays, sizes):
        super().__init__()
        self.arrays, self.ends = arrays, np.cumsum([0, *sizes])

    def __len__(self):
        return len(self.ends) - 1

    def __getitem__(self, index):
        return tuple(array[self.ends[index] : self.ends[index + 1]] for array in self.arrays)


@pytest.mark.parametrize(("second", "expected"), [(2, 0.5), (0, 1)])
def test_masked_sequences_count_by_their_tokens(second, expected):
    x = np.zeros((2, 6, 1), "float32")
    x[0], x[1, :second] = 1, -1
    inputs = keras.Input((6, 1))
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = kerasx.Model(inputs, dense(layers.Masking()(inputs)))
    model.compile(SGD(1.0, gradient_accumulation_steps=2), lambda y, y_pred: -y_pred[..., 0])
    model.fit(x, x, 1, shuffle=False, verbose=0)
    assert w(model) == pytest.approx(expected, abs=1e-6)


def tagger(cls=kerasx.Model, seed=0):
    inputs = keras.Input((5,), dtype="int32")
    hidden = layers.Embedding(7, 3, mask_zero=True)(inputs)
    return seeded(cls(inputs, layers.Dense(4, kernel_regularizer="l2")(hidden)), seed)


def tokens(size, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.integers(1, 7, (size, 5)) * (np.arange(5) < rng.integers(1, 6, (size, 1)))
    return x.astype("int32"), rng.integers(0, 4, (size, 5)), rng.random((size, 5), "float32")


WRAPPERS = {
    "plain": lambda inner: inner,
    "scaled": lambda inner: LossScaleOptimizer(inner, 8.0),
    "wrapped": lambda inner: optimizers.SkipNonFinite(optimizers.Lookahead(inner, 2)),
}


def fit_in_parts(make, arrays, sizes, reduction="sum_over_batch_size", wrapper="plain"):
    """Two updates from micro-batches of `sizes`."""

    def optimizer():
        return WRAPPERS[wrapper](SGD(0.1, 0.5, gradient_accumulation_steps=len(sizes)))

    model = make()
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction))
    model.fit(Batches(arrays, sizes), epochs=2, shuffle=False, verbose=0)
    return model


@settings(max_examples=25 if BACKEND == "torch" else 2)
@given(
    st.lists(st.integers(1, 3), min_size=2, max_size=4),
    st.sampled_from(["mean_with_sample_weight", "sum", "sum_over_batch_size"]),
    st.sampled_from(list(WRAPPERS)),
    st.booleans(),
)
def test_a_model_gets_the_update_of_the_whole_batch(sizes, reduction, wrapper, in_ensemble):
    skip_on_old_keras("changes a mask in place, which breaks the gradient", "torch")

    def make():
        return kerasx.ensemble.Ensemble([tagger(keras.Model)]) if in_ensemble else tagger()

    arrays = tokens(sum(sizes))
    whole = stock(arrays, reduction, wrapper)
    assert_same_weights(fit_in_parts(make, arrays, sizes, reduction, wrapper), whole, 1e-4)


def stock(arrays, reduction="sum_over_batch_size", wrapper="plain"):
    model = tagger(keras.Model)
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction)
    model.compile(WRAPPERS[wrapper](SGD(0.1, 0.5)), loss)
    for _ in range(2):
        model.train_on_batch(*arrays)
    return model


@pytest.mark.only("tensorflow")
def test_on_two_replicas(mirrored):
    x, y, weights = tokens(8)
    # TensorFlow uses the memory of an aligned array as it is.
    memory = np.empty(weights.size + 16, "float32")
    aligned = memory[-memory.ctypes.data % 64 // 4 :][: weights.size].reshape(weights.shape)
    aligned[:] = weights
    with mirrored.scope():
        model = fit_in_parts(tagger, (x, y, aligned), [4, 1, 3])
    np.testing.assert_array_equal(aligned, weights)
    assert_same_weights(model, stock(tokens(8)), 1e-4)


class Penalized(layers.Layer):
    def call(self, x):
        self.add_loss(ops.sum(x**2))
        return x


def test_added_losses_are_sums_beside_a_summed_loss():
    models = [mlp(cls, middle=[Penalized()]) for cls in (keras.Model, kerasx.Model)]
    for model, steps, size in zip(models, (None, 3), (10, 4), strict=True):
        loss = keras.losses.MeanSquaredError("sum")
        model.compile(SGD(0.01, gradient_accumulation_steps=steps), loss)
        model.fit(*regression(10), size, shuffle=False, verbose=0)
    assert_same_weights(*models)


def test_a_trainer_counts_micro_batches_by_their_examples():
    class Regression(kerasx.Trainer):
        def compute_objectives(self, batch, step):
            x, y, weights = batch
            return {"net": weights * ops.mean((self.networks["net"](x) - y) ** 2, axis=1)}

    arrays = (*regression(9), np.linspace(0, 2, 9, dtype="float32"))
    trainer, whole = Regression({"net": mlp()}), mlp()
    trainer.compile({"net": SGD(0.1, gradient_accumulation_steps=3)})
    trainer.fit(Batches(arrays, [5, 1, 3]), shuffle=False, verbose=0)
    whole.compile(SGD(0.1), "mse")
    whole.train_on_batch(*arrays)
    assert_same_weights(trainer.networks["net"], whole)


def test_a_gan_counts_micro_batches_by_their_examples():
    class Noiseless(kerasx.gan.AlternatingGAN):
        def generator_inputs(self, noise, labels, training):
            return ops.ones_like(noise)

    def trained(sizes, steps):
        gan = Noiseless(mlp(seed=1, outputs=4), mlp(seed=2, outputs=1), 4, 1, "simultaneous")
        gan.compile(*(SGD(0.1, gradient_accumulation_steps=steps) for _ in range(2)))
        gan.fit(Batches(regression(9)[:1], sizes), shuffle=False, verbose=0)
        return gan.generator.get_weights() + gan.discriminator.get_weights()

    assert_same_weights(trained([7, 2], 2), trained([9], None))


def test_equal_micro_batches_give_what_keras_gives():
    models = [mlp(cls) for cls in (keras.Model, kerasx.Model)]
    for model in models:
        model.compile(Adam(0.01, gradient_accumulation_steps=3), "mse")
        model.fit(*regression(40), 4, 2, 0, shuffle=False)
    assert_same_weights(*models, 1e-6)


def test_the_weights_of_waiting_batches_are_resumed(tmp_path):
    def script(*listed):
        model = tagger()
        model.compile(SGD(0.1, gradient_accumulation_steps=3), "sparse_categorical_crossentropy")
        listed = [*listed, callbacks.TerminateOnNonFinite()]
        model.fit(*tokens(8)[:2], 2, 3, 0, listed, shuffle=False)
        return outcome(model)

    assert in_jobs(lambda job: script(job, callbacks.Resume(tmp_path)), 2, 2) == (script(), 12)
