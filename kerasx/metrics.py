"""Metrics that Keras lacks."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx._keras import models
from kerasx._util import _checks
from kerasx._util._config import register
from kerasx._util._types import Tensor

__all__ = ["ExpectedCalibrationError"]


@register
class ExpectedCalibrationError(keras.Metric):
    """Measures how far a classifier's confidence is from its accuracy (Guo et al. 2017).

    Use it when the predicted probabilities matter, and not only the predicted class. Pass it to
    `compile` like any Keras metric. Lower is better, and 0 means perfectly calibrated.

    A prediction's confidence is the probability of the predicted class. Predictions are grouped
    into bins by confidence, and the result is:

        sum over bins of (bin's share of predictions) * abs(mean confidence - accuracy)

    Targets may be integer labels or one-hot. Predictions may have more axes, as for sequences,
    with the classes last. A single output unit is the probability of the positive class. Its bins
    are by that probability, and compare it with the share of positives, so that a wrong base rate
    shows. The result is NaN if the predictions are not probabilities, or a label is not a class.

    Args:
        bins: The number of bins of equal width between 0 and 1, at most 1,000. Each bin includes
            its upper edge.
        from_logits: Whether the predictions are logits, and not probabilities.
        multi_label: Whether each output unit is a separate prediction, judged as a single unit is.
        ignore_class: A label to leave out of the result, such as that of padding.
        name: The metric's name in the logs.
        dtype: The dtype of the result.

    Attributes:
        totals: A variable of shape `(3, bins)`. Its rows hold each bin's weighted count of
            predictions, sum of confidences, and count of correct predictions or of positives.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    Examples:
        A classifier that is 90% confident, and right three times out of four:

        >>> metric = kerasx.metrics.ExpectedCalibrationError()
        >>> metric.update_state(np.array([0, 0, 0, 1]), np.array([[0.9, 0.1]] * 4))
        >>> round(float(metric.result()), 2)
        0.15
    """

    _direction = "down"  # Tells callbacks with `mode="auto"` that lower is better.

    def __init__(
        self,
        bins: int = 15,
        *,
        from_logits: bool = False,
        multi_label: bool = False,
        ignore_class: int | None = None,
        name: str = "expected_calibration_error",
        dtype: str | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.bins = _checks.integer("bins", bins, at_least=1, at_most=1000)
        self.from_logits = _checks.boolean("from_logits", from_logits)
        self.multi_label = _checks.boolean("multi_label", multi_label)
        if ignore_class is not None:
            ignore_class = _checks.integer("ignore_class", ignore_class, at_least=-(2**31))
        self.ignore_class = ignore_class
        self.totals = self.add_variable((3, self.bins), "zeros", name="totals")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        """Adds a batch of predictions to the bins.

        Args:
            y_true: Integer labels or one-hot rows. With `multi_label`, 0 or 1 for each unit.
            y_pred: Probabilities or logits, with the classes on the last axis. Positions that its
                Keras mask excludes are not counted.
            sample_weight: Optional weights, for each example or for each prediction.
        """
        factors = [models.mask_of(y_pred), sample_weight]
        y_true, y_pred = (self._cast(tensor) for tensor in (y_true, y_pred))
        confidence, correct, counted = self._judge(y_true, y_pred)
        for factor in factors:
            if factor is not None:
                counted = counted * _aligned(self._cast(factor), len(confidence.shape))
        # By comparing, so that a confidence on an edge is in the same bin on every backend.
        edges = self._cast(np.arange(1, self.bins) / self.bins)
        index = ops.sum(ops.cast(ops.reshape(confidence, (-1, 1)) > edges, "int32"), axis=1)
        rows = [ops.where(counted != 0, counted * x, 0) for x in (1, confidence, correct)]
        rows = ops.stack([ops.reshape(row, (-1,)) for row in rows])
        inside = ops.one_hot(index, self.bins, dtype=self.dtype)
        self.totals.assign_add(ops.sum(ops.expand_dims(rows, -1) * inside, axis=1))

    def result(self) -> Tensor:
        """Computes the calibration error of all predictions since the last reset.

        Returns:
            A scalar tensor from 0 to 1, or NaN after invalid input.
        """
        weights, confidence, correct = ops.unstack(ops.convert_to_tensor(self.totals))
        return ops.divide_no_nan(ops.sum(ops.abs(confidence - correct)), ops.sum(weights))

    def get_config(self) -> dict[str, Any]:
        names = ("bins", "from_logits", "multi_label", "ignore_class")
        return super().get_config() | {name: getattr(self, name) for name in names}

    def _is_binary(self, shape: Sequence[int]) -> bool:
        return self.multi_label or len(shape) == 1 or shape[-1] == 1

    def _cast(self, tensor: Tensor) -> Tensor:
        return ops.cast(ops.convert_to_tensor(tensor), self.dtype)

    def _judge(self, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each prediction, its confidence, whether it is right, and whether it counts."""
        if self._is_binary(y_pred.shape):
            p = ops.sigmoid(y_pred) if self.from_logits else y_pred
            y_true, confidence = ops.reshape(y_true, ops.shape(p)), p
            correct = ops.maximum(y_true, 0)  # Hinge losses take -1 for off.
            valid = ops.logical_and(ops.abs(p - 0.5) <= 0.5 + 1e-3, ops.abs(y_true) <= 1)
        else:
            p = ops.softmax(y_pred) if self.from_logits else y_pred
            confidence, chosen = ops.max(p, axis=-1), ops.argmax(p, axis=-1)
            valid = ops.logical_and(confidence <= 1 + 1e-3, ops.min(p, axis=-1) >= 0)
            if len(y_true.shape) == len(p.shape) and y_true.shape[-1] != 1:
                correct = ops.sum(y_true * ops.one_hot(chosen, p.shape[-1], dtype=self.dtype), -1)
                y_true = self._cast(ops.argmax(y_true, axis=-1))
            else:
                y_true = ops.reshape(y_true, ops.shape(confidence))
                correct = self._cast(y_true == self._cast(chosen))
                valid = ops.logical_and(valid, ops.logical_and(y_true >= 0, y_true < p.shape[-1]))
        ignored = np.nan if self.ignore_class is None else float(self.ignore_class)
        return ops.where(valid, confidence, np.nan), correct, self._cast(y_true != ignored)


def _aligned(factor: Tensor, rank: int) -> Tensor:
    """Adds or removes trailing axes of a weight or mask until it has `rank` axes."""
    while len(factor.shape) > rank:
        factor = ops.squeeze(factor, -1)
    while len(factor.shape) < rank:
        factor = ops.expand_dims(factor, -1)
    return factor
