"""Builds every train function, in one order: hooks, replicas, the loop over steps, compiling.

The model keeps its own optimizer throughout, so a checkpoint is a plain Keras file. Only its
`train_function` is exchanged, for one that runs hooks around each step.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasx._keras import clocks, functions
from kerasx._keras import optimizers as private
from kerasx._keras.functions import marked
from kerasx._util import _optimizers
from kerasx._util._patching import patched, setting, together
from kerasx._util._types import Context, Function
from kerasx.backends import backend
from kerasx.backends.base import Driven, StepHook
from kerasx.schedules import reduced
from kerasx.step import accumulation, skipping, updates
from kerasx.step.steering import Steering

_is_hooking = contextvars.ContextVar("is_hooking", default=False)
# For each model that has met kerasx, the settings that its traces hold.
_traced_settings = weakref.WeakKeyDictionary[keras.Model, list[object]]()


def make_train_function(model: keras.Model, force: bool = False) -> None:
    """The method of that name, for a model whose steps kerasx runs."""

    def make() -> None:
        functions.set_train_function(model, backend.make_function(model, "train"))

    if model.train_function is not None and not force:
        return
    for optimizer in _optimizers.all_optimizers(model):
        clocks.count_updates(optimizer)
    accumulation.prepare(model)
    if accumulation.totals(_optimizers.all_optimizers(model)):
        updates.extend_stock_step()
    if _own_hooks(model) and not _is_hooking.get():
        functions.set_train_function(model, _hooked(model, StepHook(), make, False))
    else:
        make()


def make_test_function(model: keras.Model, force: bool = False) -> None:
    """The method of that name, for a model whose steps kerasx runs."""
    if model.test_function is None or force:
        model.test_function = backend.make_function(model, "test")


@contextlib.contextmanager
def steered(
    model: keras.Model, current: Callable[[bool], Steering | None], has_short_calls: bool
) -> Iterator[None]:
    """A context in which the model's `make_train_function` adds the callbacks' hooks.

    Args:
        model: The model.
        current: Returns the hooks, or None for a function that is not the run's. It is told
            whether the function is about to be made anew.
        has_short_calls: Whether many calls will run fewer steps than `steps_per_execution`.
    """
    for optimizer in filter(clocks.differs_from_keras, _optimizers.all_optimizers(model)):
        private.check_takes_rate(optimizer)
    make, reductions = model.make_train_function, reductions_of(model)
    steering: Steering | None = None
    plain: Any = None
    hooked: Any = None

    def make_train_function(force: bool = False) -> None:
        nonlocal steering, plain, hooked
        if (now := current(force or model.train_function is None)) is None:
            return make(force=True) if force else make()
        if force or model.train_function is None:
            # While the old function lives, JAX gives its trace to any later one of the same step.
            plain = hooked = None
            functions.set_train_function(model, None)
            make()
        plain = plain if model.train_function is hooked else model.train_function
        steering, hooked = now, _with_hooks(model, now, plain, make, has_short_calls)
        functions.set_train_function(model, hooked)

    try:
        with patched(model, make_train_function=make_train_function):
            yield
    finally:
        if model.train_function is hooked:
            functions.set_train_function(model, plain)
        if reductions_of(model) != reductions:
            _replace_stale_function(model, steering, make)


@contextlib.contextmanager
def looping_tests(model: keras.Model) -> Iterator[None]:
    """A context in which the model's test function `takes_any_count`, if it can."""
    make, plain, looped = model.make_test_function, None, None

    def make_test_function(force: bool = False) -> None:
        nonlocal plain, looped
        if force or model.test_function is None:
            plain = looped = model.test_function = None  # As for the train function.
        make()
        if looped is None:
            plain = model.test_function
            model.test_function = looped = _looped(model, plain, make, "test")

    try:
        with patched(model, make_test_function=make_test_function):
            yield
    finally:
        if looped is not None and model.test_function is looped:
            model.test_function = plain


@contextlib.contextmanager
def kept_current(model: keras.Model, uses_kerasx: bool) -> Iterator[None]:
    """A context around `fit`, which traces anew if a setting of an optimizer has changed.

    Keras would keep the old trace. A model that has never met kerasx is left alone.
    """
    if model in _traced_settings and _traced_settings[model] != _settings(model):
        functions.set_train_function(model, None)
    try:
        yield
    finally:
        if uses_kerasx or model in _traced_settings:
            _traced_settings[model] = _settings(model)


class _Joined(StepHook):
    def __init__(self, hooks: Sequence[StepHook]) -> None:
        self._hooks, self.variables = hooks, [v for hook in hooks for v in hook.variables]

    def step(self) -> Context:
        return together(hook.step() for hook in self._hooks)


def _own_hooks(model: keras.Model) -> list[StepHook]:
    """What the model's optimizers need in the step, whatever the callbacks are."""
    hooks: list[StepHook] = []
    if isinstance(model, Driven) and (
        totals := accumulation.totals(_optimizers.all_optimizers(model))
    ):
        hooks.append(accumulation.Totals(totals))
    if _optimizers.has_users_step(model) and any(
        map(skipping.may_skip, _optimizers.applied(model))
    ):
        hooks.append(skipping.DropStatistics(model))
    return hooks


def _hooked(model: keras.Model, hook: StepHook, make: Function, has_short_calls: bool) -> Function:
    whole = _Joined([hook, *own]) if (own := _own_hooks(model)) else hook
    with setting(_is_hooking, True):
        return backend.hooked_function(model, whole, make, has_short_calls)


def _with_hooks(
    model: keras.Model, steering: Steering, plain: Function, make: Function, has_short_calls: bool
) -> Function:
    """The train function with the callbacks' hooks added, or `plain` if that will do."""
    if steering.traced is not None and steering.traced[0]() is plain:
        return steering.traced[1]
    # A stock function on TensorFlow would run the steps of a short call one by one.
    loops = has_short_calls and keras.backend.backend() == "tensorflow"
    if not steering.hooks and (isinstance(model, Driven) or not (loops or _own_hooks(model))):
        return _looped(model, plain, make, "train")
    compiled = _hooked(model, steering, make, has_short_calls)

    def function(*args: Any) -> Any:
        steering.has_run = True
        with steering.installed():
            return compiled(*args)

    steering.traced = weakref.ref(plain), marked(function, like=compiled)
    return function


def _looped(model: keras.Model, plain: Function, make: Function, kind: str) -> Function:
    """A function that `takes_any_count`, in place of one that Keras has made for a stock model."""
    # By its globals, since a user's wrapper may have copied `__module__`.
    module = getattr(plain, "__globals__", {}).get("__name__", "")
    is_own = module.startswith(("keras.", "kerasx."))
    return backend.looped(model, plain, kind) if is_own and functions.is_keras_own(make) else plain


def _replace_stale_function(model: keras.Model, steering: Steering | None, make: Function) -> None:
    """Replaces the model's train function, whose trace may hold a schedule as it was.

    The function of `steering` reads a reduction from a variable, so its trace stays in use.
    """
    traced = steering and steering.traced
    if not (steering and traced and model.train_function and traced[0]() is model.train_function):
        functions.set_train_function(model, None)
        return

    @functools.cache
    def remade() -> Function:  # Not before its first call: JAX would reuse the old trace.
        return functions.made_from(model, make, model.train_step)

    def function(*args: Any) -> Any:
        return remade()(*args)

    steering.traced = weakref.ref(function), traced[1]
    functions.set_train_function(model, marked(function, like=model.train_function))


def reductions_of(model: keras.Model) -> list[float]:
    """For each optimizer, the factor by which callbacks have reduced its schedule."""
    return [reduced.factor_of(private.schedule_of(o)) for o in _optimizers.all_optimizers(model)]


def _settings(model: keras.Model) -> list[object]:
    found: list[object] = []
    for part in _optimizers.all_optimizers(model):
        source, own = private.schedule_of(part), vars(part).items()
        found.append(None if isinstance(source, keras.Variable) else id(source))
        found.append({n: x for n, x in own if n[0] != "_" and isinstance(x, int | float | None)})
    return found
