"""What every optimizer wrapper shares."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._config import Configurable
from kerasx._util._patching import patched
from kerasx._util._types import Context, Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers.forwarding import Forwarding
from kerasx.state.slots import HoldsSlots


class Wrapper(HoldsSlots, Configurable, Forwarding):
    """Leaves the update to `inner_optimizer`, and acts on the weights before and after it."""

    def __init__(self, optimizer: Any, name: str | None) -> None:
        super().__init__(learning_rate=0.0, name=name)
        self.inner_optimizer = _optimizers.make_optimizer("optimizer", optimizer)
        self._forward_hyperparameters()

    @property
    def optimizer(self) -> keras.Optimizer:
        return self.inner_optimizer

    def build(self, variables: Variables) -> None:
        if not self.built:
            variables = list(variables)
            if not self.inner_optimizer.built:
                self.inner_optimizer.build(variables)
            self._index = {id(variable): index for index, variable in enumerate(variables)}
            self._build(variables)
            with patched(self, use_ema=False, gradient_accumulation_steps=None):
                super().build(variables)

    def apply(self, grads: Sequence[Tensor], trainable_variables: Variables | None = None) -> None:
        variables = list(trainable_variables or private.trained_variables(self))
        with backend.outside_step():
            self.build(variables)
        with self._updating(variables):
            backend.apply(self.inner_optimizer, grads, variables)

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *self._extra_slots().values(), *self.inner_optimizer.variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        _variables.assign(self.variables, weights)

    @property
    def iterations(self) -> Tensor:
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Tensor:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    def __setattr__(self, name: str, value: Any) -> None:
        # An optimizer around this one sets this on taking over the scaling, as the one that
        # `compile` adds for mixed_float16 does. A scaler inside would unscale a second time.
        if name == "loss_scale_factor" and hasattr(self, "inner_optimizer"):
            if isinstance(self.inner_optimizer, keras.optimizers.LossScaleOptimizer):
                self.inner_optimizer = self.inner_optimizer.inner_optimizer
            self.inner_optimizer.loss_scale_factor = value
        super().__setattr__(name, value)

    def scale_loss(self, loss: Any) -> Tensor:
        return self.inner_optimizer.scale_loss(loss)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        for leaf in self._leaves():
            leaf.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Variables) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def _build(self, variables: Variables) -> None:
        """Makes the wrapper's own variables."""

    def _updating(self, variables: Variables) -> Context:
        """A context around the inner optimizer's update."""
        raise NotImplementedError
