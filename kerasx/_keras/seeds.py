"""Keras's global random state, and the default of every `seed` argument, which follows it."""

import contextlib
import random
from typing import Any

import keras

from kerasx._keras.guard import module, read
from kerasx._util import _checks

_UNSEEDED = 87654321  # What TensorFlow gives for a global seed that was never set.
_FOLLOW = "follow the global seed"
_made_up: set[int] = set()


class _NotingRandom:
    """Python's `random`, as `set_random_seed` sees it, under whichever name that was imported."""

    last_seed: int | None = None

    def seed(self, seed: int) -> None:
        random.seed(seed)
        self.last_seed = seed

    def __getattr__(self, name: str) -> Any:
        return getattr(random, name)


_random = _NotingRandom()


def global_seed_state() -> keras.Variable:
    """The state behind `keras.random` functions that are given no seed."""
    feature = "keep the global seed"
    seeds = module("keras.src.random.seed_generator", feature)
    return read(seeds, "global_seed_generator", feature)().state


def global_seed() -> int | None:
    """The number that was last given to `keras.utils.set_random_seed`, or else to TensorFlow."""
    seed: int | None = read(_utilities(), "get_random_seed", _FOLLOW)()
    seed = _random.last_seed if seed is None else seed
    lazy = read(module("keras.src.utils.module_utils", _FOLLOW), "tensorflow", _FOLLOW)
    if seed is None and (tf := read(lazy, "module", _FOLLOW)) is not None:
        seed = tf.compat.v1.get_seed(1)[0]
    return None if seed == _UNSEEDED else seed


def remember_global_seed() -> None:
    """Keras forgets its seed in `clear_session`, though the generators stay seeded."""
    with contextlib.suppress(RuntimeError):  # `global_seed` raises it, when a feature needs that.
        _random.last_seed = read(_utilities(), "get_random_seed", _FOLLOW)()
        _utilities().random = _random


def _utilities() -> Any:
    return module("keras.src.utils.rng_utils", _FOLLOW)


def tensorflow_generator() -> Any:
    """TensorFlow's global generator, or None. Its public getter would make one."""
    feature = "keep TensorFlow's global generator"
    holder = module("tensorflow.python.ops.stateful_random_ops", feature)
    return read(holder, "global_generator", feature)


def users_seed() -> int | None:
    """The seed that the script gave to `keras.utils.set_random_seed`, if it did."""
    seed = global_seed()
    return None if seed in _made_up else seed


def set_made_up_seed(seed: int) -> None:
    """Seeds Keras with a number that the next start of the script will not choose again."""
    _made_up.add(seed)
    keras.utils.set_random_seed(seed)


def default_seed() -> int:
    return (users_seed() or 0) % 2**31


def follow_global_seed(data: object) -> None:
    """Gives data the present default seed: a sweep often makes its data once, before any seed."""
    if isinstance(data, Seeded):
        data._restore_seed(default_seed())


class Seeded:
    """Has a `seed`. One that was left to the default is state, which saved files bring back."""

    seed: int
    _has_default_seed = False

    def _choose_seed(self, given: int | None, at_most: int = 2**31 - 1) -> None:
        self._has_default_seed = given is None
        seed = default_seed() if given is None else given
        self.seed = _checks.integer("seed", seed, at_most=at_most)

    def _restore_seed(self, saved: int) -> None:
        if self._has_default_seed and saved != self.seed:
            self.seed = saved
            self._follow_seed()

    def _follow_seed(self) -> None:
        """Remakes whatever was made from the former seed."""
