"""Runs many steps in one JAX call, on one device.

Keras's own loop is a different program from its single step, compiles a second time for an epoch's
last batches, and may round differently. This one takes any number of batches, so the weights do
not depend on how the steps are divided between calls.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import keras

from kerasx._keras import iterators, jax_arrays, models
from kerasx._util._types import Function, Nested, Tensor
from kerasx.backends import portion
from kerasx.backends.base import Driven


class Portion(portion.Portion):
    """It is also the iterator that Keras's train function takes."""

    _placed: Iterator[Nested] | None = None

    def __iter__(self) -> "Portion":
        return self

    def __next__(self) -> Nested:
        self._placed = self._placed or iterators.on_jax_devices(self.batches, self.full_count)
        return next(self._placed)


def suits(model: keras.Model) -> bool:
    """Whether the model leaves its steps per call to kerasx, and they can be looped."""
    return bool(
        model.jit_compile
        and models.is_dense(model, keras.layers.Dropout)  # Convolutions took 3 to 6 times as long.
        and not model.run_eagerly
        and isinstance(model, Driven)
        and model._most_steps
        and keras.distribution.distribution() is None
        and not jax_arrays.is_nnx_enabled()
    )


def make_function(model: keras.Model, step: Function) -> Function:
    """A train or test function, from `step(state, batch) -> (logs, state)`."""
    once = jax.jit(lambda state, batch: step(state, batch))  # So that it is traced only once.

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state: Nested, chunk: Nested, count: Tensor) -> tuple[Nested, Nested]:
        def body(index: Tensor, carried: tuple[Nested, Nested]) -> Any:
            batch = jax.tree.map(lambda stacked: stacked[index], chunk)
            # Else XLA would merge the slicing with the step, differently for each chunk's length.
            return once(carried[1], jax.lax.optimization_barrier(batch))

        logs = jax.eval_shape(body, 0, (None, state))[0]
        no_logs = jax.tree.map(jax.numpy.zeros_like, logs)
        return jax.lax.fori_loop(0, count, body, (no_logs, state))

    def function(state: Nested, data: Any) -> tuple[Nested, Nested]:
        steps = 1 if iterators.is_one_batch(data) else model.steps_per_execution
        for chunk, count in _chunks(data, steps):
            logs, state = run(state, chunk, count)
        return logs, state

    return function


def _chunks(data: Any, steps: int) -> list[tuple[Nested, int]]:
    """The batches of one call, as stacks padded to `steps`, each with its count of real ones."""
    if isinstance(data, Portion) and steps > 1 and iterators.can_stack():
        return [  # Stacked on the host, they are sent in one piece.
            (next(iterators.on_jax_devices(_filled(same, steps), steps)), len(same))
            for same in _runs(data.batches)
        ]
    batches = [first := next(data)]
    if steps > 1 and not iterators.can_stack():
        batches += itertools.islice(data, steps - 1)
    elif steps > 1 and iterators.is_list_of_batches(first):
        batches = first
    elif steps > 1:
        count = len(jax.tree.leaves(first)[0])
        return [(first if count == steps else _padded(first, steps), count)]
    return [(_stacked(_filled(same, steps)), len(same)) for same in _runs(batches)]


def _runs(batches: list[Nested]) -> list[list[Nested]]:
    return [list(same) for _, same in itertools.groupby(batches, _shapes)]


def _filled(batches: list[Nested], steps: int) -> list[Nested]:
    return batches + batches[-1:] * (steps - len(batches))


def _shapes(batch: Nested) -> list[Any]:
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(batch)]


@jax.jit
def _stacked(batches: list[Nested]) -> Nested:
    return jax.tree.map(lambda *same: jax.numpy.stack(same), *batches)


def _padded(chunk: Nested, steps: int) -> Nested:
    return jax.tree.map(lambda x: jax.numpy.resize(x, (steps, *x.shape[1:])), chunk)
