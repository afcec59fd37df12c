"""Lookahead (Zhang et al. 2019)."""

import contextlib
from collections.abc import Iterator
from typing import Any

from keras import ops

from kerasx._keras import optimizers as private
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._types import Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers.following import Following
from kerasx.step.average import stepping


@register
class Lookahead(Following):
    """Wraps an optimizer, and regularly pulls the weights back toward a slowly moving copy of them.

    Use it to damp the oscillations of a noisy optimizer, for one more copy of the weights (Zhang
    et al. 2019). The wrapped optimizer updates the model's own weights, the fast ones. Every
    `sync_period` steps:

    ```
    slow += slow_step_size * (fast - slow)
    fast = slow
    ```

    The slow weights begin as the weights before the first step. If anything else sets weights
    between two epochs or two calls of `fit`, a new period begins from them. Weights that were not
    set keep their slow copies. In a training loop of your own, make a new wrapper after setting
    weights.

    An average inside `Lookahead`, from `Averaged` or `use_ema`, samples the weights before they are
    pulled back.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        sync_period: The number of steps between two updates of the slow weights.
        slow_step_size: The fraction of the way to the fast weights that the slow ones move. In
            (0, 1].
        name: The optimizer's name.

    Attributes:
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If an argument is outside its range. At the first step: if `optimizer` is `Ftrl`
            or `ScheduleFreeAdamW`, which recompute the weights from their own state.

    Examples:
        SGD adds 1 in each step, and every second step Lookahead takes half of the progress back.

        >>> weight = keras.Variable(0.0)
        >>> optimizer = kerasx.optimizers.Lookahead(keras.optimizers.SGD(1.0), sync_period=2)
        >>> for _ in range(3):
        ...     optimizer.apply([keras.ops.convert_to_tensor(-1.0)], [weight])
        ...     with optimizer.slow_weights():
        ...         slow = float(weight.numpy())
        ...     print("fast", float(weight.numpy()), "slow", slow)
        fast 1.0 slow 0.0
        fast 1.0 slow 1.0
        fast 2.0 slow 1.0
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
        """Returns a context in which the model holds the slow weights, to evaluate or save them.

        Leaving the context restores the fast weights exactly. In a callback on JAX, read
        `self.model` first, which brings the variables back from the compiled step.
        """
        # At the start of a period, the fast weights are the slow ones.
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

    def _start_weights(self, earlier: Variables) -> None:
        super()._start_weights(earlier)
        # A variable may join in mid-period. It was frozen, so it began the period at this value.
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
