"""A GAN's three ways to alternate."""

import functools
from collections.abc import Callable, Sequence

import keras

from kerasx._util import _checks
from kerasx._util._types import Logs, Tensor
from kerasx.backends import backend
from kerasx.gan.noise import Purpose
from kerasx.loop.planned import Epochs
from kerasx.training import logbook
from kerasx.training.plan import BasePlan, Phase, count_of, remainder


class Plan(BasePlan):
    """Chooses the networks to update. Stored files hold its class name and four counters."""

    def __init__(self, alternation: str, discriminator_steps: int) -> None:
        super().__init__()
        self.alternation = _checks.choice(
            "alternation", alternation, ("steps", "epochs", "simultaneous")
        )
        self.k = _checks.integer("discriminator_steps", discriminator_steps, at_least=1)
        if alternation == "simultaneous" and self.k != 1:
            _checks.refuse(
                "discriminator_steps", "1 for simultaneous training", discriminator_steps
            )
        both = ("discriminator", "generator")
        self.phases = [Phase(both)] if alternation == "simultaneous" else list(map(Phase, both))
        self.discriminator_batches, self.generator_batches, self.epochs, self.batch = map(
            self.add_counter, ("discriminator_batches", "generator_batches", "epochs", "batch")
        )

    def run(self, model: keras.Model, train: Callable[[int], None]) -> None:
        def turn(index: int, counter: keras.Variable) -> None:
            train(index)
            backend.add_one(counter)

        generator = functools.partial(turn, len(self.phases) - 1, self.generator_batches)
        if self.alternation == "epochs":
            discriminator = functools.partial(turn, 0, self.discriminator_batches)
            is_odd = backend.read_count(self.epochs) % 2 == 1
            due = is_odd & (remainder(self.batch, self.k + 1) == self.k)
            backend.branch(model, due, generator, discriminator)
        else:
            if self.alternation == "steps":
                train(0)
            if self.k == 1:
                generator()
            else:
                due = remainder(self.discriminator_batches, self.k) == self.k - 1
                backend.branch(model, due, generator, lambda: None)
            backend.add_one(self.discriminator_batches)  # Last, since it counts the batches too.
        backend.add_one(self.batch)

    def count(self) -> Tensor:
        batches = backend.read(self.discriminator_batches)
        return batches + self.generator_batches.value if self.alternation == "epochs" else batches

    def noise_key(self, index: int) -> tuple[int, Tensor]:
        if index:
            return Purpose.GENERATOR, backend.read(self.generator_batches)
        return Purpose.DISCRIMINATOR, backend.read(self.discriminator_batches)

    def is_constant(self, index: int) -> bool:
        return index == 0 or (self.alternation, self.k) == ("steps", 1)

    def mark(self) -> int:
        return count_of(self.generator_batches)

    def has_run(self, index: int, since: int) -> bool:
        return index == 0 or self.mark() != since

    def shares(self, coming: Sequence[Epochs]) -> dict[str, int]:
        batches = sum(epochs.number * epochs.batches for epochs in coming)
        if self.alternation != "epochs":
            waiting = count_of(self.discriminator_batches) % self.k
            return {"generator": (waiting + batches) // self.k, "discriminator": batches}
        done = count_of(self.epochs)
        turns = sum(e.number * (e.batches // (self.k + 1)) for e in coming if (done + e.odd) % 2)
        return {"generator": turns, "discriminator": batches - turns}


class PlanKeeper(logbook.PlanKeeper):
    """Also counts epochs for the plan, and refuses those too short to train the generator."""

    plan: Plan

    def _check(self) -> None:
        super()._check()
        self._check_length(self.params["steps"])

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self.plan.batch.assign(0)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self.model.stop_training:
            self._check_length(count_of(self.plan.batch))
        super().on_epoch_end(epoch, logs)
        self.plan.epochs.assign_add(1)

    def _check_length(self, batches: int | None) -> None:
        if self.plan.alternation == "epochs" and batches is not None and batches <= self.plan.k:
            raise ValueError(
                f"An epoch of {batches} batches never reaches the generator: alternation='epochs' "
                f"with discriminator_steps={self.plan.k} needs at least {self.plan.k + 1}."
            )
