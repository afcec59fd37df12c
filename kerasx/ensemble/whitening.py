"""Axes for a `Stacking`'s weights along which its output changes equally and independently.

Members' predictions often differ by far less than their size, as with air pressures or years. Each
change of one weight must then be offset by the others. A search in float32 cannot follow so narrow
a valley, and stops far from the best weights.
"""

from collections.abc import Iterator, Sequence

import keras
import numpy as np

from kerasx._util import _variables
from kerasx.ensemble import heads
from kerasx.ensemble.combine import Combiner
from kerasx.ensemble.held_out import Chunk, tensors, weights_in

_ROUNDING = np.finfo("float32").eps


def axes(combiner: Combiner, chunks: Sequence[Chunk], head: int, units: int) -> np.ndarray:
    """A column for each axis: the change of the kernel, and below it that of the bias.

    `units` is the size of the bias, or 0 if none can change. An axis along which the held-out
    output changes only by rounding is 0, so that equal members keep equal weights.
    """
    members, width = len(combiner.members), units or 1
    total, counts, squares = np.zeros((members, width)), np.zeros(width), np.zeros(members)
    for stacked, weights in _inputs(combiner, chunks, head, width):
        total += (weights * stacked).sum(1)
        counts += weights.sum(0)
        squares += (weights * stacked**2).sum((1, 2))
    means = total / np.where(counts, counts, 1) * bool(units)
    sizes = np.where(squares, squares, 1) ** 0.5
    # A matrix of products would square the ratio between the strongest and the weakest axis.
    triangle = np.zeros((members, members))
    for stacked, weights in _inputs(combiner, chunks, head, width):
        columns = (weights**0.5 * (stacked - means[:, None])).reshape(members, -1).T / sizes
        triangle = np.asarray(np.linalg.qr(np.concatenate([triangle, columns]), "r"))
    _, strengths, directions = np.linalg.svd(triangle)
    lengths = counts.sum() ** 0.5 / np.where(strengths > _ROUNDING, strengths, np.inf)
    kernel = directions.T * lengths / sizes[:, None]
    return np.concatenate([kernel, -means.T[:units] @ kernel])


def _inputs(
    combiner: Combiner, chunks: Sequence[Chunk], head: int, units: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """What the layer takes, as (members, rows, units), and how much each number counts."""
    for chunk in chunks:
        stacked = np.array([keras.tree.flatten(own)[head] for own in chunk.outputs])
        if (about := combiner.heads(chunk.outputs[0])[head]).normalized:
            stacked = _variables.to_numpy(about.logits(tensors(stacked)))
        given = heads.matched(chunk.weights, combiner.members[0], chunk.outputs[0])[head]
        weights = abs(weights_in(stacked.shape[1:], [given, chunk.masks[head]]))
        stacked = np.where(np.isfinite(stacked), stacked, 0).astype("float64")
        yield stacked.reshape(len(stacked), -1, units), weights.reshape(-1, units)
