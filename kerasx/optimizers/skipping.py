"""Leaving out a batch whose gradient is not finite."""

from collections.abc import Sequence

import keras
from keras import ops

from kerasx import _optimizers, _variables
from kerasx._config import register
from kerasx._types import Logs, Tensor, Variables
from kerasx.fitting.order import BringsCallbacks, Ordered, Stage
from kerasx.optimizers.treatment import GradientTreatment


@register
class SkipNonFinite(BringsCallbacks, GradientTreatment):
    """Leaves out a batch whose gradient has a NaN or an infinity, and counts it.

    No weight, slot or count of steps moves for it. The logs of each epoch hold `skipped_batches`,
    the count so far, summed over a model's optimizers. The forward pass is not undone: if that gave
    the NaN, the epoch's loss and the statistics of BatchNorm have it too.
    `kerasx.callbacks.Rollback` undoes those as well.

    Args:
        optimizer: An optimizer, its name, or a factory.
        name: The optimizer's name.

    Attributes:
        skipped_batches: A variable with the count, once the optimizer is built.
    """

    def create_variables(self, variables: Variables) -> None:
        self.skipped_batches = self.add_variable((), dtype="int", name="skipped")

    def accepts(self, gradients: Sequence[Tensor]) -> Tensor:
        finite = ops.all(ops.stack([ops.all(ops.isfinite(grad)) for grad in gradients]))
        self.skipped_batches.assign_add(1 - ops.cast(finite, self.skipped_batches.dtype))
        return finite

    def _brought_callbacks(self) -> list[keras.callbacks.Callback]:
        return [_Tally()]


class _Tally(Ordered, keras.callbacks.Callback):
    _stage = Stage.WATCH

    def __eq__(self, other: object) -> bool:  # One serves all of a model's wrappers.
        return isinstance(other, _Tally)

    def __hash__(self) -> int:
        return 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        parts = _optimizers.all_optimizers(self.model)
        counts = [p.skipped_batches for p in parts if isinstance(p, SkipNonFinite) and p.built]
        logs["skipped_batches"] = sum(_variables.to_numpy(count).item() for count in counts)
