"""Finds the temperature (Guo et al. 2017) and the biases (Platt 1999) of least log loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from kerasx._util import _variables
from kerasx.ensemble import heads
from kerasx.ensemble.combine import Calibration, Combiner
from kerasx.ensemble.heads import Head
from kerasx.ensemble.held_out import Chunk, tensors, weights_in
from kerasx.ensemble.uncertainty import by_class, classifying, log_softmax

# The limits of 1 / temperature, for logits whose usual gap between two classes is 1.
_SLOPES = (1e-4, 1e3)
# A weak prior on the biases, which keeps them finite if the classes can be separated.
_RIDGE = 0.01
_MOST_SATURATED = 0.01
_MASKED = -1e20  # A class with a lower logit has been ruled out by the model.


class _Cases(NamedTuple):
    """A row for each prediction that counts, with the classes on the last axis.

    Attributes:
        units: For each row of a head of labels, which label it is. Otherwise 0.
    """

    logits: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    units: np.ndarray


def calibrations(combiner: Combiner, chunks: Sequence[Chunk]) -> list[Calibration]:
    """For each head, the calibration at which the combined output has the least log loss."""
    like, model = chunks[0].outputs[0], combiner.members[0]
    found = classifying(combiner, like)
    cases: list[list[_Cases]] = [[] for _ in found]
    rounded: list[list[_Cases]] = [[] for _ in found]
    units = [0] * len(found)
    for chunk in chunks:
        outputs, exact = chunk.masked_outputs(), tensors(chunk.logits)
        y, weights = (heads.matched(given, model, like) for given in (chunk.y, chunk.weights))
        for i, head in enumerate(found):
            if head is not None and y[i] is not None:
                logits = _variables.to_numpy(combiner.logits(outputs, exact, i, head)).astype(float)
                units[i] = _labels_in(head, logits, _has_units(model, i))
                rest = y[i], [weights[i], chunk.masks[i]], units[i]
                cases[i].append(_cases(head, logits, *rest))
                if head.normalized and not combiner.has_exact_logits(chunk.logits, like, i):
                    mean = np.mean([keras.tree.flatten(own)[i] for own in chunk.outputs], axis=0)
                    rounded[i].append(_cases(head, _variables.to_numpy(head.logits(mean)), *rest))
    for head, own in zip(found, rounded, strict=True):
        if head is not None and any(each.weights.size > 0 for each in own):
            _check_not_saturated(head, own)
    return [
        _best(head, _joined(own), count) if head is not None and own else Calibration()
        for head, own, count in zip(found, cases, units, strict=True)
    ]


def _joined(cases: Sequence[_Cases]) -> _Cases:
    return _Cases(*map(np.concatenate, zip(*cases, strict=True)))


def _labels_in(head: Head, logits: np.ndarray, has_units: bool) -> int:
    """How many labels have a bias of their own, or 0 for a head of classes."""
    if head.kind != "labels":
        return 0
    return logits.shape[-1] if logits.ndim > 1 and has_units else 1


def _has_units(model: keras.Model, index: int) -> bool:
    """False if the last axis of an output has any length, as the positions of a sequence have."""
    outputs = getattr(model, "outputs", None)
    return not outputs or outputs[index].shape[-1] is not None


def _check_not_saturated(head: Head, cases: Sequence[_Cases]) -> None:
    """Refuses probabilities that are so often rounded to a wrong 0 or 1 that their size matters."""
    rounded = _joined(cases)
    log_true = (rounded.targets * log_softmax(rounded.logits)).sum(-1)
    lowest = -16 if head.kind == "labels" else -85  # Just above what `Head.logits` gives for 0.
    if (share := np.average(log_true < lowest, weights=rounded.weights)) > _MOST_SATURATED:
        raise ValueError(
            f"{share:.0%} of the probabilities of output {head.name!r} are rounded to a wrong 0 or "
            "1, and kerasx cannot get at their logits. Have the members return logits, with "
            "`from_logits=True` in the loss."
        )


def _cases(
    head: Head,
    output: np.ndarray,
    y: np.ndarray,
    factors: Sequence[np.ndarray | None],
    labels: int,
) -> _Cases:
    logits = by_class(head, output)
    places, classes = logits.shape[:-1], logits.shape[-1]
    weights, units = weights_in(places, factors), np.zeros(places, int)
    if head.kind == "labels" and y.size == weights.size:
        on = np.maximum(y.reshape(places), 0)  # Hinge losses take -1 for off.
        targets, units = np.stack([1 - on, on], -1), units + np.arange(labels)
    elif y.size == weights.size:
        y = y.reshape(places).astype(int)
        weights = weights * (y != head.ignored)
        if (wrong := y[((y < 0) | (y >= classes)) & (weights > 0)]).size:
            raise ValueError(f"`y` must be classes from 0 to {classes - 1}. Received: {wrong[0]}")
        targets = y[..., None] == np.arange(classes)
    elif head.kind == "classes" and y.size == logits.size:
        y = np.moveaxis(y, head.axis, -1)
        total = y.sum(-1)
        targets, weights = y / np.where(total, total, 1)[..., None], weights * total
    else:
        raise ValueError(
            f"`y` must hold a target for each of the {places} predictions of output "
            f"{head.name!r}. Received shape {y.shape}"
        )
    counted = weights > 0
    return _Cases(logits[counted], targets[counted], weights[counted], units[counted])


def _best(head: Head, cases: _Cases, labels: int) -> Calibration:
    """Biases are kept if they lower the loss by more than their number, which is Akaike's rule.

    Otherwise they would mostly fit the noise of the held-out data.
    """
    if not cases.weights.size or not (np.isfinite(cases.logits.max(-1))).all():
        raise ValueError("Calibration needs finite predictions, of examples with a weight above 0.")
    if cases.targets.any(0).sum() < 2:
        raise ValueError(
            f"`y` must have examples of at least two classes for output {head.name!r}. Received "
            f"only class {cases.targets[0].argmax()}."
        )
    logits = np.maximum(cases.logits - cases.logits.max(-1, keepdims=True), _MASKED)
    gaps = -np.partition(logits, -2)[:, -2]
    gaps = gaps[(gaps > 0) & (gaps < -_MASKED)]
    scale = float(np.median(gaps)) if gaps.size else 1.0
    cases = cases._replace(logits=logits / scale, weights=cases.weights / cases.weights.mean())
    seen = _seen(cases, labels)
    free = seen.sum() if labels else seen.sum() - 1
    plain, shifted = _fit(cases, labels, seen[:0]), _fit(cases, labels, seen)
    _, slope, bias = shifted if shifted[0] < plain[0] - free else plain
    return Calibration(scale / slope, tuple(bias.tolist()))


def _seen(cases: _Cases, labels: int) -> np.ndarray:
    """Which biases the data can tell. Any other would go to infinity, and rule a class out."""
    if not labels:
        return np.asarray(cases.targets.any(0))
    return np.all([np.bincount(cases.units, side, labels) > 0 for side in cases.targets.T], 0)


def _fit(cases: _Cases, labels: int, seen: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The least total loss, and the slope and biases that give it. An empty `seen` fits none."""
    loss, slope, bias = _minimize(cases, labels, seen)
    scores = _scores(cases, labels, slope, bias)
    rows = np.arange(len(scores))
    if (cases.targets[rows, scores.argmax(-1)] == 1).all():
        # With no mistake to learn from, the best temperature would be 0. So, as Platt does, each
        # example is taken to have been wrong with the chance 1 / (n + 2).
        doubt, targets = 1 / (len(rows) + 2), cases.targets.astype(float)
        second = np.argpartition(scores, -2)[:, -2]
        shift = doubt * (cases.logits[rows, second] > -math.sqrt(-_MASKED))
        targets *= 1 - shift[:, None]
        targets[rows, second] += shift
        return _minimize(cases._replace(targets=targets), labels, seen)
    return loss, slope, bias


def _scores(cases: _Cases, labels: int, slope: float, bias: np.ndarray) -> np.ndarray:
    scores = slope * cases.logits
    if bias.size and labels:
        scores[:, 1] += bias[cases.units]
    elif bias.size:
        scores += bias
    return scores


def _minimize(cases: _Cases, labels: int, seen: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The log loss is convex in the slope and the biases, so L-BFGS finds its one minimum."""
    from scipy import optimize  # It is slow to import.

    count = len(cases.weights)

    def allowed(bias: np.ndarray) -> np.ndarray:
        # Raising all classes that were seen would be the same as lowering the others.
        return np.where(seen, bias - (0 if labels or not seen.size else bias[seen].mean()), 0)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        bias = allowed(point[1:])
        log_p = log_softmax(_scores(cases, labels, point[0], bias))
        loss = -cases.weights @ (cases.targets * log_p).sum(-1) + _RIDGE * bias @ bias / 2
        errors = (np.exp(log_p) - cases.targets) * cases.weights[:, None]
        by_bias = np.bincount(cases.units, errors[:, 1], labels) if labels else errors.sum(0)
        by_bias = allowed(by_bias[: len(bias)] + _RIDGE * bias)
        gradient = np.append((errors * cases.logits).sum(), by_bias)
        return loss / count, gradient / count

    start = np.append(1.0, np.zeros(len(seen)))
    bounds = [_SLOPES, *[(None, None)] * (len(start) - 1)]
    options = {"ftol": 1e-14, "gtol": 1e-10, "maxiter": 500}
    found = optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return found.fun * count, float(found.x[0]), allowed(found.x[1:])
