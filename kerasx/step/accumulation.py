"""Weights accumulated micro-batches so that their update is that of one whole batch.

Keras takes the plain mean of their gradients. Here each counts by what its loss was divided by: its
examples, its unmasked positions or its sample weights. The optimizer is given a gradient that turns
its own sum into the right one, so its variables and its files stay Keras's.
"""

import contextvars
import dataclasses
from collections.abc import Sequence

import keras
from keras import ops

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers
from kerasx._util._types import Context, Tensor, Variables
from kerasx._util._variables import new_variable
from kerasx.backends import backend
from kerasx.backends.base import StepHook

_TOTAL = "kerasx_accumulated"
_UNKNOWN = -1.0  # As in an optimizer that was loaded from a `.keras` file.


@dataclasses.dataclass
class MicroBatch:
    """What the losses of one forward pass report.

    Attributes:
        steps: The number of micro-batches in an update.
        weight: How much this one counts, or None if no loss has said.
    """

    steps: int
    weight: Tensor = None
    _is_uneven: bool = False

    def report(self, divisor: Tensor, is_uneven: bool) -> None:
        """The first loss with a mask or with weights in its divisor decides, or else the first."""
        if self.weight is None or is_uneven > self._is_uneven:
            self.weight, self._is_uneven = divisor, is_uneven


current = contextvars.ContextVar[MicroBatch | None]("micro_batch", default=None)


@dataclasses.dataclass
class _Total:
    """The weight of the waiting micro-batches, in a plain object so that Keras does not save it."""

    variable: keras.Variable


class Totals(StepHook):
    """Carries the totals through the compiled step."""

    def step(self) -> Context:
        return backend.through_branches(self.variables)


def prepare(model: keras.Model) -> None:
    """Gives each of the model's accumulating optimizers its total."""
    for leaf in _accumulating(_optimizers.all_optimizers(model)):
        if _TOTAL not in vars(leaf):
            with backend.scope(model):
                vars(leaf)[_TOTAL] = _Total(new_variable(_UNKNOWN, name="accumulated"))


def totals(optimizers: Sequence[keras.Optimizer]) -> list[keras.Variable]:
    return [
        vars(leaf)[_TOTAL].variable for leaf in _accumulating(optimizers) if _TOTAL in vars(leaf)
    ]


def steps_of(optimizer: keras.Optimizer) -> int:
    """The micro-batches in an update, if they are to be weighted in this step, and else 0."""
    parts = _optimizers.nested(optimizer)
    if not (found := totals(parts)) or not all(map(backend.is_carried, found)):
        return 0
    return int(_accumulating(parts)[0].gradient_accumulation_steps)


def apply(
    optimizer: keras.Optimizer, grads: Sequence[Tensor], variables: Variables, weight: Tensor
) -> None:
    """Applies the gradients of a micro-batch that counts by `weight`, over all replicas."""
    if not optimizer.built:
        with backend.outside_step():
            optimizer.build(variables)
    grads, places = list(grads), {id(variable): index for index, variable in enumerate(variables)}
    loss_scale, changes = optimizer.scale_loss(ops.ones((), "float32")), []
    for leaf in _accumulating(_optimizers.nested(optimizer)):
        given = ops.convert_to_tensor(private.batches_given(leaf)) + 0  # Adding reads it now.
        waiting = ops.cast(given % leaf.gradient_accumulation_steps, "float32")
        (total,) = totals([leaf])
        before = ops.where((waiting > 0) & (total.value >= 0), total.value, waiting * weight)
        own, earlier = _factors(waiting, before, weight)
        trained = zip(private.trained_variables(leaf), private.accumulators(leaf), strict=True)
        for variable, accumulator in trained:
            index = places.get(id(variable))
            is_value = getattr(variable, "overwrite_with_gradient", False)  # As in float8 training.
            if index is not None and grads[index] is not None and not is_value:
                grad, dtype = backend.dense(grads[index], variable.dtype), variable.dtype
                share = ops.cast(earlier * ops.cast(loss_scale, "float32"), dtype)
                grads[index] = grad * ops.cast(own, dtype) + accumulator.value * share
        changes.append((leaf, given, total, before + weight))
    backend.apply(optimizer, grads, variables)
    for leaf, given, total, after in changes:  # A batch may have been skipped for overflow.
        is_taken = ops.not_equal(private.batches_given(leaf), given)
        total.assign(ops.where(is_taken, after, total.value))


def _factors(waiting: Tensor, before: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of the new gradient and of the optimizer's sum. Equal weights give 1 and 0.

    After `n` micro-batches, the sum is to be `n` times their weighted mean.
    """
    count, after = waiting + 1, before + weight
    own = ops.divide_no_nan(count * weight, after)
    kept = ops.divide_no_nan(count * before, waiting * after)
    return ops.where(after > 0, own, 1.0), ops.where(waiting * after > 0, kept - 1, 0.0)


def _accumulating(optimizers: Sequence[keras.Optimizer]) -> list[keras.Optimizer]:
    return [o for o in optimizers if _optimizers.is_leaf(o) and o.gradient_accumulation_steps]
