"""Rebuilding an optimizer for other variables, while keeping the state that it has.

The optimizer objects stay the same, so whatever refers to them stays valid: the user's references,
the compile config that is saved with the model, and the callbacks' learning rate reductions.
"""

import keras

from kerasx._keras import optimizers as private
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._types import Variables
from kerasx.backends import backend
from kerasx.state import slots


def check(optimizer: keras.Optimizer) -> None:
    """Raises now what `rebuild` would raise later."""
    for part in _optimizers.nested(optimizer):
        _blank(part)
        slots.check(part)


def rebuild(optimizer: keras.Optimizer, variables: Variables, own_steps: bool) -> None:
    """Leaves `optimizer` as if it had been built for `variables` from the start.

    A new variable gets the slots of one that has never been updated, and with `own_steps` its step
    count too. Call it in the model's scope.
    """
    parts = _optimizers.nested(optimizer)
    for part in parts:
        slots.check(part)
    before = [(private.trained_variables(p), slots.by_role(p), _blank(p)) for p in parts]
    for part, (_, _, blank) in zip(parts, before, strict=True):
        _unbuild(part, blank)
    optimizer.build(list(variables))
    for part, (trained, roles, _) in zip(parts, before, strict=True):
        _carry(part, trained, roles)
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


def _carry(
    part: keras.Optimizer, trained: Variables, before: dict[slots.Role, keras.Variable]
) -> None:
    now = slots.by_role(part)
    dropped = set(map(id, _variables.without(trained, private.trained_variables(part))))
    for role, old in before.items():
        if (new := now.get(role)) is None:
            if role[1] is not None and role[1] not in dropped:
                raise slots.untraceable(part, old)
        elif new is not old and tuple(new.shape) == tuple(old.shape):
            new.assign(backend.read(old))
    slots.start_weights(part, trained, [now[role] for role in now.keys() - before.keys()])
