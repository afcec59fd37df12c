"""SOAP (Vyas et al. 2024)."""

import string
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor
from kerasx.backends import backend
from kerasx.optimizers.rule import Numbers, Rule, check_decay, share, wide_dtype

# A matrix for each axis of a weight that is preconditioned.
ByAxis = Mapping[int, Tensor]
# Past it, float32 holds no bias correction, and could not count on.
_LATE = 2**23


@register
class SOAP(Rule):
    """Adam in the eigenbasis of Shampoo's preconditioner. It takes fewer steps, and dearer ones.

    From Vyas et al. 2024, "SOAP: Improving and Stabilizing Shampoo using Adam". For a matrix `w`:

    ```
    w -= rate * U @ adam(U.T @ g @ V) @ V.T
    L = beta_2 * L + (1 - beta_2) * g @ g.T
    R = beta_2 * R + (1 - beta_2) * g.T @ g
    ```

    `U` and `V` are the eigenvectors of `L` and `R`. The first step only finds them, and every
    `precondition_every` steps one round of power iteration brings them up to date. A weight with
    more axes has a basis for each, and a vector gets plain Adam.

    Beside Adam's two copies of a weight, an axis of length `n` takes `2 * n**2` floats. That is 32
    MB at the default `max_side`, and a round on it takes time in proportion to `n**3`.

    Args:
        learning_rate: A number or a schedule.
        beta_1: The decay of Adam's first moment.
        beta_2: The decay of its second moment, and of `L` and `R`.
        epsilon: Keeps the division finite.
        precondition_every: The steps between two updates of the bases.
        max_side: A longer axis, such as a vocabulary, is not rotated.
        weight_decay: Each step also takes `rate * weight_decay * w` from a weight.
        name: The optimizer's name.
        **kwargs: Those of every Keras optimizer, such as `clipnorm` and `use_ema`.
    """

    _slots = ("momentum", "velocity")

    def __init__(
        self,
        learning_rate: Any = 0.003,
        beta_1: float = 0.95,
        beta_2: float = 0.95,
        epsilon: float = 1e-8,
        *,
        precondition_every: int = 10,
        max_side: int = 2048,
        weight_decay: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.beta_1, self.beta_2 = check_decay("beta_1", beta_1), check_decay("beta_2", beta_2)
        self.epsilon = _checks.number("epsilon", epsilon, above=0)
        self.precondition_every = _checks.integer(
            "precondition_every", precondition_every, at_least=1, at_most=_LATE
        )
        self.max_side = _checks.integer("max_side", max_side, at_least=1, at_most=2**14)

    def _axes(self, variable: keras.Variable) -> list[int]:
        shape = variable.shape if len(variable.shape) > 1 else ()
        return [axis for axis, side in enumerate(shape) if 1 < side <= self.max_side]

    def _make_slots(self, variable: keras.Variable) -> list[keras.Variable]:
        # Its own count, so that a variable that is thawed has its own first step.
        count = self.add_variable((), dtype="float32", name="count")
        squares = [
            self.add_variable((variable.shape[axis],) * 2, dtype=wide_dtype(variable), name=name)
            for name in ("statistic", "basis")
            for axis in self._axes(variable)
        ]
        return [count, *super()._make_slots(variable), *squares]

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        return {"new_1": 1 - self.beta_1, "new_2": 1 - self.beta_2, "epsilon": self.epsilon}

    def _update_one(self, grad: Tensor, variable: keras.Variable, n: Numbers) -> None:
        counter, momentum, velocity, *squares = self._slots_of(variable)
        axes, dtype, count = self._axes(variable), wide_dtype(variable), backend.read(counter)
        statistics, bases = squares[: len(axes)], squares[len(axes) :]

        def now(variables: list[keras.Variable]) -> ByAxis:
            return {axis: backend.dense(x, dtype) for axis, x in zip(axes, variables, strict=True)}

        # On the first step the bases are zero, and so is the update.
        grad, basis = backend.dense(grad, dtype), now(bases)
        turned = _rotated(grad, basis) if axes else grad * ops.cast(count > 0, dtype)
        m, v = backend.dense(momentum, dtype), backend.dense(velocity, dtype)
        m, v = m + (turned - m) * n.new_1, v + (turned * turned - v) * n.new_2
        step = ops.maximum(count, 1.0)
        size = ops.cast(ops.sqrt(share(self.beta_2, step)) / share(self.beta_1, step), dtype)
        change = _rotated(m / (ops.sqrt(v) + n.epsilon), basis, back=True)
        self.assign_sub(variable, change * (n.rate * size))
        self.assign(momentum, m)
        self.assign(velocity, v)
        for statistic, (axis, old) in zip(statistics, now(statistics).items(), strict=True):
            self.assign(statistic, old + (_gram(grad, axis) - old) * n.new_2)
        every = self.precondition_every
        self.assign(counter, ops.where(count < _LATE + every, count + 1, count + 1 - every))

        def refreshed() -> list[Tensor]:
            *moments, new = _refreshed(m, v, now(statistics), basis)
            return [*(ops.cast(x, variable.dtype) for x in moments), *new.values()]

        if axes:
            is_due = (count > 0) & (count % every == 0)
            backend.assign_if(is_due, [momentum, velocity, *bases], refreshed)
            backend.assign_if(
                count == 0, bases, lambda: list(map(_eigenvectors, now(statistics).values()))
            )


def _rotated(x: Tensor, bases: ByAxis, back: bool = False) -> Tensor:
    letters = string.ascii_lowercase[: len(x.shape)]
    for axis, basis in bases.items():
        if len(letters) == 2:  # Plain products, which are faster.
            basis = _transposed(basis) if back == bool(axis) else basis
            x = x @ basis if axis else basis @ x
        else:
            own, result = letters[axis], letters.replace(letters[axis], "z")
            x = ops.einsum(f"{letters},{f'z{own}' if back else f'{own}z'}->{result}", x, basis)
    return x


def _transposed(x: Tensor) -> Tensor:
    return x.T if hasattr(x, "T") else ops.transpose(x)  # On torch, `ops` would drop float64.


def _gram(x: Tensor, axis: int) -> Tensor:
    if len(x.shape) == 2 and axis:
        return _transposed(x) @ x
    rows = ops.reshape(ops.moveaxis(x, axis, 0), (x.shape[axis], -1)) if len(x.shape) > 2 else x
    return rows @ _transposed(rows)


def _tamed(statistic: Tensor) -> Tensor:
    """With the same eigenvectors, but with none of the values on which a solver raises."""
    finite = ops.where(ops.isfinite(statistic), statistic, 0.0)
    largest = ops.max(abs(finite))
    scaled = finite / ops.where(largest > 0, largest, 1.0)
    return scaled + ops.eye(statistic.shape[0], dtype=statistic.dtype) * 1e-12


def _eigenvectors(statistic: Tensor) -> Tensor:
    return ops.flip(ops.eigh(_tamed(statistic))[1], 1)


def _refreshed(
    m: Tensor, v: Tensor, statistics: ByAxis, bases: ByAxis
) -> tuple[Tensor, Tensor, ByAxis]:
    """The moments and the bases after a round of power iteration."""
    new = {}
    for axis, basis in bases.items():
        product = _tamed(statistics[axis]) @ basis
        order = ops.argsort(-ops.sum(basis * product, 0))
        new[axis], v = ops.qr(ops.take(product, order, 1))[0], ops.take(v, order, axis)
    return _rotated(_rotated(m, bases, back=True), new), v, new
