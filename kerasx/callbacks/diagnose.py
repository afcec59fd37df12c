"""Finding out why a step became NaN."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras

from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._patching import together, wrapped
from kerasx._util._types import Context, Function, Nested, State, Variables
from kerasx.backends import backend
from kerasx.backends.base import StepHook
from kerasx.backends.portion import Portion
from kerasx.callbacks._causes import Cause, Search
from kerasx.callbacks._named_layers import owner
from kerasx.callbacks._replay import Replay
from kerasx.callbacks._watch import Snapshot, Symptoms, Watch, changing_variables
from kerasx.callbacks.rollback import Rollback
from kerasx.loop.callback import Callback
from kerasx.loop.order import Stage
from kerasx.step import skipping
from kerasx.step.gradients import BadGradients

_ROWS_SHOWN = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """The facts about one bad step. `Diagnose` describes the fields."""

    step: int
    stage: str
    layer: str | None
    rows: list[int]
    batch: Nested = dataclasses.field(repr=False)
    message: str

    def __str__(self) -> str:
        return self.message


@register
class Diagnose(Callback):
    """Catches the first step whose loss, gradient or update is not finite, and names the cause.

    Use it to learn why a run becomes NaN. It undoes the bad step before any callback can see or
    save its result, runs that batch again layer by layer with the same random numbers, and raises
    an error with the facts. The model and the optimizer are then as they were before that step.

    A NaN or an infinity that the model handles, such as a masked target or a logit of -inf, is not
    taken for the cause. Nor is an overflow that a lower loss scale would avoid.

    Beside `Rollback`, or if `SkipNonFinite` has kept the step from the weights, it records the
    event `diagnosed` in place of the error. Training then goes on as it would without `Diagnose`.
    `SkipNonFinite` looks only at gradients, so without `Rollback` an update that would break a
    weight or the optimizer state still raises the error.

    It works with a `train_step` of your own, a trainer, a GAN or an ensemble, and on several
    replicas or workers. You may add it to a resumed run, or remove it. It keeps one copy of the
    weights and the optimizer state on the device, and a few more while it examines a step. It also
    waits for the result of each call of the train function.

    If `Diagnose` is all that a `fit` has of kerasx, shuffled arrays keep Keras's order, also on
    TensorFlow. So a NaN that you saw without it comes again.

    The report's `layer` depends on its `stage`:

    - `"input"`: None.
    - `"layer"`: the innermost layer or operation that computed the value. For code between layers,
      it is the model or layer whose `call` has that code. One of Keras's layers, such as an LSTM,
      counts as a whole.
    - `"loss"`: the layer of the regularizer or the `add_loss`, or else None.
    - `"gradient"`: the first layer of the backward pass whose gradient is not finite. If the loss's
      own gradient is not, it is the output layer.
    - `"update"`: the layer of the first weight whose value, optimizer state or statistic broke.

    Limits:

    - The replay is not compiled, and cannot repeat the random numbers of `tf.random` or
      `torch.compile`. If the step does not fail again, the message says so, and tells only where
      the fault showed. If it cannot tell which step of a call failed, `step` is the call's first,
      and `batch` is None.
    - A step that fails or overflows the loss scale runs more than once. Python attributes that it
      changes, and the state of `tf.random`, are not restored. With those, an overflow changes the
      course of a healthy run.
    - A first axis as long as the batch is taken for the batch, so `rows` is misleading for a
      time-major sequence of that length.
    - It does not watch the buffers of a wrapped torch module. Once an epoch's mean loss is NaN, it
      misses a later step of that epoch whose loss alone is not finite.
    - It does not examine weights that hold NaN before the first step: `fit` refuses them.

    Args:
        max_events: How many bad steps are examined and recorded in a run that goes on after them.

    Attributes:
        report: None until a step has failed. Then it describes the step that raised the error, or
            else the first that this process has recorded.
            `step` is the number of updates before it, by the optimizer that has made the most. A
            step that applies no Keras optimizer is numbered by its batch.
            `stage` is "input", "layer", "loss", "gradient" or "update". `layer` is the name of the
            first layer at fault, or None. `rows` lists the positions in the batch, over all
            replicas. It is empty if the values have no batch axis, as with a weight. `batch` is
            `(x,)`, `(x, y)` or `(x, y, sample_weight)`, as NumPy arrays. For an ensemble with
            `bagging`, `own_order` or `folds`, a dict of what its members need replaces `x`.
            `message` says all that in words.

    Raises:
        FloatingPointError: From `fit`, with the report's message.
        ValueError: If `max_events` is below 1. `fit` raises it before training if the steps cannot
            be replayed: on JAX with weights that are spread over several processes, and on
            TensorFlow with a TPU or with a `make_train_function` of your own. It is also raised in
            a training loop of your own, and for one member of an ensemble that trains jointly.

    Examples:
        The second batch has a negative number in its last row, and the model takes its logarithm.

        >>> x = np.array([[1.0], [2.0], [3.0], [-4.0]])
        >>> log = keras.layers.Lambda(keras.ops.log, name="log")
        >>> model = keras.Sequential([keras.Input((1,)), log, keras.layers.Dense(1)], name="net")
        >>> model.compile("sgd", "mse")
        >>> diagnose = kerasx.callbacks.Diagnose()
        >>> model.fit(x, x, batch_size=2, shuffle=False, callbacks=[diagnose], verbose=0)
        Traceback (most recent call last):
        FloatingPointError: Step 1, in epoch 1, is not finite: the output of 'net/log' holds NaN...
        >>> report = diagnose.report
        >>> report.stage, report.layer, report.batch[0][report.rows].tolist()
        ('layer', 'log', [[-4.0]])
    """

    _stage = Stage.GUARD
    _only_watches = _keeps_stock_order = True
    _TRANSIENT = (*Callback._TRANSIENT, "_watch", "_function", "_unbuilt")
    _watch: Watch | None = None
    _function: Function | None = None  # The train function for which `_watch` was checked.
    _unbuilt: Sequence[keras.Optimizer] = ()
    _harmed_at: int | None = None  # `run.undone` when a step broke the weights.
    _has_raised = _has_rollback = False

    def __init__(self, *, max_events: int = 10) -> None:
        super().__init__()
        self.max_events = _checks.integer("max_events", max_events, at_least=1)
        self._reset()

    def get_state(self) -> State:
        is_running = self._joined is not None and self._joined.is_open
        return {"events": self._events, "waits": is_running and self._waits_for_rollback()}

    def set_state(self, state: State) -> None:
        self._events = state["events"]
        self._harmed_at = self._run.undone if state["waits"] else None

    def _reset(self) -> None:
        self.report: Report | None = None
        self._events = 0

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        self._run.build()
        # Clipping would make an infinite gradient finite, and leave no sign of it.
        clipping = [
            root
            for root in _optimizers.applied(self.model)
            if any(leaf.clipvalue for leaf in _optimizers.leaves(root).values())
            and not isinstance(root, keras.optimizers.LossScaleOptimizer)
        ]
        return [BadGradients(self.model, clipping)] if clipping else []

    def _check(self) -> None:
        run = self._run
        run.act_between_steps(self)
        if obstacle := backend.replays.obstacle(run.model):
            raise ValueError(f"Diagnose cannot replay the steps of '{run.model.name}': {obstacle}.")
        if any(isinstance(other, Diagnose) and other is not self for other in run.joined):
            raise ValueError("`callbacks` must hold only one Diagnose.")
        if self._has_raised:
            self.report, self._has_raised = None, False
        self._harmed_at = None
        run.cleanup.callback(self._drop_watch)

    def _drop_watch(self) -> None:
        self._watch, self._function, self._unbuilt = None, None, ()

    def _begin_steps(self) -> None:
        self._function = None

    def _around_calls(self, train: Function) -> Function:
        self._has_rollback = any(isinstance(other, Rollback) for other in self._run.joined)
        return functools.partial(self._watched, train)

    def _waits_for_rollback(self) -> bool:
        return self._has_rollback and self._harmed_at == self._run.undone

    # Each call of the train function.

    def _watched(self, train: Function, portion: Portion) -> Nested:
        is_done = self._has_rollback and self._events >= self.max_events
        if is_done or self._waits_for_rollback() or not portion.read():
            return train(portion)
        model = self._run.model
        if model.train_function is None:  # A callback has compiled the model.
            model.make_train_function()
        is_first = model.train_function is not self._function
        watch = self._renewed_watch() if is_first else self._watch
        assert watch is not None
        before, built = watch.snapshot(), dict[int, Any]()
        with together(_noting_first_values(o, built) for o in self._unbuilt if not o.built):
            logs = train(portion)
        if is_first or built:
            watch, before = self._with_new_variables(watch, before, built)
        if self._needs_examining(symptoms := watch.symptoms(before, logs)):
            self._investigate(watch, train, portion, before, symptoms)
        return logs

    def _renewed_watch(self) -> Watch:
        """The watch for the variables that the run has now."""
        run, variables = self._run, changing_variables(self._run)
        self._function = run.model.train_function
        self._unbuilt = [o for o in _optimizers.applied(run.model) if not o.built]
        if self._watch is None or _ids(self._watch.variables) != _ids(variables):
            self._watch = Watch(run, variables, [v for h in self._hooks for v in h.variables])
        else:
            self._watch.find_parts(run)
        return self._watch

    def _with_new_variables(
        self, old: Watch, before: Snapshot, first_values: dict[int, Any]
    ) -> tuple[Watch, Snapshot]:
        """Adds to a snapshot the optimizer slots and metrics that the call after it has made."""
        if _ids(changing_variables(self._run)) == _ids(old.variables):
            return old, before
        watch = self._renewed_watch()
        after, new = watch.snapshot(), _variables.without(watch.variables, old.variables)
        _variables.zero(_variables.without(new, self.model.variables))
        for variable in new:
            if id(variable) in first_values:
                variable.assign(first_values[id(variable)])
        old.restore(before)
        before = watch.snapshot()
        watch.restore(after)
        return watch, before

    def _run_survives(self, symptoms: Symptoms) -> bool:
        skips = any(map(skipping.may_skip, _optimizers.applied(self.model)))
        return self._has_rollback or (skips and not symptoms.broken)

    def _needs_examining(self, symptoms: Symptoms) -> bool:
        if not (symptoms.is_fault or symptoms.overflowed):
            return False
        return self._events < self.max_events or not self._run_survives(symptoms)

    # After a call that has failed.

    def _investigate(
        self, watch: Watch, train: Function, portion: Portion, before: Snapshot, whole: Symptoms
    ) -> None:
        """Goes through the call's steps one by one. Unless it raises, the state stays as it is."""
        after, start, has_found = watch.snapshot(), before, False
        count = len(portion.batches)
        try:
            for index, batch in enumerate(portion.batches):
                symptoms, end = whole, after
                if count > 1:
                    watch.restore(start)
                    symptoms = watch.symptoms(start, train(portion.single(batch)))
                    end = watch.snapshot()
                if self._needs_examining(symptoms) and not self._waits_for_rollback():
                    watch.restore(start)
                    if found := self._examined(watch, train, portion.single(batch), symptoms):
                        watch.restore(start)
                        cause, replay = found
                        # The framework's own optimizer has no count that Keras knows of.
                        step = None if replay.has_applied else self._run.feed.total + index
                        self._report(cause, replay.batch, symptoms, step)
                        has_found = True
                start = end
            if whole.is_fault and not has_found:
                watch.restore(start := before)
                how = f"one of {count} steps from there failed, but not a second time"
                self._report(_unexplained(self.model, whole, how), None, whole)
            start = after
        finally:
            watch.restore(start)

    def _examined(
        self, watch: Watch, train: Function, one: Portion, symptoms: Symptoms
    ) -> tuple[Cause, Replay] | None:
        """The cause of the coming step's symptoms, or None if they are a healthy overflow."""
        if symptoms.overflowed:
            watch.lower_loss_scales()
            lowered = watch.snapshot()
            if not (symptoms.is_fault or watch.symptoms(lowered, train(one)).overflowed):
                return None
            watch.restore(lowered)
        replay = Replay(self._run, watch, train, one.batches[0])
        try:
            cause, how = Search(replay).cause(), "the step did not fail again when run uncompiled"
        except Exception as error:  # Such as for an index out of range, of which XLA makes a NaN.
            cause, how = None, f"uncompiled, the step raised {type(error).__name__}: {error!s:.500}"
        return cause or _unexplained(self.model, symptoms, how), replay

    def _report(
        self, cause: Cause, batch: Nested, symptoms: Symptoms, step: int | None = None
    ) -> None:
        """Records the event or raises. The state must be that before the step."""
        step, rows = self._run.count_updates() or step or 0, sorted(cause.rows)
        message = (
            f"Step {step}, in epoch {self._run.epoch + 1}, is not finite: {cause.facts}. "
            f"Stage: {cause.stage}.{_in_words(rows)}"
        )
        report = Report(step, cause.stage, cause.layer, rows, batch, message)
        if not self._run_survives(symptoms):
            self.report, self._has_raised = report, True
            raise FloatingPointError(f"{message} The model is as it was before that step.")
        self.report, self._events = self.report or report, self._events + 1
        self._harmed_at = self._run.undone if symptoms.broken else None
        is_last = self._events == self.max_events
        self.add_event("diagnosed", message + " Later bad steps are not recorded." * is_last)


def _unexplained(model: keras.Model, symptoms: Symptoms, how: str) -> Cause:
    """All that is known without a replay."""
    if symptoms.losses:
        return Cause("loss", None, (), f"it shows in '{symptoms.losses[0]}', and {how}")
    if not symptoms.broken:
        return Cause("gradient", None, (), f"it shows in the gradient, and {how}")
    path = symptoms.broken[0].path
    return Cause("update", owner(model, path), (), f"it shows in {path}, and {how}")


def _in_words(rows: list[int]) -> str:
    more = f" and {len(rows) - _ROWS_SHOWN} more" if len(rows) > _ROWS_SHOWN else ""
    return f" Rows of the batch: {', '.join(map(str, rows[:_ROWS_SHOWN]))}{more}." if rows else ""


def _noting_first_values(optimizer: keras.Optimizer, values: dict[int, Any]) -> Context:
    """A context that notes the slots which an optimizer makes inside a step, before they change."""

    def build(build: Function, *args: Any, **kwargs: Any) -> None:
        with backend.outside_step():
            build(*args, **kwargs)
            for variable in optimizer.variables:
                values.setdefault(id(variable), _variables.detached(variable))

    return wrapped(optimizer, build=build)


def _ids(variables: Variables) -> list[int]:
    return list(map(id, variables))
