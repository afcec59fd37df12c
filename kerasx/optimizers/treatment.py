"""The base of wrappers that change a gradient or an update, or skip a batch."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasx._keras import optimizers as private
from kerasx._util import _checks, _optimizers, _variables
from kerasx._util._config import register
from kerasx._util._patching import patched, shared, together
from kerasx._util._types import Context, Function, Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers.wrapper import Wrapper
from kerasx.step.average import stepping


@register
class GradientTreatment(Wrapper):
    """The base class for a wrapper of your own that changes an optimizer's gradients or updates.

    Subclass it, and override any of `treat_gradients`, `treat_updates`, `accepts` and
    `create_variables`. The base class takes care of replicas, loss scaling and gradient
    accumulation. The methods may be traced only once, so write them with `keras.ops`, and keep
    state that changes in variables. Store each constructor argument in an attribute of the same
    name, and `get_config` works without an override.

    A treatment sees the gradient of a whole update: summed over replicas, unscaled and accumulated.
    A sparse gradient is made dense for it. The exception is `accepts`, which sees each batch's
    gradient. When treatments are nested, the outermost sees a gradient first and an update last.

    Args:
        optimizer: The optimizer to wrap: an instance, a name such as `"adam"`, or a function that
            returns an instance. A `LossScaleOptimizer` belongs around the treatment, where
            `compile` puts it, and not inside. In a `MultiOptimizer`, wrap each part.
        name: The optimizer's name.

    Attributes:
        inner_optimizer: The wrapped optimizer.

    Raises:
        ValueError: If `optimizer` holds a `LossScaleOptimizer` or several optimizers. If the
            subclass overrides `treat_updates` and `optimizer` is `Ftrl` or `ScheduleFreeAdamW`,
            which recompute the weights from their own state. During training: if a method does not
            return a list with one tensor of the right shape for each variable.

    Examples:
        >>> class Signed(kerasx.optimizers.GradientTreatment):
        ...     def treat_gradients(self, gradients, variables):
        ...         return [keras.ops.sign(gradient) for gradient in gradients]
        >>> weight = keras.Variable([0.0, 0.0])
        >>> optimizer = Signed(keras.optimizers.SGD(0.5))
        >>> optimizer.apply([keras.ops.convert_to_tensor([30.0, -0.1])], [weight])
        >>> weight.numpy().tolist()
        [-0.5, 0.5]
    """

    _is_led = False  # Whether an outer treatment runs the hooks of the whole chain.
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
        """Override this to create state, with `add_variable` or `add_variable_from_reference`.

        Args:
            variables: The variables that the optimizer is being built for.
        """

    def accepts(self, gradients: Sequence[Tensor]) -> Tensor:
        """Override this to skip some batches.

        A skipped batch changes neither the weights, nor the wrapped optimizer's state, nor the
        step count.

        Args:
            gradients: The gradients of one batch, summed over replicas but not yet accumulated. Of
                a sparse gradient, only the rows that it has are given. If the optimizer has a
                `loss_scale_factor`, they are still multiplied by it.

        Returns:
            A scalar boolean tensor, which is false to skip the batch.
        """
        return True

    def treat_gradients(self, gradients: Sequence[Tensor], variables: Variables) -> list[Tensor]:
        """Override this to change the gradients. It is called once before each update.

        Args:
            gradients: Dense tensors. They have been summed over replicas, unscaled, accumulated,
                and clipped by the optimizer's own `clipnorm` or the like.
            variables: The variable that each gradient belongs to.

        Returns:
            A list of the gradients to use, with the same order and shapes.
        """
        return list(gradients)

    def treat_updates(
        self, updates: Sequence[Tensor], gradients: Sequence[Tensor], variables: Variables
    ) -> list[Tensor]:
        """Override this to change the updates that the wrapped optimizer has computed.

        Args:
            updates: What the optimizer would add to each variable, without Keras's weight decay.
            gradients: The gradients from which it computed them.
            variables: The variable that each update belongs to.

        Returns:
            A list of the updates to add, with the same order and shapes.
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
