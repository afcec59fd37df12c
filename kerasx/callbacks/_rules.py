"""Decisions from a series of costs, in plain Python.

Lower is better, and NaN is never an improvement. Proportions are of a value's magnitude, so
that they point the same way below zero.
"""

import dataclasses
import math
from typing import Any, ClassVar


class Rule:
    """Has settings, which come from the user's script, and state, which a resumed run restores."""

    STATE: ClassVar[tuple[str, ...]]

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.STATE}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclasses.dataclass
class Best(Rule):
    """The best cost so far: one that beat the best before it by the threshold."""

    STATE: ClassVar[tuple[str, ...]] = ("best",)

    threshold: float = 0.0
    relative: bool = True
    best: float | None = None

    def improves(self, cost: float) -> bool:
        """Records `cost`, and says whether it is the new best."""
        if self.best is None:
            better = not math.isnan(cost)
        else:
            better = cost < self.best - self.threshold * (abs(self.best) if self.relative else 1)
        if better:
            self.best = cost
        return better


@dataclasses.dataclass
class Plateau(Best):
    """Calls for a reduction once more than `patience` costs in a row have failed to improve."""

    STATE = ("best", "bad", "cooling")

    patience: int = 10
    cooldown: int = 0
    bad: int = 0
    cooling: int = 0

    def update(self, cost: float) -> tuple[bool, bool]:
        """Returns whether `cost` is the new best, and whether to reduce the learning rate."""
        if self.cooling:
            self.cooling -= 1
            return False, False
        improved = self.improves(cost)
        self.bad = 0 if improved else self.bad + 1
        cut = self.bad > self.patience
        if cut:
            self.bad, self.cooling = 0, self.cooldown
        return improved, cut


@dataclasses.dataclass
class Patience(Best):
    """Allows training up to `increase` times as long as it took to reach the best."""

    STATE = ("best", "seen", "best_at")

    initial: float = 0
    increase: float = 2
    seen: int = 0
    best_at: int = 0

    def update(self, cost: float) -> tuple[bool, bool]:
        """Returns whether `cost` is the new best, and whether to stop."""
        self.seen += 1
        improved = self.improves(cost)
        if improved:
            self.best_at = self.seen
        return improved, self.seen >= max(self.initial, self.best_at * self.increase)


@dataclasses.dataclass
class Trend(Rule):
    """Lowers the learning rate when the cost rises, and raises it when the cost barely falls."""

    STATE = ("previous",)

    high_trigger: float
    shrink: float
    low_trigger: float
    grow: float
    previous: float | None = None

    def update(self, cost: float) -> float | None:
        """Returns the learning rate's factor, or None while there is nothing to compare with."""
        if math.isnan(cost):
            return self.shrink
        previous, self.previous = self.previous, cost
        if previous is None:
            return None
        if cost > previous + (self.high_trigger - 1) * abs(previous):
            return self.shrink
        return self.grow if cost > previous + (self.low_trigger - 1) * abs(previous) else 1.0


@dataclasses.dataclass
class Spike(Rule):
    """Detects a loss that is not finite, or is above `ratio` times the median of the last ten.

    The mean of a few examples varies more than that of many. So a window that is smaller than the
    largest of the ten is filled up with examples at the median, and then compared. A loss that
    has been negative passes through 0, so its median says nothing. Its level is the largest of ten.
    """

    STATE = ("sizes", "counts", "signed")

    ratio: float
    sizes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    counts: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    signed: list[str] = dataclasses.field(default_factory=list)

    def update(self, losses: dict[str, tuple[float, float]]) -> str | None:
        """Takes each loss's mean and count. Returns the name of a bad one, or else records all."""
        for name, (loss, count) in losses.items():
            windows = self._windows(name, count)
            level = max(windows, default=(0, 0))[0] if name in self.signed else _median(windows)
            share = count / max(count, *(n for _, n in windows), 0)
            if not math.isfinite(loss) or (
                level and level + share * (loss - level) > self.ratio * level
            ):
                return name
        for name, (loss, count) in losses.items():
            sizes, counts = zip(*self._windows(name, count)[-9:], (abs(loss), count), strict=True)
            self.sizes, self.counts = self.sizes | {name: [*sizes]}, self.counts | {name: [*counts]}
        self.signed = sorted({*self.signed, *(n for n, (loss, _) in losses.items() if loss < 0)})
        return None

    def _windows(self, name: str, usual: float) -> list[tuple[float, float]]:
        sizes = self.sizes.get(name, [])  # A stored run may have no counts.
        return list(zip(sizes, self.counts.get(name, [usual] * len(sizes)), strict=True))


def _median(windows: list[tuple[float, float]]) -> float:
    """The lower median of the sizes, each weighted by its count. It is 0 if there are none."""
    half, below = sum(count for _, count in windows) / 2, 0.0
    for size, count in sorted(windows):
        if (below := below + count) >= half:
            return size
    return 0.0
