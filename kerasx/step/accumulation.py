"""Weights accumulated micro-batches so that their update is that of one whole batch.

Keras takes the plain mean of their gradients. Here each counts by what its loss was divided by: its
examples, its unmasked positions or its sample weights. The optimizer is given a gradient that turns
its own sum into the right one, so its variables and its files stay Keras's.
"""

import dataclasses
from collections.abc import Sequence

import keras
from keras import ops

from kerasx._keras import optimizers as private
from kerasx._util import _checks, _optimizers
from kerasx._util._patching import PerThread
from kerasx._util._types import Context, Tensor, Variables
from kerasx._util._variables import new_variable
from kerasx.backends import backend
from kerasx.backends.base import StepHook

_TOTAL = "kerasx_accumulated"
_UNKNOWN = -1.0  # As in an optimizer that was loaded from a `.keras` file.


@dataclasses.dataclass
class MicroBatch:
    """What the compiled losses of one forward pass report.

    Attributes:
        optimizers: Those that the pass is for.
        weight: How much this micro-batch counts, or None if no loss has said.
        is_sum: Whether the whole objective is a sum over the examples, and not a mean.
    """

    optimizers: Sequence[keras.Optimizer]
    weight: Tensor = None
    is_sum: bool = False
    _is_uneven: bool = False

    def report(self, divisor: Tensor, is_uneven: bool) -> None:
        """The first loss with a mask or with weights in its divisor decides, or else the first."""
        if self.weight is None or is_uneven > self._is_uneven:
            self.weight, self._is_uneven = divisor, is_uneven

    def summed(self, value: Tensor) -> Tensor:
        """`value`, with a gradient whose mean over the micro-batches is their sum."""
        leaves = [leaf for root in self.optimizers for leaf in _optimizers.leaves(root).values()]
        if len(steps := {leaf.gradient_accumulation_steps or 1 for leaf in leaves}) > 1:
            rule = "the same for all optimizers of a loss with reduction='sum'"
            _checks.refuse("gradient_accumulation_steps", rule, sorted(steps))
        return value + (steps.pop() - 1) * (value - ops.stop_gradient(value))

    def objective(self, loss: Tensor, variables: Variables) -> Tensor:
        """The loss to differentiate. In a sum, the penalties on weights still count only once."""
        if not self.is_sum:
            return loss
        found = [ops.sum(v.regularizer(v)) for v in variables if v.regularizer is not None]
        penalty = sum(ops.cast(value, loss.dtype) for value in found)
        return self.summed(loss - penalty) + penalty


current = PerThread[MicroBatch | None](None)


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
    for leaf in accumulating(_optimizers.all_optimizers(model)):
        if _TOTAL not in vars(leaf):
            with backend.scope(model):
                vars(leaf)[_TOTAL] = _Total(new_variable(_UNKNOWN, name="accumulated"))


def weigh_equally(leaf: keras.Optimizer) -> None:
    """Leaves the optimizer's micro-batches to Keras."""
    vars(leaf)[_TOTAL] = None


def totals(optimizers: Sequence[keras.Optimizer]) -> list[keras.Variable]:
    return [
        total.variable for leaf in accumulating(optimizers) if (total := vars(leaf).get(_TOTAL))
    ]


def is_weighted(optimizer: keras.Optimizer) -> bool:
    """Whether the optimizer's micro-batches are to be weighted in this step."""
    found = totals(_optimizers.nested(optimizer))
    return bool(found) and all(map(backend.is_carried, found))


def apply(
    optimizer: keras.Optimizer, grads: Sequence[Tensor], variables: Variables, weight: Tensor
) -> None:
    """Applies the gradients of a micro-batch that counts by `weight`, over all replicas."""
    if not optimizer.built:
        with backend.outside_step():
            optimizer.build(variables)
    grads, places = list(grads), {id(variable): index for index, variable in enumerate(variables)}
    loss_scale, changes = optimizer.scale_loss(ops.ones((), "float32")), []
    for leaf in accumulating(_optimizers.nested(optimizer)):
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


def accumulating(optimizers: Sequence[keras.Optimizer]) -> list[keras.Optimizer]:
    return [o for o in optimizers if _optimizers.is_leaf(o) and o.gradient_accumulation_steps]
