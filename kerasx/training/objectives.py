"""From what `compute_objectives` returns to one loss for each network."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from keras import ops

from kerasx._util._types import Nested, Tensor
from kerasx.training.calls import wide_dtype
from kerasx.training.step import Step, mean_of


class Outcome(NamedTuple):
    """The scalars of one pass.

    Attributes:
        losses: The whole loss of each network, by its name.
        terms: The named terms of the objectives, by their names in the logs.
        values: What was given to `step.log`.
    """

    losses: dict[str, Tensor]
    terms: dict[str, Tensor]
    values: dict[str, Tensor]


def compute(batch: Nested, step: Step) -> Outcome:
    """Runs the pass of `step`."""
    with step._calls.watching():
        objectives = step._trainer.compute_objectives(batch, step)
    _check(objectives, step)
    outcome = Outcome({}, {}, {n: v for n, v in step._values.items() if n not in step._skipped})
    taken = {f"{name}_loss" for name in step._networks}
    for name in filter(objectives.__contains__, step._needed):
        parts = _regularizers(name, step)
        if not isinstance(objective := objectives[name], Mapping):
            parts.append(mean_of(f"The objective {name!r}", objective))
        else:
            for term, value in objective.items():
                parts.append(mean_of(f"The term {term!r} of the objective {name!r}", value))
                outcome.terms[_claim(f"{name}_{term}", taken)] = ops.stop_gradient(parts[-1])
        outcome.losses[name] = sum(parts[1:], parts[0]) if parts else ops.zeros((), wide_dtype())
    for name in step._values:
        _claim(name, taken)
    return outcome


def _check(objectives: Any, step: Step) -> None:
    known = ", ".join(step._networks)
    if not isinstance(objectives, Mapping):
        raise ValueError(
            "`compute_objectives` must return a dict from the networks' names "
            f"({known}) to their objectives. Received: {objectives!r:.200}"
        )
    for name in objectives:
        if name not in step._networks:
            raise ValueError(
                f"`compute_objectives` returned an objective for {name!r}, but there is no such "
                f"network. The networks are: {known}."
            )
    for name in step.learning:
        if name not in objectives:
            raise ValueError(
                f"`compute_objectives` returned no objective for {name!r}, which the plan trains "
                f"in this pass. It returned: {', '.join(objectives) or 'none'}."
            )


def _regularizers(name: str, step: Step) -> list[Tensor]:
    """A network's weight penalties, and the `add_loss` of its layers or of those in no network."""
    networks = step._networks
    found = [
        ops.sum(ops.cast(weight.regularizer(weight), wide_dtype()))
        for weight in networks.trainable_weights(name)
        if weight.regularizer is not None
    ]
    if step._calls.added:
        others = set(map(id, networks.layers(*networks))) - set(map(id, networks.layers(name)))
        found += [loss for layer, loss in step._calls.added if id(layer) not in others]
    return found


def _claim(name: str, taken: set[str]) -> str:
    if name in taken:
        raise ValueError(f"Two values would be logged as {name!r}. Rename a term or a value.")
    taken.add(name)
    return name
