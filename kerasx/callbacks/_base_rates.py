"""Tells the float learning rate that a script asks for from one that training has left."""

import weakref

import keras

from kerasx._util import _optimizers
from kerasx._util._types import State
from kerasx.loop.lengths import batches_seen
from kerasx.runs import optimizers as stored
from kerasx.runs.optimizers import Saved, float_rate
from kerasx.runs.settings import rounded
from kerasx.state import optimizers

# Of each optimizer's last fit: the folder, the base rate, and the rate that the fit left in it.
_last_fits = weakref.WeakKeyDictionary[keras.Optimizer, tuple[str, float, float | None]]()


class BaseRates:
    """The base rate of each optimizer with a float learning rate, by its key.

    Attributes:
        bases: The rates, without any reductions.
        began: How many batches each optimizer had had when the script gave it its rate.
    """

    def __init__(self, model: keras.Model, folder: str, state: State | None) -> None:
        """`state` is the run's checkpoint, if it has one."""
        saved = stored.read(state) if state else {}
        self._folder, self.bases, self.began = folder, dict[str, float](), dict[str, int]()
        self._leaves = {k: o for k, o in optimizers.by_key(model).items() if _optimizers.is_leaf(o)}
        for key, leaf in self._leaves.items():
            if (rate := float_rate(leaf)) is None:
                continue
            self.bases[key], self.began[key] = rate, batches_seen(leaf)
            place, base, left = _last_fits.get(leaf, (None, rate, rate))
            record = saved.get(key)
            if place == folder and rate == left:
                self.bases[key] = base
                self.began[key] = record.began if record else 0
            elif record and self.began[key] > record.began and _has_had(state, record, rate):
                # The script has loaded a later state of this run, with its reductions.
                self.bases[key], self.began[key] = record.base or rate, record.began

    def settings(self, model: keras.Model) -> dict[str, str]:
        numbers = stored.numbers_in(model)
        return {
            f"optimizer {numbers[self._leaves[key]]} learning_rate": repr(rounded(base))
            for key, base in self.bases.items()
            if self._leaves[key] in numbers
        }

    def note_end_of_fit(self) -> None:
        for key, base in self.bases.items():
            _last_fits[self._leaves[key]] = self._folder, base, float_rate(self._leaves[key])


def _has_had(state: State | None, record: Saved, rate: float) -> bool:
    """Whether the run has trained at exactly this rate."""
    logs = (logs for _, logs in (state or {}).get("history", ()))
    rates = (x for own in logs for name, x in own.items() if name.startswith("learning_rate"))
    return rate == record.rate or any(isinstance(x, float) and x == rate for x in rates)
