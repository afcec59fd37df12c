"""Finding a metric in the logs, and reading it as a cost."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import keras

from kerasx._util import _checks
from kerasx.runs import direction


class Monitor:
    """Reads one metric as a cost: lower is better, and NaN stands for any non-finite value."""

    def __init__(self, name: str, mode: str) -> None:
        if not isinstance(name, str) or not name:
            _checks.refuse("monitor", "the name of a metric, such as 'val_loss'", name)
        self.name = name
        self.mode = _checks.choice("mode", mode, ("auto", "min", "max"))

    def cost(self, logs: Mapping[str, Any], model: keras.Model) -> float:
        value = logs[self.name]
        if not isinstance(value, numbers.Real):
            if keras.ops.is_tensor(value) or getattr(value, "shape", None) == ():
                value = keras.ops.convert_to_numpy(value)
            if getattr(value, "shape", None) != ():
                raise ValueError(
                    f"`monitor` must name a metric that is one number, but {self.name!r} is "
                    f"{value!r}. For F1Score and the like, set `average`."
                )
        cost = self.sign(model) * float(value)
        return cost if math.isfinite(cost) else math.nan

    def missing(self, logs: Mapping[str, Any]) -> ValueError:
        """The error for logs that should have held the metric."""
        return ValueError(
            f"`monitor` must name a logged metric: {', '.join(sorted(logs))}. "
            f"Received: monitor={self.name!r}"
        )

    def sign(self, model: keras.Model) -> int:
        """The factor that turns a value into a cost."""
        if self.mode != "auto":
            return 1 if self.mode == "min" else -1
        higher = direction.is_better_when_higher(self.name, model)
        if higher is None:
            raise ValueError(
                f"mode='auto' cannot tell whether {self.name!r} should rise or fall. "
                "Pass mode='min' or mode='max'."
            )
        return -1 if higher else 1
