"""Arguments that name a file or a folder."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerasx import _checks

MODEL_SUFFIXES = (".keras", ".weights.h5")
# Not `str.format`'s grammar, which reads the dot in `{v1.0_loss}` as the way to an attribute.
_FIELD = re.compile(r"\{\{|\}\}|\{(?P<name>\w[^{}:!]*)(?P<how>[:!][^{}]*)?\}")
_UNCLOSED = re.compile(r"(?<!\{)\{\w[^{}]*$")


def local(name: str, value: Any, suffixes: tuple[str, ...] = ("",)) -> str:
    """Checks a path, and expands `~`. Object stores are refused: they cannot rename atomically."""
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not path or "://" in path:
        _checks.refuse(name, "a path on a local or mounted file system", value)
    if not path.endswith(suffixes):
        _checks.refuse(name, "a path that ends in " + " or ".join(suffixes), value)
    return os.path.expanduser(path)


def template(name: str, value: Any, suffixes: tuple[str, ...] = ("",)) -> str:
    """Checks a path that may hold fields such as `{epoch:03d}`."""
    if _UNCLOSED.search(path := local(name, value, suffixes)):
        _checks.refuse(name, "a path whose braces enclose fields", value)
    return path


def fields(path: str) -> set[str]:
    return {match["name"] for match in _FIELD.finditer(path) if match["name"]}


def filled(name: str, path: str, values: Mapping[str, Any]) -> str:
    """`path` with a value in the place of each field."""

    def fill(match: re.Match[str]) -> str:
        if not match["name"]:
            return match[0][0]
        return f"{{{match['how'] or ''}}}".format(values[match["name"]])

    if not fields(path) <= set(values):
        _checks.refuse(name, f"a path with fields from {sorted(values)}", path)
    try:
        return _FIELD.sub(fill, path)
    except (TypeError, ValueError) as error:
        _checks.refuse(name, f"a path whose fields suit their values ({error})", path)


def fixed_part(path: str) -> str:
    """The innermost folder of `path`, or `path` itself, that no field changes."""
    while fields(path):
        path = os.path.dirname(path)
    return filled("path", path, {}) or "."


def check_writable(name: str, path: str) -> None:
    """Fails now, not an epoch later, if nothing can be written at `path`."""
    folder = next(parent for parent in Path(path).absolute().parents if parent.exists())
    if Path(path).is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        _checks.refuse(name, "a file in a folder that can be written to", path)
