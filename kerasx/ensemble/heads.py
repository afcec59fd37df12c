"""A model's outputs, or heads: their names, and what their numbers mean."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kerasx._keras import models
from kerasx._util import _checks
from kerasx._util._types import Nested, Tensor
from kerasx.ensemble.members import label

KINDS = ("classes", "labels", "values")
# The smallest distances from 0 and from 1 that float32 resolves.
_NEAR_0, _NEAR_1 = 1e-37, 1e-7
_OF_ACTIVATION = {"softmax": "classes", "sigmoid": "labels"}
# Stock losses by the names of their classes and functions, in lower case and without underscores.
_OF_LOSS = {
    name: kind
    for kind, names in {
        "classes": "categoricalcrossentropy sparsecategoricalcrossentropy categoricalhinge ctc "
        "categoricalfocalcrossentropy categoricalgeneralizedcrossentropy kldivergence",
        "labels": "binarycrossentropy binaryfocalcrossentropy hinge squaredhinge",
        "values": "meansquarederror meanabsoluteerror meanabsolutepercentageerror huber logcosh "
        "meansquaredlogarithmicerror poisson cosinesimilarity circle",
    }.items()
    for name in names.split()
}


@dataclasses.dataclass(frozen=True)
class Head:
    """One output of the members.

    Attributes:
        name: Its key, or else the name of its layer, or else its number.
        kind: "classes" of which one is true, independent "labels", or "values". None if unknown.
        normalized: Whether it holds probabilities, and not logits.
        axis: The axis of the classes.
        ignored: The class that the loss leaves out.
        has_loss: Whether it has been compiled with a loss.
    """

    name: str
    kind: str | None
    normalized: bool
    axis: int = -1
    ignored: int | None = None
    has_loss: bool = False

    def guessed(self, shape: Sequence[int | None]) -> "Head":
        """This head with a kind. Without a loss to tell it, several units are taken for classes."""
        if self.kind is not None:
            return self
        if len(shape) < 2 or shape[-1] == 1:
            return dataclasses.replace(self, kind="labels")
        if self.has_loss:
            raise ValueError(
                f"The loss of output {self.name!r} does not tell what its numbers mean. Pass "
                "`head_kinds='classes'` if one of them is true, or 'labels' if each may be."
            )
        return dataclasses.replace(self, kind="classes")

    def probabilities(self, logits: Tensor) -> Tensor:
        return ops.sigmoid(logits) if self.kind == "labels" else ops.softmax(logits, self.axis)

    def logits(self, probabilities: Tensor, are_votes: bool = False) -> Tensor:
        """Finite logits. A class without votes gets the probability that Keras's losses clip to."""
        logits = ops.log(ops.maximum(probabilities, _NEAR_1 if are_votes else _NEAR_0))
        if self.kind == "labels":
            return logits - ops.log(ops.maximum(1 - probabilities, _NEAR_1))
        return logits


def describe(members: Sequence[keras.Model], output: Nested, kinds: Any) -> list[Head]:
    """The heads of `output`, which is any member's. `kinds` is the user's `head_kinds`."""
    names = names_of(members[0], output)
    given = by_name("head_kinds", kinds, names, None)
    each = [_of_member(member, output, names, given) for member in members]
    # Members that know nothing yet, as those that are not compiled, follow the others.
    return [
        _agreed(members, {i: head for i, head in enumerate(same) if head.kind}) or same[0]
        for same in zip(*each, strict=True)
    ]


def names_of(model: keras.Model, output: Nested) -> list[str]:
    paths = [path for path, _ in keras.tree.flatten_with_path(output)]
    layers = getattr(model, "output_names", None) or ()
    if isinstance(output, Mapping) or len(layers) != len(paths):
        return ["/".join(map(str, path or (0,))) for path in paths]
    return list(layers)


def by_name(argument: str, given: Any, names: Sequence[str], default: Any) -> list[Any]:
    """One value for each head, from one for all or a dict by name."""
    if not isinstance(given, Mapping):
        return [given] * len(names)
    if not given.keys() <= set(names):
        _checks.refuse(argument, f"a dict whose keys are among the outputs {list(names)}", given)
    return [given.get(name, default) for name in names]


def matched(given: Nested, model: keras.Model, output: Nested) -> list[Any]:
    """The part of losses, targets or sample weights for each head, as Keras pairs them."""
    paths = [path for path, _ in keras.tree.flatten_with_path(output)]
    layers = getattr(model, "output_names", None) or names_of(model, output)

    def part(index: int) -> Any:
        found, path = given, paths[index]
        if isinstance(found, Mapping) and not (path and path[0] in found):
            return found.get(layers[index])
        if isinstance(found, list | tuple) and len(found) == len(paths):
            return found[index]
        for key in path:
            if isinstance(found, Mapping):
                found = found.get(key)
            elif isinstance(found, list | tuple):
                found = found[key] if isinstance(key, int) and key < len(found) else None
        return found

    return list(map(part, range(len(paths))))


def _of_member(
    member: keras.Model, output: Nested, names: Sequence[str], given: Sequence[str | None]
) -> list[Head]:
    activations = models.last_activations(member)
    activations = activations if len(activations) == len(names) else [""] * len(names)
    losses = matched(getattr(member, "loss", None), member, output)
    found = []
    for name, stated, activation, loss in zip(names, given, activations, losses, strict=True):
        head = _of_loss(name, loss)
        # Without a graph the activation is a guess, which yields to the loss.
        if activation and (hasattr(member, "outputs") or head.normalized or not head.kind):
            head = dataclasses.replace(head, kind=_OF_ACTIVATION[activation], normalized=True)
        found.append(dataclasses.replace(head, kind=stated or head.kind))
    return found


def _of_loss(name: str, loss: Any) -> Head:
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    if isinstance(loss, keras.Loss):
        sources, settings = type(loss).__mro__, loss.get_config()
    else:
        sources, settings = (getattr(loss, "func", loss),), getattr(loss, "keywords", {})
    stock = [x for x in sources if (getattr(x, "__module__", None) or "").startswith("keras.")]
    words = [x.__name__.lower().replace("_", "") for x in stock]
    word = next((word for word in words if word in _OF_LOSS), "")
    takes_probabilities = word.endswith(("crossentropy", "divergence"))
    return Head(
        name,
        _OF_LOSS.get(word),
        not settings.get("from_logits", not takes_probabilities),
        settings.get("axis", -1) if word else -1,
        settings.get("ignore_class"),
        loss is not None,
    )


def _agreed(members: Sequence[keras.Model], known: Mapping[int, Head]) -> Head | None:
    def meaning(head: Head) -> str:
        form = "probabilities" if head.normalized else "logits"
        return "values" if head.kind == "values" else f"{form} of {head.kind}"

    first = min(known, default=0)
    for index, head in known.items():
        if meaning(head) != meaning(known[first]):
            raise ValueError(
                f"Output {head.name!r} cannot be combined: {label(members, first)} gives "
                f"{meaning(known[first])}, and {label(members, index)} gives {meaning(head)}."
            )
    return known.get(first)
