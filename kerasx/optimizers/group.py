"""Several optimizers as one `model.optimizer`."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._types import Tensor, Variables
from kerasx.optimizers.forwarding import Forwarding


class Group(_optimizers.OptimizerGroup, Forwarding):
    """The optimizers of a trainer, which applies each of them separately.

    Being `model.optimizer` makes Keras save their state and carry it through the step on JAX, and
    lets Keras's learning rate callbacks change all of them. `MultiOptimizer` cannot do this job,
    since it refuses to update only some of its variables.
    """

    def __init__(self, parts: Mapping[str, keras.Optimizer]) -> None:
        super().__init__(learning_rate=0.0, name="group")
        self.names = list(parts)
        self.optimizers = list(parts.values())
        self._forward_hyperparameters()

    def build(self, variables: Variables) -> None:
        self.built = True  # The trainer builds each part, for its own variables.

    def apply(self, grads: Sequence[Tensor], trainable_variables: Variables | None = None) -> None:
        raise TypeError(f"This model has several optimizers ({', '.join(self.names)}): apply one.")

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for part in self.optimizers for variable in part.variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        _variables.assign(self.variables, weights)

    def save_own_variables(self, store: Any) -> None:
        """Keras reaches the parts through `optimizers`, and each saves its own."""

    def load_own_variables(self, store: Any) -> None:
        """See `save_own_variables`."""

    @property
    def iterations(self) -> Tensor:
        return self.optimizers[0].iterations

    @property
    def learning_rate(self) -> Tensor:
        """The first part's rate. Setting it keeps the ratios between the parts."""
        return self.optimizers[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        leaves = self._leaves()
        rates = [_variables.to_numpy(leaf.learning_rate).item() for leaf in leaves]
        for leaf, rate in zip(leaves, rates, strict=True):
            leaf.learning_rate = value * (rate / rates[0] if rates[0] else 1)

    def finalize_variable_values(self, var_list: Variables) -> None:
        for part in self.optimizers:
            # The average of `use_ema` is all zeros for a network that has yet to learn.
            if part.built and _variables.to_numpy(part.iterations):
                part.finalize_variable_values(private.trained_variables(part))
