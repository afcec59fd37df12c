"""The score of a weight average, which tells early how good a run is going to be."""

from collections.abc import Sequence

import keras

from kerasx._util import _variables
from kerasx._util._config import register
from kerasx._util._types import Logs, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.callbacks import _averaged
from kerasx.loop import evaluation
from kerasx.loop.callback import Callback
from kerasx.loop.order import Stage
from kerasx.step import power
from kerasx.step.average import Average
from kerasx.step.steering import AfterStep

# The standard deviation of the weighting, as a fraction of the steps so far.
_WIDTH = 0.1


class KeepsAverage(Callback):
    """Keeps a power-function average beside the weights, and changes nothing in the training."""

    _stage = Stage.MEASURE
    _only_watches = _keeps_stock_order = _takes_constants = True
    _TRANSIENT = (*Callback._TRANSIENT, "_average")
    _average: Average

    def get_state(self) -> State:
        places = _averaged.places(self.model, self._average.weights)
        return {"weights": places, "variables": self._variables()}

    def set_state(self, state: State) -> None:
        with backend.scope(self.model):
            self._average.cover([self.model.weights[place] for place in state["weights"]])
        _variables.assign(self._variables(), state["variables"])
        self._rebind()  # More weights may be trained than were.

    def _variables(self) -> list[keras.Variable]:
        return [*self._average.variables, *self._average.later_variables]

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._run.build()
        weights = _averaged.weights(self._run, None)
        if keep:
            self._average.cover(_variables.unique([*self._average.weights, *weights]))
        else:
            _averaged.check_any(weights, self.model, None)
            self._average = Average(
                weights, power.weighting(power.exponent(_WIDTH)), folds_in_step=False
            )
        clocks = _averaged.clocks(self._run, self._average.weights)
        return [AfterStep(self._variables(), clocks, self._average.update, last=True)]

    def _reset(self) -> None:
        self._average.reset()

    def _check(self) -> None:
        self._average.active.assign(1)
        for inventory in _variables.unique([self._run.inventory, self._run.root.inventory]):
            inventory.followers.append(lambda: self._average.restart_from_model())


@register
class EvaluateAverage(KeepsAverage):
    """Logs the validation scores of a weight average, as `val_averaged_loss` and so on.

    Use it to compare runs before their end, as a pruner of Optuna does. The raw weights of a run
    with a high learning rate are noisy, and look bad until the rate has fallen. Their average
    does not. `kerasx.tune` ranks its trials by the same score.

    The average covers about the last quarter of the steps so far, and needs no setting. Step `t`
    sets `average = d * average + (1 - d) * weights`, with `d = (1 - 1 / t)**7.94`. The model keeps
    its raw weights, and trains exactly as without the callback. The cost is two more copies of the
    weights, and a second pass over the validation data.

    Raises:
        ValueError: From `fit`, if it has no validation data.

    Examples:
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> data, average = (np.ones((1, 1)), np.array([9.0])), kerasx.callbacks.EvaluateAverage()
        >>> run = model.fit(*data, validation_data=data, epochs=3, callbacks=[average], verbose=0)
        >>> run.history["val_loss"], np.round(run.history["val_averaged_loss"], 2).tolist()
        ([8.0, 7.0, 6.0], [8.0, 7.0, 6.04])
    """

    def __init__(self) -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        model, arguments = self.model, self._run.root.arguments
        if arguments.validates(epoch):
            data = arguments.complete()["validation_data"]
            size, steps = arguments.validation_batch_size, arguments["validation_steps"]
            with self._average.showing(True):
                scores = evaluation.aside(model, data, size, steps)
            logs.update({f"val_averaged_{name}": value for name, value in scores.items()})

    def _check(self) -> None:
        if not self._run.root.arguments.has_validation:
            raise ValueError("EvaluateAverage needs a `fit` with validation data.")
        super()._check()
