"""What the kerasx callbacks of one model share while it trains."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import keras

from kerasx import _checks, _models, _optimizers, _paths, _variables
from kerasx._keras import models
from kerasx._patching import patched
from kerasx._stores import Store
from kerasx._types import Function, State
from kerasx.backends import backend
from kerasx.backends.base import Driven, StepHook
from kerasx.fitting.call import Call
from kerasx.fitting.order import Callbacks, Later
from kerasx.fitting.planned import Planned
from kerasx.reading.cursor import Cursor
from kerasx.state import optimizers as optimizer_state
from kerasx.state.callbacks import CallbackStates, Counters
from kerasx.state.encoding import Journal
from kerasx.state.inventory import Inventory
from kerasx.step.average import Average
from kerasx.step.rates import Cut
from kerasx.step.steering import Steering

if TYPE_CHECKING:
    from kerasx.fitting.callback import Callback, OptimizerChoice

# Callbacks keep their last run, which must not keep the data or the other callbacks.
_DROPPED_ON_CLOSE = (
    "call",
    "callbacks",
    "counters",
    "save_now",
    "joined",
    "inventory",
    "states",
    "stoppers",
    "writers",
    "_deferred",
)


class Run:
    """One model's training, from `on_train_begin` to the end of its call.

    An ensemble's members have runs of their own, which share the `Steering` of the ensemble's run.

    Attributes:
        callbacks: The listed callbacks of the model, in the order in which they are called.
        joined: Its kerasx callbacks, also those inside a user's callback.
        cleanup: An exit stack that is closed when the run ends, in whichever way.
        final_weights: Checksums of the weights that training ended with, and that `fit` left.
        history: The epochs so far and their logs, if `Resume` keeps them.
        driven: In the outermost run, the variables that a callback holds to a schedule.
        stoppers: The callbacks that have stopped the training.
        journal: The folder of `Resume`, in which the rows appended to a CSV file are noted.
        writers: In the outermost run, the callback that writes to each path.
        save_now: Has `Resume` write a checkpoint between two steps, and waits for that.
        latest: The last epoch that has ended, and its logs.
        optional_logs: Prefixes of log names that some epochs rightly lack.
        quiet: Prefixes of log names that the progress bar leaves out.
    """

    states: CallbackStates

    def __init__(
        self, model: keras.Model, call: Call, callbacks: Callbacks, parent: "Run | None" = None
    ) -> None:
        self.model, self.call, self.callbacks = model, call, callbacks
        self.root: Run = parent or self
        self.workers = backend.workers(model)
        self.is_open, self.started, self.is_chief = True, False, self.workers.is_chief
        self.inventory, self.cleanup = Inventory(model), contextlib.ExitStack()
        self.joined: list[Callback] = []
        self.final_weights: list[int] = []
        self.optional_logs: set[str] = set()
        self.quiet: tuple[str, ...] = ()
        self.averages: list[Average] = parent.averages if parent else []
        self.history, self.counters = Journal(), Counters(callbacks)
        self.driven: list[keras.Variable] = []
        self.stoppers: list[object] = []
        self.writers: dict[str, Callback] = {}
        self.journal: Store | None = None
        self.save_now: Callable[[], None] | None = None
        self.latest: tuple[int, State] = (call.epoch - 1, {})
        self._runs, self._steps = [self], model.steps_per_execution
        self._steerings = [Steering([], [])]
        self._deferred: dict[Later, list[Callable[[], None]]] = {when: [] for when in Later}
        self._first_weights: int | None = None
        if parent is not None:
            parent._runs.append(self)
        (parent or call).cleanup.callback(self.close)
        self.cleanup.enter_context(patched(model, _kerasx_run=self))

    @staticmethod
    def of(model: keras.Model | None) -> "Run | None":
        return getattr(model, "_kerasx_run", None)

    def add(self, callback: "Callback", earlier: "Run | None") -> None:
        """Adds a callback, and the `Steering` of its last run, whose trace may be reused."""
        self.joined.append(callback)
        if earlier is not None:
            self.root._steerings.append(earlier.steering)
            # The user may have set a new learning rate since.
            earlier.steering.rates.drop_overwritten_cuts(warn=False)

    def starts_from(self, final_weights: Sequence[int]) -> bool:
        """Whether this run continues from the weights with which an earlier one ended."""
        if not final_weights or not self.call["initial_epoch"]:
            return False
        if self._first_weights is None:
            self._first_weights = _variables.fingerprint(self.model)
        return self._first_weights in final_weights

    def note_final_weights(self) -> None:
        self.final_weights.append(_variables.fingerprint(self.model))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            # On JAX a step that was cut short leaves no weights to read.
            with self.cleanup, contextlib.suppress(Exception):
                if not self.final_weights:
                    self.note_final_weights()
            for name in _DROPPED_ON_CLOSE:
                vars(self).pop(name, None)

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
        if name.startswith("val_") and not self.call.validates(epoch):
            return True
        return name in self.optional_logs or any(
            name.startswith(prefix) and not any(other.startswith(prefix) for other in logs)
            for prefix in self.optional_logs
        )

    def path(self, name: str, template: str, epoch: int, logs: State) -> str:
        """The path argument `name`, with its fields filled in for `epoch`."""
        lacking = {n: math.nan for n in _paths.fields(template) if self.may_lack(n, epoch, logs)}
        return _paths.filled(name, template, lacking | logs | {"epoch": epoch + 1})

    def retell(self, history: keras.callbacks.History) -> None:
        """Has a `History` hold the epochs that have been restored."""
        history.history, history.epoch = {}, []
        for epoch, logs in self.history:
            history.on_epoch_end(epoch, dict(logs))
        self.latest = self.history[-1] if self.history else self.latest

    def cursor(self, user: object) -> Cursor:
        """The cursor, for `user`, a callback that acts between steps. Only a `fit` has one."""
        if self.call.name != "fit" or self.root is not self:
            raise ValueError(
                f"{type(user).__name__} acts between the steps of `fit`. Give it to `fit` itself, "
                "not to a loop of your own or to one member of an ensemble that trains jointly."
            )
        return self.call.attach_cursor()

    def agree(self, flags: int) -> int:
        """The flags that any worker has set. All workers must call it."""
        return functools.reduce(operator.or_, self.workers.numbers(flags))

    def say(self, message: str) -> None:
        if self.is_chief:
            print(message, flush=True)

    def build(self, everything: bool = False) -> None:
        """Makes the weights and optimizer slots that Keras would leave to the first step."""
        model = self.model
        unbuilt = any(not layer.built for layer in models.all_layers(model)[1:])
        with backend.scope(model):
            if everything or (not model.built and (unbuilt or not model.weights)):
                self._build_layers(everything)
            only = list(_optimizers.optimizers_of(model)) == [""]
            if only and not model.optimizer.built and model.trainable_variables:
                model.optimizer.build(model.trainable_variables)

    def _build_layers(self, everything: bool) -> None:
        name = self.model.name
        if self.call.name == "loop":
            if not _models.is_ready(self.model):
                raise ValueError(
                    f"kerasx callbacks need '{name}' built before the first step, and a loop of "
                    "your own shows them no data. Call `test_on_batch` before `on_train_begin`."
                )
            return
        batch = self.call.batch()
        try:
            if everything:
                models.build(self.model, batch)
            else:
                self.model(keras.utils.unpack_x_y_sample_weight(batch)[0])
        except Exception as error:
            raise ValueError(
                f"kerasx callbacks need the weights of '{name}' before the first step, and calling "
                f"it on the data's inputs failed. Build all its layers before `fit`. {error}"
            ) from error

    def optimizers(self, which: "OptimizerChoice" = None) -> dict[str, keras.Optimizer]:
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
        return [_models.loss_tracker(model), *self.optimizers().values(), *model.trainable_weights]

    @property
    def steering(self) -> Steering:
        return self.root._steerings[0]

    def gather(self) -> None:
        """Joins the callbacks' hooks, in the steering of an earlier run if they are the same."""
        hooks: list[StepHook] = [h for run in self._runs for c in run.joined for h in c._hooks]
        optimizers = list(self.optimizers().values())
        same = [s for s in self._steerings if (s.hooks, s.optimizers) == (hooks, optimizers)]
        # Only a user's own step, plan or optimizer can update twice or set a learning rate.
        parts = [self.model.train_step, *map(type, _optimizers.all_optimizers(self.model))]
        once = all(getattr(p, "__module__", "").startswith(("keras.", "kerasx.")) for p in parts)
        once &= not isinstance(self.model, Planned) or self.model._updates_once()
        with backend.scope(self.model):
            self._steerings = same[:1] or [Steering(hooks, optimizers, once)]
        self.steering.rates.read_factors()

    def reduce_by_cuts(self) -> None:
        """Sets the reduction of each schedule to the product of the callbacks' cuts."""
        hooks = [h for run in self._runs for c in run.joined for h in c._hooks]
        for optimizer in self.optimizers().values():
            cuts = [h for h in hooks if isinstance(h, Cut) and h.optimizer is optimizer]
            factor = math.prod(_variables.to_numpy(cut.product).item() for cut in cuts)
            optimizer_state.set_reduction(optimizer, factor)

    @contextlib.contextmanager
    def steered(self) -> Iterator[None]:
        """Puts the hooks in the model's train function, and again whenever that is remade."""
        model, make = self.model, self.model.make_train_function
        plain_of: dict[Function, Function] = {}

        def make_train_function(force: bool = False) -> None:
            if Run.of(model) is not self:  # A callback has begun a fit of its own.
                return make(force=force)
            if self.call.name == "loop" and any(average.swapped for average in self.averages):
                raise RuntimeError(_TRAINING_THE_AVERAGE)
            # A TensorFlow trace alone is blind to a change of `trainable` until it is remade.
            traced = keras.backend.backend() == "tensorflow" and not model.run_eagerly
            if force or model.train_function is None or not traced:
                self.follow()
            make(force=force)
            plain = plain_of.get(model.train_function, model.train_function)
            function, cursor = self.steering.function(model, plain, make), self.call.cursor
            model.train_function = cursor.noting(function) if cursor else function
            plain_of[model.train_function] = plain

        reductions = optimizer_state.get_reductions(model)
        try:
            with patched(model, make_train_function=make_train_function):
                yield
        finally:
            model.train_function = plain_of.get(model.train_function, model.train_function)
            if reductions != optimizer_state.get_reductions(model):
                model.train_function = self.steering.after_reduction(model, make)

    def follow(self) -> None:
        """Has the callbacks bind anew, if the model is compiled anew or trains other weights."""
        stale = [c for run in self._runs for c in run.joined if not c._is_bound()]
        if stale:
            if self.call.name == "fit":
                self.model.steps_per_execution = self._steps  # The data is dealt out for these.
            self.call.build_again()
            for callback in stale:
                callback._rebind()
        if stale and self.started:
            self.gather()
            self.steering.has_run = True

    def logged_rates(self) -> dict[keras.Optimizer, tuple[str, float]]:
        """For each optimizer in use, its name and the learning rate of its latest update."""
        optimizers = self.optimizers()
        used = {n: o for n, o in optimizers.items() if o.built} or optimizers
        driven = isinstance(self.model, Driven)
        return {o: (n, self.steering.rates.used(o, driven)) for n, o in used.items()}


_TRAINING_THE_AVERAGE = (
    "The model holds an average of its weights, which must not be trained. Call `on_epoch_begin` "
    "first. In mid-epoch, validate without callbacks, in `with average.averaged_weights()`."
)
