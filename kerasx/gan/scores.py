"""Scores of a generator's samples, in NumPy. Examples of any shape are flattened."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kerasx._util import _checks
from kerasx._util._variables import as_array

_BLOCK = 2**21  # distances held at once: 16 MB
_GRID = 32
_PROBE = 256


def parzen_log_likelihood(samples: ArrayLike, data: ArrayLike, sigma: float) -> tuple[float, float]:
    """Estimates the log-likelihood of real data from a generator's samples. Higher is better.

    It puts a Gaussian window around each sample, and scores the data under their mixture, as
    Goodfellow et al. 2014 do. With `n` samples `s` of `d` values each:

        log p(x) = log(sum(exp(-|x - s|^2 / (2 * sigma^2))) / n) - d * log(sigma * sqrt(2 * pi))

    Do not judge by it alone: it rewards blurred averages of the data.

    Args:
        samples: Generated examples, along the first axis. Other axes are flattened.
        data: Held-out real examples, with as many values each.
        sigma: The window's standard deviation, in the units of the data. `choose_parzen_sigma`
            finds a good one.

    Returns:
        The mean of `log p(x)` over `data` in nats, and its standard error (NaN for one example).

    Raises:
        ValueError: If an array is empty or not finite, if the examples of the two differ in size,
            or if `sigma` is not positive.

    Examples:
        With one sample at 0, the density is the standard normal one:

        >>> mean, error = kerasx.gan.parzen_log_likelihood([[0.0]], [[0.0], [1.0]], sigma=1.0)
        >>> round(mean, 2), round(error, 2)
        (-1.17, 0.25)
    """
    sigma = _checks.number("sigma", sigma, above=0)
    centres, points = _matrices(samples=samples, data=data)
    (scores,) = _log_densities(centres, points, [sigma])
    error = scores.std(ddof=1) / math.sqrt(len(scores)) if len(scores) > 1 else math.nan
    return float(scores.mean()), float(error)


def choose_parzen_sigma(
    samples: ArrayLike, validation_data: ArrayLike, sigmas: Iterable[float] | None = None
) -> float:
    """Chooses the window width `sigma` for `parzen_log_likelihood`.

    Args:
        samples: Generated examples, along the first axis. Other axes are flattened.
        validation_data: Real examples, other than those that will be scored.
        sigmas: The widths to try, at most 10**6. By default it tries 32, spaced evenly in the
            logarithm over the range in which the best must lie, whatever the scale of the data.

    Returns:
        The width under which `validation_data` has the highest mean log-likelihood.

    Raises:
        ValueError: If an array is empty or not finite, if the examples of the two differ in size,
            or if `sigmas` is empty or holds a width that is not positive. Without `sigmas`, also if
            all examples are the same point.

    Examples:
        The data lies at a distance of 2 from the only sample:

        >>> kerasx.gan.choose_parzen_sigma([[0.0]], [[-2.0], [2.0]], sigmas=[0.5, 1, 2, 4])
        2.0
    """
    centres, points = _matrices(samples=samples, validation_data=validation_data)
    if sigmas is None:
        sigmas = _default_sigmas(centres, points)
    listed = _checks.listed("sigmas", sigmas, 10**6) if isinstance(sigmas, Iterable) else []
    if not listed:
        _checks.refuse("sigmas", "None or a list of at least one width", sigmas)
    widths = [_checks.number("sigmas", sigma, above=0) for sigma in listed]
    return widths[int(_log_densities(centres, points, widths).mean(axis=1).argmax())]


def frechet_distance(features_a: ArrayLike, features_b: ArrayLike) -> float:
    """Computes the Fréchet distance between two sets of features. Lower is better.

    It compares the Gaussians fitted to the two sets. On the features of an Inception network, this
    is the method of FID (Heusel et al. 2017). With means `m` and unbiased covariances `C`:

        distance = |m_a - m_b|^2 + trace(C_a + C_b - 2 * sqrtm(C_a @ C_b))

    The result is biased upward for small sets, so compare only distances from sets of equal sizes.

    Args:
        features_a: The features of at least two examples, along the first axis. Other axes are
            flattened.
        features_b: The same features of at least two other examples.

    Returns:
        The distance, which is at least 0. As in FID, no square root is taken of it.

    Raises:
        ValueError: If a set has fewer than two examples or is not finite, or if the two differ in
            their number of features.

    Examples:
        Shifting a set changes only its mean, so the distance is the squared length of the shift:

        >>> features = np.random.default_rng(0).normal(size=(100, 2))
        >>> round(kerasx.gan.frechet_distance(features, features + [3, 4]), 2)
        25.0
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
    """Computes the kernel distance between two sets of features, as in KID. Lower is better.

    It is the unbiased estimate of the squared maximum mean discrepancy (Binkowski et al. 2018).
    With `d` features, and with an example never paired with itself:

        k(x, y) = (x @ y / d + 1)^3
        distance = mean(k(a, a')) + mean(k(b, b')) - 2 * mean(k(a, b))

    Unlike the Fréchet distance, its expected value does not depend on the number of examples. It is
    taken over all pairs: the usual mean over random subsets has the same expectation, and more
    noise.

    Args:
        features_a: The features of at least two examples, along the first axis. Other axes are
            flattened.
        features_b: The same features of at least two other examples.

    Returns:
        The distance. For two sets from one distribution it may fall a little below 0.

    Raises:
        ValueError: If a set has fewer than two examples or is not finite, or if the two differ in
            their number of features.

    Examples:
        Here the three means are 1, 8 and 1:

        >>> kerasx.gan.kernel_distance(np.zeros((4, 2)), np.ones((4, 2)))
        7.0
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
    """Measures how real the samples look, and how much of the data they cover. Higher is better.

    Use it to tell poor samples (low precision) from too little variety (low recall). A set covers a
    point that is no further from one of the set's members than that member's `k`-th nearest
    neighbour is (Kynkaanniemi et al. 2019).

    Args:
        samples: The features of more than `k` generated examples, along the first axis. Other axes
            are flattened.
        data: The same features of more than `k` real examples.
        k: Which nearest neighbour sets the radius around an example, counted from 1.

    Returns:
        The precision and the recall, from 0 to 1. The first is the share of the samples that the
            data covers, and the second is the share of the data that the samples cover.

    Raises:
        ValueError: If a set has `k` examples or fewer or is not finite, or if the two differ in
            their number of features.

    Examples:
        The samples are all realistic, but miss one of the data's two clusters:

        >>> data = [[0.0], [1.0], [10.0], [11.0]]
        >>> kerasx.gan.precision_recall([[0.2], [0.8]], data, k=1)
        (1.0, 0.5)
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
            array = as_array(value).astype(np.float64, casting="same_kind", copy=False)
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
        _checks.refuse(f"{second}.shape", rule, as_array(arrays[second]).shape)
    return matrices
