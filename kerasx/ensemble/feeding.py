"""Turns the data of a `fit` into what the members are to see: own orders, folds and resamples."""

import dataclasses

import numpy as np

from kerasx._util import _checks
from kerasx._util._types import Arguments, Data, Nested
from kerasx.data.arrays import DEFAULT_BATCH_SIZE, is_arrays, take
from kerasx.data.batching import Batches
from kerasx.ensemble import bagging
from kerasx.ensemble.folds import Folds
from kerasx.ensemble.member_batches import LeftOutBatches, MemberBatches, Selection
from kerasx.loop.arguments import with_split_made


def inputs_of(data: Data) -> Nested:
    """The inputs of all examples, from arrays or `kerasx.data.batches`."""
    if not (isinstance(data, Batches) or is_arrays(data)):
        _checks.refuse("x", "arrays or `kerasx.data.batches`", data)
    return data.arrays[0] if isinstance(data, Batches) else data


@dataclasses.dataclass
class Feeder:
    """The ensemble's arguments that decide which examples each member sees."""

    members: int
    seed: int
    bagging: bool
    own_order: bool
    folds: Folds | None

    def feed(self, arguments: Arguments, member: int | None = None) -> Arguments:
        """The arguments of `fit` for one member, or for all in one step."""
        uses = {"Bagging": self.bagging, "`own_order`": self.own_order, "`folds`": self.folds}
        if not any(uses.values()):
            return arguments
        if not (isinstance(x := arguments.get("x"), Batches) or is_arrays(x)):
            raise ValueError(
                f"{next(filter(uses.get, uses))} needs arrays or `kerasx.data.batches`, since it "
                f"must know each example again in every epoch. Received: x={x!r:.200}"
            )
        if not (self.own_order or self.folds):
            if member is None:
                return bagging.for_all(arguments, self.seed, self.members)
            return bagging.for_one(arguments, self.seed, member)
        if self.folds and arguments.get("validation_split"):
            rule = "0 with `folds`, which hold examples out by themselves"
            _checks.refuse("validation_split", rule, arguments["validation_split"])
        arguments = with_split_made(arguments)
        data = self._batches(arguments)
        if self.folds and self.folds.of_example is None:
            self.folds.make(data.arrays[0])
        if self.folds:
            self.folds.check(data.arrays[0])
            self.folds.used = True
        selections = [self._selection(index, data.size) for index in range(self.members)]
        fed = {"x": MemberBatches(data, selections, member), "y": None, "sample_weight": None}
        if self.folds and arguments.get("validation_data") is None:
            size = arguments.get("validation_batch_size") or data.batch_size
            rows = [np.flatnonzero(~selection.kept) for selection in selections]
            fed["validation_data"] = (
                LeftOutBatches(data.arrays, rows, size)
                if member is None
                else Batches(take(data.arrays, rows[member]), size, 0, False)
            )
        return arguments | fed

    def _batches(self, arguments: Arguments) -> Batches:
        data, y, weights = map(arguments.get, ("x", "y", "sample_weight"))
        if not isinstance(data, Batches):
            size = arguments.get("batch_size") or DEFAULT_BATCH_SIZE
            arrays = (data, y, weights)[: 3 if weights is not None else 1 if y is None else 2]
            data = Batches(arrays, size, self.seed, False, bool(arguments.get("shuffle", True)))
        elif y is not None or weights is not None:
            name = "y" if y is not None else "sample_weight"
            _checks.refuse(name, "None when `x` is `kerasx.data.batches`", arguments[name])
        if self.own_order and not data.shuffle:
            _checks.refuse("shuffle", "True with `own_order`", False)
        if self.bagging and len(data.arrays) == 1:
            _checks.refuse("y", "given for bagging with `own_order` or `folds`", None)
        return data

    def _selection(self, member: int, size: int) -> Selection:
        kept = ~self.folds.left_out(member) if self.folds else np.ones(size, bool)
        draws = None
        if self.bagging:
            draws = np.zeros(size, "float32")
            draws[kept] = bagging.draws(self.seed, member, int(kept.sum()))
        return Selection(member if self.own_order else 0, kept, draws)
