"""The rate of a step: base x annealing factors x controller scales, between floor and ceiling."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasx import _state
from kerasx._patching import together
from kerasx._private import optimizers as private
from kerasx.backends.base import Piece


def float_rate(optimizer: keras.Optimizer) -> keras.Variable | None:
    """The variable that holds the optimizer's rate, or None if it follows a schedule."""
    source = private.rate_source(optimizer)
    return source if isinstance(source, keras.Variable) else None


def own_rate(optimizer: keras.Optimizer, step: Any) -> Any:
    """The optimizer's float or schedule at `step`."""
    source = private.rate_source(optimizer)
    if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
        source = source(step)
    elif callable(source):
        source = source()
    # Adding reads a variable, which a conversion alone may hand back as it is.
    dtype = keras.backend.result_type(keras.config.floatx(), "float32")
    return ops.convert_to_tensor(source, dtype) + 0.0


class Term(Piece):
    """One callback's say in the rates of `optimizers`."""

    def __init__(
        self, optimizers: Sequence[keras.Optimizer], floor: float = 0.0, ceiling: float = math.inf
    ) -> None:
        self.optimizers, self.floor, self.ceiling = optimizers, floor, ceiling

    def factor(self, index: int, step: Any) -> Any:
        """What to multiply the own rate of `optimizers[index]` by."""
        return 1.0

    def folded(self, index: int) -> Any:
        """What that own rate has been multiplied by already."""
        return 1.0


class Annealing(Term):
    """A factor that is a function of the step."""

    def __init__(
        self, optimizers: Sequence[keras.Optimizer], factor: Callable[[Any], Any], floor: float
    ) -> None:
        super().__init__(optimizers, floor)
        self._factor = factor

    def factor(self, index: int, step: Any) -> Any:
        return self._factor(step)


class Setting(Term):
    """A factor that is set between steps."""

    def __init__(self, optimizers: Sequence[keras.Optimizer], floor: float) -> None:
        super().__init__(optimizers, floor)
        self.variables = [_state.new_variable(1.0)]

    def factor(self, index: int, step: Any) -> Any:
        return self.variables[0].value


class Scale(Term):
    """A controller's changes so far. A float rate takes them in, so that checkpoints keep them."""

    def __init__(self, optimizers: Sequence[keras.Optimizer], floor: float, ceiling: float) -> None:
        super().__init__(optimizers, floor, ceiling)
        self.variables = [_state.new_variable(1.0) for _ in optimizers]

    def factor(self, index: int, step: Any) -> Any:
        return self.variables[index].value if float_rate(self.optimizers[index]) is None else 1.0

    def folded(self, index: int) -> Any:
        return 1.0 if float_rate(self.optimizers[index]) is None else self.variables[index].value

    def multiply(self, index: int, ratio: float) -> None:
        for variable in (self.variables[index], float_rate(self.optimizers[index])):
            if variable is not None:
                variable.assign(_state.to_numpy(variable).item() * ratio)


class Rates(Piece):
    """Has each optimizer that some term names update at the rate that all terms give."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms: dict[keras.Optimizer, list[tuple[Term, int]]] = {}
        for term in terms:
            for index, optimizer in enumerate(term.optimizers):
                self._terms.setdefault(optimizer, []).append((term, index))

    def __contains__(self, optimizer: keras.Optimizer) -> bool:
        return optimizer in self._terms

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return together(
            private.with_rate(optimizer, functools.partial(self.rate, optimizer))
            for optimizer in self._terms
        )

    def rate(self, optimizer: keras.Optimizer, step: Any = None) -> Any:
        """The rate at `step`, by default the coming one."""
        step = ops.convert_to_tensor(optimizer.iterations if step is None else step)
        terms = self._terms.get(optimizer, [])
        rate = own = own_rate(optimizer, step)
        for term, index in terms:
            rate = rate * ops.cast(term.factor(index, step), own.dtype)
        floor = max((term.floor for term, _ in terms), default=0.0)
        ceiling = min((term.ceiling for term, _ in terms), default=math.inf)
        if floor or ceiling < math.inf:
            # Limits hold factors in check. They never take the rate past the base itself.
            base = ops.divide_no_nan(own, ops.cast(self.folded(optimizer), own.dtype))
            rate = ops.minimum(
                ops.maximum(rate, ops.minimum(base, floor)), ops.maximum(base, ceiling)
            )
        return rate

    def folded(self, optimizer: keras.Optimizer) -> Any:
        """The product of the controllers' changes that a float rate has taken in."""
        return math.prod(term.folded(index) for term, index in self._terms.get(optimizer, []))

    @contextlib.contextmanager
    def uncut(self) -> Iterator[None]:
        """Shows float rates without controllers' changes, to a callback that sets the base."""
        scales = [(float_rate(o), float(self.folded(o))) for o in self._terms]
        scaled = [
            (rate, scale) for rate, scale in scales if rate is not None and scale not in (0, 1)
        ]
        for rate, scale in scaled:
            rate.assign(rate / scale)
        try:
            yield
        finally:
            for rate, scale in scaled:
                rate.assign(rate * scale)
