"""Arguments that name a file or a folder."""

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kerasx._util import _checks, _urls

MODEL_SUFFIXES = (".keras", ".weights.h5")
# Not `str.format`'s grammar, which reads the dot in `{v1.0_loss}` as attribute access.
_FIELD = re.compile(r"\{\{|\}\}|\{(?P<name>\w[^{}:!]*)(?P<how>[:!][^{}]*)?\}")
_EPOCH, _NUMBER = r" *(?P<epoch>\d+) *", r"[-+ ]*(?:[\d.,]+(?:[eE][-+]?\d+)?%?|nan|inf) *"
_SEPARATOR = re.compile(f"[/{re.escape(os.sep)}]")
_FLATTENED = re.compile(r"\w{2,}:/[^/]")
_UNCLOSED = re.compile(r"(?<!\{)\{\w[^{}]*$")


def anywhere(name: str, value: Any, suffixes: tuple[str, ...] = ("",)) -> str:
    """Checks a path or an fsspec URL, without connecting to anything."""
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not path:
        _checks.refuse(name, "a path or a URL", value)
    if _FLATTENED.match(path):
        shown = path.replace(":/", "://", 1)
        _checks.refuse(name, "a URL as a string, since `Path` takes a slash out of it", shown)
    if not path.endswith(suffixes):
        _checks.refuse(name, "a path that ends in " + " or ".join(suffixes), value)
    if is_url(path := path.removeprefix("file://")) and (reason := _urls.why_unknown(path)):
        rule = f"a path, or a URL that the package `fsspec` can open ({reason})"
        _checks.refuse(name, rule, value)
    return os.path.expanduser(path)


def template(name: str, value: Any, suffixes: tuple[str, ...] = ("",)) -> str:
    """Checks a path or URL that may hold fields such as `{epoch:03d}`."""
    if _UNCLOSED.search(path := anywhere(name, value, suffixes)):
        _checks.refuse(name, "a path whose braces enclose fields", value)
    return path


def is_url(path: str | Path) -> bool:
    return "://" in str(path)


def real(path: str) -> str:
    """A local path without links or relative parts, or a URL without a slash at its end."""
    return path.rstrip("/") if is_url(path) else os.path.realpath(path)


def join(folder: str, name: str) -> str:
    if is_url(folder):
        return folder + "/" * (not folder.endswith("/")) + name
    return os.path.join(folder, name)


def fields(path: str) -> set[str]:
    """The names of the fields in `path`, such as "epoch" for `{epoch:03d}`."""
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


def escaped(path: str) -> str:
    """A path without fields, as a template that gives it."""
    return path.replace("{", "{{").replace("}", "}}")


def patterns(path: str) -> list[re.Pattern[str]]:
    """For each part of `path` below its `fixed_part`, what matches it with numbers filled in.

    The group "epoch" holds the epoch, in a part that has it.
    """
    found, expression, end = [], "", 0
    for match in [*_FIELD.finditer(path), None]:
        first, *further = _SEPARATOR.split(path[end : match and match.start()])
        expression += re.escape(first)
        for part in further:
            found.append(expression)
            expression = re.escape(part)
        if match is not None:
            is_epoch = match["name"] == "epoch" and _EPOCH not in expression
            field = _EPOCH if is_epoch else _NUMBER
            expression += field if match["name"] else re.escape(match[0][0])
            end = match.end()
    found.append(expression)
    varying = itertools.dropwhile(lambda x: _EPOCH not in x and _NUMBER not in x, found)
    return [re.compile(expression) for expression in varying if expression]


def moved(path: str, template: str) -> str | None:
    """Where `template` puts the file that was at `path`, if that name is one of its own."""
    wanted = patterns(template)
    names = _SEPARATOR.split(path)[-len(wanted) :] if wanted else []
    if len(names) != len(wanted) or not all(map(re.Pattern.fullmatch, wanted, names)):
        return None
    return below(template, names)


def below(template: str, names: Sequence[str]) -> str:
    """The path of `names` in the `fixed_part` of `template`, written as `filled` writes it."""
    root = fixed_part(template)
    root = "" if root == "." and not template.startswith("./") else root
    return functools.reduce(join, names, root)


def fixed_part(path: str) -> str:
    """The innermost folder of `path`, or `path` itself, that no field changes."""
    while fields(path):
        path = os.path.dirname(path)
    return filled("path", path, {}) or "."


def check_writable(name: str, path: str) -> None:
    """Fails now, not an epoch later, if nothing can be written at `path`."""
    if is_url(path):
        probe = join(fixed_part(path.rpartition("/")[0]), ".kerasx-probe")
        try:
            _urls.request("write", probe, _urls.make_folder_of)
            _urls.request("write", probe, lambda system, inside: system.pipe_file(inside, b""))
            _urls.delete(probe)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            _checks.refuse(name, f"a URL that can be written to ({error})", path)
        return
    folder = next(parent for parent in Path(path).absolute().parents if parent.exists())
    if Path(path).is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        _checks.refuse(name, "a file in a folder that can be written to", path)
