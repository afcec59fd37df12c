"""Which fit a file belongs to. With `Resume`, a fit is all that is trained in one folder."""

import dataclasses
import secrets
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import keras

from kerasx._util._types import State

UNSTAMPED = ""  # The token of a file without a stamp.


class Owner(NamedTuple):
    """A fit, and those of the same model before it.

    Attributes:
        token: Random, and so this fit's alone.
        earlier: The tokens of the earlier fits, oldest first.
        continued: How many of the last of those it continues, by `initial_epoch`.
        unstamped: In a run from before files were stamped, the last parts of its callbacks' paths.
    """

    token: str
    earlier: Sequence[str] = ()
    continued: int = 0
    unstamped: Sequence[str] | None = None

    def continues(self, token: str) -> bool:
        return token in (self.token, *self.earlier[len(self.earlier) - self.continued :])


@dataclasses.dataclass
class Past:
    """What this process knows of a model's fits.

    Attributes:
        owner: That of its latest fit.
        folders: The real paths of the `Resume` folders that it has run in.
        pictures: The stamps of its latest pictures, by a hash of their bytes.
    """

    owner: Owner | None = None
    folders: set[str] = dataclasses.field(default_factory=set)
    pictures: dict[str, State] = dataclasses.field(default_factory=dict)


_pasts = weakref.WeakKeyDictionary[keras.Model, Past]()


def past_of(model: keras.Model) -> Past:
    return _pasts.setdefault(model, Past())


def after(last: Owner | None, continues: bool) -> Owner:
    """The owner of a fit that no checkpoint names, given that of the model's last fit."""
    token = secrets.token_hex(8)
    if last is None:
        return Owner(token)
    continued = last.continued + 1 if continues else 0
    return Owner(token, [*last.earlier, last.token], continued, last.unstamped)
