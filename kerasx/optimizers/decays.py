"""A separate weight decay for each variable."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from kerasx._keras.optimizers import around_decay, is_decayed
from kerasx._keras.rules import OwnDecay
from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._patching import patched
from kerasx._util._types import Context, Function, Variables
from kerasx.optimizers.multipliers import Multipliers


@register
class DecayMultipliers(Multipliers):
    """Wraps an optimizer, and multiplies the weight decay of chosen layers or variables.

    Use it to exempt biases and normalization layers, with a multiplier of 0, or to regularize some
    layers more than others. `summary()` returns a table of each variable's multiplier and weight
    decay.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance. It must have a `weight_decay`.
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
        ValueError: If a key or a multiplier is invalid, or `optimizer` has no `weight_decay`. When
            the optimizer is built: if a key matches no trainable variable, and none that `Unfreeze`
            will unfreeze.

    Examples:
        >>> inputs = keras.Input((4,))
        >>> model = keras.Model(inputs, keras.layers.Dense(1, name="head")(inputs))
        >>> adamw = keras.optimizers.AdamW(weight_decay=0.01)
        >>> optimizer = kerasx.optimizers.DecayMultipliers(adamw, {"bias": 0, "head": 5})
        >>> print(optimizer.summary(model.trainable_variables))
        variable     multiplier       decay
        head/kernel           5        0.05
        head/bias             0           0
    """

    _multiplies = "decay"

    def __init__(
        self,
        optimizer: Any,
        multipliers: Mapping[Any, float] | Sequence[Any],
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, multipliers, name)
        if all(leaf.weight_decay is None for leaf in self._leaves()):
            _checks.refuse("optimizer", "one that has a `weight_decay` to multiply", optimizer)

    def _base(self, leaf: keras.Optimizer) -> Any:
        return leaf.weight_decay or 0.0

    def _scaling(self, leaf: keras.Optimizer, factors: dict[int, float]) -> Context:
        if isinstance(leaf, OwnDecay):
            return patched(leaf, _decay_factors=factors)
        names = ("weight_decay", "adam_weight_decay")  # Muon has both.
        bases = {name: base for name in names if (base := vars(leaf).get(name)) is not None}

        # Scale the coefficient and not the change, which at a small rate is mostly rounding.
        def scaled(decay: Function) -> Function:
            def run(variables: Variables) -> None:
                groups = collections.defaultdict(list)
                for variable in variables:
                    if (factor := factors.get(id(variable), 1.0)) and is_decayed(leaf, variable):
                        groups[factor].append(variable)
                try:  # Not `patched`, since replicas take turns inside `decay`.
                    for factor, group in groups.items():
                        vars(leaf).update({name: base * factor for name, base in bases.items()})
                        decay(group)
                finally:
                    vars(leaf).update(bases)

            return run

        return around_decay(leaf, scaled)
