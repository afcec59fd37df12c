"""Comparing, plotting and showing runs, also from a shell, and with names that hold anything."""

import math
import sys

import keras
import pandas
import pytest
from keras.optimizers import SGD
from matplotlib import pyplot

from kerasx import callbacks, plots
from kerasx.__main__ import main
from kerasx.callbacks import Resume
from kerasx.runs import compare, load
from tests import warm
from tests.helpers import Interrupt, Scores, count
from tests.reading.scripts import eager

ODD = "_a$\\frac{x$ %s {0}\n\x1b[2J"
SHOWN = "_a$\\frac{x$ %s {0}\\n\\x1b[2J"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A run that was resumed and has a gap, one that diverged, and one with odd names."""

    class Odd(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs[ODD] = 1.0
            self.add_event(ODD, ODD)

    def first(*listed):
        scores = [Scores([None, 5, None, 3, 4, None]), Scores([1, 7, 2, 2, 2, 2], "oddity")]
        best = callbacks.SaveBest(root / "a" / "best.weights.h5", "oddity", mode="max")
        count(eager(), [*scores, best, Resume(root / "a"), *listed], 6)

    root = tmp_path_factory.mktemp("runs")
    with pytest.raises(KeyboardInterrupt):
        first(Interrupt(2))
    first()
    listed = [Scores([2, math.nan]), keras.callbacks.EarlyStopping(), Resume(root / "b")]
    count(eager(SGD(0.5)), listed, 6)
    with pytest.warns(match="fields"):
        count(eager(), [Odd(), Resume(root / ODD)], 2)
    return [str(root / name) for name in ("a", "b", ODD)]


def drawn(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_comparison_has_scores_and_the_settings_that_differ(folders):
    table = compare([folders[0], load(folders[1])])
    assert math.isnan(table["last val_loss"].pop())
    assert table == {
        "run": folders[:2],
        "status": ["finished", "stopped"],
        "epochs done": [6, 2],
        "best loss": [-5, -0.5],
        "epoch of best loss": [5, 1],
        "last loss": [-5, -0.5],
        "best oddity": [7, None],
        "epoch of best oddity": [1, None],
        "last oddity": [2, None],
        "best val_loss": [3, 2],
        "epoch of best val_loss": [3, 0],
        "last val_loss": [4],
        "callbacks": ["SaveBest", "keras.EarlyStopping"],
        "optimizer 0 learning_rate": [1.0, 0.5],
    }
    assert pandas.DataFrame(compare(iter(folders))).shape[0] == 3
    assert "No settings differ" in str(compare(folders[:1] * 2))
    for bad in [], folders[0], None:
        with pytest.raises(ValueError, match="`directories` must be a list"):
            compare(bad)


def test_each_value_and_event_is_drawn_at_its_epoch(folders):
    for given in load(folders[0]), folders[0], [folders[0]]:
        lines = drawn(ax := plots.plot_history(given))
        assert lines["val_loss"] == [[2, 5], [4, 3], [5, 4]]
        assert [x for x, _ in lines["loss"]] == [1, 2, 3, 4, 5, 6]
        assert (lines["resumed"][0][0], lines["best epoch: 2"][0][0]) == (3, 2)
        assert legend(ax) == [
            *("loss", "val_loss", "interrupted", "resumed", "best epoch: 2", "learning rate")
        ]
    assert drawn(plots.plot_history(load(folders[0]).history))["val_loss"] == lines["val_loss"]
    lines = drawn(plots.plot_history({"one": folders[0], "two": folders[1]}, "val_loss"))
    assert (lines["two: val_loss"], lines["stopped"][0][0]) == ([[1, 2]], 2)
    pyplot.close("all")
    with pytest.raises(ValueError, match="`metric` must be one of 'loss'"):
        plots.plot_history(folders, "los")
    assert not pyplot.get_fignums()


def test_names_stay_text_in_plots(folders):
    for ax, label in [
        (plots.plot_history(folders[2], ODD), SHOWN),
        (plots.plot_history({ODD: folders[2], "b": folders[1]}), f"{SHOWN}: loss"),
        (plots.plot_history({ODD: [1, 2]}, ODD), SHOWN),
        (plots.plot_schedules({ODD: 0.1}, 2), SHOWN),
        (plots.plot_reliability([0], [[0.5, 0.5]], label=ODD), SHOWN),
    ]:
        ax.figure.canvas.draw()  # It raises for a formula that it cannot parse.
        assert legend(ax)[0].startswith(label)


def test_show_says_what_happened(folders, capsys):
    assert main(["show", folders[0]]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == f"{folders[0]}: finished after epoch 6 of 6"
    expected = {"val_loss 4 3 4", "2 2 best oddity=7 is the best so far.", "batch_size 1"}
    assert {*expected, "3 2 resumed The run continues from epoch-000002.zip."} <= set(lines)
    assert not any(line.startswith("layer 1") for line in lines)
    assert main(["show", folders[0], "--all"]) == 0
    assert "layer 2 units" in capsys.readouterr().out


def test_frequent_events_do_not_hide_a_rare_one(tmp_path, capsys):
    class Chatty(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            for kind in ["rare", *["frequent"] * 60]:
                self.add_event(kind)

    count(eager(), [Chatty(), Resume(tmp_path)], 1)
    main(["show", str(tmp_path)])
    text = capsys.readouterr().out
    assert (text.count("  rare"), text.count("  frequent")) == (1, 10)
    assert "--all shows 50 more events" in text


def test_names_stay_text_in_a_terminal(folders, tmp_path, capsys):
    output = tmp_path / ODD / "plot"
    for arguments, code, least in [
        (["show", folders[2]], 0, 6),
        (["compare", *folders], 0, 2),
        (["plot", *folders, f"--output={output}"], 0, 1),
        (["show", f"{folders[2]}/none"], 1, 1),
    ]:
        assert main(arguments) == code
        text = capsys.readouterr()[code]
        assert text.count(SHOWN) >= least and "\x1b" not in text
    assert output.read_bytes().startswith(b"\x89PNG")


def test_errors_take_one_line(folders, tmp_path, capsys, monkeypatch):
    def error(*arguments):
        assert main(list(arguments)) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "holds no run" in error("compare", folders[0], str(tmp_path))
    assert "not supported" in error("plot", folders[0], f"--output={tmp_path}/plot.odd")
    assert "`metric` must be" in error("plot", folders[0], "--output=plot.png", "--metric=los")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in error("plot", folders[0], "--output=plot.png")
    assert main(["show", folders[0]]) == 0 and not list(tmp_path.iterdir())


def test_from_a_shell(folders, tmp_path):
    printed = warm.python("-m", "kerasx", "compare", *folders[:2]).stdout
    assert "epoch of best val_loss 4 1" in [" ".join(line.split()) for line in printed.splitlines()]
    warm.python("-m", "kerasx", "plot", folders[0], "--output=a.svg", cwd=tmp_path)
    assert "resumed" in (tmp_path / "a.svg").read_text()
    assert "usage" in warm.python("-m", "kerasx", "plot", folders[0], code=2).stderr
