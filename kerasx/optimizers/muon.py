"""Muon (Jordan et al. 2024), with AdamW for the weights that it does not suit."""

import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kerasx._keras.optimizers import schedule_of, trained_variables
from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor, Variables
from kerasx.backends import backend
from kerasx.optimizers import kernels, patterns
from kerasx.optimizers.compiled import KnowsModel, watch_compile
from kerasx.optimizers.rule import (
    Move,
    Numbers,
    Rule,
    Slots,
    bias_correction,
    check_decay,
    norm,
    quotient,
    toward,
    toward_square,
)
from kerasx.schedules import WarmupDecay

# Five rounds of this polynomial take singular values from 0.002 to 1 to between 0.68 and 1.21.
_COEFFICIENTS, _ROUNDS = (3.4445, -4.775, 2.0315), 5
# The root mean square of an update, which is about that of AdamW's (Liu et al. 2025).
_SIZE = 0.2


@register
class Muon(KnowsModel, Rule):
    """Orthogonalizes the updates of a model's hidden kernels, and gives other weights AdamW's.

    `model.compile(kerasx.optimizers.Muon(), loss)` is the whole recipe. It suits convolutional
    networks and transformers. From Jordan et al. 2024, "Muon: An optimizer for hidden layers in
    neural networks". For a kernel `w` of `rows` inputs and `columns` outputs, with gradient `g`:

    ```
    m = momentum * m + (1 - momentum) * g
    u = momentum * m + (1 - momentum) * g    # each term with Adam's bias correction
    w -= learning_rate * 0.2 * sqrt(max(rows, columns)) * orthogonalized(u)
    ```

    Five Newton-Schulz steps bring the singular values of `u` near 1. That is done for the kernels
    of `Dense`, `EinsumDense`, attention, convolutions and recurrent layers. AdamW gets the output
    heads, which are the last such layers before the model's outputs, and all else: embeddings,
    biases, norms, depthwise kernels, LoRA's factors, and weights that your own layers add.
    `summary()` shows the rule of each weight. `keras.optimizers.Muon` goes by the number of axes
    instead, so it leaves out convolutions and attention, and treats the head.

    A head is a `Dense`, `EinsumDense` or convolution. Each network of a trainer or an ensemble has
    its own. If no model was compiled with the optimizer, the last layer among its variables counts
    as the head. If a subclassed model uses its backend's own operations, and these hide which
    layers are heads, an error before training asks you for `heads`.

    Args:
        learning_rate: The learning rate of both rules: a number, a schedule, or a function that
            returns a number. By default `WarmupDecay(0.01)`, which lasts as long as the `fit`.
            For another peak, pass another `WarmupDecay`, since a number is a constant rate. A loop
            of your own needs a number, or a schedule with `total_steps`. To train a loaded model
            further, compile it with a new `Muon()`.
        momentum: The decay rate of a kernel's momentum. In [0, 1).
        beta_1: The decay rate of AdamW's first moment. In [0, 1).
        beta_2: The decay rate of AdamW's second moment. In [0, 1).
        epsilon: A small positive number that prevents division by zero.
        include: Patterns for further weights to orthogonalize, if they have two or more axes.
            Unless Muon knows the weight's layer, it reads the last axis as the outputs. A pattern
            is a regular expression that matches whole parts of `variable.path`.
        exclude: Patterns for weights that get AdamW, even if `include` matches them.
        heads: Patterns for all the output heads. By default they are found from the forward pass.
        weight_decay: Each step also subtracts `learning_rate * weight_decay * w` from each weight.
        name: The optimizer's name.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`, `use_ema` and
            `gradient_accumulation_steps`.

    Raises:
        ValueError: If an argument is outside its range, or a pattern is not a regular expression.
            From `fit`, if `heads` is needed, or one of its patterns matches no weight.

    Examples:
        >>> image = keras.Input((8, 8, 1))
        >>> features = keras.layers.Conv2D(4, 3, name="conv")(image)
        >>> logits = keras.layers.Dense(2, name="head")(keras.layers.Flatten()(features))
        >>> model = keras.Model(image, logits)
        >>> model.compile(kerasx.optimizers.Muon(), "mse")
        >>> print(model.optimizer.summary())
        variable     rule
        conv/kernel  Muon, 9 x 4
        conv/bias    AdamW
        head/kernel  AdamW
        head/bias    AdamW
    """

    _stored_as = "kerasx's Muon"
    # From a config: the `_key` for which the rules were chosen, and those rules.
    _stored: Sequence[Sequence[str]] = ((), ())

    def __init__(
        self,
        learning_rate: Any = None,
        momentum: float = 0.95,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        heads: Sequence[str] | None = None,
        weight_decay: float | None = 0.004,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if learning_rate is None:
            learning_rate = WarmupDecay(0.01)
        super().__init__(learning_rate, weight_decay, name, **kwargs)
        self.momentum = check_decay("momentum", momentum)
        self.beta_1, self.beta_2 = check_decay("beta_1", beta_1), check_decay("beta_2", beta_2)
        self.epsilon = _checks.number("epsilon", epsilon, above=0)
        self.include = patterns.checked("include", include)
        self.exclude = patterns.checked("exclude", exclude)
        self.heads = None if heads is None else patterns.checked("heads", heads)
        watch_compile()

    def build(self, variables: Variables) -> None:
        if not self.built:
            variables = list(variables)
            self._axes = tuple(self._choose_rules(variables))
            super().build(variables)

    def apply(self, grads: Sequence[Tensor], trainable_variables: Variables | None = None) -> None:
        if isinstance(rate := schedule_of(self), WarmupDecay) and rate.total_steps is None:
            rule = (
                "a number or a schedule with `total_steps`, outside `fit`. Muon's default is a "
                "WarmupDecay, which takes its length from `fit`"
            )
            _checks.refuse("learning_rate", rule, rate)
        super().apply(grads, trainable_variables)

    def summary(self, variables: Variables | None = None) -> str:
        """Lists each weight with its rule, and each kernel with the matrix that it is read as.

        Args:
            variables: The weights to list. By default those that the optimizer trains, or before
                `fit` the trainable weights of the model that was compiled with it.

        Returns:
            The table, as text to print.

        Raises:
            ValueError: If there are no weights to list yet.
        """
        if self.built:
            chosen = dict(zip(map(id, trained_variables(self)), self._axes, strict=True))
            variables = [v for v in variables or trained_variables(self) if id(v) in chosen]
            rules = [chosen[id(variable)] for variable in variables]
        else:
            variables = variables or getattr(self._model(), "trainable_variables", [])
            rules = self._choose_rules(variables)
        if not variables:
            raise ValueError("Muon has no weights yet: build a model, and compile it with Muon.")
        rows = [("variable", "rule")] + [
            (variable.path, _described(variable.shape, axes))
            for variable, axes in zip(variables, rules, strict=True)
        ]
        width = max(len(path) for path, _ in rows)
        return "\n".join(f"{path:<{width}}  {rule}" for path, rule in rows)

    def get_config(self) -> dict[str, Any]:
        # The saved slots depend on the rules, and a loaded model may have other paths.
        rules = self._stored
        if self.built:
            rules = self._key(trained_variables(self)), self._axes
        return super().get_config() | {"rules": list(map(list, rules))}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        arguments = {name: value for name, value in config.items() if name != "rules"}
        optimizer: Self = super().from_config(arguments, custom_objects)
        optimizer._stored = tuple(map(tuple, config.get("rules", cls._stored)))
        return optimizer

    def _key(self, variables: Variables) -> list[str]:
        shapes = [f"{variable.name} {tuple(variable.shape)}" for variable in variables]
        heads = [] if self.heads is None else [f"heads {list(self.heads)}"]
        return [f"include {list(self.include)}", f"exclude {list(self.exclude)}", *heads, *shapes]

    def _choose_rules(self, variables: Variables) -> list[str]:
        """For each variable its `Kernel.axes`, which are empty if it gets AdamW."""
        if list(self._stored[0]) == self._key(variables):
            return list(self._stored[1])
        patterns.warn_if_unmatched("include", self.include, variables)
        patterns.warn_if_unmatched("exclude", self.exclude, variables)
        with backend.outside_step():
            known = kernels.find(variables, self._model(), self.heads)

        def choose(variable: keras.Variable) -> str:
            kernel = known.get(id(variable))
            if len(variable.shape) < 2 or any(patterns.matches(k, variable) for k in self.exclude):
                return ""
            if any(patterns.matches(key, variable) for key in self.include):
                return kernel.axes if kernel else kernels.last_is_output(variable)
            return kernel.axes if kernel and not kernel.is_head else ""

        return list(map(choose, variables))

    def _make_slots(self, variable: keras.Variable) -> list[keras.Variable]:
        names = ["momentum"] if self._axes[self._place_of(variable)] else ["momentum", "velocity"]
        return [self.add_variable_from_reference(variable, name) for name in names]

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        root = ops.sqrt(bias_correction(self.beta_2, step))
        return {
            "new": 1 - self.momentum,
            "of_momentum": self.momentum / bias_correction(self.momentum, step + 1),
            "of_gradient": (1 - self.momentum) / bias_correction(self.momentum, step),
            "new_1": 1 - self.beta_1,
            "new_2": 1 - self.beta_2,
            "size": root / bias_correction(self.beta_1, step),
            "floor": root * self.epsilon,
        }

    def _update_one(self, grad: Tensor, variable: keras.Variable, n: Numbers) -> None:
        n.axes = self._axes[self._place_of(variable)]
        super()._update_one(grad, variable, n)

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        if not n.axes:
            m, v = toward(slots[0], grad, n.new_1), toward_square(slots[1], grad, n.new_2)
            return quotient(m, n.rate * n.size, ops.sqrt(v), n.floor), (m, v)
        m = toward(slots[0], grad, n.new)
        direction = _orthogonalized(m * n.of_momentum + grad * n.of_gradient, n.axes, self.epsilon)
        longest = max(_sides(grad.shape, n.axes)[1:])
        return direction * (n.rate * (_SIZE * math.sqrt(longest))), (m,)


def _sides(shape: Sequence[int], axes: str) -> list[int]:
    """The number of matrices in a kernel, their rows, and their columns."""
    return [math.prod(n for n, x in zip(shape, axes, strict=True) if x == kind) for kind in "sio"]


def _described(shape: Sequence[int], axes: str) -> str:
    if not axes:
        return "AdamW"
    count, rows, columns = _sides(shape, axes)
    return f"Muon, {f'{count} of ' * (count > 1)}{rows} x {columns}"


def _orthogonalized(kernel: Tensor, axes: str, epsilon: float) -> Tensor:
    order = [axis for kind in "sio" for axis, letter in enumerate(axes) if letter == kind]
    count, rows, columns = _sides(kernel.shape, axes)
    moved = _permuted(kernel, order)
    if count == 1:
        x = _reshaped(moved, (rows, columns))
        x = x / (norm(x) + epsilon)
    else:
        x = _reshaped(moved, (count, rows, columns))
        x = x / (ops.sqrt(ops.sum(x * x, (1, 2), keepdims=True)) + epsilon)
    (a, b, c), swap = _COEFFICIENTS, [1, 0] if count == 1 else [0, 2, 1]
    for _ in range(_ROUNDS):  # By the smaller of the two Gram matrices.
        gram = x @ _permuted(x, swap) if rows < columns else _permuted(x, swap) @ x
        factor = gram * b + (gram @ gram) * c
        x = x * a + (factor @ x if rows < columns else x @ factor)
    return _permuted(_reshaped(x, moved.shape), np.argsort(order).tolist())


# On torch, `ops` costs several times as much as a tensor's own methods, and would drop float64.
def _permuted(x: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return x
    return x.permute(order) if hasattr(x, "permute") else ops.transpose(x, order)


def _reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape) if hasattr(x, "reshape") else ops.reshape(x, tuple(shape))
