"""Finds out whether one member's step can stand for every member's.

Then it is traced once, and runs over the members' stacked variables. Members are compared by their
attributes, which describe an object completely only if its class is from Keras or kerasx. With any
other class, each member's step is traced separately.
"""

import inspect
import itertools
import re
from typing import Any

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._keras import models, optimizers
from kerasx._util import _variables
from kerasx._util._patching import together, wrapped
from kerasx._util._types import Context, Function, Variables
from kerasx.training.model import Functional

_FEWEST = 4
# Stacks hold a second copy of each member, and larger members ran slower in them.
_MOST_WEIGHTS = 50_000
_PLAIN = (str, int, float, type(None))
_STEP = ("train_step", "compute_loss", "compute_metrics", "call")
# Labels, and what only decides a variable's first value.
_IGNORED = re.compile(r"name|seed\w*|\w+_initializer|shared_object_id")


class _UnknownError(Exception):
    """Raised for an object whose attributes may not describe all that it does."""


def has_own_step(model: keras.Model) -> bool:
    """Whether a subclass or a callback overrides part of the step, and so may read any member."""
    methods = (inspect.unwrap(getattr(model, name), stop=inspect.ismethod) for name in _STEP)
    return not all(inspect.ismethod(method) and _is_ours(method.__func__) for method in methods)


def rows(ensemble: keras.Model) -> list[Variables] | None:
    """Each member's variables, in one order, if the members differ in nothing but their values."""
    members, compiled = ensemble.members, ensemble._kept.compiled
    if len(members) < _FEWEST or compiled["loss"] is None or not all(map(_suits, members)):
        return None
    try:
        _as_data(compiled, {})
        first, *rest = map(_description, members)
    except _UnknownError:
        return None
    found: list[Variables] = [
        _variables.unique([*m.variables, *m.optimizer.variables, *models.loss_tracker(m).variables])
        for m in members
    ]
    every = [variable for row in found for variable in row]
    forms = {tuple(map(_form, row)) for row in found}
    shares = len(_variables.unique(every)) < len(every)
    return None if shares or len(forms) > 1 or any(other != first for other in rest) else found


def _form(variable: keras.Variable) -> tuple[Any, ...]:
    replaced = variable.overwrite_with_gradient
    return tuple(variable.shape), variable.dtype, variable.trainable, replaced


def _suits(member: keras.Model) -> bool:
    optimizer = member.optimizer
    return (
        type(member) in (keras.Sequential, models.Functional, Functional)
        and len(getattr(member, "outputs", ())) == 1
        and member.count_params() <= _MOST_WEIGHTS
        and models.is_dense(member, keras.layers.Dropout)
        and type(optimizer).__module__.startswith("keras.")
        and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        and not optimizer.gradient_accumulation_steps
        and optimizer.built
    )


def _description(member: keras.Model) -> list[Any]:
    layers, optimizer = models.all_layers(member), member.optimizer
    graphs = [layer for layer in layers if isinstance(layer, models.Functional)]
    parts = [*layers, *(operation for graph in graphs for operation in graph.operations)]
    names = {part.name: index for index, part in enumerate(parts)}
    rate = optimizers.rate_source(optimizer)
    if not isinstance(rate, keras.Variable | LearningRateSchedule):
        raise _UnknownError
    return [
        [_as_data([layer, layer.trainable, layer.dtype_policy.name], {}) for layer in layers],
        # Only a config shows a graph. On JAX it imports TensorFlow, which takes seconds.
        [_as_data(graph.get_config(), names) for graph in graphs],
        # An input's name can pick its data from a dict.
        [re.sub(r"^(input_layer|keras_tensor)_\d+$", r"\1", x.name) for x in member.inputs],
        [_order(layer) for layer in layers if isinstance(layer, keras.Sequential)],
        _as_data([models.compile_arguments(member)[key] for key in ("loss", "loss_weights")], {}),
        [_as_data([weight.regularizer, weight.constraint], {}) for weight in member.weights],
        [optimizers.is_decayed(optimizer, weight) for weight in member.trainable_weights],
        _as_data([optimizer, rate], {}),
    ]


def _order(model: keras.Sequential) -> list[int]:
    """The layers' indices in calling order. `layers` lists a reused layer only once."""
    called: list[int] = []

    def noting(index: int, layer: keras.Layer) -> Context:
        def compute_output_spec(infer: Function, *args: Any, **kwargs: Any) -> Any:
            called.append(index)
            return infer(*args, **kwargs)

        return wrapped(layer, compute_output_spec=compute_output_spec)

    x, *_ = getattr(model, "inputs", [None])
    if x is None or x.shape[0] is not None:  # Keras asks no layer about a shape that it knows.
        raise _UnknownError
    with together(itertools.starmap(noting, enumerate(model.layers))):
        model.compute_output_spec(keras.KerasTensor((2, *x.shape[1:]), x.dtype))
    if not called:
        raise _UnknownError
    return called


def _as_data(value: Any, names: dict[str, int]) -> Any:
    """`value` as plain data, with the layers' `names` replaced by their places."""
    if isinstance(value, _PLAIN):
        return names.get(value, value) if isinstance(value, str) else value
    if isinstance(value, dict):
        return {k: _as_data(v, names) for k, v in value.items() if not _IGNORED.fullmatch(str(k))}
    if isinstance(value, list | tuple | set):
        return [_as_data(item, names) for item in value]
    if isinstance(value, keras.Variable):
        return keras.Variable
    if isinstance(value, np.ndarray | np.generic) or keras.ops.is_tensor(value):
        return _variables.to_numpy(value).tolist()
    if not _is_ours(kind := value if inspect.isroutine(value) else type(value)):
        raise _UnknownError
    if kind is value:
        return value.__module__, value.__qualname__
    if isinstance(value, keras.Model):  # Its other attributes only record its past use.
        if has_own_step(value):
            raise _UnknownError
        return kind, _as_data(value.activity_regularizer, names)
    told = {k: v for k, v in vars(value).items() if not k.startswith("_") or inspect.isfunction(v)}
    return kind, _as_data(told, names)


def _is_ours(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in ("keras", "kerasx")
