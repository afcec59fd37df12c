"""The README's script at other sizes, and the same `fit` without kerasx."""

import tempfile
from typing import Any

import keras

import kerasx
from benchmarks import networks
from benchmarks.race import Clock
from benchmarks.with_keras import cross_entropy, fit
from kerasx import callbacks, schedules


def controlled(
    clock: Clock,
    network: Any,
    batch: int,
    steps: int,
    *,
    every_steps: int | None = None,
    arrays: bool = False,
) -> None:
    """A schedule, a plateau, an average and `Resume`, with `compile` at its defaults."""
    data, held_out = networks.split_examples(network, batch * steps)
    clock.start(steps)
    model = networks.build(network)
    model.compile(keras.optimizers.AdamW(schedules.WarmupDecay(networks.RATE)), cross_entropy())
    given = (*data, batch) if arrays else (kerasx.data.batches(data, batch),)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        listed = pieces(folder, every_steps)
        fit(clock, model, *given, listed=listed, **_validation(held_out, batch))


def pieces(folder: str, every_steps: int | None) -> list[keras.callbacks.Callback]:
    return [
        callbacks.ReduceLROnPlateau(patience=2),
        callbacks.PolyakAveraging(),
        callbacks.Resume(folder, every_steps=every_steps),
    ]


def bare(clock: Clock, network: Any, batch: int, steps: int, **settings: Any) -> None:
    """Stock Keras at a constant learning rate, with no average and no checkpoints."""
    data, held_out = networks.split_examples(network, batch * steps)
    clock.start(steps)
    model = networks.build(network)
    model.compile(keras.optimizers.AdamW(networks.RATE), cross_entropy(), **settings)
    fit(clock, model, *data, batch, **_validation(held_out, batch))


def _validation(data: Any, batch: int) -> dict[str, Any]:
    return {"validation_data": data, "validation_batch_size": batch}
