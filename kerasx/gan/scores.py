"""Scores of a generator's samples, in NumPy. Examples of any shape are flattened."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kerasx import _checks

_BLOCK = 2**21  # distances held at once: 16 MB
_GRID = 32
_PROBE = 256


def parzen_log_likelihood(samples: ArrayLike, data: ArrayLike, sigma: float) -> tuple[float, float]:
    """Scores real data under a Gaussian window around each generated sample. Higher is better.

    With `n` samples `s` of `d` values each,
    `log p(x) = log(sum(exp(-|x - s| ** 2 / (2 * sigma ** 2))) / n) - d * log(sigma * sqrt(2 pi))`.

    Args:
        samples: Generated examples, along the first axis.
        data: Held-out real examples.
        sigma: The window's standard deviation; see `choose_parzen_sigma`.

    Returns:
        The mean of `log p(x)` over `data` in nats, and its standard error (NaN for one example).
    """
    sigma = _checks.number("sigma", sigma, above=0)
    centres, points = _matrices(samples=samples, data=data)
    (scores,) = _log_densities(centres, points, [sigma])
    error = scores.std(ddof=1) / math.sqrt(len(scores)) if len(scores) > 1 else math.nan
    return float(scores.mean()), float(error)


def choose_parzen_sigma(
    samples: ArrayLike, validation_data: ArrayLike, sigmas: Iterable[float] | None = None
) -> float:
    """Returns the window width under which the validation data is most likely.

    Args:
        samples: Generated examples, along the first axis.
        validation_data: Real examples, other than those that will be scored.
        sigmas: The widths to try. By default 32, spaced evenly in the logarithm over the range in
            which the best must lie, whatever the scale of the data.
    """
    centres, points = _matrices(samples=samples, validation_data=validation_data)
    if sigmas is None:
        sigmas = _default_sigmas(centres, points)
    listed = list(sigmas) if isinstance(sigmas, Iterable) else []
    if not listed:
        _checks.refuse("sigmas", "None or a list of at least one width", sigmas)
    widths = [_checks.number("sigmas", sigma, above=0) for sigma in listed]
    return widths[int(_log_densities(centres, points, widths).mean(axis=1).argmax())]


def frechet_distance(features_a: ArrayLike, features_b: ArrayLike) -> float:
    """Compares the Gaussians fitted to two sets of features, as FID does. Lower is better.

    With means `m` and unbiased covariances `C`,
    `distance = |m_a - m_b| ** 2 + trace(C_a + C_b - 2 * sqrtm(C_a @ C_b))`.

    Args:
        features_a: The features of at least two examples, along the first axis.
        features_b: The same features of at least two other examples.
    """
    a, b = _matrices(at_least=2, features_a=features_a, features_b=features_b)
    # With C = R'R, the trace of the root is the sum of the singular values of R_a R_b'. No root
    # of a matrix is taken, so a singular covariance loses nothing.
    root_a, root_b = (
        np.asarray(np.linalg.qr(x - x.mean(axis=0), "r")) / math.sqrt(len(x) - 1) for x in (a, b)
    )
    shift = np.sum((a.mean(axis=0) - b.mean(axis=0)) ** 2)
    overlap = np.linalg.norm(root_a @ root_b.T, "nuc")
    return max(float(shift + np.sum(root_a**2) + np.sum(root_b**2) - 2 * overlap), 0.0)


def kernel_distance(features_a: ArrayLike, features_b: ArrayLike) -> float:
    """Compares two sets of features as KID does (Binkowski et al. 2018). Lower is better.

    It is the unbiased estimate of the squared maximum mean discrepancy, with the kernel
    `k(x, y) = (x @ y / d + 1) ** 3` on `d` features. Unlike the Frechet distance, its expected
    value does not depend on the number of examples, and it may fall a little below 0. It is taken
    over all pairs: the usual mean over random subsets has the same expectation, and more noise.

    Args:
        features_a: The features of at least two examples, along the first axis.
        features_b: The same features of at least two other examples.
    """
    a, b = _matrices(at_least=2, features_a=features_a, features_b=features_b)

    def kernel(products: np.ndarray) -> float:
        base = products / a.shape[1] + 1
        return float(np.sum(base * base * base))

    def total(x: np.ndarray, y: np.ndarray) -> float:
        rows = max(1, _BLOCK // len(y))
        return math.fsum(kernel(x[i : i + rows] @ y.T) for i in range(0, len(x), rows))

    within = [
        (total(x, x) - kernel(np.einsum("ij,ij->i", x, x))) / (len(x) * (len(x) - 1))
        for x in (a, b)
    ]
    return sum(within) - 2 * total(a, b) / (len(a) * len(b))


def precision_recall(samples: ArrayLike, data: ArrayLike, k: int = 3) -> tuple[float, float]:
    """How real the samples look, and how much of the data they cover (Kynkaanniemi et al. 2019).

    A set covers a point that is no further from one of its members than that member's `k`-th
    nearest neighbour is. Higher is better.

    Args:
        samples: The features of more than `k` generated examples, along the first axis.
        data: The same features of more than `k` real examples.
        k: Which neighbour sets the reach of an example.

    Returns:
        The share of the samples that the data covers, and that of the data that the samples cover.
    """
    k = _checks.integer("k", k, at_least=1)
    fake, real = _matrices(at_least=k + 1, samples=samples, data=data)

    def covered(points: np.ndarray, members: np.ndarray) -> float:
        blocks = _squared_distances(members, members)  # The nearest is the member itself.
        reach = np.concatenate([np.partition(block, k)[:, k] for block in blocks])
        # A point on the rim, such as a copy of a member, must not fall outside by rounding.
        reach += 1e-12 * (reach + np.sum((members - members.mean(axis=0)) ** 2, axis=1))
        inside = [(block <= reach).any(axis=1) for block in _squared_distances(members, points)]
        return float(np.concatenate(inside).mean())

    return covered(fake, real), covered(real, fake)


def _log_densities(samples: np.ndarray, data: np.ndarray, sigmas: Sequence[float]) -> np.ndarray:
    """Returns `log p(x)`, with a row for each sigma and a column for each example of `data`."""
    count, size = samples.shape
    blocks = []
    for distances in _squared_distances(samples, data):
        nearest = distances.min(axis=1)
        distances -= nearest[:, None]
        rows = []
        for sigma in sigmas:
            slope = -0.5 / sigma / sigma
            # The nearest sample adds 1, so the floor changes nothing; it avoids slow underflows.
            terms = np.maximum(distances * slope, -50)
            total = np.exp(terms, out=terms).sum(axis=1)
            normalizer = size * math.log(sigma * math.sqrt(2 * math.pi))
            rows.append(nearest * slope + np.log(total / count) - normalizer)
        blocks.append(rows)
    return np.concatenate(blocks, axis=1)


def _squared_distances(samples: np.ndarray, data: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the matrix of `data` against `samples`, a few rows at a time."""
    # Far from the origin, |x|^2 - 2xs + |s|^2 would cancel to noise.
    origin = samples.mean(axis=0)
    samples = samples - origin
    norms = np.einsum("ij,ij->i", samples, samples)
    rows = max(1, _BLOCK // len(samples))
    for start in range(0, len(data), rows):
        block = data[start : start + rows] - origin
        distances = (-2 * block) @ samples.T
        distances += norms
        distances += np.einsum("ij,ij->i", block, block)[:, None]
        yield np.maximum(distances, 0, out=distances)


def _default_sigmas(samples: np.ndarray, data: np.ndarray) -> np.ndarray:
    # At the optimum, sigma^2 is a weighted mean of squared distances per value. So it lies between
    # that to the nearest sample, estimated here from a few examples, and that to any sample.
    shift = samples.mean(axis=0) - data.mean(axis=0)
    high = math.sqrt(np.mean(samples.var(axis=0) + data.var(axis=0) + shift**2))
    if high == 0:
        raise ValueError("No sigma is best: all of `samples` and `validation_data` are one point.")
    probe = data[:: math.ceil(len(data) / _PROBE)]
    nearest = np.concatenate([block.min(axis=1) for block in _squared_distances(samples, probe)])
    low = 0.8 * math.sqrt(nearest.mean() / data.shape[1])
    return np.geomspace(np.clip(low, 1e-6 * high, high), high, _GRID)


def _matrices(at_least: int = 1, **arrays: Any) -> list[np.ndarray]:
    """Returns the arrays as float64 matrices of one width, with a row for each example."""
    matrices = []
    for name, value in arrays.items():
        try:
            array = np.asarray(value).astype(np.float64, casting="same_kind", copy=False)
        except (TypeError, ValueError):
            _checks.refuse(name, "an array of real numbers", value)
        if array.ndim == 0 or array.size == 0 or len(array) < at_least:
            _checks.refuse(f"{name}.shape", f"that of {at_least} or more examples", array.shape)
        finite = np.isfinite(array)
        if not finite.all():
            _checks.refuse(name, "finite throughout", float(array[~finite][0]))
        matrices.append(array.reshape(len(array), -1))
    first, second = arrays
    if matrices[0].shape[1] != matrices[1].shape[1]:
        rule = f"that of examples of {matrices[0].shape[1]} values, as in `{first}`"
        _checks.refuse(f"{second}.shape", rule, tuple(np.shape(arrays[second])))
    return matrices
