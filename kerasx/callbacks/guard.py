"""A guard against diverged weights."""

from kerasx import _variables
from kerasx._config import register
from kerasx._types import Logs
from kerasx.fitting.callback import Callback
from kerasx.fitting.order import Stage


@register
class TerminateOnNonFinite(Callback):
    """Raises `FloatingPointError`, naming the weights, when any holds NaN or infinity.

    It looks at the end of each epoch, before any callback can save them, and before each save of
    `Resume` in mid-epoch. Keras's `TerminateOnNaN` looks only at the loss, and lets the epoch's
    checkpoint be written.
    """

    _stage = Stage.GUARD
    _only_watches = True

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._look(epoch)

    def _check_before_saving(self) -> None:
        if not any(callback._mends_weights() for callback in self._run.joined):
            self._look(self._run.call.epoch)

    def _look(self, epoch: int) -> None:
        if broken := _variables.non_finite(self.model):
            raise FloatingPointError(
                f"Training diverged in epoch {epoch + 1}: NaN or infinity in {', '.join(broken)}."
            )
