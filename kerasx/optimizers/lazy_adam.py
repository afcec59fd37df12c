"""Adam on the rows of an embedding that a batch has used."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._keras.rules import OwnDecay
from kerasx._types import Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers import patterns
from kerasx.optimizers.rule import Move, Numbers, Rule, Slots, check_decay, share, wide_dtype


@register
class LazyAdam(OwnDecay, Rule):
    """Adam that leaves a row of an embedding, and its moments, alone until a batch uses it.

    A row is used if its gradient is not all zero. Other variables get Keras's Adam, and so does a
    used row, at the optimizer's step `t`:

    ```
    m = beta_1 * m + (1 - beta_1) * g
    v = beta_2 * v + (1 - beta_2) * g**2
    w -= rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)
    ```

    The weights are the same on every backend. On TensorFlow the cost follows the rows used. JAX
    and torch make a gradient as large as the table, and so save little or nothing.

    Args:
        learning_rate: A number or a schedule.
        beta_1: The decay of `m`.
        beta_2: The decay of `v`.
        epsilon: Keeps the division finite.
        tables: Patterns, as `RateMultipliers` takes, for the variables that are updated by rows.
        weight_decay: Each step also takes `rate * weight_decay * w` from a weight. In a table, it
            does so only from the rows used.
        name: The optimizer's name.
        **kwargs: Those of every Keras optimizer, such as `clipnorm` and `use_ema`.
    """

    _slots = ("momentum", "velocity")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *,
        tables: Sequence[str] = ("embeddings",),
        weight_decay: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.beta_1, self.beta_2 = check_decay("beta_1", beta_1), check_decay("beta_2", beta_2)
        self.epsilon = _checks.number("epsilon", epsilon, above=0)
        self.tables = patterns.checked("tables", tables)

    def build(self, variables: Variables) -> None:
        variables = list(variables)
        patterns.warn_if_unmatched("tables", self.tables, variables)
        super().build(variables)

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        return {
            "new_1": 1 - self.beta_1,
            "new_2": 1 - self.beta_2,
            "size": ops.sqrt(share(self.beta_2, step)) / share(self.beta_1, step),
            "epsilon": self.epsilon,
        }

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        m, v = slots
        m, v = m + (grad - m) * n.new_1, v + (grad * grad - v) * n.new_2
        change = m * (n.rate * n.size) / (ops.sqrt(v) + n.epsilon)
        return change if n.decay is None else change + weight * (n.rate * n.decay), (m, v)

    def _update_one(self, grad: Tensor, variable: keras.Variable, n: Numbers) -> None:
        if not len(variable.shape) or not any(patterns.matches(k, variable) for k in self.tables):
            super()._update_one(grad, variable, n)
            return

        def moved(*rows: Tensor) -> list[Tensor]:
            grad, *before = (backend.dense(x, wide_dtype(variable)) for x in rows)
            change, slots = self._move(grad, before[0], before[1:], n)
            used = ops.any(grad != 0, tuple(range(1, len(grad.shape))), keepdims=True)
            pairs = zip((before[0] - change, *slots), before, strict=True)
            return [ops.cast(ops.where(used, new, old), variable.dtype) for new, old in pairs]

        backend.update_rows(grad, [variable, *self._slots_of(variable)], moved)
