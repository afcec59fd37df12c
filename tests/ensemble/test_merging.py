import tracemalloc

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

from kerasx.ensemble import Ensemble, effective, merge_models
from tests.helpers import assert_same_weights, counter, mlp, regression, seeded, values, w

X, _ = regression(9)


def tuned(seed, make=mlp):
    model, rng = make(), np.random.default_rng(seed)
    model.set_weights([x + 0.1 * rng.normal(size=x.shape) for x in model.get_weights()])
    return model


def ties(base, each, weights, density):
    changes = (each - base).reshape(len(each), -1)
    for change in changes:
        change[np.argsort(-np.abs(change))[max(round(density * change.size), 1) :]] = 0
    agrees = (np.sign(changes) == np.sign(weights @ changes)) & (changes != 0)
    return ((weights @ (changes * agrees)) / np.maximum(weights @ agrees, 1e-30)).reshape(
        base.shape
    )


def slerp(a, b, t):
    angle = np.arccos(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))
    return (np.sin((1 - t) * angle) * a + np.sin(t * angle) * b) / np.sin(angle)


BY_HAND = {
    "ties": lambda base, each, w: base + 0.7 * ties(base, each, w, 0.4),
    "mean": lambda base, each, w: np.average(each, 0, w),
    "task_arithmetic": lambda base, each, w: base + 0.7 * np.tensordot(w, each - base, 1),
    "slerp": lambda base, each, w: slerp(*each, w[1] / w.sum()),
    "slerp from a base": lambda base, each, w: base + 0.7 * slerp(*each - base, w[1] / w.sum()),
}


@pytest.mark.compiled("ties")
@pytest.mark.parametrize("name", BY_HAND)
@given(st.lists(st.floats(0.1, 3), min_size=3, max_size=3), st.sampled_from([5, 2**16]))
def test_each_method_agrees_with_numpy(name, weights, block):
    weights = np.array(weights[: 2 if "slerp" in name else 3])
    base, models = mlp(), [tuned(seed) for seed in range(len(weights))]
    how = {} if name in ("mean", "slerp") else {"base": base, "scale": 0.7}
    how |= {"density": 0.4} if name == "ties" else {}
    before = [model.get_weights() for model in (base, *models)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(effective, "_BLOCK", block)
        merged = merge_models(models, name.split()[0], weights=weights, **how)
    same = [np.array(each, float) for each in zip(*before, strict=True)]
    assert_same_weights(merged, [BY_HAND[name](x[0], x[1:], weights) for x in same])
    for model, own in zip((base, *models), before, strict=True):
        assert_same_weights(model, own, 0)


@pytest.mark.parametrize("method", ["slerp", "mean", "task_arithmetic", "ties"])
def test_what_no_model_changed_stays_exactly(method):
    class Masked(keras.Layer):
        def build(self, shape):
            self.mask = self.add_weight((8,), keras.initializers.Constant(-np.inf), trainable=False)
            self.count = self.add_weight((), "ones", "int32", trainable=False)

        def call(self, x):
            return x

    base, *models = (mlp(middle=[Masked()]) for _ in range(3))
    how = {} if method in ("mean", "slerp") else {"base": base}
    assert_same_weights(merge_models(models, method, weights=[1, 2], **how), base, 0)


@pytest.mark.parametrize(
    ("how", "gamma", "merged_variance"),
    [
        ({"scale": 0.25}, 1.5, 0.6),
        ({}, 3, 0.2),
        ({"scale": 0}, 1, 1),
        ({"weights": [0, -1]}, 0, 1),
        ({"weights": [1, -1]}, 1, 0.1),
    ],
)
def test_statistics_are_averaged_and_never_extrapolated(how, gamma, merged_variance):
    base, *models = (mlp(middle=[layers.BatchNormalization(name="norm")]) for _ in range(3))
    for model, variance in zip(models, (0.1, 0.3), strict=True):
        model.get_layer("norm").set_weights([np.full(8, x) for x in (2, 0, 0, variance)])
    merged = merge_models(models, "task_arithmetic", base=base, **how).get_layer("norm")
    assert_same_weights(merged, [np.full(8, x) for x in (gamma, 0, 0, merged_variance)])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: layers.Activation(["relu", "tanh"][n]),
        lambda n: layers.Rescaling(n + 1),
        lambda n: layers.Normalization(axis=None, mean=n, variance=1),
    ],
)
def test_layers_that_compute_differently_are_refused(make):
    with pytest.raises(ValueError, match="differ in their settings"):
        merge_models([mlp(middle=[make(n)]) for n in range(2)])


@pytest.mark.filterwarnings("error:.*differ in their settings")
def test_models_may_differ_in_how_they_were_regularized():
    models = [mlp(middle=[layers.Dropout(0.1)]), mlp()]
    models[0].get_layer("head").kernel_regularizer = keras.regularizers.L2()
    models[0].get_layer("hidden").trainable = False
    assert_same_weights(merge_models(models), mlp(), 0)


def with_lora(model, seed, rank=2):
    rng = np.random.default_rng(seed)
    for layer in model.layers:
        if hasattr(layer, "enable_lora"):
            layer.enable_lora(rank, lora_alpha=3)
    for weight in model.weights:
        if "lora" in weight.name:
            weight.assign(rng.normal(size=tuple(weight.shape)))
    return model


def of_each_layer():
    inputs = keras.Input((3,), dtype="int32")
    h = layers.Conv1D(4, 2, name="conv")(layers.Embedding(5, 4, name="table")(inputs))
    h = layers.EinsumDense("abc,cd->abd", (2, 3), name="einsum")(h)
    return seeded(keras.Model(inputs, layers.Dense(2, name="head")(h)), 0)


def kernels(model):
    return values(
        getattr(x, "kernel", None) if x.name != "table" else x.embeddings for x in model.layers[1:]
    )


def test_a_soup_of_adapters_has_the_mean_of_their_effective_kernels(tmp_path):
    members = [with_lora(of_each_layer(), seed, rank=seed + 1) for seed in range(2)]
    soup = Ensemble(members, member_weights=[1, 3]).uniform_soup()
    expected = [0.25 * a + 0.75 * b for a, b in zip(*map(kernels, members), strict=True)]
    assert_same_weights(kernels(soup), expected)
    soup.save(tmp_path / "soup.keras")
    assert_same_weights(kernels(keras.saving.load_model(tmp_path / "soup.keras")), expected)


def test_adapters_are_added_to_a_base_that_has_none():
    base, models = of_each_layer(), [with_lora(of_each_layer(), seed) for seed in range(2)]
    merged = merge_models(models, "task_arithmetic", weights=[1, -1], base=base)
    expected = [z + a - b for z, a, b in zip(*map(kernels, (base, *models)), strict=True)]
    assert_same_weights(merged, [*expected[:2], np.zeros(4), *expected[2:], np.zeros(2)])


def test_merged_layers_count_adapters_and_member_weights():
    members = [with_lora(of_each_layer(), seed) for seed in range(2)]
    expected = np.average([kernels(member)[-1] for member in members], 0, [1, 3])
    Ensemble(members, member_weights=[1, 3], merge_layers=["head"]).merge_sub_models()
    assert_same_weights([kernels(member)[-1] for member in members], [expected] * 2)


def test_a_member_of_weight_zero_is_in_no_soup():
    ensemble = Ensemble([counter() for _ in range(3)], member_weights=[0, 1, 3])
    ensemble.compile(loss="mae")
    for member, weight in zip(ensemble.members, [np.nan, 1, 5], strict=True):
        member.set_weights([np.full((1, 1), weight)])
    assert w(ensemble.uniform_soup()) == 4
    assert w(ensemble.greedy_soup((np.ones((1, 1)), np.full((1, 1), 4.25)))) == 4


@pytest.mark.compiled("ties")
@pytest.mark.parametrize("method", ["ties", "slerp", "task_arithmetic"])
def test_the_host_holds_less_than_one_model_beside_the_result(method):
    def make():
        return keras.Sequential([keras.Input((1024,)), *(layers.Dense(1024) for _ in range(4))])

    base, *models = (seeded(make(), 0) for _ in range(3 if method == "slerp" else 5))
    tracemalloc.start()
    merged = merge_models(models, method, base=base)
    # TensorFlow keeps an array that happens to be aligned as the weight itself, with no copy.
    in_result, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = 4 * merged.count_params()
    assert peak - in_result < size and in_result < 1.5 * size


def test_models_of_different_starts_need_force():
    models = [mlp(seed=seed, hidden=32) for seed in range(2)]
    with pytest.raises(ValueError, match=r"models\[0\] .* starting point"):
        merge_models(models)
    kernels = [model.get_weights()[0] for model in (merge_models(models, force=True), *models)]
    np.testing.assert_allclose(kernels[0], np.mean(kernels[1:], 0), atol=1e-6)


def quantized(seed):
    (model := tuned(seed)).quantize("int8")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: merge_models([mlp(), mlp(hidden=3)]), "architecture"),
        (lambda: merge_models([mlp()], "ties", base=mlp(hidden=3)), "base .* architecture"),
        (lambda: merge_models([quantized(0), quantized(1)]), "'hidden' is quantized"),
        (lambda: merge_models(mlp()), "`models` must be"),
        (lambda: merge_models([keras.Sequential([layers.Dense(1)])]), "built"),
        (lambda: merge_models([mlp()], "median"), "`method` must be"),
        (lambda: merge_models([mlp()], "ties"), "`base` must be"),
        (lambda: merge_models([mlp()], base=mlp()), "with a `base`"),
        (lambda: merge_models([mlp()], "slerp"), "two models"),
        (lambda: merge_models([mlp()], weights=[-1]), "`weights` must be"),
        (lambda: merge_models([mlp()], "task_arithmetic", base=mlp(), weights=[1, 2]), "1 numbers"),
        (lambda: merge_models([mlp()], density=0.5), "`density` must be"),
        (lambda: merge_models([mlp()], "ties", base=mlp(), density=0), "`density` must be"),
        (lambda: merge_models([mlp()], scale=2), "`scale` must be"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
