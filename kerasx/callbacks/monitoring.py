"""The base of callbacks that act on a metric."""

from kerasx._util import _checks
from kerasx._util._secrets import hidden
from kerasx._util._types import Logs, State
from kerasx.callbacks._monitor import Monitor
from kerasx.loop import order
from kerasx.loop.callback import Callback
from kerasx.loop.planned import Planned
from kerasx.runs.settings import loss_names


class Monitoring(Callback):
    """A callback that acts on each value of one metric."""

    def __init__(self, monitor: str, mode: str, verbose: int) -> None:
        super().__init__()
        self._monitor = Monitor(monitor, mode)
        self.monitor, self.mode = monitor, mode
        self.verbose = _checks.integer("verbose", int(verbose) if verbose in (0, 1) else verbose)
        self._seen, self._loss = False, ""

    def _continues(self) -> bool:
        return self._has_same_loss() and super()._continues()

    def _has_same_loss(self) -> bool:
        """The values of another loss cannot be compared with the best so far."""
        return "loss" not in self.monitor or self._loss == loss_names(self._run.model)

    def _forget_best(self) -> None:
        self._reset()

    def _check(self) -> None:
        self._seen, run = False, self._run
        self._loss = loss_names(run.model)
        supplied = (
            not run.root.is_fit
            or run.arguments.has_validation
            or any(
                order.is_users(c) or order.stage(c) == order.Stage.MEASURE for c in run.callbacks
            )
        )
        if self.monitor.startswith("val_") and not supplied:
            advice = "Pass `validation_data` or `validation_split`, or monitor a training metric."
            if self.monitor == "val_loss" and isinstance(run.model, Planned):
                advice = (
                    "Even with it, a trainer or a GAN logs no 'val_loss', but a loss for each "
                    "network. Pass a logged name as `monitor`, such as 'NAME_loss' for the "
                    "network NAME, or 'val_NAME_loss' along with `validation_data`."
                )
            raise ValueError(
                f"{type(self).__name__} monitors {self.monitor!r}, but `fit` has no validation "
                f"data. {advice}"
            )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        self._run.once_logged(self._needed_logs(), logs, lambda: self._read(epoch, logs))

    def _needed_logs(self) -> set[str]:
        return {self.monitor}

    def _read(self, epoch: int, logs: State) -> None:
        if self.monitor in logs:
            self._seen = True
            self._on_cost(self._monitor.cost(logs, self.model), epoch, logs)
        elif not self._seen and not self._run.may_lack(self.monitor, epoch, logs):
            raise self._monitor.missing(logs)

    def _on_cost(self, cost: float, epoch: int, logs: State) -> None:
        """Acts on the metric's value, which is negated if higher is better."""
        raise NotImplementedError

    def _say(self, epoch: int, message: str) -> None:
        if self.verbose:
            self._run.say(f"\nEpoch {epoch + 1}: {type(self).__name__} {hidden(message)}.")
