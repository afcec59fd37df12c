"""What `Trainer.compute_objectives` is given beside the batch."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import keras
from keras import ops

from kerasx._util import _checks, _variables
from kerasx._util._types import Function, Nested, Tensor
from kerasx.backends import backend
from kerasx.training.calls import Calls, wide_dtype
from kerasx.training.networks import Networks
from kerasx.training.noise import Stream
from kerasx.training.plan import Phase


class Step:
    """The `step` argument of `Trainer.compute_objectives`, which describes one forward pass.

    It tells whether the pass trains, and which networks it updates. It also provides what would
    otherwise need code for each backend: noise, gradients with respect to an input, and logging.
    The trainer makes a new one for each pass, so you never construct it.

    Attributes:
        training: True in training, and False in validation and `evaluate`. Pass it to each network
            that has an optimizer.
        learning: A tuple with the names of the networks that this pass updates. It is empty in
            validation.
        phase: The `name` of the running `Phase`. It is None for other entries of the plan, and in
            validation.
        batches: An integer tensor with the number of batches trained on before this one, over all
            epochs and all calls of `fit`.

    Examples:
        A penalty on the slope of a network, which here begins at 1:

        >>> class Flattener(kerasx.Trainer):
        ...     def compute_objectives(self, x, step):
        ...         slope = step.gradient(self.networks["critic"], x + step.normal(1))
        ...         step.log("slope", slope)
        ...         return {"critic": slope**2}
        >>> model = Flattener({"critic": keras.layers.Dense(1, kernel_initializer="ones")})
        >>> model.compile({"critic": keras.optimizers.SGD(0.25)})
        >>> history = model.fit(np.ones((4, 1)), epochs=3, verbose=0)
        >>> [round(slope, 4) for slope in history.history["slope"]]
        [1.0, 0.5, 0.25]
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
        """`phase` is None in evaluation. `skipped` names the logs that another phase records.

        A trial is a symbolic pass that only finds out what is built and logged.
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
        """Tells whether this pass uses a network's objective, so that you can skip the others.

        That saves time on torch and with `run_eagerly`. Compiled steps on TensorFlow and JAX drop
        unused work by themselves.

        Args:
            name: The network's name.

        Returns:
            In training, whether this pass updates the network. In validation, whether the network
                has an optimizer, since its objective is then logged.

        Raises:
            ValueError: If there is no such network.
        """
        return _checks.choice("name", name, self._networks) in self._needed

    def normal(self, shape: Any) -> Tensor:
        """Draws standard normal noise. Each call gives new values.

        They depend on the trainer's `seed`, the batch's number, the entry's place in the plan and
        the example's place in the batch. So they are the same on any backend and any number of
        replicas. Each validation gets the same noise.

        Args:
            shape: A number n, for a result of shape `(batch_size, n)`. Or a whole shape whose first
                axis is the batch and may be None, such as `(None, 7, 7, 1)`.

        Returns:
            A float tensor with one row of noise for each example.

        Raises:
            ValueError: If the first axis of `shape` is neither None nor the size of the batch.
        """
        return self._noise(self._stream.normal, shape)

    def uniform(self, shape: Any) -> Tensor:
        """Draws noise that is uniform between 0 and 1. Each call gives new values.

        They are reproducible in the same way as those of `normal`.

        Args:
            shape: A number n, for a result of shape `(batch_size, n)`. Or a whole shape whose first
                axis is the batch and may be None, such as `(None, 7, 7, 1)`.

        Returns:
            A float tensor with one row of noise for each example.

        Raises:
            ValueError: If the first axis of `shape` is neither None nor the size of the batch.
        """
        return self._noise(self._stream.uniform, shape)

    def gradient(self, function: Callable[[Nested], Tensor], x: Nested) -> Nested:
        """Differentiates the sum of `function(x)` with respect to `x`, as for a gradient penalty.

        An objective may depend on the result. Networks that `function` calls do not update their
        BatchNorm statistics, and their `add_loss` is ignored.

        Args:
            function: Maps a value like `x` to one tensor, such as a critic's scores.
            x: A float tensor, or a list or dict of them.

        Returns:
            The gradient, with the shape and the nesting of `x`.

        Raises:
            ValueError: If `x` is not of a float type, or `function` does not return one tensor.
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
        """Adds a value to the logs. Like a loss, it is averaged over the examples of the epoch.

        Log the same names on every batch of an entry of the plan. If several entries log one name,
        the value comes from the first of them that runs on every batch.

        Args:
            name: The key in the logs. Validation puts `val_` before it.
            value: A number, or a tensor of any shape, whose mean is logged.

        Raises:
            ValueError: If `name` begins with `val_` or was already logged in this pass, or if the
                call is inside the function given to `gradient`.
        """
        self._check_outside_gradient("log")
        if not isinstance(name, str) or not name or name.startswith("val_"):
            _checks.refuse("name", "a string that does not begin with 'val_'", name)
        if name in self._values:
            _checks.refuse("name", "logged only once in a pass", name)
        self._values[name] = ops.stop_gradient(mean_of(f"The logged value {name!r}", value))

    def update_metric(self, metric: keras.Metric, *args: Any, **kwargs: Any) -> None:
        """Updates a Keras metric, whose result then appears in the logs.

        Use it in place of `metric.update_state`, which would count a batch once for each entry of
        the plan. If several entries update one metric, only the first of them that runs on every
        batch takes effect.

        Args:
            metric: A metric that the trainer has made in `__init__`, and holds as an attribute.
            *args: The arguments of `metric.update_state`, such as the labels and the predictions.
            **kwargs: Its keyword arguments, such as `sample_weight`.

        Raises:
            ValueError: If the trainer does not hold `metric`, or if the call is inside the function
                given to `gradient`.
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
