"""Resuming with another learning rate, or a run of another length."""

import math

import keras
import numpy as np
import pytest
from keras.callbacks import LearningRateScheduler
from keras.optimizers import SGD, LossScaleOptimizer
from keras.optimizers.schedules import CosineDecay

import kerasx
from kerasx import callbacks, runs, schedules
from kerasx.callbacks import Resume
from kerasx.optimizers import Lookahead
from kerasx.schedules import WarmupDecay
from tests.changing.scripts import killed
from tests.helpers import Interrupt, Scores, Trail, count, counter, in_jobs, ones, w

pytestmark = pytest.mark.filterwarnings("ignore:The run in")


def flat(rate):
    return schedules.ExponentialLR(rate, 1.0)


def halving(stock=False):
    """Halves the learning rate once, after the second epoch."""
    kind = keras.callbacks if stock else callbacks
    return [Scores([0, 1, -1, -2, -3, -4]), kind.ReduceLROnPlateau(factor=0.5, patience=int(stock))]


def test_a_changed_float_is_the_rate_and_is_named(tmp_path):
    count(counter(SGD(0.1)), [Resume(tmp_path)], 2)
    with pytest.warns(UserWarning, match="learning_rate was 0.1 and is 0.001"):
        history = count(counter(SGD(0.001)), [Resume(tmp_path)], 3)
    assert history["learning_rate"] == pytest.approx([0.1, 0.1, 0.001])
    assert [e.kind for e in runs.load(tmp_path).events] == ["resumed", "settings_changed"]


@pytest.mark.compiled("float to schedule", "schedule to float")
@pytest.mark.parametrize(
    ("before", "after", "stock", "keeps"),
    [
        pytest.param(float, float, False, True, id="float"),
        pytest.param(float, float, True, True, id="stock"),
        pytest.param(float, flat, False, True, id="float to schedule"),
        pytest.param(flat, float, False, True, id="schedule to float"),
        pytest.param(flat, flat, False, False, id="removed from a schedule"),
        pytest.param(float, flat, True, False, id="removed from a float"),
    ],
)
def test_reductions_so_far_multiply_the_new_rate(before, after, stock, keeps, tmp_path):
    count(counter(SGD(before(1.0))), [*halving(stock), Resume(tmp_path)], 3)
    for epochs in (4, 5):  # The second start must not reduce it again.
        model = counter(SGD(after(8.0)))
        count(model, [*halving(stock)[: 1 + keeps], Resume(tmp_path)], epochs)
    assert w(model) == 1 + 1 + 0.5 + 4 + 4


def test_the_rate_changes_in_the_middle_of_an_epoch_and_inside_wrappers(tmp_path):
    def script(rate, *listed):
        model = counter(LossScaleOptimizer(Lookahead(SGD(rate), 99)))
        count(model, [Resume(tmp_path), *listed], 2, steps=4)
        return w(model)

    killed(lambda kill: script(1.0, kill), 5)
    assert script(0.25) == 5.75


def test_a_rate_that_is_set_on_the_same_model_is_the_base(tmp_path):
    model, listed = counter(), [*halving(), Resume(tmp_path)]
    count(model, listed, 3)
    model.optimizer.learning_rate = 8.0
    for epochs in (4, 5):
        count(model, listed, epochs)
    assert w(model) == 1 + 1 + 0.5 + 4 + 4


def test_a_script_that_loads_its_own_later_model_does_not_reduce_twice(tmp_path):
    count(model := counter(), [*halving(), Resume(tmp_path)], 3)
    model.save(tmp_path / "last.keras")
    count(model := keras.saving.load_model(tmp_path / "last.keras"), [Resume(tmp_path)], 4)
    assert w(model) == 1 + 1 + 0.5 + 0.5


def test_the_rate_of_a_loaded_optimizer_may_change(tmp_path):
    count(model := counter(), [], 1)
    model.save(tmp_path / "pretrained.keras")
    for rate, epochs in ((2.0, 1), (4.0, 2)):
        model = keras.saving.load_model(tmp_path / "pretrained.keras")
        model.optimizer.learning_rate = rate
        count(model, [Resume(tmp_path)], epochs)
    assert w(model) == 1 + 2 + 4


def test_without_its_scheduler_a_run_has_the_scripts_rate(tmp_path):
    count(counter(), [LearningRateScheduler(lambda epoch: 8.0), *halving(), Resume(tmp_path)], 2)
    count(model := counter(), [*halving(), Resume(tmp_path)], 3)
    assert w(model) == 8 + 8 + 0.5


def test_a_rollback_does_not_bring_the_former_rate_back(tmp_path):
    def script(rate, *listed):
        x, y = ones(8)
        x[4] = math.nan
        model, rollback = counter(SGD(rate)), callbacks.Rollback(every_steps=3)
        model.fit(x, y, 1, 1, 0, [rollback, Resume(tmp_path), *listed], shuffle=False)
        return w(model)

    killed(lambda kill: script(1.0, kill), 4)
    with pytest.warns(UserWarning, match="diverged"):
        assert script(0.25) == 4 + 2 * 0.25


def test_steps_that_await_a_rollback_are_not_taken_for_good_ones(tmp_path):
    def script(rate, *listed):
        x, y = ones(8)
        x[3] = math.nan
        model, rollback = counter(SGD(rate)), callbacks.Rollback(every_steps=3)
        model.fit(x, y, 1, 1, 0, [rollback, Resume(tmp_path), *listed], shuffle=False)
        return w(model)

    killed(lambda kill: script(1.0, kill), 4)
    with pytest.raises(ValueError, match=r"yet to undo.*epoch-000000-step-000004\.zip"):
        script(0.25)
    with pytest.warns(UserWarning, match="diverged"):
        assert script(1.0) == 3 + 2


def cosine(fractions):
    return (1 + np.cos(np.pi * np.asarray(fractions))) / 2


def decaying(folder, batch_size, *listed, micro_batches=None, epochs=4, cls=keras.Model, **curve):
    """Trains on 24 examples, and returns the model and the rate of each update that it made."""
    schedule = WarmupDecay(1.0, **{"warmup": 0} | curve)
    model = counter(SGD(schedule, gradient_accumulation_steps=micro_batches), cls)
    trail, first = Trail(), []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: first.append(w(model))
    )
    model.fit(*ones(24), batch_size, epochs, 0, [Resume(folder), note, trail, *listed])
    return model, np.diff([first[0], *trail.steps])


@pytest.mark.compiled("2-8")
@pytest.mark.parametrize(("before", "after"), [(2, 8), (8, 2)])
def test_a_schedule_goes_on_from_where_it_was_and_ends_with_the_run(before, after, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        decaying(tmp_path, before, Interrupt(2))
    with pytest.warns(UserWarning, match=f"batch_size was {before}.*total_steps was.*and is 30"):
        _, rates = decaying(tmp_path, after)
    expected = cosine(np.linspace(0.5, 1, 48 // after, endpoint=False))
    np.testing.assert_allclose(rates, expected, atol=1e-5)


def test_a_stretched_schedule_resumes_exactly_and_can_be_stretched_again(tmp_path):
    linear = {"decay": "linear", "warmup": 0.25}
    killed(lambda kill: decaying(tmp_path, 2, kill, **linear), 6)  # In the warm-up, at 1/8.
    killed(lambda kill: decaying(tmp_path, 4, kill, **linear), 7)  # 21 steps for the other 7/8.
    killed(lambda kill: decaying(tmp_path, 4, kill, **linear), 2)  # At 1/2.
    _, rates = decaying(tmp_path, 4, epochs=3, **linear)
    np.testing.assert_allclose(rates, np.linspace(0.5, 0, 6, endpoint=False) / 0.75, atol=1e-5)


def test_a_finished_run_that_gets_more_epochs_has_the_curve_of_the_longer_run(tmp_path):
    decaying(tmp_path, 8, epochs=2)
    np.testing.assert_allclose(decaying(tmp_path, 8)[1], cosine(np.arange(6, 12) / 12), atol=1e-5)


def test_a_schedule_that_replaces_a_float_ends_with_the_run(tmp_path):
    counter().fit(*ones(24), 2, 2, 0, [Resume(tmp_path)])
    np.testing.assert_allclose(decaying(tmp_path, 8)[1], cosine(np.arange(24, 30) / 30), atol=1e-5)


def test_skipped_updates_do_not_stretch_an_unchanged_run(tmp_path):
    def script(folder, *listed):
        x, y = ones(6)
        x[1] = math.nan
        model = counter(kerasx.optimizers.SkipNonFinite(SGD(WarmupDecay(1.0))))
        model.fit(x, y, 1, 2, 0, [Resume(folder), *listed], shuffle=False)
        return w(model)

    assert in_jobs(lambda kill: script(tmp_path / "a", kill), 4)[0] == script(tmp_path / "b")


@pytest.mark.compiled("4-2-8-Model", "8-None-12-Model")
@pytest.mark.parametrize("cls", [keras.Model, kerasx.Model], ids=["stock", "Model"])
@pytest.mark.parametrize(
    ("batch_size", "micro_batches", "after"), [(4, 2, 8), (4, 2, 24), (4, 2, 14), (8, None, 12)]
)
def test_accumulation_may_change(batch_size, micro_batches, after, cls, tmp_path):
    killed(lambda kill: decaying(tmp_path, 2, kill, micro_batches=4, cls=cls), after)
    model, _ = decaying(tmp_path, batch_size, micro_batches=micro_batches, cls=cls)
    assert (runs.load(tmp_path).checkpoints[-1].step, w(model)) == (12, pytest.approx(6.5))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (lambda epoch: 4.0, 16),
        (lambda epoch, rate: 4.0, 16),
        (lambda epoch, rate: 2 * rate, 2 + 1 + 4),
    ],
)
def test_a_scheduler_decides_what_a_changed_float_means(schedule, expected, tmp_path):
    def script(rate, *listed):
        listed = [LearningRateScheduler(schedule), Resume(tmp_path), *listed]
        count(model := counter(SGD(rate)), listed, 2, steps=2)
        return w(model)

    killed(lambda kill: script(1.0, kill), 1)
    assert script(0.5) == expected


@pytest.mark.parametrize(("left", "rate"), [(0.0, 1), (8.0, 1), (0.5, 0.5)])
def test_of_what_a_removed_callback_has_set_only_a_reduction_stays(left, rate, tmp_path):
    class Set(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.learning_rate = left

    count(counter(), [Set(), Resume(tmp_path)], 1)
    assert count(counter(), [Resume(tmp_path)], 2)["learning_rate"] == [1, rate]


def test_a_rate_that_is_set_on_the_runs_own_loaded_model_is_the_base(tmp_path):
    count(model := counter(), [Resume(tmp_path)], 2)
    model.save(tmp_path / "last.keras")
    model = keras.saving.load_model(tmp_path / "last.keras")
    model.optimizer.learning_rate = 0.25
    assert count(model, [Resume(tmp_path)], 3)["learning_rate"] == [1, 1, 0.25]


def test_the_warning_names_the_rate_in_use(tmp_path):
    count(counter(), [*halving(), Resume(tmp_path)], 3)
    with pytest.warns(UserWarning, match="was 1.0 and is 8.0; the learning rate in use is now 4"):
        count(counter(SGD(8.0)), [*halving(), Resume(tmp_path)], 4)


@pytest.mark.parametrize(
    "make", [lambda n: WarmupDecay(1.0, total_steps=n), lambda n: CosineDecay(1.0, n)]
)
def test_larger_batches_are_refused_if_the_given_schedule_has_then_ended(make, tmp_path):
    def script(batch_size, *listed):
        model = counter(SGD(make(96 // batch_size)))
        model.fit(*ones(24), batch_size, 4, 0, [Resume(tmp_path), *listed])

    with pytest.raises(KeyboardInterrupt):
        script(2, Interrupt(2))
    with pytest.raises(ValueError, match=r"rate of 0.*ended by step 24.*to step 30"):
        script(8)


def test_a_run_whose_epochs_are_lowered_to_those_done_is_finished(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        count(counter(), [Resume(tmp_path), Interrupt(2)], 4)
    count(counter(), [Resume(tmp_path)], 2)
    assert runs.load(tmp_path).status == "finished"


def test_a_rate_that_a_remaining_callback_has_raised_stays(tmp_path):
    class Raise(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = 8.0

    killed(lambda kill: count(counter(), [Raise(), Resume(tmp_path), kill], 1, steps=2), 1)
    count(model := counter(), [Raise(), Resume(tmp_path)], 1, steps=2)
    assert w(model) == 16
