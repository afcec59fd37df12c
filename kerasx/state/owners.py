"""Which run, and which of its fits, a file belongs to.

A run is all the training of one model: over several fits, and with `Resume` over several processes.
A fit that continues the last one with `initial_epoch` counts as the same fit.
"""

import dataclasses
import secrets
import weakref
from typing import NamedTuple

import keras

from kerasx._types import State


class Owner(NamedTuple):
    """Random tokens. All are empty in a run that began before files were stamped.

    Attributes:
        run: Stays the same in all fits of a model.
        fit: Stays the same in a fit that continues the last one.
        call: New in each call of `fit`, and so with `Resume` the same only in one folder.
    """

    run: str
    fit: str
    call: str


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
    return Owner(last.run if last else token, last.fit if last and continues else token, token)
