"""Lets the search for a `Stacking`'s weights see the members' predictions about their mean.

If that mean dwarfs their spread, as with air pressures or years, each change of the kernel must be
offset by the bias. A search in float32 cannot follow so narrow a valley, and stops far from the
best weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np

from kerasx._util import _variables
from kerasx._util._patching import together, wrapped
from kerasx._util._types import Function, Tensor
from kerasx.ensemble.stacking import Stacking

_FAR = 10  # Standard deviations from 0. Nearer means do no harm, and are left alone.


class _Offset(NamedTuple):
    kernel: slice
    bias: slice
    means: np.ndarray


class Centring:
    """Maps between the search's points and the weights, which differ only in the biases.

    Args:
        layers: The layers in `combine`.
        variables: Their trainable weights, in the order in which a point holds them.
        combine: Calls the layers on some predictions.
    """

    def __init__(
        self,
        layers: Sequence[keras.Layer],
        variables: Sequence[keras.Variable],
        combine: Callable[[], object],
    ) -> None:
        self._offsets: list[_Offset] = []
        ends = np.cumsum([0, *(math.prod(variable.shape) for variable in variables)])
        places = {id(v): slice(*ends[i : i + 2]) for i, v in enumerate(variables)}

        def note(layer: Stacking, call: Function, stacked: Tensor) -> Tensor:
            bias = getattr(layer, "bias", None)
            if id(layer.kernel) in places and id(bias) in places and not layer.bias.constraint:
                means = _far_means(_variables.to_numpy(stacked), layer.bias.shape[0])
                self._offsets.append(_Offset(places[id(layer.kernel)], places[id(bias)], means))
            return call(stacked)

        # Another `call` may use its weights in another way.
        plain = [x for x in layers if type(x).call is Stacking.call]
        with together(wrapped(x, call=functools.partial(note, x)) for x in plain):
            combine()

    def weights(self, point: np.ndarray) -> np.ndarray:
        return self._shifted(point, -1)

    def point(self, weights: np.ndarray) -> np.ndarray:
        return self._shifted(weights, 1)

    def gradient(self, by_weights: np.ndarray) -> np.ndarray:
        """The gradient by the point."""
        found = by_weights.copy()
        for kernel, bias, means in self._offsets:
            found[kernel] -= means @ by_weights[bias]
        return found

    def _shifted(self, numbers: np.ndarray, sign: int) -> np.ndarray:
        found = numbers.copy()
        for kernel, bias, means in self._offsets:
            found[bias] += sign * means * numbers[kernel].sum()
        return found


def _far_means(stacked: np.ndarray, units: int) -> np.ndarray:
    """Each unit's mean if that is far from 0, and otherwise 0, as for a masked class."""
    rows = stacked.reshape(-1, units).astype("float64")
    with np.errstate(invalid="ignore"):
        mean, spread = rows.mean(0), rows.std(0)
    return np.where((spread > 0) & (abs(mean) > _FAR * spread), mean, 0)
