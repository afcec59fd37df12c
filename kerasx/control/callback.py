"""The base of every kerasx callback."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasx import _checks, _state
from kerasx._config import Configurable
from kerasx.backends import backend
from kerasx.backends.base import Piece
from kerasx.control.conductor import Conductor, Logs, Stage, is_stock
from kerasx.control.monitor import Monitor
from kerasx.control.run import Run


def check_optimizer_choice(value: Any) -> Any:
    """Checks the `optimizer` argument that narrows a callback to one of several."""
    if not isinstance(value, str | keras.Optimizer | None):
        _checks.refuse("optimizer", "None, an optimizer or its name", value)
    return value


class Callback(Configurable, keras.callbacks.Callback):
    """A callback that shares a `Run` with the others, and knows a second fit from a new one.

    Subclasses fill in `_bind`, `_reset`, `_begin`, `get_state` and `set_state` as they need.
    One that bears on neither weights nor stopping sets `_only_watches`, and may then be added to
    a resumed run or dropped from it.
    """

    _stage = Stage.LISTED
    _run: Run
    _pieces: Sequence[Piece] = ()
    _bound: Sequence[Any] = ()

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        Conductor.take_over()

    def on_train_begin(self, logs: Logs = None) -> None:
        earlier = getattr(self, "_run", None)
        self._run = run = Run.of(self.model)
        continues = run.continues(earlier)
        if not self._is_bound():
            with backend.scope(self.model):
                self._pieces = self._bind()
            self._bound, continues = self._surroundings(), False
        if not continues:
            self._reset()
        run.pieces += self._pieces
        self._begin()

    def get_state(self) -> dict[str, Any]:
        """What `Resume` must keep: numbers, text, arrays and variables, in lists and dicts."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes back the result of `get_state`, with variables as arrays."""

    def _bind(self) -> Sequence[Piece]:
        """Makes the pieces for a model or optimizer not met before, in the strategy's scope."""
        return ()

    def _reset(self) -> None:
        """Starts afresh. Not called when a fit continues the one before."""

    def _begin(self) -> None:
        """Checks and prepares what every fit needs."""

    def _surroundings(self) -> list[Any]:
        return [self.model, *self._run.optimizers().values(), *self.model.trainable_weights]

    def _is_bound(self) -> bool:
        return list(map(id, self._bound)) == list(map(id, self._surroundings()))


class Monitoring(Callback):
    """A callback that acts on each value of one metric."""

    def __init__(self, monitor: str, mode: str, verbose: int) -> None:
        super().__init__()
        self._monitor = Monitor(monitor, mode)
        self.monitor, self.mode = monitor, mode
        self.verbose = _checks.integer("verbose", int(verbose) if verbose in (0, 1) else verbose)
        self._seen = False

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self._seen = False
        run = self._run
        could_supply = any(
            not (is_stock(c) or isinstance(c, Callback)) or getattr(c, "_stage", 0) == Stage.MEASURE
            for c in run.callbacks
        )
        if (
            self.monitor.startswith("val_")
            and run.fit["validation_data"] is None
            and not could_supply
        ):
            raise ValueError(
                f"{type(self).__name__} monitors {self.monitor!r}, but `fit` has no validation "
                "data. Pass `validation_data` or `validation_split`, or monitor a training metric."
            )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        if self.monitor in logs:
            self._read(epoch, logs)
        else:  # A callback further down the list may yet supply it.
            self._run.defer(lambda: self._read(epoch, logs))

    def _read(self, epoch: int, logs: dict[str, Any]) -> None:
        if self.monitor in logs:
            self._seen = True
            self._on_cost(self._monitor.cost(logs, self.model), epoch, logs)
        elif not self._seen and not self._may_lack(epoch, logs):
            raise self._monitor.missing(logs)

    def _may_lack(self, epoch: int, logs: dict[str, Any]) -> bool:
        if self.monitor.startswith("val_") and not self._run.fit.validates(epoch):
            return True
        return any(
            self.monitor.startswith(prefix) and not any(name.startswith(prefix) for name in logs)
            for prefix in self._run.occasional
        )

    def _on_cost(self, cost: float, epoch: int, logs: dict[str, Any]) -> None:
        """Acts on the metric's value, which is negated if higher is better."""
        raise NotImplementedError

    def _say(self, epoch: int, message: str) -> None:
        if self.verbose:
            self._run.say(f"\nEpoch {epoch + 1}: {type(self).__name__} {message}.")

    def _snapshot(self) -> list[Any]:
        return _state.snapshot(self.model.weights)
