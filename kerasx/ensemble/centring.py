"""Lets the search for a `Stacking`'s weights see each member's predictions about their mean.

If that mean dwarfs their spread, as with air pressures or years, each change of the kernel must be
offset by the bias. A search in float32 cannot follow so narrow a valley, and stops far from the
best weights.
"""

import functools
from collections.abc import Sequence

import keras
import numpy as np

from kerasx.ensemble import heads
from kerasx.ensemble.combine import Combiner
from kerasx.ensemble.held_out import Chunk, weights_in
from kerasx.ensemble.stacking import Stacking

# Standard deviations from 0. Nearer means do no harm, and may be those of partly masked logits.
_FAR = 10


def means(
    combiner: Combiner, chunks: Sequence[Chunk], head: int, variables: Sequence[keras.Variable]
) -> np.ndarray:
    """Each member's mean for each unit: what the bias must lose as the kernel gains.

    It is empty unless `variables` are the kernel and the free bias of a `Stacking` for `head`.
    """
    like = chunks[0].outputs[0]
    layer = combiner.ways(like)[head]
    if (
        type(layer).call is not Stacking.call  # Another `call` may use its weights in another way.
        or list(map(id, variables)) != [id(layer.kernel), id(getattr(layer, "bias", None))]
        or layer.bias.constraint
        or combiner.heads(like)[head].kind in ("classes", "labels")
    ):
        return np.zeros((0, 0))
    each = (_moments(combiner, chunk, head, layer.bias.shape[0]) for chunk in chunks)
    count, total, squares = functools.reduce(np.add, each)
    with np.errstate(invalid="ignore"):
        mean = total / count
        spread = np.sqrt(np.maximum(squares / count - mean**2, 0))
    # A unit that varies in no member, as a masked class, is left alone.
    return np.where(spread.any(0) & (abs(mean) > _FAR * spread), mean, 0)


def shifted(numbers: np.ndarray, by: np.ndarray) -> np.ndarray:
    """The search's point for weights, or with negated means, the weights for a point."""
    members, units = by.shape
    found = numbers.copy()
    found[members : members + units] += numbers[:members] @ by
    return found


def gradient(by_weights: np.ndarray, by: np.ndarray) -> np.ndarray:
    """The gradient by the point."""
    members, units = by.shape
    found = by_weights.copy()
    found[:members] -= by @ by_weights[members : members + units]
    return found


def _moments(combiner: Combiner, chunk: Chunk, head: int, units: int) -> np.ndarray:
    """The count, sum and sum of squares of the predictions that the loss counts."""
    stacked = np.array([keras.tree.flatten(own)[head] for own in chunk.outputs], "float64")
    weights = heads.matched(chunk.weights, combiner.members[0], chunk.outputs[0])[head]
    counted = weights_in(stacked.shape[1:], [weights, chunk.masks[head]]) != 0
    powers = (np.where(counted, stacked**power, 0) for power in range(3))
    return np.array([each.reshape(len(stacked), -1, units).sum(1) for each in powers])
