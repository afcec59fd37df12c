"""Penalties on the discriminator's gradient by its input, one value for each example."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kerasx._util import _checks
from kerasx._util._types import Nested, Tensor
from kerasx.training.step import Step

Score = Callable[[Nested], Tensor]
# A name or a function, and its weight. Keras can neither track nor store a dict by function.
Weighted = Sequence[tuple[Any, float]]


def _squared_norm(score: Score, x: Nested, step: Step) -> Tensor:
    squares = map(ops.square, keras.tree.flatten(step.gradient(score, x)))
    return sum(
        ops.sum(s, tuple(range(1, len(s.shape)))) if len(s.shape) > 1 else s for s in squares
    )


def wgan_gp(score: Score, real: Nested, fake: Nested, step: Step) -> Tensor:
    """`(|gradient| - 1)^2` at a random point on the line from each real to each fake example."""
    share = step.uniform(1)

    def between(real: Tensor, fake: Tensor) -> Tensor:
        mix = ops.cast(ops.reshape(share, (-1,) + (1,) * (len(real.shape) - 1)), real.dtype)
        return mix * real + (1 - mix) * fake

    squared = _squared_norm(score, keras.tree.map_structure(between, real, fake), step)
    # The root's own gradient is infinite at zero.
    return ops.square(ops.sqrt(squared + 1e-12) - 1)


def r1(score: Score, real: Nested, fake: Nested, step: Step) -> Tensor:
    """`|gradient|^2 / 2` at real examples."""
    return _squared_norm(score, real, step) / 2


def r2(score: Score, real: Nested, fake: Nested, step: Step) -> Tensor:
    """`|gradient|^2 / 2` at generated examples."""
    return _squared_norm(score, fake, step) / 2


BY_NAME: dict[Any, Callable[..., Tensor]] = {"wgan_gp": wgan_gp, "r1": r1, "r2": r2}


def checked(penalties: Any) -> Weighted:
    if not isinstance(penalties, Mapping | None):
        _checks.refuse("penalties", "a dict such as {'r1': 10.0}", penalties)
    found = []
    for key, weight in (penalties or {}).items():
        if not callable(key) and key not in BY_NAME:
            _checks.refuse("penalties", "keyed by 'wgan_gp', 'r1', 'r2' or functions", key)
        found.append((key, _checks.number(f"penalties[{key!r}]", weight, at_least=0)))
    return found


def for_config(penalties: Weighted) -> Any:
    """A dict, or a list of pairs if a key is a function, which JSON cannot use as a key."""
    are_names = all(isinstance(key, str) for key, _ in penalties)
    return dict(penalties) if are_names else [[key, weight] for key, weight in penalties]
