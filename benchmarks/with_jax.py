"""The contenders in plain JAX: whole epochs in one `lax.scan`, with donated buffers.

They keep the data on the device, and log only a mean loss.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import networks
from benchmarks.networks import Widths
from benchmarks.race import Clock


def controlled(clock: Clock, network: Widths, batch: int, steps: int) -> None:
    """The README's schedule, plateau, average and validation with optax. It saves nothing."""
    import jax
    import jax.numpy as jnp
    import optax

    data, held_out = networks.split_examples(network, batch * steps)
    clock.start(steps)
    schedule = optax.warmup_cosine_decay_schedule(0, networks.RATE, 10**6, 10**8)
    optimizer = optax.adamw(schedule, eps=1e-7, weight_decay=0.004)

    def loss(weights: Any, x: Any, y: Any) -> Any:
        logits = _forward(weights, x, jax.nn.relu)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def epoch(state: Any, data: Any, held_out: Any, order: Any, factor: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            weights, slots, mean, count = state
            value, grads = jax.value_and_grad(loss)(weights, *(array[rows] for array in data))
            updates, slots = optimizer.update(grads, slots, weights)
            weights = jax.tree.map(lambda w, u: w + factor * u, weights, updates)
            mean = optax.incremental_update(weights, mean, 1 / (count + 1))
            return (weights, slots, mean, count + 1), value

        state, losses = jax.lax.scan(step, state, order)
        scores = jax.lax.map(lambda both: loss(state[2], *both), held_out)
        return state, losses.mean(), scores.mean()

    whole = len(held_out[0]) // batch * batch
    held_out = tuple(array[:whole].reshape(-1, batch, *array.shape[1:]) for array in held_out)
    weights, mean = (jax.device_put(_weights(network, 0)) for _ in range(2))
    state = weights, optimizer.init(weights), mean, jnp.zeros(())
    data, held_out = jax.device_put((data, held_out))
    compiled, random = jax.jit(epoch, donate_argnums=0), np.random.default_rng(0)
    factor, best, waited = 1.0, np.inf, 0
    while True:
        clock.tick()
        order = random.permutation(batch * steps).reshape(-1, batch)
        state, _, score = compiled(state, data, held_out, order, factor)
        best, waited = (float(score), 0) if score < best else (best, waited + 1)
        factor, waited = (factor / 10, 0) if waited == 2 else (factor, waited)


def ensemble(clock: Clock, network: Widths, batch: int, steps: int, members: int) -> None:
    """Separate members, which on a CPU are faster than stacked ones under `vmap`."""
    import jax
    import jax.numpy as jnp

    data = networks.examples(network, batch * steps)
    clock.start(steps)

    def loss(weights: Any, x: Any, y: Any) -> Any:
        logits = jax.nn.log_softmax(_forward(weights, x, jax.nn.relu))
        return -(logits * jax.nn.one_hot(y, network[-1])).sum(1).mean()

    def member(state: Any, x: Any, y: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state[0], x, y)
        speeds = jax.tree.map(lambda speed, grad: 0.9 * speed - 0.05 * grad, state[1], grads)
        return (jax.tree.map(jnp.add, state[0], speeds), speeds), value

    def step(states: Any, batch: Any) -> Any:
        states, values = zip(*(member(state, *batch) for state in states), strict=True)
        return list(states), sum(values)

    each = [_weights(network, seed) for seed in range(members)]
    states = [(weights, jax.tree.map(np.zeros_like, weights)) for weights in each]
    _run(clock, step, states, data, batch)


def gan(clock: Clock, pair: tuple[Widths, Widths], batch: int, steps: int) -> None:
    import jax
    import jax.numpy as jnp

    real, _ = networks.examples(pair[1], batch * steps)
    clock.start(steps)

    def leaky(x: Any) -> Any:
        return jax.nn.leaky_relu(x, 0.2)

    def fakes(generator: Any, key: Any) -> Any:
        noise = jax.random.normal(key, (batch, pair[0][0]))
        return jax.nn.sigmoid(_forward(generator, noise, leaky))

    def d_loss(discriminator: Any, both: Any) -> Any:
        logits = _forward(discriminator, both, leaky)
        return jax.nn.softplus(-logits[:batch]).mean() + jax.nn.softplus(logits[batch:]).mean()

    def g_loss(generator: Any, discriminator: Any, key: Any) -> Any:
        return jax.nn.softplus(-_forward(discriminator, fakes(generator, key), leaky)).mean()

    def adam(state: Any, count: Any, loss: Callable, *args: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state[0], *args)
        first = jax.tree.map(lambda m, g: 0.5 * m + 0.5 * g, state[1], grads)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, state[2], grads)
        rate = 2e-4 * jnp.sqrt(1 - 0.999**count) / (1 - 0.5**count)
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-7), state[0], first, second
        )
        return (weights, first, second), value

    def step(state: Any, real: Any) -> Any:
        g, d, count = state
        keys = jax.random.split(jax.random.key(count))
        d, first = adam(d, count, d_loss, jnp.concatenate([real, fakes(g[0], keys[0])]))
        g, second = adam(g, count, g_loss, d[0], keys[1])
        return (g, d, count + 1), first + second

    each = [_weights(widths, seed) for seed, widths in enumerate(pair)]
    states = [(w, *(jax.tree.map(np.zeros_like, w) for _ in range(2))) for w in each]
    _run(clock, step, (*states, np.int32(1)), real, batch)


def _weights(widths: Widths, seed: int) -> list[Any]:
    random = np.random.default_rng(seed)
    return [
        (np.float32(random.uniform(-1, 1, (a, b)) * (6 / (a + b)) ** 0.5), np.zeros(b, "float32"))
        for a, b in itertools.pairwise(widths)
    ]


def _forward(weights: Any, x: Any, activation: Callable) -> Any:
    for kernel, bias in weights[:-1]:
        x = activation(x @ kernel + bias)
    return x @ weights[-1][0] + weights[-1][1]


def _run(clock: Clock, step: Callable, state: Any, data: Any, batch: int) -> None:
    import jax

    def epoch(state: Any, data: Any, order: Any) -> Any:
        def body(state: Any, rows: Any) -> Any:
            return step(state, jax.tree.map(lambda array: array[rows], data))

        state, losses = jax.lax.scan(body, state, order)
        return state, losses.mean()

    compiled, random = jax.jit(epoch, donate_argnums=0), np.random.default_rng(0)
    state, data = jax.device_put((state, data))
    count = len(jax.tree.leaves(data)[0])
    while True:
        clock.tick()
        state, loss = compiled(state, data, random.permutation(count).reshape(-1, batch))
        float(loss)
