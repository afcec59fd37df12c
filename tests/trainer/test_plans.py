import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from keras.optimizers import SGD, Adam

import kerasx
from kerasx import Phase, callbacks, schedules
from tests.helpers import BACKEND, assert_same_weights, count, values, w
from tests.helpers import counter as stock_counter
from tests.trainer import by_hand
from tests.trainer.nets import Given, counter, counters, counts, fit, uphill
from tests.trainer.recipes import RECIPES, X, Y, flat, net, pix2pix, sgd, weights_of

phases = st.builds(
    lambda names, every, start, length: Phase(
        names, every_batches=every, start_batch=start, end_batch=length and start + every + length
    ),
    st.sampled_from(["a", "b", ("a", "b")]),
    st.integers(1, 4),
    st.integers(0, 6),
    st.none() | st.integers(1, 4),
)


@settings(max_examples=25 if BACKEND == "torch" else 4)
@given(st.lists(phases, min_size=1, max_size=3), st.integers(1, 5), st.sampled_from([1, 3, "auto"]))
def test_each_entry_runs_when_it_is_due(drawn, batches, steps):
    plan = [*drawn, Phase("a", every_batches=7), Phase("b", start_batch=9)]
    model = counters(plan, steps_per_execution=steps)
    first, second = fit(model, 1, batches), fit(model, 2, batches)

    def turns(name, start, end):
        return sum(
            (n + 1) % p.every_batches == 0 and p.start_batch <= n < (p.end_batch or 99)
            for p in plan
            for n in range(start, end)
            if name in p.networks
        )

    assert counts(model) == [turns(name, 0, 3 * batches) for name in "ab"]
    for name in "ab":
        busy = [turns(name, e * batches, (e + 1) * batches) > 0 for e in range(3)]
        logged = first.get(f"{name}_loss", []) + second.get(f"{name}_loss", [])
        assert len(logged) == sum(busy)
        assert np.isfinite(logged).all()


@pytest.mark.parametrize(
    ("plan", "expected"),
    [(None, [1, 2]), (["b", "a"], [2, 1]), ([("a", "b")], [1, 1]), (["a", "b", "a"], [4, 2])],
)
def test_an_entry_sees_the_updates_before_it(plan, expected):
    def chasing(networks, x, step):
        a, b = networks["a"](x), networks["b"](x)
        return {"a": -a * (1 + b), "b": -b * (1 + a)}

    model = counters(plan, chasing)
    fit(model, batches=1)
    assert counts(model) == expected


def test_a_penalty_in_an_entry_of_its_own_matches_a_loop_by_hand():
    """The penalty does not reach the last bias, which momentum must move on every backend."""
    recipe, model = RECIPES["Pix2Pix"], pix2pix(cls="PenalizedPix2Pix")
    plan = ["critic", Phase("critic", every_batches=2, name="penalty"), "generator"]
    model.compile({"critic": sgd, "generator": sgd}, plan)

    def objectives(w, batch, noise, count):
        if noise.entry != 1:
            return recipe.by_hand(w, batch, noise, count)
        kernel, _, head, _ = critic = w["critic"]
        slope = (1 - by_hand.hidden(critic, np.hstack(batch)) ** 2) * head.T @ kernel[3:].T
        return {"critic": 2 * np.sum(slope**2) / len(slope)}

    def due(count):
        return [(0, ["critic"]), *[(1, ["critic"])] * (count % 2), (2, ["generator"])]

    expected, _ = by_hand.train(objectives, weights_of(model), due, recipe.batches(4))
    model.fit(X, Y, 4, shuffle=False, verbose=0)
    assert_same_weights(flat(weights_of(model)), flat(expected), 2e-5)


@pytest.mark.parametrize("trained", [["a"], ["a", "b"]])
def test_a_resting_or_frozen_network_keeps_all_its_state(trained):
    def chained(networks, x, step):
        y = networks["b"](networks["a"](x, training=step.training), training=step.training)
        return dict.fromkeys("ab", ops.square(y - 1))

    def middle():
        return [layers.BatchNormalization(), layers.SpectralNormalization(layers.Dense(3))]

    model = Given({"a": net(1, middle=middle), "b": net(2, middle=middle)}, chained)
    plan = ["a", Phase("b", start_batch=4)][: len(trained)]
    model.compile(dict.fromkeys(trained, lambda: Adam(0.1, weight_decay=0.1)), plan)
    before = weights_of(model)
    model.fit(X, None, 4, validation_data=Y, verbose=0)
    after = weights_of(model)
    assert_same_weights(after["b"], before["b"], 0)
    assert not np.allclose(after["a"][4], before["a"][4])  # The moving mean.
    assert model.networks["b"].trainable
    if "b" in trained:
        assert not any(v.any() for v in values(model.get_optimizer("b").variables[2:]))
        model.fit(X, None, 4, verbose=0)
        assert not np.allclose(weights_of(model)["b"][4], before["b"][4])


def test_one_objective_that_is_nan_leaves_the_other_of_its_pass_alone():
    def objectives(networks, x, step):
        a, b = networks["a"](x), networks["b"](x)
        return {"a": -a, "b": ops.sqrt(-1 - a * a - b * b)}

    model = counters([("a", "b")], objectives)
    fit(model)
    assert counts(model)[0] == 4


def test_a_gradient_of_the_users_own_works_in_a_shared_pass():
    @ops.custom_gradient
    def reversed_(x):
        return x + 0, lambda *args, upstream=None: -(args[0] if upstream is None else upstream)

    def objectives(networks, x, step):
        return {"a": reversed_(networks["a"](x)), "b": networks["b"](x)}

    model = counters([("a", "b")], objectives)
    fit(model)
    assert counts(model) == [4, -4]


def test_a_new_plan_takes_over_and_the_count_goes_on():
    model = counters(["a", Phase("b", start_batch=6)])
    fit(model)
    model.compile({"b": SGD(1.0)}, [Phase("b", start_batch=6)])
    assert "a_loss" not in fit(model)
    assert counts(model) == [4, 2]


@pytest.mark.parametrize(("clock", "expected"), [("steps", 1 + 1 / 2), ("batches", 1 / 4 + 1 / 32)])
def test_annealing_counts_updates_or_batches(clock, expected):
    model = counters(["a", Phase("b", every_batches=3)])
    fit(model, 2, 3, callbacks=[callbacks.ExponentialDecay(2, clock=clock)])
    np.testing.assert_allclose(counts(model), [2 - 1 / 32, expected], rtol=1e-6)


def test_on_a_stock_model_the_batch_clock_counts_accumulated_batches():
    model = stock_counter(SGD(1.0, gradient_accumulation_steps=2))
    count(model, [callbacks.ExponentialDecay(2, clock="batches")], 1, 4)
    assert w(model) == pytest.approx(1 / 2 + 1 / 8)


def test_an_open_ended_schedule_spans_each_networks_own_updates():
    model = Given({"a": counter(), "b": counter()}, uphill)
    plan = ["a", "a", Phase("b", every_batches=2)]
    model.compile(
        dict.fromkeys("ab", lambda: SGD(schedules.WarmupDecay(1.0, decay="linear"))), plan
    )
    fit(model, 2)
    np.testing.assert_allclose(counts(model), [16 / 2, 4 / 2], rtol=1e-5)


def test_callbacks_take_a_networks_name_and_leave_a_frozen_one_alone():
    model = Given({"a": counter(), "b": counter(), "frozen": counter(0.1)}, uphill)
    model.compile({"a": SGD(1.0), "b": SGD(1.0)}, ["a", "a", "b"])
    listed = [callbacks.PolyakAveraging(layer="a"), callbacks.ExponentialDecay(2, optimizer="b")]
    fit(model, callbacks=listed)
    assert counts(model) == [np.mean([2, 4, 6, 8]), 2 - 1 / 8, np.float32(0.1)]


def test_unfreeze_thaws_a_part_of_one_network():
    def two_parts():
        inputs = keras.Input((1,))
        return keras.Model(inputs, counter()(inputs) + counter(name="late")(inputs))

    model = Given({"a": two_parts(), "b": counter()}, uphill)
    model.compile({"a": SGD(1.0), "b": SGD(1.0)})
    fit(model, 3, callbacks=[kerasx.callbacks.Unfreeze({2: "late"})])
    assert [x.item() for x in flat(weights_of(model))] == [12, 4, 12]


def test_a_target_network_follows_after_each_batch():
    class Following(Given):
        def after_batch(self, batches):
            (own,), (other,) = self.networks["target"].weights, self.networks["a"].weights
            own.assign(0.5 * own + 0.5 * other + ops.cast(batches, "float32"))

    def objectives(networks, x, step):
        return {"a": ops.square(networks["a"](x) - networks["target"](x))}

    model = Following({"a": counter(1.0), "target": counter()}, objectives)
    model.compile({"a": SGD(0.1)})
    fit(model)
    a, target = 1, 0
    for batch in range(4):
        a -= 0.2 * (a - target)
        target = (target + a) / 2 + batch
    np.testing.assert_allclose(counts(model), [a, target], rtol=1e-6)


def test_use_ema_leaves_a_network_that_has_yet_to_learn():
    model = Given({"a": counter(), "b": counter(3.0)}, uphill)
    model.compile(dict.fromkeys("ab", lambda: SGD(use_ema=True)), ["a", Phase("b", start_batch=9)])
    history = fit(
        model, validation_data=X[:1, :1] ** 0, callbacks=[keras.callbacks.SwapEMAWeights()]
    )
    assert (history["val_b_loss"], counts(model)[1]) == ([-3], 3)


def test_saves_do_not_depend_on_the_order_of_the_dicts(tmp_path):
    def make(names):
        model = Given({name: counter() for name in names}, uphill)
        model.compile({name: SGD(1.0, 0.5) for name in names}, ["a", "a", "b"])
        return model

    first, loaded, resumed = make("ab"), make("ba"), make("ba")
    fit(first, callbacks=[callbacks.Resume(tmp_path)])
    first.save_weights(tmp_path / "first.weights.h5")
    loaded.load_weights(tmp_path / "first.weights.h5")
    fit(first), fit(loaded), fit(resumed, 2, callbacks=[callbacks.Resume(tmp_path)])
    assert counts(first)[::-1] == counts(loaded) == counts(resumed)


def test_lists_of_results_are_in_the_order_of_metrics_names():
    model = counters(["b", "b", "a"])
    fit(model)
    found = model.evaluate(X[:1, :1] ** 0, verbose=0)
    assert dict(zip(model.metrics_names, found, strict=True)) == {"a_loss": -4, "b_loss": -8}
    model.reset_metrics()
    found = model.train_on_batch(X[:1, :1] ** 0)
    assert dict(zip(model.metrics_names, found, strict=True)) == {"a_loss": -4, "b_loss": -8.5}
