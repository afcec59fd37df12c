"""What a search returns."""

import dataclasses
import math
from typing import Any

import keras

from kerasx import plots
from kerasx._util import _text
from kerasx._util._types import Arguments


@dataclasses.dataclass(eq=False)
class Trial:
    """One setting of a search, and how far it came.

    Attributes:
        params: The arguments that `build` got.
        directory: The folder of its run, or None if the search had no `directory`.
        steps: The updates that it made.
        score: Its latest score, or NaN if it diverged. That of a finished trial is the score of
            the model that `fit` left. Any other is the score of its weight average.
        status: `"finished"`, `"dropped"` or `"diverged"`.
        scores: Each score that it had, by the steps that it had made by then.
    """

    params: Arguments
    directory: str | None = None
    steps: int = 0
    score: float = math.nan
    status: str = "dropped"
    scores: dict[int, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Search:
    """The result of `tune`. It prints as a table of the trials.

    Attributes:
        model: The winner's trained model. Its `history` covers all epochs.
        params: The winner's settings.
        trials: Each `Trial`, in the order in which they were first trained.
        winner: The winner's index in `trials`.
        monitor: The name of the score.
    """

    model: keras.Model
    params: Arguments
    trials: list[Trial]
    winner: int
    monitor: str

    def __repr__(self) -> str:
        rows: list[list[Any]] = [["trial", *self.params, "steps", self.monitor, "status"]]
        for index, trial in enumerate(self.trials):
            status = "winner" if index == self.winner else trial.status
            rows.append([index, *trial.params.values(), trial.steps, trial.score, status])
        return _text.table(rows)

    def plot(self, ax: Any = None) -> Any:
        """Plots each trial's scores against its steps.

        Args:
            ax: The matplotlib axes to draw on. By default, a new figure is created.

        Returns:
            The matplotlib axes.
        """
        return plots.plot_search(self, ax)
