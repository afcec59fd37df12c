"""The base classes of optimizers that override private methods of Keras's."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import keras

from kerasx._keras import optimizers
from kerasx._keras.guard import changed
from kerasx._util._types import Tensor, Variables


class WholeUpdate(keras.Optimizer):
    """An optimizer that updates all its variables at once, in `_update`.

    Keras's public `update_step` gets one variable, and so cannot take a sum over all. Keras still
    unscales, accumulates and clips the gradients, and applies constraints.
    """

    def _update(self, grads: Sequence[Tensor], variables: Variables, rate: Tensor) -> None:
        raise NotImplementedError

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        raise changed(f"update with {type(self).__name__}", "it asks for one variable at a time")

    def _backend_update_step(
        self, grads: Sequence[Tensor], trainable_variables: Variables, learning_rate: Tensor
    ) -> None:
        whole = optimizers.summing(self)(grads, trainable_variables)
        self._update(whole, trainable_variables, learning_rate)


class OwnDecay:
    """For an optimizer whose weight decay is a part of its rule, and not the one Keras applies."""

    def _apply_weight_decay(self, variables: Variables) -> None:
        pass


class OwnRates:
    """For an optimizer whose rule must know the multiplier of each weight's learning rate."""

    _rate_factors: Mapping[int, float] = MappingProxyType({})  # By the weight's `id`.
