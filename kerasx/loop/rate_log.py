"""The learning rates that an epoch's logs show."""

import math

import keras

from kerasx._util._types import State
from kerasx.loop.order import changes_after_batches
from kerasx.loop.run import Run

Used = dict[keras.Optimizer, tuple[str, float]]


class RateLog:
    """Tells, for each optimizer in use, its name and the learning rate of its latest update."""

    def __init__(self, run: Run, steps: int | None) -> None:
        is_watched = any(map(changes_after_batches, run.callbacks))
        self._run, self._last_batch = run, steps - 1 if is_watched and steps else math.inf
        self._noted: tuple[Used, int] | None = None

    def note(self, batch: int) -> None:
        """If no step records a learning rate, it must be read before a callback changes it."""
        if batch >= self._last_batch:
            self._noted = self._read(), self._run.undone

    def take(self) -> Used:
        noted, self._noted = self._noted, None
        return noted[0] if noted and noted[1] == self._run.undone else self._read()

    def _read(self) -> Used:
        optimizers = self._run.optimizers()
        used = {name: o for name, o in optimizers.items() if o.built} or optimizers
        return {o: (name, self._run.steering.rates.used(o)) for name, o in used.items()}


def as_logs(used: Used) -> State:
    rates = {"learning_rate": next(iter(used.values()))[1]} if used else {}
    return rates | {f"learning_rate_{name}": rate for name, rate in used.values() if len(used) > 1}
