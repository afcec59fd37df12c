"""A table of several runs: their scores, and the settings in which they differ."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from kerasx._util import _checks, _text
from kerasx.runs.loading import SavedRun, load
from kerasx.runs.settings import shown

# Each run has its own, and they change no result.
_PATHS = (" directory", " filepath", " log_dir")
_INITIAL_WEIGHTS = "the checksum of the initial weights"


class Score(NamedTuple):
    """The last and the best value of a metric. The best is None if its direction is unknown."""

    last: float
    best: float | None
    best_epoch: int | None


class Comparison(dict[str, list[Any]]):
    """A dict of columns, with one row for each run. It prints as a table.

    Attributes:
        settings: The names of the columns that are settings.
    """

    settings: list[str]

    def __repr__(self) -> str:
        def rows(names: Iterable[str]) -> list[list[object]]:
            return [[name, *self[name]] for name in ("run", *names)]

        scores = rows(name for name in list(self)[1:] if name not in self.settings)
        # Epochs are shown as the progress bar counts them.
        for row in (row for row in scores if str(row[0]).startswith("epoch of best ")):
            row[1:] = [None if epoch is None else epoch + 1 for epoch in self[str(row[0])]]
        # A setting is shown in full: two may differ only in a late digit.
        settings = [[shown(str(name)), *map(str, row)] for name, *row in rows(self.settings)]
        parts: list[Any] = [scores, *[settings] * bool(self.settings)]
        # The longer side runs down the page.
        tables = [t if len(t) >= len(t[0]) else list(zip(*t, strict=True)) for t in parts]
        same = ["No settings differ."] * (not self.settings and len(self["run"]) > 1)
        return "\n\n".join([*map(_text.table, tables), *same])


def compare(directories: Iterable[str | os.PathLike[str]]) -> Comparison:
    """Makes a table of several runs' best and last scores, and of the settings that differ.

    A metric has a best value if its direction is known: from a callback's `mode`, from the metric,
    or from its name. It is the best of the whole history, even if the loss or the data changed on
    the way.

    A setting is listed if two runs have it with different values. If only one run has a callback,
    the setting `callbacks` shows that, and the callback's arguments are not listed.

    Args:
        directories: The folders of the runs, as paths or URLs, or runs from `kerasx.runs.load`.

    Returns:
        A dict of lists with one item for each run, which prints as a table and which
            `pandas.DataFrame` takes. Its keys are `"run"`, `"status"` and `"epochs done"`; for
            each metric, such as `loss`, `"best loss"`, `"epoch of best loss"` and `"last loss"`;
            and the names of the settings that differ. What a run lacks is None. Epochs count from
            0 in the dict, as in a history, and from 1 in the printed table. The table also prints
            a key that ends in `learning_rate learning_rate` as `schedule's learning_rate`.

    Raises:
        ValueError: If there is no folder, or one holds no run.

    Examples:
        >>> for rate in (0.5, 1.0):
        ...     layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        ...     model = keras.Sequential([keras.Input((1,)), layer])
        ...     model.compile(keras.optimizers.SGD(rate), "mae")
        ...     x, resume = np.ones((1, 1)), kerasx.callbacks.Resume(f"runs/{rate}")
        ...     history = model.fit(x, 9 * x, epochs=3, callbacks=[resume], verbose=0)
        >>> kerasx.runs.compare(["runs/0.5", "runs/1.0"])
        run                 runs/0.5  runs/1.0
        status              finished  finished
        epochs done         3         3
        best loss           8         7
        epoch of best loss  3         3
        last loss           8         7
        <BLANKLINE>
        run       optimizer 0 learning_rate
        runs/0.5  0.5
        runs/1.0  1.0
    """
    is_list = isinstance(directories, Iterable) and not isinstance(directories, str | bytes)
    given: list[Any] = list(directories) if is_list else []
    if not given:
        _checks.refuse("directories", "a list of at least one folder", directories)
    runs = [each if isinstance(each, SavedRun) else load(each) for each in given]
    table = Comparison(run=[run.name for run in runs], status=[run.status for run in runs])
    table["epochs done"] = [epochs_done(run) for run in runs]
    found = list(map(scores, runs))
    for name in dict.fromkeys(name for own in found for name in own):
        last, best, epochs = zip(*(own.get(name, (None,) * 3) for own in found), strict=True)
        if any(value is not None for value in best):
            table[f"best {name}"], table[f"epoch of best {name}"] = list(best), list(epochs)
        table[f"last {name}"] = list(last)
    names = dict.fromkeys(name for run in runs for name in run.settings)
    table.settings = [name for name in names if name not in table and _differs(name, runs)]
    table |= {name: [run.settings.get(name) for run in runs] for name in table.settings}
    return table


def epochs_done(run: SavedRun) -> int:
    return run.history["epoch"][-1] + 1 if run.history["epoch"] else 0


def scores(run: SavedRun) -> dict[str, Score]:
    """Those of each logged number but the learning rates."""
    found = {}
    for name, values in run.history.items():
        is_score = name != "epoch" and not name.startswith("learning_rate")
        if not (is_score and all(isinstance(value, int | float) for value in values)):
            continue
        finite = [p for p in zip(values, run.history["epoch"], strict=True) if math.isfinite(p[0])]
        best: tuple[float | None, int | None] = None, None
        if finite and (higher := run._higher_is_better.get(name)) is not None:
            best = (max if higher else min)(finite, key=lambda pair: pair[0])
        found[name] = Score(run._last[name], *best)
    return found


def _differs(name: str, runs: list[SavedRun]) -> bool:
    if name.endswith(_PATHS) or _INITIAL_WEIGHTS in name:
        return False
    having = [run for run in runs if name in run.settings or name.startswith("--")]
    return len({repr(run.settings.get(name)) for run in having}) > 1
