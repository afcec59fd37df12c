"""The running means behind a trainer's logs, and which phase adds to which."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
from keras import ops

from kerasx._util._types import Logs, State, Tensor
from kerasx.loop.callback import Callback
from kerasx.loop.order import Stage
from kerasx.training.plan import BasePlan


class Names(NamedTuple):
    """What one pass logs: its objectives and their terms, other values, and Keras metrics."""

    losses: Sequence[str] = ()
    values: Sequence[str] = ()
    metrics: Sequence[str] = ()


class _MeanOrNaN(keras.metrics.Mean):
    """Keras's mean of nothing is 0, which would pass for a loss."""

    def result(self) -> Tensor:
        return ops.where(self.count.value > 0, super().result(), math.nan)


class Logbook:
    """The running means of the logs. They are hidden from Keras, which would save them.

    Attributes:
        phases: What each phase of the plan logs, once that is known.
        evaluation: What validation logs.
        test_batches: Counts the batches of one evaluation. Keras resets it with the metrics.
    """

    def __init__(self, plan: BasePlan) -> None:
        self._plan, self._means = plan, dict[str, keras.metrics.Mean]()
        self.test_batches = keras.metrics.Sum("test_batches", "float32")
        self.forget()

    def forget(self) -> None:
        self.phases: Sequence[Names] = ()
        self.evaluation: Sequence[Names] = ()
        self._data: dict[bool, str] = {}

    def is_for(self, data: str, evaluating: bool) -> bool:
        """Whether it was prepared for data of that description."""
        return self._data.get(evaluating) == data

    def prepare(self, passes: Sequence[Names], data: str, evaluating: bool) -> bool:
        """Makes the means for `passes`. Returns whether they differ from those before."""
        self._data[evaluating] = data
        for name in _tracked(passes):
            if name not in self._means:
                self._means[name] = _MeanOrNaN(name, "float32")
        before = self.evaluation if evaluating else self.phases
        setattr(self, "evaluation" if evaluating else "phases", passes)
        return bool(before) and before != passes

    def means(self, evaluating: bool) -> list[keras.metrics.Mean]:
        """The means in use. Validation never alters training's list, which is in JAX's state."""
        return [self._means[n] for n in _tracked(self.evaluation if evaluating else self.phases)]

    def mean(self, name: str) -> keras.metrics.Mean:
        if name not in self._means:
            raise ValueError(
                f"`compute_objectives` logs {name!r}, which it did not before the first step. It "
                "must log the same names on every batch of a phase. After a change, compile again."
            )
        return self._means[name]

    def add(self, values: Mapping[str, Tensor], examples: Tensor) -> None:
        for name, value in values.items():
            self.mean(name).update_state(value, sample_weight=examples)

    def skipped(self, index: int) -> set[str]:
        """The values and metrics that a phase skips, as an every-batch phase records them."""
        first: dict[str, int] = {}
        for other in filter(self._plan.is_constant, range(len(self.phases))):
            for name in (*self.phases[other].values, *self.phases[other].metrics):
                first.setdefault(name, other)
        return {name for name, other in first.items() if other != index}

    def optional(self) -> dict[str, list[int]]:
        """The names that an epoch may lack, each with the phases that log it."""
        found: dict[str, list[int]] = {}
        for index, names in enumerate(self.phases):
            for name in (*names.losses, *names.values, *names.metrics):
                found.setdefault(name, []).append(index)
        return {
            n: phases for n, phases in found.items() if not any(map(self._plan.is_constant, phases))
        }


def _tracked(passes: Sequence[Names]) -> list[str]:
    losses = [name for names in passes for name in names.losses]
    return list(dict.fromkeys([*losses, *(name for names in passes for name in names.values)]))


class PlanKeeper(Callback):
    """Removes from the logs the losses of a network that was not updated in the epoch."""

    _stage = Stage.GUARD
    _only_watches = True
    _before = 0
    async_safe = True

    def __init__(self, plan: BasePlan, logbook: Logbook) -> None:
        super().__init__()
        self.plan, self.logbook = plan, logbook
        self._optional: dict[str, list[int]] = {}

    def get_state(self) -> State:
        return {"before": self._before}

    def set_state(self, state: State) -> None:
        self._before = state["before"]

    def _check(self) -> None:
        self._note_optional()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._before = self.plan.mark()
        self._note_optional()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        for name in self._optional.keys() & (logs or {}).keys():
            if logs and isinstance(logs[name], float) and math.isnan(logs[name]):
                del logs[name]

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        self._note_optional()  # A callback may have compiled the model anew.
        for name, phases in self._optional.items():
            if not any(self.plan.has_run(index, self._before) for index in phases):
                logs.pop(name, None)

    def _note_optional(self) -> None:
        self._optional = self.logbook.optional()
        self._run.optional_logs.update(self._optional)
