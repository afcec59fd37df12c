"""Merging the weights of several models into one."""

from collections.abc import Sequence

import keras
import numpy as np

from kerasx._keras import models as private
from kerasx._util import _checks, _variables
from kerasx._util._patching import together
from kerasx.ensemble import effective, mergeable
from kerasx.ensemble.members import labels, shares
from kerasx.ensemble.merge_rules import Rule
from kerasx.state import held, learned
from kerasx.state.inventory import Inventory

_NEED_A_BASE = ("task_arithmetic", "ties")


def merge_models(
    models: Sequence[keras.Model],
    method: str = "mean",
    *,
    weights: Sequence[float] | None = None,
    base: keras.Model | None = None,
    density: float | None = None,
    scale: float = 1.0,
    force: bool = False,
) -> keras.Model:
    """Merges the weights of several models of one architecture into a new model.

    Use it to combine models that were fine-tuned from one base, without further training. The
    result predicts at the cost of one model. For each weight tensor, with `x_i` its value in model
    `i`, `w_i` that model's entry in `weights`, and `d_i = x_i - base`:

    - `"mean"` gives `sum(w_i * x_i) / sum(w_i)`.
    - `"task_arithmetic"` gives `base + scale * sum(w_i * d_i)` (Ilharco et al. 2023).
    - `"ties"` keeps the entries of each `d_i` that are among its largest `density` in magnitude.
        For each entry it takes the sign of their weighted sum, and adds to the base `scale` times
        the weighted mean of those with that sign (Yadav et al. 2023).
    - `"slerp"` interpolates along the arc between two models, at `t = w_1 / (w_0 + w_1)` (Shoemake
        1985). With a base it interpolates between `d_0` and `d_1`, and adds `scale` times that.

    Besides the models, it needs memory for the result and two copies of the largest tensor.

    Special weights:

    - A LoRA adapter is added to its kernel first, so ranks may differ, and the base needs no
        adapter. If the result has an adapter, that adapter adds nothing.
    - Statistics, such as those of `BatchNormalization`, get a weighted mean under every method,
        since an extrapolated variance can be negative. In that mean a negative share counts as 0.
        If the models' shares, times `scale`, sum to less than 1, the base gets the rest.
    - Weights that are not floats are copied from the first model.

    Args:
        models: A list of built models, exactly two for `"slerp"`. They are not changed.
        method: `"mean"`, `"task_arithmetic"`, `"ties"` or `"slerp"`.
        weights: One number for each model, by default 1. In task arithmetic they are used as they
            are, and a negative one removes a task. Otherwise they must be at least 0, and only
            their ratios matter.
        base: The model that the others were fine-tuned from. Required for `"task_arithmetic"` and
            `"ties"`, optional for `"slerp"`, and None for `"mean"`.
        density: For `"ties"` only, the fraction of each tensor's differences to keep, above 0 and
            at most 1. By default 0.2.
        scale: A factor on the merged difference from `base`, best chosen on validation data. It
            must be 1 without a base.
        force: Whether to accept models that do not seem to share a starting point, which means
            that their kernels have a correlation below 0.3.

    Returns:
        A new, uncompiled model.

    Raises:
        ValueError: If an argument does not suit `method`; if the models differ in architecture,
            vocabularies, bins or a setting that changes predictions; if a quantized layer differs
            between them or has an adapter; or, without `force`, if they share no starting point.

    Examples:
        >>> def linear(a, b):
        ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, use_bias=False)])
        ...     model.set_weights([np.array([[a, b]], "float32")])
        ...     return model
        >>> base, tuned = linear(1, 1), [linear(3, 1), linear(1, 5)]
        >>> kerasx.ensemble.merge_models(tuned).get_weights()[0].tolist()  # halves each change
        [[2.0, 3.0]]
        >>> merged = kerasx.ensemble.merge_models(tuned, "task_arithmetic", base=base)
        >>> merged.get_weights()[0].tolist()  # keeps both changes whole
        [[3.0, 5.0]]
    """
    if not isinstance(models, list | tuple) or not models:
        _checks.refuse("models", "a list of at least one model", models)
    named = {f"models[{index}]": model for index, model in enumerate(models)}
    named |= {} if base is None else {"base": base}
    for name, model in named.items():
        if not (isinstance(model, keras.Model) and model.weights):
            _checks.refuse(name, "a built keras.Model with weights", model)
    rule = _rule(method, weights, len(models), base is not None, density, scale)
    everyone, names = list(named.values()), [f"{n} ('{m.name}')" for n, m in named.items()]
    mergeable.check_same_architecture(everyone, names)
    mergeable.check_same_tables(everyone, names)
    mergeable.check_same_settings(everyone, names)
    if not _checks.boolean("force", force) and (
        message := mergeable.unrelated_message(everyone, names)
    ):
        raise ValueError(f"{message} Fine-tune them from one model, or pass `force=True`.")
    merged = Inventory(models[0] if base is None else base).blank_copy()
    merge_into([merged], models, rule, base)
    return merged


def merge_into(
    targets: Sequence[keras.Layer],
    sources: Sequence[keras.Layer],
    rule: Rule,
    base: keras.Layer | None = None,
) -> None:
    """Gives each of `targets` the merged weights and other state. They may be the sources."""
    given = [effective.weights(layer) for layer in (*sources, base or sources[0])]
    for versions in zip(*given, strict=True):
        _check_not_quantized(versions)
    written = zip(*map(effective.weights, targets), strict=True)
    with together(map(learned.following_weights, targets)):
        for own, (*same, start) in zip(written, zip(*given, strict=True), strict=True):
            if _variables.is_float(start.variable):
                value = rule.apply(same, None if base is None else start)
            else:
                value = _variables.to_numpy(same[0].variable)
            for weight in own:
                weight.write(value)
            del value  # Before the next is made.
    _average_other_state(targets, [*sources, base or sources[0]], rule.shares(base is not None))


def named_layers(members: Sequence[keras.Model], name: str) -> list[keras.Layer]:
    """The layer called `name` in each member."""
    found = []
    for label, member in zip(labels(members), members, strict=True):
        inside = private.all_layers(member)[1:]
        if len(layers := [layer for layer in inside if layer.name == name]) != 1:
            names = ", ".join(layer.name for layer in inside if layer.weights)
            raise ValueError(
                f"`merge_layers` must name one layer in each member, but {label} has "
                f"{len(layers)} called {name!r}. Its layers with weights are: {names}."
            )
        found += layers
    mergeable.check_same(labels(members), list(map(effective.shapes, found)), f"layer {name!r}")
    return found


def average_layers(
    members: Sequence[keras.Model], names: Sequence[str], weights: Sequence[float]
) -> None:
    """Gives the named layers of every member the weighted mean of their weights."""
    groups = [named_layers(members, name) for name in names]
    merged = [weight for group in groups for weight in group[0].weights]
    if groups and not _variables.without(members[0].trainable_weights, merged):
        mergeable.check_shared_start(members, labels(members))
    for layers in groups:
        mergeable.check_same_tables(layers, labels(members))
        merge_into(layers, layers, Rule("mean", weights))


def _rule(
    method: str,
    weights: Sequence[float] | None,
    count: int,
    has_base: bool,
    density: float | None,
    scale: float,
) -> Rule:
    _checks.choice("method", method, ("mean", *_NEED_A_BASE, "slerp"))
    if method in _NEED_A_BASE and not has_base:
        _checks.refuse("base", f"the model that the others were tuned from, for {method!r}", None)
    if method == "mean" and has_base:
        _checks.refuse("method", "'task_arithmetic', 'ties' or 'slerp' with a `base`", method)
    if method == "slerp" and count != 2:
        _checks.refuse("models", "two models for 'slerp'", f"{count} models")
    if method != "ties" and density is not None:
        _checks.refuse("density", "None unless the method is 'ties'", density)
    if _checks.number("scale", scale) != 1 and not has_base:
        _checks.refuse("scale", "1 without a `base`", scale)
    density = _checks.number("density", 0.2 if density is None else density, above=0, at_most=1)
    if method != "task_arithmetic":
        return Rule(method, shares("weights", weights, count), density, scale)
    if weights is not None and np.shape(weights) != (count,):
        _checks.refuse("weights", f"{count} numbers, one a model", weights)
    factors = [_checks.number("weights", w) for w in ([1] * count if weights is None else weights)]
    if not any(factors):  # With no task at all the base remains.
        return Rule(method, [1] * count, scale=0)
    return Rule(method, factors, scale=scale)


def _check_not_quantized(same: Sequence[effective.Weight]) -> None:
    """Integer codes cannot be mixed. A quantized layer that all models have alike is kept."""
    first = same[0]
    if any(getattr(weight.layer, "quantization_mode", None) for weight in same) and any(
        weight.factors or not np.array_equal(weight.read(rows), first.read(rows))
        for weight in same
        for rows in first.blocks()
    ):
        raise ValueError(
            f"Weights cannot be merged: layer '{first.layer.name}' is quantized, and has an "
            "adapter or differs between the models. Merge first, and quantize the result."
        )


def _average_other_state(
    targets: Sequence[keras.Layer], sources: Sequence[keras.Layer], weights: np.ndarray
) -> None:
    """Averages variables that are not weights, such as the buffers of a torch module."""
    states = [held.find(layer).layer_state for layer in sources]
    own = [held.find(layer).layer_state for layer in targets]
    # A copy may share such a variable with its original, which must not change.
    copied = _variables.without(sources, targets)
    with together(Inventory(layer).preserved("held") for layer in copied):
        for path in states[0]:
            if all(path in state for state in (*states, *own)):
                values = [_variables.to_numpy(state[path].get_state()) for state in states]
                mean = values[0]
                if keras.backend.is_float_dtype(mean.dtype.name):
                    mean = np.average(np.array(values, "float64"), 0, weights).astype(mean.dtype)
                for state in own:
                    state[path].set_state(np.array(mean))
