"""The base of callbacks that look at a GAN's samples, or at those of its average."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from kerasx._util import _checks
from kerasx._util._types import Logs, Nested
from kerasx.gan import structures
from kerasx.gan.model import AlternatingGAN
from kerasx.loop.callback import Callback
from kerasx.loop.order import Stage


class Sampling(Callback):
    """Generates samples from fixed noise every `every_epochs` epochs, and gives them to `_look`."""

    _stage = Stage.MEASURE
    _only_watches = True
    _logs: Sequence[str] = ()

    def __init__(self, count: int, labels: Nested, every_epochs: int, at_least: int) -> None:
        super().__init__()
        self.count = _checks.integer("count", count, at_least=at_least, at_most=10**7)
        self.labels = None if labels is None else structures.as_arrays(labels)
        if self.labels is not None and not structures.count(self.labels):
            _checks.refuse("labels", "an array of labels, or a dict or tuple of such", labels)
        self.every_epochs = _checks.integer("every_epochs", every_epochs, at_least=1)

    def _check(self) -> None:
        if not isinstance(self.model, AlternatingGAN):
            raise ValueError(
                f"{type(self).__name__} needs an AlternatingGAN. Received: {self.model}"
            )
        if self.model.conditional != (self.labels is not None):
            rule = f"given to {type(self).__name__} if, and only if, the GAN is conditional"
            _checks.refuse("labels", rule, self.labels)
        self._check_samples(self._generate(2))
        self._run.optional_logs.update(self._logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        if (epoch + 1) % self.every_epochs == 0:
            samples = self._generate(self.count)
            # A diverged generator scores NaN. Stopping the run is left to other callbacks.
            finite = all(np.isfinite(part).all() for part in keras.tree.flatten(samples))
            values = self._look(samples, epoch) if finite else [math.nan] * len(self._logs)
            logs.update(zip(self._logs, values, strict=True))

    def _generate(self, count: int) -> Nested:
        labels = structures.rows(
            self.labels, np.arange(count) % (structures.count(self.labels) or 1)
        )
        samples = self.model.generate(count, labels, self.model.seed)
        return keras.tree.map_structure(lambda part: part.astype("float32"), samples)

    def _check_samples(self, samples: Nested) -> None:
        """Raises, before training, if such samples cannot be looked at."""
        raise NotImplementedError

    def _look(self, samples: Nested, epoch: int) -> Sequence[float]:
        """Returns a value for each name in `_logs`."""
        raise NotImplementedError
