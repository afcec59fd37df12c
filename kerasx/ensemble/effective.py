"""A layer's weights as it computes with them: a LoRA adapter is part of its kernel."""

import dataclasses
import math

import keras
import numpy as np

from kerasx._keras import models
from kerasx._util import _variables

_BLOCK = 2**16


@dataclasses.dataclass
class Weight:
    """A variable of `layer`, plus the scaled product of its two LoRA `factors` if it has any."""

    layer: keras.Layer
    variable: keras.Variable
    factors: list[keras.Variable]

    @property
    def is_statistic(self) -> bool:
        """Whether it is measured from data, and not learned."""
        return self.variable.name.startswith("moving_") or hasattr(self.layer, "adapt")

    def blocks(self) -> list[slice]:
        """Ranges of rows that take little memory."""
        rows, *rest = tuple(self.variable.shape) or (1,)
        step = max(_BLOCK // max(math.prod(rest), 1), 1)
        return [slice(start, start + step) for start in range(0, rows, step)]

    def read(self, rows: slice) -> np.ndarray:
        value = _rows(self.variable, rows)
        if self.factors:
            a, b = _rows(self.factors[0], rows), _rows(self.factors[1], slice(None))
            rank = self.layer.lora_rank
            value += getattr(self.layer, "lora_alpha", rank) / rank * (a @ b)
        return value

    def write(self, value: np.ndarray) -> None:
        """The adapter is left to add nothing, as after loading a model."""
        self.variable.assign(value.reshape(tuple(self.variable.shape)))
        _variables.zero(self.factors[1:])


def own_weights(layer: keras.Layer) -> list[Weight]:
    own = models.own_weights(layer)
    named = {v.name: v for v in own} if getattr(layer, "lora_enabled", False) else {}
    found = [
        Weight(layer, v, [named[n] for ab in "ab" if (n := f"lora_{v.name}_{ab}") in named])
        for v in own
    ]
    factors = {id(factor) for weight in found for factor in weight.factors}
    return [weight for weight in found if id(weight.variable) not in factors]


def weights(model: keras.Layer) -> list[Weight]:
    return [weight for layer in models.all_layers(model) for weight in own_weights(layer)]


def shapes(model: keras.Layer) -> list[tuple[int, ...]]:
    return [tuple(weight.variable.shape) for weight in weights(model)]


def _rows(variable: keras.Variable, rows: slice) -> np.ndarray:
    part = variable.value[rows] if len(variable.shape) else variable
    return np.array(_variables.to_numpy(part), "float64", ndmin=1)
