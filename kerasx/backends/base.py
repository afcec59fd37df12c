"""The interface of a backend adapter. Its defaults suit one device and mutable variables."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np

from kerasx._keras import functions
from kerasx._util import _variables
from kerasx._util._constants import LazyArray, ShardedArray
from kerasx._util._types import Context, Data, Function, Nested, Part, State, Tensor, Variables
from kerasx.backends.cluster import Cluster, Workers
from kerasx.backends.portion import Portion
from kerasx.backends.replaying import Replays

# In a dict of inputs, the key of the whole dataset's arrays, from which a step gathers its rows.
WHOLE = "whole_arrays"
# The gap between replicas' seeds: far larger than the gaps that users leave between layers' seeds.
SEED_STRIDE = 1_000_003
# The most bytes of batches that one compiled loop runs over. More would overflow the CPU's cache.
CHUNK_BYTES = 4 * 2**20
NO_GLOBAL_BATCH = (
    "`global_batch` works only in a step that kerasx runs on the replicas: in `fit` or `evaluate` "
    "of a `kerasx.Model`. Make one with `kerasx.Model.adopt(model)`."
)


@runtime_checkable
class Driven(Protocol):
    """A model whose steps kerasx runs: a `kerasx.Model`, or a stock member of an ensemble."""

    # For a trainer or its member, `steps_per_execution` and `jit_compile` as the user gave them.
    _asked: Mapping[str, Any]
    # Whether it was compiled with `jit_compile=True`, which Keras drops on several replicas.
    _asks_for_xla: bool


def asked(model: keras.Model, argument: str) -> Any:
    """What a trainer's `compile` was given as that argument, such as "auto". Otherwise None."""
    return getattr(model, "_asked", {}).get(argument)


class StepHook:
    """Something that a callback adds to the compiled step.

    Attributes:
        variables: What it reads or writes there, beyond the model's and optimizer's own.
        last: Whether it must see the weights after the other hooks have changed them in a step.
        rewinds: Whether `Rollback` restores its variables when it undoes steps.
    """

    variables: Variables = ()
    last, rewinds = False, True

    def __init__(self, variables: Variables = ()) -> None:
        self.variables = variables

    def installed(self) -> Context:
        """A context around each call of the compiled function, in Python."""
        return nullcontext()

    def step(self) -> Context:
        """A context around each `train_step`, inside the compiled function, on each replica."""
        return nullcontext()


@dataclasses.dataclass(eq=False)
class HookedStep:
    """A `train_step` with a hook around it."""

    inner: Function
    hook: StepHook
    __name__ = "hooked_step"

    def __call__(self, data: Nested) -> Any:
        with self.hook.step():
            return self.inner(data)


class Backend:
    """The operations that `keras.ops` lacks."""

    loops = False  # Whether one call of a function can run several steps for less.
    cluster = Cluster()
    replays = Replays()

    # Between steps.

    def scope(self, model: keras.Model) -> Context:
        """The context in which to make variables for `model`."""
        return self.cluster.scope_of(model)

    def outside_step(self) -> Context:
        """The context in which to make variables while a step is being traced."""
        return nullcontext()

    def workers(self, model: keras.Model) -> Workers:
        """The processes that train `model`."""
        return self.cluster.workers(getattr(model, "distribute_strategy", None))

    def check(self, model: keras.Model, optimizers: Sequence[keras.Optimizer]) -> None:
        """Raises unless the model and optimizers can train together where they were made."""

    def builds_before_training(self, model: keras.Model) -> bool:
        """Whether stock `fit` builds the model ahead of the first step."""
        return True

    def in_blocks(
        self,
        batches: keras.utils.PyDataset,
        blocks: Function,
        take: Function,
        size: int,
        even: bool,
    ) -> Data:
        """`batches`, in the form that Keras reads fastest on this backend.

        A backend may fetch them in blocks of several batches. `blocks(start, stop)` returns a row
        of integers for each block of those batches, and `take(*row)` returns that block's arrays.
        `size` is the batch size, and `even` says that only the last batch may be smaller.
        """
        return batches

    def gathers_in_step(self, model: keras.Model, arrays: Nested) -> bool:
        """Whether it pays to hand each step all of `arrays`, for it to pick out its own rows."""
        return False

    def with_whole(self, data: Data, arrays: Nested) -> Data:
        """Adds `arrays` to each batch of `in_blocks`, under `WHOLE`, if `gathers_in_step`."""
        raise NotImplementedError

    # The training loop.

    def open_pass(self, model: keras.Model, iterator: Any, seed: int | None) -> Iterator[Nested]:
        """Begins a pass over the data of Keras's epoch iterator.

        `seed` is for a backend on which Keras would give shuffled arrays the same order each time.
        """
        raise NotImplementedError

    def source_of_steps(self, model: keras.Model, iterator: Any, given: Any) -> Iterator[Nested]:
        """What a `Portion` reads in place of `given`, which an epoch iterator has yielded."""
        return iter(given)

    def reading_in_python(self, model: keras.Model, iterator: Any) -> Context:
        """A context in which a `Portion` can read an epoch iterator's data, and no graph does."""
        return nullcontext()

    def portion(
        self, iterator: Iterator[Nested], count: int, steps: int, is_paced: bool = False
    ) -> Portion:
        """The `Portion` for the backend's `trainer`."""
        return Portion(iterator, count, steps, is_paced)

    def trainer(self, model: keras.Model) -> Function:
        """A function that runs the model's train function on a `Portion`, and returns the logs.

        It sets `taken` in the portion, and leaves the new values in the variables.
        """
        raise NotImplementedError

    def keeping_state(self, model: keras.Model, kind: str) -> Context:
        """A context for Keras's "test" or "predict" loop, which no error leaves without weights."""
        return nullcontext()

    def trace_on(self, model: keras.Model, batch: Nested) -> None:
        """Traces the train function on a skipped batch, if the first one decides its rounding."""

    def reads_ahead(self) -> bool:
        """Whether batches are prefetched beyond the one that is being trained on."""
        return False

    def distributes_data(self, model: keras.Model) -> bool:
        """Whether the batches of a pass come split between the replicas of a strategy."""
        return False

    def local_parts(self, model: keras.Model, batch: Nested) -> Sequence[Nested] | None:
        """The part of each replica in this process, if the batch comes split between replicas."""
        return None

    def iterator_state(self, iterator: Any) -> list[np.ndarray] | None:
        """The state of a `tf.data` iterator, or None if it cannot be saved."""
        return None

    def set_iterator_state(self, iterator: Any, state: list[np.ndarray]) -> None:
        """Restores the result of `iterator_state`."""
        raise NotImplementedError

    # State that Keras does not know of.

    def copy(self, value: Tensor) -> LazyArray:
        """A snapshot of an array, tensor or variable, in the host's memory unless it is sharded."""
        if _variables.is_sharded(value):  # It stays on the devices.
            return ShardedArray(keras.ops.copy(keras.ops.convert_to_tensor(value)))
        array = _variables.to_numpy(value)
        if array.dtype.hasobject:  # The text that a string variable holds.
            return LazyArray.of(array.astype(bytes))
        return LazyArray.of(array if array.flags.owndata and array is not value else array.copy())

    def checksum(self, variable: keras.Variable) -> int:
        """A checksum that is the same however the variable is sharded. All workers must call it."""
        return _variables.checksum([variable])

    def shards(self) -> ModuleType:
        """The module that saves and reads arrays which are spread over processes."""
        raise ImportError(
            "This checkpoint has sharded weights, which only the JAX backend can read."
        )

    def running_sums(self, model: keras.Model) -> Part:
        """The variables of the model's metrics. All workers must get or set them together."""
        return Part(
            lambda: [_variables.to_numpy(v)[None].copy() for v in model.metrics_variables],
            lambda state: _variables.assign(model.metrics_variables, (x.sum(0) for x in state)),
        )

    def metric_total(self, variable: keras.Variable) -> np.ndarray:
        """The sum of every replica's copy of a metric's variable. All workers must call it."""
        return _variables.to_numpy(variable)

    def get_random(self) -> State:
        """The state of the framework's global generators."""
        return {}

    def set_random(self, state: State) -> None:
        """Restores those of the global generators that `state` holds."""

    def state_of(self, value: object) -> Part | None:
        """The state of `value`, if it is one of the framework's random generators or optimizers."""
        return None

    def buffers(self, value: object) -> dict[str, Part]:
        """The arrays of `value` by name, if it is a variable or module of the framework."""
        return {}

    def noticing_lost_randomness(self, model: keras.Model, notice: Function) -> Context:
        """A context that calls `notice(names)` for random operations that cannot be saved."""
        return nullcontext()

    # Making the compiled function.

    def hooked_function(
        self, model: keras.Model, hook: StepHook, make: Function, has_short_calls: bool
    ) -> Function:
        """The function that `make()` builds, with `hook.step()` around each step.

        `has_short_calls` says that many calls will run fewer steps than `steps_per_execution`.
        """
        return functions.made_from(model, make, HookedStep(model.train_step, hook))

    def looped(self, model: keras.Model, function: Function, kind: str) -> Function:
        """A function that `takes_any_count` in place of Keras's "train" or "test" `function`.

        It gives the same bits. Where there is no such function, the result is `function`.
        """
        return function

    def make_function(self, model: keras.Model, kind: str) -> Function:
        """The "train" or "test" function of `model`, right on any number of replicas."""
        return functions.made_by_keras(model, getattr(model, f"{kind}_step"), kind)

    def run_step(self, model: keras.Model, step: Function, args: Sequence[Any]) -> Nested:
        """Runs `step(data)`, which assigns to variables, as `train_step(*args)` or `test_step`."""
        return step(*args)

    # Inside the step.

    def global_seeds(self) -> Variables:
        """The state behind the random operations of Keras that are given no seed."""
        return ()

    def eager_state(self, model: keras.Model) -> list[Part]:
        """The state outside Keras variables that a call of the model may change."""
        return []

    def accept_as_tensor(self, cls: type[keras.Variable]) -> None:
        """Lets variables of a class stand where the backend's functions expect a number."""

    def gradients(
        self, model: keras.Model, forward: Function, groups: Sequence[Variables]
    ) -> tuple[list[list[Tensor]], Nested]:
        """Runs `forward() -> (losses, extra)`, and differentiates each loss by its group.

        A group that its loss does not reach has only None. Backends differ on single variables.
        """
        raise NotImplementedError(f"kerasx cannot train on the {keras.backend.backend()} backend.")

    def forward_pass(self, model: keras.Model) -> Context:
        """A context around a model's call and its loss, in which these act as in Keras's step."""
        return nullcontext()

    def input_gradient(self, function: Function, x: Nested) -> Nested:
        """The gradient of `sum(function(x))` by `x`, nested like it and itself differentiable."""
        raise NotImplementedError(f"kerasx cannot train on the {keras.backend.backend()} backend.")

    def apply(
        self, optimizer: keras.Optimizer, grads: Sequence[Tensor], variables: Variables
    ) -> None:
        """Runs `optimizer.apply` in the way that a step on this backend requires."""
        optimizer.apply(grads, variables)

    def apply_outside_step(
        self, model: keras.Model, optimizer: keras.Optimizer, grads: Nested, variables: Variables
    ) -> None:
        """Makes one update, by gradients that are the same on all replicas and already summed."""
        scaled = [optimizer.scale_loss(keras.ops.convert_to_tensor(grad)) for grad in grads]
        self.apply(optimizer, scaled, variables)

    def branch(
        self, model: keras.Model, condition: Tensor, then: Function, otherwise: Function
    ) -> None:
        """Runs one of two functions for its effect on variables, the same on all replicas."""
        (then if condition else otherwise)()

    def run_if(self, condition: Tensor, action: Function, variables: Variables) -> None:
        """Runs `action`, which may assign only to `variables`, if `condition` holds.

        The condition must be the same on all replicas.
        """
        if condition:
            action()

    def without_summing(self, optimizer: keras.Optimizer) -> Context:
        """A context in which the optimizer does not sum its gradients over the replicas."""
        return nullcontext()

    def pooled(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """The global batch's gradients, from the dense ones that a replica has computed."""
        return grads

    def dense(self, x: Tensor, dtype: str) -> Tensor:
        """A variable, a tensor or a sparse gradient as a plain tensor. It may share its memory."""
        return keras.ops.cast(keras.ops.convert_to_tensor(x, sparse=False), dtype)

    def update_rows(self, grad: Tensor, variables: Variables, compute: Function) -> None:
        """Assigns `compute(rows of grad, *rows of variables)` to those rows of `variables`.

        A backend may skip the rows whose gradient is zero.
        """
        _variables.assign(variables, compute(grad, *variables))

    def through_branches(self, variables: Variables) -> Context:
        """A context in which the functions of `branch` may also assign to a hook's `variables`."""
        return nullcontext()

    def is_carried(self, variable: keras.Variable) -> bool:
        """Whether the step may assign to a hook's variable. JAX needs `through_branches`."""
        return True

    def whole_gradients(self, model: keras.Model, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """The global batch's gradients, for logging, from those given to `optimizer.apply`."""
        return grads

    def entries(self, grad: Tensor) -> Tensor:
        """A dense tensor with the entries of a gradient, less the zeros that a sparse one omits."""
        return grad

    def assign_if(self, condition: Tensor, variables: Variables, compute: Function) -> None:
        """Gives `variables` the values of `compute()`, which runs only if `condition` holds."""
        if condition:
            _variables.assign(variables, compute())

    def read(self, variable: keras.Variable) -> Tensor:
        """The variable's value now, which later assignments leave alone."""
        return keras.ops.convert_to_tensor(variable.value)

    def read_count(self, counter: keras.Variable) -> Tensor | float:
        """A scalar variable's value, to make a condition of with Python's operators.

        Where steps run eagerly it is a Python number, so that the condition costs no wait for the
        device. The device is asked only after a change that `note_count` was not told of.
        """
        return self.read(counter)

    def note_count(self, counter: keras.Variable, count: float) -> None:
        """Sets what `read_count` gives until the counter changes. Call it after assigning."""

    def add_one(self, counter: keras.Variable) -> None:
        """Adds 1 to a counter, and keeps `read_count` informed."""
        counter.assign_add(1)

    def factorize(self, function: Function, matrix: Tensor) -> Tensor:
        """`function(matrix)`, on the CPU if the device has no kernel for it."""
        return function(matrix)

    def move_toward(self, variables: Variables, targets: Variables, fraction: Tensor) -> None:
        """Moves each variable by `fraction` of the way to its target."""
        for variable, target in zip(variables, targets, strict=True):
            gap = keras.ops.cast(target, variable.dtype) - variable.value
            variable.assign_add(gap * keras.ops.cast(fraction, variable.dtype))

    def batch_offset(self) -> Tensor:
        """The place of this replica's first example in the global batch."""
        return 0

    def summed(self, value: Tensor) -> Tensor:
        """The sum of every replica's `value`."""
        return value

    def batch_share(self) -> Tensor | None:
        """This replica's fraction of the global batch, or None if the step sees all of it."""
        return None

    def global_batch(self, x: Tensor) -> Tensor:
        """See `kerasx.distribute.global_batch`."""
        return x

    def compiles_passes(self) -> bool:
        """Whether XLA compiles each pass that is given to `compiled`, and not the whole step."""
        return False

    def compiled(self, forward_and_back: Function) -> Nested:
        """The result of `forward_and_back()`, which must not apply an optimizer.

        If `compiles_passes`, it is compiled with XLA where that is possible.
        """
        return forward_and_back()
