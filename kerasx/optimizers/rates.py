"""A rate of its own for each variable."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from kerasx import _checks, _optimizers
from kerasx._config import register
from kerasx._keras import optimizers as private
from kerasx._patching import patched
from kerasx._types import Context, Function
from kerasx.backends import backend
from kerasx.optimizers.multipliers import Multipliers


@register
class RateMultipliers(Multipliers):
    """Multiplies the rate of chosen variables, as PyTorch's parameter groups do.

    It scales the update, weight decay included, and not the gradient, which Adam would undo.

    Args:
        optimizer: An optimizer, its name, or a factory.
        multipliers: A dict, or a list of pairs, from a layer, a variable or a pattern to its
            multiplier. A pattern is a regular expression for whole parts of `variable.path`,
            such as "head", "bias" or "block_[12]/.*/kernel". The multipliers of all that match a
            variable are multiplied together. One that matches nothing is an error, unless it
            matches what `Unfreeze` is yet to thaw.
        name: The optimizer's name.
    """

    _multiplies = "rate"

    def __init__(
        self,
        optimizer: Any,
        multipliers: Mapping[Any, float] | Sequence[Any],
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, multipliers, name)
        for leaf in self._leaves():
            if _optimizers.recomputes_weights(leaf):
                rule = "one that adds an update to the weights, and does not recompute them"
                _checks.refuse("optimizer", rule, leaf)

    def _base(self, leaf: keras.Optimizer) -> Any:
        return leaf.learning_rate

    def _scaling(self, leaf: keras.Optimizer, factors: dict[int, float]) -> Context:
        return _scaling(leaf, factors)


@contextlib.contextmanager
def _scaling(optimizer: keras.Optimizer, factors: dict[int, float]) -> Iterator[None]:
    variables = [v for v in private.trained_variables(optimizer) if factors.get(id(v), 1) != 1]
    # A constraint belongs after the scaling, and so does the average of `use_ema`.
    constraints = [None if optimizer.use_ema else v.constraint for v in variables]

    def scaled(method: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> None:
            starts = list(map(backend.read, variables))
            method(*args, **kwargs)
            for variable, start, constraint in zip(variables, starts, constraints, strict=True):
                after = start + factors[id(variable)] * (variable - start)
                variable.assign(after if constraint is None else constraint(after))

        return run

    with contextlib.ExitStack() as stack:
        if optimizer.use_ema:
            stack.enter_context(private.around_update(optimizer, scaled))
            stack.enter_context(private.around_decay(optimizer, scaled))
        else:
            stack.enter_context(patched(optimizer, apply=scaled(optimizer.apply)))
        for variable, constraint in zip(variables, constraints, strict=True):
            if constraint is not None:
                stack.callback(setattr, variable, "constraint", constraint)
                variable.constraint = None
        yield
