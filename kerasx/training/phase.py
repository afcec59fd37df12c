"""One update routine for every trainer and backend."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasx._types import Nested, Tensor, Variables
from kerasx.backends import backend


@dataclasses.dataclass
class Phase:
    """Variables that one optimizer moves down one loss.

    Attributes:
        variables: What is trained.
        optimizer: Their optimizer, with its own clipping, accumulation and loss scale.
        metric: Tracks the loss.
        enabled: A boolean tensor, if the update is to be made only where it is true.
    """

    variables: Variables
    optimizer: keras.Optimizer
    metric: keras.metrics.Mean
    enabled: Tensor = None


def run_phases(
    model: keras.Model,
    phases: Sequence[Phase],
    forward: Callable[[], tuple[Sequence[Any], Any]],
    examples: Tensor,
) -> Any:
    """Makes each phase's update from one forward pass.

    Args:
        model: The trainer that owns all variables involved.
        phases: What to update.
        forward: Returns each phase's loss, a mean over the examples at hand, and any tensors
            that the caller wants back.
        examples: How many examples those are.
    """

    def scaled() -> tuple[list[Any], Any]:
        losses, extra = forward()
        pairs = zip(phases, losses, strict=True)
        return [phase.optimizer.scale_loss(loss) for phase, loss in pairs], (losses, extra)

    grads, (losses, extra) = backend.gradients(model, scaled, [p.variables for p in phases])
    for phase, phase_grads, loss in zip(phases, grads, losses, strict=True):
        phase.metric.update_state(keras.ops.stop_gradient(loss), sample_weight=examples)

        def update(phase: Phase = phase, phase_grads: Nested = phase_grads) -> None:
            backend.apply(phase.optimizer, phase_grads, phase.variables)

        if phase.enabled is None:
            update()
        else:
            backend.branch(model, phase.enabled, update, lambda: None)
    return extra
