"""The entry point. Importing it wraps Keras's `fit`, `evaluate` and `predict`."""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from typing import Any

import keras
from keras.callbacks import CallbackList, History

from kerasx import _checks, _optimizers
from kerasx._keras import guard, optimizers
from kerasx._keras.fit import intercept
from kerasx._patching import patched, setting
from kerasx._seeds import follow_global_seed
from kerasx._types import Arguments, Function, Logs
from kerasx._variables import unique
from kerasx.backends import backend
from kerasx.backends.base import Driven
from kerasx.data import FromArrays
from kerasx.fitting import order, sharing, tasks, totals, traces, updates
from kerasx.fitting.call import Call, Pause, named_arguments
from kerasx.fitting.callback import Callback, models_set
from kerasx.fitting.dispatcher import Dispatcher, end_own_loop
from kerasx.fitting.ema import unshare_averages, with_exact_swaps

# Marks a model that a range test has built. Its next `fit` still reads the batch that Keras would
# have built it on, because on torch that draws a random number.
BUILT_EARLY = "kerasx_built_early"
_entering = contextvars.ContextVar[tuple[object, ...]]("entering", default=())


def fit(model: keras.Model, *args: Any, **kwargs: Any) -> History:
    """Trains `model`, with the arguments and the result of `keras.Model.fit`.

    Once kerasx is imported, `model.fit(...)` does exactly the same, so use whichever you prefer.
    The training loop is Keras's own. Around it, kerasx:

    - puts the callbacks in a safe order, so that a checkpoint holds the validated weights;
    - checks its callbacks before any callback opens a file;
    - lets `Resume` choose the first epoch;
    - tells `kerasx.data.batches` the epoch, which decides the order of the examples;
    - releases locks and signal handlers, however the call ends.

    A subclass's own `fit`, and any library that wraps Keras's `fit`, still runs first, and once.

    Args:
        model: A compiled model: a plain `keras.Model`, or one of kerasx's.
        *args: The positional arguments of `keras.Model.fit`: `x`, `y`, `batch_size` and so on.
        **kwargs: The keyword arguments of `keras.Model.fit`, such as `epochs`, `callbacks` and
            `validation_data`.

    Returns:
        The `keras.callbacks.History` of the run. With `Resume` it also holds the epochs that were
            trained before a restart.

    Raises:
        ValueError: If `model` is not a `keras.Model`, or a kerasx callback cannot work with this
            model, these arguments or the other callbacks.
        RuntimeError: If the model's own `fit` method calls `kerasx.fit`, which would call it again.
            It must call `super().fit`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x, y = np.ones((4, 1)), np.ones(4)
        >>> halve = kerasx.callbacks.ExponentialDecay(2.0)
        >>> history = kerasx.fit(model, x, y, epochs=3, callbacks=[halve], verbose=0)
        >>> [round(rate, 3) for rate in history.history["learning_rate"]]
        [0.1, 0.05, 0.025]
    """
    if not isinstance(model, keras.Model):
        _checks.refuse("model", "a keras.Model", model)
    if _entering.get() == (model, Call.current()):
        raise RuntimeError("`kerasx.fit` calls `model.fit`, so that must call `super().fit`.")
    with setting(_entering, (model, Call.current())):
        return model.fit(*args, **kwargs)


def _fit(keras_fit: Function, model: keras.Model, *args: Any, **kwargs: Any) -> History:
    given = named_arguments(keras_fit, args, kwargs)
    end_own_loop(model)
    whole, brought = given.get("callbacks"), list(dict.fromkeys(_brought_by(model)))
    listed = unique([*brought, *order.flatten(whole)])
    is_ours = isinstance(model, Driven) or updates.uses_kerasx(model)
    listed = with_exact_swaps(listed) if is_ours else listed
    ours = unique(callback for holder in listed for callback in _inside(holder, set()))
    with Call("fit", model, given).running() as call:
        call.cleanup.enter_context(traces.kept_current(model, bool(ours) or is_ours))
        follow_global_seed(call["x"])
        shared = sharing.begin(call, bool(ours) or is_ours)
        is_silent = _is_silent(model, bool(shared))
        call.callbacks, peek = unique([*listed, *ours]), vars(model).pop(BUILT_EARLY, False)
        if peek or isinstance(model, Driven) or not all(map(order.is_stock, listed)):
            call.watch_build(peek)
        # `Resume` first, so that the others know where the run begins.
        for callback in sorted(ours, key=lambda callback: callback._stage != order.Stage.LAST):
            callback._before_fit(call)
        arguments = given | ({"verbose": 0} if is_silent else {}) | _views(call)
        if call.data is not None and call.data is not call["x"]:
            arguments["x"] = call.data
        # A user's dataset may have `Batches` inside it.
        keeper = [_Keeper(call)] if ours or isinstance(call["x"], keras.utils.PyDataset) else []
        keeper = [*keeper, *shared]
        if isinstance(whole, CallbackList) and not brought:
            here = order.without_writers(whole.callbacks) if is_silent else whole.callbacks
            call.cleanup.enter_context(patched(whole, callbacks=[*here, *keeper]))
        elif keeper or brought or isinstance(model, Driven):
            # As one flat list, from which Keras tells whether it may run hooks on other threads.
            here = listed if backend.workers(model).is_chief else order.without_writers(listed)
            arguments["callbacks"] = [*here, *keeper]
        try:
            with updates.watched(call) if ours or is_ours else contextlib.nullcontext():
                history = keras_fit(model, **arguments | {"initial_epoch": call.epoch})
        except Pause:
            history = _end_early(call)
        if ours or is_ours:
            unshare_averages(model)
        if ours or is_ours or shared:
            backend.workers(model).numbers(0)  # Waits until the chief has written its files.
        return history


def _end_early(call: Call) -> History:
    """Ends a paused `fit` as Keras ends one after its last epoch."""
    model = call.model
    if keras.backend.backend() == "torch":
        model.eval()
    if keras.backend.backend() != "jax" and isinstance(model.optimizer, keras.Optimizer):
        model.optimizer.finalize_variable_values(model.trainable_weights)  # JAX's has done so.
    call.end_training()
    return model.history


def _evaluate_or_predict(method: Function, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(method, args, kwargs)
    with Call(method.__name__, model, given).running() as call:
        is_silent = _is_silent(model, bool(sharing.begin(call, isinstance(model, Driven))))
        return method(model, **given | ({"verbose": 0} if is_silent else {}) | _views(call))


def _set_model(method: Function, callbacks: CallbackList, model: keras.Model | None) -> None:
    """Hands a callback list to a `Dispatcher` if it holds a kerasx callback.

    One that is hidden inside a user's callback is noticed when `set_model` is passed on to it.
    """
    dispatched = list(map(type, callbacks.callbacks)) == [Dispatcher]
    if not dispatched and any(isinstance(c, Callback) for c in order.flatten(callbacks)):
        callbacks.callbacks, dispatched = [Dispatcher(callbacks.callbacks)], True
    before = models_set.get()
    method(callbacks, model)
    if not dispatched and models_set.get() != before:
        callbacks.callbacks = [Dispatcher(callbacks.callbacks, model)]


class _Keeper(keras.callbacks.Callback):
    """Records the epoch in the `Call`, even with no `Dispatcher`.

    It also raises if a `Resume` has had epochs skipped, and was then never called to restore them.
    """

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._call.must_restore:
            raise RuntimeError(
                "A callback holds a `Resume`, but does not pass `set_model` and `on_train_begin` "
                "on to it. List the `Resume` in `callbacks` itself."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._call.epoch = epoch


def _brought_by(model: keras.Model) -> Iterator[keras.callbacks.Callback]:
    """The callbacks that the model, its optimizers and their schedules need."""
    parts = _optimizers.all_optimizers(model)
    yield from totals.needed_by(parts)
    for part in (model, *parts, *map(optimizers.schedule_of, parts)):
        if isinstance(part, order.BringsCallbacks):
            yield from part._brought_callbacks()


def _inside(holder: keras.callbacks.Callback, seen: set[int]) -> Iterator[Callback]:
    """The kerasx callbacks that `holder` is, or that a user's callback keeps as attributes."""
    if isinstance(holder, Callback):
        yield holder
    elif id(holder) not in seen:
        seen.add(id(holder))
        for value in vars(holder).values():
            value = list(value.values()) if isinstance(value, dict) else value
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, keras.callbacks.Callback):
                    yield from _inside(item, seen)


def _is_silent(model: keras.Model, is_shared: bool) -> bool:
    return (is_shared or isinstance(model, Driven)) and not backend.workers(model).is_chief


def _views(call: Call) -> Arguments:
    """The arguments that change so that `Batches` are read in this call's own order."""
    changed: Arguments = {}
    steps = "steps_per_epoch" if call.name == "fit" else "steps"
    validation = Call("evaluate", call.model, {})
    for data, count, reader in (
        ("x", steps, call),
        ("validation_data", "validation_steps", validation),
    ):
        if isinstance(batches := call[data], FromArrays):
            changed[data], changed[count] = batches.view(reader, call[count])
    if call.name == "fit" and "x" in changed:
        changed |= {"shuffle": False, "class_weight": None}
    return tasks.preprocessed(call, changed)


_self, *_parameters = inspect.signature(keras.Model.fit).parameters.values()
fit.__signature__ = inspect.Signature([_self.replace(name="model"), *_parameters])  # type: ignore[attr-defined]
guard.warn_if_untested(keras.__version__)
intercept(keras.Model, "fit", _fit)
intercept(keras.Model, "evaluate", _evaluate_or_predict)
intercept(keras.Model, "predict", _evaluate_or_predict)
intercept(CallbackList, "set_model", _set_model)
tasks.watch()
