"""Leaving out a batch whose gradient is not finite."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx._util import _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._types import Logs, Tensor, Variables
from kerasx.loop.order import BringsCallbacks, Ordered, Stage
from kerasx.optimizers.treatment import GradientTreatment
from kerasx.step import updates
from kerasx.step.skipping import Skipping


@register
class SkipNonFinite(Skipping, BringsCallbacks, GradientTreatment):
    """Wraps an optimizer, and skips any batch whose gradient has a NaN or an infinity.

    Use it so that a rare bad batch does not ruin a run. A skipped batch changes neither the
    weights, nor statistics such as BatchNorm's, nor the wrapped optimizer's state, nor the step
    count. The logs of each epoch hold `skipped_batches`: the count so far, summed over all of the
    model's optimizers.

    The metrics still include the batch, so that epoch's loss may be NaN.
    `kerasx.callbacks.Rollback` undoes that as well.

    Under gradient accumulation each batch is checked separately, so a bad one does not spoil the
    others. Sparse gradients stay sparse. A `LossScaleOptimizer` skips an overflow before this
    wrapper can count it.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        name: The optimizer's name.

    Attributes:
        skipped_batches: A variable that holds the number of batches skipped so far. It exists once
            the optimizer is built.
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If `optimizer` holds a `LossScaleOptimizer` or several optimizers.

    Examples:
        >>> weight = keras.Variable([0.0])
        >>> optimizer = kerasx.optimizers.SkipNonFinite(keras.optimizers.SGD(1.0))
        >>> for gradient in 1.0, np.nan, 1.0:
        ...     optimizer.apply([keras.ops.convert_to_tensor([gradient])], [weight])
        >>> weight.numpy().tolist(), int(optimizer.skipped_batches.numpy())
        ([-2.0], 1)
    """

    def __init__(self, optimizer: Any, name: str | None = None) -> None:
        super().__init__(optimizer, name)
        updates.extend_stock_step()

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
