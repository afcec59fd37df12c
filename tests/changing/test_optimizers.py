"""Resuming with another optimizer, or with other frozen weights."""

import shutil

import keras
import pytest
from keras.optimizers import SGD, Adam

import kerasx
from kerasx import optimizers, runs
from kerasx.callbacks import Resume, Unfreeze
from tests import test_stored
from tests.changing.scripts import killed
from tests.helpers import (
    assert_same_weights,
    both,
    count,
    counter,
    downhill,
    in_jobs,
    mlp,
    outcome,
    regression,
    two_counters,
    values,
    w,
)

pytestmark = pytest.mark.filterwarnings("ignore:The run in")
X, Y = regression(16)


def rolled(*steps):
    """A counter after stretches of so many steps with a momentum of 0.5, each begun from rest."""
    return sum(2 - 0.5**step for length in steps for step in range(length))


def thawing(folder, stages, *listed, epochs=4):
    model = two_counters()
    model.get_layer("late").trainable = True
    model.compile(SGD(1.0, momentum=0.5), downhill)
    count(
        model, [*([Unfreeze(stages)] if stages else []), Resume(folder), *listed], epochs, steps=2
    )
    return both(model)


@pytest.mark.compiled("earlier", "added")
@pytest.mark.parametrize(
    ("before", "after", "steps", "late"),
    [
        pytest.param({9: "late"}, {1: "late"}, 4, [4], id="earlier"),
        pytest.param({9: "late"}, {1: "late"}, 5, [3], id="earlier, in an epoch"),
        pytest.param({9: "late"}, {3: "late"}, 4, [2], id="still to come"),
        pytest.param({1: "late"}, {3: "late"}, 4, [2, 2], id="later"),
        pytest.param({1: "late"}, {2: "late"}, 4, [6], id="now"),
        pytest.param(None, {3: "late"}, 3, [3, 2], id="added"),
        pytest.param({9: "late"}, None, 4, [4], id="removed"),
    ],
)
def test_stages_may_change_and_each_weight_keeps_its_state(before, after, steps, late, tmp_path):
    if steps % 2:
        killed(lambda kill: thawing(tmp_path, before, kill), steps)
    else:
        thawing(tmp_path, before, epochs=steps // 2)
    assert thawing(tmp_path, after) == pytest.approx([rolled(8), rolled(*late)])
    assert "unfrozen" in [event.kind for event in runs.load(tmp_path).events]


WRAPPED = {
    "Adam": lambda: Adam(0.01, use_ema=True),
    "Lookahead": lambda: optimizers.Lookahead(Adam(0.01), 3),
    "Averaged": lambda: optimizers.Averaged(optimizers.Yogi(0.01)),
    "LayerwiseDecay": lambda: optimizers.LayerwiseDecay(Adam(0.01), 0.5),
    "Prodigy": optimizers.Prodigy,
    "SOAP": optimizers.SOAP,
    "accumulating": lambda: Adam(0.01, gradient_accumulation_steps=3),
}


@pytest.mark.compiled("Lookahead")
@pytest.mark.parametrize("name", WRAPPED)
def test_a_moved_stage_gives_the_run_that_would_have_had_it(name, tmp_path):
    def script(folder, stage, epochs):
        model = mlp()
        model.compile(WRAPPED[name](), "mse")
        listed = [Unfreeze({stage: "hidden"}), Resume(folder)]
        model.fit(kerasx.data.batches((X, Y), 8), epochs=epochs, callbacks=listed, verbose=0)
        return model

    script(tmp_path / "a", 9, 2)
    assert_same_weights(script(tmp_path / "a", 2, 4), script(tmp_path / "b", 2, 4), 1e-6)


def fitted(optimizer, epochs, *listed, model=None, **fit):
    model = model or mlp()
    model.compile(optimizer, "mse")
    model.fit(X, Y, 8, epochs, 0, list(listed), shuffle=False, **fit)
    return model


@pytest.mark.compiled("Adam")
@pytest.mark.parametrize(
    "make",
    [
        Adam,
        optimizers.RAdam,
        optimizers.Prodigy,
        getattr(keras.optimizers, "ScheduleFreeAdamW", keras.optimizers.Nadam),
    ],
)
def test_another_kind_takes_over_only_if_asked_and_as_a_new_one_would(make, tmp_path):
    first = fitted(SGD(0.1, momentum=0.5), 2, Resume(tmp_path))
    with pytest.raises(
        ValueError, match=f"SGD where this one has {make.__name__}.*reset_optimizer"
    ):
        fitted(make(), 4, Resume(tmp_path))
    with pytest.warns(UserWarning, match=f"was SGD and is a fresh {make.__name__}"):
        killed(lambda kill: fitted(make(), 4, Resume(tmp_path, reset_optimizer=True), kill), 1)
    resumed = fitted(make(), 4, Resume(tmp_path, reset_optimizer=True))  # No second reset.
    (fresh := make()).build(first.trainable_variables)  # Or Keras may lose the weights.
    assert_same_weights(resumed, fitted(fresh, 2, model=first), 1e-6)
    assert runs.load(tmp_path).checkpoints[-1].step == 8


def test_slots_and_wrappers_may_come_and_go(tmp_path):
    def script(optimizer, epochs):
        count(model := counter(optimizer), [Resume(tmp_path)], epochs, steps=2)
        return w(model)

    assert script(SGD(1.0), 1) == 2
    assert script(SGD(1.0, momentum=0.5), 2) == 2 + rolled(2)
    with pytest.warns(UserWarning, match="settings: the optimizer SkipNonFinite was added. For"):
        assert script(optimizers.SkipNonFinite(SGD(1.0, momentum=0.5)), 3) == 2 + rolled(4)
    start = 2 + rolled(4)
    average = 0.5 * (0.5 * start + 0.5 * (start + 1)) + 0.5 * (start + 2)
    assert script(SGD(1.0, use_ema=True, ema_momentum=0.5), 4) == average


class TwoOptimizers(keras.Model):
    """Gives one weight to the compiled optimizer, and one to an optimizer in a list."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (self.add_weight(shape=(), initializer="zeros") for _ in range(2))
        self.others = [SGD(2.0, momentum=0.5)]

    def call(self, x):
        return x * self.a * self.b

    def train_step(self, data):
        self.optimizer.apply([-keras.ops.ones(())], [self.a])
        self.others[0].apply([-keras.ops.ones(())], [self.b])
        return {"loss": self.a + self.b}


@pytest.mark.only("tensorflow", "torch")
def test_a_step_may_give_the_compiled_optimizer_some_of_the_weights(tmp_path):
    def script(folder, *listed):
        model = TwoOptimizers()
        model.compile(SGD(1.0, momentum=0.5, name="first"))
        count(model, [Resume(folder), *listed], 3, steps=2)
        return model

    resumed, _ = in_jobs(lambda kill: script(tmp_path / "a", kill), 2, 1)
    assert outcome(resumed) == outcome(script(tmp_path / "b"))
    assert values(resumed.weights) == [rolled(6), 2 * rolled(6)]


def test_each_member_keeps_its_own_state_and_rate(tmp_path):
    def script(rates, epochs):
        model = kerasx.ensemble.Ensemble([counter(), counter()])
        model.compile([SGD(rate) for rate in rates], downhill)
        count(model, [Resume(tmp_path)], epochs)
        return [w(member) for member in model.members]

    script([1.0, 2.0], 2)
    assert script([kerasx.schedules.ExponentialLR(4.0, 1.0), 0.5], 3) == [6, 4.5]


@pytest.mark.only("tensorflow")
def test_replicas_update_once_by_the_waiting_gradients(mirrored, tmp_path):
    def script(micro_batches, *listed):
        with mirrored.scope():
            model = counter(SGD(1.0, gradient_accumulation_steps=micro_batches), kerasx.Model)
        count(model, [Resume(tmp_path), *listed], 1, steps=4, batch_size=2)
        return w(model)

    killed(lambda kill: script(4, kill), 3)
    assert script(None) == 2


@pytest.mark.parametrize("name", ["resume_1", "resume_2"])
def test_a_folder_of_an_earlier_release_takes_changes(name, tmp_path):
    def script(copy, optimizer, **arguments):
        folder = shutil.copytree(test_stored.STORED / name, tmp_path / copy)
        model = mlp(hidden=3)
        model.compile(optimizer, "mse")
        data = kerasx.data.batches((test_stored.X, test_stored.Y), 8)
        model.fit(data, epochs=3, callbacks=[Resume(folder, **arguments)], verbose=0)
        return model

    model = script("float", SGD(0.0, momentum=0.5))
    assert model.history.history["learning_rate"][-1] == 0
    assert script("half", SGD(0.5, momentum=0.5)).history.history["learning_rate"][-1] == 0.25
    with pytest.raises(ValueError, match="did not note which state"):
        script("refused", SGD(0.0))
    reset = script("reset", Adam(0.0), reset_optimizer=True)
    assert int(reset.optimizer.iterations.numpy()) == 12
    raw = mlp(hidden=3)
    runs.load(test_stored.STORED / name).load_weights(raw, "raw")
    assert_same_weights(reset, raw, 0)
