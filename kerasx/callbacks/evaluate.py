"""Further data sets to evaluate on."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras

from kerasx import _checks
from kerasx._config import register
from kerasx.control.callback import Callback
from kerasx.control.conductor import Logs, Stage


@register
class Evaluate(Callback):
    """Evaluates on named data sets, and logs `NAME_loss` and so on for others to monitor.

    Args:
        datasets: A name for each `(x, y)`, `(x, y, sample_weight)` or dataset.
        batch_size: For arrays. By default that of `fit`'s validation.
        every: Evaluates every so many epochs.
    """

    _stage = Stage.MEASURE
    _only_watches = True

    def __init__(
        self, datasets: Mapping[str, Any], batch_size: int | None = None, *, every: int = 1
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
        self.every = _checks.integer("every", every, at_least=1)

    def _begin(self) -> None:
        if "val" in self.datasets and self._run.fit["validation_data"] is not None:
            raise ValueError(
                "A data set named 'val' would overwrite the logs of `validation_data`."
            )
        if self.every > 1:
            self._run.occasional |= {f"{name}_" for name in self.datasets}

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        if (epoch + 1) % self.every:
            return
        fit = self._run.fit
        batch_size = self.batch_size or fit["validation_batch_size"] or fit["batch_size"]
        for name, data in self.datasets.items():
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
            results = self.model.evaluate(
                x, y, batch_size, verbose=0, sample_weight=sample_weight, return_dict=True
            )
            logs.update({f"{name}_{metric}": value for metric, value in results.items()})
