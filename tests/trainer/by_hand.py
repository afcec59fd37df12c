"""A training loop in NumPy alone: float64, and gradients by finite differences."""

from statistics import NormalDist

import numpy as np

RATE, MOMENTUM = 0.01, 0.5


def _mix(x):
    x = np.atleast_1d(x).astype("uint32")
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


class Noise:
    """That of one pass. Resumed runs rely on its staying as it is."""

    def __init__(self, seed, entry, batch, size):
        self.seed, self.entry, self.batch, self.size, self.draws = seed, entry, batch, size, 0

    def uniform(self, width):
        key = np.zeros(1, "uint32")
        for part in (self.seed, 16 + self.entry, self.draws, self.batch):
            key = _mix(key + np.uint32(part) + np.uint32(0x3C6EF372))
        self.draws += 1
        rows = _mix(_mix(np.arange(1, self.size + 1)) ^ key)
        columns = _mix(np.arange(width, dtype="uint32") + _mix(key))
        return ((_mix(rows[:, None] + columns) >> 9) + 0.5) / 2**23

    def normal(self, width):
        return np.vectorize(NormalDist().inv_cdf)(self.uniform(width))


def hidden(weights, x):
    return np.tanh(x @ weights[0] + weights[1])


def run(weights, x):
    """`helpers.mlp`."""
    return hidden(weights, x) @ weights[2] + weights[3]


def softplus(x):
    return np.logaddexp(0, x)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(axis=1, keepdims=True))


def train(objectives, weights, plan, batches, seed=0):
    """Returns the weights by network, and each update's loss by network.

    `objectives(weights, batch, noise, count)` gives each network's loss, and `plan(count)` the
    entries that are due, as pairs of a place in the plan and names.
    """
    weights = {name: [w.astype("float64") for w in own] for name, own in weights.items()}
    velocity = {name: [0 * w for w in own] for name, own in weights.items()}
    seen = {name: [] for name in weights}
    for count, (batch, size) in enumerate(batches):
        for entry, names in plan(count):

            def loss(name, batch=batch, at=(seed, entry, count, size)):
                return objectives(weights, batch, Noise(*at), at[2])[name]

            grads = {name: [_slope(loss, name, w) for w in weights[name]] for name in names}
            for name in names:
                seen[name].append((loss(name), size))
            for name in names:
                for w, v, g in zip(weights[name], velocity[name], grads[name], strict=True):
                    v[...] = MOMENTUM * v - RATE * g
                    w += v
    return weights, seen


def _slope(loss, name, weight, h=1e-6):
    found = np.zeros_like(weight)
    for place in np.ndindex(weight.shape):
        value = weight[place]
        for sign in (1, -1):
            weight[place] = value + sign * h
            found[place] += sign * loss(name) / (2 * h)
        weight[place] = value
    return found
