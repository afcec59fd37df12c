"""A rate of its own for each variable."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from kerasx import _checks, _optimizers, _variables
from kerasx._config import register
from kerasx._keras import models
from kerasx._keras import optimizers as private
from kerasx._patching import patched, shared, together
from kerasx._types import Context, Function, Variables
from kerasx.backends import backend
from kerasx.optimizers.wrapper import Wrapper


def _matches(key: Any, variable: keras.Variable) -> bool:
    if isinstance(key, str):
        return re.search(f"(^|/)({key})(/|$)", variable.path) is not None
    return _variables.overlap([variable], getattr(key, "weights", [key]))


@register
class RateMultipliers(Wrapper):
    """Multiplies the rate of chosen variables, as PyTorch's parameter groups do.

    It scales the update, weight decay included, and not the gradient, which Adam would undo.

    Args:
        optimizer: An optimizer, its name, or a factory.
        multipliers: A dict, or a list of pairs, from a layer, a variable or a pattern to its
            multiplier. A pattern is a regular expression for whole parts of `variable.path`,
            such as "head", "bias" or "block_[12]/.*/kernel". The multipliers of all that match a
            variable are multiplied together. One that matches nothing is an error.
        name: The optimizer's name.
    """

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
        rules = [(_check_key(k), _checks.number("multipliers", m, at_least=0)) for k, m in pairs]
        for leaf in self._leaves():
            if _optimizers.recomputes_weights(leaf):
                rule = "one that adds an update to the weights, and does not recompute them"
                _checks.refuse("optimizer", rule, leaf)
        # In a closure, out of sight of Keras, which would track and save the layers among them.
        self._rules = lambda: rules
        self._factors: list[float] | None = None

    @property
    def multipliers(self) -> list[list[Any]]:
        """The rules, with layers and variables as patterns for their paths."""
        return [[_as_pattern(key), factor] for key, factor in self._rules()]

    def summary(self, variables: Variables | None = None) -> str:
        """A table of each variable's multiplier and rate. Pass the variables if not yet built."""
        if variables is not None:
            self.build(variables)
        if self._factors is None or not self.built:
            raise ValueError("The optimizer is not built: pass `model.trainable_variables`.")
        rates = {
            id(variable): float(
                _variables.to_numpy(keras.ops.convert_to_tensor(leaf.learning_rate))
            )
            for leaf in self._leaves()
            for variable in private.trained_variables(leaf)
        }
        rows = [("variable", "multiplier", "rate")] + [
            (variable.path, f"{factor:.4g}", f"{factor * rates[id(variable)]:.4g}")
            for variable, factor in zip(private.trained_variables(self), self._factors, strict=True)
        ]
        width = max(len(row[0]) for row in rows)
        return "\n".join(
            f"{path:<{width}}  {factor:>10}  {rate:>10}" for path, factor, rate in rows
        )

    def get_config(self) -> dict[str, Any]:
        # Paths may differ once a model is loaded, but the order of its variables does not.
        factors = None if self._factors is None else list(self._factors)
        return super().get_config() | {"factors": factors}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        optimizer = super().from_config({k: v for k, v in config.items() if k != "factors"})
        optimizer._factors = config.get("factors")
        return optimizer

    def _build(self, variables: Variables) -> None:
        if self._factors is None or len(self._factors) != len(variables):
            self._factors = self._resolve(variables)

    def _resolve(self, variables: Variables) -> list[float]:
        factors = [1.0] * len(variables)
        for key, factor in self._rules():
            matched = [i for i, variable in enumerate(variables) if _matches(key, variable)]
            if not matched:
                paths = ", ".join(variable.path for variable in variables[:20])
                rule = f"keyed by what matches a trainable variable ({paths})"
                _checks.refuse("multipliers", rule, key)
            for index in matched:
                factors[index] *= factor
        return factors

    def _updating(self, variables: Variables) -> Context:
        # At the optimizers that update, so that wrappers in between see the scaled weights. The
        # outermost multipliers come first, and stand in for all inside them.
        factors = dict.fromkeys(map(id, variables), 1.0)
        for part in _optimizers.nested(self):
            if isinstance(part, RateMultipliers) and part.built:
                for key in factors.keys() & part._index.keys():
                    factors[key] *= (part._factors or [])[part._index[key]]
        return together(
            shared(leaf, functools.partial(_scaling, leaf, factors)) for leaf in self._leaves()
        )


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
            stack.enter_context(private.around_updates(optimizer, scaled))
        else:
            stack.enter_context(patched(optimizer, apply=scaled(optimizer.apply)))
        for variable, constraint in zip(variables, constraints, strict=True):
            if constraint is not None:
                stack.callback(setattr, variable, "constraint", constraint)
                variable.constraint = None
        yield


@register
class LayerwiseDecay(RateMultipliers):
    """Gives the last layer the full rate, and each layer before it `decay` times the next's.

    Args:
        optimizer: An optimizer, its name, or a factory.
        decay: The ratio of a layer's rate to that of the next.
        layers: The layers, blocks or patterns, from first to last, or a model. Variables in none
            of them keep the full rate. By default, the outermost layers that the variables'
            paths tell apart.
        name: The optimizer's name.
    """

    def __init__(
        self, optimizer: Any, decay: float, layers: Any = None, name: str | None = None
    ) -> None:
        decay = _checks.number("decay", decay, above=0, at_most=1)
        if isinstance(layers, keras.Model):
            layers = [layer for layer in layers.layers if layer.trainable_weights]
        if not isinstance(layers, list | tuple | None):
            _checks.refuse("layers", "a model, or a list of layers or patterns", layers)
        keys = list(layers or [])
        super().__init__(optimizer, [(k, decay**i) for i, k in enumerate(keys[::-1])][::-1], name)
        self.decay = decay

    @property
    def layers(self) -> list[str] | None:
        return [pattern for pattern, _ in self.multipliers] or None

    def _resolve(self, variables: Variables) -> list[float]:
        if self._rules():
            return super()._resolve(variables)
        paths = [variable.path.split("/")[:-1] for variable in variables]
        levels = map(set, zip(*paths, strict=False))
        shared = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
        owners = [tuple(path[: shared + 1]) for path in paths]
        depths = {owner: depth for depth, owner in enumerate(reversed(dict.fromkeys(owners)))}
        return [self.decay ** depths[owner] for owner in owners]


def _check_key(key: Any) -> Any:
    if isinstance(key, str):
        try:
            re.compile(key)
        except re.error as error:
            _checks.refuse("multipliers", f"keyed by valid regular expressions ({error})", key)
    elif not isinstance(key, keras.Layer | keras.Variable):
        _checks.refuse("multipliers", "keyed by layers, variables or patterns", key)
    return key


def _as_pattern(key: Any) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, keras.Variable):
        return re.escape(key.path)
    return "|".join(re.escape(layer.name) for layer in models.all_layers(key))
