import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from matplotlib import pyplot

from kerasx import callbacks, plots, schedules


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def marks(ax):
    return [line.get_xdata()[0] for line in ax.lines if line.get_linestyle() != "-"]


def test_one_schedule_on_given_axes():
    _, ax = pyplot.subplots()
    assert plots.plot_schedules(schedules.StepLR(1, 2, 0.5), 3, ax) is ax
    np.testing.assert_allclose(lines(ax)["StepLR"], [[0, 1], [1, 1], [2, 0.5]])


def test_several_schedules():
    stock = keras.optimizers.schedules.CosineDecay(0.0, 4, warmup_target=1.0, warmup_steps=2)
    drawn = lines(plots.plot_schedules([stock, 0.5, stock], [1, 2, 4]))
    assert list(drawn) == ["CosineDecay 1", "0.5", "CosineDecay 2"]
    np.testing.assert_allclose(drawn["CosineDecay 1"][:, 1], [0.5, 1, 0.5], rtol=1e-6)
    (long,) = lines(plots.plot_schedules({"flat": 0.1}, 10**9)).values()
    assert (len(long), long[-1, 0]) == (5000, 10**9 - 1)


def test_history_of_a_real_fit():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(1.0), "mae")
    # The weight rises by the rate each epoch, and passes the validation target after the second.
    x = np.ones((1, 1))
    used = [callbacks.ReduceLROnPlateau(factor=0.5, patience=1), callbacks.PolyakAveraging(5)]
    history = model.fit(x, 99 * x, validation_data=(x, 2 * x), epochs=6, callbacks=used, verbose=0)
    ax = plots.plot_history(history, callbacks=used)
    np.testing.assert_allclose(lines(ax)["val_loss"][:4], [[1, 1], [2, 0], [3, 1], [4, 2]])
    assert marks(ax) == [4.5, 6.5, 5.5, 2]
    rates = lines(ax.figure.axes[1])["learning rate"]
    np.testing.assert_allclose(rates[:, 1], [1, 1, 1, 1, 0.5, 0.5])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        *(
            "loss",
            "val_loss",
            "rate cut",
            "averaging starts",
            "best epoch: 2",
            "learning rate",
        )
    ]


@pytest.mark.parametrize(("metric", "best"), [("loss", [4]), ("accuracy", [3]), ("oddity", [])])
def test_best_epoch_from_the_metric(metric, best):
    logs = {metric: [0, 1, 0, 1], f"val_{metric}": [np.nan, 0.5, 0.9, 0.1]}
    assert marks(plots.plot_history(logs, f"val_{metric}")) == best


def test_a_callback_has_the_last_word_on_the_best_epoch():
    used = [SimpleNamespace(best_epoch=None), SimpleNamespace(best_epoch=1)]
    assert marks(plots.plot_history({"loss": [2, 1]}, callbacks=used)) == [1]


def test_validation_on_some_epochs_of_a_resumed_fit():
    history = keras.callbacks.History()
    history.epoch, history.history = list(range(3, 10)), {"loss": [1] * 7, "val_loss": [2, 1]}
    for frequency, epochs in [(None, [5, 10]), (4, [4, 8]), ([1, 6, 7], [6, 7])]:
        ax = plots.plot_history(history, validation_freq=frequency)
        assert list(lines(ax)["val_loss"][:, 0]) == epochs
    with pytest.raises(ValueError, match="in 2 of 7 epochs"):
        plots.plot_history(history, validation_freq=2)


def test_range_test_that_diverged():
    losses = [2, 1, 1e9, np.nan]
    result = SimpleNamespace(
        rates=[1e-3, 1e-2, 0.1, 1], losses=losses, smoothed_losses=losses, suggestion=3e-3
    )
    ax = plots.plot_range_test(result)
    assert (ax.get_xscale(), marks(ax)) == ("log", [3e-3])
    assert 2 < ax.get_ylim()[1] < 3


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.plot_schedules([], 10), "at least one"),
        (lambda: plots.plot_schedules("cosine", 10), "LearningRateSchedule"),
        (lambda: plots.plot_schedules(0.1, 0), "steps"),
        (lambda: plots.plot_history({"loss": [1]}, "los"), "one of 'loss'"),
        (lambda: plots.plot_history(None), "history"),
        (lambda: plots.plot_range_test(0.1), "find_learning_rate"),
    ],
)
def test_bad_input_opens_no_figure(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not pyplot.get_fignums()


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plots.plot_schedules(0.1, 10)


def test_gallery_shows_every_schedule():
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "make_gallery.py"))
    shown = [type(variants[""]).__name__ for variants in script["GALLERY"]]
    assert sorted(shown) == [n for n in schedules.__all__ if n != "Schedule"]
