"""Which network trains on which batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kerasx import _checks, _variables
from kerasx._types import Logs, State, Tensor
from kerasx.backends import backend
from kerasx.fitting.callback import Callback
from kerasx.fitting.lengths import Epochs
from kerasx.fitting.order import Stage

Action = Callable[[], None]


def remainder(counter: keras.Variable, divisor: int) -> Tensor:
    """`count % divisor`. On JAX and torch a counter is int32, and past 2**31 it is 2**32 short."""
    wrapped = ops.cast(counter.value < 0, counter.dtype)
    return (counter.value % divisor - wrapped * (-(2**32) % divisor)) % divisor


class Plan(keras.Layer):
    """The place in the alternation. It is a layer so that `.keras` files keep its counters."""

    def __init__(self, alternation: str, discriminator_steps: int) -> None:
        super().__init__(name="plan")
        self.alternation = _checks.choice(
            "alternation", alternation, ("steps", "epochs", "simultaneous")
        )
        self.k = _checks.integer("discriminator_steps", discriminator_steps, at_least=1)
        if alternation == "simultaneous" and self.k != 1:
            _checks.refuse(
                "discriminator_steps", "1 for simultaneous training", discriminator_steps
            )
        self.discriminator_batches, self.generator_batches, self.epochs, self.batch = (
            self.add_weight(shape=(), initializer="zeros", dtype="int", trainable=False, name=name)
            for name in ("discriminator_batches", "generator_batches", "epochs", "batch")
        )
        self.built = True

    def run(
        self, model: keras.Model, discriminator: Action, generator: Action, both: Action
    ) -> None:
        """Does what the plan asks for the coming batch, inside the compiled step."""
        if self.alternation == "simultaneous":
            both()
        elif self.alternation == "epochs":
            turn = ops.logical_and(
                self.epochs.value % 2 == 1, remainder(self.batch, self.k + 1) == self.k
            )
            backend.branch(model, turn, generator, discriminator)
        else:
            discriminator()
            if self.k == 1:
                generator()
            else:
                turn = remainder(self.discriminator_batches, self.k) == 0
                backend.branch(model, turn, generator, lambda: None)
        self.batch.assign_add(1)

    def shares(self, coming: Sequence[Epochs]) -> tuple[int, int]:
        """How many of the coming batches `run` gives the generator, and the discriminator."""
        batches = sum(epochs.number * epochs.batches for epochs in coming)
        if self.alternation != "epochs":
            waiting = _variables.to_numpy(self.discriminator_batches).item() % self.k
            return (waiting + batches) // self.k, batches
        done = _variables.to_numpy(self.epochs).item()
        turns = sum(e.number * (e.batches // (self.k + 1)) for e in coming if (done + e.odd) % 2)
        return turns, batches - turns


class PlanKeeper(Callback):
    """Tells the plan of epochs, and keeps a resting generator's loss out of the logs."""

    _stage = Stage.GUARD
    _only_watches = True
    _before = 0
    async_safe = True

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan

    def get_state(self) -> State:
        return {"before": self._before}

    def set_state(self, state: State) -> None:
        self._before = state["before"]

    def _check(self) -> None:
        self._run.optional_logs.add("generator_loss")
        self._check_length(self.params["steps"])

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.plan.batch.assign(0)
        self._before = _variables.to_numpy(self.plan.generator_batches).item()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if logs and math.isnan(logs.get("generator_loss", 0)):
            del logs["generator_loss"]

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        if not self.model.stop_training:
            batches = _variables.to_numpy(self.plan.batch).item()
            self._check_length(batches if batches >= 0 else batches + 2**32)
        if _variables.to_numpy(self.plan.generator_batches) == self._before:
            logs.pop("generator_loss", None)
        self.plan.epochs.assign_add(1)

    def _check_length(self, batches: Any) -> None:
        if self.plan.alternation == "epochs" and batches is not None and batches <= self.plan.k:
            raise ValueError(
                f"An epoch of {batches} batches never reaches the generator: alternation='epochs' "
                f"with discriminator_steps={self.plan.k} needs at least {self.plan.k + 1}."
            )
