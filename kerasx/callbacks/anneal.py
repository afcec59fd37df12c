"""Callbacks that make a hyperparameter or a variable follow a schedule."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from kerasx._keras import losses, models
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._patching import patched, together
from kerasx._util._types import Function, Logs, State, Tensor
from kerasx.backends.base import StepHook
from kerasx.loop.callback import Callback, OptimizerChoice, check_optimizer_choice
from kerasx.loop.lengths import CLOCKS, batch_count
from kerasx.loop.order import Stage
from kerasx.optimizers.rule import Rule
from kerasx.optimizers.sam import SAM
from kerasx.optimizers.treatment import GradientTreatment
from kerasx.schedules.base import check_schedule, evaluate
from kerasx.step.hyperparameters import Knob, ScheduledValue

_LOSS_WEIGHT = "loss_weights."
# Floats whose value decides which state an optimizer has, or how the loss was scaled.
_FIXED = ("d0", "ema_momentum", "initial_accumulator_value", "loss_scale_factor")
_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")
_OFF_BY_DEFAULT = ("weight_decay", *_CLIPS)


@register
class Anneal(Callback):
    """Makes a hyperparameter, a loss weight or a variable follow a schedule.

    Keras can schedule only the learning rate. Use this for the weight decay, the momentum, the
    weight of one output's loss, or a temperature that your own layer reads. The value changes
    inside the compiled step, which is not compiled again.

    The latest value is logged after each epoch, under the target's name. The optimizer's
    attribute and the compiled `loss_weights` are not overwritten, so validation losses remain
    comparable between epochs. A variable that follows a schedule is neither trained nor averaged.

    Args:
        target: What to schedule. It is the name of a float attribute of the optimizer, such as
            `"weight_decay"`, `"momentum"` or `"clipnorm"`; the name of an attribute of a `SAM` or a
            `GradientTreatment` around the optimizer, such as `"rho"`, `"clipping"` or
            `"percentile"`; `"loss_weights.NAME"`, for the output of that name or index; or a
            `keras.Variable`.
        schedule: Any `LearningRateSchedule`, or a number. Its value replaces that of the target.
        unit: `"step"` or `"epoch"`: which of the two the schedule is called with, counted from 0.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them, and a
            variable or a loss weight follows the steps of the first.
        clock: What is counted with `unit="step"`. `"steps"` counts each optimizer's own updates.
            `"batches"` counts batches, accumulated ones too, and so is the same for all networks
            of a trainer, however often each is updated.

    Raises:
        ValueError: If an argument is invalid, or `target` is `"learning_rate"`, whose schedule
            belongs in the optimizer. In `fit`, if the target does not exist, is ambiguous, is not
            used by the optimizer, or is scheduled by another callback too. Also for the momentum
            of a Keras optimizer that was made with `momentum=0`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.AdamW(), "mse")
        >>> halving = kerasx.schedules.ExponentialLR(0.04, gamma=0.5)
        >>> anneal = kerasx.callbacks.Anneal("weight_decay", halving, unit="epoch")
        >>> x = np.ones((1, 1))
        >>> history = model.fit(x, x, epochs=3, callbacks=[anneal], verbose=0)
        >>> [round(value, 4) for value in history.history["weight_decay"]]
        [0.04, 0.02, 0.01]
    """

    _TRANSIENT = (*Callback._TRANSIENT, "_scheduled")
    _stage = Stage.MEASURE
    clock = "steps"

    def __init__(
        self,
        target: str | keras.Variable,
        schedule: Any,
        unit: str = "step",
        *,
        optimizer: OptimizerChoice = None,
        clock: str = "steps",
    ) -> None:
        super().__init__()
        if not isinstance(target, str | keras.Variable):
            _checks.refuse("target", "a hyperparameter's name or a keras.Variable", target)
        if isinstance(target, str) and target == "learning_rate":
            _checks.refuse(
                "target", "other than the rate: give the optimizer that schedule", target
            )
        self.target = target
        self.schedule = check_schedule("schedule", schedule)
        self.unit = _checks.choice("unit", unit, ("step", "epoch"))
        self.clock = _checks.choice("clock", clock, CLOCKS if unit == "step" else ("steps",))
        self.optimizer = check_optimizer_choice(optimizer)

    def get_state(self) -> State:
        # A run that is resumed after an epoch's last batch validates and logs with these.
        return {"values": [scheduled.variables[0] for scheduled, _ in self._scheduled]}

    def set_state(self, state: State) -> None:
        if self.unit == "step":
            for (scheduled, _), value in zip(
                self._scheduled, state.get("values", ()), strict=False
            ):
                if tuple(scheduled.variables[0].shape) == value.shape:
                    scheduled.variables[0].assign(value)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self.unit == "epoch":
            for scheduled, optimizer in self._scheduled:
                scheduled.set(self._value(optimizer, epoch))
        self._first_steps = [_variables.to_numpy(o.iterations).item() for _, o in self._scheduled]

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        name = self.target if isinstance(self.target, str) else self.target.name
        logs[name] = float(_variables.to_numpy(self._scheduled[0][0].variables[0]).mean())
        for (scheduled, optimizer), first in zip(self._scheduled, self._first_steps, strict=True):
            unread = self._is_hyperparameter() and not scheduled.was_read
            if unread and _variables.to_numpy(optimizer.iterations) != first:
                rule = f"a value that {type(optimizer).__name__} uses in its updates"
                _checks.refuse("target", rule, self.target)

    def on_test_begin(self, logs: Logs = None) -> None:
        # JAX compiles in, as a constant, a variable that the model does not own.
        foreign = not isinstance(self.target, str) and _variables.without(
            [self.target], self.model.variables
        )
        if foreign and keras.backend.backend() == "jax":
            self.model.make_test_function(force=True)

    def _value(self, optimizer: keras.Optimizer, time: Tensor = None) -> Tensor:
        if time is None and self.clock == "batches":
            time = batch_count(self._host, optimizer)
        return evaluate(self.schedule, optimizer.iterations if time is None else time)

    def _is_hyperparameter(self) -> bool:
        return isinstance(self.target, str) and not self.target.startswith(_LOSS_WEIGHT)

    def _bind(self, keep: bool) -> Sequence[StepHook]:
        is_loss_weight = isinstance(self.target, str) and not self._is_hyperparameter()
        self._run.build(everything=is_loss_weight)
        optimizers = list(self._run.optimizers(self.optimizer).values())
        targets: list[tuple[Any, ...]]
        if not isinstance(self.target, str):
            targets = [(optimizers[0], self.target)]
        elif is_loss_weight:
            targets = [(optimizers[0], *self._knob_for_loss())]
        else:
            owners = {self._owner(optimizer): optimizer for optimizer in optimizers}
            targets = [(optimizer, *self._knob_for(owner)) for owner, optimizer in owners.items()]
        self._scheduled = []
        for optimizer, variable, *install in targets:
            value = functools.partial(self._value, optimizer) if self.unit == "step" else None
            self._scheduled.append((ScheduledValue(variable, value, *install), optimizer))
        self.on_epoch_begin(self._run.root.epoch)  # In case the epoch has begun already.
        return [scheduled for scheduled, _ in self._scheduled]

    def _check(self) -> None:
        if not isinstance(self.target, str):
            self._run.root.driven.append(self.target)
        for other in self._run.joined[:-1]:
            if isinstance(other, Anneal) and other._driven() & self._driven():
                raise ValueError(f"Two callbacks drive {self.target!r}: {other!r} and {self!r}.")

    def _driven(self) -> set[Any]:
        """Keys for what it schedules. The ways of clipping share one: they exclude each other."""
        if isinstance(self.target, str):
            name = "clip" if self.target in _CLIPS else self.target
            return {(name, id(optimizer)) for _, optimizer in self._scheduled}
        return {id(self.target)}

    def _knob_for_loss(self) -> tuple[Knob, Function]:
        wanted, knob = self.target.removeprefix(_LOSS_WEIGHT), Knob(1.0)
        # An ensemble trains on the compiled losses of the models inside it.
        owners = [
            layer for layer in models.all_layers(self.model) if isinstance(layer, keras.Model)
        ]
        places = [
            (losses.compiled(owner), index)
            for owner in owners
            for index, name in enumerate(losses.names(owner))
            if wanted in (name, str(index))
        ]
        if not places:
            rule = f"'{_LOSS_WEIGHT}' and an index or one of {losses.names(self.model)}"
            _checks.refuse("target", rule, self.target)
        return knob, lambda: together(losses.with_weight(*place, knob) for place in places)

    def _owner(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        """The optimizer, or the wrapper around it, that has the target."""
        parts = [optimizer] + [
            part
            for part in _optimizers.all_optimizers(self.model)
            if isinstance(part, SAM | GradientTreatment) and optimizer in _optimizers.nested(part)
        ]
        owners = [part for part in parts if self.target in _hyperparameters(part)]
        if len(owners) > 1:
            kinds = " and ".join(type(part).__name__ for part in owners)
            _checks.refuse("target", f"a name that {kinds} do not share", self.target)
        if not owners:
            names = ", ".join(sorted({name for part in parts for name in _hyperparameters(part)}))
            rule = f"a hyperparameter of {type(optimizer).__name__}: {names}"
            _checks.refuse("target", rule, self.target)
        return owners[0]

    def _knob_for(self, optimizer: keras.Optimizer) -> tuple[Knob, Function]:
        if self.target == "momentum" and not optimizer.momentum and not isinstance(optimizer, Rule):
            raise ValueError(
                f"{type(optimizer).__name__} with momentum=0 keeps no velocity, so its momentum "
                "cannot be changed. Make it with a momentum above 0, however small."
            )
        clips = [name for name in _CLIPS if getattr(optimizer, name) and name != self.target]
        if self.target in _CLIPS and clips:
            rule = f"{clips[0]!r}, since an optimizer clips in one way only"
            _checks.refuse("target", rule, self.target)
        knob = Knob(getattr(optimizer, self.target) or 0.0)
        return knob, functools.partial(patched, optimizer, **{self.target: knob})


def _hyperparameters(optimizer: keras.Optimizer) -> list[str]:
    return [
        name
        for name, value in vars(optimizer).items()
        if (isinstance(value, float) or name in _OFF_BY_DEFAULT)
        and not name.startswith("_")
        and name not in _FIXED
    ]


@register
class MomentumAdjustor(Anneal):
    """Changes the optimizer's momentum linearly between two epochs, and then holds it.

    Use it to start with a low momentum while the gradients are large, and to raise it later. With
    `initial` for the optimizer's own momentum, that of epoch `e`, counted from 1, is

        progress = clip((e - start_epoch) / (end_epoch - start_epoch), 0, 1)
        momentum = initial + progress * (final_momentum - initial)

    The value is logged as `momentum`. The optimizer's attribute is not overwritten.

    Args:
        final_momentum: The momentum from `end_epoch` on, at least 0 and below 1.
        start_epoch: The last epoch with the optimizer's own momentum, counted from 1.
        end_epoch: The first epoch with `final_momentum`, counted from 1. If it equals
            `start_epoch`, the momentum jumps to `final_momentum` in that epoch.
        optimizer: For a model with several optimizers, the one to act on, as the object or by
            name, such as `"generator"`. By default the callback acts on all of them.

    Raises:
        ValueError: If an argument is out of range. In `fit`, if the optimizer has no `momentum`,
            or is one of Keras's made with `momentum=0`, which keeps no velocity.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse")
        >>> ramp = kerasx.callbacks.MomentumAdjustor(0.9, start_epoch=2, end_epoch=4)
        >>> x = np.ones((1, 1))
        >>> history = model.fit(x, x, epochs=5, callbacks=[ramp], verbose=0)
        >>> [round(value, 4) for value in history.history["momentum"]]
        [0.5, 0.5, 0.7, 0.9, 0.9]
    """

    def __init__(
        self,
        final_momentum: float,
        start_epoch: int,
        end_epoch: int,
        *,
        optimizer: OptimizerChoice = None,
    ) -> None:
        self.final_momentum = _checks.number("final_momentum", final_momentum, at_least=0, below=1)
        self.start_epoch = _checks.integer("start_epoch", start_epoch)
        self.end_epoch = _checks.integer("end_epoch", end_epoch, at_least=self.start_epoch)
        super().__init__("momentum", self.final_momentum, "epoch", optimizer=optimizer)

    def _value(self, optimizer: keras.Optimizer, time: Tensor = None) -> Tensor:
        epoch = time + 1
        if epoch >= self.end_epoch:
            return self.final_momentum
        progress = max(epoch - self.start_epoch, 0) / max(self.end_epoch - self.start_epoch, 1)
        return optimizer.momentum + progress * (self.final_momentum - optimizer.momentum)
