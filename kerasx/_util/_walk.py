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
_COLLECTIONS = (list, dict, tuple, collections.deque)
_CONTAINERS = (*_COLLECTIONS, functools.partial, types.SimpleNamespace)
_CODE = (types.FunctionType, types.MethodType)
_PLAIN = (type(None), bool, int, float, str, bytes, type, types.ModuleType)
# TensorFlow lists every attribute once more, and keeps those that have been replaced.
_COPIES = re.compile("_self_.*")


def is_users(value: Any) -> bool:
    """Whether a function, or an object's class, comes from neither Python nor a framework."""
    is_code = isinstance(value, _CODE)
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


def is_container(cls: type) -> bool:
    return issubclass(cls, _CONTAINERS)


@functools.lru_cache(1024)
def is_not_plain(cls: type) -> bool:
    return not issubclass(cls, _PLAIN)


def walk(
    root: object,
    seen: dict[int, Any],
    enters: Callable[[Any], bool] = is_users,
    matters: Callable[[type], bool] = is_not_plain,
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields `(shortest path, object)` for all that `root` holds and that is not in `seen`.

    It looks into containers, which it does not yield, and into the attributes or closure of each
    object for which `enters` returns true. It adds what it finds to `seen`, and passes over the
    objects of classes for which `matters` returns false.
    """
    seen[id(root)] = root
    holders: list[tuple[tuple[str, ...], Any]] = [((), root)]
    for path, holder in holders:
        goes_deeper = len(path) + 1 < MOST_DEPTH
        for name, value in contents(holder, matters):
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, _CONTAINERS):
                is_entered = not isinstance(value, _COLLECTIONS) or len(value) > 0
            else:
                yield (*path, name), value
                is_entered = enters(value)
            if is_entered and goes_deeper:
                holders.append(((*path, name), value))


def contents(value: Any, matters: Callable[[type], bool] = lambda _: True) -> list[tuple[str, Any]]:
    """The items, attributes or captured values that `value` holds directly, with their names."""
    if isinstance(value, _COLLECTIONS):
        if len(value) > MOST_ITEMS:
            return []
        if not isinstance(value, dict):
            return [(str(i), v) for i, v in enumerate(value) if matters(type(v))]
        return [
            (str(k if isinstance(k, str | int) else i), v)
            for i, (k, v) in enumerate(value.items())
            if matters(type(v))
        ]
    if isinstance(value, functools.partial):
        held: dict[object, Any] = {"function": value.func}
        return contents(held | dict(enumerate(value.args)) | value.keywords, matters)
    if isinstance(value, types.MethodType):
        return contents({"self": value.__self__}, matters)
    if isinstance(value, types.FunctionType):
        empty = types.CellType()
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells if cell != empty}
        defaults = dict(enumerate(value.__defaults__ or ())) | (value.__kwdefaults__ or {})
        return contents(closure | defaults, matters)
    own = getattr(value, "__dict__", {}).items()
    return [(k, v) for k, v in own if matters(type(v)) and not _COPIES.fullmatch(k)]
