"""The state of all the optimizers that a model holds."""

import contextlib
from collections.abc import Iterator

import keras

from kerasx._keras import functions
from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables, _walk
from kerasx._util._types import State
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


def get_trained(model: keras.Model) -> State:
    """The places of the weights that each optimizer was built for, if all are the model's."""
    places = {id(variable): index for index, variable in enumerate(model.weights)}
    found = {
        path: [places.get(id(variable)) for variable in private.trained_variables(optimizer)]
        for path, optimizer in by_path(model).items()
        if path and optimizer.built
    }
    return {path: None if None in indices else indices for path, indices in found.items()}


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


def build_as(model: keras.Model, trained: State | None) -> None:
    """Builds the optimizers that a `train_step` has built in the run that `trained` is from."""
    direct = _optimizers.optimizers_of(model, deep=False)
    for path, optimizer in by_path(model).items():
        if path and not optimizer.built and path in (direct if trained is None else trained):
            if trained is None or trained[path] is None:
                raise ValueError(
                    f"Resume cannot restore the optimizer `{path}` until it is built. Call its "
                    "`build(variables)` before `fit`."
                )
            with backend.scope(model):
                optimizer.build([model.weights[index] for index in trained[path]])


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
            with backend.scope(model):
                blank = private.clone(optimizer)
                blank.build(private.trained_variables(optimizer))
            _variables.assign(optimizer.variables, _variables.detached(blank.variables))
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
