"""A guard against diverged weights."""

from kerasx._util import _variables
from kerasx._util._config import register
from kerasx._util._types import Logs
from kerasx.loop.callback import Callback
from kerasx.loop.order import Stage


@register
class TerminateOnNonFinite(Callback):
    """Ends training with an error when a weight holds NaN or infinity.

    Use it to keep a diverged run from overwriting a good checkpoint. It checks the weights at the
    end of each epoch, before any callback can save them, and before each checkpoint that `Resume`
    writes in mid-epoch. Keras's `TerminateOnNaN` checks only the loss, and lets that epoch's
    checkpoint be written. Infinity is allowed in a weight that is not trained, such as a mask.
    To recover from a divergence and keep training, use `Rollback`.

    Raises:
        FloatingPointError: From `fit`, with the epoch and the names of the weights.

    Examples:
        >>> layer = keras.layers.Dense(1, use_bias=False, name="head")
        >>> model = keras.Sequential([keras.Input((1,)), layer], name="net")
        >>> model.compile("sgd", "mse")
        >>> guard = kerasx.callbacks.TerminateOnNonFinite()
        >>> model.fit(np.ones((1, 1)), np.array([np.nan]), callbacks=[guard], verbose=0)
        Traceback (most recent call last):
        FloatingPointError: Training diverged in epoch 1: NaN or infinity in net/head/kernel.
    """

    _stage = Stage.GUARD
    _only_watches = True

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._look(epoch)

    def _check_before_saving(self) -> None:
        if not any(callback._mends_weights() for callback in self._run.joined):
            self._look(self._run.root.epoch)

    def _look(self, epoch: int) -> None:
        if broken := _variables.non_finite(self.model):
            raise FloatingPointError(
                f"Training diverged in epoch {epoch + 1}: NaN or infinity in {', '.join(broken)}."
            )
