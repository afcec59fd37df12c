"""Which networks train on which batch."""

import collections
import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
from keras import ops

from kerasx._util import _checks, _variables
from kerasx._util._config import Configurable, register
from kerasx._util._types import Tensor
from kerasx.backends import backend
from kerasx.loop.planned import Epochs
from kerasx.training.noise import FIRST_PHASE

# Each phase is traced separately, so a long plan is slow to compile.
MOST_PHASES = 64


@register
class Phase(Configurable):
    """An entry of a `Trainer`'s plan that runs on some batches only, or that has a name.

    Use it in the `plan` of `Trainer.compile` to update one network less often than another, to let
    a network join late or stop early, or to give a network a second objective, such as a penalty.

    Batches are numbered from 0, over all epochs and all calls of `fit`. The phase runs on batch `b`
    if `start_batch <= b < end_batch` and `(b + 1) % every_batches == 0`.

    Args:
        networks: The name of the network to update, or a tuple of names to update from one forward
            pass.
        every_batches: The interval between runs, in batches. With 5, the phase runs on batches 4,
            9, 14 and so on. The interval counts from batch 0, and not from `start_batch`.
        start_batch: The first batch on which the phase may run.
        end_batch: The first batch on which it no longer runs. With None, it never stops.
        name: The value of `step.phase` while the phase runs, so that `compute_objectives` can tell
            two phases of one network apart.

    Raises:
        ValueError: If `networks` is empty or repeats a name, or if `end_batch` is so early that the
            phase would never run.

    Examples:
        In 12 batches, the critic is updated 12 times, and the generator on batches 4 and 9:

        >>> class Pair(kerasx.Trainer):
        ...     def compute_objectives(self, x, step):
        ...         return {name: network(x) ** 2 for name, network in self.networks.items()}
        >>> model = Pair({"critic": keras.layers.Dense(1), "generator": keras.layers.Dense(1)})
        >>> plan = ["critic", kerasx.Phase("generator", every_batches=5)]
        >>> model.compile({"critic": "sgd", "generator": "sgd"}, plan)
        >>> history = model.fit(np.ones((12, 2)), batch_size=1, verbose=0)
        >>> [int(model.get_optimizer(name).iterations.numpy()) for name in model.networks]
        [12, 2]
    """

    def __init__(
        self,
        networks: str | Sequence[str],
        *,
        every_batches: int = 1,
        start_batch: int = 0,
        end_batch: int | None = None,
        name: str | None = None,
    ) -> None:
        self.networks = tuple(networks) if isinstance(networks, list | tuple) else (networks,)
        are_names = all(isinstance(network, str) for network in self.networks)
        if not (are_names and 0 < len(self.networks) == len(set(self.networks))):
            _checks.refuse("networks", "a network's name, or a tuple of different ones", networks)
        self.every_batches = _checks.integer("every_batches", every_batches, at_least=1)
        self.start_batch = _checks.integer("start_batch", start_batch)
        if end_batch is not None:
            first = self.start_batch + 1 + -(self.start_batch + 1) % self.every_batches
            end_batch = _checks.integer("end_batch", end_batch, at_least=first)
        self.end_batch = end_batch
        if not isinstance(name, str | None):
            _checks.refuse("name", "None or a string", name)
        self.name = name

    def _is_constant(self) -> bool:
        return (self.every_batches, self.start_batch, self.end_batch) == (1, 0, None)

    def _is_due(self, batches: keras.Variable) -> Tensor:
        count, every = backend.read_count(batches), self.every_batches
        due = remainder(batches, every) == every - 1
        # A counter that has wrapped around is negative, and past every start and end.
        if self.end_batch is None:
            return due & ((count >= self.start_batch) | (count < 0))
        return due & (count >= self.start_batch) & (count < self.end_batch)

    def _turns(self, start: int, end: int) -> int:
        """How often it runs from batch `start` to just before `end`."""
        start, end = max(start, self.start_batch), min(end, self.end_batch or end)
        return max(end // self.every_batches - start // self.every_batches, 0)


def phases_of(plan: Any, networks: Collection[str], trained: Collection[str]) -> list[Phase]:
    """The argument `plan`, checked against all networks and those that have an optimizer."""
    entries = list(trained) if plan is None else plan
    # A tuple of names could mean one entry or several.
    if not isinstance(entries, list) or not 0 < len(entries) <= MOST_PHASES:
        _checks.refuse("plan", f"a list of 1 to {MOST_PHASES} entries", plan)
    phases = []
    for entry in entries:
        try:
            phases.append(copy.copy(entry) if isinstance(entry, Phase) else Phase(entry))
        except ValueError:
            _checks.refuse("plan", "made of names, tuples of different names, or Phases", entry)
        for name in phases[-1].networks:
            if name not in networks:
                _checks.refuse("plan", f"made of the networks' names: {', '.join(networks)}", name)
            if name not in trained:
                _checks.refuse("plan", "made of networks that have an optimizer", name)
    for name in trained:
        if not any(name in phase.networks for phase in phases):
            _checks.refuse("plan", f"one that trains {name!r}, which has an optimizer", plan)
    return phases


def remainder(counter: keras.Variable, divisor: int) -> Tensor:
    """`count % divisor`. On JAX and torch a counter is int32, and past 2**31 it is 2**32 short."""
    count = backend.read_count(counter)
    wrapped = count < 0 if isinstance(count, int) else ops.cast(count < 0, counter.dtype)
    return (count % divisor - wrapped * (-(2**32) % divisor)) % divisor


def count_of(counter: keras.Variable) -> int:
    count = _variables.to_numpy(counter).item()
    return count if count >= 0 else count + 2**32


class BasePlan(keras.Layer):
    """The place in a plan. It is a layer so that `.keras` files keep its counters.

    A phase is known by its index in `phases`.
    """

    phases: Sequence[Phase] = ()

    def __init__(self) -> None:
        super().__init__(name="plan")
        self.built = True

    def add_counter(self, name: str) -> keras.Variable:
        return self.add_weight((), "zeros", "int", trainable=False, name=name)

    def run(self, model: keras.Model, train: Callable[[int], None]) -> None:
        """Calls `train` for each phase that is due on the coming batch, in the compiled step."""
        raise NotImplementedError

    def count(self) -> Tensor:
        """The batches before this one."""
        raise NotImplementedError

    def noise_key(self, index: int) -> tuple[int, Tensor]:
        """The `purpose` and the `count` of the `Stream` that a phase draws its noise from."""
        raise NotImplementedError

    def is_constant(self, index: int) -> bool:
        """Whether a phase surely runs on the first batch of each epoch."""
        raise NotImplementedError

    def mark(self) -> int:
        """The current position, to give to `has_run` later as `since`."""
        raise NotImplementedError

    def has_run(self, index: int, since: int) -> bool:
        raise NotImplementedError

    def shares(self, coming: Sequence[Epochs]) -> dict[str, int]:
        """How often `run` trains each network in the coming batches."""
        raise NotImplementedError


class PhasePlan(BasePlan):
    """Runs the phases that `compile` was given."""

    def __init__(self) -> None:
        super().__init__()
        self.batches = self.add_counter("batches")

    def run(self, model: keras.Model, train: Callable[[int], None]) -> None:
        for index, phase in enumerate(self.phases):
            if phase._is_constant():
                train(index)
            else:
                due = phase._is_due(self.batches)
                backend.branch(model, due, functools.partial(train, index), lambda: None)
        backend.add_one(self.batches)

    def count(self) -> Tensor:
        return backend.read(self.batches)

    def noise_key(self, index: int) -> tuple[int, Tensor]:
        return FIRST_PHASE + index, self.count()

    def is_constant(self, index: int) -> bool:
        return self.phases[index]._is_constant()

    def mark(self) -> int:
        return count_of(self.batches)

    def has_run(self, index: int, since: int) -> bool:
        return self.phases[index]._turns(since, self.mark()) > 0

    def shares(self, coming: Sequence[Epochs]) -> dict[str, int]:
        start, found = self.mark(), collections.Counter[str]()
        end = start + sum(epochs.number * epochs.batches for epochs in coming)
        for phase in self.phases:
            found.update(dict.fromkeys(phase.networks, phase._turns(start, end)))
        return found
