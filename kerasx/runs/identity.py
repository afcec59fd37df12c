"""Whether a saved run has the weights of the one that is about to be resumed."""

import collections
import itertools
import re

import keras

from kerasx._keras import models
from kerasx._util import _variables
from kerasx._util._types import Data, Variables

Identity = dict[str, list[str]]
ORDER = "order of layers"
_NUMBERED = re.compile(r"(.*?)(?:_(\d{1,9}))?", re.DOTALL)


def identity(model: keras.Model, data: Data) -> Identity:
    """What must be the same for a saved state to fit. It leaves out names that Keras numbers."""
    # With other folds, restored members would be validated on what they have trained on.
    folds = getattr(data, "folds_left_out", None)
    found = {"choice of folds": folds} if folds else {}
    return found | {ORDER: order(model), "model": of_model(model)}


def order(model: keras.Model) -> list[str]:
    """The layers with weights in each functional model, which Keras lists by their depth.

    A layer is told by its name. The number at the end of that only ranks it among its like.
    """
    graphs = [x for x in models.all_layers(model) if isinstance(x, models.Functional)]
    found = []
    for index, graph in enumerate(graphs):
        names = [_NUMBERED.fullmatch(layer.name) for layer in graph.layers if layer.weights]
        pairs = [(match[1], int(match[2] or 0)) for match in names if match]
        ranks, seen = {}, collections.Counter[str]()
        for stem, number in sorted(pairs):
            ranks[stem, number], seen[stem] = seen[stem], seen[stem] + 1
        found += [
            f"{index} {stem}{f'_{ranks[stem, n]}' * bool(ranks[stem, n])}" for stem, n in pairs
        ]
    return found


def swapped(saved: Identity, now: list[str]) -> str | None:
    """The first two layers that have changed places. Renamed ones are taken to have kept theirs."""
    theirs = saved.get(ORDER, [])
    pairs = zip(theirs, now, strict=True) if sorted(theirs) == sorted(now) else ()
    for before, after in (pair for pair in pairs if pair[0] != pair[1]):
        return (
            f"{ORDER}: it has '{before.partition(' ')[2]}' where this one has "
            f"'{after.partition(' ')[2]}', so their weights would change places. Keras lists "
            "parallel layers by their distance from the output, so keep that as it was"
        )
    return None


def of_model(model: keras.Model, absent: Variables = ()) -> list[str]:
    return [f"{type(layer).__name__} {_describe(w)}" for layer, w in _weights(model, absent)]


def difference(saved: Identity, now: Identity, model: keras.Model, tied: bool) -> str | None:
    """How two identities differ, if they do.

    Args:
        saved: The folder's.
        now: The run's.
        model: The model that `now` is of.
        tied: Whether `saved` may list a weight once more for a model that shares it with a layer.
    """
    if found := swapped(saved, now.get(ORDER, [])):
        return found
    for part, ours in (item for item in now.items() if item[0] != ORDER):
        theirs = saved.get(part, [])
        remaining = iter(theirs)
        if theirs == ours or (part == "model" and tied and all(x in remaining for x in ours)):
            continue
        pairs = enumerate(itertools.zip_longest(theirs, ours, fillvalue="nothing"))
        index, (before, after) = next(item for item in pairs if item[1][0] != item[1][1])
        paths = [f" ('{weight.path}')" for _, weight in _weights(model) if part == "model"]
        return f"{part}: it has {before} where this one has {after}{''.join(paths[index:][:1])}"
    return None


def _weights(
    model: keras.Model, absent: Variables = ()
) -> list[tuple[keras.Layer, keras.Variable]]:
    return [
        (layer, weight)
        for layer in models.all_layers(model)
        for weight in _variables.without(models.own_weights(layer), absent)
    ]


def _describe(variable: keras.Variable) -> str:
    kind = "integer" if "int" in variable.dtype else variable.dtype
    return f"{kind} weight of shape {tuple(variable.shape)}"
