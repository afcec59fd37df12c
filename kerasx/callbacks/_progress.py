"""What `Resume` adds to the inventory: how far the run has come, in its epochs and its data."""

import copy
import warnings

import keras
import numpy as np

from kerasx import _constants, _variables
from kerasx._keras import fit as private
from kerasx._types import Part, State
from kerasx.backends import backend
from kerasx.fitting import order
from kerasx.fitting.run import Run
from kerasx.reading import loaders
from kerasx.reading.cursor import Cursor
from kerasx.reading.position import Position
from kerasx.reading.sources import Source, validation_doubt
from kerasx.state import held
from kerasx.state.encoding import seal, storable, unseal
from kerasx.state.inventory import RANDOM, Stateful, by_path

_OF_EACH_WORKER = (*RANDOM, "data", "generators")
_OTHER_WORKERS = (
    "The run was saved by {} workers that each read their own data. With another number it goes "
    "on, but not exactly."
)


class Progress:
    """Adds its parts to the run's inventory, and takes up an epoch in its middle."""

    def __init__(self, run: Run, cursor: Cursor, source: Source, verbose: bool) -> None:
        self._run, self.cursor, self._has_warned = run, cursor, False
        self._resumed: State | None = None
        parts, iterator = run.inventory.parts, cursor.iterator
        random = {name: Part(parts[name].get_state, parts[name].set_state) for name in RANDOM}
        random |= self._state_in("x", run.call["x"])
        self._position = parts["data"] = Position(cursor, run.call["x"], source, random, verbose)
        parts["history"] = Part(lambda: run.history, run.history.replace)
        parts["shuffles"] = Part(
            lambda: private.shuffles(iterator), lambda count: private.set_shuffles(iterator, count)
        )
        parts["generators"] = by_path(self._generators)
        parts["counters"] = run.counters
        parts["total_batches"] = Part(lambda: cursor.total, lambda n: setattr(cursor, "total", n))
        run.cleanup.enter_context(self._position.following())
        cursor.on_begin.insert(0, self._begin_epoch)

    def in_epoch(self) -> State:
        """What only a save in mid-epoch has. All workers must call it."""
        run = self._run
        return {
            "metrics": backend.running_sums(run.model).get_state(),
            "rates": list(run.steering.rates.variables),
            "logs": storable(self.cursor.logs or {}),
        }

    def of_other_workers(self) -> State:
        """What those have for themselves, beside the chief's. All workers must call it."""
        run = self._run
        if run.workers.count == 1:
            return {}
        _, *others = run.workers.bytes_of(seal(run.inventory.save(*_OF_EACH_WORKER)))
        return {"workers": others}

    def restore(self, state: State) -> None:
        run = self._run
        if len(others := state.get("workers", ())) + 1 != run.workers.count:
            if not run.call.has_global_batches and run.is_chief:
                warnings.warn(_OTHER_WORKERS.format(len(others) + 1), stacklevel=2)
        elif not run.is_chief:
            state = state | unseal(np.asarray(others[run.workers.index - 1]))
        run.inventory.restore(state)
        if "reductions" not in state:  # Before format 3, only the callbacks held them.
            run.reduce_by_cuts()
        if "data" not in state:
            self._position.assume(len(run.history))
        for history in (c for c in run.callbacks if isinstance(c, keras.callbacks.History)):
            run.retell(history)
        run.latest = run.history[-1] if run.history else run.latest
        if state["batches"] is not None:
            self._resumed = state
            if len(state["in_epoch"]["metrics"]) != len(run.model.metrics_variables):
                run.build(everything=True)  # TensorFlow leaves metrics to the first step.

    def warn_if_not_exact(self) -> None:
        if self._has_warned:
            return
        self._has_warned, call = True, self._run.call
        validation = call["validation_data"], call["validation_steps"]
        if doubt := self._position.doubt() or validation_doubt(*validation):
            warnings.warn(
                f"kerasx cannot restore the order of this data: {doubt}. A resumed run would be "
                "valid, but not exact.",
                stacklevel=2,
            )

    def _begin_epoch(self) -> None:
        state, self._resumed, run = self._resumed, None, self._run
        if state is not None:
            # Once more: the save has had this epoch's `on_epoch_begin`, and Keras has repeated it.
            run.inventory.restore(state)
            self._restore_sums(_constants.loaded(state["in_epoch"]))
            run.model.make_train_function()
            _variables.release_memory(run.model.weights)
        self._position.begin_epoch(state["batches"] if state else 0)

    def _restore_sums(self, state: State) -> None:
        model, self.cursor.logs = self._run.model, state["logs"]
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
        holders = {name: run.call[name] for name in ("x", "validation_data")}
        for callback in filter(order.is_users, run.callbacks):
            name = type(callback).__name__
            holders[f"{name} {sum(key.split()[0] == name for key in holders)}"] = callback
        found = [self._state_in(name, holder) for name, holder in holders.items()]
        return {path: part for parts in found for path, part in parts.items()}

    def _state_in(self, name: str, holder: object) -> dict[str, Part]:
        found = held.generators_in(name, holder, self._run.model) | loaders.generators(name, holder)
        if isinstance(holder, keras.utils.PyDataset) and isinstance(holder, Stateful):
            found[name] = Part(
                lambda: copy.deepcopy(_variables.detached(holder.get_state())),
                lambda state: holder.set_state(copy.deepcopy(state)),
            )
        return found
