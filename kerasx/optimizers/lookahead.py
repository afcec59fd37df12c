"""Lookahead (Zhang et al. 2019)."""

import contextlib
from collections.abc import Iterator
from typing import Any

from keras import ops

from kerasx import _checks, _optimizers, _variables
from kerasx._config import register
from kerasx._keras import optimizers as private
from kerasx._types import Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers.following import Following
from kerasx.step.average import stepping


@register
class Lookahead(Following):
    """Keeps slow weights, and every `sync_period` steps sends the fast ones back toward them.

    At each such step `slow += slow_step_size * (fast - slow)`, and then `fast = slow`. The slow
    weights begin as the weights before the first step. If anything else sets the weights between
    two epochs of `fit`, a new period begins from those.

    Args:
        optimizer: The optimizer of the fast weights, its name, or a factory.
        sync_period: How many of its steps lie between two moves of the slow weights.
        slow_step_size: The part of the way that they move.
        name: The optimizer's name.
    """

    def __init__(
        self,
        optimizer: Any,
        sync_period: int = 6,
        slow_step_size: float = 0.5,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name)
        self.sync_period = _checks.integer("sync_period", sync_period, at_least=1)
        self.slow_step_size = _checks.number("slow_step_size", slow_step_size, above=0, at_most=1)

    @contextlib.contextmanager
    def slow_weights(self) -> Iterator[None]:
        """A context in which the variables hold the slow weights. Leaving it swaps back exactly."""
        # Where a period is to begin, the fast weights are the slow ones.
        differ = self.built and _variables.to_numpy(self._steps) % self.sync_period
        differ = differ and not self._set_by_others()
        pairs = (
            list(zip(private.trained_variables(self), self._slow, strict=True)) if differ else []
        )

        def exchange() -> None:
            for fast, slow in pairs:
                _variables.assign((fast, slow), (backend.read(slow), backend.read(fast)))

        exchange()
        try:
            yield
        finally:
            exchange()

    def _build(self, variables: Variables) -> None:
        self._steps = self.add_variable((), dtype="int", name="lookahead_steps")
        self._slow = [self.add_variable_from_reference(v, "slow") for v in variables]
        super()._build(variables)

    def _rebuilt(self, earlier: Variables) -> None:
        super()._rebuilt(earlier)
        # It may join in the middle of a period, at whose start it had this value too.
        for variable in _variables.without(private.trained_variables(self), earlier):
            self._slow[self._index[id(variable)]].assign(ops.copy(variable.value))

    def _restart(self, only: Variables | None = None) -> None:
        self._steps.assign(0)

    @contextlib.contextmanager
    def _updating(self, variables: Variables) -> Iterator[None]:
        for leaf in filter(_optimizers.recomputes_weights, self._leaves()):
            _checks.refuse("optimizer", "one that updates the weights, not recomputes them", leaf)
        pairs = [(v, self._slow[self._index[id(v)]]) for v in variables]
        # Each period begins with fast == slow. Copying then, not at build, also follows weights
        # that were loaded or restored in between.
        begins = self._steps.value % self.sync_period == 0
        for fast, slow in pairs:
            slow.assign(ops.where(begins, backend.read(fast), slow.value))

        def sync(stepped: Tensor) -> None:
            steps = (self._steps.value + ops.cast(stepped, self._steps.dtype)) % self.sync_period
            self._steps.assign(steps)
            due = ops.logical_and(stepped, steps == 0)
            for fast, slow in pairs:
                fast.assign(ops.where(due, slow + self.slow_step_size * (fast - slow), fast.value))

        with stepping(self._leaves(), sync):
            yield
