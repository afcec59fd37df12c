"""The learning rate of a step: base x annealing factors x cuts, between floor and ceiling.

The *base* is the optimizer's own float or schedule. A *cut* is the product of the changes, mostly
reductions, that a callback such as `ReduceLROnPlateau` has made. "Rate" means learning rate.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._keras import clocks
from kerasx._keras import optimizers as private
from kerasx._util._patching import PerThread, setting, together
from kerasx._util._types import Context, Tensor
from kerasx._util._variables import assign, new_variable, to_numpy
from kerasx.backends.base import StepHook
from kerasx.schedules import _steps, reduced
from kerasx.schedules.base import float_dtype
from kerasx.step.average import update_count

_is_onlooker = PerThread(False)
# The rates of the step that this replica is in, if each is needed only once.
_known = PerThread[dict[keras.Optimizer, Tensor] | None](None)


def _value_of(source: Any, step: Tensor) -> Tensor:
    if isinstance(source, LearningRateSchedule):
        return _as_rate(source(step))
    is_function = callable(source) and not isinstance(source, keras.Variable)  # As under NNX.
    return _as_rate(source() if is_function else source)


def coming_rate(optimizer: keras.Optimizer) -> Tensor:
    """The rate of the optimizer's next update.

    `Rates` checks that each optimizer asks for its rate. This read does not count for that.
    """
    with setting(_is_onlooker, True):
        return _as_rate(optimizer.learning_rate)


def _as_rate(value: Tensor) -> Tensor:
    # Adding reads a variable, which a conversion alone may hand back as it is.
    return ops.convert_to_tensor(value, float_dtype()) + 0.0


class RateTerm(StepHook):
    """What one callback does to the learning rate of one optimizer: `change(rate, step)`."""

    ceiling = math.inf

    def __init__(
        self, optimizer: keras.Optimizer, change: Callable[..., Tensor], floor: float = 0.0
    ) -> None:
        self.optimizer, self.change, self.floor = optimizer, change, floor


class RateReduction(RateTerm):
    """The product of one controller's changes to one optimizer's rate.

    It is applied in the optimizer, so that saved models keep it: a float rate is multiplied, and a
    schedule is wrapped in `Reduced`. `product` serves only to find the base of a float rate again.
    """

    rewinds = False

    def __init__(self, optimizer: keras.Optimizer, floor: float, ceiling: float) -> None:
        super().__init__(optimizer, lambda rate, _: rate, floor)
        self.ceiling, self.product, self.base = ceiling, new_variable(1.0), math.inf
        self.variables = [self.product]


def _float_rate(optimizer: keras.Optimizer) -> keras.Variable | None:
    source = private.rate_source(optimizer)
    return source if isinstance(source, keras.Variable) else None


class Rates(StepHook):
    """Gives `optimizers` the rates that `terms` compute, and records the rate that each used."""

    def __init__(
        self, terms: Sequence[RateTerm], optimizers: Sequence[keras.Optimizer], once: bool
    ) -> None:
        """`once` says that a step makes at most one update with each, and leaves rates alone."""
        self._terms: dict[keras.Optimizer, list[RateTerm]] = {}
        for term in terms:
            private.check_takes_rate(term.optimizer)
            self._terms.setdefault(term.optimizer, []).append(term)
        self._used = {o: new_variable(0.0, float_dtype()) for o in optimizers}
        self.variables, self._once = list(self._used.values()), once
        # The factor of each `Reduced`, as a variable, so that a cut needs no new trace.
        cut = [term.optimizer for term in terms if isinstance(term, RateReduction)]
        self.factors = {o: new_variable(1.0, float_dtype()) for o in cut}
        self._asked: set[keras.Optimizer] = set()
        self._watched: Iterable[keras.Optimizer] = self._terms
        self.forget_used()

    def installed(self) -> Context:
        def give(optimizer: keras.Optimizer) -> Tensor:
            if not _is_onlooker.get():
                self._asked.add(optimizer)
            if (known := _known.get()) is None:
                return self.rate(optimizer)
            if optimizer not in known:
                known[optimizer] = self.rate(optimizer)
            return known[optimizer]

        return together(private.with_rate(o, functools.partial(give, o)) for o in self._terms)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        with setting(_known, {} if self._once else None):
            before = [(o, update_count(o), coming_rate(o)) for o in self._used]
            yield
        for optimizer, count, rate in before:
            used = self._used[optimizer]
            used.assign(ops.where(update_count(optimizer) != count, rate, used.value))

    def rate(self, optimizer: keras.Optimizer, step: Tensor = None) -> Tensor:
        """The rate at `step`, by default the coming one."""
        step = _steps.as_step(optimizer.iterations) if step is None else step
        terms = self._terms.get(optimizer, [])
        source = private.rate_source(optimizer)
        each = clocks.counts_per_update(optimizer)  # An update comes with its last micro-batch.
        own_step = step * each + (each - 1) if each > 1 else step
        rate = own = _value_of(reduced.base_of(source), own_step)
        if optimizer in self.factors:
            rate = rate * self.factors[optimizer].value
        elif isinstance(source, reduced.Reduced):
            rate = rate * source.factor
        for term in terms:
            rate = term.change(rate, step)
        floor = max((term.floor for term in terms), default=0.0)
        ceiling = min((term.ceiling for term in terms), default=math.inf)
        if floor or ceiling < math.inf:
            # Limits hold factors in check. They never take the rate past the base itself.
            base = ops.divide_no_nan(own, ops.cast(self._taken_in(optimizer), own.dtype))
            rate = ops.minimum(
                ops.maximum(rate, ops.minimum(base, floor)), ops.maximum(base, ceiling)
            )
        return rate

    def multiply(self, cut: RateReduction, ratio: float) -> None:
        """Multiplies the learning rate of the cut's optimizer by `ratio`, for good."""
        optimizer, rate = cut.optimizer, _float_rate(cut.optimizer)
        for variable in [cut.product] if rate is None else [cut.product, rate]:
            variable.assign(to_numpy(variable).item() * ratio)
        if rate is None:
            source = private.rate_source(optimizer)
            optimizer.learning_rate = reduced.with_factor(source, reduced.factor_of(source) * ratio)
            self.read_factors()

    def read_factors(self) -> None:
        for optimizer, variable in self.factors.items():
            variable.assign(reduced.factor_of(private.rate_source(optimizer)))

    def forget_used(self) -> None:
        assign(self.variables, [math.nan] * len(self.variables))

    def used(self, optimizer: keras.Optimizer) -> float:
        """The rate of the optimizer's latest update."""
        steered = optimizer in self._terms
        seen = to_numpy(self._used.get(optimizer, math.nan)).item()
        if not math.isnan(seen):
            if steered and optimizer not in self._asked:
                raise private.ignores_rate(optimizer)
            return seen
        # It has made no update since `forget_used`, or nothing of kerasx runs in the step.
        if not steered and not isinstance(private.rate_source(optimizer), LearningRateSchedule):
            return float(_as_rate(optimizer.learning_rate))
        last = _steps.at_least(_steps.as_step(optimizer.iterations) - 1, 0)
        return float(self.rate(optimizer, last))

    def set_used(self, rates: Sequence[Tensor]) -> None:
        """Restores `variables` from a checkpoint inside an epoch, whose run has checked them."""
        if len(rates) == len(self.variables):  # A callback that only watches may have come or gone.
            assign(self.variables, rates)
            self._asked.update(self._used)

    def note_bases(self) -> None:
        """Remembers each float rate as it would be without its cuts."""
        for rate, cuts, product in self._cut_floats():
            for cut in cuts:
                cut.base = to_numpy(rate).item() / product

    def drop_overwritten_cuts(self, warn: bool = True) -> None:
        """Forgets the cuts of a float rate that someone has raised since the last look at it."""
        for rate, cuts, product in self._cut_floats():
            if product < 1 and to_numpy(rate) / product > min(cut.base for cut in cuts) * 1.0001:
                for cut in cuts:
                    cut.product.assign(1.0)
                if warn:
                    warnings.warn(_OVERWRITTEN, stacklevel=2)
        self.note_bases()

    @contextlib.contextmanager
    def uncut(self) -> Iterator[None]:
        """Shows float rates without their cuts, to a callback that sets the base."""
        self.drop_overwritten_cuts()
        scaled = [(rate, product) for rate, _, product in self._cut_floats() if product != 1]
        for rate, product in scaled:
            rate.assign(rate / product)
        try:
            yield
        finally:
            for rate, product in scaled:
                rate.assign(rate * product)
            self.note_bases()

    @contextlib.contextmanager
    def watching_only(self, optimizers: Iterable[keras.Optimizer]) -> Iterator[None]:
        """A context for callbacks that can overwrite the rates of only these optimizers."""
        before, self._watched = self._watched, list(optimizers)
        try:
            yield
        finally:
            self._watched = before

    def _cuts(self, optimizer: keras.Optimizer) -> list[RateReduction]:
        """The cuts that have been applied to the optimizer's float rate."""
        terms = self._terms.get(optimizer, []) if _float_rate(optimizer) is not None else []
        return [term for term in terms if isinstance(term, RateReduction)]

    def _taken_in(self, optimizer: keras.Optimizer) -> Tensor:
        return math.prod(cut.product.value for cut in self._cuts(optimizer))

    def _cut_floats(self) -> Iterator[tuple[keras.Variable, list[RateReduction], float]]:
        for optimizer in self._watched:
            if (cuts := self._cuts(optimizer)) and (product := float(self._taken_in(optimizer))):
                yield _float_rate(optimizer), cuts, product


_OVERWRITTEN = (
    "Another callback has overwritten a learning rate that a kerasx callback had reduced. For "
    "reductions to last, give the optimizer a schedule such as `kerasx.schedules.LinearWarmup`, or "
    "use `keras.callbacks.LearningRateScheduler`."
)
