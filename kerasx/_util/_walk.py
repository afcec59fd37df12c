"""Finding the objects that another holds in its attributes, containers and closures."""

import collections
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

MOST_DEPTH = 6  # The longest path that `walk` follows.
MOST_ITEMS = 1000  # A larger container is not searched.
_LIBRARIES = {"jax", "jaxlib", "keras", "kerasx", "numpy", "tensorflow", "torch"}
_CONTAINERS = (dict, list, tuple, collections.deque, functools.partial, types.SimpleNamespace)
_PLAIN = (type(None), bool, int, float, str, bytes, type, types.ModuleType)
# TensorFlow lists every attribute once more, and keeps those that have been replaced.
_COPIES = re.compile("_self_.*")


def is_users(value: Any) -> bool:
    """Whether a function, or an object's class, comes from neither Python nor a framework."""
    is_code = isinstance(value, types.FunctionType | types.MethodType)
    package = ((value if is_code else type(value)).__module__ or "").partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def argument_names(cls: type) -> set[str]:
    """The names of the arguments of a class's constructor, and of those of its base classes."""
    constructors = [base.__init__ for base in cls.__mro__]  # type: ignore[misc]
    signatures = map(inspect.signature, filter(inspect.isfunction, constructors))
    return {name for signature in signatures for name in signature.parameters}


def arguments_of(value: object) -> dict[str, Any]:
    """The attributes of `value` that are named like arguments of its constructors."""
    names = argument_names(type(value))
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if name in names}


def walk(
    root: object, seen: dict[int, Any], enters: Callable[[Any], bool] = is_users
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields `(shortest path, object)` for all that `root` holds and that is not in `seen`.

    It looks into containers, and into the attributes or closure of each object for which `enters`
    returns true. It adds what it finds to `seen`.
    """
    seen[id(root)] = root
    holders: list[tuple[tuple[str, ...], Any]] = [((), root)]
    for path, holder in holders:
        for name, value in contents(holder):
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                yield (*path, name), value
                if len(path) + 1 < MOST_DEPTH and (isinstance(value, _CONTAINERS) or enters(value)):
                    holders.append(((*path, name), value))


def contents(value: Any) -> list[tuple[str, Any]]:
    """The items, attributes or captured values that `value` holds directly, with their names."""
    if isinstance(value, dict | list | tuple | collections.deque):
        if len(value) > MOST_ITEMS:
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(str(k if isinstance(k, str | int) else i), v) for i, (k, v) in enumerate(items)]
    if isinstance(value, functools.partial):
        return contents({"function": value.func, **dict(enumerate(value.args)), **value.keywords})
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if isinstance(value, types.FunctionType):
        empty = types.CellType()
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells if cell != empty}
        return contents(
            closure | dict(enumerate(value.__defaults__ or ())) | (value.__kwdefaults__ or {})
        )
    own = getattr(value, "__dict__", {})
    return [(name, item) for name, item in own.items() if not _COPIES.fullmatch(name)]
