"""Further data sets to evaluate on."""

from collections.abc import Iterator, Mapping
from typing import Any

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Logs
from kerasx.fitting.callback import Callback
from kerasx.fitting.order import Stage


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

    def _check(self) -> None:
        if "val" in self.datasets and self._run.call.has_validation:
            raise ValueError(
                "A data set named 'val' would overwrite the logs of `validation_data`."
            )
        if self.every > 1:
            self._run.optional_logs |= {f"{name}_" for name in self.datasets}

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        if (epoch + 1) % self.every:
            return
        for name, data in self.datasets.items():
            results = self._run.call.evaluate(self.model, data, self.batch_size)
            logs.update({f"{name}_{metric}": value for metric, value in results.items()})
