"""Building, checking and compiling the members of an ensemble."""

import inspect
import random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx._keras import models
from kerasx._keras import optimizers as private_optimizers
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._types import Function, Nested
from kerasx.backends import backend
from kerasx.ensemble import mergeable
from kerasx.state.inventory import Inventory
from kerasx.training import losses
from kerasx.training.model import Model


def label(members: Sequence[keras.Model], index: int) -> str:
    """How an error names a member. Names alone may be equal."""
    return f"member {index} ('{members[index].name}')"


def labels(members: Sequence[keras.Model]) -> list[str]:
    return [label(members, index) for index in range(len(members))]


def shares(name: str, weights: Sequence[float] | None, count: int) -> list[float]:
    """The argument `name`, a weight for each of `count` models, scaled to a sum of 1."""
    if weights is None:
        return [1 / count] * count
    if np.shape(weights) != (count,):
        _checks.refuse(name, f"{count} numbers, one a model", weights)
    checked = [_checks.number(name, weight, at_least=0) for weight in weights]
    if not sum(checked):
        _checks.refuse(name, "not all zero", weights)
    return [weight / sum(checked) for weight in checked]


def call_factory(factory: Function, index: int) -> Any:
    """Calls a factory with the member's index, if it needs an argument."""
    try:
        inspect.signature(factory).bind()
    except TypeError:
        return factory(index)
    return factory()


def gather(
    members: Any, count: int | None, seed: int | None, shared_start: bool, differ_in_data: bool
) -> list[keras.Model]:
    """The members, from a list or from a builder and a count."""
    random_states = None
    if callable(members) and not isinstance(members, keras.Layer):
        count = _checks.integer("count", count, at_least=1, at_most=10_000)
        members, random_states = _build(members, count, seed)
    elif count is not None:
        _checks.refuse("count", "None unless `members` is a function that builds one", count)
    if not isinstance(members, list | tuple) or not members:
        _checks.refuse("members", "a list of at least one model, or a builder", members)
    owners: dict[int, int] = {}
    for index, member in enumerate(members):
        if not isinstance(member, keras.Model):
            _checks.refuse(f"members[{index}]", "a keras.Model", member)
        for part in (member, *member.trainable_weights):
            if (owner := owners.setdefault(id(part), index)) != index:
                what = "are the same model object" if part is member else f"share '{part.path}'"
                raise ValueError(
                    f"{label(members, owner)} and {label(members, index)} {what}. Each member "
                    "needs trainable weights of its own."
                )
    if all(hasattr(member, "inputs") for member in members):
        check_outputs(members, [models.graph(member)[1] for member in members])
    if random_states is not None and not shared_start:
        _check_differ(members, random_states, differ_in_data)
    return list(members)


def share_start(members: Sequence[keras.Model]) -> None:
    """Gives every member the first one's weights and vocabularies."""
    if not members[0].built:
        _checks.refuse("shared_start", "False unless the members are built", True)
    mergeable.check_same_architecture(members, labels(members))
    shapes = [[tuple(w.shape) for w in member.weights] for member in members]
    mergeable.check_same(labels(members), shapes, "adapters")
    for member in members[1:]:
        Inventory(member).show(Inventory(members[0]).snapshot())


def check_outputs(members: Sequence[keras.Model], outputs: Sequence[Nested]) -> None:
    shapes = [
        {path: tuple(x.shape[1:]) for path, x in keras.tree.flatten_with_path(_unwrap(output))}
        for output in outputs
    ]
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"The outputs of {label(members, 0)} and {label(members, index)} do not match: "
                f"{_shown(shapes[0])} against {_shown(shape)}."
            )


def optimizers(given: Any, members: Sequence[keras.Model]) -> list[keras.Optimizer]:
    """An optimizer for each member, from the `optimizer` of `compile`."""
    if isinstance(given, list | tuple):
        if len(given) != len(members):
            _checks.refuse("optimizer", f"a list of {len(members)}, one for each member", given)
        each = list(given)
    elif given is None:
        each = [getattr(member, "optimizer", None) or "rmsprop" for member in members]
    elif isinstance(given, keras.Optimizer):
        each = [private_optimizers.clone(given) for _ in members]
    else:
        each = [call_factory(given, i) if callable(given) else given for i in range(len(members))]
    made = [_optimizers.make_optimizer("optimizer", optimizer) for optimizer in each]
    if _optimizers.share_parts(made):
        raise ValueError(
            "Members cannot share an optimizer: a factory must make a new one each time."
        )
    return made


def compile_like(
    ensemble: keras.Model,
    model: keras.Model,
    optimizer: keras.Optimizer,
    like: keras.Model | None = None,
) -> None:
    """Compiles `model` as a member of `ensemble`.

    Where the ensemble was given no loss or no metrics, it gets those of `like`, or keeps its own.
    """
    settings, own = dict(ensemble._kept.compiled), models.compile_arguments(like or model)
    for names in (("loss", "loss_weights"), ("metrics", "weighted_metrics")):
        if all(settings[name] is None for name in names):
            settings |= {name: own.get(name) for name in names}
    how = {"run_eagerly": ensemble.run_eagerly, "jit_compile": ensemble.jit_compile}
    with backend.scope(ensemble):
        settings = {name: _fresh_metrics(value) for name, value in settings.items()}
        model.compile(optimizer, **settings, **how)
    if not isinstance(model, Model):
        losses.share_between_replicas(model)
    losses.weigh_whole_examples(model)


def _fresh_metrics(metrics: Any) -> Any:
    """The `metrics` of `compile`, with no state in common with the given ones."""
    return keras.tree.map_structure(
        lambda m: type(m).from_config(m.get_config()) if isinstance(m, keras.Metric) else m, metrics
    )


def _build(builder: Function, count: int, seed: int | None) -> tuple[list[Any], list[int]]:
    """The members, and a hash of the state in which each call left Python's generator."""
    # Keras draws the seeds of initializers and dropout from Python's generator.
    seed = random.getrandbits(64) if seed is None else seed
    state, built, left = random.getstate(), [], []
    try:
        for index in range(count):
            random.seed(f"{seed}/{index}")
            built.append(call_factory(builder, index))
            left.append(hash(random.getstate()[1]))
    finally:
        random.setstate(state)
    return built, left


def _check_differ(
    members: Sequence[keras.Model], random_states: list[int], differ_in_data: bool
) -> None:
    """Refuses members that were seeded alike, and equal ones that nothing will tell apart."""
    weights = list(map(_variables.fingerprint, members))
    is_seeded = len(set(zip(weights, random_states, strict=True))) < len(members)
    starts = [
        (mark, *(_variables.to_numpy(state).tobytes() for state in models.seed_states(member)))
        for mark, member in zip(weights, members, strict=True)
        if member.weights
    ]
    if is_seeded or (len(set(starts)) < len(starts) and not differ_in_data):
        raise ValueError(
            "The builder gives members with equal weights, as it does if it sets a seed itself. "
            "Leave the seeding to `Ensemble(..., seed=...)`. If they are meant to start alike, "
            "pass `shared_start=True`."
        )


def _unwrap(output: Nested) -> Nested:
    return output[0] if isinstance(output, list | tuple) and len(output) == 1 else output


def _shown(shapes: dict[Any, Any]) -> Any:
    return shapes.get(()) if () in shapes else {"/".join(map(str, k)): v for k, v in shapes.items()}
