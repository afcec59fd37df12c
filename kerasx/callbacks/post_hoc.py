"""An average whose width is chosen after the run (Karras et al. 2024)."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx._util import _checks, _paths, _variables
from kerasx._util._config import register
from kerasx._util._secrets import hidden
from kerasx._util._types import Data, Logs, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.callbacks import _averaged
from kerasx.callbacks._monitor import Monitor
from kerasx.loop import evaluation
from kerasx.loop.callback import Callback
from kerasx.loop.files import Files
from kerasx.loop.order import Later, Stage
from kerasx.runs import profiles
from kerasx.state import batch_norm
from kerasx.step import power
from kerasx.step.average import Average
from kerasx.step.steering import AfterStep

# The widths that `choose` tries by default.
_TRIED = (0.02, 0.035, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25)
# Past this error in its profile, a rebuilt average is not the one that was asked for.
_ROUGH = 0.2
_MOST_SNAPSHOTS = 2000


@register
class PostHocAveraging(Callback):
    """Lets you choose the length of a weight average after training, without training again.

    This is the post-hoc EMA of Karras et al. 2024, "Analyzing and Improving the Training Dynamics
    of Diffusion Models". During the run it keeps a few averages, and writes snapshots of them to
    a folder. Afterwards `rebuild` combines the snapshots into an average of any width, and
    `choose` finds the width that validates best. Training, validation and the model that `fit`
    returns are not affected.

    The width says how far back an average reaches. A width of 0.05 covers about the last eighth of
    the run, and 0.28 is nearly the plain mean. Precisely, after `t` steps an average with the
    exponent `k` gives the weights of step `s` the share
    `(s / t)**(k + 1) - ((s - 1) / t)**(k + 1)`. The width is the standard deviation of that
    weighting, divided by `t`, so that `width**2 = (k + 1) / ((k + 2)**2 * (k + 3))`.

    Limits:

    - The averages start over when `ReduceLROnPlateau` restores the best weights, when more weights
      are unfrozen, or when a resumed run has other `widths`. The steps before that are forgotten,
      so a width of 0.05 then covers the last eighth of the steps that came after.
    - In a second `fit` with `initial_epoch`, the same callback object continues its averages. Any
      other needs a folder of its own.
    - Keep the folder together with that of `Resume`, which holds the current averages but not their
      snapshots. If some snapshots are lost, a resumed run warns and uses the others.

    Args:
        directory: A folder for the snapshots of this run: a path or an fsspec URL.
        widths: The widths of the 1 to 8 averages that are kept during the run, each from 0.005 to
            0.288. Each takes two copies of the weights in memory, and one on disk per snapshot.
        every_epochs: The number of epochs between snapshots. One is also taken when `fit` ends.
            Ten snapshots or more give close approximations, and at most 2000 are allowed.
        layer: The part of the model to average, as a layer or by name, such as `"generator"`. By
            default the whole model is averaged, apart from frozen layers.
        overwrite: Whether it may replace the snapshots of another run, or of an earlier `fit` that
            this callback does not continue. By default `fit` refuses that before it trains.

    Attributes:
        scores: A dict from each width that the last call of `choose` tried to its metric's value.

    Raises:
        ValueError: If an argument is out of range. In `fit`, if there is nothing to average, if
            there would be too many snapshots, or if two of these callbacks share a folder.

    Examples:
        The one weight here rises from 0 to 100, and the held-out data is fitted best by 90.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x, post_hoc = np.ones((10, 1)), kerasx.callbacks.PostHocAveraging("averages")
        >>> history = model.fit(
        ...     x, 999 * x, batch_size=1, epochs=10, callbacks=[post_hoc], verbose=0
        ... )
        >>> post_hoc.choose(model, (x, 90 * x), widths=[0.05, 0.1, 0.15])
        0.1
        >>> round(model.get_weights()[0].item())
        89
    """

    _stage = Stage.MEASURE
    _TRANSIENT = (*Callback._TRANSIENT, "_averages", "_files")
    _averages: list[Average]
    _files: Files

    def __init__(
        self,
        directory: str | os.PathLike[str],
        widths: Sequence[float] = (0.05, 0.1),
        every_epochs: int = 1,
        *,
        layer: str | keras.Layer | None = None,
        overwrite: bool = False,
    ) -> None:
        super().__init__()
        self.directory = _paths.anywhere("directory", directory)
        self.widths = _check_widths(widths, most=8)
        self.every_epochs = _checks.integer("every_epochs", every_epochs, at_least=1)
        self.layer = _averaged.check_layer(layer)
        self.scores: dict[float, float] = {}
        self.overwrite = _checks.boolean("overwrite", overwrite)
        self._steps: list[int] = []
        # How often the averages have started over, and the `initial_epoch` at which they began.
        self._series = self._began = 0

    def rebuild(
        self,
        model: keras.Model,
        width: float,
        *,
        until_step: int | None = None,
        batch_norm_data: Data = None,
    ) -> None:
        """Sets the weights of `model` to the average of the given width.

        It reads only the folder, so a new callback in a later process can call it too.

        Args:
            model: The model of the run, or a built one of the same architecture. Weights that were
                not averaged stay as they are.
            width: How far back the average reaches, from 0.005 for about the last 1% of the run to
                0.288 for all of it. It warns if the snapshots approximate that average with an
                error of more than 20%, as for a width far below the `widths` that were kept.
            until_step: Treats the run as if it had ended at the last snapshot up to this many
                steps, such as one from before it diverged. By default all snapshots are used.
            batch_norm_data: Inputs, `(x, y)` or a finite dataset from which to recompute the
                statistics of `BatchNormalization` layers. By default they are averaged like
                weights.

        Raises:
            ValueError: If the folder has no snapshots, the model does not match them, or an
                argument is out of range.
            FloatingPointError: If the snapshots hold NaN or infinity.
        """
        width, index = _check_width("width", width), self._index(until_step)
        weights = _weights(model, index)
        shares, error = _mixture(index, width)
        if error > _ROUGH:
            warnings.warn(
                f"The {len(index.steps)} snapshots give only a rough average of width {width}: its "
                f"weighting is {error:.0%} off. Take more snapshots, or keep other `widths`.",
                stacklevel=2,
            )
        parts = () if batch_norm_data is None else _averaged.parts(model, self.layer)
        for part in parts:
            batch_norm.check_data("batch_norm_data", batch_norm_data)
            batch_norm.check_fits("batch_norm_data", part, batch_norm_data)
        arrays = profiles.mixed(self.directory, index, list(shares))
        if not all(np.isfinite(array).all() for array in arrays):
            raise FloatingPointError(
                f"The snapshots up to step {index.steps[-1]} are not all finite. Pass an earlier "
                f"`until_step`, of {index.steps!r:.200}."
            )
        for weight, array in zip(weights, arrays, strict=True):
            # Some shares are negative, so a mixed variance can be too.
            value = np.maximum(array, 0) if weight.name == "moving_variance" else array
            weight.assign(np.asarray(value, "float64" if weight.dtype == "float64" else "float32"))
        for part in parts:
            batch_norm.recompute(part, batch_norm_data)

    def choose(
        self,
        model: keras.Model,
        data: Data,
        widths: Sequence[float] | None = None,
        *,
        monitor: str = "loss",
        mode: str = "auto",
        batch_size: int | None = None,
        until_step: int | None = None,
        batch_norm_data: Data = None,
    ) -> float:
        """Evaluates averages of several widths, and leaves the best one in `model`.

        The score of each width is kept in `scores`. After an error, the model has its previous
        weights.

        Args:
            model: The model of the run, or a built one of the same architecture. It must be
                compiled.
            data: Held-out data, in any form that `validation_data` takes.
            widths: The widths to try, each from 0.005 to 0.288. By default they are the widths that
                were kept in the run and nine from 0.02 to 0.25, without those that the snapshots
                would approximate with an error of more than 20%.
            monitor: The metric to compare, as `evaluate` names it, so without `val_`.
            mode: `"min"` if lower values are better, `"max"` if higher ones are, or `"auto"` to
                infer that from the metric or its name.
            batch_size: The batch size for `evaluate`.
            until_step: Treats the run as if it had ended at the last snapshot up to this many
                steps, such as one from before it diverged. By default all snapshots are used.
            batch_norm_data: Inputs, `(x, y)` or a finite dataset from which to recompute the
                statistics of `BatchNormalization` layers. By default they are averaged like
                weights.

        Returns:
            The best width.

        Raises:
            ValueError: If the folder has no snapshots, the model does not match them, `monitor`
                is not among the results, or an argument is out of range.
            FloatingPointError: If the snapshots hold NaN or infinity, or no score is finite.
        """
        judge, index = Monitor(monitor, mode), self._index(until_step)
        settings = {"until_step": until_step, "batch_norm_data": batch_norm_data}
        if widths is None:
            listed = sorted({*_TRIED, *(round(power.width(k), 4) for k in index.exponents)})
            widths = [width for width in listed if _mixture(index, width)[1] <= _ROUGH]
        widths, costs, scores = _check_widths(widths, most=1000), dict[float, float](), {}
        before = _variables.detached(list(model.weights))
        try:
            for width in widths:
                self.rebuild(model, width, **settings)
                logs = evaluation.aside(model, data, batch_size)
                if monitor not in logs:
                    raise judge.missing(logs)
                cost, scores[width] = judge.cost(logs, model), float(logs[monitor])
                costs |= {} if math.isnan(cost) else {width: cost}
            if not costs:
                raise FloatingPointError(f"No average has a finite {monitor}: {scores}")
            self.rebuild(model, best := min(costs, key=costs.__getitem__), **settings)
        except BaseException:
            _variables.assign(model.weights, before)
            raise
        self.scores = scores
        return best

    def get_state(self) -> State:
        state = {"steps": list(self._steps), "kept": list(self.widths), "weights": self._places()}
        return state | {"series": self._series, "began": self._began, "variables": self._state()}

    def set_state(self, state: State) -> None:
        with backend.scope(self.model):
            for average in self._averages:
                average.cover([self.model.weights[place] for place in state["weights"]])
        self._steps, self._series = list(state["steps"]), state.get("series", 0)
        self._began = state.get("began", self._began)
        if tuple(state["kept"]) == self.widths:
            _variables.assign(self._state(), state["variables"])
        else:
            self._start_over()
        self._rebind()  # More weights may be trained than were.

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if (epoch + 1) % self.every_epochs == 0:
            self._snapshot()

    def on_train_end(self, logs: Logs = None) -> None:
        self._snapshot()

    def _index(self, until_step: int | None) -> profiles.Index:
        index = profiles.read_index(self.directory)
        if until_step is None:
            return index
        last = _checks.integer("until_step", until_step, at_least=index.steps[0])
        return index._replace(steps=[step for step in index.steps if step <= last])

    def _snapshot(self) -> None:
        step = self._averages[0].samples
        if not step or self._steps[-1:] == [step]:
            return
        if self._run.is_chief:
            self._write_index(self._steps)  # No file is replaced while the index names it.
            for which, average in enumerate(self._averages):
                profiles.write(self.directory, self._series, step, which, average.arrays())
            self._write_index([*self._steps, step])
        self._steps.append(step)

    def _write_index(self, steps: list[int]) -> None:
        shapes = [list(weight.shape) for weight in self._averages[0].weights]
        exponents = list(map(power.exponent, self.widths))
        index = profiles.Index(steps, exponents, self._places(), shapes, self._series)
        path = _paths.join(self.directory, profiles.INDEX)
        self._files.write(path, lambda to: profiles.write_index(to, index), began=self._began)

    def _may_replace(self, path: str, stamp: State, continues: bool) -> bool:
        return continues and stamp.get("began", self._began) == self._began

    def _take_stock(self) -> None:
        """Lists this run's snapshots in the index, without the ones that have been lost."""
        files, path = self._files, _paths.join(self.directory, profiles.INDEX)
        if (stamp := files.stamp_of(path)) is not None and files.is_of_later_stage(stamp):
            return
        found = profiles.present(self.directory, self._series, self._steps, len(self.widths))
        if stamp is not None and not files.is_own(path, stamp):
            files.refuse(path)
            found = []
        elif stamp is None and not self._steps and (other := profiles.any_snapshot(self.directory)):
            files.refuse(other)
        if lost := len(self._steps) - len(found):
            warnings.warn(
                f"{lost} of this run's {len(self._steps)} snapshots are not in "
                f"{hidden(self.directory)}. Averages are rebuilt from the others.",
                stacklevel=2,
            )
        self._steps = found
        if lost or not profiles.is_listed(self.directory, self._series, found):
            self._write_index(found)

    def _places(self) -> list[int]:
        return _averaged.places(self.model, self._averages[0].weights)

    def _state(self) -> list[keras.Variable]:
        return [v for a in self._averages for v in (*a.variables, *a.later_variables)]

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._run.build()
        weights = _averaged.weights(self._run, self.layer)
        # The earlier snapshots would lack a weight that has been unfrozen.
        if not keep or _variables.without(weights, self._averages[0].weights):
            _averaged.check_any(weights, self.model, self.layer)
            self._averages = [
                Average(weights, power.weighting(power.exponent(width))) for width in self.widths
            ]
            self._start_over() if keep else self._reset()

        def update(stepped: Any) -> None:
            for average in averages:
                average.update(stepped)

        averages = self._averages
        clocks = _averaged.clocks(self._run, averages[0].weights)
        return [AfterStep(self._state(), clocks, update, last=True)]

    def _reset(self) -> None:
        self._steps, self._series, self._began = [], 0, self._run.arguments["initial_epoch"]
        self._start_over()

    def _start_over(self) -> None:
        # Under new file names, since a checkpoint of `Resume` may still need the old files.
        self._steps, self._series = [], self._series + bool(self._steps)
        for average in self._averages:
            average.reset()
            average.active.assign(1)

    def _check(self) -> None:
        run = self._run
        _variables.check_whole("PostHocAveraging", self._averages[0].weights)
        index = _paths.escaped(_paths.join(self.directory, profiles.INDEX))
        self._files = Files(self, "directory", index, "post hoc", self._may_replace)
        if run.is_chief:
            run.root.defer(self._take_stock, Later.SAVE)
        if (epochs := run.arguments["epochs"] or 0) // self.every_epochs > _MOST_SNAPSHOTS:
            rule = f"so large that {epochs} epochs give at most {_MOST_SNAPSHOTS} snapshots"
            _checks.refuse("every_epochs", rule, self.every_epochs)
        for inventory in _variables.unique([run.inventory, run.root.inventory]):
            inventory.followers.append(self._start_over)


def _check_width(name: str, width: Any) -> float:
    return _checks.number(name, width, at_least=0.005, at_most=round(power.WIDEST, 4))


def _check_widths(widths: Any, most: int) -> tuple[float, ...]:
    if not isinstance(widths, list | tuple | np.ndarray) or not 0 < len(widths) <= most:
        _checks.refuse("widths", f"a list of 1 to {most} numbers", widths)
    return tuple(_check_width("widths", width) for width in widths)


def _mixture(index: profiles.Index, width: float) -> tuple[np.ndarray, float]:
    known = [(step, exponent) for step in index.steps for exponent in index.exponents]
    return power.mixture(known, (index.steps[-1], power.exponent(width)))


def _weights(model: keras.Model, index: profiles.Index) -> list[keras.Variable]:
    weights = model.weights if isinstance(model, keras.Model) else []
    found = [weights[place] for place in index.places if place < len(weights)]
    if [list(weight.shape) for weight in found] != index.shapes:
        _checks.refuse("model", "built, and of the architecture that was averaged", model)
    return found
