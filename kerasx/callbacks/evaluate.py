"""Further data sets to evaluate on."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kerasx._keras import functions
from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Function, Logs, State
from kerasx.backends.base import StepHook
from kerasx.loop import evaluation
from kerasx.loop.callback import Callback
from kerasx.loop.order import Later, Stage
from kerasx.runs.encoding import storable


@register
class Evaluate(Callback):
    """Evaluates the model on further data sets at the end of each epoch.

    Use it when one `validation_data` is not enough, such as to follow several domains. The results
    for a data set called `NAME` are logged as `NAME_loss`, `NAME_accuracy` and so on. They appear
    in the history, and other callbacks can monitor them. Evaluating leaves random generators and
    the state of layers as they were.

    Args:
        datasets: A dict from names to data: `(x, y)`, `(x, y, sample_weight)` or a dataset. An
            iterator is not accepted, since it can be read only once.
        batch_size: The batch size for arrays. By default that of `fit`'s validation.
        every_epochs: The number of epochs between evaluations. With 5, they follow epochs 5, 10
            and so on, counted from 1.
        steps: How many batches to read from each data set, which an endless one needs. By
            default all are read.
        before_training: Whether to evaluate the initial weights too, into `initial_logs`. A
            resumed run, or a second `fit` that continues the first, keeps those results.

    Attributes:
        initial_logs: The results from before training, such as `{"test_loss": 2.3}`. It is empty
            without `before_training`.

    Raises:
        ValueError: If an argument is invalid, or if a data set is named `"val"` in a `fit` that
            has validation data, whose logs it would overwrite.

    Examples:
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(keras.optimizers.SGD(1.0), "mae")
        >>> x = np.ones((1, 1))
        >>> test = kerasx.callbacks.Evaluate({"test": (x, 5 * x)}, before_training=True)
        >>> history = model.fit(x, 9 * x, epochs=3, callbacks=[test], verbose=0)
        >>> test.initial_logs, history.history["test_loss"]
        ({'test_loss': 5.0}, [4.0, 3.0, 2.0])
    """

    _stage = Stage.MEASURE
    _only_watches = True
    _TRANSIENT = (*Callback._TRANSIENT, "_function")
    _function: Function | None = None
    initial_logs: State

    def __init__(
        self,
        datasets: Mapping[str, Any],
        batch_size: int | None = None,
        *,
        every_epochs: int = 1,
        steps: int | None = None,
        before_training: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(datasets, Mapping) or not datasets:
            _checks.refuse("datasets", "a dict from names to data", datasets)
        for name, data in datasets.items():
            if not isinstance(name, str) or not name:
                _checks.refuse("datasets", "a dict whose keys are names", name)
            if data is None or isinstance(data, Iterator | str):
                _checks.refuse(f"datasets[{name!r}]", "data that can be read every epoch", data)
        self.datasets = dict(datasets)
        if batch_size is not None:
            batch_size = _checks.integer("batch_size", batch_size, at_least=1)
        self.batch_size = batch_size
        self.every_epochs = _checks.integer("every_epochs", every_epochs, at_least=1)
        self.steps = None if steps is None else _checks.integer("steps", steps, at_least=1)
        self.before_training = _checks.boolean("before_training", before_training)
        self._reset()

    def get_state(self) -> State:
        return {"initial_logs": storable(self.initial_logs)}

    def set_state(self, state: State) -> None:
        self.initial_logs = state["initial_logs"]

    def _reset(self) -> None:
        self.initial_logs = {}

    def _check(self) -> None:
        if "val" in self.datasets and self._run.arguments.has_validation:
            raise ValueError(
                "A data set named 'val' would overwrite the logs of `validation_data`."
            )
        if self.every_epochs > 1:
            self._run.optional_logs |= {f"{name}_" for name in self.datasets}
        if self.before_training:
            self._run.build()
            self._run.root.defer(self._evaluate_first, Later.SAVE)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        if (epoch + 1) % self.every_epochs == 0:
            logs.update(self._results())

    def _evaluate_first(self) -> None:
        run = self._run
        if not self.initial_logs and run.root.begun == run.arguments["initial_epoch"]:
            self.initial_logs = self._results()
            if run.arguments["verbose"]:
                shown = (f"{n}: {np.round(v, 4)}" for n, v in self.initial_logs.items())
                run.say(f"Before training: {' - '.join(shown)}")

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._function = None
        return ()

    @contextlib.contextmanager
    def _exact_steps(self) -> Iterator[None]:
        """Keras runs past a number of steps that `steps_per_execution` does not divide."""
        if (self.steps or 0) % (model := self.model).steps_per_execution == 0:
            yield
            return
        with functions.set_aside(model, steps_per_execution=1, test_function=self._function):
            yield
            self._function = model.test_function

    def _results(self) -> State:
        size, logs = self.batch_size or self._run.arguments.validation_batch_size, State()
        for name, data in self.datasets.items():
            with self._exact_steps():
                results = evaluation.aside(self.model, data, size, self.steps)
            logs |= {f"{name}_{metric}": value for metric, value in results.items()}
        return logs
