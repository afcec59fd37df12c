"""Rebuilding an optimizer for other variables, while keeping the state that it has.

The optimizer objects stay the same, so whatever refers to them stays valid: the user's references,
the compile config that is saved with the model, and the callbacks' learning rate reductions.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import keras

from kerasx._keras import optimizers as private
from kerasx._util import _checks, _optimizers, _variables, _walk
from kerasx._util._types import Variables
from kerasx.backends import backend
from kerasx.optimizers.wrapper import Wrapper

# What a variable of an optimizer is for, and the `id` of the weight that it belongs to, if any.
Role = tuple[Hashable, int | None]


def check(optimizer: keras.Optimizer) -> None:
    """Raises now what `rebuild` would raise later."""
    for part in _optimizers.nested(optimizer):
        _blank(part)
        _by_role(part)


def rebuild(optimizer: keras.Optimizer, variables: Variables, own_steps: bool) -> None:
    """Leaves `optimizer` as if it had been built for `variables` from the start.

    A new variable gets the slots of one that has never been updated, and with `own_steps` its step
    count too. Call it in the model's scope.
    """
    parts = _optimizers.nested(optimizer)
    before = [(private.trained_variables(part), _by_role(part), _blank(part)) for part in parts]
    for part, (_, _, blank) in zip(parts, before, strict=True):
        _unbuild(part, blank)
    optimizer.build(list(variables))
    for part, (trained, slots, _) in zip(parts, before, strict=True):
        _carry(part, trained, slots)
        if own_steps and _optimizers.is_leaf(part):
            _note_first_steps(part, trained)


def _note_first_steps(part: keras.Optimizer, trained: Variables) -> None:
    count, known = _variables.to_numpy(part.iterations).item(), private.first_steps(part)
    firsts = {id(weight): known.get(place, 0) for place, weight in enumerate(trained)}
    weights = enumerate(private.trained_variables(part))
    private.set_first_steps(part, {place: firsts.get(id(w), count) for place, w in weights})


def _blank(part: keras.Optimizer) -> keras.Optimizer:
    """An unbuilt optimizer that has what the constructor of `part` made, but no inner one."""
    if not _optimizers.is_leaf(part):
        return keras.Optimizer(0.0, name=part.name)
    try:
        return private.clone(part, same_variables=True)
    except (TypeError, NotImplementedError) as error:
        rule = f"one that `from_config` can make from its `get_config` ({error})"
        _checks.refuse("optimizer", rule, part)


def _unbuild(part: keras.Optimizer, blank: keras.Optimizer) -> None:
    own = vars(part)
    for name, value in vars(blank).items():
        # Hyperparameters stay, since a subclass may have left some out of its config.
        if name.startswith("_") or isinstance(value, keras.Variable | list | dict):
            is_setting = isinstance(value, bool | int | float | str) and name in own
            own[name] = own[name] if is_setting else value
    part.built = False
    if "inner_optimizer" in own:  # TensorFlow's checkpoints find it by this assignment.
        part.inner_optimizer = own.pop("inner_optimizer")


def _carry(part: keras.Optimizer, trained: Variables, slots: dict[Role, keras.Variable]) -> None:
    weights, now = private.trained_variables(part), _by_role(part)
    dropped = set(map(id, _variables.without(trained, weights)))
    for role, old in slots.items():
        if (new := now.get(role)) is None:
            if role[1] is not None and role[1] not in dropped:
                raise _untraceable(part, old)
        elif new is not old and tuple(new.shape) == tuple(old.shape):
            new.assign(backend.read(old))
    # A weight that has stood still is its own average.
    for weight, average in private.moving_averages(part) if _optimizers.is_leaf(part) else ():
        if not _variables.overlap([weight], trained):
            average.assign(keras.ops.copy(weight.value))
    if isinstance(part, Wrapper) and part.built:
        part._rebuilt(trained)


def _by_role(part: keras.Optimizer) -> dict[Role, keras.Variable]:
    """The variables of `part` itself, by role. Names are not enough: two weights may share one."""
    inside = [v for inner in _optimizers.nested(part)[1:] for v in inner.variables]
    inside += part._extra_variables() if isinstance(part, Wrapper) else ()
    left = {id(variable): variable for variable in _variables.without(part.variables, inside)}
    found = {role: left.pop(id(value)) for role, value in _places(part) if id(value) in left}
    for variable in left.values():
        if (
            found.setdefault(((variable.name, tuple(variable.shape)), None), variable)
            is not variable
        ):
            raise _untraceable(part, variable)
    return found


def _places(part: keras.Optimizer) -> Iterator[tuple[Role, Any]]:
    """Each value that `part` holds, with its role: in attributes, per-weight lists and dicts."""
    attributes = _walk.contents(part)
    single = [(name, value) for name, value in attributes if isinstance(value, keras.Variable)]
    yield from (((name, None), value) for name, value in single)
    weights = private.trained_variables(part)
    entries: list[tuple[Hashable, int | None, Any]]
    for name, value in attributes:
        if isinstance(value, dict):
            entries = [((name, key), None, item) for key, item in value.items()]
        elif isinstance(value, list | tuple) and len(value) == len(weights):
            if _variables.overlap(value, (variable for _, variable in single)):
                continue  # The list of all its variables, which is as long by chance.
            entries = [((name, 0), id(w), item) for w, item in zip(weights, value, strict=True)]
        else:
            continue
        for place, owner, item in entries:
            for index, leaf in enumerate(keras.tree.flatten(item)):
                yield ((place, index), owner), leaf


def _untraceable(part: keras.Optimizer, variable: keras.Variable) -> ValueError:
    return ValueError(
        f"kerasx cannot tell which weight '{variable.path}' of {type(part).__name__} belongs to. "
        "Keep each kind of slot in a list that has one entry for each weight, as Keras does."
    )
