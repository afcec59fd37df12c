"""Combining the members' outputs, one head at a time."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops

from kerasx import _checks
from kerasx._keras import models
from kerasx._types import Nested, Tensor

NAMES = ("mean", "probabilities", "vote")
_TINY = 1e-7


def stack(outputs: Sequence[Nested], axis: int = 0) -> Nested:
    """The members' outputs in the structure of one, with a new axis for the member."""
    heads = zip(*map(keras.tree.flatten, outputs), strict=True)
    stacked = [ops.stack([ops.cast(x, _wide(x)) for x in head], axis) for head in heads]
    return keras.tree.pack_sequence_as(outputs[0], stacked)


class Combiner:
    """One of the ways to combine, with the members' weights."""

    def __init__(
        self,
        how: str | Callable[[Tensor], Tensor],
        weights: Sequence[float] | None,
        members: Sequence[keras.Model],
    ) -> None:
        self.how = how if callable(how) else _checks.choice("combine", how, NAMES)
        self.weights = None
        if weights is not None:
            if callable(how):
                _checks.refuse("member_weights", "None when `combine` is a function", weights)
            if np.shape(weights) != (len(members),):
                _checks.refuse("member_weights", f"{len(members)} numbers, one a member", weights)
            self.weights = [_checks.number("member_weights", w, at_least=0) for w in weights]
            if not sum(self.weights):
                _checks.refuse("member_weights", "not all zero", weights)
        self._normalized = models.ends_in_probabilities(members[0])
        if how == "probabilities" and all(self._normalized):
            rule = "'mean' for members that end in a softmax or sigmoid and so give no logits"
            _checks.refuse("combine", rule, how)

    def __call__(self, outputs: Sequence[Nested], as_members: bool = False) -> Nested:
        """The ensemble's output.

        Args:
            outputs: Each member's.
            as_members: Whether to give logits where the members do, so that the loss and metrics
                that suit them suit the result.
        """
        heads = keras.tree.flatten(stack(outputs))
        normalized = (
            self._normalized if len(self._normalized) == len(heads) else [False] * len(heads)
        )
        combined = []
        for head, first, done in zip(
            heads, keras.tree.flatten(outputs[0]), normalized, strict=True
        ):
            result = self.how(head) if callable(self.how) else self._mean(self._say(head, done))
            if as_members and self.how in ("probabilities", "vote") and not done:
                result = _logits(result)
            combined.append(models.with_mask(result, models.mask_of(first)))
        return keras.tree.pack_sequence_as(outputs[0], combined)

    def _say(self, head: Tensor, normalized: bool) -> Tensor:
        """What each member contributes to the mean."""
        binary = head.shape[-1] == 1
        if self.how == "vote" and binary:
            return ops.cast(head > (0.5 if normalized else 0.0), head.dtype)
        if self.how == "vote":
            return ops.one_hot(ops.argmax(head, axis=-1), head.shape[-1], dtype=head.dtype)
        if self.how == "probabilities" and not normalized:
            return ops.sigmoid(head) if binary else ops.softmax(head, axis=-1)
        return head

    def _mean(self, head: Tensor) -> Tensor:
        if self.weights is None:
            return ops.mean(head, axis=0)
        shares = np.reshape(self.weights, (-1,) + (1,) * (len(head.shape) - 1)) / sum(self.weights)
        return ops.sum(head * ops.convert_to_tensor(shares, head.dtype), axis=0)


def _wide(x: Tensor) -> str:
    return keras.backend.result_type(x.dtype, "float32")


def _logits(probabilities: Tensor) -> Tensor:
    logits = ops.log(ops.maximum(probabilities, _TINY))
    if probabilities.shape[-1] == 1:
        return logits - ops.log(ops.maximum(1 - probabilities, _TINY))
    return logits
