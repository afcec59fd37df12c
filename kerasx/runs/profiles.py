"""The folder of a post-hoc average. docs/averaging.md describes its format."""

import json
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kerasx._util import _files
from kerasx.runs import stamps, stores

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
    try:
        content = json.loads(Path(folder, INDEX).read_text(encoding="utf-8"))
        content.pop(stamps.KEY, None)
        if content.pop("version") > VERSION:
            raise ValueError("a newer kerasx wrote it")
        if not (index := Index(**content)).steps:
            raise ValueError("it lists none")
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise ValueError(f"No snapshots can be read from {Path(folder, INDEX)}: {error}") from error
    return index


def present(folder: str, series: int, steps: list[int], averages: int) -> list[int]:
    """Those of `steps` for which the files of all averages are there."""
    return [s for s in steps if all(_path(folder, series, s, i).exists() for i in range(averages))]


def any_snapshot(folder: str) -> str | None:
    names = filter(_SNAPSHOT.fullmatch, stores.at(folder).names())
    return next((str(Path(folder, name)) for name in names), None)


def is_listed(folder: str, series: int, steps: list[int]) -> bool:
    """Whether the index names these snapshots, among any later ones."""
    try:
        index = read_index(folder)
    except ValueError:
        return not steps
    return not steps or (index.series == series and set(steps) <= set(index.steps))


def write(folder: str, series: int, step: int, which: int, arrays: Iterable[np.ndarray]) -> None:
    with _files.replacing(_path(folder, series, step, which)) as partial:
        np.savez(partial, *arrays)


def mixed(folder: str, index: Index, shares: Sequence[float]) -> list[np.ndarray]:
    """The weighted sum of the snapshots. It holds one array of one of them at a time."""
    sums = [np.zeros(shape) for shape in index.shapes]
    averages = range(len(index.exponents))
    paths = [_path(folder, index.series, step, i) for step in index.steps for i in averages]
    for path, share in zip(paths, shares, strict=True):
        try:
            with np.load(path, allow_pickle=False) as arrays:
                for place, total in enumerate(sums):
                    total += np.float64(share) * arrays[f"arr_{place}"]
        except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"The snapshot {path} is missing or damaged: {error}") from error
    return sums


def _path(folder: str, series: int, step: int, which: int) -> Path:
    prefix = f"series-{series}-" if series else ""
    return Path(folder, f"{prefix}step-{step:09d}-{which}.npz")
