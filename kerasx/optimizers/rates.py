"""A separate learning rate for each variable."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from kerasx._keras import optimizers as private
from kerasx._keras.rules import OwnRates
from kerasx._util import _checks, _optimizers
from kerasx._util._config import register
from kerasx._util._patching import patched, wrapped
from kerasx._util._types import Context, Function
from kerasx.backends import backend
from kerasx.optimizers.multipliers import Multipliers


@register
class RateMultipliers(Multipliers):
    """Wraps an optimizer, and multiplies the learning rate of chosen layers or variables.

    Use it where PyTorch would use parameter groups, such as to train a pretrained backbone more
    slowly than a new head. It scales the innermost optimizer's update, weight decay included,
    whatever wrappers are in between. It does not scale the gradient, since Adam would undo that.
    `summary()` returns a table of each variable's multiplier and learning rate.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        multipliers: A dict, or a list of `(key, multiplier)` pairs. A multiplier is at least 0. A
            key is a layer, a variable or a pattern; variables cannot be dict keys, so use pairs for
            them. A pattern is a regular expression that matches whole parts of `variable.path`,
            such as `"head"`, `"bias"` or `"block_[12]/.*/kernel"`. If several keys match a
            variable, it gets the product of their multipliers. If none does, it gets 1.
        name: The optimizer's name.

    Attributes:
        multipliers: The `[pattern, multiplier]` pairs, with layers and variables as patterns.
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If a key or a multiplier is invalid, or `optimizer` is `Ftrl` or
            `ScheduleFreeAdamW`, which recompute the weights from their own state. When the
            optimizer is built: if a key matches no trainable variable, and none that `Unfreeze`
            will unfreeze.

    Examples:
        >>> inputs = keras.Input((4,))
        >>> hidden = keras.layers.Dense(8, name="body")(inputs)
        >>> model = keras.Model(inputs, keras.layers.Dense(1, name="head")(hidden))
        >>> adam = keras.optimizers.Adam(0.01)
        >>> optimizer = kerasx.optimizers.RateMultipliers(adam, {"body": 0.1, "bias": 2})
        >>> print(optimizer.summary(model.trainable_variables))
        variable     multiplier        rate
        body/kernel         0.1       0.001
        body/bias           0.2       0.002
        head/kernel           1        0.01
        head/bias             2        0.02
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
        if isinstance(leaf, OwnRates):
            return patched(leaf, _rate_factors=factors)
        return _scaling(leaf, factors)


@contextlib.contextmanager
def _scaling(optimizer: keras.Optimizer, factors: dict[int, float]) -> Iterator[None]:
    variables = [v for v in private.trained_variables(optimizer) if factors.get(id(v), 1) != 1]
    # A constraint belongs after the scaling, and so does the average of `use_ema`.
    constraints = [None if optimizer.use_ema else v.constraint for v in variables]

    def scale(method: Function, *args: Any, **kwargs: Any) -> None:
        starts = list(map(backend.read, variables))
        method(*args, **kwargs)
        for variable, start, constraint in zip(variables, starts, constraints, strict=True):
            after = start + factors[id(variable)] * (variable - start)
            variable.assign(after if constraint is None else constraint(after))

    def scaled(method: Function) -> Function:
        return functools.partial(scale, method)

    with contextlib.ExitStack() as stack:
        if optimizer.use_ema:
            stack.enter_context(private.around_update(optimizer, scaled))
            stack.enter_context(private.around_decay(optimizer, scaled))
        else:
            stack.enter_context(wrapped(optimizer, apply=scale))
        for variable, constraint in zip(variables, constraints, strict=True):
            if constraint is not None:
                stack.callback(setattr, variable, "constraint", constraint)
                variable.constraint = None
        yield
