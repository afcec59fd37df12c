"""What the members' predictions say of their uncertainty."""

import keras
import numpy as np

from kerasx._util._types import Nested
from kerasx.ensemble.combine import Combiner
from kerasx.ensemble.heads import Head


def classifying(combiner: Combiner, output: Nested) -> list[Head | None]:
    """The heads of a member's `output`, with None for those that hold values."""
    pairs = zip(combiner.heads(output), keras.tree.flatten(output), strict=True)
    found = [None if head.kind == "values" else head.guessed(own.shape) for head, own in pairs]
    if not any(found):
        raise ValueError(
            "This needs an output of classes or labels, and by the loss all hold values. For those "
            "there is `predict_spread`. If the loss misleads, pass `head_kinds`."
        )
    return found


def entropies(combiner: Combiner, each: Nested) -> tuple[Nested, Nested]:
    """The entropy of the members' mean prediction, and how far that exceeds their own entropies.

    `each` is as the result of `predict_members`, but holds logits.
    """
    found = classifying(combiner, keras.tree.map_structure(lambda head: head[0], each))
    total, mutual = [], []
    for index, (head, stacked) in enumerate(zip(found, keras.tree.flatten(each), strict=True)):
        whole = between = None
        if head is not None:
            calibration = combiner.calibration(index)
            mean, own = 0.0, 0.0
            for share, output in zip(combiner.shares, stacked, strict=True):
                logits = calibration.apply(output.astype(float), head)
                p = np.exp(log_softmax(by_class(head, logits)))
                mean, own = mean + share * p, own + share * _entropy(p)
            whole = _entropy(mean).astype(stacked.dtype)
            between = np.maximum(_entropy(mean) - own, 0).astype(stacked.dtype)
        total.append(whole)
        mutual.append(between)
    return keras.tree.pack_sequence_as(each, total), keras.tree.pack_sequence_as(each, mutual)


def by_class(head: Head, logits: np.ndarray) -> np.ndarray:
    """With the classes on the last axis. A label is a choice between two classes, off and on."""
    if head.kind == "labels":
        return np.stack([np.zeros_like(logits), logits], axis=-1)
    return np.moveaxis(logits, head.axis, -1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _entropy(p: Nested) -> np.ndarray:
    return -(p * np.log(np.where(p > 0, p, 1))).sum(-1)
