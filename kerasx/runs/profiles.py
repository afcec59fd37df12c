"""The folder of a post-hoc average. docs/formats.md describes its format."""

import json
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kerasx._util import _files, _paths
from kerasx._util._secrets import hidden
from kerasx.runs import reading, stamps, stores

VERSION = 2
_SNAPSHOT = re.compile(r"(series-\d+-)?step-\d{9,}-\d\.npz")
INDEX = "averages.json"


class Index(NamedTuple):
    """There is a file for each of `steps` and `exponents`. `places` are in `model.weights`.

    `series` counts how often the averages have started over.
    """

    steps: list[int]
    exponents: list[float]
    places: list[int]
    shapes: list[list[int]]
    series: int = 0


def write_index(path: Path, index: Index) -> None:
    path.write_text(json.dumps({"version": VERSION} | index._asdict()), encoding="utf-8")


def read_index(folder: str) -> Index:
    text = reading.content(path := _paths.join(folder, INDEX))
    try:
        if not text:
            raise ValueError("there is no such file")
        content = json.loads(text)
        content.pop(stamps.KEY, None)
        if content.pop("version") > VERSION:
            raise ValueError("a newer kerasx wrote it")
        if not (index := Index(**content)).steps:
            raise ValueError("it lists none")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"No snapshots can be read from {hidden(path)}: {error}") from error
    return index


def present(folder: str, series: int, steps: list[int], averages: int) -> list[int]:
    """Those of `steps` for which the files of all averages are there."""
    names = set(stores.at(folder).names())
    return [s for s in steps if all(_name(series, s, i) in names for i in range(averages))]


def any_snapshot(folder: str) -> str | None:
    names = filter(_SNAPSHOT.fullmatch, stores.at(folder).names())
    return next((_paths.join(folder, name) for name in names), None)


def is_listed(folder: str, series: int, steps: list[int]) -> bool:
    """Whether the index names these snapshots, among any later ones."""
    try:
        index = read_index(folder)
    except ValueError:
        return not steps
    return not steps or (index.series == series and set(steps) <= set(index.steps))


def write(folder: str, series: int, step: int, which: int, arrays: Iterable[np.ndarray]) -> None:
    listed = list(arrays)
    _files.write(_paths.join(folder, _name(series, step, which)), lambda to: np.savez(to, *listed))


def mixed(folder: str, index: Index, shares: Sequence[float]) -> list[np.ndarray]:
    """The weighted sum of the snapshots. It holds one array of one of them at a time."""
    sums = [np.zeros(shape) for shape in index.shapes]
    averages = range(len(index.exponents))
    names = [_name(index.series, step, i) for step in index.steps for i in averages]
    for name, share in zip(names, shares, strict=True):
        path = _paths.join(folder, name)
        try:
            with reading.opened(path) as file, np.load(file, allow_pickle=False) as arrays:
                for place, total in enumerate(sums):
                    total += np.float64(share) * arrays[f"arr_{place}"]
        except (EOFError, FileNotFoundError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"The snapshot {hidden(path)} is missing or damaged: {error}"
            ) from error
    return sums


def _name(series: int, step: int, which: int) -> str:
    prefix = f"series-{series}-" if series else ""
    return f"{prefix}step-{step:09d}-{which}.npz"
