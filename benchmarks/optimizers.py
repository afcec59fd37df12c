"""What a step of each optimizer costs."""

from functools import partial
from typing import Any

import keras
import numpy as np

import kerasx
from benchmarks import with_keras
from benchmarks.race import Clock, Contender

FIRST_ORDER = ("RAdam", "AdaBelief", "Yogi", "NovoGrad", "LARS", "LazyAdam(tables=[])", "Prodigy")
TREATMENTS = ("AdaptiveClipping", "PercentileClipping", "SkipNonFinite", "Cautious")


def works(classifier: Any, scale: float) -> dict[str, dict[str, Contender]]:
    """`classifier` is a contender that takes an `optimizer` as flags spell it."""

    def each(*texts: str, **settings: Any) -> dict[str, Contender]:
        return {text: partial(classifier, optimizer=text, **settings) for text in texts}

    found = {}
    for suffix, settings in (("", {}), ("_tuned", with_keras.TUNED)):
        table = partial(embedding, rows=round(10**6 * min(scale, 1)), **settings)
        found |= {
            f"optimizers{suffix}": each("Adam", *FIRST_ORDER, "SOAP", **settings),
            f"treatments{suffix}": each("Adam", *(f"{t}(Adam)" for t in TREATMENTS), **settings),
            f"sam{suffix}": each("SGD(momentum=0.9)", "SAM(SGD(momentum=0.9))", **settings),
            f"lazy_adam{suffix}": {
                text: partial(table, optimizer=text) for text in ("LazyAdam", "Adam")
            },
        }
    return found


def embedding(clock: Clock, rows: int, optimizer: str, **settings: Any) -> None:
    """A table of width 32, of which a batch uses 128 x 8 rows."""
    ids = np.random.default_rng(0).integers(rows, size=(128 * 50, 8), dtype="int32")
    clock.start(50)
    layers = [keras.layers.Embedding(rows, 32), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((8,), dtype="int32"), *layers])
    model.compile(kerasx.flags.parse_optimizer(optimizer)(), "mse", **settings)
    with_keras.fit(clock, model, ids, np.ones(len(ids), "float32"), 128)
