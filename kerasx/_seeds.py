"""The default of every `seed` argument: the seed that was given to Keras."""

import keras

from kerasx import _checks
from kerasx._keras.models import global_seed

_made_up: set[int] = set()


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
