"""How far each weight is from a model's output, in layers or in blocks, by the forward pass."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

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


def of_weights(
    variables: Variables,
    groups: list[Hashable],
    model: keras.Layer | None,
    untraced: list[keras.Layer] | None = None,
) -> list[int]:
    """For each variable, the most changes of group on a way from it to the output.

    Without a model, or with one that uses none of them, they are used in the given order.
    Otherwise a weight that the forward pass leaves out is a head of its own. To `untraced` it adds
    the layers whose parts could only be put in a row, which may be wrong about their outputs.
    """
    graph = _Graph(dict(zip(map(id, variables), groups, strict=True)))
    if model is not None:
        graph.add_layer(model, [], None)
    if untraced is not None:
        untraced += graph.untraced
    if not graph.nodes:
        graph.add_weights(variables, [])
    depths: dict[int, int] = {}
    for node in reversed(graph.nodes):
        for source in node.sources:
            source.depth = max(source.depth, node.depth + (source.group != node.group))
        depths |= {id(w): max(depths.get(id(w), 0), node.depth) for w in node.weights}
    return [depths.get(id(variable), 0) for variable in variables]


class _Graph:
    """The nodes in the order of the forward pass. Each method returns the last nodes so far."""

    def __init__(self, groups: Mapping[int, Hashable]) -> None:
        self._groups = groups
        self.nodes: list[_Node] = []
        self.untraced: list[keras.Layer] = []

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
        used, outputs = _in_order_of_use(layer, arguments) if unseen else ([], 0)
        if traced and not any(_variables.overlap(inner.weights, unseen) for inner in used):
            return self._add_calls(*traced, before)
        self.untraced += [layer] * (outputs != 1)
        for inner in used or models.all_layers(layer, recursive=False)[1:]:
            before = self.add_layer(inner, before, None)
        return before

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
        more = {"training": False} if "training" in inspect.signature(layer.call).parameters else {}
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


def _in_order_of_use(layer: keras.Layer, arguments: Any) -> tuple[list[keras.Layer], int]:
    """The layers directly in `layer` as a trace calls them, and its number of outputs, or 0."""
    inner, called = models.all_layers(layer, recursive=False)[1:], list[keras.Layer]()

    def noting(part: keras.Layer, call: Function, *args: Any, **kwargs: Any) -> Any:
        called.append(part)
        return call(*args, **kwargs)

    noted = together(wrapped(part, call=functools.partial(noting, part)) for part in inner)
    with contextlib.suppress(Exception), noted, warnings.catch_warnings(action="ignore"):
        args, kwargs = arguments
        outputs = models.output_spec(lambda args, kwargs: layer.call(*args, **kwargs), args, kwargs)
        return _variables.unique(called), len(keras.tree.flatten(outputs))
    return [], 0
