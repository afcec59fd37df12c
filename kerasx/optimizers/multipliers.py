"""The base of wrappers that multiply a hyperparameter by a factor for each variable."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from kerasx._keras import models
from kerasx._keras import optimizers as private
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._patching import shared, together
from kerasx._util._types import Context, Variables
from kerasx.optimizers.patterns import matches
from kerasx.optimizers.wrapper import Wrapper

_OF = {"multipliers": "keyed by", "layers": "made of"}


class Multipliers(Wrapper):
    """Finds each variable's factor. A subclass says what it `_multiplies`, and how."""

    _multiplies: str

    def __init__(
        self,
        optimizer: Any,
        multipliers: Mapping[Any, float] | Sequence[Any],
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name)
        pairs = list(multipliers.items()) if isinstance(multipliers, Mapping) else multipliers
        if not isinstance(pairs, list | tuple) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
        ):
            _checks.refuse("multipliers", "a dict, or a list of pairs", multipliers)
        rules = [(check_key(k), _checks.number("multipliers", m, at_least=0)) for k, m in pairs]
        # In a closure, out of sight of Keras, which would track and save the layers among them.
        self._rules = lambda: rules
        self._factors: list[float] | None = None
        self._expected: Callable[[], Variables] = tuple
        # The factors of all that `_expected` gives, and whether those came from a config.
        self._planned: list[float] | None = None
        self._is_loaded = False

    @property
    def multipliers(self) -> list[list[Any]]:
        """The rules, with layers and variables as patterns for their paths."""
        return [[_as_pattern(key), factor] for key, factor in self._rules()]

    def summary(self, variables: Variables | None = None) -> str:
        """Lists each variable with its multiplier and the resulting learning rate or weight decay.

        Args:
            variables: The model's trainable variables, for which the optimizer is then built. Leave
                them out if it is built already, as after `fit`.

        Returns:
            The table, as text to print.

        Raises:
            ValueError: If the optimizer is not built and `variables` is not given.
        """
        if variables is not None:
            self.build(variables)
        if self._factors is None or not self.built:
            raise ValueError("The optimizer is not built: pass `model.trainable_variables`.")
        bases = {
            id(variable): float(_variables.to_numpy(keras.ops.convert_to_tensor(self._base(leaf))))
            for leaf in self._leaves()
            for variable in private.trained_variables(leaf)
        }
        rows = [("variable", "multiplier", self._multiplies)] + [
            (variable.path, f"{factor:.4g}", f"{factor * bases[id(variable)]:.4g}")
            for variable, factor in zip(private.trained_variables(self), self._factors, strict=True)
        ]
        width = max(len(row[0]) for row in rows)
        return "\n".join(
            f"{path:<{width}}  {factor:>10}  {rate:>10}" for path, factor, rate in rows
        )

    def get_config(self) -> dict[str, Any]:
        # Paths may differ once a model is loaded, but the order of its variables does not.
        factors = None if self._factors is None else list(self._factors)
        planned = {} if self._planned is None else {"planned": list(self._planned)}
        return super().get_config() | {"factors": factors} | planned

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        arguments = {k: v for k, v in config.items() if k not in ("factors", "planned")}
        optimizer = super().from_config(arguments)
        optimizer._factors, optimizer._planned = config.get("factors"), config.get("planned")
        optimizer._is_loaded = optimizer._factors is not None
        return optimizer

    def _expect(self, find: Callable[[], Variables]) -> None:
        """Resolves the keys against `find()`, the variables that any stage of the run trains."""
        self._expected = find
        if self.built:
            self._build(private.trained_variables(self))

    def _build(self, variables: Variables) -> None:
        if expected := self._expected():
            self._plan(expected)
            planned = dict(zip(map(id, expected), self._planned or (), strict=True))
            # A variable that no stage expects is about to be frozen for good.
            self._factors = [planned.get(id(variable), 1.0) for variable in variables]
        elif self._factors is None or len(self._factors) != len(variables):
            self._factors = self._resolve(variables)

    def _plan(self, expected: Variables) -> None:
        if self._is_loaded and len(self._planned or ()) == len(expected):
            return
        factors = self._resolve(expected)
        if self._is_loaded and self.built:  # Loaded patterns are less exact than the layers were.
            trained = map(id, private.trained_variables(self))
            kept = dict(zip(trained, self._factors or (), strict=True))
            factors = [kept.get(id(v), f) for v, f in zip(expected, factors, strict=True)]
        self._planned = factors

    def _resolve(self, variables: Variables) -> list[float]:
        return products(self._rules(), variables)

    def _base(self, leaf: keras.Optimizer) -> Any:
        """The number that is multiplied."""
        raise NotImplementedError

    def _scaling(self, leaf: keras.Optimizer, factors: dict[int, float]) -> Context:
        """A context in which `leaf` uses the factors, which are by the `id` of their variable."""
        raise NotImplementedError

    def _updating(self, variables: Variables) -> Context:
        # Scale at the innermost optimizers, so that wrappers in between see the scaled weights.
        # The outermost wrapper runs first, and applies the factors of all those inside it.
        factors = dict.fromkeys(map(id, variables), 1.0)
        for part in _optimizers.nested(self):
            if isinstance(part, Multipliers) and part._multiplies == self._multiplies:
                for key in factors.keys() & part._index.keys() if part.built else ():
                    factors[key] *= (part._factors or [])[part._index[key]]
        return together(
            shared((self._multiplies, leaf), functools.partial(self._scaling, leaf, factors))
            for leaf in self._leaves()
        )


def products(
    rules: Sequence[tuple[Any, float]], variables: Variables, name: str = "multipliers"
) -> list[float]:
    factors = [1.0] * len(variables)
    for key, factor in rules:
        matched = [i for i, variable in enumerate(variables) if matches(key, variable)]
        if not matched:
            paths = ", ".join(variable.path for variable in variables[:20])
            _checks.refuse(name, f"{_OF[name]} what matches a trainable variable ({paths})", key)
        for index in matched:
            factors[index] *= factor
    return factors


def check_key(key: Any, name: str = "multipliers") -> Any:
    if isinstance(key, str):
        try:
            re.compile(key)
        except re.error as error:
            _checks.refuse(name, f"{_OF[name]} valid regular expressions ({error})", key)
    elif not isinstance(key, keras.Layer | keras.Variable):
        _checks.refuse(name, f"{_OF[name]} layers, variables or patterns", key)
    return key


def _as_pattern(key: Any) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, keras.Variable):
        return re.escape(key.path)
    return "|".join(re.escape(layer.name) for layer in models.all_layers(key))
