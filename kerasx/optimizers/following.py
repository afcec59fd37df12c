"""Wrappers whose state derives from the weights, and so must notice when others set them."""

import itertools
from collections.abc import Sequence

import keras
import numpy as np

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._types import Logs, Tensor, Variables
from kerasx.backends import backend
from kerasx.loop.order import BringsCallbacks, Ordered, Stage
from kerasx.optimizers.wrapper import Wrapper
from kerasx.runs import migrations


class Following(_optimizers.FollowsWeights, BringsCallbacks, Wrapper):
    """Restarts its state if something else has set the weights between two epochs of `fit`.

    It notes a checksum of each weight when an epoch's training ends, and compares them when the
    next begins. The checksums are a variable, so they are saved and resumed. Each step sets them
    to 0, which means unknown.
    """

    _left_at: keras.Variable

    def _build(self, variables: Variables) -> None:
        migrations.read_older_wrappers()  # Keras builds an optimizer before it loads its state.
        self._noted = _variables.to_numpy(self._left_at) if "_left_at" in vars(self) else None
        self._left_at = self.add_variable((len(variables),), dtype="int", name="checksums")

    def _start_weights(self, earlier: Variables) -> None:
        checksums, self._noted, weights = self._noted, None, private.trained_variables(self)
        if checksums is not None and checksums.any():
            noted = dict(zip(map(id, earlier), checksums, strict=True))
            now = zip(weights, self._checksums(), strict=True)
            self._left_at.assign(np.array([noted.get(id(v), checksum) for v, checksum in now]))
        elif list(map(id, earlier)) != list(map(id, weights)):
            _variables.zero([self._left_at])

    def apply(self, grads: Sequence[Tensor], trainable_variables: Variables | None = None) -> None:
        super().apply(grads, trainable_variables)
        _variables.zero([self._left_at])

    def _later_variables(self) -> list[keras.Variable]:
        return [self._left_at]

    def _brought_callbacks(self) -> list[keras.callbacks.Callback]:
        return [_Watch()]

    def _note_weights(self) -> None:
        self._left_at.assign(self._checksums())

    def _restart_if_set_by_others(self) -> None:
        if changed := self._set_by_others():
            self._restart(None if len(changed) == len(self._index) else changed)

    def _set_by_others(self) -> list[keras.Variable]:
        if not (left_at := _variables.to_numpy(self._left_at)).any():
            return []
        weights = private.trained_variables(self)
        return list(itertools.compress(weights, left_at != self._checksums()))

    def _checksums(self) -> np.ndarray:
        sums = [backend.checksum(weight) for weight in private.trained_variables(self)]
        return (np.array(sums) % (2**31 - 1) + 1).astype(self._left_at.dtype)


class _Watch(Ordered, keras.callbacks.Callback):
    """Checks the weights at an epoch's first batch, and notes them when its training ends."""

    _stage = Stage.WATCH
    _is_training = _is_due = False

    def __eq__(self, other: object) -> bool:  # One serves all of a model's wrappers.
        return isinstance(other, _Watch)

    def __hash__(self) -> int:
        return 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._is_training, self._is_due = False, True

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self._is_training:
            self._is_training, self._is_due = True, False
            for wrapper in self._wrappers():
                wrapper._restart_if_set_by_others()

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._is_due:  # The epoch was resumed after its last batch.
            self.on_train_batch_begin(0)
        if self._is_training:
            self._is_training = False
            for wrapper in self._wrappers():
                wrapper._note_weights()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.on_test_begin()

    def _wrappers(self) -> Sequence[Following]:
        parts = _optimizers.all_optimizers(self.model)
        return [part for part in parts if isinstance(part, Following) and part.built]
