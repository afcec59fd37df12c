"""Converts the argument names in stored configs and checkpoints to today's."""

from collections.abc import Container, Mapping

from kerasx._util._types import T

_TODAY = {
    "every": ("every_epochs",),
    "period": ("every_steps",),
    "saturate": ("end_epoch", "end_step"),
    "save_freq": ("save_every_epochs",),
    "save_path": ("filepath",),
    "start": ("start_epoch", "start_step"),
}


def converted(stored: Mapping[str, T], known: Container[str]) -> dict[str, T]:
    """Renames each key that is not in `known`, if `known` has today's name for it.

    The argument is the key's last word, as in "optimizer 0 start".
    """

    def today(key: str) -> str:
        owner, space, argument = key.rpartition(" ")
        candidates = [key, *(owner + space + name for name in _TODAY.get(argument, ()))]
        return next((candidate for candidate in candidates if candidate in known), key)

    return {today(key): value for key, value in stored.items()}
