"""Schedules that rise before they fall."""

import itertools
import math
from collections.abc import Iterable

from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx import _checks
from kerasx._config import register
from kerasx._types import Tensor
from kerasx.schedules import _pieces, _steps
from kerasx.schedules.base import Schedule, as_float, check_schedule, evaluate


@register
class LinearWarmup(Schedule):
    """Rises in a line, then hands over to a rate or to a schedule that starts from its step 0.

    `rate = start_lr + (end_lr - start_lr) * step / warmup_steps` for `step < warmup_steps`,
    and `learning_rate(step - warmup_steps)` from there on.

    Args:
        learning_rate: A number or any schedule, used after the warm-up.
        warmup_steps: The length of the warm-up; 0 for none.
        start_lr: The rate at step 0.
        end_lr: The rate that the line heads for, at least `start_lr`.
    """

    def __init__(
        self,
        learning_rate: float | LearningRateSchedule,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
    ) -> None:
        self.learning_rate = check_schedule("learning_rate", learning_rate)
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps)
        self.start_lr = _checks.number("start_lr", start_lr, at_least=0)
        self.end_lr = _checks.number("end_lr", end_lr, at_least=self.start_lr)

    def call(self, step: Tensor) -> Tensor:
        return ops.where(
            step < self.warmup_steps,
            _pieces.ramp(step, 0, self.warmup_steps, self.start_lr, self.end_lr),
            evaluate(self.learning_rate, _steps.at_least(step - self.warmup_steps, 0)),
        )

    def _parts(self, steps: int) -> Iterable[tuple[object, int]]:
        return [(self.learning_rate, steps - self.warmup_steps)]


@register
class WarmupDecay(Schedule):
    """Rises in a line from 0 over a fraction of the run, and falls to `end_lr` at its end.

    With `w = ceil(warmup * total_steps)`, `rate = learning_rate * step / w` for `step < w`. Then
    `rate = end_lr + (learning_rate - end_lr) * f(p)`, with `p = (step - w) / (total_steps - w)`.
    From step `total_steps` on it is `end_lr`.

    Args:
        learning_rate: The peak.
        warmup: The fraction of the run that is spent rising, from 0 to 1.
        decay: `"cosine"` for `f = (1 + cos(pi * p)) / 2`, or `"linear"` for `f = 1 - p`.
        total_steps: The number of updates in the run. By default the first `fit` of an optimizer
            with this schedule sets it, to the count at which that fit will end. It is then part of
            the config, and later fits go on with it.
        end_lr: The last rate, at most `learning_rate`.
    """

    _set_by_fit = False

    def __init__(
        self,
        learning_rate: float,
        warmup: float = 0.05,
        decay: str = "cosine",
        total_steps: int | None = None,
        end_lr: float = 0.0,
    ) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.warmup = _checks.number("warmup", warmup, at_least=0, at_most=1)
        self.decay = _checks.choice("decay", decay, ("cosine", "linear"))
        if total_steps is not None:
            total_steps = _checks.integer("total_steps", total_steps, at_least=1)
        self.total_steps = total_steps
        self.end_lr = _checks.number("end_lr", end_lr, at_least=0, at_most=self.learning_rate)

    def call(self, step: Tensor) -> Tensor:
        if (total := self.total_steps) is None:
            rule = (
                "given to use a WarmupDecay before `fit` has set it, which `fit` does for the "
                "learning rate of the model's optimizers"
            )
            _checks.refuse("total_steps", rule, None)
        # In floats 0.07 * 100 is a little above 7, and must not be rounded up to 8.
        peak = math.ceil(self.warmup * total * (1 - 1e-14))
        cos = self.decay == "cosine"
        falling = _pieces.ramp(step, peak, total, self.learning_rate, self.end_lr, cos)
        return ops.where(step < peak, _pieces.ramp(step, 0, peak, 0.0, self.learning_rate), falling)


@register
class NoamLR(Schedule):
    """The Transformer's schedule: a linear rise from 0, then one over the square root of the step.

    `rate = learning_rate * d_model ** -0.5 * min(step ** -0.5, step * warmup_steps ** -1.5)`

    Args:
        d_model: The width of the model.
        warmup_steps: The step of the peak. With 0 there is no rise, and step 0 has step 1's rate.
        learning_rate: A factor on the whole curve.
    """

    def __init__(self, d_model: int, warmup_steps: int, learning_rate: float = 1.0) -> None:
        self.d_model = _checks.integer("d_model", d_model, at_least=1)
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps)
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)

    def call(self, step: Tensor) -> Tensor:
        falling = ops.maximum(as_float(step), 1.0) ** -0.5
        rising = as_float(step) * self.warmup_steps**-1.5 if self.warmup_steps else falling
        return self.learning_rate * self.d_model**-0.5 * ops.minimum(falling, rising)


@register
class WarmupStableDecay(Schedule):
    """Rises in a line, stays level, falls to `end_lr` and stays there.

    With `p` the fraction of the decay that is done, the fall is
    `rate = end_lr + (learning_rate - end_lr) * f(p)`.

    Args:
        learning_rate: The level rate.
        warmup_steps: The length of the rise; may be 0.
        stable_steps: The length of the level part; may be 0.
        decay_steps: The length of the fall. With 0 there is none, and the rate stays level.
        start_lr: The rate at which the rise starts.
        end_lr: The rate at which the fall ends.
        anneal_strategy: `"linear"` for `f = 1 - p`, `"cos"` for `f = (1 + cos(pi * p)) / 2`, or
            `"sqrt"` for `f = 1 - sqrt(p)`.
    """

    def __init__(
        self,
        learning_rate: float,
        warmup_steps: int,
        stable_steps: int,
        decay_steps: int,
        start_lr: float = 0.0,
        end_lr: float = 0.0,
        anneal_strategy: str = "linear",
    ) -> None:
        self.learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps)
        self.stable_steps = _checks.integer("stable_steps", stable_steps)
        self.decay_steps = _checks.integer("decay_steps", decay_steps)
        _checks.integer(
            "warmup_steps + stable_steps + decay_steps",
            self.warmup_steps + self.stable_steps + self.decay_steps,
        )
        self.start_lr = _checks.number("start_lr", start_lr, at_least=0, at_most=self.learning_rate)
        self.end_lr = _checks.number("end_lr", end_lr, at_least=0, at_most=self.learning_rate)
        self.anneal_strategy = _checks.choice(
            "anneal_strategy", anneal_strategy, ("linear", "cos", "sqrt")
        )

    def call(self, step: Tensor) -> Tensor:
        rate = self._falling(step) if self.decay_steps else as_float(self.learning_rate)
        if not self.warmup_steps:
            return rate
        rising = _pieces.ramp(step, 0, self.warmup_steps, self.start_lr, self.learning_rate)
        return ops.where(step < self.warmup_steps, rising, rate)

    def _falling(self, step: Tensor) -> Tensor:
        start = self.warmup_steps + self.stable_steps
        done, left = _pieces.progress(step, start, start + self.decay_steps)
        if self.anneal_strategy == "cos":
            left = _pieces.half_cosine(left)
        elif self.anneal_strategy == "sqrt":
            left = left / (1 + done**0.5)  # 1 - sqrt(done), without the cancellation
        return self.end_lr + (self.learning_rate - self.end_lr) * left


@register
class OneCycleLR(Schedule):
    """Smith's one-cycle policy: up to a peak, then down to far below the start.

    The rate joins these points by half cosines or lines, and holds the last for ever:

    | step | rate |
    |---|---|
    | `0` | `max_learning_rate / divide_factor` |
    | `phase_pct * total_steps - 1` | `max_learning_rate` |
    | `2 * (phase_pct * total_steps - 1)`, with `three_phase` | as at step 0 |
    | `total_steps - 1` | `end_learning_rate` |

    Args:
        max_learning_rate: The peak.
        total_steps: The length of the cycle, at least 2.
        divide_factor: The ratio of the peak to the first rate, at least 1.
        end_learning_rate: The last rate.
        phase_pct: The fraction of the cycle spent rising, below 0.5 with `three_phase`. With 1
            there is no fall, and the rate stays at the peak.
        anneal_strategy: `"cos"` or `"linear"`.
        three_phase: Whether to come down as fast as the rate went up before the final decay.
    """

    def __init__(
        self,
        max_learning_rate: float,
        total_steps: int,
        divide_factor: float = 25.0,
        end_learning_rate: float = 0.0001,
        phase_pct: float = 0.3,
        anneal_strategy: str = "cos",
        three_phase: bool = False,
    ) -> None:
        self.max_learning_rate = _checks.number("max_learning_rate", max_learning_rate, at_least=0)
        self.total_steps = _checks.integer("total_steps", total_steps, at_least=2)
        self.divide_factor = _checks.number("divide_factor", divide_factor, at_least=1)
        self.end_learning_rate = _checks.number(
            "end_learning_rate", end_learning_rate, at_least=0, at_most=self.max_learning_rate
        )
        self.three_phase = _checks.boolean("three_phase", three_phase)
        bound = {"below": 0.5} if self.three_phase else {"at_most": 1}
        self.phase_pct = _checks.number("phase_pct", phase_pct, at_least=0, **bound)
        self.anneal_strategy = _checks.choice("anneal_strategy", anneal_strategy, ("cos", "linear"))

    def call(self, step: Tensor) -> Tensor:
        initial = self.max_learning_rate / self.divide_factor
        peak = self.phase_pct * self.total_steps - 1
        points = [(0.0, initial), (peak, self.max_learning_rate)]
        if self.three_phase:
            points.append((2 * peak, initial))
        points.append((self.total_steps - 1, self.end_learning_rate))
        rate = None
        for (start, first), (end, last) in itertools.pairwise(points):
            if end > start:  # a very short cycle has no room for its first phases
                phase = _pieces.ramp(step, start, end, first, last, self.anneal_strategy == "cos")
                rate = phase if rate is None else ops.where(step > int(start), phase, rate)
        return rate
