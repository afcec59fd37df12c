"""What stands in for Keras's `SwapEMAWeights` in a fit that kerasx takes part in.

The stock callback swaps by adding and subtracting on TensorFlow, which changes the last bits. It
looks through one wrapper at most, and leaves the average in the model while `Resume` saves.
"""

from collections.abc import Iterable

import keras
from keras.callbacks import SwapEMAWeights

from kerasx._keras.optimizers import moving_averages
from kerasx._util import _optimizers
from kerasx._util._types import Logs
from kerasx._util._variables import to_numpy
from kerasx.backends import backend
from kerasx.loop.callback import Callback
from kerasx.loop.order import HOOKS, Callbacks, Later, Stage, overrides, stage


def with_exact_swaps(callbacks: Iterable[keras.callbacks.Callback]) -> Callbacks:
    found: Callbacks = []
    callbacks = list(callbacks)
    for callback in callbacks:
        if not isinstance(callback, SwapEMAWeights):
            found.append(callback)
        elif overrides(callback, HOOKS, SwapEMAWeights):
            if any(isinstance(x, Callback) for x in callbacks):
                raise ValueError(
                    f"{type(callback).__name__} swaps the weights in a way that kerasx cannot "
                    "follow, so callbacks would get the wrong ones. Use `SwapEMAWeights` itself."
                )
            found.append(callback)
        elif not any(isinstance(other, Swap) for other in found):
            found.append(Swap(callback.swap_on_epoch))
    return found


def unshare_averages(model: keras.Model) -> None:
    """Copies each average that `fit` left in its weight's array, which JAX's next step refuses."""
    if keras.backend.backend() == "jax":
        for part in _optimizers.all_optimizers(model):
            for weight, average in moving_averages(part) if _optimizers.is_leaf(part) else ():
                if weight.value is average.value:
                    average.assign(keras.ops.copy(average.value))


class Swap(Callback):
    """Shows the average to validation and to kerasx's callbacks. With `swap_on_epoch`, to all."""

    _stage = Stage.WEIGHTS
    _only_watches = _changes_results = True
    _swapped = False

    def __init__(self, swap_on_epoch: bool) -> None:
        super().__init__()
        self.swap_on_epoch = swap_on_epoch

    def on_test_begin(self, logs: Logs = None) -> None:
        self._show(True)

    def on_test_end(self, logs: Logs = None) -> None:
        self._show(False)

    on_predict_begin, on_predict_end = on_test_begin, on_test_end

    def show_to(self, callback: keras.callbacks.Callback) -> None:
        """Is called before each callback's `on_epoch_end`."""
        if stage(callback) != Stage.WATCH:
            self._show(self.swap_on_epoch or isinstance(callback, Callback))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run.defer(lambda: self._show(True))
        self._run.defer(lambda: self._show(False), Later.SWAP_BACK)

    def _check(self) -> None:
        if not any(part.use_ema for part in _optimizers.all_optimizers(self.model)):
            raise ValueError("SwapEMAWeights needs an optimizer with `use_ema=True`.")
        self._run.cleanup.callback(self._show, False)

    def _show(self, averaged: bool) -> None:
        if averaged == self._swapped:
            return
        for root in _optimizers.optimizers_of(self.model).values():
            for leaf in _optimizers.leaves(root).values():
                # Before the first update, the average is all zeros.
                for weight, average in moving_averages(leaf) if to_numpy(leaf.iterations) else ():
                    leaving = backend.read(weight)
                    weight.assign(backend.read(average))
                    average.assign(leaving)
        self._swapped = averaged
