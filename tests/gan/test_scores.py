import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.neighbors import KernelDensity, NearestNeighbors

from kerasx.gan import (
    choose_parzen_sigma,
    frechet_distance,
    kernel_distance,
    parzen_log_likelihood,
    precision_recall,
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def log_densities(samples, data, sigma):
    terms = -cdist(data, samples, "sqeuclidean") / (2 * sigma**2)
    peak = samples.shape[1] * stats.norm.logpdf(0, scale=sigma)
    return special.logsumexp(terms, axis=1, b=1 / len(samples)) + peak


def test_parzen_matches_scikit_learn():
    samples, data = normal(60, 2, 3), normal(25, 6, seed=1)
    scores = KernelDensity(bandwidth=0.8).fit(samples.reshape(60, 6)).score_samples(data)
    expected = scores.mean(), stats.sem(scores)
    assert parzen_log_likelihood(samples, data, 0.8) == pytest.approx(expected)


@pytest.mark.parametrize(("offset", "sigma"), [(0, 1e-3), (1e8, 0.5)])
def test_parzen_far_from_the_samples_or_the_origin(offset, sigma):
    samples, data = normal(40, 50) + offset, normal(20, 50, seed=1) + offset
    mean, _ = parzen_log_likelihood(samples, data, sigma)
    assert mean == pytest.approx(log_densities(samples, data, sigma).mean(), rel=1e-9)


def test_parzen_takes_bytes_and_a_single_example():
    mean, error = parzen_log_likelihood(np.uint8([255]), np.uint8([0]), 100)
    assert mean == pytest.approx(stats.norm.logpdf(255, scale=100))
    assert np.isnan(error)


def test_parzen_never_holds_all_distances():
    samples, data = normal(5000, 2), normal(50, 2, seed=1)
    tracemalloc.start()
    mean, _ = parzen_log_likelihood(samples, np.tile(data, (100, 1)), 0.3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5000 * 5000 * 8 / 2
    assert mean == pytest.approx(log_densities(samples, data, 0.3).mean())


def test_chooses_the_best_of_the_given_sigmas():
    samples, data, sigmas = normal(200, 3), normal(80, 3, seed=1), [2, 0.1, 0.5, 1]
    best = max(sigmas, key=lambda sigma: log_densities(samples, data, sigma).mean())
    assert choose_parzen_sigma(samples, data, sigmas) == best


@given(st.integers(-12, 12), st.sampled_from([1, 3, 100]), st.sampled_from([0, 1e-3, 1]))
def test_default_sigmas_suit_any_scale(exponent, size, spread):
    samples, data = spread * normal(60, size), normal(30, size, seed=1)
    best = max(log_densities(samples, data, s).mean() for s in np.geomspace(0.05, 2, 60))
    scale = 10.0**exponent
    sigma = choose_parzen_sigma(scale * samples, scale * data) / scale
    assert log_densities(samples, data, sigma).mean() > best - 0.02


def test_frechet_matches_scipy():
    a, b = normal(200, 6) @ normal(6, 6, seed=2), normal(150, 6, seed=1) + 0.5
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2)
    expected += np.trace(cov_a + cov_b - 2 * linalg.sqrtm(cov_a @ cov_b).real)
    assert frechet_distance(a.reshape(200, 2, 3), b) == pytest.approx(expected)


def test_frechet_with_singular_covariances():
    a = normal(5, 40)
    a -= a.mean(0)
    assert 0 <= frechet_distance(a, a[::-1]) < 1e-10
    assert frechet_distance(a, 3 * a + 1) == pytest.approx(40 + 4 * np.trace(np.cov(a.T)), 1e-12)
    assert frechet_distance(np.zeros((3, 4)), np.ones((2, 4))) == pytest.approx(4)


@pytest.mark.parametrize(
    "score",
    [lambda a, b: parzen_log_likelihood(a, b, 1), choose_parzen_sigma, frechet_distance],
)
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros((4, 2)), "examples of 3 values"),
        (np.zeros((0, 3)), "or more examples"),
        (1.0, "or more examples"),
        (np.full((4, 3), np.nan), "finite"),
        ([[1, 2, 3], [1]], "real numbers"),
        (np.ones((4, 3), complex), "real numbers"),
        (None, "real numbers"),
    ],
)
def test_bad_arrays(score, bad, message):
    with pytest.raises(ValueError, match=message):
        score(normal(4, 3), bad)


def test_other_bad_input():
    x = normal(4, 3)
    with pytest.raises(ValueError, match="sigma"):
        parzen_log_likelihood(x, x, 0)
    for sigmas in ([], [1, -1], 0.5):
        with pytest.raises(ValueError, match="sigmas"):
            choose_parzen_sigma(x, x, sigmas)
    with pytest.raises(ValueError, match="one point"):
        choose_parzen_sigma(0 * x, 0 * x)
    with pytest.raises(ValueError, match="2 or more"):
        frechet_distance(x, x[:1])


sizes = st.integers(5, 40)


@given(sizes, sizes, st.integers(1, 6), st.floats(-2, 2))
def test_the_kernel_distance_matches_scikit_learns_kernel(m, n, width, shift):
    a, b = normal(m, width), normal(n, width, seed=1) + shift
    within = [polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean() for x in (a, b)]
    expected = sum(within) - 2 * polynomial_kernel(a, b).mean()
    assert kernel_distance(a, b) == pytest.approx(expected, rel=1e-9, abs=1e-9)


@given(sizes, sizes, st.integers(1, 6), st.integers(1, 4))
def test_precision_and_recall_match_scikit_learns_neighbours(m, n, width, k):
    def covered(points, members):
        reach = NearestNeighbors(n_neighbors=k).fit(members).kneighbors()[0][:, -1]
        return (cdist(points, members) <= reach).any(axis=1).mean()

    fake, real = 0.5 * normal(m, width) + 0.5, normal(n, width, seed=1)
    assert precision_recall(fake, real, k) == (covered(fake, real), covered(real, fake))


def test_a_dropped_mode_costs_recall_and_not_precision():
    data = normal(3000, 2) + 1e4 * (np.arange(3000) % 2)[:, None]  # Several blocks of distances.
    precision, recall = precision_recall(normal(1500, 2, seed=1), data)
    assert precision > 0.95
    assert 0.45 < recall <= 0.5
    assert precision_recall(data, data) == (1, 1)
    assert abs(kernel_distance(normal(3000, 2), normal(3000, 2, seed=1))) < 0.02
