"""XLA on each of several replicas.

Replicas cannot synchronize inside an XLA program, so the step as a whole is not compiled. Each
forward and backward pass is, and the gradients are summed and applied outside it.
"""

import contextvars
import warnings
from typing import Any, NoReturn

import keras
import tensorflow as tf

from kerasx._keras import models
from kerasx._util._patching import patched, setting
from kerasx._util._types import Function, Nested, Tensor
from kerasx.backends.tensorflow.compiling import flat_logs

_NOT_COMPILED = (
    "`jit_compile=True` has no effect on the {} of '{}' on several replicas, since {}. It runs "
    "without XLA."
)
_MEETS = (
    "they exchange values in the middle of it, as for a masked loss, a synchronized "
    "BatchNormalization or `global_batch`"
)
_OWN_STEP = "kerasx cannot tell the passes of its own `train_step` from the update"


# While a replica traces a step that asks for XLA: for each pass so far, whether it was compiled.
_passes = contextvars.ContextVar[list[bool] | None]("passes", default=None)


def is_on() -> bool:
    """See `Backend.compiles_passes`."""
    return _passes.get() is not None


def run_step(model: keras.Model, step: Function, data: Nested, training: bool) -> dict[str, Tensor]:
    """The logs of `step(data)` on this replica."""
    is_whole = isinstance(model.distribute_strategy, tf.distribute.TPUStrategy)
    asks = model._asks_for_xla and all(x.supports_jit for x in models.all_layers(model))
    if is_whole or not asks or tf.executing_eagerly():
        return flat_logs(step(data))
    with setting(_passes, passes := list[bool]()):
        logs = flat_logs(step(data)) if training else compiled(lambda: flat_logs(step(data)))
    if not (passes and all(passes)):
        what, why = "training" if training else "evaluation", _MEETS if passes else _OWN_STEP
        warnings.warn(_NOT_COMPILED.format(what, model.name, why), stacklevel=2)
    return logs


def compiled(forward_and_back: Function) -> Nested:
    """See `Backend.compiled`. A pass in which replicas exchange values runs without XLA."""
    if (passes := _passes.get()) is None:
        return forward_and_back()
    meetings = []

    def meet(*_: Any, **__: Any) -> NoReturn:
        meetings.append(True)  # Keras turns an error inside a layer into another.
        raise RuntimeError(_MEETS)

    context = tf.distribute.get_replica_context()
    try:
        with (
            patched(context, merge_call=meet, all_reduce=meet, all_gather=meet),
            setting(_passes, None),
        ):
            result = tf.function(forward_and_back, jit_compile=True, autograph=False)()
    except Exception:
        if not meetings:
            raise
    passes.append(not meetings)
    return forward_and_back() if meetings else result
