"""Weight averaging for a training loop of one's own."""

import contextlib
from typing import Any, Self

import keras

from kerasx._util import _checks, _optimizers, _variables, _walk
from kerasx._util._config import register
from kerasx._util._types import Context, Tensor, Variables
from kerasx.optimizers.following import Following
from kerasx.runs import migrations
from kerasx.state.slots import Role
from kerasx.step import average


@register
class Averaged(Following):
    """Wraps an optimizer, and keeps an average of the variables that it updates.

    Use it for weight averaging in a training loop of your own. With `fit`, prefer the averaging
    callbacks, such as `kerasx.callbacks.PolyakAveraging`: they also validate the average and cover
    BatchNorm statistics.

    `averaged_weights()` puts the average in the variables for a while. `finalize_variable_values`,
    which `fit` calls at its end, overwrites them with it.

    If anything else sets weights between two epochs or two calls of `fit`, their average starts
    over, and the other weights keep theirs. In a training loop of your own, make a new wrapper
    after setting weights.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance.
        decay: The decay of an exponential moving average, in [0, 1). Each sample after the first
            sets `average = decay * average + (1 - decay) * weights`. By default all samples count
            equally.
        start_step: The number of steps that are complete before averaging begins.
        every_steps: The number of steps between two samples. The first sample is taken when
            `start_step + every_steps` steps are complete.
        warmup: Whether to use the decay `min(decay, (1 + n) / (10 + n))` after `n` samples, so
            that the untrained first weights are soon forgotten. It needs a `decay`, and is then
            the default.
        name: The optimizer's name.

    Attributes:
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If an argument is outside its range, `warmup` is set without `decay`, or
            `optimizer` has `use_ema=True`, which would be a second average.

    Examples:
        The weight takes the values 1, 2 and 3.

        >>> weight = keras.Variable(0.0)
        >>> optimizer = kerasx.optimizers.Averaged(keras.optimizers.SGD(1.0))
        >>> for _ in range(3):
        ...     optimizer.apply([keras.ops.convert_to_tensor(-1.0)], [weight])
        >>> with optimizer.averaged_weights():
        ...     round(float(weight.numpy()), 3)
        2.0
        >>> float(weight.numpy())
        3.0
    """

    _average: average.Average

    def __init__(
        self,
        optimizer: Any,
        decay: float | None = None,
        start_step: int = 0,
        every_steps: int = 1,
        warmup: bool | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name)
        self.decay = None if decay is None else _checks.number("decay", decay, at_least=0, below=1)
        self.start_step = _checks.integer("start_step", start_step)
        self.every_steps = _checks.integer("every_steps", every_steps, at_least=1)
        self._has_default_warmup = warmup is None
        self.warmup = decay is not None if warmup is None else _checks.boolean("warmup", warmup)
        if self.warmup and decay is None:
            _checks.refuse("warmup", "False unless there is a `decay`", warmup)
        if any(leaf.use_ema for leaf in self._leaves()):
            _checks.refuse("optimizer", "one without use_ema, which is a second average", optimizer)

    def averaged_weights(self) -> Context:
        """Puts the average in the variables for a while, to evaluate or save it.

        Returns:
            A context manager. Leaving it restores the variables exactly. Before the first sample
                it changes nothing.
        """
        return self._average.showing(True) if self.built else contextlib.nullcontext()

    def finalize_variable_values(self, var_list: Variables) -> None:
        """Overwrites the variables with their average, if a sample has been taken.

        Args:
            var_list: Ignored, and there for Keras's interface. All the variables that the optimizer
                was built for are overwritten.
        """
        if self.built:
            self._restart_if_set_by_others()
            self._average.overwrite_weights()
            # No nested average should mistake this write for an outside change, and restart.
            for part in _optimizers.nested(self):
                if isinstance(part, Averaged) and part.built:
                    part._note_weights()

    def _restart(self, only: Variables | None = None) -> None:
        if only is None:
            self._average.reset()
        else:
            self._average.restart_from_model(only)

    def _later_variables(self) -> list[keras.Variable]:
        return [*super()._later_variables(), *self._average.later_variables]

    def _extra_slots(self) -> dict[Role, keras.Variable]:
        return self._average.by_role() if self.built else {}

    def _start_weights(self, earlier: Variables) -> None:
        super()._start_weights(earlier)
        if joined := _variables.without(self._average.weights, earlier):
            self._average.restart_from_model(joined)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Builds an instance from the result of `get_config`."""
        return super().from_config(migrations.renamed(config, _walk.argument_names(cls)))

    def _use_former_defaults(self) -> None:
        self.warmup &= not self._has_default_warmup

    def _fraction(self, count: Tensor) -> Tensor:
        if self.decay is None:
            return average.uniform(count)
        return average.exponential(self.decay, self.warmup)(count)

    def _build(self, variables: Variables) -> None:
        if "_average" in vars(self):  # It is being built anew, for other variables.
            self._average.cover(variables)
        else:
            self._average = average.Average(variables, self._fraction, self.every_steps)
        super()._build(variables)

    def _updating(self, variables: Variables) -> Context:
        steps = keras.ops.max(keras.ops.stack(list(map(average.update_count, self._leaves()))))
        # Once active it stays active, since a 32-bit counter may wrap around.
        active, begun = self._average.active, (steps >= self.start_step) | (steps < 0)
        active.assign(active.value | keras.ops.cast(begun, active.dtype))
        return average.stepping(self._leaves(), self._average.update)
