"""A saved run's settings and callbacks, as a reader sees them."""

import ast
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from kerasx._util._secrets import hidden
from kerasx._util._types import State
from kerasx.runs import migrations
from kerasx.runs.callbacks import ABOUT


def settings(about: State) -> dict[str, Any]:
    """All that a checkpoint says of how its run was set up, as one flat dict."""
    texts = migrations.optimizer_names(about) | about.get("environment", {})
    if "last_epoch" in about:
        texts["epochs"] = repr(about["last_epoch"])
    if "callbacks" in about:
        texts["callbacks"] = repr(", ".join(sorted(about["callbacks"][ABOUT])))
    for key in "settings", "start", "details":
        texts |= about.get(key, {})
    texts |= _of_callbacks(about.get("callbacks", {}))
    return {name: value_of(text) for name, text in texts.items()}


def arguments(states: State) -> Iterator[tuple[str, dict[str, Any]]]:
    """The label of each callback, and its arguments that are numbers or text."""
    for label, about in states.get(ABOUT, {}).items():
        yield label, {name: value_of(text) for name, text in about.get("settings", {}).items()}


def members(states: State) -> State:
    """The state of the callback that runs the callbacks of an ensemble's members, if any."""
    return dict(states.get("Members", {"callbacks": []}))


def value_of(text: str) -> Any:
    """The number, text, list or the like whose `repr` is `text`, or else `text` itself."""
    text = hidden(text)  # Earlier releases kept whole URLs.
    errors = ValueError, SyntaxError, TypeError, MemoryError, RecursionError
    with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
    return text


def _of_callbacks(states: State, prefix: str = "") -> dict[str, str]:
    found = {
        f"{prefix}{label} {name}": text
        for label, about in states.get(ABOUT, {}).items()
        for name, text in (about.get("settings", {}) | about.get("config", {})).items()
    }
    for index, own in enumerate(members(states)["callbacks"]):
        found |= _of_callbacks(own, f"member {index}'s ")
    return found
