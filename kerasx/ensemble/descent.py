"""Minimizes a loss of a few parameters, whatever their scales.

Members' predictions are nearly collinear, where gradient descent crawls. L-BFGS does not, and it
needs no learning rate.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

WithGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]


def minimize(
    loss_and_gradient: WithGradient,
    rough_loss: Callable[[np.ndarray], float],
    point: np.ndarray,
    counts: Sequence[int],
    lowest: np.ndarray,
    blocks: Sequence[tuple[np.ndarray, np.ndarray]],
    iterations: int,
) -> np.ndarray:
    """The best point found from `point`, whose parts of sizes `counts` have one scale each.

    Each of `blocks` has the indices of some numbers without bounds, and a matrix whose columns are
    better axes for the first of them.
    """
    from scipy import sparse  # It is slow to import.

    parts = np.split(np.arange(len(point)), np.cumsum(counts)[:-1])
    plain, better = sparse.identity(len(point)), sparse.identity(len(point), format="lil")
    for indices, matrix in blocks:
        better[np.ix_(indices, indices[: matrix.shape[1]])] = matrix
    # Twice, since the units that suit a poor start do not suit the neighbourhood of the best. Then
    # on the plain axes, since the better ones know neither penalties nor what the loss ignores.
    for axes in [better.tocsr()] * 2 + [plain] * bool(blocks):
        units = np.repeat([_unit(rough_loss, point, axes, part) for part in parts], counts)
        scaled = axes @ sparse.diags(units)
        point, taken = _descend(loss_and_gradient, point, scaled, lowest, units, iterations)
        if (iterations := iterations - taken) < 1:
            break
    return point


def _descend(
    loss_and_gradient: WithGradient,
    start: np.ndarray,
    axes: Any,
    lowest: np.ndarray,
    units: np.ndarray,
    iterations: int,
) -> tuple[np.ndarray, int]:
    """L-BFGS along `axes`, on which the targets' scale does not matter. Also returns its steps."""
    from scipy import optimize

    first = loss_and_gradient(start)[0]
    least, best, size = first, start, abs(first) or 1.0

    def scaled(step: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal least, best
        loss, gradient = loss_and_gradient(point := start + axes @ step)
        if not np.isfinite(loss + gradient.sum()):
            return first / size + 1, np.zeros_like(step)  # A step too far, which L-BFGS shortens.
        if loss <= least:
            least, best = loss, point
        return loss / size, axes.T @ gradient / size

    options = {"maxiter": iterations, "ftol": 1e-10, "gtol": 1e-9}
    bounds = optimize.Bounds((lowest - start) / units, np.inf)
    found = optimize.minimize(
        scaled, np.zeros_like(start), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return np.maximum(best, lowest), found.nit


def _unit(
    loss: Callable[[np.ndarray], float], point: np.ndarray, axes: Any, part: np.ndarray
) -> float:
    """About how far `point` must move along `part` of `axes` for the loss to bend by its size."""
    direction, unit, middle = np.zeros_like(point), 1.0, loss(point)
    # Uneven, since a softmax ignores what all units have in common.
    direction[part] = np.linspace(1, 0.1, len(part))
    direction = axes @ direction
    for _ in range(8):
        bend = abs(loss(point + unit * direction) + loss(point - unit * direction) - 2 * middle)
        share = np.nan_to_num(bend / (abs(middle) or 1.0), nan=1e4)
        if 0.1 < share < 10:
            return unit
        unit /= np.clip(share, 1e-4, 1e4) ** 0.5
    return 1.0
