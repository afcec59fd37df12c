"""How far an average is from the float64 one after very many steps.

python -m benchmarks.precision --steps=10000000
"""

import argparse

import keras
import numpy as np
from keras import ops

from kerasx._util import _variables
from kerasx.step import average

_DECAY = 1 - 1e-6
_PERIOD = 1009


def largest_error(kind: str, steps: int) -> float:
    """Over weights of about 1 that jump halfway, drift, or are noisy. On TensorFlow or JAX."""
    noise = np.random.default_rng(0).normal(size=(_PERIOD, 6)) * [0, 0, 0, 1e-5, 1e-2, 1]
    levels = 1 + np.outer(np.arange(1000) >= 500, [0.01, 1e-4, 0, 1e-3, 0.01, 0.5])
    levels[:, 2] += np.linspace(0, 0.9, 1000)
    noise, levels, each = noise.astype("float32"), levels.astype("float32"), steps // 1000

    weight = keras.Variable(np.zeros(6, "float32"))
    weighting = average.uniform if kind == "polyak" else average.exponential(_DECAY, False)
    held = average.Average([weight], weighting)
    held.active.assign(1)

    def step(index):
        level = ops.take(ops.convert_to_tensor(levels), index // each, axis=0)
        weight.assign(level + ops.take(ops.convert_to_tensor(noise), index % _PERIOD, axis=0))
        held.update()

    _loop(step, steps, [weight, *held.variables, *held.later_variables])
    total = np.zeros(6)
    for index in np.arange(steps).reshape(1000, each):
        shares = np.full(each, 1 / steps)
        if kind != "polyak":
            shares = np.where(index, 1 - _DECAY, 1) * _DECAY ** (steps - 1 - index)
        total += shares @ (levels[index // each] + noise[index % _PERIOD])
    with held.showing(True):
        return float(np.abs(_variables.to_numpy(weight) - total).max())


def _loop(step, steps, variables):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        def body(index):
            step(index)
            return [index + 1]

        tf.function(lambda: tf.while_loop(lambda i: i < steps, body, [0]), jit_compile=True)()
        return

    def pure(index, values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            step(index)
            return [variable.value for variable in variables]

    _variables.assign(variables, ops.fori_loop(0, steps, pure, [v.value for v in variables]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**7, help="A multiple of 1000.")
    for name in ("polyak", "ema"):
        print(f"{name}: {largest_error(name, parser.parse_args().steps):.1e}")
