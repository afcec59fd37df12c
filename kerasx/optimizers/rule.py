"""What the optimizers with an update rule of their own share."""

import functools
import inspect
import numbers
from collections.abc import Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasx._keras.optimizers import counting_from, first_step, is_decayed
from kerasx._keras.rules import OwnDecay, WholeUpdate
from kerasx._util import _checks
from kerasx._util._types import Tensor, Variables
from kerasx.backends import backend

Slots = Sequence[Tensor]
# What to subtract from a weight, and the new values of its slots.
Move = tuple[Tensor, Slots]
Numbers = SimpleNamespace
_IN_PLACE = keras.backend.backend() == "torch"


class Rule(WholeUpdate):
    """The base of update rules. A subclass names its `_slots`, and writes `_numbers` and `_move`.

    Rules use Python's operators where they can. On torch, those cost a fraction of `keras.ops`, and
    `+=` works in place, which saves allocating a tensor. So `_move` may overwrite its slots, as
    Keras's optimizers do there, but never the gradient or the weight.
    """

    _slots: tuple[str, ...] = ()
    _decay_factors: Mapping[int, float] = MappingProxyType({})

    def __init__(
        self, learning_rate: Any, weight_decay: float | None, name: str | None, **kwargs: Any
    ) -> None:
        if not (isinstance(learning_rate, LearningRateSchedule) or callable(learning_rate)):
            learning_rate = _checks.number("learning_rate", learning_rate, at_least=0)
        if weight_decay is not None:
            weight_decay = _checks.number("weight_decay", weight_decay, at_least=0)
        for key in ("clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"):
            if kwargs.get(key) is not None:
                kwargs[key] = _checks.number(key, kwargs[key], above=0)
        if kwargs.get(key := "gradient_accumulation_steps") is not None:
            kwargs[key] = _checks.integer(key, kwargs[key], at_least=2)
        super().__init__(learning_rate, weight_decay, name=name, **kwargs)

    def build(self, variables: Variables) -> None:
        if not self.built:
            variables = list(variables)
            super().build(variables)
            self._places = {_key(variable): index for index, variable in enumerate(variables)}
            self._state = [self._make_slots(variable) for variable in variables]

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("kerasx."))
        names = inspect.signature(ours).parameters.keys() - config.keys() - {"kwargs"}
        own = {name: getattr(self, name) for name in sorted(names)}
        return config | keras.saving.serialize_keras_object(own)

    def assign_sub(self, variable: keras.Variable, value: Tensor) -> None:
        if _IN_PLACE:  # Keras would make a new tensor, and copy that.
            variable.value.detach().sub_(value)
        else:
            super().assign_sub(variable, value)

    def stateless_apply(
        self, optimizer_variables: Slots, grads: Sequence[Tensor], trainable_variables: Slots
    ) -> Any:
        state = optimizer_variables, trainable_variables
        own, weights = keras.tree.map_structure(ops.copy, state) if _IN_PLACE else state
        return super().stateless_apply(own, grads, weights)

    def _make_slots(self, variable: keras.Variable) -> list[keras.Variable]:
        return [self.add_variable_from_reference(variable, name) for name in self._slots]

    def _numbers(self, step: Tensor) -> dict[str, Any]:
        """The scalars that `_move` needs, beside `rate` and `decay`. `step` counts from 1."""
        raise NotImplementedError

    def _move(self, grad: Tensor, weight: Tensor, slots: Slots, n: Numbers) -> Move:
        raise NotImplementedError

    def _update(self, grads: Sequence[Tensor], variables: Variables, rate: Tensor) -> None:
        @functools.cache
        def scalars(first: int, dtype: str) -> dict[str, Any]:
            with counting_from(self, first):
                count = ops.cast(self.iterations, scalar_dtype())
            # A 32-bit counter wraps around.
            step = ops.where(count < 0, count + 2.0**32, count) + 1
            return in_dtype(self._numbers(step) | {"rate": rate}, dtype)

        for grad, variable in zip(grads, variables, strict=True):
            given = scalars(first_step(self, variable), wide_dtype(variable))
            self._update_one(grad, variable, Numbers(**given, decay=self._decay(variable)))

    def _update_one(self, grad: Tensor, variable: keras.Variable, n: Numbers) -> None:
        slots, dtype = self._slots_of(variable), wide_dtype(variable)
        grad, weight, *values = (backend.dense(x, dtype) for x in (grad, variable, *slots))
        change, moved = self._move(grad, weight, values, n)
        for slot, value in zip(slots, moved, strict=True):
            self.assign(slot, value)
        self.assign_sub(variable, change)

    def _slots_of(self, variable: keras.Variable) -> list[keras.Variable]:
        return list(self._state[self._place_of(variable)])

    def _place_of(self, variable: keras.Variable) -> int:
        return self._places[_key(variable)]

    def _decay(self, variable: keras.Variable) -> Any:
        """The weight decay that is left to the rule, or None."""
        if not (isinstance(self, OwnDecay) and self.weight_decay and is_decayed(self, variable)):
            return None
        decay = self.weight_decay * self._decay_factors.get(id(variable), 1.0)
        return in_dtype({"": decay}, wide_dtype(variable))[""]


def _key(variable: Any) -> int:
    """TensorFlow's optimizers take a Keras variable and the `tf.Variable` inside it alike."""
    is_wrapped = keras.backend.backend() == "tensorflow" and isinstance(variable, keras.Variable)
    return id(variable.value if is_wrapped else variable)


def scalar_dtype() -> str:
    return "float64" if keras.config.floatx() == "float64" else "float32"


def wide_dtype(variable: keras.Variable) -> str:
    """The type in which a variable's update is computed."""
    return "float64" if variable.dtype == "float64" else "float32"


def in_dtype(scalars: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Casts the tensors among `scalars` to `dtype`. Python's numbers stay as they are."""
    return {
        k: v if isinstance(v, numbers.Real) else backend.dense(v, dtype) for k, v in scalars.items()
    }


def bias_correction(decay: Any, step: Tensor) -> Tensor:
    """`1 - decay ** step`, which float32 would get wrong in its fifth digit for a decay near 1."""
    return -ops.expm1(step * ops.log1p(ops.convert_to_tensor(decay - 1, scalar_dtype())))


def toward(mean: Tensor, target: Tensor, fraction: Tensor) -> Tensor:
    """`mean + (target - mean) * fraction`, which may overwrite `mean`."""
    gap = target - mean
    gap *= fraction
    mean += gap
    return mean


def toward_square(mean: Tensor, x: Tensor, fraction: Tensor) -> Tensor:
    """`toward(mean, x * x, fraction)`, with one tensor fewer."""
    gap = x * x
    gap -= mean
    gap *= fraction
    mean += gap
    return mean


def quotient(m: Tensor, size: Tensor, root: Tensor, floor: Tensor) -> Tensor:
    """`m * size / (root + floor)`, which may overwrite `root`."""
    root += floor
    change = m * size
    change /= root
    return change


def norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(x * x))


def check_decay(name: str, value: Any) -> float:
    return _checks.number(name, value, at_least=0, below=1)
