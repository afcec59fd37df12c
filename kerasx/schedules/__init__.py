"""Schedules for the learning rate, or for any other hyperparameter.

A schedule is a pure function of the step, which is the number of optimizer updates made so far.
Pass one to any Keras optimizer as its `learning_rate`. You can also call it with a step or an array
of steps. It returns float32, also under mixed precision, and prints as its constructor call, which
is a valid flag value.

A phase of length 0 is skipped, so a sweep may include 0. Only a period, such as `T_max`,
`step_size` or a whole cycle, must be at least 1.

**Very long runs**

Steps are compared as integers, so boundaries and restarts stay exact past step `2**24`, where
float32 would not. Lengths and boundaries may be up to `2**31 - 1`, and you can call a schedule with
Python or NumPy integers up to `2**62`. In training, the limit is Keras's counter
`optimizer.iterations`, which has 32 bits on JAX and torch:

- On TensorFlow there is no practical limit.
- On torch, and on JAX with `JAX_ENABLE_X64=1`, a schedule is exact until step `2**32`.
- Otherwise on JAX it is exact until step `2**31 - 1`, and then holds its value. The step that
  `Shifted` passes on, and sums of integers in a formula, stop at that limit too.

A 32-bit counter turns negative at `2**31`, which kerasx's schedules read as an overflow. To protect
one of Keras's schedules in the same way, wrap it in `Shifted(schedule, 0)`. At `2**32` the counter
is 0 again, and the schedule starts over. With `gradient_accumulation_steps` the counter counts
batches, and the step is exact only for the first `2**31` of them.
"""

from kerasx.schedules.base import Schedule
from kerasx.schedules.combinators import PerEpoch, Product, Sequential, Shifted
from kerasx.schedules.custom import LambdaLR
from kerasx.schedules.decay import (
    ExponentialLR,
    InverseTimeLR,
    LinearLR,
    NaturalExpLR,
    PolynomialLR,
)
from kerasx.schedules.periodic import CosineAnnealingLR, CosineWarmRestartsLR, CyclicLR
from kerasx.schedules.stairs import MultiStepLR, PiecewiseLR, StepLR
from kerasx.schedules.warmup import LinearWarmup, NoamLR, OneCycleLR, WarmupDecay, WarmupStableDecay

__all__ = [
    "CosineAnnealingLR",
    "CosineWarmRestartsLR",
    "CyclicLR",
    "ExponentialLR",
    "InverseTimeLR",
    "LambdaLR",
    "LinearLR",
    "LinearWarmup",
    "MultiStepLR",
    "NaturalExpLR",
    "NoamLR",
    "OneCycleLR",
    "PerEpoch",
    "PiecewiseLR",
    "PolynomialLR",
    "Product",
    "Schedule",
    "Sequential",
    "Shifted",
    "StepLR",
    "WarmupDecay",
    "WarmupStableDecay",
]
