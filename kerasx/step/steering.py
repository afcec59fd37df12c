"""The one place where callbacks reach into the compiled step.

The model keeps its own optimizer throughout, so a checkpoint is a plain Keras file. Only
`model.train_function` is exchanged, for one that runs the callbacks' hooks around each step.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import keras

from kerasx._patching import patched, together
from kerasx._types import Context, Function, Variables
from kerasx.backends import backend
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
    """All hooks of one run, as one. A later run with the same hooks reuses its trace."""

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
        self._functions: tuple[Function, Function] | None = None

    def installed(self) -> Context:
        return together(hook.installed() for hook in self._installing)

    def step(self) -> Context:
        return together(hook.step() for hook in self._all)

    def function(self, model: keras.Model, plain: Function, make: Function) -> Function:
        """What is to stand for `plain`, the train function that `make` has made for `model`."""
        if self.hooks and (self._functions is None or self._functions[0]() is not plain):
            compiled = backend.steered_function(model, self, make)

            def steered(*args: Any) -> Any:
                self.has_run = True
                with self.installed():
                    return compiled(*args)

            # While `plain` lives, JAX gives its trace to any later function of the model's step.
            self._functions = weakref.ref(plain), steered
        return self._functions[1] if self._functions else plain

    def after_reduction(self, model: keras.Model, make: Function) -> Function | None:
        """A train function to replace the model's, whose trace may hold a schedule's old factor.

        The function with the hooks reads the factor from a variable, so its trace stays in use.
        """
        plain = model.train_function
        if plain is None or self._functions is None or self._functions[0]() is not plain:
            return None

        @functools.cache
        def remade() -> Function:  # Not before its first call: JAX would reuse `plain`'s trace.
            with patched(model, train_function=None):
                make(force=True)
                return model.train_function

        def function(*args: Any) -> Any:
            return remade()(*args)

        self._functions = weakref.ref(function), self._functions[1]
        return function
