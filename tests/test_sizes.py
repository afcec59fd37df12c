"""A size far above real use is refused at once. Below its limit, work comes as it is needed."""

import itertools

import keras
import numpy as np
import pytest

import kerasx
from kerasx import callbacks, ensemble, gan, schedules
from kerasx.data.batching import Batches
from kerasx.step import rates
from tests.helpers import Trail, counter, mlp, ones, regression, w

X, Y = regression(8)
HUGE = 10**9


def adversaries(latent_dim=4):
    return gan.AlternatingGAN(keras.Sequential([keras.layers.Dense(4)]), mlp(outputs=1), latent_dim)


def with_own_order():
    (model := ensemble.Ensemble(mlp, 1, own_order=True)).compile("sgd", "mse")
    return model


def plot(steps):
    pytest.importorskip("matplotlib")
    kerasx.plots.plot_schedules(0.1, steps)


REFUSED = [
    ("count", 10_000, lambda: ensemble.Ensemble(pytest.fail, HUGE)),
    ("count", 10**8, lambda: adversaries().generate(HUGE)),
    ("count", 10**7, lambda: gan.ParzenScore(X, sigma=1, count=HUGE)),
    ("count", 10**7, lambda: gan.KernelScore(X, count=HUGE)),
    ("count", 10**7, lambda: gan.SampleGrid("samples", HUGE)),
    ("latent_dim", 2**26, lambda: adversaries(HUGE)),
    ("sigmas", 10**6, lambda: gan.choose_parzen_sigma(X, X, itertools.count(1))),
    ("milestones", 10**7, lambda: schedules.MultiStepLR(0.1, range(10**30))),
    ("steps", 10**7, lambda: plot(itertools.repeat(0))),
    ("steps", 10**6, lambda: kerasx.find_learning_rate(counter(), ones(), steps=HUGE)),
    (
        "steps_per_epoch",
        10**8,
        lambda: counter().fit(kerasx.data.batches(ones(), 1), steps_per_epoch=10**12),
    ),
    ("steps_per_epoch", 10**8, lambda: with_own_order().fit(X, Y, steps_per_epoch=10**12)),
]


@pytest.mark.parametrize(("name", "limit", "call"), REFUSED, ids=[case[0] for case in REFUSED])
def test_a_huge_size_is_refused(name, limit, call):
    with pytest.raises(ValueError, match=rf"`{name}` must be .* {limit}\b"):
        call()


class Stop(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch >= 9


@pytest.mark.only("tensorflow")
def test_a_long_epoch_is_planned_in_pieces(monkeypatch):
    monkeypatch.setattr("kerasx.backends.tensorflow.blocks._PLANNED_AT_ONCE", 4)
    places, place = [], Batches._place
    monkeypatch.setattr(Batches, "_place", lambda *args: places.append(args[1]) or place(*args))
    x = np.arange(5, dtype="float32")[:, None]
    data, trail = kerasx.data.batches((x, x), 2), Trail()
    counter().fit(data, steps_per_epoch=10**8, callbacks=[trail, Stop()], verbose=0)
    assert max(places) < 100
    means = []
    for data.epoch in range(4):
        means += [rows.mean() for rows, _ in data]
    np.testing.assert_allclose(trail.steps, np.cumsum(means[:10]))


@pytest.mark.only("tensorflow")
def test_an_epoch_too_long_for_a_remote_worker_is_refused_after_one_batch():
    from kerasx.backends.tensorflow import remote

    class Long(keras.utils.PyDataset):
        def __len__(self):
            return 10**8

        def __getitem__(self, index):
            assert index == 0
            return X, Y

    with pytest.raises(ValueError, match="under 2 GiB, but its 100000000 batches"):
        remote.as_dataset(Long())


def test_log_steps_takes_any_steps_per_execution():
    model = counter(cls=kerasx.Model, steps_per_execution=HUGE)
    logs = model.fit(*ones(3), batch_size=1, callbacks=[callbacks.LogSteps()], verbose=0).history
    assert (w(model), logs["gradient_norm"]) == (3, [1])


def test_a_history_that_begins_late_is_plotted():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    history = keras.callbacks.History()
    history.epoch, history.history = [*range(HUGE, HUGE + 4)], {"loss": [4] * 4, "val_loss": [2, 1]}
    kerasx.plots.plot_history(history, ax=axes)
    assert axes.lines[1].get_xdata().tolist() == [HUGE + 2, HUGE + 4]


@pytest.mark.only("torch", reason="the others would trace each member")
def test_the_work_on_members_rates_grows_no_faster_than_their_number(monkeypatch):
    reads, counts = [], []
    monkeypatch.setattr(rates, "to_numpy", lambda x: reads.append(0) or np.asarray(x))
    for count in (2, 8):
        reads.clear()
        (model := ensemble.Ensemble(lambda i: mlp(seed=i), count)).compile("sgd", "mse")
        model.fit(X, Y, callbacks=[lambda: callbacks.ReduceLROnPlateau("loss")], verbose=0)
        counts.append(len(reads))
    assert 0 < counts[1] <= 4 * counts[0]
