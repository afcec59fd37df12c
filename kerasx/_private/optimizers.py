"""The inside of a stock optimizer."""

import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from kerasx import _checks, _state
from kerasx._patching import patched, together

_Neutral = next(cls for cls in keras.Optimizer.__mro__ if cls.__name__ == "BaseOptimizer")
_COMMUNICATING = (
    "_apply_weight_decay",
    "_backend_increment_gradient_accumulators",
    "_backend_maybe_overwrite_model_variables",
    "_backend_update_step",
    "_overwrite_model_variables_with_average_value",
)


def rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function that the optimizer takes its rate from."""
    return optimizer._learning_rate


def calls(optimizer: keras.Optimizer) -> keras.Variable:
    """How often `apply` has run: `iterations`, but counting accumulated micro-batches."""
    return optimizer._iterations


def trained_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def index_of(optimizer: keras.Optimizer, variable: keras.Variable) -> int:
    """The variable's place among those that the optimizer was built for."""
    return optimizer._get_variable_index(variable)


def own_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The optimizer's variables, without those of any optimizer inside it."""
    return list(optimizer._variables)


def with_rate(optimizer: keras.Optimizer, rate: Callable[[], Any]) -> AbstractContextManager[None]:
    """A context in which updates use `rate()`. Of nested ones, the outermost holds."""
    if "_get_current_learning_rate" in vars(optimizer):
        return nullcontext()
    return patched(optimizer, _get_current_learning_rate=rate)


def updating_locally(optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    """A context in which each replica updates its own copy, from gradients already summed.

    TensorFlow's versions of these methods meet the other replicas, which sums after clipping
    and cannot happen inside accumulation's branch. The backend-neutral versions do neither.
    """
    inherited = [
        name
        for name in _COMMUNICATING
        if hasattr(_Neutral, name)
        and getattr(type(optimizer), name) is getattr(keras.Optimizer, name)
    ]
    return patched(
        optimizer,
        _all_reduce_sum_gradients=lambda pairs: pairs,
        **{name: types.MethodType(getattr(_Neutral, name), optimizer) for name in inherited},
    )


def clone(optimizer: keras.Optimizer) -> keras.Optimizer:
    """An optimizer with the same settings and no state."""
    parts = _state.nested(optimizer)
    sources = [part._learning_rate for part in parts]
    # Rates pass as they are, since a user's schedule need not be serializable.
    with together(patched(part, _learning_rate=None) for part in parts):
        known = {type(part).__name__: type(part) for part in parts}
        with keras.saving.custom_object_scope(known):
            copy = type(optimizer).from_config(optimizer.get_config())
    for old, new, source in zip(parts, _state.nested(copy), sources, strict=True):
        if getattr(old, "_exclude_from_weight_decay", None):
            rule = "a factory, since its exclusions from weight decay name one model's variables"
            _checks.refuse("optimizer", rule, optimizer)
        new._exclude_from_weight_decay_pattern = getattr(
            old, "_exclude_from_weight_decay_pattern", None
        )
        if len(_state.nested(old)) == 1:
            new.learning_rate = (
                _state.to_numpy(source) if isinstance(source, keras.Variable) else source
            )
    return copy


def prepare_saving() -> None:
    """Has Keras make now the one optimizer that it would otherwise make during each save.

    In a strategy's scope, its variables wait for every worker, and only the chief saves.
    """
    saving = next(m for name, m in list(sys.modules.items()) if name.endswith("saving.saving_lib"))
    # Keras stores the result under another key than it looks for.
    names = saving.get_attr_skipset("Optimizer")
    saving.global_state.set_global_attribute("saving_attr_skiplist_Optimizer", names)


def strategy_of(optimizer: keras.Optimizer) -> Any:
    """The TensorFlow strategy in whose scope the optimizer was made."""
    return optimizer._distribution_strategy
