"""Schedules that repeat."""

from collections.abc import Callable

from keras import ops

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor
from kerasx.schedules import _pieces, _steps
from kerasx.schedules.base import Schedule, as_float
from kerasx.schedules.custom import call_function, check_function


@register
class CosineAnnealingLR(Schedule):
    """Falls along half a cosine. Past `T_max` the cosine goes on, so the rate rises again.

    `rate = eta_min + (learning_rate - eta_min) * (1 + cos(pi * step / T_max)) / 2`

    Args:
        learning_rate: The rate at step 0.
        T_max: The step at which the rate reaches `eta_min`.
        eta_min: The lowest rate.
    """

    def __init__(self, learning_rate: float, T_max: int, eta_min: float = 0.0) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.T_max = _checks.integer("T_max", T_max, at_least=1)
        self.eta_min = _checks.number("eta_min", eta_min, at_least=0, at_most=self.learning_rate)

    def call(self, step: Tensor) -> Tensor:
        place = step % self.T_max
        from_trough = ops.where(step // self.T_max % 2 > 0, place, self.T_max - place)
        height = _pieces.half_cosine(as_float(from_trough) / self.T_max)
        return self.eta_min + (self.learning_rate - self.eta_min) * height


@register
class CosineWarmRestartsLR(Schedule):
    """SGDR: falls along half a cosine, jumps back up, and does so again.

    `t` steps into a period of `T` steps,
    `rate = eta_min + (learning_rate - eta_min) * (1 + cos(pi * t / T)) / 2`.

    Args:
        learning_rate: The rate at the start of each period.
        T_0: The length of the first period.
        T_mult: The integer by which each period is longer than the one before.
        eta_min: The rate that each period heads for.
    """

    def __init__(
        self, learning_rate: float, T_0: int, T_mult: int = 1, eta_min: float = 0.0
    ) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.T_0 = _checks.integer("T_0", T_0, at_least=1)
        self.T_mult = _checks.integer("T_mult", T_mult, at_least=1)
        self.eta_min = _checks.number("eta_min", eta_min, at_least=0, at_most=self.learning_rate)

    def call(self, step: Tensor) -> Tensor:
        if self.T_mult == 1:
            left = as_float(self.T_0 - step % self.T_0) / self.T_0
        else:
            # A table, because the closed form's logarithm rounds to the wrong side of a restart.
            last = _steps.last(step)
            periods, ends = [self.T_0], [self.T_0]
            while ends[-1] <= last:
                periods.append(periods[-1] * self.T_mult)
                ends.append(ends[-1] + periods[-1])
            index = _pieces.count_reached(step, ends[:-1])
            # The final period ends beyond the step's type, so its excess is added as a float.
            reachable = _steps.like(step, [min(end, last) for end in ends])
            excess = [float(max(end - last, 0)) for end in ends]
            to_go = as_float(_steps.take(reachable, index) - step)
            to_go = to_go + ops.take(as_float(excess), index)
            left = to_go / ops.take(as_float(periods), index)
        return self.eta_min + (self.learning_rate - self.eta_min) * _pieces.half_cosine(left)


@register
class CyclicLR(Schedule):
    """Smith's cyclical rate: triangles between two bounds.

    `rate = base_learning_rate + (max_learning_rate - base_learning_rate) * triangle * scale`,
    where `triangle` goes from 0 to 1 and back in each cycle.

    Args:
        base_learning_rate: The rate at the start of each cycle.
        max_learning_rate: The peak, before scaling.
        step_size_up: The length of the rise. With 0, each cycle starts at its peak.
        step_size_down: The length of the fall; by default that of the rise. With 0, the rate
            drops at once.
        mode: `"triangular"` for a scale of 1, `"triangular2"` to halve it after each cycle, or
            `"exp_range"` for `exp_gamma ** step`.
        exp_gamma: The factor of `"exp_range"`, above 0 and at most 1.
        scale_fn: Gives the scale in place of `mode`. It is a function or formula such as
            `LambdaLR` takes.
        scale_mode: What `scale_fn` is given: `"cycle"`, the number of the cycle from 1, or
            `"iterations"`, the step.
    """

    def __init__(
        self,
        base_learning_rate: float,
        max_learning_rate: float,
        step_size_up: int,
        step_size_down: int | None = None,
        mode: str = "triangular",
        exp_gamma: float = 1.0,
        scale_fn: Callable[[Tensor], Tensor] | str | None = None,
        scale_mode: str = "cycle",
    ) -> None:
        self.base_learning_rate = _checks.number(
            "base_learning_rate", base_learning_rate, at_least=0
        )
        self.max_learning_rate = _checks.number(
            "max_learning_rate", max_learning_rate, at_least=self.base_learning_rate
        )
        self.step_size_up = _checks.integer("step_size_up", step_size_up)
        self.step_size_down = (
            None if step_size_down is None else _checks.integer("step_size_down", step_size_down)
        )
        down = self.step_size_up if self.step_size_down is None else self.step_size_down
        self._period = _checks.integer(
            "step_size_up + step_size_down", self.step_size_up + down, at_least=1
        )
        self.mode = _checks.choice("mode", mode, ("triangular", "triangular2", "exp_range"))
        self.exp_gamma = _checks.number("exp_gamma", exp_gamma, above=0, at_most=1)
        self.scale_mode = _checks.choice("scale_mode", scale_mode, ("cycle", "iterations"))
        first = 1 if self.scale_mode == "cycle" else 0
        self.scale_fn = None if scale_fn is None else check_function("scale_fn", scale_fn, first)

    def call(self, step: Tensor) -> Tensor:
        cycles, place = step // self._period, step % self._period
        up, down = self.step_size_up, self._period - self.step_size_up
        height = ops.where(
            place < up, as_float(place) / max(up, 1), as_float(self._period - place) / max(down, 1)
        )
        if self.scale_fn is not None:
            count = _steps.add(cycles, 1) if self.scale_mode == "cycle" else step
            height = height * call_function(self.scale_fn, count)
        elif self.mode == "triangular2":
            height = height * _pieces.power(0.5, cycles)
        elif self.mode == "exp_range":
            height = height * _pieces.power(self.exp_gamma, step)
        return self.base_learning_rate + (self.max_learning_rate - self.base_learning_rate) * height
