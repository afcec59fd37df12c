"""What only a GPU would notice, on torch: tensors that go to NumPy, and waits of the host."""

import keras
import numpy as np
import pytest
from keras import ops
from keras.optimizers import SGD, LossScaleOptimizer

import kerasx
from kerasx import callbacks, ensemble, gan, optimizers
from tests import jobs
from tests.combined import test_contract as contract
from tests.combined import test_other_exports as others
from tests.combined.script import SCORE
from tests.helpers import (
    BACKEND,
    Scores,
    counter,
    mlp,
    ones,
    outcome,
    regression,
    skip_on_old_keras,
    w,
)

if BACKEND == "torch":
    import torch

    from tests.gpu import pretended

pytestmark = pytest.mark.only("torch")

X, Y = regression(18)
STEPS = 4
# The waits that a step cannot do without, for each step. The docstring of `kerasx.distribute` lists
# them for users.
NEEDED = {
    optimizers.SkipNonFinite: 1,  # Whether to run the inner optimizer.
    optimizers.LazyAdam: 1,  # How many rows of a table have a gradient.
    callbacks.Diagnose: 1,  # Whether the call has left anything that is not finite.
    callbacks.LogSteps: 3,  # What it adds to each batch's logs, and those logs.
}
# These copy the weights between steps, as often as they are told to.
RARELY = {cls: {"every_steps": 100} for cls in (callbacks.Resume, callbacks.Rollback)}


def waits_per_step(model, data=(X, Y), listed=(), **arguments):
    """The mean over some steps. The first two may ask the device for counters."""
    marks = []
    with pretended() as waits:
        mark = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: marks.append(len(waits))
        )
        size = len(data[0]) // (STEPS + 3)
        model.fit(*data, batch_size=size, callbacks=[*listed, mark], verbose=0, **arguments)
    return (marks[2 + STEPS] - marks[2]) / STEPS


def compiled(optimizer, cls=keras.Model):
    (model := mlp(cls)).compile(optimizer, "mse")
    return model


@pytest.fixture(scope="module")
def stock():
    skip_on_old_keras("waits for the device in its own operations")
    return waits_per_step(compiled(SGD()))


def test_the_stand_in_notices_what_a_gpu_would():
    with pretended() as waits:
        x = ops.ones((2,))
        with pytest.raises(TypeError, match="can't convert"):
            np.asarray(x)
        assert not waits
        bool(x[0]), x.nonzero(), x[x > 0], x.tolist(), x.cpu().numpy(), ops.convert_to_numpy(x)
    assert len(waits) == 6


@contract.each_export
def test_no_callback_or_optimizer_adds_a_wait(cls, stock, tmp_path):
    setup = contract.Alone(cls)
    setup.compile(model := setup.model())
    listed = [Scores([1.0], SCORE), *setup.callbacks(tmp_path, 0, **RARELY.get(cls, {}))]
    data = (X,) if setup.is_gan else (X, X)
    validation = setup.fit_arguments().get("validation_data")
    found = waits_per_step(model, data, listed, validation_data=validation)
    assert found == stock + NEEDED.get(cls, 0)


@pytest.mark.parametrize("schedule", others.SCHEDULES, ids=lambda each: type(each).__name__)
def test_no_schedule_adds_a_wait(schedule, stock):
    assert waits_per_step(compiled(SGD(schedule))) == stock


@pytest.mark.parametrize(
    "make", [lambda: SGD(gradient_accumulation_steps=2), lambda: LossScaleOptimizer(SGD())]
)
def test_an_optimizer_that_branches_waits_no_more_than_in_keras(make):
    found = waits_per_step(compiled(make(), kerasx.Model))
    assert 0 < found <= waits_per_step(compiled(make()))


def adversaries(alternation):
    networks = mlp(seed=1, outputs=4), mlp(seed=2, outputs=1)
    model = gan.AlternatingGAN(*networks, 4, 2, alternation)
    model.compile("sgd", "sgd", penalties={"r1": 0.1, "wgan_gp": 0.1}, penalty_every=2)
    return model, (X,)


def members(*listed, **arguments):
    model = ensemble.Ensemble([mlp(seed=1), mlp(seed=2)], **arguments)
    model.compile("sgd", "mse")
    return model, (X, Y), listed


MODELS = {
    "classifier": lambda: (others.classifier()[0], (X, Y.argmax(1))),
    "trainer": lambda: (others.trainer()[0], (X, Y)),
    "augmented_gan": lambda: (others.augmented_gan()[0], (np.tile(others.IMAGES, (2, 1, 1, 1)),)),
    "gan_by_steps": lambda: adversaries("steps"),
    "gan_by_epochs": lambda: adversaries("epochs"),
    "bagging": lambda: members(bagging=True),
    "own_order": lambda: members(own_order=True),
    "members_that_may_stop": lambda: members(lambda: keras.callbacks.EarlyStopping("loss")),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_trainer_adds_a_wait(name, stock):
    assert waits_per_step(*MODELS[name]()) == stock


def test_a_trainers_hook_waits_once_to_learn_whether_its_optimizer_has_updated(stock):
    model, _ = others.trainer()
    model.after_batch = lambda batches: None
    assert waits_per_step(model) == stock + 1


def test_an_average_asks_the_device_twice_in_128_steps():
    skip_on_old_keras("waits for the device in its own operations")
    model, marks = counter(), []
    with pretended() as waits:
        mark = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: marks.append(len(waits))
        )
        model.fit(
            *ones(131), batch_size=1, callbacks=[callbacks.PolyakAveraging(), mark], verbose=0
        )
    assert marks[129] - marks[1] == 2
    assert w(model) == pytest.approx(66)


@pytest.mark.parametrize("is_counted", [True, False])
@pytest.mark.parametrize("cls", [optimizers.SOAP, optimizers.Prodigy])
def test_a_counter_that_was_set_back_is_read_again(cls, is_counted, monkeypatch):
    """Also with a Keras whose assignments torch does not count."""
    if not is_counted:
        monkeypatch.setattr(keras.Variable, "_direct_assign", lambda v, x: v.value.data.copy_(x))
    model, results = compiled(cls()), []
    model.optimizer.build(model.trainable_weights)
    state = model.weights + model.optimizer.variables
    start = [variable.numpy() for variable in state]
    for _ in range(2):
        model.fit(X, Y, batch_size=5, shuffle=False, verbose=0)
        results.append(outcome(model))
        for variable, value in zip(state, start, strict=True):
            variable.assign(value)
    assert results[0] == results[1]


def test_soap_finds_its_bases_on_the_cpu_if_the_device_cannot():
    results = []
    for lacks in ((), (torch.linalg.eigh, torch.linalg.qr)):
        model = compiled(optimizers.SOAP(precondition_every=2))
        with pretended(lacks) as waits:
            model.fit(X, Y, batch_size=6, shuffle=False, verbose=0)
        assert waits.count("cpu") == 4 * len(lacks)  # Two matrices, with two axes each.
        results.append(outcome(model))
    assert results[0] == results[1]


def scores(given, folder):
    a, b = given(X[:9]), given(X[9:])
    sigma = gan.choose_parzen_sigma(a, list(b))
    functions = (gan.frechet_distance, gan.kernel_distance, gan.precision_recall)
    return [gan.parzen_log_likelihood(a, b, sigma), *(function(a, b) for function in functions)]


def conditional_gan(given, folder):
    def network(width, outputs, seed):
        inputs = [keras.Input((width,)), keras.Input((2,))]
        joined = keras.layers.Concatenate()(inputs)
        return keras.Model(inputs, mlp(seed=seed, features=width + 2, outputs=outputs)(joined))

    model = gan.AlternatingGAN(network(3, 4, 1), network(4, 1, 2), 3, seed=0)
    model.compile("sgd", "sgd")
    x, how = given(X), {"count": 8, "labels": given(Y)}
    listed = [
        gan.ParzenScore(x, x, **how),
        gan.FrechetScore(x, mlp(), **how),
        gan.SampleGrid(folder, shape=(2, 2), **how),
    ]
    logs = model.fit(x, given(Y), shuffle=False, callbacks=listed, verbose=0).history
    return logs, model.generate(2, list(given(Y[:2])), seed=0).tolist()


def classifiers(given, folder):
    x, labels, weights = given(X), given(Y.argmax(1)), given(np.abs(Y[:, 0]))
    bagged, folded = (
        ensemble.Ensemble([mlp(seed=1), mlp(seed=2)], seed=0, **{option: True})
        for option in ("bagging", "folds")
    )
    for model in (bagged, folded):
        model.compile("sgd", others.CROSS_ENTROPY)
    bagged.fit_member(0, x, labels, class_weight={0: 2.0, 1: 1.0}, shuffle=False, verbose=0)
    bagged.fit(x, labels, sample_weight=weights, shuffle=False, verbose=0)
    bagged.calibrate(x, labels, weights)
    soup = bagged.greedy_soup((x, labels), force=True)
    folded.make_folds(x, stratify=labels, groups=list(given(np.arange(18) // 2)))
    folded.fit(x, labels, verbose=0)
    found = [bagged.predict_entropy(x, verbose=0), folded.predict_out_of_fold(x, verbose=0)]
    return [jobs.weights(soup), *(array.tolist() for array in found)]


def controlled_run(given, folder):
    model, data = compiled(SGD(0.1)), (given(X), given(Y))
    listed = [
        callbacks.Resume(folder),
        callbacks.Evaluate({"other": data}),
        callbacks.PolyakAveraging(batch_norm_data=data[0]),
    ]
    model.fit(*data, shuffle=False, validation_data=data, callbacks=listed, verbose=0)
    model.fit(kerasx.data.batches(data, 6), verbose=0)
    return outcome(model)


def range_test(given, folder):
    result = kerasx.find_learning_rate(compiled(SGD()), (given(X), given(Y)), steps=30, verbose=0)
    return list(result.losses)


def plots(given, folder):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    kerasx.plots.plot_reliability(given(Y.argmax(1)), given(Y), axes, from_logits=True)
    return axes.lines[-1].get_xydata().tolist()


@pytest.mark.parametrize(
    "use", [scores, conditional_gan, classifiers, controlled_run, range_test, plots]
)
def test_tensors_on_the_device_do_as_well_as_arrays(use, tmp_path):
    expected = use(np.asarray, tmp_path / "arrays")
    keras.utils.set_random_seed(0)
    with pretended():
        assert use(ops.convert_to_tensor, tmp_path / "tensors") == expected
