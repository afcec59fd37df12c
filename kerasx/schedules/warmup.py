"""Schedules that begin with a warm-up."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, Self

from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor
from kerasx.schedules import _pieces, _steps
from kerasx.schedules.base import Schedule, as_float, check_schedule, evaluate


@register
class LinearWarmup(Schedule):
    """Puts a linear warm-up in front of a constant learning rate or another schedule.

        lr = start_lr + (end_lr - start_lr) * step / warmup_steps  for step < warmup_steps
        lr = learning_rate(step - warmup_steps)                    afterwards

    `step` counts optimizer updates from 0. To avoid a jump when the warm-up ends, set `end_lr` to
    the first value of `learning_rate`.

    Args:
        learning_rate: The number or schedule to use after the warm-up. A schedule starts from its
            own step 0 there.
        warmup_steps: The length of the warm-up, in steps. With 0 there is none.
        start_lr: The learning rate at step 0.
        end_lr: The learning rate that the warm-up rises toward, at least `start_lr`.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> decay = kerasx.schedules.CosineAnnealingLR(0.1, T_max=1000)
        >>> schedule = kerasx.schedules.LinearWarmup(decay, 100, start_lr=0.0, end_lr=0.1)
        >>> [round(float(schedule(step)), 4) for step in (0, 50, 100, 600, 1100)]
        [0.0, 0.05, 0.1, 0.05, 0.0]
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
    """A linear warm-up from 0 and then a decay, which together last as long as the run.

    Use it when you do not want to count steps: `fit` works out `total_steps` from its data and
    epochs. With `step` counting optimizer updates from 0:

        w = ceil(warmup * total_steps)
        p = (step - w) / (total_steps - w)
        lr = learning_rate * step / w                  for step < w
        lr = end_lr + (learning_rate - end_lr) * f(p)  for w <= step < total_steps
        lr = end_lr                                    afterwards

    `fit` allows for `validation_split`, `initial_epoch`, `steps_per_epoch`, `steps_per_execution`,
    gradient accumulation and the updates that the optimizer has already made. It assumes that a
    `train_step` of your own applies each optimizer once per batch. It cannot foresee early stopping
    or updates that are skipped for overflow, so such a run ends above `end_lr`.

    Give `total_steps` yourself if the data has no length and there is no `steps_per_epoch`, if you
    call or plot the schedule before `fit`, or if you use it with `train_on_batch` or `Anneal`. A
    `fit` that goes past a given length warns, and trains at `end_lr` from there. One that would
    train at 0 throughout raises an error. The length in a loaded model counts as given.

    If `fit` has set the length:

    - When a later or resumed `fit` ends at another step, the rate goes on from where it is, and the
      rest of the curve is stretched to end with that `fit`. If the decay was over, the rate jumps
      up to where a single run of the whole length would have it.
    - Each optimizer of a trainer, GAN or ensemble counts its own updates. If optimizers share the
      schedule and their counts differ, the later ones get copies.
    - A new optimizer that reuses the schedule of an earlier run gets a copy, with the new run's
      length.
    - Inside another schedule, it covers only its own part of the run. It ends at its milestone in
      `Sequential`, counts epochs in `PerEpoch`, and allows for the offsets of `Shifted` and
      `LinearWarmup`. A schedule of your own is assumed to pass its step on unchanged.

    `find_learning_rate`, and a `fit` that fails before its first step, leave the length unset.

    Args:
        learning_rate: The peak learning rate, reached at the end of the warm-up.
        warmup: The fraction of the run that is spent warming up, from 0 to 1. With 1 there is no
            decay, and the learning rate drops to `end_lr` at `total_steps`.
        decay: `"cosine"` for `f(p) = (1 + cos(pi * p)) / 2`, or `"linear"` for `f(p) = 1 - p`.
        total_steps: The number of optimizer updates in the run. By default, the first `fit` that
            uses the schedule as a learning rate sets it to the optimizer's step count at the end
            of that `fit`. It is then saved in the config.
        end_lr: The final learning rate, at most `learning_rate`.

    Attributes:
        total_steps: The number that you gave or that `fit` set, and None until then.

    Raises:
        ValueError: If an argument is out of range. Without `total_steps`, also if the schedule is
            called before `fit`, or if `fit` cannot tell the length of its data.

    Examples:
        >>> schedule = kerasx.schedules.WarmupDecay(0.1, warmup=0.2)
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(schedule), "mse")
        >>> history = model.fit(np.ones((20, 2)), np.ones(20), batch_size=4, epochs=2, verbose=0)
        >>> schedule.total_steps
        10
        >>> [round(float(schedule(step)), 4) for step in (0, 1, 2, 6, 10)]
        [0.0, 0.05, 0.1, 0.05, 0.0]
    """

    _set_by_fit = _is_spent = False
    # Once a run has changed its length: a step, its place on the first curve, and that's length.
    _stretch: tuple[int, float, int] | None = None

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
        if self._stretch is not None:
            return self._stretched(step, total, *self._stretch)
        peak, cos = self._peak(total), self.decay == "cosine"
        falling = _pieces.ramp(step, peak, total, self.learning_rate, self.end_lr, cos)
        return ops.where(step < peak, _pieces.ramp(step, 0, peak, 0.0, self.learning_rate), falling)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, and how `fit` has stretched the curve, if it has."""
        return super().get_config() | ({"stretch": list(self._stretch)} if self._stretch else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Builds an instance from the result of `get_config`."""
        schedule = super().from_config({k: v for k, v in config.items() if k != "stretch"})
        if stretch := config.get("stretch"):
            schedule._stretch = int(stretch[0]), float(stretch[1]), int(stretch[2])
        return schedule

    def _peak(self, total: int) -> int:
        # In floats 0.07 * 100 is a little above 7, and must not be rounded up to 8.
        return math.ceil(self.warmup * total * (1 - 1e-14))

    def _end_at(self, total: int, step: int) -> None:
        """Fits what is left of the curve at `step` into the steps up to `total`.

        If nothing is left, it becomes the curve of a run that had that length from the start.
        """
        before, is_spent, self._is_spent = self.total_steps or 0, self._is_spent, False
        if total == before:
            return
        start, place, length = self._stretch or (0, 0.0, before)
        if is_spent or not 0 < step < min(before, total):
            self._stretch = None
        elif step < start:  # A rollback has gone back past the last change.
            self._stretch = step, place * step / start, length
        else:
            self._stretch = (
                step,
                place + (length - place) * (step - start) / (before - start),
                length,
            )
        self.total_steps = total

    def _stretched(self, step: Tensor, total: int, start: int, place: float, length: int) -> Tensor:
        done, left = _pieces.progress(step, start, total)
        early = place * _pieces.progress(step, 0, start)[0]
        now = ops.where(step < start, early, place + (length - place) * done)
        rest = ops.where(step < start, length - early, (length - place) * left)
        peak = self._peak(length)
        height = rest / max(length - peak, 1)
        height = _pieces.half_cosine(height) if self.decay == "cosine" else height
        falling = self.end_lr + (self.learning_rate - self.end_lr) * height
        return ops.where(now < peak, self.learning_rate * now / max(peak, 1), falling)


@register
class NoamLR(Schedule):
    """The Transformer's schedule: a linear warm-up from 0, then an inverse square root decay.

        lr = learning_rate * d_model ** -0.5 * min(step ** -0.5, step * warmup_steps ** -1.5)

    `step` counts optimizer updates from 0. The decay does not need the length of the run.

    From Vaswani et al. 2017, "Attention Is All You Need".

    Args:
        d_model: The width of the model. A wider model gets a lower learning rate.
        warmup_steps: The step at which the learning rate peaks. With 0 there is no warm-up, and
            step 0 has the learning rate of step 1.
        learning_rate: A factor on the whole curve. It is not the peak, which is
            `learning_rate / sqrt(d_model * warmup_steps)`.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.NoamLR(d_model=100, warmup_steps=400)
        >>> [round(float(schedule(step)), 4) for step in (0, 200, 400, 1600)]
        [0.0, 0.0025, 0.005, 0.0025]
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
    """A linear warm-up, a constant learning rate, and then a decay to `end_lr`, which it holds.

    Use it when you may want to extend a run: until the decay starts, the learning rate does not
    depend on the total length. Steps count optimizer updates from 0. With `p` the fraction of the
    decay that is done, the decay is:

        lr = end_lr + (learning_rate - end_lr) * f(p)

    Args:
        learning_rate: The learning rate of the constant phase.
        warmup_steps: The length of the warm-up, in steps. It may be 0.
        stable_steps: The length of the constant phase, in steps. It may be 0.
        decay_steps: The length of the decay, in steps. With 0 there is none, and the schedule stays
            at `learning_rate`.
        start_lr: The learning rate at the start of the warm-up, at most `learning_rate`.
        end_lr: The learning rate at the end of the decay, at most `learning_rate`.
        anneal_strategy: The shape of the decay: `"linear"` for `f(p) = 1 - p`, `"cos"` for
            `f(p) = (1 + cos(pi * p)) / 2`, or `"sqrt"` for `f(p) = 1 - sqrt(p)`.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.WarmupStableDecay(
        ...     0.1, warmup_steps=100, stable_steps=700, decay_steps=200
        ... )
        >>> [round(float(schedule(step)), 4) for step in (50, 100, 800, 900, 1000)]
        [0.05, 0.1, 0.1, 0.05, 0.0]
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
    """The one-cycle policy: the learning rate rises to a peak, then falls for the rest of the run.

    Use it for a run of known length with a high peak learning rate. It does not cycle the
    momentum. The schedule joins these points by half cosines or straight lines, and then holds
    the last value. Steps count optimizer updates from 0.

    | step | learning rate |
    |---|---|
    | `0` | `max_learning_rate / divide_factor` |
    | `phase_pct * total_steps - 1` | `max_learning_rate` |
    | `2 * (phase_pct * total_steps - 1)`, with `three_phase` | as at step 0 |
    | `total_steps - 1` | `end_learning_rate` |

    From Smith and Topin 2017, "Super-Convergence: Very Fast Training of Neural Networks Using
    Large Learning Rates".

    Args:
        max_learning_rate: The peak learning rate.
        total_steps: The length of the cycle in steps, at least 2.
        divide_factor: The ratio of the peak to the first learning rate, at least 1.
        end_learning_rate: The final learning rate, at most `max_learning_rate`.
        phase_pct: The fraction of the cycle that is spent rising, from 0 to 1, and below 0.5 with
            `three_phase`. With 1 there is no fall, and the learning rate stays at the peak.
        anneal_strategy: `"cos"` for half cosines, or `"linear"` for straight lines.
        three_phase: Whether the learning rate first returns to its starting value, as fast as it
            rose, before the final decay.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        >>> schedule = kerasx.schedules.OneCycleLR(0.1, total_steps=100)
        >>> [round(float(schedule(step)), 4) for step in (0, 29, 99, 500)]
        [0.004, 0.1, 0.0001, 0.0001]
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
