"""Prodigy (Mishchenko and Defazio 2024)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasx._keras.rules import OwnDecay, OwnRates
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._types import Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers.rule import (
    Numbers,
    Rule,
    bias_correction,
    check_decay,
    in_dtype,
    scalar_dtype,
    toward,
    toward_square,
    wide_dtype,
)

# For each half type, the binary digits after its point, and the least exponent that is used.
_PRECISION = {"bfloat16": (7, -100.0), "float16": (10, -14.0)}


@register
class Prodigy(OwnDecay, OwnRates, _optimizers.FollowsWeights, Rule):
    """Adam that finds its own learning rate `d`, from an estimate of the distance to the solution.

    Use it when you cannot afford to tune a learning rate. Its state is four copies of the weights.
    Its first steps are too small to change a bfloat16 or float16 weight, so for those the state is
    float32, with a fifth copy that gathers what the weight cannot hold yet. Under `RateMultipliers`
    a weight counts toward `d` by its multiplier.

    From Mishchenko and Defazio 2024, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner",
    with the defaults of the authors' package. For weights `w` with gradient `g` and initial values
    `w0`, and with sums over all variables:

    ```
    m = beta_1 * m + (1 - beta_1) * d * g
    v = beta_2 * v + (1 - beta_2) * (d * g)**2
    r = beta_3 * r + d / d0 * d * learning_rate * sum(g * (w0 - w))
    s = beta_3 * s + d / d0 * d * learning_rate * g
    new_d = max(d, d_coef * r / sum(|s|))
    w -= d * learning_rate * (m / (sqrt(v) + new_d * epsilon) + weight_decay * w)
    ```

    Args:
        learning_rate: A factor on `d`. Leave it at 1, or give a schedule whose peak is 1. While it
            is 0, neither the weights nor the estimates change.
        beta_1: The decay rate of `m`, the moving average of the gradient. In [0, 1).
        beta_2: The decay rate of `v`, the moving average of the squared gradient. In [0, 1).
        epsilon: A small positive number that prevents division by zero.
        beta_3: The decay rate of `r` and `s`, from which `d` is estimated. In [0, 1). By default
            it is `sqrt(beta_2)`.
        d0: The initial value of `d`. It must be positive, and should be small: `d` never falls.
        d_coef: A positive factor on the estimate of `d`. Change this for larger or smaller steps.
        growth_rate: The largest factor by which `d` may grow in one step after its first rise. It
            must be at least 1. By default there is no limit.
        use_bias_correction: Whether to correct the bias of `m` and `v`, as Adam does.
        safeguard_warmup: Whether to leave `learning_rate` out of `s`, so that a warm-up does not
            inflate `d`.
        weight_decay: If set, each step also subtracts `d * learning_rate * weight_decay * w` from
            each weight.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Attributes:
        d: A variable that holds the learning rate found so far. It exists once the optimizer is
            built.

    Raises:
        ValueError: If an argument is outside its range.

    Examples:
        While the gradient keeps its direction, `d` rises quickly from 1e-6.

        >>> weight = keras.Variable(0.0)
        >>> optimizer = kerasx.optimizers.Prodigy()
        >>> for _ in range(10):
        ...     optimizer.apply([keras.ops.convert_to_tensor(1.0)], [weight])
        >>> print(f"{float(optimizer.d.numpy()):.0e}")
        4e-03
    """

    _slots = ("momentum", "velocity", "gradient_sum", "start")

    def __init__(
        self,
        learning_rate: Any = 1.0,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        beta_3: float | None = None,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float | None = None,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        weight_decay: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.beta_1, self.beta_2 = check_decay("beta_1", beta_1), check_decay("beta_2", beta_2)
        self.beta_3 = None if beta_3 is None else check_decay("beta_3", beta_3)
        self.epsilon = _checks.number("epsilon", epsilon, above=0)
        self.d0 = _checks.number("d0", d0, above=0)
        self.d_coef = _checks.number("d_coef", d_coef, above=0)
        self.growth_rate = (
            None if growth_rate is None else _checks.number("growth_rate", growth_rate, at_least=1)
        )
        self.use_bias_correction = _checks.boolean("use_bias_correction", use_bias_correction)
        self.safeguard_warmup = _checks.boolean("safeguard_warmup", safeguard_warmup)

    def build(self, variables: Variables) -> None:
        if not self.built:
            variables = list(variables)
            super().build(variables)
            starts = {"d": self.d0, "d_max": self.d0, "progress": 0.0, "moves": 0.0}
            self.d, self._d_max, self._progress, self._moves = (
                self.add_variable((), keras.initializers.Constant(x), scalar_dtype(), name=name)
                for name, x in starts.items()
            )
            self._remainders = [
                self.add_variable(v.shape, dtype="float32", name="remainder")
                if _is_half(v)
                else None
                for v in variables
            ]

    def _later_variables(self) -> list[keras.Variable]:
        return [remainder for remainder in self._remainders if remainder is not None]

    def _restart(self, only: Variables | None = None) -> None:
        _variables.zero(self._later_variables())

    def _make_slots(self, variable: keras.Variable) -> list[keras.Variable]:
        if _is_half(variable):
            slots = [
                self.add_variable(variable.shape, dtype="float32", name=n) for n in self._slots
            ]
        else:
            slots = super()._make_slots(variable)
        return [*slots, self.add_variable((), dtype="float32", name="begun")]

    def _update(self, grads: Sequence[Tensor], variables: Variables, rate: Tensor) -> None:
        self._note_starts(variables)
        rate, d = backend.dense(rate, scalar_dtype()), backend.read(self.d)
        on, size = ops.cast(rate > 0, d.dtype), d * rate
        if self.use_bias_correction:
            step = backend.read(self._moves) + 1
            size = (
                size
                * ops.sqrt(bias_correction(self.beta_2, step))
                / bias_correction(self.beta_1, step)
            )
        new_3 = on * (1 - (self.beta_2**0.5 if self.beta_3 is None else self.beta_3))
        given = {
            "d": d,
            "new_1": on * (1 - self.beta_1),
            "new_2": on * (1 - self.beta_2),
            "beta_3": 1 - new_3,
            "weight": d / self.d0 * (on * d if self.safeguard_warmup else size),
        }
        by_dtype = {t: Numbers(**in_dtype(given, t)) for t in set(map(wide_dtype, variables))}
        pairs = zip(grads, variables, strict=True)
        found = [self._gather(g, v, by_dtype[wide_dtype(v)]) for g, v in pairs]
        progress, length = (sum(ops.cast(x[i], d.dtype) for x in found) for i in range(2))
        progress = (1 - new_3) * backend.read(self._progress) + d / self.d0 * size * progress
        new_d = self._estimate(d, progress, length, (rate > 0) & (length > 0))
        given = {"size": size, "floor": new_d * self.epsilon}
        by_dtype = {t: Numbers(**in_dtype(given, t)) for t in by_dtype}
        for variable, (_, _, m, v) in zip(variables, found, strict=True):
            n = by_dtype[wide_dtype(variable)]
            change = ops.sqrt(v)
            change += n.floor
            change = m / change
            if (decay := self._decay(variable)) is not None:
                change += backend.dense(variable, wide_dtype(variable)) * decay
            factor = self._rate_factors.get(id(variable), 1.0)
            change *= n.size if factor == 1 else n.size * factor
            self._subtract(variable, change)

    def _subtract(self, variable: keras.Variable, change: Tensor) -> None:
        if (remainder := self._remainder_of(variable)) is None:
            self.assign_sub(variable, change)
            return
        before, wanted = backend.dense(variable, "float32"), backend.read(remainder) - change
        after = _rounded(before + wanted, variable.dtype)
        self.assign(remainder, wanted - (after - before))
        self.assign(variable, ops.cast(after, variable.dtype))

    def _remainder_of(self, variable: keras.Variable) -> keras.Variable | None:
        return self._remainders[self._place_of(variable)]

    def _note_starts(self, variables: Variables) -> None:
        """Records `w0` at a variable's first update, since it may be loaded after `build`."""
        starts, flags = ([self._slots_of(v)[i] for v in variables] for i in (-2, -1))
        if all(isinstance(known, float) and known for known in map(backend.read_count, flags)):
            return

        def noted() -> list[Tensor]:
            triples = zip(flags, starts, variables, strict=True)
            values = [
                ops.where(f.value > 0, w0.value, backend.dense(w, w0.dtype)) for f, w0, w in triples
            ]
            return [*values, *(ops.ones((), "float32") for _ in flags)]

        is_due = ops.min(ops.stack([flag.value for flag in flags])) < 1
        backend.assign_if(is_due, [*starts, *flags], noted)

    def _gather(self, grad: Tensor, variable: keras.Variable, n: Numbers) -> tuple[Tensor, ...]:
        """Updates a variable's slots. Returns its terms of the two sums, and its moments."""
        slots, dtype = self._slots_of(variable)[:-1], wide_dtype(variable)
        grad, weight, m, v, s, start = (backend.dense(x, dtype) for x in (grad, variable, *slots))
        scaled = grad * n.d
        m, v = toward(m, scaled, n.new_1), toward_square(v, scaled, n.new_2)
        del scaled  # Its memory then serves the next tensor.
        factor, moved = self._rate_factors.get(id(variable), 1.0), start - weight
        # A multiplier is a part of the learning rate, which `safeguard_warmup` leaves out of `s`.
        share = float(factor > 0) if self.safeguard_warmup else factor
        s *= n.beta_3
        s += grad * (n.weight if share == 1 else n.weight * share)
        if (remainder := self._remainder_of(variable)) is not None:
            moved -= backend.read(remainder)
        moved *= grad
        for slot, value in zip(slots, (m, v, s), strict=False):
            self.assign(slot, value)
        return ops.sum(moved) * factor, ops.sum(abs(s)), m, v

    def _estimate(self, d: Tensor, progress: Tensor, length: Tensor, is_known: Tensor) -> Tensor:
        guess = ops.where(is_known, progress / length * self.d_coef, 0.0)
        new_d = d_max = ops.maximum(backend.read(self._d_max), guess)
        if self.growth_rate is not None:  # The first rise has no limit.
            base = ops.where(d == ops.full((), self.d0, d.dtype), ops.maximum(d, guess), d)
            new_d = ops.where(is_known, ops.minimum(d_max, base * self.growth_rate), d)
        self._d_max.assign(d_max)
        self.d.assign(new_d)
        self._progress.assign(progress)
        self._moves.assign_add(ops.cast(is_known, self._moves.dtype))
        return new_d


def _is_half(variable: keras.Variable) -> bool:
    return keras.backend.standardize_dtype(variable.dtype) in _PRECISION


def _rounded(x: Tensor, dtype: Any) -> Tensor:
    """`x` rounded to the digits of a half type. XLA would skip a cast there and back."""
    digits, least = _PRECISION[keras.backend.standardize_dtype(dtype)]
    exponent = ops.maximum(ops.floor(ops.log2(abs(x))), least) - digits
    unit = ops.exp2(exponent)
    return ops.round(x / unit) * unit
