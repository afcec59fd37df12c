"""From text to calls. Python's parser gives a tree, of which only a few kinds of node are taken."""

import ast
import inspect
import re
import warnings
from typing import Any

import keras
from keras import optimizers
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._util import _checks
from kerasx._util._secrets import hidden
from kerasx.flags import _names
from kerasx.flags._calls import Call, build
from kerasx.optimizers.rule import Rule
from kerasx.schedules.base import check_schedule

MAX_LENGTH = 10_000
MAX_DEPTH = 20

_WORDS = {"true": True, "false": False, "none": None}
_TEXT_PARAMETERS = {"backup_dir", "filename", "filepath", "name"}  # stock ones have no annotations
_QUOTED_LINES = re.compile(r"""'([^'\r\n]*[\r\n][^']*)'|"([^"\r\n]*[\r\n][^"]*)\"""")
# Matches a comment or string, which is kept, or else white space, which becomes a plain space
# because Python rejects some kinds of it.
_SPACE = re.compile(r"""(#.*|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|[^\S\r\n]""")


def read(text: str, kind: str) -> list[Any]:
    """Returns the comma-separated values of `text`, taking names as classes of that kind."""
    if not isinstance(text, str):
        _checks.refuse("text", "a string", text)
    if len(text) > MAX_LENGTH:
        raise ValueError(f"The text has {len(text)} characters; the limit is {MAX_LENGTH}")
    try:
        match node := _parse(text):
            case ast.Constant(str() as quoted):
                # A shell removes the quotes around a value; a flag file does not.
                node = _parse(quoted)
        nodes = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
        return [_value(one, kind, 1) for one in nodes]
    except SyntaxError as error:
        hint = "Write Python calls, with commas between and paths in quotes"
        raise ValueError(f"Cannot read {hidden(text)[:200]!r}: {error.msg}. {hint}") from None
    except (RecursionError, MemoryError):  # the parser's own limits
        raise ValueError(f"The text nests more than {MAX_DEPTH} deep") from None


def _parse(text: str) -> ast.expr:
    """Parses `text` as Python does inside brackets, where lines break freely."""
    if quoted := _QUOTED_LINES.fullmatch(text.strip()):
        text = quoted[1] or quoted[2]
    text = _SPACE.sub(lambda found: found[1] or " ", text)
    with warnings.catch_warnings(action="ignore"):  # about backslashes in strings
        node = ast.parse(f"({text}\n)", mode="eval").body
        ast.parse(f"[{text}\n]", mode="eval")  # refuses `a)(b`, which closes the added bracket
    return node


def _value(node: ast.expr, kind: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"The text nests more than {MAX_DEPTH} deep")
    match node:
        case ast.Constant(None | True | False as constant):
            return constant
        case ast.Constant(int() | float() as number):
            _checks.number("value", number)
            return number
        case ast.Constant(str() as string):
            if not string.isprintable():
                rule = r"free of control characters; in a path, write / or \\ for a backslash"
                _checks.refuse("string", rule, string)
            return string
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, ast.Constant(int() | float()) as digits):
            return _value(digits, kind, depth) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.List(items) | ast.Tuple(items):
            values = [_value(item, kind, depth + 1) for item in items]
            return values if isinstance(node, ast.List) else tuple(values)
        case ast.Dict(keys, items) if all(isinstance(key, ast.Constant) for key in keys):
            pairs = [(key, item) for key, item in zip(keys, items, strict=True) if key]
            return {_value(key, kind, depth): _value(item, kind, depth + 1) for key, item in pairs}
        case ast.Name(word) if word.lower() in _WORDS:
            return _WORDS[word.lower()]
        case ast.Name(name):
            return _call(_names.find_class(kind, name), [], [], depth)
        case ast.Call(ast.Name(name), args, keywords):
            return _call(_names.find_class(kind, name), args, keywords, depth)
    raise ValueError(
        f"Cannot read {hidden(ast.unparse(node))[:200]!r}: only numbers, strings, True, False, "
        "None, lists, dicts and calls by a plain name are allowed"
    )


def _call(cls: type, args: list[ast.expr], keywords: list[ast.keyword], depth: int) -> Call:
    named = _named_parameters(cls)
    nodes = {}
    for keyword in keywords:
        name = _names.find_name(f"{cls.__name__} argument", keyword.arg or "**", named)
        if name in nodes:
            raise ValueError(f"{cls.__name__}: `{name}` is given twice")
        nodes[name] = keyword.value
    try:
        inspect.signature(cls).bind(*args, **nodes)
    except TypeError as error:
        raise ValueError(f"{cls.__name__}: {error}. It takes: {', '.join(named)}") from None
    # Arguments beyond the last parameter, as in Product(a, b, c), are of that one's kind.
    ordered = list(named.values())
    parameters = [ordered[min(index, len(ordered) - 1)] for index in range(len(args))]
    return Call(
        cls,
        tuple(_argument(cls, *pair, depth) for pair in zip(parameters, args, strict=True)),
        {name: _argument(cls, named[name], node, depth) for name, node in nodes.items()},
    )


def _named_parameters(cls: type) -> dict[str, inspect.Parameter]:
    parameters = dict(inspect.signature(cls).parameters)
    if issubclass(cls, Rule):  # Its `**kwargs` are what all of Keras's optimizers take.
        sgd, adam = (inspect.signature(c).parameters for c in (optimizers.SGD, optimizers.Adam))
        parameters |= {name: sgd[name] for name in sgd if name in adam and name not in parameters}
    return {
        parameter.name: parameter
        for parameter in parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _argument(cls: type, parameter: inspect.Parameter, node: ast.expr, depth: int) -> Any:
    name, default = parameter.name, parameter.default
    if issubclass(cls, keras.Optimizer) and name in ("optimizer", "inner_optimizer"):
        inner = _value(node, "optimizer", depth + 1)
        if isinstance(inner, str):
            inner = _call(_names.find_class("optimizer", inner), [], [], depth)
        return inner if isinstance(inner, Call) else _checks.refuse(name, "an optimizer", inner)
    takes_text = (
        isinstance(default, str) or name in _TEXT_PARAMETERS or "str" in str(parameter.annotation)
    )
    if takes_text and isinstance(node, ast.Name) and node.id.lower() not in _WORDS:
        return node.id  # what a shell leaves of 'Name(mode='min')'
    value = _value(node, "schedule", depth + 1)
    if issubclass(cls, keras.Optimizer):
        made = build(value)  # only schedules, which create no tensors
        if name == "learning_rate":
            rate = check_schedule(name, made)
            return value if isinstance(value, Call) else rate
    if takes_text or not cls.__module__.startswith("keras."):
        return value
    return _stock_argument(cls, parameter, value)


def _stock_argument(cls: type, parameter: inspect.Parameter, value: Any) -> Any:
    """Checks an argument's type, since stock classes accept a wrong one and fail in training."""
    name, default = parameter.name, parameter.default
    if isinstance(default, bool):
        return _checks.boolean(name, value)
    if value is None and default is None:
        return None
    if isinstance(default, float):
        return _checks.number(name, value)  # as a float: SGD refuses momentum=0
    if issubclass(cls, LearningRateSchedule):
        is_list = name in ("boundaries", "values") and isinstance(value, list | tuple)
        for item in value if is_list else [value]:
            _checks.number(name, item, at_least=1 if name.endswith("decay_steps") else 0)
    elif isinstance(value, str | Call):
        _checks.refuse(name, "a number", value)
    return value
