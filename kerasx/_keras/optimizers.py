"""The inside of a stock optimizer."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import keras

from kerasx._keras.guard import changed, module, read
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._patching import patched, together, wrapped
from kerasx._util._types import Context, Function, Tensor

_FIRST_STEPS, _OWN_STEPS = "kerasx_first_steps", "count the steps of an unfrozen weight"
_COMMUNICATING = (
    "_apply_weight_decay",
    "_backend_increment_gradient_accumulators",
    "_backend_maybe_overwrite_model_variables",
    "_backend_update_step",
    "_overwrite_model_variables_with_average_value",
)


def rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function that the optimizer takes its learning rate from."""
    return read(optimizer, "_learning_rate", "tell a schedule from a fixed learning rate")


def schedule_of(optimizer: keras.Optimizer) -> Any:
    """As `rate_source`, but it never raises, since a `fit` that uses no kerasx calls it too."""
    return getattr(optimizer, "_learning_rate", None)


def trained_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that the optimizer was built for."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):  # An older one keeps no list.
        return trained_variables(optimizer.inner_optimizer)
    return list(read(optimizer, "_trainable_variables", "tell what an optimizer trains"))


def batches_given(optimizer: keras.Optimizer) -> Tensor:
    """The batches that the optimizer has had, with those that it has only accumulated."""
    counter = next((v for v in optimizer.variables if v.name == "iteration"), None)
    if counter is None:
        return optimizer.iterations * (optimizer.gradient_accumulation_steps or 1)
    return counter


def accumulators(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The sum of the waiting gradients of each trained variable."""
    found = [v for v in optimizer.variables if v.name.endswith("gradient_accumulator")]
    if len(found) != len(trained_variables(optimizer)):
        raise changed("follow accumulated gradients", "the accumulators were not found")
    return found


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each variable with the average that `use_ema` keeps of it."""
    if not (optimizer.use_ema and optimizer.built):
        return []
    averages = read(optimizer, "_model_variables_moving_average", "find the average of `use_ema`")
    pairs = zip(trained_variables(optimizer), averages, strict=True)
    return [pair for pair in pairs if pair[1] is not None]


def around_update(optimizer: keras.Optimizer, around: Callable[[Function], Function]) -> Context:
    """A context in which `update(grads, variables, rate)` is wrapped.

    It comes after accumulation, clipping and weight decay, and before `use_ema` and constraints.
    """
    return _around(optimizer, "_backend_update_step", around, "change an optimizer's updates")


def around_decay(optimizer: keras.Optimizer, around: Callable[[Function], Function]) -> Context:
    """A context in which `decay(variables)` is wrapped."""
    if optimizer.weight_decay is None:
        return contextlib.nullcontext()
    return _around(optimizer, "_apply_weight_decay", around, "change an optimizer's weight decay")


def is_decayed(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether weight decay applies to `variable`, for code that scales or replaces the decay."""
    feature = "change an optimizer's weight decay"
    read(keras.Optimizer, "_apply_weight_decay", feature)  # If gone, decay would apply twice.
    return bool(read(optimizer, "_use_weight_decay", feature)(variable))


def _around(optimizer: keras.Optimizer, name: str, around: Function, feature: str) -> Context:
    """A context that wraps the method `name`, and raises if `apply` does not call it."""
    apply, method, calls = optimizer.apply, around(read(optimizer, name, feature)), []

    def counted(*args: Any, **kwargs: Any) -> None:
        calls.append(method(*args, **kwargs))

    def checked(*args: Any, **kwargs: Any) -> None:
        apply(*args, **kwargs)
        if not calls and not optimizer.gradient_accumulation_steps:
            raise changed(feature, f"`apply` no longer calls `{name}`")

    return patched(optimizer, apply=checked, **{name: counted})


def first_steps(optimizer: keras.Optimizer) -> dict[int, int]:
    """By its place among the trained variables, the step at which each late weight joined."""
    return dict(vars(optimizer).get(_FIRST_STEPS, {}))


def set_first_steps(optimizer: keras.Optimizer, steps: dict[int, int]) -> None:
    """Shows the update rule, for each weight in `steps`, only the steps since it joined.

    Rules such as Adam's correct their moments by the step count, which would be too high for these.
    """
    own = vars(optimizer)
    own[_FIRST_STEPS] = {place: step for place, step in steps.items() if step}
    if own[_FIRST_STEPS] and "update_step" not in own:
        own["update_step"] = functools.partial(_update_one, optimizer)
        if hasattr(optimizer, "_parallel_update_step"):  # On torch it stands in for `update_step`.
            own["_parallel_update_step"] = functools.partial(_update_groups, optimizer)


def first_step(optimizer: keras.Optimizer, variable: Any) -> int:
    """The step at which a weight joined the optimizer."""
    if not (steps := vars(optimizer).get(_FIRST_STEPS)):
        return 0
    return int(steps.get(read(optimizer, "_get_variable_index", _OWN_STEPS)(variable), 0))


def counting_from(optimizer: keras.Optimizer, step: int) -> Context:
    """A context in which `iterations` counts the updates since `step`."""
    if not step:
        return contextlib.nullcontext()
    batches = keras.ops.convert_to_tensor(read(optimizer, "_iterations", _OWN_STEPS))
    since = batches - step * (optimizer.gradient_accumulation_steps or 1)
    return patched(optimizer, _iterations=keras.ops.maximum(since, 0))


def _update_one(optimizer: keras.Optimizer, gradient: Tensor, variable: Any, rate: Tensor) -> None:
    with counting_from(optimizer, first_step(optimizer, variable)):
        type(optimizer).update_step(optimizer, gradient, variable, rate)


def _update_groups(optimizer: keras.Optimizer, grads: Any, variables: Any, rate: Tensor) -> None:
    groups = collections.defaultdict(list)
    for grad, variable in zip(grads, variables, strict=True):
        groups[first_step(optimizer, variable)].append((grad, variable))
    for step, pairs in sorted(groups.items(), reverse=True):
        # Nadam advances this product in each call, and must do so once in a step.
        product = vars(optimizer).get("_u_product") if step > min(groups) else None
        before = None if product is None else keras.ops.copy(product.value)
        with counting_from(optimizer, step):
            update = type(optimizer)._parallel_update_step
            update(optimizer, *map(list, zip(*pairs, strict=True)), rate)
        if product is not None:
            product.assign(before)


def summing(optimizer: keras.Optimizer) -> Function:
    """The function from `(grads, variables)` to the gradients that the optimizer would update by.

    On TensorFlow it sums over replicas, unless the optimizer is `updating_locally` just now.
    """
    if keras.backend.backend() != "tensorflow":
        return lambda grads, _: grads
    reduce = read(optimizer, "_all_reduce_sum_gradients", "sum the replicas' gradients")
    return lambda grads, variables: [g for g, _ in reduce(list(zip(grads, variables, strict=True)))]


def with_rate(optimizer: keras.Optimizer, rate: Callable[[], Tensor]) -> Context:
    """A context in which the learning rate is `rate()`. Of nested ones, the outermost wins.

    Overriding the public `learning_rate` would miss weight decay on torch.
    """
    if "_get_current_learning_rate" in vars(optimizer):
        return contextlib.nullcontext()
    return _giving_rate(optimizer, rate)


def _giving_rate(optimizer: keras.Optimizer, rate: Callable[[], Tensor]) -> Context:
    return patched(optimizer, _get_current_learning_rate=rate)


def check_takes_rate(optimizer: keras.Optimizer) -> None:
    """Raises unless `with_rate` reaches the optimizer's `learning_rate`."""
    rates = [1.0]
    with _giving_rate(optimizer, lambda: rates.pop() if rates else 1.0):
        _ = optimizer.learning_rate
    if rates:
        raise ignores_rate(optimizer)


def ignores_rate(optimizer: keras.Optimizer) -> RuntimeError:
    return changed(
        f"set the learning rate of {type(optimizer).__name__}",
        "the optimizer does not use the learning rate that it is given. If its class overrides "
        "`learning_rate`, derive that from `super().learning_rate`, and use it in each update",
    )


def updating_locally(optimizer: keras.Optimizer) -> Context:
    """A context in which each replica updates its own copy, from gradients already summed.

    TensorFlow's versions of the `_COMMUNICATING` methods synchronize the replicas. That would sum
    gradients after clipping, and is impossible inside the branch for gradient accumulation. So the
    backend-neutral versions take their place.
    """
    feature = "train on several replicas"
    neutral = read(module("keras.src.optimizers.base_optimizer", feature), "BaseOptimizer", feature)
    inherited = {
        name: types.MethodType(getattr(neutral, name), optimizer)
        for name in _COMMUNICATING
        if hasattr(neutral, name)
        and name not in vars(optimizer)
        and getattr(type(optimizer), name) is getattr(keras.Optimizer, name)
    }
    return patched(optimizer, _all_reduce_sum_gradients=lambda pairs: pairs, **inherited)


def clone(optimizer: keras.Optimizer, same_variables: bool = False) -> keras.Optimizer:
    """An optimizer with the same settings and no state, by default for another model."""
    parts, feature = _optimizers.nested(optimizer), "copy an optimizer"
    sources = list(map(rate_source, parts))
    # Learning rates bypass the config, since a user's schedule need not be serializable.
    with together(patched(part, _learning_rate=None) for part in parts):
        known = {type(part).__name__: type(part) for part in parts}
        with keras.saving.custom_object_scope(known):
            copy = type(optimizer).from_config(optimizer.get_config())
    for old, new, source in zip(parts, _optimizers.nested(copy), sources, strict=True):
        keras.Optimizer.exclude_from_weight_decay(new)  # Shows where Keras keeps exclusions.
        for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
            setattr(new, name, getattr(old, name, read(new, name, feature)))
        if new._exclude_from_weight_decay and not same_variables:
            rule = "a factory, since its exclusions from weight decay name one model's variables"
            _checks.refuse("optimizer", rule, optimizer)
        if _optimizers.is_leaf(old):
            is_variable = isinstance(source, keras.Variable)
            new.learning_rate = _variables.to_numpy(source) if is_variable else source
    return copy


def prepare_saving() -> None:
    """Fills the cache for which Keras would otherwise make an optimizer during each save.

    In a strategy's scope, making its variables waits for every worker, but only the chief saves.
    """
    feature = "save on one of several workers"
    saving = module("keras.src.saving.saving_lib", feature)
    # Keras stores the result under another key than it looks for.
    names = read(saving, "get_attr_skipset", feature)("Optimizer")
    store = read(saving, "global_state", feature)
    store.set_global_attribute("saving_attr_skiplist_Optimizer", names)


def convert_stored(convert: Function) -> None:
    """From now on Keras loads `convert(optimizer, stored arrays)` into each optimizer.

    That is how the optimizer wrappers in files of format 1 are opened.
    """

    def load_state(
        load: Function, saveable: Any, weights_store: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (isinstance(saveable, keras.Optimizer) and weights_store and "inner_path" in kwargs):
            return load(saveable, weights_store, *args, **kwargs)
        path = kwargs["inner_path"]

        def get(get_stored: Function, asked: str) -> Any:
            return convert(saveable, get_stored(asked)) if asked == path else get_stored(asked)

        with wrapped(weights_store, get=get):
            return load(saveable, weights_store, *args, **kwargs)

    saving = module("keras.src.saving.saving_lib", "open older files")
    if hasattr(saving, "_load_state"):  # Without it, Keras warns that it skips such a state.
        saving._load_state = functools.partial(load_state, saving._load_state)
