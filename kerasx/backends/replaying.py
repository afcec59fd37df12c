"""What a backend offers for undoing a step, and running it again with every value in view."""

from contextlib import nullcontext
from typing import Any

import keras
import numpy as np

from kerasx._util import _variables
from kerasx._util._types import Context, Function, Nested, Tensor, Variables


class Keeper:
    """Copies and screens a fixed list of variables on their devices, fast enough for each step.

    Args:
        variables: Those to copy.
        screened: The float variables that `sums` adds up.
    """

    def __init__(self, variables: Variables, screened: Variables) -> None:
        self._variables, self._screened = variables, screened

    def copy(self) -> list[Nested]:
        """For each variable a tensor that later steps leave alone, or one for each replica."""
        return [keras.ops.copy(variable.value) for variable in self._variables]

    def restore(self, copies: list[Nested]) -> None:
        """Assigns the result of `copy`, which stays valid."""
        _variables.assign(self._variables, copies)

    def sums(self) -> np.ndarray:
        """The sum of each screened variable. If that is finite, so are all its entries."""
        return np.array([_variables.to_numpy(v).sum(dtype="float64") for v in self._screened])


class Replays:
    """The defaults suit one replica in each process, which runs the rows that it reads."""

    keeper = Keeper

    def obstacle(self, model: keras.Model) -> str | None:
        """Why the model's steps cannot be replayed, if they cannot."""
        return None

    def eagerly(self, model: keras.Model) -> Context:
        """A context in which the train function runs uncompiled, with the same random numbers."""
        return nullcontext()

    def parts(self, model: keras.Model, batch: Nested) -> list[Nested]:
        """The rows of each local replica, from a batch that a `Portion` has read."""
        return [batch]

    def joined(self, model: keras.Model, parts: list[Nested]) -> Nested:
        """The batch that gives each local replica its part."""
        return parts[0]

    def rows_in_step(self, read: range, total: int) -> range:
        """The rows of the global batch that a replica's layers get, if it has `read` those."""
        return read

    def replica(self) -> int:
        """Inside a step, the index of this replica among the `parts`."""
        return 0

    def seen(self, x: Any) -> np.ndarray | None:
        """Inside an eager step the value of a dense float tensor, and else None."""
        raise NotImplementedError

    def on_gradient(self, x: Tensor, change: Function) -> Tensor:
        """A tensor equal to `x`, whose gradient passes through `change` on its way back to `x`."""
        raise NotImplementedError
