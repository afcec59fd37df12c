"""What callbacks need to know of a model that trains several networks by a plan."""

from collections.abc import Sequence
from typing import NamedTuple

import keras

from kerasx._util._types import Tensor, Variables


class Epochs(NamedTuple):
    """Some of the coming epochs, all of one length.

    Attributes:
        number: How many there are.
        batches: The length of each.
        odd: 1 if their indices among the coming epochs are odd, counted from 0, and else 0.
    """

    number: int
    batches: int
    odd: int


class Planned:
    """A model that need not apply each optimizer once on each batch."""

    def _batches_by_optimizer(self, coming: Sequence[Epochs]) -> dict[keras.Optimizer, int]:
        """How often each of the model's optimizers is applied in the coming batches."""
        raise NotImplementedError

    def _count_batches(self) -> Tensor:
        """How many batches the model has trained on. It stays the same throughout a step."""
        raise NotImplementedError

    def _updates_once(self) -> bool:
        """Whether no optimizer is applied twice on one batch."""
        raise NotImplementedError

    def _weights_by_optimizer(self) -> dict[keras.Optimizer, Variables]:
        """All weights of each optimizer's network, trainable or not."""
        raise NotImplementedError

    def _frozen_weights(self) -> Variables:
        """The weights of the networks that have no optimizer."""
        raise NotImplementedError

    def _models_named(self, name: str) -> Sequence[keras.Layer]:
        """What the network of that name consists of, if there is one."""
        raise NotImplementedError
