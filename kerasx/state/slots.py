"""What each variable of an optimizer is for, and to which weight it belongs."""

from collections.abc import Iterator
from typing import Any

import keras

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables, _walk
from kerasx._util._types import Variables

# What a variable of an optimizer is for, and the `id` of the weight that it belongs to, if any.
Role = tuple[str, int | None]
ITERATION, LEARNING_RATE, ACCUMULATOR = "iteration", "learning_rate", "accumulator"


class HoldsSlots:
    """An optimizer wrapper with state for each weight."""

    def _extra_slots(self) -> dict[Role, keras.Variable]:
        """Its variables that did not come from `add_variable`."""
        return {}

    def _start_weights(self, earlier: Variables) -> None:
        """Sets up the state of weights that have joined it. `earlier` are those that it had."""


def own_variables(part: keras.Optimizer) -> list[keras.Variable]:
    """The variables of `part`, without those of the optimizers inside it."""
    inside = [v for inner in _optimizers.nested(part)[1:] for v in inner.variables]
    return _variables.without(part.variables, inside)


def by_role(part: keras.Optimizer) -> dict[Role, keras.Variable]:
    """Its own variables, as far as their roles can be told. Two weights may share a name."""
    left = {id(variable): variable for variable in own_variables(part)}
    found = {role: left.pop(id(value)) for role, value in _places(part) if id(value) in left}
    named: dict[Role, list[keras.Variable]] = {}
    for variable in left.values():
        named.setdefault((f"{variable.name} {tuple(variable.shape)}", None), []).append(variable)
    return found | {role: same[0] for role, same in named.items() if len(same) == 1}


def check(part: keras.Optimizer) -> None:
    """Raises if `by_role` leaves out a variable."""
    for variable in _variables.without(own_variables(part), by_role(part).values()):
        raise untraceable(part, variable)


def untraceable(part: keras.Optimizer, variable: keras.Variable) -> ValueError:
    return ValueError(
        f"kerasx cannot tell which weight '{variable.path}' of {type(part).__name__} belongs to. "
        "Keep each kind of slot in a list that has one entry for each weight, as Keras does."
    )


def start_weights(part: keras.Optimizer, earlier: Variables, fresh: Variables) -> None:
    """Sets the slots that derive from their weight.

    Args:
        part: An optimizer, without those inside it.
        earlier: The weights that it has trained so far.
        fresh: Its variables that have no past.
    """
    ids = set(map(id, fresh))
    for weight, average in private.moving_averages(part) if _optimizers.is_leaf(part) else ():
        if id(average) in ids:
            average.assign(keras.ops.copy(weight.value))
    if part.built and isinstance(part, HoldsSlots):
        part._start_weights(earlier)


def _places(part: keras.Optimizer) -> Iterator[tuple[Role, Any]]:
    """Each value that `part` holds, with its role: in attributes, per-weight lists and dicts."""
    weights = private.trained_variables(part)
    yield (ITERATION, None), private.batches_given(part)
    yield (LEARNING_RATE, None), private.rate_source(part)
    if _optimizers.is_leaf(part) and part.built and part.gradient_accumulation_steps:
        for weight, accumulator in zip(weights, private.accumulators(part), strict=True):
            yield (ACCUMULATOR, id(weight)), accumulator
    yield from part._extra_slots().items() if isinstance(part, HoldsSlots) else ()
    attributes = _walk.contents(part)
    single = [(name, value) for name, value in attributes if isinstance(value, keras.Variable)]
    yield from (((name, None), value) for name, value in single)
    entries: list[tuple[str, int | None, Any]]
    for name, value in attributes:
        if isinstance(value, dict):
            entries = [(f"{name} {key}", None, item) for key, item in value.items()]
        elif isinstance(value, list | tuple) and len(value) == len(weights):
            if _variables.overlap(value, (variable for _, variable in single)):
                continue  # The list of all its variables, which is as long by chance.
            entries = [(name, id(w), item) for w, item in zip(weights, value, strict=True)]
        else:
            continue
        for place, owner, item in entries:
            for index, leaf in enumerate(keras.tree.flatten(item)):
                yield (f"{place} {index}", owner), leaf
