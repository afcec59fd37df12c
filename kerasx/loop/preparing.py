"""Sets up a `fit` that kerasx's loop runs, and cleans up after it."""

import contextlib
import warnings

import keras
from keras.callbacks import CallbackList, History

from kerasx._keras import fit as private
from kerasx._keras import guard
from kerasx._keras.seeds import follow_global_seed
from kerasx._util import _checks, _interrupts
from kerasx._util._patching import setting
from kerasx._util._types import Arguments
from kerasx._util._variables import unique
from kerasx.backends.base import Driven
from kerasx.data.batching import FromArrays, Reading, current_reading
from kerasx.data.feed import Feed
from kerasx.data.position import ResumableFeed
from kerasx.loop import order, sharing, signals, tasks, updates
from kerasx.loop.arguments import FitArguments
from kerasx.loop.callback import Callback
from kerasx.loop.ema import unshare_averages
from kerasx.loop.evaluation import Validation
from kerasx.loop.fit import train
from kerasx.loop.run import Run
from kerasx.loop.worker_checks import WorkerChecks

# Marks a model that a range test has built. Its next `fit` still reads the batch that Keras would
# have built it on, because on torch that draws a random number.
BUILT_EARLY = "kerasx_built_early"
_KNOWN_ARGUMENTS = {
    *("x", "y", "sample_weight", "class_weight", "batch_size", "shuffle", "steps_per_epoch"),
    *("epochs", "initial_epoch", "verbose", "callbacks", "validation_data", "validation_split"),
    *("validation_steps", "validation_batch_size", "validation_freq"),
}


def fit(
    model: keras.Model, arguments: FitArguments, listed: order.Callbacks, ours: list[Callback]
) -> History:
    """`listed` are all callbacks, and `ours` those of kerasx among them or inside them."""
    with contextlib.closing(Run(model, _checked(arguments), is_fit=True)) as run:
        enter = run.cleanup.enter_context
        enter(_interrupts.delaying())
        follow_global_seed(arguments["x"])
        shared = enter(sharing.shared("fit", model, arguments))
        run.has_global_batches = shared is None or shared.has_global_batches
        run.given = unique([*listed, *ours])
        # `Resume` first, so that the others know where the run begins.
        for callback in sorted(ours, key=lambda callback: callback._stage != order.Stage.LAST):
            callback._before_fit(run)
        enter(setting(current_reading, reading := Reading(trains=True, epoch=run.epoch)))
        with run.waiting(), signals.reading():
            validation = _open_data(run, reading)
        has_more = shared is not None or isinstance(model, Driven) or updates.uses_kerasx(model)
        if ours and not has_more and all(callback._keeps_stock_order for callback in ours):
            run.feed.seed = None
        is_silent = bool(shared or isinstance(model, Driven)) and not run.is_chief
        if shared is not None:
            listed = [*listed, shared, WorkerChecks(run)]
        callbacks = _callback_list(run, listed, is_silent)
        with updates.watched(run):
            train(run, callbacks, validation)
        unshare_averages(model)
        run.workers.numbers(0)  # Waits until the chief has written its files.
        return getattr(model, "history", None)  # A user's `CallbackList` may have none.


def batch_views(model: keras.Model, given: FitArguments, reading: Reading) -> Arguments:
    """The arguments that change so that `Batches` are read in this call's own order."""
    changed: Arguments = {}
    steps = "steps_per_epoch" if reading.trains else "steps"
    if isinstance(batches := given["x"], FromArrays):
        changed["x"], changed[steps] = batches.view(
            model, reading, given[steps], given["class_weight"]
        )
        changed |= {"shuffle": False, "class_weight": None} if reading.trains else {}
    if isinstance(batches := given["validation_data"], FromArrays):
        view = batches.view(model, Reading(), given["validation_steps"])
        changed["validation_data"], changed["validation_steps"] = view
    return tasks.preprocessed(model, given, changed)


def _checked(arguments: FitArguments) -> FitArguments:
    if unknown := arguments.keys() - _KNOWN_ARGUMENTS:
        raise guard.changed("run `fit`", f"it does not know the argument {', '.join(unknown)}")
    every = arguments["validation_freq"]
    if arguments.has_validation and (not isinstance(every, int | list) or every == 0):
        _checks.refuse("validation_freq", "a number of epochs, or a list of epochs", every)
    if (most := keras.config.max_epochs()) and most < arguments["epochs"]:
        warnings.warn(f"`keras.config.max_epochs` limits this fit to {most} epochs.", stacklevel=2)
        return FitArguments(arguments | {"epochs": most})
    return arguments


def _open_data(run: Run, reading: Reading) -> Validation:
    """Gives the run its feed, and builds the model on that."""
    model = run.model
    read = FitArguments(run.arguments | batch_views(model, run.arguments, reading))
    if read["validation_split"] and read["validation_data"] is None:
        arrays = read["x"], read["y"], read["sample_weight"]
        arrays, read["validation_data"] = private.split(arrays, read["validation_split"])
        read["x"], read["y"], read["sample_weight"] = arrays
    validation = Validation(model, read)
    if run.is_resumable:
        run.feed = ResumableFeed(model, read, reading, run.arguments)
    else:
        run.feed = Feed(model, read, reading)
    run.feed.build_model(peek=vars(model).pop(BUILT_EARLY, False))
    return validation


def _callback_list(run: Run, listed: order.Callbacks, is_silent: bool) -> CallbackList:
    """A list of all callbacks. If the user gave a `CallbackList`, it is that one."""
    given, verbose = run.arguments["callbacks"], 0 if is_silent else run.arguments["verbose"]
    here = listed if run.is_chief else order.without_writers(listed)
    if isinstance(given, CallbackList):
        if list(map(id, order.flatten(given))) != list(map(id, here)):
            run.cleanup.callback(setattr, given, "callbacks", given.callbacks)
            given.callbacks = here
            given.set_model(run.model)
            given.set_params(given.params)
        return given
    params = {
        "verbose": verbose,
        "epochs": run.arguments["epochs"],
        "steps": run.feed.announced_steps,
    }
    # As one flat list, from which Keras tells whether it may run hooks on other threads.
    return CallbackList(
        here,
        add_history=True,
        add_progbar=verbose != 0,
        model=run.model,
        **params,
    )
