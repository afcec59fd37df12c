import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam, LossScaleOptimizer

from kerasx import callbacks
from kerasx.optimizers import Averaged, LayerwiseDecay, Lookahead, RateMultipliers
from tests.helpers import (
    Scores,
    Trail,
    assert_same_weights,
    count,
    counter,
    mlp,
    regression,
    values,
    w,
)

X, Y = regression(16)


def trained(optimizer, model=None, epochs=3):
    model = model or mlp()
    model.compile(optimizer(model) if callable(optimizer) else optimizer, "mse")
    model.fit(X, Y, 8, epochs, 0, shuffle=False)
    return model


def gradients(weights, x, y):
    """Those of `mlp` under the mean squared error, in NumPy."""
    w1, b1, w2, b2 = weights
    hidden = np.tanh(x @ w1 + b1)
    d_out = 2 * (hidden @ w2 + b2 - y) / y.size
    d_hidden = d_out @ w2.T * (1 - hidden**2)
    return [x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_out, d_out.sum(0)]


def batches(epochs=3):
    return [(X[i : i + 8], Y[i : i + 8]) for i in (0, 8)] * epochs


def test_lookahead_matches_numpy():
    fast = slow = mlp().get_weights()
    for step, batch in enumerate(batches(4), 1):
        fast = [a - 0.1 * g for a, g in zip(fast, gradients(fast, *batch), strict=True)]
        if step % 3 == 0:
            fast = slow = [s + 0.4 * (f - s) for s, f in zip(slow, fast, strict=True)]
    assert_same_weights(trained(Lookahead(SGD(0.1), 3, 0.4), epochs=4), fast)


def test_lookahead_counts_updates_and_is_steered():
    model, trail = counter(Lookahead(SGD(1.0, gradient_accumulation_steps=2), 2)), Trail()
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=0)
    count(model, [Scores([1, 1, 0, -1]), plateau, trail], 4, steps=2)
    assert trail.epochs == [1, 1, 1.5, 1.5]


def test_multipliers_match_numpy():
    weights, factors = mlp().get_weights(), [0.5, 1.5, 1, 3]
    for batch in batches():
        steps = zip(weights, factors, gradients(weights, *batch), strict=True)
        weights = [a - 0.1 * factor * g for a, factor, g in steps]
    model = trained(
        lambda m: RateMultipliers(SGD(0.1), [(m.get_layer("hidden"), 0.5), ("bias", 3)])
    )
    assert_same_weights(model, weights)
    assert model.optimizer.summary().splitlines()[2].split() == ["hidden/bias", "1.5", "0.15"]


@pytest.mark.only("torch", reason="PyTorch is the oracle")
def test_multipliers_match_pytorchs_parameter_groups():
    import torch

    w1, b1, w2, b2 = weights = [torch.tensor(a, requires_grad=True) for a in mlp().get_weights()]
    groups = [{"params": [w1, b1], "lr": 0.001}, {"params": [w2, b2], "lr": 0.01}]
    optimizer = torch.optim.AdamW(groups, eps=1e-12, weight_decay=0.5)
    for x, y in batches():
        optimizer.zero_grad()
        output = torch.tanh(torch.tensor(x) @ w1 + b1) @ w2 + b2
        torch.nn.functional.mse_loss(output, torch.tensor(y)).backward()
        optimizer.step()
    inner = keras.optimizers.AdamW(0.01, weight_decay=0.5, epsilon=1e-12)
    model = trained(RateMultipliers(inner, {"hidden": 0.1}))
    assert_same_weights(model, [weight.detach().numpy() for weight in weights])


def test_multipliers_scale_adams_update_before_the_constraint():
    model = counter(RateMultipliers(Adam(1.0), {"kernel": 0.25}))
    model.weights[0].constraint = keras.constraints.MaxNorm(0.6)
    trail = Trail()
    count(model, [trail], 3)
    assert trail.epochs == pytest.approx([0.25, 0.5, 0.6], rel=1e-4)


@pytest.mark.parametrize("layers", [lambda model: None, lambda model: model])
def test_layerwise_decay(layers):
    expected = trained(RateMultipliers(Adam(0.01), {"hidden": 0.3}))
    assert_same_weights(trained(lambda m: LayerwiseDecay(Adam(0.01), 0.3, layers(m))), expected)


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"hidden/kernel.*'hid'"):
        trained(RateMultipliers(SGD(), {"hid": 0.5}))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"decay": 0.5, "warmup": False}, 3.125), ({"start_step": 1}, 3), ({"every_steps": 2}, 3)],
)
def test_averaging_in_a_loop_of_ones_own(arguments, expected):
    weight = keras.Variable(0.0)
    optimizer = Averaged(SGD(1.0), **arguments)
    for _ in range(4):
        optimizer.apply([keras.ops.convert_to_tensor(-1.0)], [weight])
    with optimizer.averaged_weights():
        assert values([weight]) == [expected]
    assert values([weight]) == [4]
    optimizer.finalize_variable_values([weight])
    assert values([weight]) == [expected]


def nest(inner, outer=lambda optimizer: optimizer):
    multiplied = RateMultipliers(inner(Adam(0.01)), {"head": 0.5})
    return outer(Averaged(Lookahead(multiplied, 4), 0.5))


@pytest.mark.compiled("both")
@pytest.mark.parametrize("where", ["inside", "outside", "both"])
def test_nesting_with_loss_scaling_saves_and_trains_on(where, tmp_path, recwarn):
    def scaled(optimizer):
        return LossScaleOptimizer(optimizer, 64.0)

    def same(optimizer):
        return optimizer

    model = trained(
        nest(same if where == "outside" else scaled, same if where == "inside" else scaled)
    )
    assert_same_weights(model, trained(nest(same)))
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    for each in (model, loaded):
        each.fit(X, Y, 8, 2, 0, shuffle=False)
    assert_same_weights(model, loaded, 1e-6)
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_two_averages_are_refused():
    model = counter(Averaged(SGD(1.0)))
    with pytest.raises(ValueError, match="Use one of the two"):
        count(model, [callbacks.PolyakAveraging()], 1)
    assert w(model) == 0


def test_a_layer_made_of_layers_is_one_depth():
    inputs = keras.Input((3, 4))
    attended = keras.layers.MultiHeadAttention(1, 2)(*[keras.layers.Dense(4)(inputs)] * 2)
    model = keras.Model(inputs, keras.layers.Dense(1)(attended))
    rows = LayerwiseDecay("sgd", 0.5).summary(model.trainable_variables).splitlines()[1:]
    assert [float(row.split()[1]) for row in rows] == [0.25] * 2 + [0.5] * 8 + [1] * 2
