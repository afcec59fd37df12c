"""Schedules that repeat."""

from collections.abc import Callable

from keras import ops

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.schedules import _pieces, _steps
from kerasx.schedules.base import Schedule, as_float
from kerasx.schedules.custom import call_function, check_function


@register
class CosineAnnealingLR(Schedule):
    """Lowers the learning rate along half a cosine wave, over `T_max` steps.

        lr = eta_min + (learning_rate - eta_min) * (1 + cos(pi * step / T_max)) / 2

    `step` counts optimizer updates from 0. Past `T_max` the cosine continues, so **the learning
    rate rises again**. Set `T_max` to the length of the run, or use `WarmupDecay`, which holds its
    last value.

    From Loshchilov and Hutter 2017, "SGDR: Stochastic Gradient Descent with Warm Restarts".

    Args:
        learning_rate: The learning rate at step 0.
        T_max: The step at which the learning rate reaches `eta_min`, at least 1.
        eta_min: The lowest learning rate, at most `learning_rate`.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.CosineAnnealingLR(0.1, T_max=100)
        >>> [round(float(schedule(step)), 4) for step in (0, 50, 100, 200)]
        [0.1, 0.05, 0.0, 0.1]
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
    """Cosine annealing that restarts from the full learning rate after each period (SGDR).

    At `t` steps into a period of `T` steps:

        lr = eta_min + (learning_rate - eta_min) * (1 + cos(pi * t / T)) / 2

    Steps count optimizer updates from 0, so the first restart is at step `T_0`.

    From Loshchilov and Hutter 2017, "SGDR: Stochastic Gradient Descent with Warm Restarts".

    Args:
        learning_rate: The learning rate at the start of each period.
        T_0: The length of the first period in steps, at least 1.
        T_mult: Each period is this many times as long as the one before. An integer of at least 1.
        eta_min: The learning rate that each period approaches at its end, at most `learning_rate`.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        The second period runs from step 100 to step 299:

        >>> schedule = kerasx.schedules.CosineWarmRestartsLR(0.1, T_0=100, T_mult=2)
        >>> [round(float(schedule(step)), 4) for step in (0, 50, 99, 100, 200, 300)]
        [0.1, 0.05, 0.0, 0.1, 0.05, 0.1]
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
    """Moves the learning rate linearly up and down between two bounds, in repeated cycles.

        lr = base_learning_rate + (max_learning_rate - base_learning_rate) * triangle * scale

    `triangle` goes from 0 to 1 and back in each cycle, and `scale` can shrink the later cycles.
    Steps count optimizer updates from 0. `kerasx.find_learning_rate` helps to choose the bounds.

    From Smith 2017, "Cyclical Learning Rates for Training Neural Networks".

    Args:
        base_learning_rate: The lower bound, at which each cycle starts.
        max_learning_rate: The upper bound, which a cycle reaches if `scale` is 1.
        step_size_up: The length of the rise, in steps. With 0, each cycle starts at its peak.
        step_size_down: The length of the fall, in steps. By default it equals `step_size_up`. With
            0, the learning rate drops at once.
        mode: Chooses `scale`: `"triangular"` for 1, `"triangular2"` to halve it after each cycle,
            or `"exp_range"` for `exp_gamma ** step`.
        exp_gamma: The factor per step of `"exp_range"`, above 0 and at most 1.
        scale_fn: Computes `scale` in place of `mode`. It is a function of one number, written with
            arithmetic and `keras.ops`, or a formula such as `"1 / step"`. In a formula, the
            argument is named `step` under either `scale_mode`.
        scale_mode: The argument of `scale_fn`: `"cycle"` for the number of the cycle, counted from
            1, or `"iterations"` for the step.

    Raises:
        ValueError: If an argument is out of range, a cycle would have no steps, or `scale_fn`
            cannot be traced or saved.

    Examples:
        >>> schedule = kerasx.schedules.CyclicLR(0.02, 0.1, step_size_up=50, mode="triangular2")
        >>> [round(float(schedule(step)), 4) for step in (0, 50, 100, 150)]
        [0.02, 0.1, 0.02, 0.06]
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
