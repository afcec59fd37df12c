"""Runs one network's step for many identical networks, by `vmap` over their stacked variables."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import keras

from kerasx._keras import jax_arrays
from kerasx._util import _variables
from kerasx._util._types import Function, Nested, Tensor, Variables
from kerasx._util._variables import values_of
from kerasx.backends.base import Stacks
from kerasx.backends.jax import looping
from kerasx.backends.jax.compiling import flat, state_variables


def stacked_function(
    model: keras.Model, rows: Function, step: Function, plain: Function
) -> Function:
    """See `Backend.stacked_function`."""
    made: Function | None = None
    order: list[int] = []
    returned = None

    def function(state: Any, data: Any) -> Any:
        nonlocal made, order, returned
        if jax.config.jax_disable_jit:
            return plain(state, data)
        # The variables have been read anew, and freezing may have changed their order.
        if made is not plain and state is not returned:
            variables = flat(state_variables(model))
            if order != (order := list(map(id, variables))):
                with jax_arrays.holding(variables, flat(state)):
                    found = looping.suits(model) and rows()
                made = _function(model, variables, found, step) if found else plain
        if made is None or made is plain:
            return plain(state, data)
        logs, returned = made(state, data)
        return logs, returned

    return function


def _function(
    model: keras.Model, variables: Variables, rows: list[Variables], step: Function
) -> Function:
    """`variables` are those behind Keras's `state`."""
    own = [variable for row in rows for variable in row]
    others = _variables.without(_variables.unique(variables), own)

    def stacked_step(state: Nested, batch: Nested) -> tuple[Nested, Nested]:
        stacks, rest = state

        def each(function: Function, arguments: list[Nested]) -> list[Nested]:
            nonlocal stacks

            def one(values: list[Tensor], index: Tensor) -> tuple[Nested, list[Tensor]]:
                # The others are held too, so that none is left with a tracer of this map.
                with jax_arrays.holding([*others, *rows[0]], [*values_of(others), *values]):
                    return function(jax.tree.map(_picker(index), *arguments)), values_of(rows[0])

            results, stacks = jax.vmap(one)(stacks, jax.numpy.arange(len(rows)))
            return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(rows))]

        @contextlib.contextmanager
        def apart() -> Iterator[None]:
            nonlocal stacks
            with jax_arrays.holding(own, [stack[i] for i in range(len(rows)) for stack in stacks]):
                yield
                stacks = _stacked(list(map(values_of, rows)))

        with jax_arrays.holding(others, rest):
            logs = step(batch, Stacks(rows, each, apart))
            return logs, (stacks, values_of(others))

    run = looping.make_function(model, stacked_step)

    def function(state: Nested, data: Any) -> tuple[Nested, Nested]:
        arrays, structure = jax.tree.flatten(state)
        held = dict(zip(map(id, variables), arrays, strict=True))
        stacks = _stacked([[held[id(v)] for v in row] for row in rows])
        logs, (stacks, rest) = run((stacks, [held[id(v)] for v in others]), data)
        held.update(zip(map(id, others), rest, strict=True))
        for index, row in enumerate(rows):  # One program for all rows would compile for seconds.
            held.update(zip(map(id, row), _row(stacks, index), strict=True))
        return logs, structure.unflatten([held[id(v)] for v in variables])

    return function


def _picker(index: Tensor) -> Function:
    """A function that takes every network's version of a tensor, and returns that at `index`."""

    def pick(*same: Tensor) -> Tensor:
        return same[0] if all(x is same[0] for x in same) else jax.numpy.stack(same)[index]

    return pick


@jax.jit
def _stacked(rows: list[list[Tensor]]) -> list[Tensor]:
    return [jax.numpy.stack(column) for column in zip(*rows, strict=True)]


@jax.jit
def _row(stacks: list[Tensor], index: Tensor) -> list[Tensor]:
    return [stack[index] for stack in stacks]
