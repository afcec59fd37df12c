"""Combining the members' outputs, one head at a time."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasx._keras import models
from kerasx._util import _checks, _variables
from kerasx._util._types import Nested, Tensor
from kerasx.ensemble import heads, logits
from kerasx.ensemble.heads import Head
from kerasx.ensemble.members import shares
from kerasx.ensemble.stacking import Stacking

_OF_CLASSIFIERS = ("probabilities", "vote")
_LEAST_LOGIT = -1e30  # In place of the minus infinity of a masked class.


class Calibration(NamedTuple):
    """Turns one head's logits into `logits / temperature + bias`. No bias is an empty list."""

    temperature: float = 1.0
    bias: Sequence[float] = ()

    def apply(self, logits: Tensor, head: Head) -> Tensor:
        if not self.bias:
            return logits / self.temperature
        shape = [1] * len(logits.shape)
        shape[head.axis if head.kind == "classes" else -1] = len(self.bias)
        bias = np.reshape(self.bias, shape)
        is_array = isinstance(logits, np.ndarray)
        return logits / self.temperature + (
            bias if is_array else ops.convert_to_tensor(bias, logits.dtype)
        )


def stack(outputs: Sequence[Nested], axis: int = 0) -> Nested:
    """The members' outputs in the structure of one, with a new axis for the member."""
    same = zip(*map(keras.tree.flatten, outputs), strict=True)
    stacked = [ops.stack([ops.cast(x, _wide(x)) for x in head], axis) for head in same]
    return keras.tree.pack_sequence_as(outputs[0], stacked)


class Combiner:
    """Makes the ensemble's output from the members'.

    Attributes:
        how: The user's `combine`.
        kinds: The user's `head_kinds`.
        weights: The user's `member_weights`.
        shares: Those, scaled to a sum of 1.
        layers: The layers in `how`.
        calibrations: By the head's name, in the heads' order, or None before calibration.
        may_guess: Whether a head of unknown kind holds classes, as stored files may rely on.
    """

    may_guess = False

    def __init__(
        self, how: Any, kinds: Any, weights: Sequence[float] | None, members: Sequence[keras.Model]
    ) -> None:
        self.how, self.kinds, self.members = _keyed(how), _keyed(kinds), members
        for way in _values(self.how):
            if not callable(way):
                _checks.choice("combine", way, ("mean", *_OF_CLASSIFIERS))
        for kind in _values(self.kinds or {}):
            _checks.choice("head_kinds", kind, heads.KINDS)
        if weights is not None and callable(how):
            _checks.refuse("member_weights", "None when `combine` is a function or layer", weights)
        self.shares = shares("member_weights", weights, len(members))
        self.weights = None if weights is None else list(map(float, weights))
        self.layers = _variables.unique(x for x in _values(self.how) if isinstance(x, keras.Layer))
        self.calibrations: dict[str, Calibration] | None = None
        self._known: tuple[list[Any], list[Head]] | None = None
        if how == "probabilities" and all(models.last_activations(members[0])):
            rule = "'mean' for members that end in a softmax or sigmoid and so give no logits"
            _checks.refuse("combine", rule, how)

    def __call__(
        self, outputs: Sequence[Nested], as_members: bool = False, exact: Nested = None
    ) -> Nested:
        """The ensemble's output.

        Args:
            outputs: The output of each member.
            as_members: Whether to give logits where the members do, so that the loss and metrics
                that suit them suit the result.
            exact: For each member, the logits that `call_member` gave.
        """
        first, combined = outputs[0], []
        stacks, ways = keras.tree.flatten(stack(outputs)), self.ways(first)
        for index, (own, way) in enumerate(zip(keras.tree.flatten(first), ways, strict=True)):
            calibration, stacked = self.calibration(index), stacks[index]
            if calibration == Calibration() and not _needs_kind(way):
                result = self._plain(way, stacked)
            else:
                head = self.heads(first)[index]
                own_logits = [each[index] for each in exact or ()]
                result = self._by_kind(way, stacked, own_logits, head, calibration, as_members)
            combined.append(models.with_mask(result, models.mask_of(own)))
        return keras.tree.pack_sequence_as(first, combined)

    def call_member(self, member: keras.Model, x: Nested, training: bool) -> tuple[Nested, Nested]:
        """A member's output, and the logits of each head where a calibration needs them."""
        if self.calibrations:
            return logits.call(member, x, training)
        output = models.call(member, x, training)
        return output, [None] * len(keras.tree.flatten(output))

    def logits(self, outputs: Sequence[Nested], exact: Nested, index: int, head: Head) -> Tensor:
        """The combined logits of one head, before any calibration."""
        way, stacked = self.ways(outputs[0])[index], keras.tree.flatten(stack(outputs))[index]
        return self._logits(way, stacked, [each[index] for each in exact], head)

    def as_logits(self, output: Nested, exact: Sequence[Tensor | None]) -> Nested:
        """A member's output, with logits in place of probabilities."""
        parts = zip(self.heads(output), keras.tree.flatten(output), exact, strict=True)
        found = [
            own
            if not head.normalized
            else head.logits(ops.cast(own, "float32"))
            if z is None
            else z
            for head, own, z in parts
        ]
        return keras.tree.pack_sequence_as(output, found)

    def has_exact_logits(self, chunk_logits: Nested, output: Nested, index: int) -> bool:
        """Whether a head's combined logits come from the members' own, and not rounded ones."""
        is_known = all(each[index] is not None for each in chunk_logits)
        return is_known and self.ways(output)[index] in ("mean", *_OF_CLASSIFIERS)

    def calibration(self, head: int) -> Calibration:
        return list(self.calibrations.values())[head] if self.calibrations else Calibration()

    def heads(self, output: Nested) -> list[Head]:
        """What the heads of a member's `output` are, by the losses that the members have now."""
        losses = [getattr(member, "loss", None) for member in self.members]
        if self._known is None or list(map(id, self._known[0])) != list(map(id, losses)):
            found = heads.describe(self.members, output, self.kinds)
            unsure = [dataclasses.replace(head, has_loss=False) for head in found]
            self._known = losses, unsure if self.may_guess else found
        return self._known[1]

    def check(self, output: Nested) -> None:
        """Refuses a `combine` or `head_kinds` that does not suit a member's symbolic `output`."""
        names = heads.names_of(self.members[0], output)
        heads.by_name("head_kinds", self.kinds, names, None)
        for index, way in enumerate(ways := self.ways(output)):
            if way in _OF_CLASSIFIERS:
                _check_classifies(self.heads(output)[index], way)
            if isinstance(way, Stacking) and ways.count(way) > 1:
                rule = f"a dict with a `Stacking` of its own for each of the outputs {names}"
                _checks.refuse("combine", rule, self.how)

    def ways(self, output: Nested) -> list[Any]:
        """How each head of `output` is combined."""
        return heads.by_name("combine", self.how, heads.names_of(self.members[0], output), "mean")

    def _plain(self, way: Any, stacked: Tensor) -> Tensor:
        if callable(way):
            return way(stacked)
        if self.weights is None:
            return ops.mean(stacked, axis=0)
        each = np.reshape(self.shares, (-1,) + (1,) * (len(stacked.shape) - 1))
        return ops.sum(stacked * ops.convert_to_tensor(each, stacked.dtype), axis=0)

    def _by_kind(
        self,
        way: Any,
        stacked: Tensor,
        exact: Sequence[Tensor | None],
        head: Head,
        calibration: Calibration,
        as_members: bool,
    ) -> Tensor:
        is_calibrated = calibration != Calibration()
        if way in _OF_CLASSIFIERS or head.normalized or is_calibrated:
            head = head.guessed(stacked.shape[1:])
        if way in _OF_CLASSIFIERS:
            _check_classifies(head, way)
        wants_probabilities = head.normalized or (way in _OF_CLASSIFIERS and not as_members)
        if way in _OF_CLASSIFIERS and wants_probabilities and not is_calibrated:
            return self._shares(way, stacked, head)
        result = self._logits(way, stacked, exact, head)
        result = calibration.apply(result, head) if is_calibrated else result
        return head.probabilities(result) if wants_probabilities else result

    def _shares(self, way: str, stacked: Tensor, head: Head) -> Tensor:
        return self._plain(
            way, ops.stack([_contribution(way, x, head) for x in ops.unstack(stacked)])
        )

    def _logits(
        self, way: Any, stacked: Tensor, exact: Sequence[Tensor | None], head: Head
    ) -> Tensor:
        if way == "vote":
            return head.logits(self._shares(way, stacked, head), are_votes=True)
        if isinstance(way, Stacking):
            stacked = head.logits(stacked) if head.normalized else stacked
            return way(ops.where(stacked == -math.inf, _LEAST_LOGIT, stacked))
        if callable(way) or (way == "mean" and not head.normalized):
            result = self._plain(way, stacked)
            return head.logits(result) if head.normalized else result
        each = ops.unstack(stacked)
        if head.normalized:
            pairs = zip(each, exact or [None] * len(each), strict=True)
            each = [head.logits(own) if known is None else known for own, known in pairs]
        if head.kind == "labels":
            on, off = ([-ops.softplus(sign * own) for own in each] for sign in (-1, 1))
            return self._log_of_mean(on) - self._log_of_mean(off)
        return self._log_of_mean([ops.log_softmax(own, head.axis) for own in each])

    def _log_of_mean(self, logarithms: Sequence[Tensor]) -> Tensor:
        """The logarithm of the members' mean probability, which itself may round to 0 or 1."""
        pairs = zip(logarithms, self.shares, strict=True)
        terms = [ops.maximum(x, _LEAST_LOGIT) + math.log(share) for x, share in pairs if share]
        return ops.logsumexp(ops.stack(terms), axis=0)


def _needs_kind(way: Any) -> bool:
    return way in _OF_CLASSIFIERS or isinstance(way, Stacking)


def _contribution(way: str, own: Tensor, head: Head) -> Tensor:
    """What one member contributes to the mean."""
    if way == "probabilities":
        return own if head.normalized else head.probabilities(own)
    if head.kind == "labels":
        return ops.cast(own > (0.5 if head.normalized else 0.0), own.dtype)
    votes = ops.one_hot(ops.argmax(own, head.axis), own.shape[head.axis], dtype=own.dtype)
    return ops.moveaxis(votes, -1, head.axis)


def _check_classifies(head: Head, way: str) -> None:
    if head.kind == "values":
        rule = (
            f"'mean', a function or a layer for output {head.name!r}, which holds values and not "
            "classes. A dict gives each output its own way, and `head_kinds` overrules the loss"
        )
        _checks.refuse("combine", rule, way)


def _keyed(given: Any) -> Any:
    """Makes a dict's keys strings, as a config does to the numbers of unnamed heads."""
    return {str(key): x for key, x in given.items()} if isinstance(given, Mapping) else given


def _values(given: Any) -> list[Any]:
    return list(given.values()) if isinstance(given, Mapping) else [given]


def _wide(x: Tensor) -> str:
    return keras.backend.result_type(x.dtype, "float32")
