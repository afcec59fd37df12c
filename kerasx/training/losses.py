"""Compiled losses that come out the same on replicas, in micro-batches and in one batch."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasx._keras import losses, models
from kerasx._util._types import Function, Nested, Tensor
from kerasx.backends import backend
from kerasx.step import accumulation
from kerasx.step.updates import examples_in

_BY_EXAMPLE = "_kerasx_by_example"


def share_between_replicas(model: keras.Model) -> None:
    """Wraps the losses that `model` has just been compiled with."""
    losses.wrap(model, functools.partial(_shared, losses.compiled(model), []))


def weigh_whole_examples(model: keras.Model) -> None:
    """Makes the wrapped losses apply an example's weight to all of its time steps or pixels.

    Keras would broadcast the weights along the last axis.
    """
    if (whole := losses.compiled(model)) is not None:
        vars(whole)[_BY_EXAMPLE] = True


def along_first_axes(weights: Tensor, like: Tensor) -> Tensor:
    """`weights` in the shape of `like`, if that has more axes."""
    if not 0 < (rank := len(weights.shape)) < len(like.shape):
        return weights
    for _ in like.shape[rank:]:
        weights = ops.expand_dims(weights, -1)
    return weights * ops.ones_like(like, weights.dtype)


def _remembering(loss: keras.Loss) -> keras.Loss:
    """A copy that computes its values once. Replicas share `loss`, so it cannot hold them."""
    values: list[Tensor] = []

    def once(*args: Tensor) -> Tensor:
        if not values:
            values.append(loss.call(*args))
        return values[0]

    return _variant(loss, call=once)


def _variant(loss: keras.Loss, **attributes: Any) -> keras.Loss:
    vars(twin := object.__new__(type(loss))).update(vars(loss), **attributes)
    return twin


def _by_example(loss: keras.Loss, y_true: Tensor, y_pred: Tensor, weights: Tensor) -> Tensor:
    """The weights as the loss is to take them. Only its values show how many axes it keeps."""
    values = _variant(loss, reduction=None)(y_true, y_pred)
    return along_first_axes(ops.convert_to_tensor(weights), values)


def _shared(
    whole: keras.Loss, sums: list[bool], loss: keras.Loss, track: Callable[..., None] | None
) -> Function:
    """`sums` gathers, for each part of `whole`, whether it is a sum over the examples."""
    sums.append(is_sum := loss.reduction in ("sum", "none", None))

    def shared(y_true: Tensor, y_pred: Tensor, sample_weight: Nested = None) -> Tensor:
        by_example = sample_weight is not None and _BY_EXAMPLE in vars(whole)
        micro, share = accumulation.current.get(), backend.batch_share()
        is_part = micro is not None or share is not None
        own = _remembering(loss) if by_example or is_part else loss
        if by_example:
            sample_weight = _by_example(own, y_true, y_pred, sample_weight)
        value = own(y_true, y_pred, sample_weight)
        divisor, is_uneven = None, False
        if is_part and not is_sum:
            divisor, is_uneven = _divisor(own, y_true, y_pred, sample_weight)
        if share is not None and (is_sum or is_uneven):
            # The replicas are weighted by their examples, which is right only for a plain mean.
            part = 1.0 if is_sum else ops.divide_no_nan(divisor, backend.summed(divisor))
            value = value * ops.cast(ops.divide_no_nan(part, share), value.dtype)
        if track is not None:
            # Keras weights by the static batch size, which is unknown when batches vary.
            track(ops.stop_gradient(value), sample_weight=examples_in(y_pred))
        if micro is not None and all(sums):
            micro.weight, micro.is_sum = ops.ones(()), True
        elif micro is not None and is_sum:
            value = micro.summed(value)
        elif micro is not None:
            micro.report(divisor, is_uneven)
        return value

    return shared


def _divisor(
    loss: keras.Loss, y_true: Tensor, y_pred: Tensor, weights: Nested
) -> tuple[Tensor, bool]:
    """What Keras divides the sum of a loss by, and whether a mask or weights enter into that."""
    masks = [models.mask_of(y_pred)]
    weights = weights if loss.reduction == "mean_with_sample_weight" else None

    def ones(y_true: Tensor, y_pred: Tensor) -> Tensor:
        values = loss.call(y_true, y_pred)
        masks.append(models.mask_of(values))  # As `ignore_class` sets.
        return ops.ones_like(values) * (1 if masks[1] is None else ops.cast(masks[1], values.dtype))

    count = ops.cast(_variant(loss, reduction="sum", call=ones)(y_true, y_pred, weights), "float32")
    return count, weights is not None or any(mask is not None for mask in masks)
