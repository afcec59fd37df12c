"""The one mechanism behind the wrappers that change, or turn down, a gradient or an update."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasx import _checks, _optimizers, _variables
from kerasx._config import register
from kerasx._keras import optimizers as private
from kerasx._patching import patched, shared, together
from kerasx._types import Context, Function, Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers.wrapper import Wrapper
from kerasx.step.average import stepping


@register
class GradientTreatment(Wrapper):
    """The base of wrappers that change the gradients of an optimizer, or its updates.

    Derive from it, and override any of `treat_gradients`, `treat_updates`, `accepts` and
    `create_variables`. They may be traced only once, so use `keras.ops`, and keep what changes in
    variables. Keep each constructor argument in an attribute of its name, and `get_config`
    follows. Of nested treatments, the outermost sees a gradient first and an update last.

    Args:
        optimizer: An optimizer, its name, or a factory. A `LossScaleOptimizer` belongs around the
            treatment, where `compile` puts it, and not inside.
        name: The optimizer's name.
    """

    _is_led = False  # By a treatment around it, which acts for all.
    _summed: Function

    def __init__(self, optimizer: Any, name: str | None = None) -> None:
        super().__init__(optimizer, name)
        inside = _optimizers.nested(self.inner_optimizer)
        # On JAX, what a treatment assigns could not leave the scaler's branch.
        if any(isinstance(part, keras.optimizers.LossScaleOptimizer) for part in inside):
            rule = f"one without loss scaling: put the scaler around {type(self).__name__}"
            _checks.refuse("optimizer", rule, optimizer)
        if len(self._leaves()) > 1:
            _checks.refuse("optimizer", "a single one: wrap each of its parts instead", optimizer)
        if self._overrides("treat_updates") and _optimizers.recomputes_weights(self._leaves()[0]):
            rule = "one that adds an update to the weights, and does not recompute them"
            _checks.refuse("optimizer", rule, optimizer)

    def create_variables(self, variables: Variables) -> None:
        """Override to call `add_variable` or `add_variable_from_reference`, for the `variables`."""

    def accepts(self, gradients: Sequence[Tensor]) -> Tensor:
        """Override to turn down a batch, with a boolean tensor that is false.

        Nothing then moves: no weight, no slot and no count of steps.

        Args:
            gradients: Those of one batch over all replicas, before they are accumulated. Of a
                sparse gradient, only the rows that it has. They still hold a `loss_scale_factor`.
        """
        return True

    def treat_gradients(self, gradients: Sequence[Tensor], variables: Variables) -> list[Tensor]:
        """Override to return other gradients. It is called once for each update.

        Args:
            gradients: Dense tensors. They have been summed over replicas, unscaled, accumulated,
                and clipped by the optimizer's own `clipnorm` or the like.
            variables: The variable of each.
        """
        return list(gradients)

    def treat_updates(
        self, updates: Sequence[Tensor], gradients: Sequence[Tensor], variables: Variables
    ) -> list[Tensor]:
        """Override to return other updates.

        Args:
            updates: What the optimizer would add to each variable, less Keras's weight decay.
            gradients: Those from which it has computed them.
            variables: The variable of each.
        """
        return list(updates)

    def apply(self, grads: Sequence[Tensor], trainable_variables: Variables | None = None) -> None:
        if self._is_led:
            super().apply(grads, trainable_variables)
            return
        variables = list(trainable_variables or private.trained_variables(self))
        with backend.outside_step():
            self.build(variables)
        chain = [part for part in _optimizers.nested(self) if isinstance(part, GradientTreatment)]
        with shared((GradientTreatment, id(self)), functools.partial(self._leading, chain)):
            grads = self._summed(grads, variables)
            update = functools.partial(self._update, chain, grads, variables)
            if judges := [part for part in chain if part._overrides("accepts")]:
                entries = [backend.entries(grad) for grad in grads if grad is not None]
                verdicts = [ops.convert_to_tensor(part.accepts(entries)) for part in judges]
                backend.run_if(ops.all(ops.stack(verdicts)), update, [*variables, *self.variables])
            else:
                update()

    def _build(self, variables: Variables) -> None:
        self.create_variables(variables)

    def _updating(self, variables: Variables) -> Context:
        return contextlib.nullcontext()

    def _update(
        self, chain: Sequence["GradientTreatment"], grads: Sequence[Tensor], variables: Variables
    ) -> None:
        # JAX runs the update for a batch that it only accumulates, and then takes it back.
        state = [
            variable
            for part in (chain if self._leaves()[0].gradient_accumulation_steps else ())
            for variable in _variables.without(part.variables, part.inner_optimizer.variables)
        ]
        before = list(map(backend.read, state))

        def take_back(stepped: Tensor) -> None:
            for variable, old in zip(state, before, strict=True):
                variable.assign(ops.where(stepped, variable.value, old))

        with stepping(self._leaves(), take_back) if state else contextlib.nullcontext():
            super().apply(grads, variables)

    @contextlib.contextmanager
    def _leading(self, chain: Sequence["GradientTreatment"]) -> Iterator[None]:
        (leaf,) = self._leaves()
        with (
            patched(self, _summed=private.summing(leaf)),
            backend.without_summing(leaf),
            together(patched(part, _is_led=True) for part in chain[1:]),
            private.around_update(leaf, functools.partial(_treated, chain)),
        ):
            yield

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(GradientTreatment, method)


def _treated(chain: Sequence[GradientTreatment], update: Function) -> Function:
    before = [part for part in chain if part._overrides("treat_gradients")]
    after = [part for part in reversed(chain) if part._overrides("treat_updates")]

    def run(grads: Sequence[Tensor], variables: Variables, rate: Tensor) -> None:
        if before or after:
            grads = [backend.dense(g, v.dtype) for g, v in zip(grads, variables, strict=True)]
        for part in before:
            grads = _checked(part, part.treat_gradients(grads, variables), variables)
        starts = [backend.read(variable) for variable in variables] if after else []
        update(grads, variables, rate)
        if after:
            changes = [
                backend.dense(v, v.dtype) - x for v, x in zip(variables, starts, strict=True)
            ]
            for part in after:
                changes = _checked(part, part.treat_updates(changes, grads, variables), variables)
            _variables.assign(variables, (x + dx for x, dx in zip(starts, changes, strict=True)))

    return run


def _checked(part: GradientTreatment, results: Any, variables: Variables) -> list[Tensor]:
    shapes = [tuple(variable.shape) for variable in variables]
    is_list = isinstance(results, list | tuple)
    found = [tuple(getattr(x, "shape", [None])) for x in results] if is_list else results
    if found != shapes:
        raise ValueError(
            f"{type(part).__name__} must return a list with a tensor for each variable, of the "
            f"shapes {shapes!r:.200}. Received: {found!r:.200}"
        )
    return list(results)
