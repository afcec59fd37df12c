"""Keras's global random state, and the default of every `seed` argument, which follows it."""

from typing import Any

import keras

from kerasx._keras.guard import module, read
from kerasx._util import _checks

_UNSEEDED = 87654321  # What TensorFlow gives for a global seed that was never set.
_made_up: set[int] = set()


def global_seed_state() -> keras.Variable:
    """The state behind `keras.random` functions that are given no seed."""
    feature = "keep the global seed"
    seeds = module("keras.src.random.seed_generator", feature)
    return read(seeds, "global_seed_generator", feature)().state


def global_seed() -> int | None:
    """The number that was last given to `keras.utils.set_random_seed`, if it can be told."""
    feature = "follow the global seed"
    utilities = module("keras.src.utils.rng_utils", feature)
    seed: int | None = getattr(utilities, "get_random_seed", lambda: None)()
    # Older Keras does not keep the seed, and `clear_session` forgets it. TensorFlow was given it.
    lazy = read(module("keras.src.utils.module_utils", feature), "tensorflow", feature)
    if seed is None and (tf := read(lazy, "module", feature)) is not None:
        seed = tf.compat.v1.get_seed(1)[0]
    return None if seed == _UNSEEDED else seed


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
