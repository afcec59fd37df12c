"""Adam on the rows of an embedding that a batch has used."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx._keras.rules import OwnDecay
from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers import patterns
from kerasx.optimizers.rule import (
    Move,
    Numbers,
    Rule,
    Slots,
    bias_correction,
    check_decay,
    quotient,
    toward,
    toward_square,
    wide_dtype,
)


@register
class LazyAdam(OwnDecay, Rule):
    """Adam that updates only the rows of an embedding table that the batch has used.

    Use it for large embeddings on TensorFlow, where a step then costs time in proportion to the
    rows used. JAX and torch make a gradient as large as the table, and so save little or nothing.
    The resulting weights are the same on every backend.

    A row counts as used if its gradient is not all zero. An unused row keeps its weights and its
    moments. Used rows, and all other variables, get Keras's Adam. For a weight `w` with gradient
    `g`, at the optimizer's step `t` counted from 1:

    ```
    m = beta_1 * m + (1 - beta_1) * g
    v = beta_2 * v + (1 - beta_2) * g**2
    w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)
    ```

    A step passes over the whole table in these cases, also on TensorFlow:

    - The table has a regularizer, or is used as an output layer too. Every row then counts as used.
    - The optimizer clips or accumulates gradients, which makes them dense.
    - There are multipliers, a weight average or `Lookahead`.

    Args:
        learning_rate: The learning rate: a number, a schedule, or a function that returns a number.
        beta_1: The decay rate of `m`, the moving average of the gradient. In [0, 1).
        beta_2: The decay rate of `v`, the moving average of the squared gradient. In [0, 1).
        epsilon: A small positive number that prevents division by zero.
        tables: Patterns for the variables that are updated by rows. Each is a regular expression
            that matches whole parts of `variable.path`. The default finds the table of every
            `Embedding` layer. The optimizer warns if they match no trainable variable.
        weight_decay: If set, each step also subtracts `learning_rate * weight_decay * w` from each
            weight, as AdamW does. In a table, only the used rows are decayed.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Raises:
        ValueError: If an argument is outside its range, or a pattern is not a regular expression.

    Examples:
        The second step does not use row 0, which stays put. Adam's momentum would move it further.

        >>> table = keras.Variable([[0.0], [0.0]], name="embeddings")
        >>> optimizer = kerasx.optimizers.LazyAdam(learning_rate=0.1)
        >>> for gradient in [[1.0], [0.0]], [[0.0], [1.0]]:
        ...     optimizer.apply([keras.ops.convert_to_tensor(gradient)], [table])
        ...     print([round(x, 3) for x in table.numpy()[:, 0].tolist()])
        [-0.1, 0.0]
        [-0.1, -0.074]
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
            "size": ops.sqrt(bias_correction(self.beta_2, step))
            / bias_correction(self.beta_1, step),
            "epsilon": self.epsilon,
        }

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        m, v = toward(slots[0], grad, n.new_1), toward_square(slots[1], grad, n.new_2)
        change = quotient(m, n.rate * n.size, ops.sqrt(v), n.epsilon)
        return change if n.decay is None else change + weight * (n.rate * n.decay), (m, v)

    def _update_one(self, grad: Tensor, variable: keras.Variable, n: Numbers) -> None:
        if not len(variable.shape) or not any(patterns.matches(k, variable) for k in self.tables):
            super()._update_one(grad, variable, n)
            return

        def moved(*rows: Tensor) -> list[Tensor]:
            grad, *before = (backend.dense(x, wide_dtype(variable)) for x in rows)
            # On torch this overwrites the slots in `before`, but there only used rows come here.
            change, slots = self._move(grad, before[0], before[1:], n)
            used = ops.any(grad != 0, tuple(range(1, len(grad.shape))), keepdims=True)
            pairs = zip((before[0] - change, *slots), before, strict=True)
            return [ops.cast(ops.where(used, new, old), variable.dtype) for new, old in pairs]

        backend.update_rows(grad, [variable, *self._slots_of(variable)], moved)
