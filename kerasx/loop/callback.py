"""The base of every kerasx callback."""

import contextvars
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import keras
import numpy as np

from kerasx._keras.models import all_layers
from kerasx._util import _checks, _optimizers, _variables, _walk
from kerasx._util._config import Configurable, register
from kerasx._util._types import Logs, State, Tensor
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.loop import updates
from kerasx.loop.order import Participant, Stage, is_users
from kerasx.loop.run import Run
from kerasx.runs import migrations
from kerasx.runs.callbacks import Resumable
from kerasx.step.rates import RateTerm
from kerasx.step.steering import AfterStep

# Counts the calls of `set_model`, which is how a callback inside a user's own is noticed.
models_set = contextvars.ContextVar("models_set", default=0)
OptimizerChoice: TypeAlias = str | keras.Optimizer | None


def check_optimizer_choice(value: Any) -> OptimizerChoice:
    """Checks the `optimizer` argument that narrows a callback to one of several."""
    if not isinstance(value, OptimizerChoice):
        _checks.refuse("optimizer", "None, an optimizer or its name", value)
    return value


@register
class Callback(Participant, Resumable, Configurable, keras.callbacks.Callback):
    """The base class for a callback that scales the learning rate or acts inside the train step.

    A plain Keras callback runs only between calls of the compiled step. Derive from this class to
    act at every step, also under `steps_per_execution`, or to have `Resume` keep your callback's
    state. Beside Keras's usual hooks, override any of these:

    - `create_variables()` makes the callback's variables, with `add_variable`.
    - `reset_state()` resets Python attributes when a `fit` begins, unless it continues the last.
    - `rate_factor(step)` returns a factor for the learning rate, inside the compiled step.
    - `after_step(updated)` changes variables after each batch, inside the compiled step.
    - `get_state()` returns a dict of Python attributes for `Resume` to keep, and
      `set_state(state)` restores them from it.

    Call `add_event(kind, message)` to put what your callback did in the record of the run.

    The subclass works together with kerasx's other callbacks, keeps working when the model is
    compiled again, and continues in a second `fit` with `initial_epoch`. Store each constructor
    argument in an attribute of the same name, and `get_config` and `repr` need no code. Do not
    reuse the names of this class's own attributes, which begin with an underscore.

    `rate_factor` and `after_step` may be traced only once, so a Python attribute that they read
    keeps the value that it had at the first step. On JAX some operations, such as `ops.where`, need
    `variable.value` in place of a variable.

    Examples:
        >>> class WarmUp(kerasx.callbacks.Callback):
        ...     def rate_factor(self, step):
        ...         return keras.ops.minimum(keras.ops.cast(step + 1, "float32") / 4, 1.0)
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x = np.ones((1, 1))
        >>> history = model.fit(x, x, epochs=5, callbacks=[WarmUp()], verbose=0)
        >>> [round(rate, 4) for rate in history.history["learning_rate"]]
        [0.025, 0.05, 0.075, 0.1, 0.1]
    """

    # What belongs to one model in one process, and so is left out of a pickle.
    _TRANSIENT: tuple[str, ...] = ("_joined", "_host", "_bound", "_hooks", "_added")
    _joined: Run | None = None
    _host: keras.Model | None = None
    _bound: Sequence[object] = ()
    _first_values: Sequence[np.ndarray] = ()
    _final_weights: Sequence[int] = ()
    _pickled: State | None = None
    # Whether, as a fit's only piece of kerasx, it leaves the shuffling to Keras.
    _keeps_stock_order = False

    def create_variables(self) -> None:
        """Override this to make the callback's variables with `add_variable`.

        It is called once for each model, when the model has its weights, and not again after layers
        are unfrozen.
        """

    def add_variable(self, value: Any, dtype: str = "float32") -> keras.Variable:
        """Makes a variable for use in `rate_factor` and `after_step`.

        `Resume` saves and restores it. Under a distribution strategy each replica has its own copy.

        Args:
            value: The initial value, a number or an array. The variable is reset to it by each
                `fit` that does not continue the last.
            dtype: The variable's data type.

        Returns:
            A `keras.Variable` that is not trainable.

        Raises:
            RuntimeError: If it is called outside `create_variables`.
        """
        if self._joined is None or self._bound:
            raise RuntimeError("`add_variable` must be called in `create_variables`.")
        value = np.array(_variables.as_array(value))
        self._added = [*self._added, _variables.new_variable(value, dtype)]
        self._first_values = [*self._first_values, value]
        return self._added[-1]

    def add_event(self, kind: str, message: str = "") -> None:
        """Records that something has happened, at the present epoch and step.

        Call it from any of Keras's hooks, such as `on_epoch_end`. `Resume` keeps the event, and
        `kerasx.runs.load` lists it. If a killed run repeats these steps, the event is listed only
        once. With several workers, the chief's events are kept.

        Args:
            kind: A short name for events of this sort, such as `"new_data"`.
            message: What has happened, in words.

        Raises:
            ValueError: If `kind` or `message` is not text, or `kind` is empty.
            RuntimeError: If the callback's model is not training.
        """
        if not (isinstance(kind, str) and kind):
            _checks.refuse("kind", "a text that is not empty", kind)
        if not isinstance(message, str):
            _checks.refuse("message", "a text", message)
        # A subclass's `on_train_begin` may come before the callback has joined.
        is_joined = self._joined is not None and self._joined.is_open
        run = self._joined if is_joined else Run.of(self.model)
        if run is None:
            raise self._outside_run()
        run.record(str(kind), str(message))

    def reset_state(self) -> None:
        """Override this to reset Python attributes.

        It is called when a `fit` begins, unless that `fit` continues the last one.
        """

    def rate_factor(self, step: Tensor) -> Tensor:
        """Override this to multiply the learning rate of every optimizer.

        It runs inside the compiled step and may be traced only once. Write it with `keras.ops`,
        and keep whatever changes in variables from `add_variable`.

        Args:
            step: An integer tensor: how many updates the optimizer has made, so 0 at the first.

        Returns:
            The factor for the coming update, a scalar.
        """
        return 1.0

    def after_step(self, updated: Tensor) -> None:
        """Override this to act after each batch.

        It runs inside the compiled step and may be traced only once. Write it with `keras.ops`,
        and change nothing but the model's weights and the variables from `add_variable`.

        Args:
            updated: A boolean tensor: whether an optimizer made an update. It is false if the
                batch's gradient was only accumulated, or was skipped for overflow.
        """

    def get_state(self) -> State:
        """Override this to have `Resume` save Python attributes.

        Returns:
            A dict of numbers, strings and arrays, which may be nested in lists and dicts. The
            variables from `add_variable` are saved without being listed here.
        """
        return {}

    def set_state(self, state: State) -> None:
        """Override this to restore the attributes that `get_state` saved.

        Args:
            state: What `get_state` returned, with arrays in place of any variables.
        """

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Builds an instance from the result of `get_config`."""
        return super().from_config(migrations.renamed(config, _walk.argument_names(cls)))

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        models_set.set(models_set.get() + 1)

    def on_train_begin(self, logs: Logs = None) -> None:
        # A listed callback has joined by now. One inside a user's callback does so here.
        if (run := Run.of(self.model)) is None or (run.started and run is not self._joined):
            raise self._outside_run()
        self._join(run)

    def __getstate__(self) -> State:
        own = {name: value for name, value in vars(self).items() if name not in self._TRANSIENT}
        if self._bound:
            # A layer, optimizer or variable of the model must become that of the model's copy.
            places = {id(part): index for index, part in enumerate(_parts(self.model))}
            parts = {name: places[id(value)] for name, value in own.items() if id(value) in places}
            state = {"own": self.get_state(), "variables": list(self._added), "parts": parts}
            state["updates"] = _update_counts(self._bound)
            own["_pickled"] = _variables.detached(state)
            own["_final_weights"] = self._final_weights or [_variables.fingerprint(self.model)]
        return {name: v for name, v in own.items() if not _variables.overlap([v], self._added)}

    # Hooks for kerasx's own callbacks, in the order in which they are called.

    def _before_fit(self, run: Run) -> None:
        """Acts before the data is opened and the model is built."""

    def _reopen(self, run: Run) -> None:
        """Undoes what the callback did to the weights after the last fit, if this continues it."""

    def _continues(self) -> bool:
        """Whether this fit continues the last one, so that the callback keeps its state."""
        return self._run.starts_from(self._final_weights)

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        """Makes the hooks for the model's present optimizers and trainable weights.

        Args:
            keep: Whether what the callback has gathered so far still counts.
        """
        return ()

    def _reset(self) -> None:
        """Resets a built-in callback's state. `reset_state` is left for a user's subclass."""

    def _forget_optimizers(self) -> None:
        """Drops unpickled state that belongs to optimizers which `compile` has since replaced."""

    def _rate_terms(self) -> list[RateTerm]:
        return [RateTerm(optimizer, self._scale) for optimizer in self._run.optimizers().values()]

    def _check(self) -> None:
        """Checks and prepares what every fit needs. No callback has opened a file yet."""

    # The machinery that all callbacks share.

    @property
    def _run(self) -> Run:
        if self._joined is None or not self._joined.is_open:
            raise self._outside_run()
        return self._joined

    def _join(self, run: Run) -> None:
        """Attaches the callback to a fit, and either continues its state or resets it."""
        if run is self._joined:
            return
        earlier, self._joined = self._joined, run
        run.add(self, earlier)
        continues = self._host in (None, run.model) and self._continues()
        same_optimizers = self._has_same_optimizers(run)
        pickled, self._pickled, self._final_weights = self._pickled, None, ()
        for name, index in pickled["parts"].items() if pickled else ():
            setattr(self, name, _parts(run.model)[index])
        if self._host is not run.model:
            self._bound = self._added = self._first_values = ()
            if self._overrides("create_variables"):
                run.build()
            with backend.scope(run.model):
                self.create_variables()
            self._host = run.model
        # The last trace has the attributes of a user's callback as they were then.
        if not self._is_bound() or (is_users(self) and self._acts_in_step()):
            self._rebind(keep=continues and pickled is None)
        if not continues:
            _variables.assign(self._added, self._first_values)
            self._reset()
            self.reset_state()
        elif pickled is not None:
            _variables.assign(self._added, pickled["variables"])
            self.set_state(pickled["own"])
            if not same_optimizers:
                self._forget_optimizers()
        self._final_weights = run.final_weights
        self._check()

    def _joins_late(self) -> bool:
        """Whether it is a user's subclass that may make its settings in `on_train_begin`."""
        built_in = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("kerasx."))
        own = type(self).on_train_begin is not getattr(built_in, "on_train_begin", None)
        return own and built_in is not Callback and self._stage != Stage.LAST

    def _is_bound(self, run: Run | None = None) -> bool:
        return list(map(id, self._bound)) == list(map(id, (run or self._run).compiled_parts()))

    def _has_same_optimizers(self, run: Run) -> bool:
        """As `_is_bound`, but an unpickled callback knows its optimizers only by step counts."""
        if self._pickled is None:
            return self._is_bound(run)
        return self._pickled.get("updates") in (None, _update_counts(run.compiled_parts()))

    def _rebind(self, keep: bool = True) -> None:
        """Makes all its hooks: those from `_bind`, and those for the methods that it overrides."""
        run = self._run
        with backend.scope(run.model):
            hooks = list(self._bind(keep))
        if self._acts_in_step():
            run.build()
            held = [value for value in vars(self).values() if isinstance(value, keras.Variable)]
            hooks.append(StepHook([*self._added, *held]))
        if self._overrides("rate_factor"):
            hooks += self._rate_terms()
        if self._overrides("after_step"):
            hooks.append(AfterStep((), list(run.optimizers().values()), self.after_step))
        self._hooks, self._bound = hooks, run.compiled_parts()

    def _acts_in_step(self) -> bool:
        return self._overrides("rate_factor") or self._overrides("after_step")

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Callback, method)

    def _scale(self, rate: Tensor, step: Tensor) -> Tensor:
        return rate * keras.ops.cast(self.rate_factor(step), rate.dtype)

    def _outside_run(self) -> RuntimeError:
        return RuntimeError(
            f"{type(self).__name__} works only while its model trains. Pass it to `fit`, or put it "
            "in a `keras.callbacks.CallbackList(..., model=model)` and call `on_train_begin` first."
        )


def _update_counts(parts: Sequence[object]) -> list[int]:
    return list(updates.count(p for p in parts if isinstance(p, keras.Optimizer)).values())


def _parts(model: keras.Model) -> list[object]:
    return [*all_layers(model)[1:], *model.variables, *_optimizers.all_optimizers(model)]
