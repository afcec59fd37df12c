"""A weight decay of its own for each variable."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from kerasx import _checks
from kerasx._config import register
from kerasx._keras.optimizers import around_decay, is_decayed
from kerasx._keras.rules import OwnDecay
from kerasx._patching import patched
from kerasx._types import Context, Function, Variables
from kerasx.optimizers.multipliers import Multipliers


@register
class DecayMultipliers(Multipliers):
    """Multiplies the weight decay of chosen variables. A multiplier of 0 spares them.

    Args:
        optimizer: An optimizer that has a `weight_decay`, its name, or a factory.
        multipliers: A dict, or a list of pairs, from a layer, a variable or a pattern to its
            multiplier, as for `RateMultipliers`.
        name: The optimizer's name.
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

        # The decay is scaled and not its result, which at a small rate is mostly rounding.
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
