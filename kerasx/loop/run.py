"""One model's training: its arguments, its progress, and what its callbacks share."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence

import keras

from kerasx._keras import functions, models
from kerasx._keras.optimizers import batches_given
from kerasx._util import _checks, _optimizers, _paths, _variables
from kerasx._util._secrets import hidden
from kerasx._util._types import Arguments, Context, Function, Nested, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.backends.cluster import Workers
from kerasx.backends.portion import Portion
from kerasx.data.feed import Feed
from kerasx.loop import building, signals
from kerasx.loop.arguments import FitArguments
from kerasx.loop.order import Callbacks, Later, Participant, stage
from kerasx.loop.planned import Planned
from kerasx.runs import owners
from kerasx.runs.callbacks import CallbackStates, Counters
from kerasx.runs.encoding import Journal
from kerasx.runs.stores import Store
from kerasx.state.inventory import Inventory
from kerasx.step import builder
from kerasx.step.average import Average
from kerasx.step.steering import Steering

# Callbacks keep their last run for these. All else would keep the data or other callbacks alive.
_KEPT_ON_CLOSE = ("model", "root", "is_open", "started", "final_weights", "latest", "_steerings")
_runs_by_model: dict[int, list["Run"]] = {}


class Run:
    """A call of `fit`, or a user's own loop from `on_train_begin` to `on_train_end`.

    Each member of an ensemble has a run for its own callbacks, whose `root` is the ensemble's. What
    concerns the whole call is read from the root.

    Attributes:
        arguments: Those of `fit` as the user gave them, or the keywords of a `CallbackList`.
        is_fit: Whether kerasx's loop runs it. Only then does it have a `feed`.
        epoch: The epoch in progress, from 0. Before training, the one that will be first.
        begun: How many epochs had been begun before, by a checkpoint or `initial_epoch`.
        latest: The last epoch that has ended, and its logs.
        logs: Those of the latest call of the train function.
        is_paused: Makes the loop return between two steps, with no end of the epoch.
        is_irregular: Whether this epoch was begun in its middle, or has had steps undone.
        undone: How often steps have been undone.
        has_periods: Whether a callback acts after a number of steps.
        given: The callbacks given to `fit`, with those that they bring or hold.
        callbacks: The listed callbacks, in the order in which they are called.
        joined: Its kerasx callbacks, also those inside a user's callback.
        stoppers: The callbacks that have stopped the training.
        events: What has happened, as `(kind, epoch, step, message)`. Members share the root's.
        writers: The callback that writes to each path.
        before_writing: Is called before a callback writes a file.
        driven: The variables that a callback holds to a schedule.
        optional_logs: Prefixes of log names that some epochs rightly lack.
        quiet: Prefixes of log names that the progress bar leaves out.
        final_weights: Checksums of the weights that training ended with, and that `fit` left.
        has_global_batches: False if each worker reads batches of its own.
        cleanup: An exit stack that is closed when the run ends, in whichever way.
        is_resumable: Whether it has a `Resume`, which also sets the attributes below.
        must_restore: Whether `Resume` has found a checkpoint, and has yet to join the run.
        configs: The callbacks' arguments as the call began.
        revised: The callbacks that are new to the saved run, or have other arguments than in it.
        history: The epochs so far and their logs.
        journal: The folder, in which the rows appended to a CSV file are noted.
        save_now: Writes a checkpoint between two steps, and waits for that.
        waiting: Gives a context without training steps, in which a signal need not wait.
    """

    feed: Feed
    states: CallbackStates
    counters: Counters

    def __init__(
        self, model: keras.Model, arguments: Arguments, is_fit: bool, parent: "Run | None" = None
    ) -> None:
        self.model, self.arguments, self.is_fit = model, FitArguments(arguments), is_fit
        self.root: Run = parent or self
        self.is_open, self.started = True, False
        self.epoch: int = self.arguments["initial_epoch"]
        self.begun, self.latest, self.logs = self.epoch, (self.epoch - 1, State()), State()
        self.is_paused = self.is_irregular = self.is_resumable = self.must_restore = False
        self.undone, self.has_periods = 0, False
        self.given: Callbacks = []
        self.callbacks: Callbacks = []
        self.joined: list[Participant] = []
        self.stoppers: list[object] = []
        self.events: Journal = parent.events if parent else Journal()
        self.writers: dict[str, Participant] = {}
        self.before_writing: Callable[[], None] = lambda: None
        self.driven: list[keras.Variable] = []
        self.averages: list[Average] = parent.averages if parent else []
        self.optional_logs: set[str] = set()
        self.quiet: tuple[str, ...] = ()
        self.final_weights: list[int] = []
        self.has_global_batches, self.is_new_owner = True, False
        self.inventory, self.cleanup = Inventory(model), contextlib.ExitStack()
        self.configs: dict[int, dict[str, str]] = {}
        self.revised: Sequence[object] = ()
        self.history = Journal()
        self.journal: Store | None = None
        self.save_now: Callable[[], None] | None = None
        self.waiting: Callable[[], Context] = contextlib.nullcontext
        self._runs, self._steerings = [self], [Steering([], [])]
        self._between: list[Participant] = []
        self._deferred: dict[Later, list[Callable[[], None]]] = {when: [] for when in Later}
        self._trainer: Function | None = None
        self._owner: owners.Owner | None = None
        self._first_weights: int | None = None
        if parent is not None:
            parent._runs.append(self)
            parent.cleanup.callback(self.close)
        _runs_by_model.setdefault(id(model), []).append(self)

    @staticmethod
    def of(model: keras.Model | None) -> "Run | None":
        """The model's run. If a callback has begun a `fit` of its own, it is that one's."""
        return _runs_by_model[id(model)][-1] if id(model) in _runs_by_model else None

    @functools.cached_property
    def workers(self) -> Workers:  # Not at once: on JAX they depend on the scope that `fit` enters.
        return backend.workers(self.model)

    @property
    def is_chief(self) -> bool:
        return self.workers.is_chief

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        try:
            # On JAX a step that was cut short leaves no weights to read.
            with self.cleanup, contextlib.suppress(Exception):
                if self.joined and not self.final_weights:
                    self.note_final_weights()
        finally:
            _runs_by_model[id(self.model)].remove(self)
            if not _runs_by_model[id(self.model)]:
                del _runs_by_model[id(self.model)]
            for name in vars(self).keys() - _KEPT_ON_CLOSE:
                delattr(self, name)

    # The steps of the loop.

    def start(self) -> None:
        """Puts the callbacks' hooks in the train function, unless that is done."""
        if self.must_restore:
            raise RuntimeError(_RESUME_NOT_CALLED)
        if not self.started and self.root is self:
            self._join_hooks()
            self.steering.has_run = False
            self.steering.rates.note_bases()
            self.has_periods = any(callback._period() for callback in self._between)
            has_short_calls = self.has_periods and self.feed.unit > 1
            self.cleanup.enter_context(
                builder.steered(self.model, self._current_steering, has_short_calls)
            )
        self.started = True

    def begin_steps(self, epoch: int) -> None:
        self.epoch, self.is_irregular = epoch, False
        if keras.backend.backend() == "torch":  # Only there Keras logs nothing for an empty epoch.
            self.logs = {}
        for callback in self._between:
            callback._begin_steps()
        self.model.make_train_function()
        with signals.reading():
            self.feed.begin_epoch(epoch)

    def steps_until_next_event(self, wanted: int) -> int:
        """The steps that the next call is to run, or 0 if the epoch's training is over."""
        # As in Keras, a stop before an epoch's first step still lets one call through.
        if self.is_paused or (self.model.stop_training and self.feed.batches):
            return 0
        steps = self.feed.steps_in_next_call(1 if self.model.stop_training else wanted)
        for callback in self._between:
            if period := callback._period():
                steps = min(steps, period - self.feed.total % period)
        return steps

    def train(self, portion: Portion) -> Nested:
        """Makes one call of the train function, and returns its logs."""
        if self.model.train_function is None:  # A callback has compiled the model.
            self.model.make_train_function()
        self._trainer = self._trainer or backend.trainer(self.model)
        return self._trainer(portion)

    def between_steps(self) -> None:
        for callback in self._between:
            if not self.is_paused:
                callback._between_steps()

    def after_last_step(self) -> None:
        for callback in self._between:
            callback._after_last_step()

    def end_steps(self) -> None:
        with signals.reading():
            self.feed.end_epoch(is_stopped=self.is_paused or bool(self.model.stop_training))
        for callback in self._between:
            callback._end_steps()

    # For callbacks.

    def add(self, callback: Participant, earlier: "Run | None") -> None:
        """Adds a callback, and the `Steering` of its last run, whose trace may be reused."""
        self.joined.append(callback)
        if earlier is not None and not _variables.overlap([earlier.steering], self.root._steerings):
            self.root._steerings.append(earlier.steering)
            # The user may have set a new learning rate since.
            earlier.steering.rates.drop_overwritten_cuts(warn=False)

    def act_between_steps(self, callback: Participant) -> None:
        """Registers a callback for `_between_steps` and the like, in the order of the stages."""
        if not self.is_fit or self.root is not self:
            raise ValueError(
                f"{type(callback).__name__} acts between the steps of `fit`. Give it to `fit` "
                "itself, not to a loop of your own or to one member of an ensemble that trains "
                "jointly."
            )
        self._between = sorted([*self._between, callback], key=stage)

    @property
    def has_epochs_left(self) -> bool:
        return self.arguments["epochs"] is None or self.root.epoch < self.arguments["epochs"]

    def owner(self) -> owners.Owner:
        """Whose files this run writes. `is_new_owner` tells that it knows of no earlier fit."""
        if self._owner is None:
            last = owners.past_of(self.model).owner
            self.set_owner(owners.after(last, bool(self.arguments["initial_epoch"])))
            self.is_new_owner = last is None
        assert self._owner is not None
        return self._owner

    def set_owner(self, owner: owners.Owner) -> None:
        self._owner = owners.past_of(self.model).owner = owner
        self.is_new_owner = False

    def starts_from(self, final_weights: Sequence[int]) -> bool:
        """Whether this run continues from the weights with which an earlier one ended."""
        if not final_weights or not self.arguments["initial_epoch"]:
            return False
        if self._first_weights is None:
            self._first_weights = _variables.fingerprint(self.model)
        return self._first_weights in final_weights

    def note_final_weights(self) -> None:
        self.final_weights.append(_variables.fingerprint(self.model))

    def defer(self, action: Callable[[], None], when: Later = Later.LOOK) -> None:
        """Runs `action` once every callback has had the current hook."""
        self._deferred[when].append(action)

    def run_deferred(self) -> None:
        while waiting := next(filter(None, self._deferred.values()), None):
            waiting.pop(0)()

    def once_logged(self, names: Collection[str], logs: State, action: Callable[[], None]) -> None:
        """Runs `action` now, or else when callbacks further down have had their chance to log."""
        if set(names) <= {*logs, "epoch"}:
            action()
        else:
            self.defer(action)

    def may_lack(self, name: str, epoch: int, logs: State) -> bool:
        """Whether `name` is of a kind that is logged in some epochs, and rightly not in this."""
        if name.startswith("val_") and not self.arguments.validates(epoch):
            return True
        return name in self.optional_logs or any(
            name.startswith(prefix) and not any(other.startswith(prefix) for other in logs)
            for prefix in self.optional_logs
        )

    def path(self, name: str, template: str, epoch: int, logs: State) -> str:
        """The path argument `name`, with its fields filled in for `epoch`."""
        lacking = {n: math.nan for n in _paths.fields(template) if self.may_lack(n, epoch, logs)}
        return _paths.filled(name, template, lacking | logs | {"epoch": epoch + 1})

    def fill_history(self, history: keras.callbacks.History) -> None:
        """Fills a `History` with the epochs that have been restored."""
        history.history, history.epoch = {}, []
        for epoch, logs in self.history:
            history.on_epoch_end(epoch, dict(logs))
        self.latest = self.history[-1] if self.history else self.latest

    def agree(self, flags: int) -> int:
        """The flags that any worker has set. All workers must call it."""
        return functools.reduce(operator.or_, self.workers.numbers(flags))

    def count_updates(self) -> int:
        """The `iterations` of the optimizer that has made the most."""
        return max(map(updates_of, self.optimizers().values()), default=0)

    def record(self, kind: str, message: str) -> None:
        """Adds an event at the present epoch and step."""
        self.events.append((kind, self.root.epoch, self.root.count_updates(), self.named(message)))

    def named(self, message: str) -> str:
        """An event's message as it is kept: without secrets, and after the member's number."""
        index = self.root._runs.index(self)
        return hidden(f"Member {index - 1}: {message}" if index else message)

    def say(self, message: str) -> None:
        if self.is_chief:
            print(message, flush=True)

    def build(self, everything: bool = False) -> None:
        """Makes the weights and optimizer slots that Keras would leave to the first step."""
        feed = self.root.feed if self.root.is_fit else None
        building.build(self.model, feed, self.arguments, everything)

    def optimizers(self, which: str | keras.Optimizer | None = None) -> dict[str, keras.Optimizer]:
        """The optimizers that update weights, by name: all, or those under one name or object."""
        found = {
            name: leaf
            for attribute, root in _optimizers.optimizers_of(self.model).items()
            for name, leaf in _optimizers.leaves(root, attribute).items()
        }
        if which is None:
            return found
        if isinstance(which, str):
            which = which.removesuffix("_optimizer")
            chosen = {n: o for n, o in found.items() if f"{n}_".startswith(f"{which}_")}
            chosen = {which: found[which]} if which in found else chosen
        else:
            inside = _optimizers.leaves(which).values()
            chosen = {n: o for n, o in found.items() if o in inside}
        if not chosen:
            _checks.refuse("optimizer", f"one of the model's optimizers: {', '.join(found)}", which)
        return chosen

    def compiled_parts(self) -> list[object]:
        """The objects that hooks depend on. The loss tracker is new after each `compile`."""
        model = self.model
        return [models.loss_tracker(model), *self.optimizers().values(), *model.trainable_weights]

    @property
    def steering(self) -> Steering:
        return self.root._steerings[0]

    @property
    def hooks(self) -> list[StepHook]:
        """What the callbacks of this run, and of its members' runs, add to the step."""
        return [hook for run in self._runs for callback in run.joined for hook in callback._hooks]

    def rebind_if_recompiled(self) -> None:
        """Makes the callbacks' hooks anew, if the model has been compiled or unfrozen."""
        stale = [c for run in self._runs for c in run.joined if not c._is_bound()]
        if stale and self.is_fit:
            self.model.steps_per_execution = self.feed.unit
            self.feed.build_model_again()
        for callback in stale:
            callback._rebind()
        if stale and self.started:
            self._join_hooks()
            self.steering.has_run = True

    def follow_hooks(self) -> None:
        """Remakes the step if a callback's hooks have other variables than it was made with."""
        old, new = (
            [id(v) for h in hooks for v in h.variables]
            for hooks in (self.steering.hooks, self.hooks)
        )
        if old != new:
            self._join_hooks()
            self.steering.rates.note_bases()
            functions.set_train_function(self.model, None)

    def _join_hooks(self) -> None:
        """Joins the callbacks' hooks, in the steering of an earlier run if they are the same."""
        hooks, optimizers = self.hooks, list(self.optimizers().values())
        same = [s for s in self._steerings if (s.hooks, s.optimizers) == (hooks, optimizers)]
        # Only a user's own step, plan or optimizer can update twice or set a learning rate.
        parts = [self.model.train_step, *map(type, _optimizers.all_optimizers(self.model))]
        once = all(getattr(p, "__module__", "").startswith(("keras.", "kerasx.")) for p in parts)
        once &= not isinstance(self.model, Planned) or self.model._updates_once()
        with backend.scope(self.model):
            self._steerings = same[:1] or [Steering(hooks, optimizers, once)]
        self.steering.rates.read_factors()

    def _current_steering(self, is_remade: bool) -> Steering | None:
        """The `current` of `builder.steered`."""
        if Run.of(self.model) is not self:  # A callback has begun a fit of its own.
            return None
        if not self.is_fit and any(average.swapped for average in self.averages):
            raise RuntimeError(_TRAINING_THE_AVERAGE)
        # A TensorFlow trace alone is blind to a change of `trainable` until it is remade.
        if is_remade or keras.backend.backend() != "tensorflow" or self.model.run_eagerly:
            self.rebind_if_recompiled()
        self._trainer = None
        return self.steering


def updates_of(optimizer: keras.Optimizer) -> int:
    """Its `iterations`, with no computation on a device, which one worker cannot begin alone."""
    count = int(_variables.to_numpy(batches_given(optimizer)))
    return (count % 2**32 if count < 0 else count) // (optimizer.gradient_accumulation_steps or 1)


_RESUME_NOT_CALLED = (
    "A callback holds a `Resume`, but does not pass `set_model` and `on_train_begin` on to it. "
    "List the `Resume` in `callbacks` itself."
)
_TRAINING_THE_AVERAGE = (
    "The model holds an average of its weights, which must not be trained. Call `on_epoch_begin` "
    "first. In mid-epoch, validate without callbacks, in `with average.averaged_weights()`."
)
