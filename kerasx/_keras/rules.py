"""The base of optimizers that update all their variables in one go."""

from collections.abc import Sequence

import keras

from kerasx._keras import optimizers
from kerasx._keras.guard import changed, read
from kerasx._types import Tensor, Variables


class WholeUpdate(keras.Optimizer):
    """Keras's public `update_step` gets one variable, and so cannot take a sum over all.

    Keras still unscales, accumulates and clips the gradients, and applies constraints.
    """

    # Whether the weight decay is a part of the rule, and not the one that Keras applies.
    _decays_itself = False

    def _update(self, grads: Sequence[Tensor], variables: Variables, rate: Tensor) -> None:
        raise NotImplementedError

    def _is_decayed(self, variable: keras.Variable) -> bool:
        feature = f"decay the weights in {type(self).__name__}"
        return bool(read(keras.Optimizer, "_use_weight_decay", feature)(self, variable))

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        raise changed(f"update with {type(self).__name__}", "it asks for one variable at a time")

    def _backend_update_step(
        self, grads: Sequence[Tensor], trainable_variables: Variables, learning_rate: Tensor
    ) -> None:
        whole = optimizers.summing(self)(grads, trainable_variables)
        self._update(whole, trainable_variables, learning_rate)

    def _use_weight_decay(self, variable: keras.Variable) -> bool:
        return not self._decays_itself and self._is_decayed(variable)
