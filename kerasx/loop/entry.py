"""The entry point. Importing it wraps Keras's `fit`, `evaluate` and `predict`.

It also wraps `CallbackList.set_model`, to notice kerasx's callbacks in any list; an optimizer's
call of its schedule, so that kerasx's schedules count updates; `set_random_seed`'s seeding of
Python, to remember the seed; and on JAX and torch Keras's serializer, which would import
TensorFlow. Features wrap more when they are first used: Keras's `train_step`, `compile` and loader
of saved state, and the methods of keras-hub's tasks.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from typing import Any

import keras
from keras.callbacks import CallbackList, History

from kerasx._keras import fit as private
from kerasx._keras import guard, iterators, optimizers, seeds, serializing
from kerasx._util import _checks, _optimizers
from kerasx._util._patching import setting
from kerasx._util._types import Function, T
from kerasx._util._variables import unique
from kerasx.backends import backend
from kerasx.backends.base import Driven
from kerasx.data.batching import FromArrays, Reading, current_reading
from kerasx.loop import evaluation, order, preparing, sharing, signals, tasks, totals, updates
from kerasx.loop.arguments import FitArguments, named_arguments
from kerasx.loop.callback import Callback, models_set
from kerasx.loop.dispatcher import Dispatcher, end_own_loop, stock_fit
from kerasx.loop.ema import with_exact_swaps
from kerasx.loop.run import Run
from kerasx.step import builder

_entering = contextvars.ContextVar[keras.Model | None]("entering", default=None)


def fit(model: keras.Model, *args: Any, **kwargs: Any) -> History:
    """Trains `model`, with the arguments and the result of `keras.Model.fit`.

    Once kerasx is imported, `model.fit(...)` does exactly the same, so use whichever you prefer.
    A call with nothing of kerasx in it runs Keras's loop. Any other runs kerasx's, which also:

    - puts the callbacks in a safe order, so that a checkpoint holds the validated weights;
    - checks its callbacks before any callback opens a file;
    - lets `Resume` choose the first epoch;
    - tells `kerasx.data.batches` the epoch, which decides the order of the examples;
    - releases locks and signal handlers, however the call ends.

    A subclass's own `fit`, or a library's wrapper of Keras's `fit`, runs once, around kerasx's.
    `kerasx.callbacks` has the rules for a second `fit`, and for compiling again.

    After Ctrl-C or an error, the model can be trained and saved as before. Ctrl-C waits for the
    step in progress, unless you press it twice.

    **Differences from Keras's loop**

    With a plain Keras model, and callbacks that change nothing, the weights and the history are
    Keras's bit for bit, except that:

    - The logs hold the learning rate.
    - On TensorFlow, shuffled arrays get a new order in each epoch.
    - A `PyDataset` gives the same batches with workers as without. Keras may begin an epoch with
      batches that are left over from the one before.
    - Data of unknown length is read to its end in every epoch. Keras stops at about the first
      epoch's length.
    - On JAX, an epoch that gets no batch leaves the model alone. Keras undoes what callbacks have
      changed since the last batch.
    - A call of `steps_per_execution` steps is split in two where the `every_steps` of `Resume` or
      `Rollback` falls due. Batch hooks are called for both parts.

    **Many steps in one call**

    kerasx runs up to 256 training or validation steps in each call of the compiled function, for
    about a tenth of a second. The results are those of single steps, and `steps_per_epoch`,
    `validation_steps` and each `every_steps` stay exact. A `steps_per_execution` above 1 is used as
    it is. Otherwise a call runs only one step:

    - if a callback must see every batch: one of yours with a batch hook, `TerminateOnNaN`, or a
      `ModelCheckpoint` or `TensorBoard` that acts on batches. Training and validation are judged
      separately. Add such a callback if you want single steps;
    - on JAX, with data from Python, whose code must not run ahead of the steps: a generator,
      `PyDataset`, `DataLoader`, Grain, or a `tf.data` pipeline that calls Python;
    - on TensorFlow, with such training data and `Resume`, which must be able to save the last step
      if the next batch never comes;
    - on torch, with `run_eagerly`, or with a `make_train_function` of your own;
    - on JAX, with NNX or `jit_compile=False`;
    - on several devices, unless the model is a trainer on TensorFlow;
    - for a trainer that was compiled with `steps_per_execution=1`.

    On JAX, a step with a convolution, or a model with under 1 KB of state, is looped in Python and
    not compiled into a loop. That still saves the callbacks' work between steps.

    **Gradient accumulation**

    A plain Keras model gives every accumulated batch the same weight, which is right only if they
    are of one size. `kerasx.Model`, trainers, GANs and ensembles make the update that one whole
    batch would give, as `kerasx.Model` describes.

    **keras-hub**

    A task's preprocessor runs on each batch, so `kerasx.data.batches` takes raw text as a NumPy
    array of strings. A preprocessor that draws random numbers, such as that of a masked language
    model, may draw other ones in a resumed run.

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
    if _entering.get() is model:
        raise RuntimeError("`kerasx.fit` calls `model.fit`, so that must call `super().fit`.")
    with setting(_entering, model):
        return model.fit(*args, **kwargs)


def _fit(keras_fit: Function, model: keras.Model, *args: Any, **kwargs: Any) -> History:
    """Runs kerasx's loop if the call has anything of kerasx in it, and else Keras's."""
    arguments = FitArguments(named_arguments(keras_fit, args, kwargs))
    end_own_loop(model)
    brought = list(dict.fromkeys(_brought_by(model)))
    listed = order.flatten([brought, arguments["callbacks"] or []])
    has_ours = isinstance(model, Driven) or updates.uses_kerasx(model)
    listed = with_exact_swaps(listed) if has_ours else listed
    ours = unique(x for c in listed for x in _inside(c, keras.callbacks.Callback, Callback, set()))
    has_ours |= bool(ours)
    wraps_batches = list(_inside(arguments["x"], keras.utils.PyDataset, FromArrays, set()))
    with setting(_entering, None), builder.kept_current(model, has_ours):
        is_ours = has_ours or wraps_batches or sharing.is_asked_for(arguments)
        if is_ours and model.compiled and keras.backend.backend() in iterators.CLASSES:
            return preparing.fit(model, arguments, listed, ours)
        try:
            with setting(stock_fit, (model, arguments)), setting(current_reading, None):
                return keras_fit(model, *args, **kwargs)
        finally:
            end_own_loop(model)


def _evaluate_or_predict(method: Function, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    given = FitArguments(named_arguments(method, args, kwargs))
    with contextlib.ExitStack() as stack:
        stack.enter_context(setting(current_reading, reading := Reading()))
        stack.enter_context(signals.reading())
        if isinstance(model, Driven) or sharing.is_asked_for(given):
            shared = stack.enter_context(sharing.shared(method.__name__, model, given))
            if (shared or isinstance(model, Driven)) and not backend.workers(model).is_chief:
                given["verbose"] = 0
        data = given["x"]
        given |= preparing.batch_views(model, given, reading)
        if isinstance(model, Driven) or Run.of(model) is not None:
            kind = "test" if method.__name__ == "evaluate" else "predict"
            if kind == "test" and model.compiled:
                given |= stack.enter_context(evaluation.paced(model, given, data))
            stack.enter_context(backend.keeping_state(model, kind))
        return method(model, **given)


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


def _brought_by(model: keras.Model) -> Iterator[keras.callbacks.Callback]:
    """The callbacks that the model, its optimizers and their schedules need."""
    parts = _optimizers.all_optimizers(model)
    yield from totals.needed_by(parts)
    for part in (model, *parts, *map(optimizers.schedule_of, parts)):
        if isinstance(part, order.BringsCallbacks):
            yield from part._brought_callbacks()


def _inside(holder: object, family: type, wanted: type[T], seen: set[int]) -> Iterator[T]:
    """`holder` if it is `wanted`, or else those that it keeps as attributes, within a `family`."""
    if isinstance(holder, wanted):
        yield holder
    elif isinstance(holder, family) and id(holder) not in seen:
        seen.add(id(holder))
        for value in vars(holder).values():
            value = list(value.values()) if isinstance(value, dict) else value
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, family):
                    yield from _inside(item, family, wanted, seen)


_self, *_parameters = inspect.signature(keras.Model.fit).parameters.values()
fit.__signature__ = inspect.Signature([_self.replace(name="model"), *_parameters])  # type: ignore[attr-defined]
guard.warn_if_untested(keras.__version__)
private.intercept(keras.Model, "fit", _fit)
private.intercept(keras.Model, "evaluate", _evaluate_or_predict)
private.intercept(keras.Model, "predict", _evaluate_or_predict)
private.intercept(CallbackList, "set_model", _set_model)
tasks.watch()
seeds.remember_global_seed()
serializing.avoid_importing_tensorflow()
