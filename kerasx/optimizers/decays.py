"""A weight decay of its own for each variable."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from kerasx import _checks
from kerasx._config import register
from kerasx._keras import optimizers as private
from kerasx._patching import patched
from kerasx._types import Context, Function, Variables
from kerasx.backends import backend
from kerasx.optimizers.multipliers import Multipliers
from kerasx.optimizers.rule import Rule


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
        if isinstance(leaf, Rule) and leaf._decays_itself:
            return patched(leaf, _decay_factors=factors)

        def scaled(decay: Function) -> Function:
            def run(variables: Variables) -> None:
                decayed = [v for v in variables if factors.get(id(v), 1)]
                starts = [(v, backend.read(v)) for v in decayed if factors.get(id(v), 1) != 1]
                if decayed:
                    decay(decayed)
                for variable, start in starts:
                    variable.assign(start + factors[id(variable)] * (variable - start))

            return run

        return private.around_decay(leaf, scaled)
