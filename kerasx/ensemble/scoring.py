"""Weighted metrics for outputs that are sequences or images."""

import keras

from kerasx._keras import models
from kerasx._util._types import Nested, Tensor
from kerasx.ensemble import heads
from kerasx.training.losses import along_first_axes


def compute_metrics(
    model: keras.Model, x: Nested, y: Nested, y_pred: Nested, sample_weight: Nested = None
) -> dict[str, Tensor]:
    """The model's `compute_metrics`, with an example's weight on all of its positions.

    Keras's means do that by themselves, unless there is a mask. Its other metrics never do.
    """
    given = keras.tree.flatten(models.compile_arguments(model).get("weighted_metrics"))
    if sample_weight is not None and any(metric is not None for metric in given):
        only_means = all(map(_is_mean, given))
        outputs, weights = keras.tree.flatten(y_pred), heads.matched(sample_weight, model, y_pred)
        for index, (head, own) in enumerate(zip(outputs, weights, strict=True)):
            needs_help = not only_means or models.mask_of(head) is not None
            if own is not None and len(head.shape) > 2 and needs_help:
                weights[index] = along_first_axes(own, head[..., 0])
                sample_weight = keras.tree.pack_sequence_as(y_pred, weights)
    return type(model).compute_metrics(model, x, y, y_pred, sample_weight)


def build(model: keras.Model, batch: Nested, output: Nested) -> None:
    """Builds all that `fit` needs. With the symbolic `output`, no forward pass is traced again."""

    def score(x: Nested, y: Nested, weights: Nested, output: Nested) -> Tensor:
        compute_metrics(model, x, y, output, weights)
        return models.compute_loss(model, x, y, output, weights, training=False)

    if not models.is_ready(model):
        models.output_spec(score, *batch, output)
        models.build(model, batch)


def _is_mean(metric: Nested) -> bool:
    kind: object = type(metric)
    if isinstance(metric, str):  # `keras.metrics.get` would make variables, inside the step.
        stock = {name.lower(): found for name, found in vars(keras.metrics).items()}
        own = keras.saving.get_registered_object(metric)
        kind = own or stock.get(metric.lower().replace("_", ""))
    if isinstance(kind, type) and issubclass(kind, keras.Metric):
        return issubclass(kind, keras.metrics.Mean)
    return True  # Keras takes the mean of a function.
