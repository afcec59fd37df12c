"""A rate of its own for each variable."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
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

# Up to the number in `conv2_block1`, `block1a`, `block_1` or `transformer_layer_0`.
_BLOCK = r"(block|layer|expanded_conv)_?\d+[a-z]?(?=[_/])"
# Below it, at the usual rates, an update is lost in the last bits of a float32 weight.
_VANISHING = 1e-5
_OF = {"multipliers": "keyed by", "layers": "made of"}


def matches(key: Any, variable: keras.Variable) -> bool:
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
            variable are multiplied together. One that matches nothing is an error, unless it
            matches what `Unfreeze` is yet to thaw.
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
        self._expected: Callable[[], Variables] = tuple
        # The factors of all that `_expected` gives, and whether those came from a config.
        self._planned: list[float] | None = None
        self._is_loaded = False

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
        """Has the multipliers count with `find()`, all that is trained in any stage of a run."""
        self._expected = find
        if self.built:
            self._build(private.trained_variables(self))

    def _build(self, variables: Variables) -> None:
        if expected := self._expected():
            self._plan(expected)
            planned = dict(zip(map(id, expected), self._planned or (), strict=True))
            # One that is missing is about to be frozen for good.
            self._factors = [planned.get(id(variable), 1.0) for variable in variables]
        elif self._factors is None or len(self._factors) != len(variables):
            self._factors = self._resolve(variables)

    def _plan(self, expected: Variables) -> None:
        if self._is_loaded and len(self._planned or ()) == len(expected):
            return
        factors = self._resolve(expected)
        if self._is_loaded and self.built:  # Its patterns say less than the layers did.
            trained = map(id, private.trained_variables(self))
            kept = dict(zip(trained, self._factors or (), strict=True))
            factors = [kept.get(id(v), f) for v, f in zip(expected, factors, strict=True)]
        self._planned = factors

    def _resolve(self, variables: Variables) -> list[float]:
        return _products(self._rules(), variables)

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

    It warns if a multiplier comes to less than 1e-5. Beside `Unfreeze`, layers that are yet to be
    thawed have their depth from the start.

    Args:
        optimizer: An optimizer, its name, or a factory.
        decay: The ratio of a layer's rate to that of the next.
        layers: The layers, blocks or patterns, from first to last, or a model. A layer with
            nothing to train takes no depth. Variables in none of them keep the full rate. By
            default, the outermost layers that the variables' paths tell apart.
        name: The optimizer's name.
        group_by: "block" for one depth for each numbered block, such as `conv2_block1` or
            `transformer_layer_0`. Or a regular expression: variables whose paths are the same up
            to the end of its match are one block. What lies before, between or after the blocks
            is one depth each.
    """

    def __init__(
        self,
        optimizer: Any,
        decay: float,
        layers: Any = None,
        name: str | None = None,
        *,
        group_by: str | None = None,
    ) -> None:
        decay = _checks.number("decay", decay, above=0, at_most=1)
        if isinstance(layers, keras.Model):
            layers = layers.layers
        if not isinstance(layers, list | tuple | None):
            _checks.refuse("layers", "a model, or a list of layers or patterns", layers)
        try:
            re.compile("" if group_by is None else group_by)
        except (re.error, TypeError) as error:
            _checks.refuse("group_by", f"None, 'block' or a regular expression ({error})", group_by)
        keys = [_check_key(key, "layers") for key in layers or ()]
        super().__init__(optimizer, [], name)
        self.decay, self.group_by = decay, group_by
        self._keys = lambda: keys
        self._rules = lambda: self._decayed(self._trained_keys(self._expected()))

    @property
    def layers(self) -> list[str] | None:
        return [pattern for pattern, _ in self.multipliers] or None

    def get_config(self) -> dict[str, Any]:
        return {k: v for k, v in super().get_config().items() if k != "group_by" or v is not None}

    def _trained_keys(self, variables: Variables) -> list[Any]:
        ids = set(map(id, variables))
        return [
            key
            for key in self._keys()
            if not isinstance(key, keras.Layer)
            or key.trainable_weights
            or not ids.isdisjoint(map(id, key.weights))
        ]

    def _decayed(self, groups: Sequence[Any]) -> list[tuple[Any, float]]:
        return [(group, self.decay ** (len(groups) - 1 - i)) for i, group in enumerate(groups)]

    def _resolve(self, variables: Variables) -> list[float]:
        keys = self._trained_keys(variables)
        factors = _products(self._decayed(keys), variables, "layers")
        listed = _variables.unique(v for key in keys for v in variables if matches(key, v))
        if self.group_by is not None or not keys:
            members = listed or variables
            owners = _layers(members) if self.group_by is None else _blocks(members, self.group_by)
            of_owner = dict(self._decayed(list(dict.fromkeys(owners))))
            found = {id(v): of_owner[owner] for v, owner in zip(members, owners, strict=True)}
            factors = [found.get(id(variable), 1.0) for variable in variables]
        left_out = _variables.without(variables, listed) if keys else ()
        if late := [variable.path for variable in left_out if not variable.trainable]:
            warnings.warn(
                f"Weights that are yet to be thawed, such as {late[0]}, are in none of the "
                "`layers` of LayerwiseDecay, and will train at the full rate. List them there.",
                stacklevel=2,
            )
        if factors and (least := min(factors)) < _VANISHING:
            warnings.warn(
                f"LayerwiseDecay has {len(set(factors))} depths, and multiplies the rate of "
                f"{variables[factors.index(least)].path} by {least:.1g}, so that it hardly trains. "
                "Pass `group_by='block'`, fewer `layers`, or a `decay` nearer to 1.",
                stacklevel=2,
            )
        return factors


def _products(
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


def _layers(variables: Variables) -> list[object]:
    """For each variable, the outermost layer that the paths tell apart."""
    paths = [variable.path.split("/")[:-1] for variable in variables]
    levels = map(set, zip(*paths, strict=False))
    shared = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
    return [tuple(path[: shared + 1]) for path in paths]


def _blocks(variables: Variables, group_by: str) -> list[object]:
    """For each variable, the name of its block, or else the number of blocks before it."""
    owners: list[object] = []
    blocks = set()
    for variable in variables:
        if match := re.search(_BLOCK if group_by == "block" else group_by, variable.path):
            blocks.add(variable.path[: match.end()])
        owners.append(variable.path[: match.end()] if match else len(blocks))
    if not blocks:
        paths = ", ".join(variable.path for variable in variables[:20])
        _checks.refuse(
            "group_by", f"what finds a block in a trainable variable ({paths})", group_by
        )
    return owners


def _check_key(key: Any, name: str = "multipliers") -> Any:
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
