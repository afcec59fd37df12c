"""Turns a Python function of the step into a formula, by calling it on a symbolic tensor."""

import ast
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasx.schedules import _formula

# Keras names an operation's class after its function: `FloorDivide` for `floor_divide`.
_OPERATORS = {name.replace("_", ""): node() for node, name in _formula.OPERATORS.items()}
_OPERATORS["truedivide"] = ast.Div()
_FUNCTIONS = {operation: name for name, (operation, _) in _formula.FUNCTIONS.items()}
_FUNCTIONS["abs"] = "abs"


def trace(function: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Returns a symbolic step and what `function` makes of it. No real tensor is created."""
    step = keras.Input((), dtype="float32", name="step")
    with _symbolic_equality():
        return step, function(step)


def to_formula(step: Any, result: Any) -> str:
    """Writes a trace as a formula, or raises ValueError saying what a formula cannot hold."""
    if not isinstance(result, keras.KerasTensor):
        return _text(keras.saving.serialize_keras_object(result), {})
    if result is step:
        return "step"
    texts = {"step": "step"}
    # A model's config is the public view of a graph. It lists the operations in order.
    config = keras.Model(step, result, name="formula").get_config()
    for layer in config["layers"]:
        if layer["name"] != "step":
            call = layer["inbound_nodes"][0]
            values = [*call["args"], *(value for _, value in sorted(call["kwargs"].items()))]
            text = _operation(layer, [_text(value, texts) for value in values])
            if len(text) > _formula.MAX_LENGTH:
                raise ValueError(f"its formula is longer than {_formula.MAX_LENGTH} characters")
            texts[layer["name"]] = text
    return ast.unparse(ast.parse(text))


def _operation(layer: dict[str, Any], operands: list[str]) -> str:
    name, settings = layer["class_name"].lower(), layer["config"]
    if name == "cast":
        if settings["dtype"] == "bool":
            return f"({operands[0]} != 0)"
        return operands[0] if "float" in settings["dtype"] else f"trunc({operands[0]})"
    if name == "clip":
        low, high = _text(settings["x_min"], {}), _text(settings["x_max"], {})
        return f"min(max({operands[0]}, {low}), {high})"
    if name in _FUNCTIONS:
        return f"{_FUNCTIONS[name]}({', '.join(operands)})"
    nodes: list[ast.expr] = [ast.Name(operand) for operand in operands]
    node: ast.expr
    match _OPERATORS.get(name):
        case ast.operator() as op:
            node = ast.BinOp(nodes[0], op, nodes[1])
        case ast.cmpop() as comparison:
            node = ast.Compare(nodes[0], [comparison], nodes[1:])
        case ast.boolop() as logic:
            node = ast.BoolOp(logic, nodes)
        case ast.unaryop() as unary:
            node = ast.UnaryOp(unary, nodes[0])
        case _:
            raise ValueError(f"a formula has no operation {layer['class_name']}")
    return f"({ast.unparse(node)})"


def _text(value: Any, texts: dict[str, str]) -> str:
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": [name, *_]}}:
            return texts[name]
        case {"class_name": "__tensor__" | "__numpy__", "config": {"value": number}}:
            return _text(number, texts)
        case int() | float() if math.isfinite(value):
            return f"({value})" if value < 0 else str(value)
    raise ValueError(f"a formula holds only finite numbers, not {value!r}")


@contextlib.contextmanager
def _symbolic_equality() -> Iterator[None]:
    # Symbolic tensors compare by identity, so `step % 2 == 0` would be recorded as False.
    before = vars(keras.KerasTensor).get("__eq__", object.__eq__)
    keras.KerasTensor.__eq__ = ops.equal
    try:
        yield
    finally:
        keras.KerasTensor.__eq__ = before
