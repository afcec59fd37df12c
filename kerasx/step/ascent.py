"""The second pass of sharpness-aware minimization."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasx._keras import models
from kerasx._keras import optimizers as private
from kerasx._util import _optimizers, _variables
from kerasx._util._types import Tensor, Variables
from kerasx.backends import backend

Gradients = Sequence[Tensor]


class Ascending:
    """An optimizer that needs a second gradient, taken a distance `rho` along the first."""

    rho: float
    adaptive: bool
    _ascents = 0  # How many replicas are applying a second gradient just now.


def ascending(optimizer: keras.Optimizer) -> list[Any]:
    return [part for part in _optimizers.nested(optimizer) if isinstance(part, Ascending)]


@contextlib.contextmanager
def applying(optimizer: keras.Optimizer) -> Iterator[None]:
    """A context in which the optimizer is given what `Replay.gradients` has returned."""
    parts = ascending(optimizer)
    for part in parts:
        part._ascents += 1
    try:
        yield
    finally:
        for part in parts:
            part._ascents -= 1


class Replay:
    """Made just before a pass, so that the pass can be made again with the same random numbers."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._changing = [*_changed_by_calls(model), *backend.global_seeds()]
        self._undo_first_pass = self._remember(self._changing)

    def gradients(
        self,
        optimizer: keras.Optimizer,
        variables: Variables,
        grads: Gradients,
        again: Callable[[], Gradients],
    ) -> Gradients:
        """The gradients from `again()`, called with the weights moved uphill along `grads`.

        Afterwards the weights, statistics and seeds are as the first pass left them.
        """
        if not (parts := ascending(optimizer)) or all(grad is None for grad in grads):
            return grads
        if not optimizer.built:
            with backend.outside_step():
                optimizer.build(variables)
        slopes = {
            id(variable): backend.dense(grad, variable.dtype)
            for variable, grad in zip(variables, grads, strict=True)
            if grad is not None and not getattr(variable, "overwrite_with_gradient", False)
        }
        slopes = dict(zip(slopes, backend.pooled(list(slopes.values())), strict=True))
        changing = [*self._changing, *self._model.metrics_variables, *variables]
        undo_second_pass = self._remember(changing)
        try:
            self._undo_first_pass()
            for part in parts:
                own = [v for v in private.trained_variables(part) if id(v) in slopes]
                _climb(part, own, [slopes[id(variable)] for variable in own])
            return again()
        finally:
            undo_second_pass()

    def _remember(self, variables: Variables) -> Callable[[], None]:
        """A function that puts `variables`, and the backend's state, back as they are now."""
        values, parts = list(map(backend.read, variables)), backend.eager_state(self._model)
        states = [part.get_state() for part in parts]

        def put_back() -> None:
            _variables.assign(variables, values)
            for part, state in zip(parts, states, strict=True):
                part.set_state(state)

        return put_back


def _changed_by_calls(model: keras.Model) -> list[keras.Variable]:
    """The variables that a forward pass may change, such as BatchNorm statistics and seeds."""
    layers = models.all_layers(model)
    kernels = [weight for layer in layers for weight in models.stock_kernels(layer)]
    # Keras may not list these, and then its step on JAX does not change them.
    stateful = [x for x in layers if isinstance(x, keras.layers.RNN) and x.stateful]
    states = [] if keras.backend.backend() == "jax" else [x.states or [] for x in stateful]
    listed = _variables.without(model.non_trainable_variables, kernels)
    return _variables.unique([*listed, *keras.tree.flatten(states)])


def _climb(part: Ascending, variables: Variables, grads: Gradients) -> None:
    weights = [backend.dense(variable, variable.dtype) for variable in variables]
    if part.adaptive:
        grads = [grad * weight for grad, weight in zip(grads, weights, strict=True)]
    wide = [backend.dense(grad, "float32") for grad in grads]
    scale = part.rho / (ops.sqrt(sum((ops.sum(x * x) for x in wide), 0.0)) + 1e-12)
    for variable, weight, grad in zip(variables, weights, grads, strict=True):
        step = grad * backend.dense(scale, variable.dtype)
        variable.assign_add(step * weight if part.adaptive else step)
