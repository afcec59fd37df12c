"""Watches the calls of a trainer's layers in one forward pass.

The user calls the networks directly, by any reference and through any view of their layers. So each
layer's `call` and `add_loss` are wrapped: to discard changes to the weights of a resting network
(one that this pass does not update), and to collect the added losses.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import keras
from keras import ops

from kerasx._keras import models
from kerasx._util import _variables
from kerasx._util._patching import PerThread, patched, setting, shared, together, wrapped
from kerasx._util._types import Context, Function, Nested, Tensor
from kerasx.backends import backend
from kerasx.training.networks import Networks

# Each replica has a thread, and so a pass, of its own.
_current = PerThread["Calls | None"](None)


class Calls:
    """What the layers do in one pass.

    Attributes:
        added: Each loss that was added, with the layer that added it.
        unstated: The layers that the pass itself called, and gave no `training`.
    """

    def __init__(
        self, trainer: keras.Model, networks: Networks, learning: Collection[str], widens: bool
    ) -> None:
        """With `widens`, half-precision outputs reach the user's code as float32."""
        self._trainer, self._widens, self._training = trainer, widens, bool(learning)
        self._in_networks = set(map(id, networks.layers(*networks)))
        self._resting = self._in_networks - set(map(id, networks.layers(*learning)))
        self._depth, self._share = 0, 1.0
        self._is_held = self.is_aside = False
        self.added: list[tuple[keras.Layer, Tensor]] = []
        self.unstated: list[keras.Layer] = []

    @property
    def is_in_layer(self) -> bool:
        return self._depth > 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            shared((Calls, id(trainer)), lambda: together(_reporting(trainer))),
            setting(_current, self),
        ):
            yield

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A context in which no call moves statistics or adds a loss."""
        with patched(self, is_aside=True):
            yield

    @contextlib.contextmanager
    def averaging(self, calls: int) -> Iterator[None]:
        """A context in which added losses are divided by `calls`, to give their mean."""
        with patched(self, _share=1 / calls):
            yield

    def call(self, layer: keras.Layer, call: Function, args: Any, kwargs: Any) -> Nested:
        is_outermost = not self._depth
        if is_outermost and kwargs.get("training") is None:
            self.unstated.append(layer)
        self._depth += 1
        try:
            still = self._in_networks if self.is_aside else self._resting
            if id(layer) in still and not self._is_held:
                with patched(self, _is_held=True), self._held_still(layer):
                    outputs = call(*args, **kwargs)
            else:
                outputs = call(*args, **kwargs)
        finally:
            self._depth -= 1
        widens = is_outermost and self._widens
        return keras.tree.map_structure(_widened, outputs) if widens else outputs

    def add_loss(self, layer: keras.Layer, loss: Nested) -> None:
        for value in () if self.is_aside else keras.tree.flatten(loss):
            self.added.append((layer, self._share * ops.sum(ops.cast(value, wide_dtype()))))

    @contextlib.contextmanager
    def _held_still(self, layer: keras.Layer) -> Iterator[None]:
        """Discards what calling `layer` does to its weights. Its random state advances."""
        buffers = [
            (part, part.get_state())
            for inner in (models.all_layers(layer) if keras.backend.backend() == "torch" else ())
            if isinstance(inner, keras.layers.TorchModuleWrapper)
            for part in backend.buffers(inner).values()
        ]
        scope = _Noting()
        with scope:
            yield
        for part, state in buffers:
            part.set_state(state)
        if scope.assigned:
            fixed = [*layer.weights, *(layer.metrics_variables if self._training else ())]
            for variable in _variables.without(_variables.unique(scope.assigned), fixed):
                # On JAX, what depends on an input must not leave the function of a gradient.
                if not (self.is_aside and _variables.is_float(variable)):
                    variable.assign(scope.get_current_value(variable))


class _Noting(keras.StatelessScope):
    def __init__(self) -> None:
        super().__init__(initialize_variables=False)
        self.assigned: list[keras.Variable] = []

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        self.assigned.append(update[0])
        super().add_update(update)


def wide_dtype() -> str:
    """The type in which losses are computed."""
    return keras.backend.result_type(keras.config.floatx(), "float32")


def _widened(x: Any) -> Any:
    if ops.is_tensor(x) and keras.backend.standardize_dtype(x.dtype) in ("float16", "bfloat16"):
        return models.with_mask(ops.cast(x, "float32"), models.mask_of(x))
    return x


def _reporting(trainer: keras.Model) -> Iterator[Context]:
    for layer in models.all_layers(trainer):
        arounds = {"add_loss": functools.partial(_report_loss, layer, layer is not trainer)}
        if layer is not trainer:
            arounds["call"] = functools.partial(_report_call, layer)
        yield wrapped(layer, **arounds)


def _report_call(layer: keras.Layer, call: Function, /, *args: Any, **kwargs: Any) -> Nested:
    if (calls := _current.get()) is None:
        return call(*args, **kwargs)
    return calls.call(layer, call, args, kwargs)


def _report_loss(layer: keras.Layer, is_kept: bool, add_loss: Function, loss: Nested) -> None:
    if is_kept:  # Nothing would clear the trainer's own list of losses.
        add_loss(loss)
    if (calls := _current.get()) is not None:
        calls.add_loss(layer, loss)
