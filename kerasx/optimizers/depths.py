"""How far each weight is from a model's output, in layers or in blocks, by the forward pass."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import keras

from kerasx._keras import models
from kerasx._util import _variables
from kerasx._util._patching import together, wrapped
from kerasx._util._types import Function, Nested, Variables


@dataclasses.dataclass(eq=False)
class _Node:
    """One use of some weights of one group, and the uses that feed it."""

    group: Hashable
    weights: Variables
    sources: list["_Node"]
    depth: int = 0


class _Use(NamedTuple):
    """One call of a layer in a trace, with the `id` of each tensor that it takes and returns."""

    layer: keras.Layer
    inputs: set[int]
    results: set[int]


def of_weights(
    variables: Variables, groups: list[Hashable], model: keras.Layer | None
) -> list[int]:
    """For each variable, the most changes of group on a way from it to the output.

    Without a model, or with one that uses none of them, they are used in the given order.
    Otherwise a weight that the forward pass leaves out is a head of its own.
    """
    return with_guesses(variables, groups, model)[0]


def with_guesses(
    variables: Variables, groups: list[Hashable], model: keras.Layer | None
) -> tuple[list[int], list[keras.Layer]]:
    """Returns `of_weights`, and the layers for which it had to guess which weights come last."""
    graph = _Graph(dict(zip(map(id, variables), groups, strict=True)))
    if model is not None:
        graph.add_layer(model, [], None)
    if not graph.nodes:
        graph.add_weights(variables, [])
    depths: dict[int, int] = {}
    for node in reversed(graph.nodes):
        for source in node.sources:
            source.depth = max(source.depth, node.depth + (source.group != node.group))
        depths |= {id(w): max(depths.get(id(w), 0), node.depth) for w in node.weights}
    return [depths.get(id(variable), 0) for variable in variables], graph.guessed


class _Graph:
    """The nodes in the order of the forward pass. Each method returns the last nodes so far."""

    def __init__(self, groups: Mapping[int, Hashable]) -> None:
        self._groups = groups
        self.nodes: list[_Node] = []
        self.guessed: list[keras.Layer] = []

    def add_weights(self, weights: Variables, before: list[_Node]) -> list[_Node]:
        for weight in self._ours(weights):
            self.nodes.append(_Node(self._groups[id(weight)], [weight], before))
            before = self.nodes[-1:]
        return before

    def add_layer(self, layer: keras.Layer, before: list[_Node], arguments: Any) -> list[_Node]:
        """`arguments` are the symbolic `(args, kwargs)` of its call, if they are known."""
        weights = self._ours(layer.weights)
        if len({self._groups[id(weight)] for weight in weights}) < 2:
            return self.add_weights(weights, before)
        arguments = arguments or _arguments_it_was_built_for(layer)
        traced = _symbolic_pass(layer, arguments)
        calls = traced[1] if traced else []
        operands = [x for _, given, _ in calls for x in keras.tree.flatten(given)]
        before = self.add_weights(_variables.without(models.own_weights(layer), operands), before)
        # A layer that is called on constants, as an embedding of positions is, is in no graph.
        seen = [w for operation, _, _ in calls for w in getattr(operation, "weights", ())]
        unseen = _variables.without(weights, [*seen, *models.own_weights(layer)])
        uses = _uses(layer, arguments) if unseen else []
        used = _variables.unique(use.layer for use in uses[:-1])
        if traced and not any(_variables.overlap(inner.weights, unseen) for inner in used):
            return self._add_calls(*traced, before)
        row = used or models.all_layers(layer, recursive=False)[1:]
        if not self._ends_like_a_row(layer, row, uses):
            self.guessed.append(layer)
        for inner in row:
            before = self.add_layer(inner, before, None)
        return before

    def _ends_like_a_row(
        self, layer: keras.Layer, row: list[keras.Layer], uses: list[_Use]
    ) -> bool:
        """Whether the last weights in `row` are known to be the only last ones of `layer`.

        An operation between two layers may mix in any other result. So there must be none after
        the last layer with weights, or none between the first and the last.
        """
        holders = [inner for inner in row if self._ours(inner.weights)]
        has_own = bool(self._ours(models.own_weights(layer)))
        places = [i for i, use in enumerate(uses) if _variables.overlap([use.layer], holders)]
        if not places or uses[places[-1]].layer is not holders[-1]:
            return len(holders) == 1 and not has_own
        is_direct = [b.inputs <= a.results for a, b in itertools.pairwise(uses)]
        first, last = places[0], places[-1]
        return all(is_direct[last:]) or (all(is_direct[first:last]) and not has_own)

    def _add_calls(
        self, inputs: Nested, calls: Any, outputs: Nested, before: list[_Node]
    ) -> list[_Node]:
        ends = {id(tensor): before for tensor in keras.tree.flatten(inputs)}

        def joined(tensors: Nested) -> list[_Node]:
            each = (ends.get(id(tensor), []) for tensor in keras.tree.flatten(tensors))
            return _variables.unique(node for nodes in each for node in nodes)

        for operation, arguments, results in calls:
            last = joined(arguments)
            last = self.add_weights(keras.tree.flatten(arguments), last)
            if isinstance(operation, keras.Layer):
                last = self.add_layer(operation, last, arguments)
            ends |= dict.fromkeys(map(id, results), last)
        return joined(outputs)

    def _ours(self, weights: Iterable[keras.Variable]) -> list[keras.Variable]:
        return [weight for weight in weights if id(weight) in self._groups]


def _arguments_it_was_built_for(layer: keras.Layer) -> Any:
    config = layer.get_build_config() or {}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        shapes = list(config.get("shapes_dict", {}).values()) or [config["input_shape"]]
        more = models.training_argument(layer.call, False)
        return keras.tree.map_shape_structure(keras.KerasTensor, shapes), more
    return None


def _symbolic_pass(layer: keras.Layer, arguments: Any) -> tuple[Nested, Any, Nested] | None:
    """Its symbolic inputs, calls and outputs. None if it needs more than `keras.ops` and layers."""
    if isinstance(layer, models.Functional | keras.Sequential) and hasattr(layer, "inputs"):
        return layer.inputs, models.calls_between(layer.inputs, layer.outputs), layer.outputs
    with models.leaving_no_trace(layer), warnings.catch_warnings(action="ignore"):
        try:
            outputs = layer.call(*arguments[0], **arguments[1])
        except Exception:
            return None
        return arguments, models.calls_between(arguments, outputs), outputs


def _uses(layer: keras.Layer, arguments: Any) -> list[_Use]:
    """The calls of the layers directly in `layer`, in a trace by the backend. Empty if that fails.

    The last entry stands for `layer` itself, and takes its outputs.
    """
    inner, uses = models.all_layers(layer, recursive=False)[1:], list[_Use]()
    origins: dict[int, tuple[int, Any]] = {}  # It holds each tensor, so that no `id` is used again.

    def origin(tensor: Any) -> int:
        return origins.setdefault(id(tensor), (id(tensor), tensor))[0]

    def ids(values: Nested) -> set[int]:
        return {origin(x) for x in keras.tree.flatten(values) if keras.ops.is_tensor(x)}

    def casting(convert: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
        result = convert(x, *args, **kwargs)  # A layer's cast of its input mixes nothing in.
        origins[id(result)] = origin(x), result
        return result

    def noting(part: keras.Layer, call: Function, *args: Any, **kwargs: Any) -> Any:
        results = call(*args, **kwargs)
        uses.append(_Use(part, ids([args, kwargs | {"mask": None}]), ids(results)))
        return results

    def forward(args: Any, kwargs: Any) -> Nested:
        uses.clear()  # A backend may trace more than once.
        outputs = layer.call(*args, **kwargs)
        uses.append(_Use(layer, ids(outputs), set()))
        return outputs

    noted = together(wrapped(part, call=functools.partial(noting, part)) for part in inner)
    policies = _variables.unique(part.dtype_policy for part in inner)
    cast = together(wrapped(policy, convert_input=casting) for policy in policies)
    with contextlib.suppress(Exception), noted, cast, warnings.catch_warnings(action="ignore"):
        models.output_spec(forward, *arguments)
        return uses
    return []
