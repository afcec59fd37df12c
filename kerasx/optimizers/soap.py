"""SOAP (Vyas et al. 2024)."""

import string
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.backends import backend
from kerasx.optimizers.rule import Numbers, Rule, bias_correction, check_decay, wide_dtype

# A matrix for each axis of a weight that is preconditioned.
ByAxis = Mapping[int, Tensor]
# Past this count the bias correction is 1, and float32 could soon no longer add 1 to it.
_LATE = 2**23


@register
class SOAP(Rule):
    """Adam in the eigenbasis of Shampoo's preconditioner. It takes fewer but costlier steps.

    Use it when steps or passes over the data are scarcer than compute. From Vyas et al. 2024,
    "SOAP: Improving and Stabilizing Shampoo using Adam". For a matrix `w` with gradient `g`:

    ```
    w -= learning_rate * U @ adam(U.T @ g @ V) @ V.T
    L = beta_2 * L + (1 - beta_2) * g @ g.T
    R = beta_2 * R + (1 - beta_2) * g.T @ g
    ```

    The bases `U` and `V` are the eigenvectors of `L` and `R`. The first step only finds them, and
    applies no gradient. Every `precondition_every` steps, one round of power iteration brings them
    up to date. A weight with more axes has a basis for each axis, and a vector gets plain Adam.

    Besides Adam's two copies of a weight, an axis of length `n` takes `2 * n**2` floats, which is
    32 MB at the default `max_side`. Updating its basis takes time in proportion to `n**3`.

    If the first gradient has less than full rank, as it has for most matrices, rounding decides a
    part of each basis. Runs on another backend or number of replicas then train equally well, but
    reach other weights. On a torch device that lacks `eigh`, such as Apple's GPUs, the bases are
    found on the CPU.

    Args:
        learning_rate: The learning rate: a number, a schedule, or a function that returns a number.
        beta_1: The decay rate of Adam's first moment. In [0, 1).
        beta_2: The decay rate of Adam's second moment, and of `L` and `R`. In [0, 1).
        epsilon: A small positive number that prevents division by zero.
        precondition_every: The number of steps between two updates of the bases.
        max_side: The length of the longest axis that gets a basis, at most 16,384. A longer axis,
            such as a vocabulary, is not rotated.
        weight_decay: If set, each step also subtracts `learning_rate * weight_decay * w` from each
            weight, as AdamW does.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        The weights begin to move on the second step.

        >>> weight = keras.Variable(np.ones((2, 2), "float32"))
        >>> optimizer = kerasx.optimizers.SOAP(learning_rate=0.1)
        >>> for _ in range(2):
        ...     optimizer.apply([keras.ops.convert_to_tensor([[2.0, 0.0], [0.0, 1.0]])], [weight])
        ...     print(weight.numpy().astype(float).round(2).tolist())
        [[1.0, 1.0], [1.0, 1.0]]
        [[0.9, 1.0], [1.0, 0.9]]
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
        # A count for each variable, so that one that is unfrozen later has its own first step.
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
        size = ops.cast(
            ops.sqrt(bias_correction(self.beta_2, step)) / bias_correction(self.beta_1, step), dtype
        )
        change = _rotated(m / (ops.sqrt(v) + n.epsilon), basis, back=True)
        self.assign_sub(variable, change * (n.rate * size))
        self.assign(momentum, m)
        self.assign(velocity, v)
        for statistic, (axis, old) in zip(statistics, now(statistics).items(), strict=True):
            self.assign(statistic, old + (_gram(grad, axis) - old) * n.new_2)
        every, known = self.precondition_every, backend.read_count(counter)
        self.assign(counter, ops.where(count < _LATE + every, count + 1, count + 1 - every))
        if isinstance(known, float) and known < _LATE + every:
            backend.note_count(counter, known + 1)

        def refreshed() -> list[Tensor]:
            *moments, new = _refreshed(m, v, now(statistics), basis)
            return [*(ops.cast(x, variable.dtype) for x in moments), *new.values()]

        if axes:
            is_due = (known > 0) & (known % every == 0)
            backend.assign_if(is_due, [momentum, velocity, *bases], refreshed)
            backend.assign_if(
                known == 0, bases, lambda: list(map(_eigenvectors, now(statistics).values()))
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
    """A matrix with the same eigenvectors, but finite and scaled so that no solver raises."""
    finite = ops.where(ops.isfinite(statistic), statistic, 0.0)
    largest = ops.max(abs(finite))
    scaled = finite / ops.where(largest > 0, largest, 1.0)
    return scaled + ops.eye(statistic.shape[0], dtype=statistic.dtype) * 1e-12


def _eigenvectors(statistic: Tensor) -> Tensor:
    return ops.flip(backend.factorize(lambda x: ops.eigh(x)[1], _tamed(statistic)), 1)


def _refreshed(
    m: Tensor, v: Tensor, statistics: ByAxis, bases: ByAxis
) -> tuple[Tensor, Tensor, ByAxis]:
    """The moments and the bases after a round of power iteration."""
    new = {}
    for axis, basis in bases.items():
        product = _tamed(statistics[axis]) @ basis
        order = ops.argsort(-ops.sum(basis * product, 0))
        new[axis] = backend.factorize(lambda x: ops.qr(x)[0], ops.take(product, order, 1))
        v = ops.take(v, order, axis)
    return _rotated(_rotated(m, bases, back=True), new), v, new
