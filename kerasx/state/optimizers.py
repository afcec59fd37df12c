"""The state of all the optimizers that a model holds."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from kerasx._keras import functions
from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables, _walk
from kerasx.backends import backend
from kerasx.schedules import reduced
from kerasx.state import held


def by_path(model: keras.Model) -> dict[str, keras.Optimizer]:
    return _optimizers.optimizers_of(model, deep=False) | further(model)


def further(model: keras.Model) -> dict[str, keras.Optimizer]:
    """The optimizers held deeper than the model's attributes, if it is of a user's class."""
    return held.find(model).optimizers if _walk.is_users(model) else {}


def unsteered(model: keras.Model) -> list[keras.Optimizer]:
    """The optimizers that the model holds, but on which callbacks do not act."""
    return _variables.without(further(model).values(), _optimizers.all_optimizers(model))


def by_key(model: keras.Model) -> dict[str, keras.Optimizer]:
    """All optimizers and wrappers, by keys that stay the same if a wrapper is added or removed."""
    found: dict[str, keras.Optimizer] = {}

    def add(part: keras.Optimizer, path: str) -> None:
        key = path if _optimizers.is_leaf(part) else f"{path}:{type(part).__name__}"
        while key in found:
            key += "'"
        found[key] = part
        if hasattr(part, "inner_optimizer"):
            add(part.inner_optimizer, path)
        for index, inner in enumerate(getattr(part, "optimizers", ())):
            is_named = isinstance(part, _optimizers.OptimizerGroup)
            add(inner, f"{path}/{part.names[index] if is_named else index}")

    for path, root in by_path(model).items():
        add(root, path)
    return found


def build(model: keras.Model, name: str, optimizer: keras.Optimizer, places: Any) -> None:
    """Builds an optimizer for the weights at `places`, which are None if they are not known."""
    if places is None:
        raise ValueError(
            f"Resume cannot restore the optimizer `{name}` until it is built. Call its "
            "`build(variables)` before `fit`."
        )
    with backend.scope(model):
        optimizer.build([model.weights[place] for place in places])


def initial_values(model: keras.Model, optimizer: keras.Optimizer) -> list[Any]:
    """What its variables would hold if it were built now."""
    with backend.scope(model):
        blank = private.clone(optimizer, same_variables=True)
        blank.build(private.trained_variables(optimizer))
    return list(_variables.detached(blank.variables))


def set_reductions(model: keras.Model, factors: list[float]) -> None:
    for optimizer, factor in zip(_optimizers.all_optimizers(model), factors, strict=False):
        set_reduction(optimizer, factor)


def set_reduction(optimizer: keras.Optimizer, factor: float) -> None:
    """Has no effect on a float rate, whose variable holds its reductions."""
    source = private.schedule_of(optimizer)
    if not isinstance(source, keras.Variable) and factor != reduced.factor_of(source):
        optimizer.learning_rate = reduced.with_factor(source, factor)


def get_first_steps(model: keras.Model) -> list[list[tuple[int, int]]]:
    return [sorted(private.first_steps(o).items()) for o in _optimizers.all_optimizers(model)]


def set_first_steps(model: keras.Model, steps: list[list[tuple[int, int]]]) -> None:
    for optimizer, pairs in zip(_optimizers.all_optimizers(model), steps, strict=False):
        if dict(pairs) != private.first_steps(optimizer):
            private.set_first_steps(optimizer, dict(pairs))
            functions.set_train_function(model, None)


@contextlib.contextmanager
def preserved(model: keras.Model) -> Iterator[None]:
    """Restores the optimizers on leaving. One that was built inside gets its initial state."""
    optimizers = list(by_path(model).values())
    unbuilt = [optimizer for optimizer in optimizers if not optimizer.built]
    variables = [variable for optimizer in optimizers for variable in optimizer.variables]
    values = _variables.detached(variables)
    try:
        yield
    finally:
        for optimizer in (optimizer for optimizer in unbuilt if optimizer.built):
            _variables.assign(optimizer.variables, initial_values(model, optimizer))
        _variables.assign(variables, values)


def follow_rewind(model: keras.Model) -> None:
    """After a rewind, resets optimizer state that derives from the weights or is not finite."""
    for part in _optimizers.all_optimizers(model):
        if isinstance(part, _optimizers.FollowsWeights) and part.built:
            part._restart()
        if _optimizers.is_leaf(part):
            for weight, average in private.moving_averages(part):
                average.assign(keras.ops.copy(weight.value))
            _variables.zero(slot for slot in part.variables if not _variables.is_finite(slot))
