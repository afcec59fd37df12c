"""`WarmupDecay`: its formula, and the length of the run that it takes from `fit`."""

import math
from fractions import Fraction

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras.optimizers import SGD

import kerasx
from kerasx import flags
from kerasx import schedules as s
from kerasx.callbacks import Resume
from kerasx.ensemble import Ensemble
from kerasx.schedules import WarmupDecay
from tests.gan.nets import small_gan, train, updates
from tests.helpers import BACKEND, Interrupt, count, counter, downhill, ones, w

pytestmark = pytest.mark.filterwarnings("error:.*total_steps")
EAGER = {"run_eagerly": True, "jit_compile": False}  # Where only the counting is under test.


def by_hand(total, warmup="0.25", decay="cosine", peak=1.0, end=0.0):
    """The rates of steps 0 to `total`."""
    rise = math.ceil(Fraction(warmup) * total)
    p = np.linspace(0, 1, total - rise + 1) if rise < total else np.ones(1)
    left = (1 + np.cos(np.pi * p)) / 2 if decay == "cosine" else 1 - p
    return np.concatenate([peak * np.arange(rise) / max(rise, 1), end + (peak - end) * left])


def rate(**arguments):
    return WarmupDecay(1.0, 0.25, **arguments)


def assert_ran(model, schedule, total):
    assert schedule.total_steps == total == int(model.optimizer.iterations)
    assert w(model) == pytest.approx(by_hand(total)[:-1].sum(), rel=1e-5)


@given(st.integers(1, 300), st.integers(0, 100), st.sampled_from(["cosine", "linear"]))
@example(100, 7, "linear")
@example(1, 0, "cosine")
@example(4, 100, "cosine")
def test_formula(total, percent, decay):
    rates = WarmupDecay(0.5, percent / 100, decay, total, 0.125)(range(302))
    expected = [*by_hand(total, f"{percent}/100", decay, 0.5, 0.125), *[0.125] * (301 - total)]
    np.testing.assert_allclose(keras.ops.convert_to_numpy(rates), expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Your input ran out")
@settings(max_examples=25 if BACKEND == "torch" else 2)
@given(
    examples=st.integers(8, 14),
    steps=st.none() | st.integers(2, 8),
    each=st.integers(1, 3),
    accumulation=st.sampled_from([None, 2]),
    epochs=st.integers(1, 4),
    first=st.integers(0, 2),
    split=st.sampled_from([0.0, 0.3]),
    source=st.sampled_from(["arrays", "batches"]),
)
@example(14, 2, 3, 2, 4, 1, 0.0, "arrays")
def test_the_run_ends_where_the_schedule_does(
    examples, steps, each, accumulation, epochs, first, split, source
):
    optimizer = SGD(schedule := rate(), gradient_accumulation_steps=accumulation)
    model = counter(optimizer, steps_per_execution=each)
    x, y = ones(examples)
    data = {"x": x, "y": y, "batch_size": 2, "validation_split": split}
    data = data if source == "arrays" else {"x": kerasx.data.batches((x, y), 2)}
    model.fit(**data, epochs=first + epochs, initial_epoch=first, steps_per_epoch=steps, verbose=0)
    assert_ran(model, schedule, int(optimizer.iterations))


def test_data_of_unknown_length_needs_steps_and_a_failed_fit_sets_nothing():
    def stream():
        while True:
            yield ones()

    model = counter(SGD(schedule := rate()), **EAGER)
    with pytest.raises(ValueError, match=r"`total_steps` must be given to use .* before `fit`"):
        schedule(0)
    with pytest.raises(ValueError, match=r"`total_steps` .*`steps_per_epoch`.* length is unknown"):
        model.fit(stream(), verbose=0)
    with pytest.raises(KeyboardInterrupt):
        count(model, [Interrupt(0)], epochs=9)
    model.fit(stream(), epochs=2, steps_per_epoch=4, verbose=0)
    assert_ran(model, schedule, 8)


@pytest.mark.only("tensorflow")
def test_datasets():
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(ones(10)).batch(2)
    model = counter(SGD(schedule := rate(), gradient_accumulation_steps=2), kerasx.Model)
    model.fit(data, epochs=3, shuffle=False, verbose=0)
    assert_ran(model, schedule, 7)
    for endless in (data.repeat(), data.filter(lambda x, y: True)):
        with pytest.raises(ValueError, match="length is unknown"):
            counter(SGD(rate())).fit(endless, shuffle=False, verbose=0)


def test_a_loaded_model_goes_on_and_is_refused_past_the_end(tmp_path):
    counter(SGD(rate())).save(tmp_path / "untrained.keras")
    model = keras.saving.load_model(tmp_path / "untrained.keras")
    with pytest.raises(KeyboardInterrupt):
        count(model, [Interrupt(1)], epochs=3, steps=4)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.optimizer.get_config()["learning_rate"]["config"]["total_steps"] == 12
    history = count(model, [], epochs=3, steps=4, initial_epoch=1)
    assert history["learning_rate"] == pytest.approx(by_hand(12)[[7, 11]], rel=1e-5)
    with pytest.raises(ValueError, match=r"learning rate of 0.*step 12.*step 16"):
        count(model, [], epochs=2, steps=2)
    assert w(model) == pytest.approx(by_hand(12).sum())


def test_a_fit_that_goes_past_a_given_total_is_warned_of_once():
    model = counter(SGD(WarmupDecay(1.0, total_steps=3)), **EAGER)
    with pytest.warns(UserWarning, match="to step 6, past its total_steps=3") as caught:
        count(model, [], epochs=3, steps=2)
    assert sum("total_steps" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("fit", [{"epochs": 2}, {"epochs": 4, "initial_epoch": 2}])
def test_a_second_fit_trains_on_the_curve_of_both(fit):
    model = counter(SGD(schedule := rate()))
    count(model, [], epochs=2, steps=3)
    count(model, [], steps=3, **fit)
    assert schedule.total_steps == 12
    assert w(model) == pytest.approx(by_hand(6).sum() + by_hand(12)[6:].sum())


def test_a_second_fit_after_an_early_end_goes_on_from_there_and_saves_that(tmp_path):
    model = counter(SGD(WarmupDecay(1.0, 0, "linear")), **EAGER)
    with pytest.raises(KeyboardInterrupt):
        count(model, [Interrupt(2)], epochs=4)
    rates = count(model, [], epochs=5)["learning_rate"]
    assert rates == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1])
    model.save(tmp_path / "model.keras")
    config = keras.saving.load_model(tmp_path / "model.keras").optimizer.get_config()
    loaded = keras.saving.deserialize_keras_object(config["learning_rate"])
    assert list(map(float, loaded(np.arange(8)))) == pytest.approx([1, 0.75, *rates, 0])


def test_counts_from_where_the_optimizer_is_and_a_new_optimizer_gets_its_own_length():
    model = counter(SGD(0.0, gradient_accumulation_steps=2), **EAGER)
    count(model, [], epochs=1, steps=5)
    model.optimizer.learning_rate = schedule = rate()
    count(model, [], epochs=2, steps=5, initial_epoch=1)
    assert schedule.total_steps == 5
    assert w(model) == pytest.approx(by_hand(5)[2:].sum())
    for steps in (3, 8):
        count(again := counter(SGD(schedule), **EAGER), [], epochs=1, steps=steps)
        assert (w(again), schedule.total_steps) == (pytest.approx(by_hand(steps).sum()), 5)


@pytest.mark.parametrize("same_model", [False, True])
def test_a_script_that_is_run_again_has_the_same_total(tmp_path, same_model):
    model = counter(SGD(schedule := rate()), **EAGER)
    with pytest.raises(KeyboardInterrupt):
        count(model, [Resume(tmp_path), Interrupt(3)], epochs=5, steps=2, initial_epoch=1)
    model = model if same_model else counter(SGD(schedule := rate()), **EAGER)
    count(model, [Resume(tmp_path)], epochs=5, steps=2, initial_epoch=1)
    assert_ran(model, schedule, 8)


def test_wrappers_flags_and_the_range_test():
    schedule = flags.parse_schedule("WarmupDecay(1.0, warmup=0.25)")
    inner = flags.parse_optimizer("Lookahead(SGD(), sync_period=99)")(schedule)
    model = counter(keras.optimizers.LossScaleOptimizer(inner))
    kerasx.find_learning_rate(model, ones(4), steps=10, verbose=0)
    assert schedule.total_steps is None
    count(model, [], epochs=2, steps=3)
    assert_ran(model, schedule, 6)
    kerasx.find_learning_rate(model, ones(4), steps=10, verbose=0)
    assert repr(flags.parse_schedule(repr(schedule))).endswith("total_steps=6)")


class Halved(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule):
        self.schedules = [schedule]

    def __call__(self, step):
        return self.schedules[0](step) / 2


@pytest.mark.parametrize(
    ("around", "total"),
    [
        (lambda part: s.Product(part, 0.5), 7),
        (lambda part: s.PerEpoch(part, 2), 4),
        (lambda part: s.Shifted(part, 3), 10),
        (lambda part: s.LinearWarmup(s.Shifted(part, -1), 2, 0, 1), 4),
        (lambda part: s.Sequential([0.1, part], [2]), 5),
        (lambda part: s.Sequential([0.1, part, 0.1], [1, 4]), 3),
        (Halved, 7),
    ],
)
def test_inside_another_schedule_it_gets_its_own_stretch(around, total):
    count(counter(SGD(around(part := rate())), **EAGER), [], epochs=1, steps=7)
    assert part.total_steps == total


def test_a_stretch_that_cannot_be_told_is_refused():
    part = rate()
    for schedule, message in (
        (s.Sequential([0.1, part], [7]), "leaves 0 updates"),
        (s.Sequential([part, part], [2]), "used for 2 steps and for 5"),
    ):
        with pytest.raises(ValueError, match=f"`total_steps` must be given.*{message}"):
            count(counter(SGD(schedule)), [], epochs=1, steps=7)
    assert part.total_steps is None


@pytest.mark.parametrize(
    ("k", "alternation", "expected"),
    [(4, "steps", (18, 5)), (2, "epochs", (14, 4)), (1, "simultaneous", (18, 18))],
)
def test_each_optimizer_of_a_gan_has_its_own_count(k, alternation, expected):
    gan = small_gan(k, alternation, optimizer=lambda: SGD(0.01), **EAGER)
    train(gan, batch_size=8)  # So that the plan is under way.
    shared = WarmupDecay(0.01)
    gan.compile(SGD(shared), SGD(shared), **EAGER)
    train(gan, 3)
    parts = gan.discriminator_optimizer, gan.generator_optimizer
    totals = tuple(part.get_config()["learning_rate"]["config"]["total_steps"] for part in parts)
    assert totals == updates(gan) == expected


@pytest.mark.parametrize("how", ["fit", "fit_sequentially"])
def test_members_have_their_own_counts(how):
    ensemble, shared = Ensemble([counter(), counter()]), rate() if how == "fit" else None
    parts = [SGD(shared or rate(), gradient_accumulation_steps=n) for n in (None, 2)]
    ensemble.compile(parts, downhill)
    getattr(ensemble, how)(*ones(5), batch_size=1, epochs=2, verbose=0)
    expected = [by_hand(10).sum(), by_hand(5).sum()]
    assert [w(member) for member in ensemble.members] == pytest.approx(expected)


def test_weight_decay_computes_a_schedule_once_for_all_weights():
    class Counted(kerasx.schedules.Schedule):
        def call(self, step):
            calls.append(None)
            return 0.5 + keras.ops.cast(step, "float32")

    calls, weights = [], [keras.Variable(1.0) for _ in range(9)]
    optimizer = keras.optimizers.SGD(Counted(), weight_decay=0.1)
    for _ in range(2):
        calls.clear()
        optimizer.apply([keras.ops.zeros(())] * 9, weights)
    assert len(calls) == 2  # For the decay, and for the update.
    assert [weight.numpy() for weight in weights] == pytest.approx([0.95 * 0.85] * 9)
