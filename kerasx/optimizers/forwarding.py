"""Forwards hyperparameters from an optimizer that holds others to the ones inside."""

import functools
import inspect
from collections.abc import Collection, Hashable, Iterator
from typing import Any, cast

import keras

from kerasx._util import _optimizers

_OWN = ("name", "built", "loss_scale_factor")


class Forwarding(keras.Optimizer):
    """Reads a hyperparameter from the first optimizer inside that has it, and sets it on all."""

    def _forward_hyperparameters(self) -> None:
        """Drops the defaults that Keras has given this one. Call it once the others are inside."""
        for name in [n for n in vars(self) if n in vars(self._leaves()[0]) and _is_theirs(n)]:
            object.__delattr__(self, name)

    def _leaves(self) -> list[keras.Optimizer]:
        return list(_optimizers.leaves(self).values())

    def _holders(self, name: str) -> list[keras.Optimizer]:
        ready = vars(self).keys() & {"inner_optimizer", "optimizers"}
        if (
            not ready
            or name in vars(self)
            or name in _arguments(cast(Hashable, type(self)))
            or not _is_theirs(name)
        ):
            return []
        return list(_outermost_with(name, _inside(self)))

    def __getattr__(self, name: str) -> Any:
        for holder in self._holders(name):
            return getattr(holder, name)
        return object.__getattribute__(self, name)  # Raises, with a property's own message.

    def __setattr__(self, name: str, value: Any) -> None:
        for holder in (holders := self._holders(name)):
            setattr(holder, name, value)
        if not holders:
            super().__setattr__(name, value)


def _inside(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    inner = [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    return list(getattr(optimizer, "optimizers", inner))


def _outermost_with(name: str, optimizers: list[keras.Optimizer]) -> Iterator[keras.Optimizer]:
    """Those that use the hyperparameter `name`, or else those inside them that do."""
    for part in optimizers:
        if _optimizers.is_leaf(part):
            yield from [part] if name in vars(part) else []
        elif name in _arguments(cast(Hashable, type(part))) and hasattr(part, name):
            yield part
        else:
            yield from _outermost_with(name, _inside(part))


@functools.cache
def _arguments(cls: Any) -> Collection[str]:
    """The wrapper's own arguments, which are not forwarded: SAM and RMSprop both have a `rho`."""
    ours = [base for base in cls.__mro__ if base not in Forwarding.__mro__]
    return {name for base in ours for name in inspect.signature(base.__init__).parameters}


def _is_theirs(name: str) -> bool:
    return name[0] != "_" and name not in (*_OWN, "inner_optimizer", "optimizers")
