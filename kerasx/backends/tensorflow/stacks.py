"""Runs one network's step for many identical networks, in an XLA loop over their stacked variables.

TensorFlow cannot vectorize assignments. So the first network's variables take each row in turn.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from kerasx._util._types import Function, Nested, Tensor, Variables
from kerasx.backends.base import Stacks
from kerasx.backends.tensorflow import compiling


def make_function(model: keras.Model, rows: list[Variables], step: Function) -> Function:
    """See `Backend.stacked_function`."""
    columns = [[variable.value for variable in column] for column in zip(*rows, strict=True)]
    stacks = [tf.Variable(tf.zeros([len(rows), *c[0].shape], c[0].dtype)) for c in columns]

    def stack() -> None:
        for stacked, column in zip(stacks, columns, strict=True):
            _assign(stacked, tf.stack([_read(variable) for variable in column]))

    def unstack() -> None:
        for stacked, column in zip(stacks, columns, strict=True):
            for variable, value in zip(column, tf.unstack(stacked), strict=True):
                _assign(variable, value)

    def each(function: Function, arguments: list[Nested]) -> list[Nested]:
        leaves = list(zip(*map(tf.nest.flatten, arguments), strict=True))
        joined = [None if all(x is same[0] for x in same) else tf.stack(same) for same in leaves]
        dtypes = []  # The results' dtype is unknown until they are traced.

        def one(index: Tensor) -> Nested:
            for stacked, column in zip(stacks, columns, strict=True):
                column[0].assign(stacked[index])
            pairs = zip(leaves, joined, strict=True)
            own = [same[0] if whole is None else whole[index] for same, whole in pairs]
            result = function(tf.nest.pack_sequence_as(arguments[0], own))
            for stacked, column in zip(stacks, columns, strict=True):
                stacked.scatter_nd_update([[index]], column[0][None])
            dtypes.append(result.dtype)
            return tf.cast(result, tf.float64)

        results = tf.map_fn(
            one, tf.range(len(rows)), fn_output_signature=tf.float64, parallel_iterations=1
        )
        return [tf.cast(result, dtypes[0]) for result in tf.unstack(results, len(rows))]

    @contextlib.contextmanager
    def apart() -> Iterator[None]:
        unstack()
        yield
        stack()

    run = compiling.on_one_device(model, lambda data: step(data, Stacks(rows, each, apart)))
    before, after = (
        tf.function(f, autograph=False).get_concrete_function() for f in (stack, unstack)
    )

    def function(data: Any) -> Nested:
        before()
        try:
            return run(data)
        finally:
            after()

    return function


# There are thousands of these, and the methods of a variable take three times as long to trace.
def _read(variable: tf.Variable) -> Tensor:
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _assign(variable: tf.Variable, value: Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
