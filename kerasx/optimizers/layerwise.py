"""A learning rate that falls with a layer's distance from the output."""

import itertools
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import keras

from kerasx._keras.optimizers import trained_variables
from kerasx._util import _checks, _variables
from kerasx._util._config import register
from kerasx._util._types import Variables
from kerasx.optimizers import depths
from kerasx.optimizers.compiled import KnowsModel, watch_compile
from kerasx.optimizers.multipliers import check_key, products
from kerasx.optimizers.patterns import matches
from kerasx.optimizers.rates import RateMultipliers

# Up to the number in `conv2_block1`, `block1a`, `block_1` or `transformer_layer_0`.
_BLOCK = r"(block|layer|expanded_conv)_?\d+[a-z]?(?=[_/])"
# Keras leaves the number out of the first of the names that it makes, as in `transformer_block`.
_FIRST_BLOCK = r"(block|layer)(?=/)"
# Below it, at the usual rates, an update is lost in the last bits of a float32 weight.
_VANISHING = 1e-5


@register
class LayerwiseDecay(KnowsModel, RateMultipliers):
    """Wraps an optimizer, and gives earlier layers a lower learning rate than later ones.

    Use it to fine-tune a pretrained network. The variables are sorted into groups called depths,
    each a block of layers or a single layer. The last depth trains at the full learning rate, the
    one before it at `learning_rate * decay`, the next at `learning_rate * decay**2`, and so on.
    `summary()` returns a table of each variable's multiplier and learning rate.

    The order is that of the compiled model's forward pass, so parallel towers have the same depths.
    Without a model it is the order of the variables. Layers count as one chain, in the order of
    their calls, if a subclass's `call` needs more than layers and `keras.ops`, or calls a layer on
    a constant. A trainer's network that is a list is a chain in the order of the list.

    With the `Unfreeze` callback, layers that will be unfrozen later have their depth from the
    start. You get a warning if `layers` leaves one of them out.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        decay: The ratio of one depth's learning rate to that of the next. In (0, 1].
        layers: The depths from first to last, as a list of layers, nested models or patterns. A
            pattern is a regular expression that matches whole parts of `variable.path`. You can
            also pass one model, whose blocks or layers are then the depths. A layer with nothing to
            train takes no depth, and variables in none of the depths keep the full learning rate.
        name: The optimizer's name.
        group_by: `"block"` makes one depth of each numbered block, such as `conv2_block1`,
            `block1a`, `expanded_conv_1` or `transformer_layer_0`. For other names, give a regular
            expression: variables whose paths are the same up to the end of its match are one
            block. Each run of layers before, between or after the blocks is one more depth. With
            `layers`, only their variables are grouped. `"layer"` makes one depth of each outermost
            layer that the paths tell apart. The default is `"block"` if the paths name several
            blocks, and otherwise `"layer"`.

    Attributes:
        layers: The `layers` argument as a list of patterns, or None.
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If an argument is invalid, or `optimizer` is `Ftrl` or `ScheduleFreeAdamW`,
            which recompute the weights from their own state. When the optimizer is built: if a
            pattern in `layers`, or `group_by`, matches no trainable variable, or if the default
            depths give a multiplier below 1e-5, at which a layer hardly trains.

    Examples:
        >>> x = inputs = keras.Input((4,))
        >>> for name in "first", "second", "last":
        ...     x = keras.layers.Dense(4, use_bias=False, name=name)(x)
        >>> optimizer = kerasx.optimizers.LayerwiseDecay(keras.optimizers.Adam(0.01), decay=0.5)
        >>> print(optimizer.summary(keras.Model(inputs, x).trainable_variables))
        variable       multiplier        rate
        first/kernel         0.25      0.0025
        second/kernel         0.5       0.005
        last/kernel             1        0.01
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
        whole = layers if isinstance(layers, keras.Model) else None
        layers = layers if whole is None else whole.layers
        if not isinstance(layers, list | tuple | None):
            _checks.refuse("layers", "a model, or a list of layers or patterns", layers)
        try:
            re.compile("" if group_by is None else group_by)
        except (re.error, TypeError) as error:
            _checks.refuse(
                "group_by", f"None, 'block', 'layer' or a regular expression ({error})", group_by
            )
        keys = [check_key(key, "layers") for key in layers or ()]
        super().__init__(optimizer, [], name)
        self.decay, self.group_by = decay, group_by
        self._keys = lambda: keys
        self._rules = lambda: self._decayed(self._trained_keys(self._expected()))
        self._whole = lambda: whole
        self._is_former = False
        watch_compile()

    @property
    def layers(self) -> list[str] | None:
        return [pattern for pattern, _ in self.multipliers] or None

    def get_config(self) -> dict[str, Any]:
        config, whole = super().get_config(), self._whole()
        # A config has patterns in place of the model, and those alone would not be grouped.
        if (
            self.group_by is None
            and whole is not None
            and _has_blocks(whole.weights)
            and not self._is_former
        ):
            config["group_by"] = "block"
        return {k: v for k, v in config.items() if k != "group_by" or v is not None}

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

    def _follow(self, model: keras.Model) -> None:
        super()._follow(model)
        self._resolve_again()

    def _use_former_defaults(self) -> None:
        self._is_former = True
        self._resolve_again()

    def _resolve_again(self) -> None:
        if self.built and not self._is_loaded:
            self._factors = None
            self._build(trained_variables(self))

    def _groups(
        self, variables: Variables, has_keys: bool, model: keras.Model | None
    ) -> list[Hashable] | None:
        """The group of each variable, or None if each of `layers` is one."""
        if self.group_by == "layer":
            return _layers(variables, model)
        named = [_BLOCK] if self._is_former else [_BLOCK, _FIRST_BLOCK]
        if self.group_by is not None:
            blocks = _blocks(variables, named if self.group_by == "block" else [self.group_by])
            if not any(blocks):
                paths = ", ".join(variable.path for variable in variables[:20])
                rule = f"what finds a block in a trainable variable ({paths})"
                _checks.refuse("group_by", rule, self.group_by)
            return blocks
        whole = self._whole()
        if self._is_former or (has_keys and whole is None):
            return None if has_keys else _layers(variables, model)
        if _has_blocks(variables):
            return _blocks(variables, named)
        if whole is None:
            return _layers(variables, model)
        places = {id(w): place for place, layer in enumerate(whole.layers) for w in layer.weights}
        return [places[id(variable)] for variable in variables]

    def _resolve(self, variables: Variables) -> list[float]:
        keys = self._trained_keys(variables)
        factors = products(self._decayed(keys), variables, "layers")
        listed = _variables.unique(v for key in keys for v in variables if matches(key, v))
        members = listed or variables
        model = None if self._is_former else self._whole() if keys else self._model()
        if (groups := self._groups(members, bool(keys), model)) is not None:
            found = dict(
                zip(map(id, members), depths.of_weights(members, groups, model), strict=True)
            )
            factors = [self.decay ** found.get(id(variable), 0) for variable in variables]
        left_out = _variables.without(variables, listed) if keys else ()
        if late := [variable.path for variable in left_out if not variable.trainable]:
            warnings.warn(
                f"Weights that will be unfrozen, such as {late[0]}, are in none of the "
                "`layers` of LayerwiseDecay, and will train at the full rate. List them there.",
                stacklevel=2,
            )
        is_chosen = self.group_by is not None or (keys and self._whole() is None)
        if not (is_chosen or self._is_former) and (least := min(factors, default=1)) < _VANISHING:
            raise ValueError(
                f"LayerwiseDecay finds {len(set(factors))} depths, and would multiply the rate of "
                f"{variables[factors.index(least)].path} by {least:.1g}, so that it hardly trains. "
                "Choose the depths with `group_by` or `layers`, or pass a `decay` nearer to 1."
            )
        return factors


def _layers(variables: Variables, model: keras.Model | None) -> list[Hashable]:
    """For each variable, the outermost layer that the paths tell apart."""
    # Only the layers that the model has built itself have its name in their paths.
    root = "" if model is None else f"{model.name}/"
    paths = [variable.path.removeprefix(root).split("/")[:-1] for variable in variables]
    levels = map(set, zip(*paths, strict=False))
    shared = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
    return [tuple(path[: shared + 1]) for path in paths]


def _blocks(variables: Variables, patterns: list[str]) -> list[Hashable]:
    """For each variable, the name of its block by the first pattern that finds one, or None."""
    each = ([re.search(pattern, v.path) for pattern in patterns] for v in variables)
    found = (next(filter(None, matches), None) for matches in each)
    return [match and match.string[: match.end()] for match in found]


def _has_blocks(variables: Variables) -> bool:
    is_numbered = any(_blocks(variables, [_BLOCK]))
    return is_numbered and len(set(_blocks(variables, [_BLOCK, _FIRST_BLOCK])) - {None}) > 1
