"""Gives the saved state of a run's optimizers to those that the script has now."""

import contextlib
import dataclasses
import enum
import math
from typing import Any

import keras
import numpy as np

from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._patching import together
from kerasx._util._types import State, Variables
from kerasx.backends import backend
from kerasx.callbacks._base_rates import BaseRates
from kerasx.loop import order
from kerasx.loop.run import Run
from kerasx.runs import optimizers as stored
from kerasx.runs.optimizers import Saved, label
from kerasx.runs.settings import rounded
from kerasx.state import optimizers, slots
from kerasx.step.rates import RateReduction

_OTHER_KIND = (
    "{folder} holds a run with a different optimizer: it has {saved} where this one has {now}. To "
    "continue with fresh optimizer state, pass `reset_optimizer=True`."
)
_UNKNOWN_SLOTS = (
    "{folder} holds a run with a different optimizer, or other trainable weights, and the release "
    "that saved it did not note which state belongs to which weight. Train one step with the "
    "former settings first, or pass `reset_optimizer=True` to continue with fresh optimizer state."
)


def describe(run: Run, rates: BaseRates, own_slots: dict[str, dict[str, int]]) -> State:
    """What a checkpoint holds under "slots"."""
    parts, found = optimizers.by_key(run.model), stored.describe(run.model, own_slots)
    cuts = [hook for hook in run.hooks if isinstance(hook, RateReduction)]
    for key, record in found.items():
        own = [cut.product for cut in cuts if cut.optimizer is parts[key]]
        record.cut = math.prod(_variables.to_numpy(product).item() for product in own)
        record.base, record.began = rates.bases.get(key), rates.began.get(key, 0)
    return {key: vars(record) for key, record in found.items()}


def build_as_saved(model: keras.Model, saved: dict[str, Saved]) -> None:
    """Builds the optimizers that a user's `train_step` had built in the saved run."""
    for key, part in optimizers.by_key(model).items():
        trained = saved[key].trained if key in saved else None
        if part.built or trained is None or isinstance(part, _optimizers.OptimizerGroup):
            continue
        places = [place for place in trained if isinstance(place, int)]
        optimizers.build(model, key, part, places if places == trained else None)


class Setter(enum.Enum):
    """What is known of a callback that writes float learning rates."""

    NONE = enum.auto()
    SETS = enum.auto()  # A `LearningRateScheduler` that ignores the rate that it is given.
    SCALES = enum.auto()  # One that does not.
    REMOVED = enum.auto()  # A scheduler, or a callback of the user's, which may have done so.


def _setter(run: Run, state: State, had_scheduler: bool) -> Setter:
    for callback in run.callbacks if had_scheduler else ():
        if isinstance(callback, keras.callbacks.LearningRateScheduler):
            with contextlib.suppress(TypeError):  # As in Keras, it may take the epoch alone.
                if callback.schedule(run.epoch, 1.0) != callback.schedule(run.epoch, 0.5):
                    return Setter.SCALES
            return Setter.SETS
    # While any code of the user's is left, the rate may be its work.
    has_code = any(map(order.is_users, run.given)) or _optimizers.has_users_step(run.model)
    is_gone = had_scheduler or (state["other_callbacks"] and not has_code)
    return Setter.REMOVED if is_gone else Setter.NONE


@dataclasses.dataclass
class _Start:
    """An optimizer whose state is partly new: see `slots.start_weights`."""

    part: keras.Optimizer
    earlier: Variables
    fresh: Variables


class Refit:
    """Rewrites a saved state so that it fits the run's optimizers, weight by weight.

    An optimizer keeps its count of updates in any case, so that schedules go on.

    Attributes:
        changes: What the settings do not show of the differences, in words.
        has_changed: Whether the optimizers get anything but exactly the saved state.
        joined: The weights that are trained now and were not.
        waiting: For each optimizer that accumulates no longer, the mean of the gradients that
            were waiting for an update.
    """

    def __init__(self, run: Run, state: State, rates: BaseRates) -> None:
        self._run, self._state, self._rates = run, state, rates
        self._had_scheduler = state["settings"].get("LearningRateScheduler", "[]") != "[]"
        self._setter = _setter(run, state, self._had_scheduler)
        self._saved = stored.read(state)
        self._parts, self._places = optimizers.by_key(run.model), stored.places_in(run.model)
        self._arrays, self._values = stored.flat(state), dict[int, Any]()
        self._reductions: dict[keras.Optimizer, float] = {}
        self._first_steps: dict[keras.Optimizer, list[tuple[int, int]]] = {}
        self._starts: list[_Start] = []
        self.changes, self.has_changed = list[str](), False
        self.joined: list[keras.Variable] = []
        self.waiting: dict[keras.Optimizer, list[Any]] = {}

    def numbers(self) -> dict[int, int]:
        """For the number that each saved optimizer has in the settings, its present one."""
        now = stored.numbers_in(self._run.model)
        return {
            record.index: now[self._parts[key]]
            for key, record in self._saved.items()
            if record.index is not None and self._parts.get(key) in now
        }

    def apply(self, folder: str, may_reset: bool, must_reset: bool) -> None:
        """Rewrites the state, and changes nothing else.

        Args:
            folder: Where it is from, for messages.
            may_reset: Whether an optimizer of another kind is to start with fresh state.
            must_reset: Whether all are.
        """
        gone = [record for key, record in self._saved.items() if key not in self._parts]
        for key, part in self._parts.items():
            record, kind = self._saved.get(key), stored.kind_of(part)
            if record is None and _optimizers.is_leaf(part):
                record = next((other for other in gone if other.is_leaf), None)
            is_other = record is not None and (key not in self._saved or record.kind != kind)
            if record is None:
                self.changes.append(f"the optimizer {kind} was added")
            elif is_other or record.slots is None:
                if not may_reset:
                    message = _OTHER_KIND if is_other else _UNKNOWN_SLOTS
                    raise ValueError(message.format(folder=folder, saved=record.kind, now=kind))
                is_other = True
            if record and record.is_leaf and (is_other or must_reset):
                self.changes.append(f"the optimizer was {record.kind} and is a fresh {kind}")
            self._fit(key, part, record, is_other or must_reset)
        self.changes += [f"the optimizer {record.kind} was removed" for record in gone]
        self.has_changed |= bool(self.changes)
        self._rewrite()

    def start_new_state(self) -> None:
        """Gives each variable with no saved value its first one, from the restored weights."""
        if not self._starts:
            return
        model = self._run.model
        with together(average.showing(False) for average in self._run.averages):
            for start in self._starts:
                # A user's optimizer may have no config. Its slots then stay as they were built.
                with contextlib.suppress(TypeError, NotImplementedError):
                    if start.fresh and _optimizers.is_leaf(start.part):
                        first = optimizers.initial_values(model, start.part)
                        values = dict(zip(map(id, start.part.variables), first, strict=True))
                        _variables.assign(start.fresh, [values[id(v)] for v in start.fresh])
                if isinstance(start.part, _optimizers.FollowsWeights) and not start.earlier:
                    start.part._restart()
                slots.start_weights(start.part, start.earlier, start.fresh)

    def update_by_waiting_gradients(self) -> None:
        """Makes one update of the micro-batches that have no accumulator to wait in any more."""
        waiting, self.waiting, model = self.waiting, {}, self._run.model
        for leaf, means in waiting.items():
            outer = next(
                p for p in self._parts.values() if [*_optimizers.leaves(p).values()] == [leaf]
            )
            with self._run.steering.installed():
                backend.apply_outside_step(model, outer, means, private.trained_variables(leaf))

    def _fit(self, key: str, part: keras.Optimizer, record: Saved | None, is_reset: bool) -> None:
        own, trained = stored.labelled(part, self._places), stored.trained_by(part, self._places)
        saved = {name: self._arrays[i] for name, i in ((record and record.slots) or {}).items()}
        was_trained = (record and record.trained) or []
        if is_reset:
            kept = (slots.ITERATION, slots.LEARNING_RATE, slots.ACCUMULATOR)
            saved = {name: value for name, value in saved.items() if name.split("|")[0] in kept}
        elif record and was_trained == trained and _is_same_layout(part, record, own):
            saved = dict(zip(own, saved.values(), strict=True))  # Keras may have renamed them.
        elif was_trained and was_trained != trained:
            slots.check(part)
        restarted = _drop_slots_of_changed_rules(own, saved)
        if record and record.is_leaf:
            updates = self._fit_count(part, record, saved, trained)
            self._fit_rate(key, part, record, saved)
            steps = dict(self._saved_for(record, "first_steps", ()))
            firsts = {} if is_reset else {w: steps.get(i, 0) for i, w in enumerate(was_trained)}
            firsts = {w: first for w, first in firsts.items() if str(w) not in restarted}
            self._first_steps[part] = [
                (i, first) for i, w in enumerate(trained) if (first := firsts.get(w, updates))
            ]
        self._values |= {id(own[name]): saved[name] for name in own.keys() & saved.keys()}
        fresh = [variable for name, variable in own.items() if name not in saved]
        fresh = _variables.without(fresh, [private.rate_source(part)])
        if part.built and (fresh or was_trained != trained):
            had = set(was_trained)
            weights = list(zip(private.trained_variables(part), trained, strict=True))
            earlier = [weight for weight, place in weights if place in had and not is_reset]
            self._starts.append(_Start(part, earlier, fresh))
            self.has_changed = True
            if record and record.is_leaf and record.trained is not None:
                self.joined += [weight for weight, place in weights if place not in had]

    def _fit_count(
        self, part: keras.Optimizer, record: Saved, saved: State, trained: list[int | str]
    ) -> int:
        """Converts the count of batches and the waiting gradients. Returns that of updates."""
        count = label(slots.ITERATION)
        before, now = record.micro_batches, part.gradient_accumulation_steps or 1
        updates, waiting = divmod(int(np.asarray(saved.get(count, record.began))), before)
        if before == now and count in saved:
            return updates
        weights = zip(trained, private.trained_variables(part), strict=True)
        sums = {label(slots.ACCUMULATOR, place, weight.shape): weight for place, weight in weights}
        # They stand for as large a part of the next update as they did, and at least one batch.
        left = min(max(round(waiting * now / before), 1), now - 1) if waiting else 0
        if waiting and not left:
            self.waiting[part] = [
                _scaled(saved[name], 1 / waiting) if name in saved else np.zeros(w.shape, w.dtype)
                for name, w in sums.items()
            ]
        elif waiting:
            saved |= {name: _scaled(saved[name], left / waiting) for name in sums.keys() & saved}
        saved[count], self.has_changed = updates * now + left, True
        return updates

    def _fit_rate(self, key: str, part: keras.Optimizer, record: Saved, saved: State) -> None:
        base, name = self._rates.bases.get(key), label(slots.LEARNING_RATE)
        factor, setter = self._factor(record), self._setter
        if base is None:
            self._reductions[part] = factor
            self.has_changed |= record.rate is not None
            return
        is_other_base = _differs(record.base, base)
        if record.rate is not None and (
            setter == Setter.SETS
            or not (is_other_base or setter == Setter.REMOVED)
            or math.isclose(record.rate, base * factor, rel_tol=1e-5)
        ):
            saved.setdefault(name, record.rate)
            return
        saved[name], self.has_changed = base * factor, True
        if factor != 1 or not is_other_base:
            self.changes.append(f"the learning rate in use is now {base * factor:.6g}")

    def _factor(self, record: Saved) -> float:
        """The product of the reductions so far.

        Callbacks other than kerasx's leave no account of theirs. What they have made of a float
        counts as one if it is lower than the base, but above 0.
        """
        if record.rate is None:
            return float(self._saved_for(record, "reductions", 1.0))
        ratio = record.rate / record.base if record.base else 0.0
        is_reduction = 0 < ratio <= 1 and not self._had_scheduler
        return (
            ratio
            if is_reduction or (ratio and self._setter == Setter.SCALES)
            else record.cut or 1.0
        )

    def _saved_for(self, record: Saved, part: str, default: Any) -> Any:
        values = self._state.get(part, ())
        return values[record.index] if record.index in range(len(values)) else default

    def _rewrite(self) -> None:
        def saved(variables: Variables) -> list[Any]:
            return [self._values.get(id(variable), variable) for variable in variables]

        now = self._run.inventory.save("optimizers", "more_optimizers")
        parts, state = _optimizers.all_optimizers(self._run.model), self._state
        state["optimizers"] = saved(now["optimizers"])
        state["more_optimizers"] = {path: saved(v) for path, v in now["more_optimizers"].items()}
        state["first_steps"] = [self._first_steps.get(part, []) for part in parts]
        if "reductions" in state or self.has_changed:
            state["reductions"] = [self._reductions.get(part, 1.0) for part in parts]
        accumulated = [key for key, record in self._saved.items() if record.micro_batches > 1]
        leaves = {key: part for key, part in self._parts.items() if _optimizers.is_leaf(part)}
        if accumulated != [key for key, leaf in leaves.items() if leaf.gradient_accumulation_steps]:
            state.pop("accumulated", None)


def _drop_slots_of_changed_rules(own: State, saved: State) -> set[str]:
    """Restarts each weight for which a `Rule` now needs further slots. Returns their places."""
    weights = {name: name.split("|")[1] for name in own if name.startswith("_state ")}
    restarted = {weight for name, weight in weights.items() if name not in saved}
    for name in (name for name, weight in weights.items() if weight in restarted):
        saved.pop(name, None)
    return restarted


def _is_same_layout(part: keras.Optimizer, record: Saved, own: State) -> bool:
    def shapes(labels: State) -> list[str]:
        return [name.rpartition("|")[2] for name in labels]

    if not record.is_leaf:
        return shapes(own) == shapes(record.slots or {})
    now = (
        bool(part.gradient_accumulation_steps),
        bool(part.use_ema),
        stored.float_rate(part) is None,
    )
    before = record.micro_batches > 1, record.use_ema, record.rate is None
    return now == before and shapes(own) == shapes(record.slots or {})


def _differs(saved: float | None, now: float) -> bool:
    """A base that the checkpoint does not know is taken to be the same."""
    return saved is not None and rounded(saved) != rounded(now)


def _scaled(value: Any, factor: float) -> Any:
    array = value.array if _variables.is_sharded(value) else np.asarray(value)
    return (array * factor).astype(array.dtype)
