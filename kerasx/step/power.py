"""Power-function averages, and how to mix some to get another (Karras et al. 2024).

After `t` steps, the average with exponent `k` weighs the time `s` by `(k + 1) * s**k / t**(k + 1)`.
Its width is the standard deviation of that profile, over `t`.
"""

from collections.abc import Sequence

import numpy as np
from keras import ops

from kerasx._util._types import Tensor
from kerasx.step.average import Weighting

# The width of the plain mean.
WIDEST = 12**-0.5
# A profile: the steps so far, and the exponent.
Profile = tuple[int, float]


def exponent(width: float) -> float:
    """Solves `width**2 = (k + 1) / ((k + 2)**2 * (k + 3))`."""
    return max(float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max()), 0.0)


def width(power: float) -> float:
    return float(np.sqrt((power + 1) / (power + 3)) / (power + 2))


def weighting(power: float) -> Weighting:
    def fraction(count: Tensor) -> Tensor:
        return -ops.expm1((power + 1) * ops.log1p(-1 / (count + 1)))

    return fraction


def mixture(known: Sequence[Profile], wanted: Profile) -> tuple[np.ndarray, float]:
    """The shares of `known` that come nearest to `wanted`, and the relative error of that."""
    products = _products([*known, wanted])
    sizes = np.sqrt(np.diag(products))
    cosines = products / sizes / sizes[:, None]
    shares = np.linalg.lstsq(cosines[:-1, :-1], cosines[:-1, -1], 1e-10)[0] * sizes[-1] / sizes[:-1]
    shares /= shares.sum()
    gap = np.append(shares, -1)
    return shares, float(np.sqrt(max(gap @ products @ gap, 0)) / sizes[-1])


def _products(profiles: Sequence[Profile]) -> np.ndarray:
    """The integral of the product of each pair."""
    t, k = np.array(profiles, float).T
    earlier, later = np.minimum.outer(t, t), np.maximum.outer(t, t)
    of_later = np.where(t[:, None] > t, k[:, None], k)
    scale = np.outer(k + 1, k + 1) / (np.add.outer(k, k) + 1)
    return np.asarray(scale * (earlier / later) ** of_later / later)
