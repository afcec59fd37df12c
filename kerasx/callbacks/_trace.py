"""Where a replay of a step has met NaN or infinity."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

Path = tuple[str, ...]  # The names of a layer and of those around it, outermost first.


class Kind(enum.IntEnum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    OUTPUT_GRADIENT = enum.auto()
    INPUT_GRADIENT = enum.auto()
    LOSS = enum.auto()
    ADDED_LOSS = enum.auto()


Key = tuple[Kind, int]  # The number counts the step's calls, and so is the same in each replay.


@dataclasses.dataclass
class Site:
    """A place in the step at which values were not finite.

    Attributes:
        key: What they were, and of which call.
        time: Its place in the order of events.
        path: The layer that was called, or for a loss its name.
        maker: The layer that computed them. It is the outer one for the code between two layers.
        values: Which of "NaN", "inf" and "-inf" there were.
        rows: Their positions in the batch, if the first axis is that of the batch.
        is_fresh: Whether all that they can have been computed from was finite.
        source: For a gradient, the fresh site before this call, if that call was not finite.
    """

    key: Key
    time: int
    path: Path
    maker: Path
    values: set[str]
    rows: set[int]
    is_fresh: bool = False
    source: Key | None = None


@dataclasses.dataclass
class Trace:
    """What one replay has shown.

    Attributes:
        sites: By their keys.
        gradients: The weights whose gradient was not finite, by their index in `model.weights`.
        updated: The paths of the variables that finite gradients have broken, weights first.
        rate: The learning rate of that update.
        has_applied: Whether a Keras optimizer was applied.
        called: For each layer by its index, when its first call ended and its `Site.source`.
        losses: The names of the losses that were not finite in the end.
        broken: The paths of the variables that were not finite in the end.
    """

    sites: dict[Key, Site] = dataclasses.field(default_factory=dict)
    gradients: set[int] = dataclasses.field(default_factory=set)
    updated: list[str] = dataclasses.field(default_factory=list)
    rate: float | None = None
    has_applied: bool = False
    called: dict[int, tuple[int, Key | None]] = dataclasses.field(default_factory=dict)
    losses: list[str] = dataclasses.field(default_factory=list)
    broken: list[str] = dataclasses.field(default_factory=list)

    def of(self, *kinds: Kind) -> list[Site]:
        """The sites of these kinds, in the order in which the step reached them."""
        return sorted((s for s in self.sites.values() if s.key[0] in kinds), key=lambda s: s.time)

    def add(self, site: Site) -> None:
        """Adds a site, or joins it with that of another replica."""
        known = self.sites.setdefault(site.key, site)
        known.values |= site.values
        known.rows |= site.rows
        known.source = known.source or site.source

    def as_lists(self) -> list[Any]:
        """What differs between workers, in a form that they can exchange."""
        sites = [
            [list(field) if isinstance(field, set) else field for field in vars(site).values()]
            for site in self.sites.values()
        ]
        return [sites, list(self.called.items())]

    def join(self, workers: Sequence[list[Any]]) -> None:
        """Takes the `as_lists` of all workers, so that each comes to the same conclusions."""
        self.sites, self.called = {}, {}
        for sites, called in workers:
            for (kind, number), time, path, maker, values, rows, is_fresh, source in sites:
                where = (Kind(kind), number), time, tuple(path), tuple(maker)
                self.add(Site(*where, set(values), set(rows), is_fresh, _key(source)))
            for index, (time, source) in called:
                if self.called.get(index, (0, None))[1] is None:
                    self.called[index] = time, _key(source)


def _key(numbers: Sequence[int] | None) -> Key | None:
    return (Kind(numbers[0]), numbers[1]) if numbers else None


def bad_values(array: np.ndarray) -> set[str]:
    """Which of "NaN", "inf" and "-inf" a float array holds."""
    bad = array[~np.isfinite(array)].astype("float32")
    found = {"NaN": np.isnan(bad), "inf": np.isposinf(bad), "-inf": np.isneginf(bad)}
    return {name for name, where in found.items() if where.any()}


def bad_rows(array: np.ndarray) -> list[int]:
    return list(np.flatnonzero(~np.isfinite(array).all(tuple(range(1, array.ndim)))).tolist())
