"""One update routine for every trainer and backend."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasx._types import Tensor, Variables
from kerasx.backends import backend


@dataclasses.dataclass
class Update:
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


def apply_updates(
    model: keras.Model,
    updates: Sequence[Update],
    forward: Callable[[], tuple[Sequence[Any], Any]],
    examples: Tensor,
) -> Any:
    """Makes all updates from one forward pass.

    Args:
        model: The trainer that owns all variables involved.
        updates: What to update.
        forward: Returns each update's loss, a mean over the examples at hand, and any tensors
            that the caller wants back.
        examples: How many examples those are.
    """

    def scaled() -> tuple[list[Any], Any]:
        losses, extra = forward()
        pairs = zip(updates, losses, strict=True)
        return [update.optimizer.scale_loss(loss) for update, loss in pairs], (losses, extra)

    grads, (losses, extra) = backend.gradients(model, scaled, [u.variables for u in updates])
    for update, own, loss in zip(updates, grads, losses, strict=True):
        update.metric.update_state(keras.ops.stop_gradient(loss), sample_weight=examples)
        apply = functools.partial(backend.apply, update.optimizer, own, update.variables)
        if update.enabled is None:
            apply()
        else:
            backend.branch(model, update.enabled, apply, lambda: None)
    return extra
