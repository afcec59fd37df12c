"""What `Trainer.compute_objectives` is given beside the batch."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import keras
from keras import ops

from kerasx import _checks, _variables
from kerasx._types import Function, Nested, Tensor
from kerasx.backends import backend
from kerasx.training.calls import Calls, wide_dtype
from kerasx.training.networks import Networks
from kerasx.training.noise import Stream
from kerasx.training.plan import Phase


class Step:
    """One forward pass of a trainer: what it is for, and what it may need.

    Attributes:
        training: False in validation and `evaluate`. Pass it to the networks.
        learning: The names of the networks that this pass updates. It is empty in validation.
        phase: The `name` of the plan's `Phase`, or None.
        batches: An integer tensor: how many batches the trainer has trained on before this one.
    """

    def __init__(
        self,
        trainer: Any,
        phase: Phase | None,
        stream: Stream,
        *,
        skipped: Collection[str] = (),
        is_trial: bool = False,
    ) -> None:
        """`phase` is None in evaluation. Another phase logs what is `skipped`.

        A trial only finds out what the pass builds and logs.
        """
        self.training = phase is not None
        self.learning: tuple[str, ...] = phase.networks if phase else ()
        self.phase = phase.name if phase else None
        self.batches: Tensor = trainer._count_batches()
        self._trainer, self._stream = trainer, stream
        self._networks: Networks = trainer._networks
        self._needed: Collection[str] = self.learning or trainer.optimizer.names
        self._skipped, self._is_trial = skipped, is_trial
        self._calls = Calls(trainer, self._networks, self.learning, trainer._widens_outputs)
        self._values: dict[str, Tensor] = {}
        self._metrics: list[str] = []

    def needs(self, name: str) -> bool:
        """Whether this pass uses a network's objective: to learn, or to log it in validation."""
        return _checks.choice("name", name, self._networks) in self._needed

    def normal(self, shape: Any) -> Tensor:
        """Standard normal noise. It is the same on any backend and any number of replicas.

        Args:
            shape: A number n, for n values for each example. Or a whole shape, whose first axis
                is that of the examples and may be given as None.
        """
        return self._noise(self._stream.normal, shape)

    def uniform(self, shape: Any) -> Tensor:
        """As `normal`, but uniform between 0 and 1."""
        return self._noise(self._stream.uniform, shape)

    def gradient(self, function: Callable[[Nested], Tensor], x: Nested) -> Nested:
        """The gradient of the sum of `function(x)` by `x`. An objective may depend on it.

        Networks that `function` calls keep their statistics, and add no losses.

        Args:
            function: From something like `x` to a tensor, such as a critic's scores.
            x: A float tensor, or a list or dict of them. The result is nested in the same way.
        """
        x = keras.tree.map_structure(ops.convert_to_tensor, x)
        for leaf in keras.tree.flatten(x):
            if not keras.backend.is_float_dtype(leaf.dtype):
                _checks.refuse("x.dtype", "a float type, for there to be a gradient", leaf.dtype)

        def checked(x: Nested) -> Tensor:
            if not ops.is_tensor(y := function(x)):
                _checks.refuse("function(x)", "one tensor", y)
            return y

        with self._calls.aside():
            if self._is_trial:
                checked(x)
            found = x if self._is_trial else backend.input_gradient(checked, x)
        return keras.tree.map_structure(lambda leaf: ops.cast(leaf, wide_dtype()), found)

    def log(self, name: str, value: Tensor) -> None:
        """Logs the mean of `value` under `name`, averaged over the epoch as a loss is."""
        self._check_outside_gradient("log")
        if not isinstance(name, str) or not name or name.startswith("val_"):
            _checks.refuse("name", "a string that does not begin with 'val_'", name)
        if name in self._values:
            _checks.refuse("name", "logged only once in a pass", name)
        self._values[name] = ops.stop_gradient(mean_of(f"The logged value {name!r}", value))

    def update_metric(self, metric: keras.Metric, *args: Any, **kwargs: Any) -> None:
        """Calls `metric.update_state`, in only one of a batch's passes.

        Args:
            metric: A Keras metric that the trainer holds as an attribute.
            *args: For `update_state`, such as the labels and the predictions.
            **kwargs: Likewise.
        """
        self._check_outside_gradient("update_metric")
        if not _variables.overlap([metric], self._trainer.metrics):
            _checks.refuse("metric", "made in the trainer's `__init__`, as an attribute", metric)
        self._metrics.append(metric.name)
        if metric.name not in self._skipped:
            metric.update_state(*args, **kwargs)

    def _check_outside_gradient(self, method: str) -> None:
        if self._calls.is_aside:
            raise ValueError(f"`step.{method}` cannot be called inside a gradient or a penalty.")

    def _noise(self, draw: Function, shape: Any) -> Tensor:
        size = self._stream.size
        first, *rest = (None, shape) if isinstance(shape, numbers.Real) else tuple(shape) or (-1,)
        if isinstance(first, numbers.Real) and not (isinstance(size, int) and first == size):
            rule = "a number, or a shape that begins with None or the size of the batch"
            _checks.refuse("shape", rule, shape)
        rest = [n if ops.is_tensor(n) else _checks.integer("shape", n, at_least=1) for n in rest]
        return ops.cast(ops.reshape(draw(math.prod(rest)), (size, *rest)), wide_dtype())


def mean_of(what: str, value: Any) -> Tensor:
    # A conversion would stack a tuple, such as both losses of a GAN, and hide the mistake.
    if not isinstance(value, numbers.Real) and not hasattr(value, "dtype"):
        raise ValueError(f"{what} must be a tensor or a number. Received: {value!r:.200}")
    return ops.mean(ops.cast(ops.convert_to_tensor(value), wide_dtype()))
