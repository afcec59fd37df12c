"""Each member's own callbacks and logs, during joint training."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasx._keras import models
from kerasx._util import _checks, _variables
from kerasx._util._patching import patched
from kerasx._util._secrets import hidden
from kerasx._util._types import Context, Function, Logs, State
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.callbacks.resume import Resume
from kerasx.ensemble.members import call_factory
from kerasx.loop.callback import Callback
from kerasx.loop.dispatcher import Dispatcher
from kerasx.loop.order import Callbacks, Stage, arrange, flatten
from kerasx.loop.run import Run
from kerasx.runs import migrations
from kerasx.runs.callbacks import CallbackStates
from kerasx.runs.encoding import storable
from kerasx.training import steps


def split(callbacks: Any) -> tuple[Callbacks, list[Any]]:
    """The callbacks among the `callbacks` of `fit`, and the factories."""
    entries = list(flatten(callbacks))
    shared = [entry for entry in entries if isinstance(entry, keras.callbacks.Callback)]
    factories = _variables.without(entries, shared)
    if not all(map(callable, factories)):
        _checks.refuse("callbacks", "callbacks, and functions that make a member's", callbacks)
    return shared, factories


def make(factories: Sequence[Any], index: int) -> Callbacks:
    made = list(flatten([call_factory(factory, index) or [] for factory in factories]))
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in made):
        _checks.refuse("callbacks", "functions that return callbacks", made)
    return made


def in_turn(callbacks: Any, index: int, seed: int | None) -> Callbacks:
    """The callbacks of a member that is trained by itself."""
    shared, factories = split(callbacks)
    own = [c._for_member(index, seed) if isinstance(c, Resume) else c for c in shared]
    return [*own, *make(factories, index)]


def check_own_files(
    per_member: Sequence[Callbacks], kind: str = "member", more: Sequence[str] = ()
) -> None:
    """Refuses a path that two `kind`s would write. `more` names further arguments with paths."""
    writers: dict[str, int] = {}
    for index, callbacks in enumerate(per_member):
        for callback in callbacks:
            for attribute in ("filepath", "filename", "directory", *more):
                path = getattr(callback, attribute, None)
                if path is not None and writers.setdefault(str(path), index) != index:
                    raise ValueError(
                        f"{kind.title()}s {writers[str(path)]} and {index} would both write "
                        f"{hidden(str(path))}. Make their {type(callback).__name__} in a function "
                        f"of the {kind}'s index."
                    )


class Gate(StepHook):
    """Tells the compiled step which members still train."""

    def __init__(self, ensemble: keras.Model) -> None:
        self._ensemble = ensemble
        self.variables = [_variables.new_variable(1.0) for _ in ensemble.members]

    def installed(self) -> Context:
        return patched(self._ensemble, _gate=self)


class Members(Callback):
    """Logs each member's loss, and runs its callbacks as though it were in a `fit` of its own."""

    _stage, _stored_as = Stage.GUARD, "Members"
    _takes_constants = True

    def __init__(self, callbacks: Sequence[Callbacks]) -> None:
        super().__init__()
        everything = [callback for own in callbacks for callback in own]
        if len(_variables.unique(everything)) < len(everything):
            raise ValueError("A factory in `callbacks` must make new callbacks on each call.")
        if any(isinstance(callback, Resume) for callback in everything):
            raise ValueError("Give Resume to the ensemble's `fit` itself, not through a factory.")
        check_own_files(callbacks)
        self.callbacks = callbacks
        self._gate: Gate
        self._dispatchers: list[Dispatcher] = []

    def get_state(self) -> State:
        return {
            "stopped": list(self._stopped),
            "callbacks": [states.get_state() for states in self._states],
            "logs": [each.run.history for each in self._dispatchers if each.run],
            "counters": [each.run.counters.get_state() for each in self._dispatchers if each.run],
        }

    def set_state(self, state: State) -> None:
        for index, dispatcher in enumerate(self._dispatchers):
            self._states[index].set_state(state["callbacks"][index])
            dispatcher.model.stop_training = state["stopped"][index]
            history, run = dispatcher.model.history, dispatcher.run
            assert run is not None
            run.history.replace(migrations.member_logs(state, index))
            run.fill_history(history)
            if "counters" in state:
                run.counters.set_state(state["counters"][index])
        self._note_stops()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._training: list[State] | None = None
        self._validation: list[State] | None = None
        self._active = [i for i, _ in enumerate(self._dispatchers) if not self._stopped[i]]
        for index in self._active:
            with self._own_rates(index):
                self._dispatchers[index].on_epoch_begin(epoch, logs)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._training = self._results(bool(self._dispatchers))
        self._forward("on_test_begin", logs)

    def on_test_end(self, logs: Logs = None) -> None:
        self._validation = self._results(bool(self._dispatchers))
        for index in self._active:
            self._dispatchers[index].on_test_end(dict(self._validation[index]))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        for index, own in enumerate(self._training or self._results(bool(self._dispatchers))):
            logs[f"member_{index}_loss"] = own["loss"]
            if self._validation is not None:
                logs[f"val_member_{index}_loss"] = self._validation[index]["loss"]
                own |= {f"val_{name}": value for name, value in self._validation[index].items()}
            if index in self._active:
                with self._own_rates(index):
                    self._dispatchers[index].on_epoch_end(epoch, own)
                if (run := self._dispatchers[index].run) is not None:
                    run.history.append((epoch, storable(own)))
        self._note_stops()

    def on_train_end(self, logs: Logs = None) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.on_train_end()

    def _nested_callbacks(self) -> Callbacks:
        return [callback for own in self.callbacks for callback in own]

    def _use_former_defaults(self) -> None:
        migrations.use_former_defaults(self._nested_callbacks())

    def _revise(self, state: State, revise: Function) -> bool:
        before, count = list(state["stopped"]), len(self.callbacks)
        if len(before) != count:  # The folder will be refused.
            return False
        if not state["callbacks"]:  # The members had none.
            state |= {"callbacks": [{} for _ in before], "logs": [[] for _ in before]}
            state.pop("counters", None)
        for index, own in enumerate(self.callbacks):
            if revise(CallbackStates(arrange(own)), state["callbacks"][index], index):
                state["stopped"][index] = False
        return state["stopped"] != before

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._gate = self._gate if keep else Gate(self.model)
        return [self._gate] if any(self.callbacks) else []

    def _reset(self) -> None:
        self._stopped = [False] * len(self.model.members)

    def _reopen(self, run: Run) -> None:
        self._dispatchers = []
        if not any(self.callbacks):
            return
        for member, callbacks in zip(self.model.members, self.callbacks, strict=True):
            run.cleanup.enter_context(steps.driven(member))
            member.history = keras.callbacks.History()
            own = Run(member, run.arguments, run.is_fit, parent=run)
            dispatcher = Dispatcher([*callbacks, member.history])
            dispatcher.set_model(member)
            dispatcher.set_params(self.params)
            dispatcher.open(own)
            self._dispatchers.append(dispatcher)

    def _check(self) -> None:
        self._run.quiet += ("member_", "val_member_", "learning_rate_member_")
        for dispatcher in self._dispatchers:
            dispatcher.join()

    def on_train_begin(self, logs: Logs = None) -> None:
        for dispatcher, stopped in zip(self._dispatchers, self._stopped, strict=False):
            dispatcher.model.stop_training = stopped
            dispatcher.begin()
        self._states = [each.run.states for each in self._dispatchers if each.run]
        self._note_stops()

    def _forward(self, hook: str, *args: Any) -> None:
        for index in self._active:
            getattr(self._dispatchers[index], hook)(*args)

    def _own_rates(self, index: int) -> Context:
        """Without it, each member's callbacks would check the learning rates of all members."""
        run = self._dispatchers[index].run
        assert run is not None
        return run.steering.rates.watching_only(run.optimizers().values())

    def _results(self, with_metrics: bool) -> list[State]:
        def results(member: keras.Model) -> State:
            if with_metrics:
                return member.get_metrics_result()
            total, count = map(backend.metric_total, models.loss_tracker(member).variables)
            return {"loss": total / (count or 1)}

        return [
            {name: _plain(value) for name, value in results(member).items()}
            for member in self.model.members
        ]

    def _note_stops(self) -> None:
        if self._dispatchers:
            self._stopped = [bool(c.model.stop_training) for c in self._dispatchers]
            _variables.assign(self._gate.variables, [float(not s) for s in self._stopped])
            self.model.stop_training |= all(self._stopped)


class WatchedMembers(Members):
    """Also passes on the batch hooks, which cost time, for callbacks that have any."""

    _watches_batches = True

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._forward("on_train_batch_begin", batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        results = self._results(True)
        for index in self._active:
            if not self._stopped[index]:
                self._dispatchers[index].on_train_batch_end(batch, results[index])
        self._note_stops()


def _plain(value: Any) -> Any:
    array = _variables.to_numpy(value)
    return array.item() if array.ndim == 0 else array
