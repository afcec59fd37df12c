"""The callbacks' hooks in the compiled step, joined into one."""

import weakref
from collections.abc import Sequence

import keras

from kerasx._util._patching import together
from kerasx._util._types import Context, Function, Variables
from kerasx.backends.base import StepHook
from kerasx.step.average import stepping
from kerasx.step.rates import Rates, RateTerm


class AfterStep(StepHook):
    """Calls `action(updated)` after each step, and carries `variables` through it."""

    def __init__(
        self,
        variables: Variables,
        clocks: Sequence[keras.Optimizer],
        action: Function,
        last: bool = False,
    ) -> None:
        self.variables, self._clocks, self._action, self.last = variables, clocks, action, last

    def step(self) -> Context:
        return stepping(self._clocks, self._action)


class Steering(StepHook):
    """All hooks of one run, as one. A later run with the same hooks reuses its trace.

    Attributes:
        has_run: Whether a train function with these hooks has been called.
        traced: The model's own train function, and the one with the hooks that stands for it.
    """

    def __init__(
        self, hooks: Sequence[StepHook], optimizers: Sequence[keras.Optimizer], once: bool = False
    ) -> None:
        self.hooks, self.optimizers = hooks, optimizers
        terms = [hook for hook in hooks if isinstance(hook, RateTerm)]
        self.rates = Rates(terms, optimizers if hooks else (), once)
        # Contexts end in reverse, so this has the hooks act after a step in the order given.
        self._all = [*sorted(hooks, key=lambda hook: hook.last)[::-1], self.rates]
        self._installing = [h for h in self._all if type(h).installed is not StepHook.installed]
        self.variables = [variable for hook in self._all for variable in hook.variables]
        self.variables += self.rates.factors.values()
        self.has_run = False
        self.traced: tuple[weakref.ref[Function], Function] | None = None

    def installed(self) -> Context:
        return together(hook.installed() for hook in self._installing)

    def step(self) -> Context:
        return together(hook.step() for hook in self._all)
