"""The one place where callbacks reach into the compiled step.

The model keeps its own optimizer throughout, so a checkpoint is a plain Keras file. Only
`model.train_function` is exchanged, for one that runs the callbacks' pieces around each step.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasx._patching import patched, together
from kerasx.backends import backend
from kerasx.backends.base import Function, Piece
from kerasx.control.rates import Rates, Term


class Steering(Piece):
    """All pieces of one fit, as one. A later fit with the same pieces reuses its trace."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = list(pieces)
        self.rates = Rates([piece for piece in pieces if isinstance(piece, Term)])
        self.variables = [variable for piece in pieces for variable in piece.variables]
        self._plain: Function | None = None
        self._steered: Function | None = None

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return together(piece.installed() for piece in (self.rates, *self.pieces))

    def step(self) -> contextlib.AbstractContextManager[None]:
        return together(piece.step() for piece in self.pieces)

    @contextlib.contextmanager
    def attached(
        self, model: keras.Model, running: Callable[[], bool], end: Callable[[], None]
    ) -> Iterator[None]:
        """Steers `model` within the context.

        Args:
            model: A model whose `fit` has made its train function.
            running: Whether that `fit` is still going on.
            end: Leaves this context. Keras has no hook for a `fit` that raised, so it is called
                when a step raises, or else when the model next asks for its train function.
        """
        make = model.make_train_function

        def function(*args: Any) -> Any:
            assert self._steered is not None
            try:
                with self.installed():
                    return self._steered(*args)
            except BaseException as error:
                if not _is_end_of_data(error):
                    end()
                raise

        def steer() -> None:
            if self._plain is not model.train_function:
                self._plain = model.train_function
                self._steered = backend.steered_function(model, self, make)
            model.train_function = function

        def make_train_function(force: bool = False) -> None:
            if not running():
                end()
            make(force=force)
            if running() and model.train_function is not function:
                steer()

        steer()
        try:
            with patched(model, make_train_function=make_train_function):
                yield
        finally:
            if model.train_function is function:
                model.train_function = self._plain


def _is_end_of_data(error: BaseException) -> bool:
    return isinstance(error, StopIteration) or type(error).__name__ == "OutOfRangeError"
