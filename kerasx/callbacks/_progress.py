"""What `Resume` adds to the inventory: how far the run has come, in its epochs and its data.

- "history": pairs of an epoch and its logs.
- "events": lists of a kind, an epoch, a step and a message. They are restored with the rest, so a
  run that repeats steps has their events once.
- "shuffles": the counter behind Keras's own shuffling.
- "generators": the random generators that the data and the user's callbacks hold.
- "counters": the batches that `TensorBoard` and `ModelCheckpoint` have counted.
- "in_epoch": each replica's metrics, the learning rates last used, the last batch's logs, and
  whether a callback has asked to stop.
- "workers": for each worker but the chief, its random states, "generators" and "data", as the bytes
  of a zip file.

A run that resumes inside an epoch calls `on_epoch_begin`, since many callbacks cannot do without
it. The state is then restored once more, to undo what that changed.
"""

import warnings
from collections.abc import Callable

import keras
import numpy as np

from kerasx._keras import iterators
from kerasx._util import _constants, _variables
from kerasx._util._types import Part, State
from kerasx.backends import backend
from kerasx.data import randomness
from kerasx.data.position import ResumableFeed
from kerasx.data.sources import validation_doubt
from kerasx.loop import order
from kerasx.loop.run import Run
from kerasx.runs import migrations
from kerasx.runs.encoding import seal, storable, unseal
from kerasx.state.inventory import RANDOM, by_path

_OF_EACH_WORKER = (*RANDOM, "data", "generators")
_OTHER_WORKERS = (
    "The run was saved by {} workers that each read their own data. With another number it goes "
    "on, but not exactly."
)


class Progress:
    """Adds its parts to the run's inventory, and takes up an epoch in its middle."""

    def __init__(self, run: Run, is_verbose: bool, on_skip: Callable[[], None]) -> None:
        feed = run.feed
        assert isinstance(feed, ResumableFeed)
        self._run, self._feed, self._has_warned = run, feed, False
        self._resumed: State | None = None
        feed.is_verbose, feed.on_skip = is_verbose, on_skip
        parts, iterator = run.inventory.parts, feed.iterator
        parts["data"] = feed
        parts["history"] = Part(lambda: run.history, run.history.replace)
        parts["events"] = Part(lambda: run.events, run.events.replace)
        parts["shuffles"] = Part(
            lambda: iterators.shuffles(iterator), lambda n: iterators.set_shuffles(iterator, n)
        )
        parts["generators"] = by_path(self._generators)
        parts["counters"] = run.counters
        parts["total_batches"] = Part(lambda: feed.total, lambda n: setattr(feed, "total", n))

    def in_epoch(self) -> State:
        """What only a save in mid-epoch has. All workers must call it."""
        run = self._run
        return {
            "metrics": backend.running_sums(run.model).get_state(),
            "rates": list(run.steering.rates.variables),
            "logs": storable(run.logs or {}),
            "stops": bool(run.model.stop_training),
        }

    def of_other_workers(self) -> State:
        """The random state and data position of each worker but the chief. All must call it."""
        run = self._run
        if run.workers.count == 1:
            return {}
        _, *others = run.workers.bytes_of(seal(run.inventory.save(*_OF_EACH_WORKER)))
        return {"workers": others}

    def restore(self, state: State) -> None:
        run = self._run
        if len(others := state.get("workers", ())) + 1 != run.workers.count:
            if not run.has_global_batches and run.is_chief:
                warnings.warn(_OTHER_WORKERS.format(len(others) + 1), stacklevel=2)
        elif not run.is_chief:
            state = state | migrations.worker(unseal(np.asarray(others[run.workers.index - 1])))
        run.inventory.restore({"events": []} | state)
        if "reductions" not in state:
            migrations.restore_reductions(run.optimizers().values(), run.hooks)
        if "data" not in state:
            self._feed.assume(len(run.history))
        for history in (c for c in run.callbacks if isinstance(c, keras.callbacks.History)):
            run.fill_history(history)
        run.latest = run.history[-1] if run.history else run.latest
        if state["batches"] is not None:
            self._resumed = resumed = dict(state)
            # The events that are recorded while the run is restored outlast the second restoring.
            run.defer(lambda: resumed.update(events=list(run.events)), order.Later.SAVE)
            if len(state["in_epoch"]["metrics"]) != len(run.model.metrics_variables):
                run.build(everything=True)  # TensorFlow leaves metrics to the first step.

    def warn_if_not_exact(self) -> None:
        if self._has_warned:
            return
        self._has_warned, given = True, self._run.arguments
        validation = given["validation_data"], given["validation_steps"]
        if doubt := self._feed.doubt() or validation_doubt(*validation):
            warnings.warn(
                f"kerasx cannot restore the order of this data: {doubt}. A resumed run would be "
                "valid, but not exact.",
                stacklevel=2,
            )

    def begin_epoch(self) -> None:
        """Takes up an epoch in its middle, if the checkpoint is from there."""
        state, self._resumed, run = self._resumed, None, self._run
        if state is not None:
            # The save has had this epoch's `on_epoch_begin`, so what its repeat did is undone.
            run.inventory.restore(state)
            run.follow_hooks()  # An average may cover more weights than the saved one did.
            self._restore_sums(_constants.loaded(state["in_epoch"]))
            run.model.stop_training = state["in_epoch"].get("stops", False)
            self._feed.resume_at, run.is_irregular = state["batches"], True
            _variables.release_memory(run.model.weights)

    def _restore_sums(self, state: State) -> None:
        model, self._run.logs = self._run.model, state["logs"]
        self._run.steering.rates.set_used(state["rates"])
        shapes = [tuple(variable.shape) for variable in model.metrics_variables]
        if shapes == [sums.shape[1:] for sums in state["metrics"]]:
            backend.running_sums(model).set_state(state["metrics"])
        else:
            warnings.warn(
                "The metrics are not those that were saved, so this epoch's logs cover only its "
                "remaining batches.",
                stacklevel=2,
            )

    def _generators(self) -> dict[str, Part]:
        """Those of the data and of the user's callbacks."""
        run = self._run
        holders = {name: run.arguments[name] for name in ("x", "validation_data")}
        for callback in filter(order.is_users, run.callbacks):
            name = type(callback).__name__
            holders[f"{name} {sum(key.split()[0] == name for key in holders)}"] = callback
        found = [randomness.held_by(name, holder, run.model) for name, holder in holders.items()]
        return {path: part for parts in found for path, part in parts.items()}
