"""What a checkpoint says of each optimizer, so that its state can be given to another."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._types import State
from kerasx.state import optimizers, slots


@dataclasses.dataclass
class Saved:
    """One optimizer or wrapper in a checkpoint, without those inside it.

    Attributes:
        kind: The name of its class.
        is_leaf: Whether it updates the weights itself.
        index: Its number in the settings, if it is in them.
        trained: The labels of the weights that it was built for, or None if it was not built.
        micro_batches: The batches in one update.
        use_ema: Its argument of that name.
        slots: By the `label` of each variable, its index in `flat`. None if they are unknown.
        rate: Its float learning rate, or None for a schedule.
        base: The float that the script gave it, if it was one and is known.
        began: How many batches it had had when the script gave it to `fit`.
        cut: The product of kerasx's reductions of a float rate, if that is known.
    """

    kind: str
    is_leaf: bool
    index: int | None
    trained: list[int | str] | None
    micro_batches: int
    use_ema: bool
    slots: dict[str, int] | None
    rate: float | None
    base: float | None = None
    began: int = 0
    cut: float | None = None


def flat(state: State) -> list[Any]:
    """The variables of all optimizers in a state, as one list."""
    more = state.get("more_optimizers", {}).values()
    return [*state["optimizers"], *(value for own in more for value in own)]


def slots_in(model: keras.Model, state: State) -> dict[str, dict[str, int]]:
    """The `slots` of each of the model's optimizers, whose variables are those in `state`."""
    indices = {id(variable): index for index, variable in enumerate(flat(state))}
    places = places_in(model)
    return {
        key: {n: indices[id(v)] for n, v in labelled(part, places).items() if id(v) in indices}
        for key, part in optimizers.by_key(model).items()
    }


def describe(model: keras.Model, own_slots: dict[str, dict[str, int]]) -> dict[str, Saved]:
    """The model's optimizers. `own_slots` is from `slots_in`."""
    numbers, places, found = numbers_in(model), places_in(model), {}
    for key, part in optimizers.by_key(model).items():
        is_leaf = _optimizers.is_leaf(part)
        found[key] = Saved(
            kind=kind_of(part),
            is_leaf=is_leaf,
            index=numbers.get(part),
            trained=trained_by(part, places) if part.built else None,
            micro_batches=(is_leaf and part.gradient_accumulation_steps) or 1,
            use_ema=is_leaf and bool(part.use_ema),
            slots=own_slots[key],
            rate=float_rate(part),
        )
    return found


def kind_of(part: keras.Optimizer) -> str:
    """The name of its class, unless Keras has another optimizer of that name."""
    return str(getattr(part, "_stored_as", type(part).__name__))


def read(state: State) -> dict[str, Saved]:
    """What a checkpoint says of its optimizers, by their keys."""
    return {key: Saved(**record) for key, record in state["slots"].items()}


def numbers_in(model: keras.Model) -> dict[keras.Optimizer, int]:
    """The number that each optimizer has in the settings."""
    return {part: index for index, part in enumerate(_optimizers.all_optimizers(model))}


def places_in(model: keras.Model) -> dict[int, int]:
    return {id(weight): place for place, weight in enumerate(model.weights)}


def trained_by(part: keras.Optimizer, places: dict[int, int]) -> list[int | str]:
    """The place of each trained weight in the model. Any other variable gets a number as text."""
    weights = private.trained_variables(part)
    others = {id(w): f"other {i}" for i, w in enumerate(w for w in weights if id(w) not in places)}
    return [places[id(w)] if id(w) in places else others[id(w)] for w in weights]


def labelled(part: keras.Optimizer, places: dict[int, int]) -> dict[str, keras.Variable]:
    """The part's own variables in Keras's order, each by its `label`."""
    owners = dict(
        zip(map(id, private.trained_variables(part)), trained_by(part, places), strict=True)
    )
    roles = {id(variable): role for role, variable in slots.by_role(part).items()}
    found = {}
    for index, variable in enumerate(slots.own_variables(part)):
        name, weight = roles.get(id(variable), (f"unknown {index}", None))
        found[label(name, owners.get(weight or 0), variable.shape)] = variable
    return found


def label(name: str, weight: int | str | None = None, shape: Sequence[int] = ()) -> str:
    """What a variable is for, the place of its weight, and its shape."""
    return f"{name}|{'' if weight is None else weight}|{','.join(map(str, shape))}"


def float_rate(part: keras.Optimizer) -> float | None:
    source = private.rate_source(part)
    is_float = _optimizers.is_leaf(part) and isinstance(source, keras.Variable)
    return _variables.to_numpy(source).item() if is_float else None
