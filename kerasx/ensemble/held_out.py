"""The members' predictions for examples that they have not trained on, with the targets."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np

from kerasx._keras import models
from kerasx._util import _checks
from kerasx._util._patching import setting
from kerasx._util._types import Arguments, Data, Nested
from kerasx.data.arrays import class_weights, in_place, is_arrays, take, to_arrays
from kerasx.data.batching import Batches
from kerasx.ensemble import logits
from kerasx.ensemble.folds import Folds, row_checksums
from kerasx.loop.evaluation import is_by_kerasx
from kerasx.state import batch_norm
from kerasx.state.inventory import Inventory

_CHUNK_BYTES = 2**24


class Chunk(NamedTuple):
    """Arrays for many examples: each member's outputs, the heads' masks, targets and weights.

    `logits` has what `logits.call` found for each member.
    """

    outputs: list[Nested]
    masks: list[np.ndarray | None]
    y: Nested
    weights: Nested
    logits: list[list[np.ndarray | None]]

    def masked_outputs(self) -> list[Nested]:
        """The outputs as tensors that carry their masks."""

        def masked(output: Nested) -> Nested:
            pairs = zip(keras.tree.flatten(output), map(tensors, self.masks), strict=True)
            heads = [models.with_mask(tensors(head), mask) for head, mask in pairs]
            return keras.tree.pack_sequence_as(output, heads)

        return list(map(masked, self.outputs))

    def weighted_by_class(self, class_weight: Mapping[int, float]) -> "Chunk":
        if keras.tree.is_nested(self.y):
            _checks.refuse("class_weight", "None for data with several targets", class_weight)
        factors = class_weights(self.y, class_weight)
        # Transposed, so that axes are paired from the first on.
        return self._replace(
            weights=(factors.T * (1 if self.weights is None else self.weights.T)).T
        )


def tensors(arrays: Nested) -> Nested:
    return keras.tree.map_structure(
        lambda array: None if array is None else keras.ops.convert_to_tensor(array), arrays
    )


def weights_in(shape: tuple[int, ...], factors: Sequence[np.ndarray | None]) -> np.ndarray:
    """The product of sample weights and masks in `shape`, with axes paired from the first on."""
    weights = np.ones(shape)
    for factor in factors:
        if factor is not None:
            weights = weights * factor.reshape((factor.shape + (1,) * len(shape))[: len(shape)])
    return weights


def predictions(
    ensemble: keras.Model, data: tuple[Data, Nested, Nested], batch_size: int, steps: int | None
) -> list[Chunk]:
    """The members' outputs for `data`, which is `(x, y, sample_weight)` as in `evaluate`.

    The members are called eagerly, since `predict` gives neither masks nor a dataset's targets.
    """
    batch_size = _checks.integer("batch_size", batch_size, at_least=1)
    steps = None if steps is None else _checks.integer("steps", steps, at_least=1)
    with Inventory(ensemble).undisturbed():
        found = list(itertools.starmap(_chunk, _unseen(ensemble, data, batch_size, steps)))
    if not found:
        _checks.refuse("x", "data with at least one example", data[0])
    chunks = []
    for _, alike in itertools.groupby(found, _shapes):
        same = list(alike)
        span = _CHUNK_BYTES // max(sum(a.nbytes for a in _leaves(same[0]) if a is not None), 1) + 1
        chunks += [_joined(same[start : start + span]) for start in range(0, len(same), span)]
    return chunks


def out_of_fold(
    folds: Folds,
    members: Sequence[keras.Model],
    shares: Sequence[float],
    x: Nested,
    arguments: Arguments,
) -> Nested:
    """For each training example, the mean prediction of the members that left it out.

    This needs no masks or targets, so the members' compiled `predict` runs, with `arguments`.
    """
    folds.check(x)
    x, order, parts = in_place(x), [], []
    for rows, pairs in folds.parts(list(zip(members, shares, strict=True))):
        own = take(x, rows)
        with setting(is_by_kerasx, True):
            each = [member.predict(own, **arguments) for member, _ in pairs]
        mean = functools.partial(_mean, [share for _, share in pairs])
        parts.append(keras.tree.map_structure(mean, *each))
        order.append(rows)
    back = np.argsort(np.concatenate(order))
    return keras.tree.map_structure(lambda *same: np.concatenate(same)[back], *parts)


def _mean(shares: Sequence[float], *same: np.ndarray) -> np.ndarray:
    wide = keras.backend.result_type(same[0].dtype.name, "float32")
    return np.average(np.array(same, wide), 0, shares if any(shares) else None).astype(wide)


def _unseen(
    ensemble: keras.Model, data: tuple[Data, Nested, Nested], batch_size: int, steps: int | None
) -> Iterator[tuple[Sequence[keras.Model], Nested]]:
    """Batches, each with the model that is to predict it in each member's place.

    For a training example, that is the member of the same set that has left it out.
    """
    members, folds, data = list(ensemble.members), ensemble._folds, _as_dataset(data, batch_size)
    ensemble._columns.check_packed(data)
    if folds is None or folds.of_example is None:
        yield from ((members, batch) for batch in _batches(data, batch_size, steps))
        return
    parts = list(folds.parts(members))
    stand_ins = [[m for m in unseen_by for _ in range(folds.count)] for _, unseen_by in parts]
    if isinstance(data, Batches) and folds.is_for(data.arrays[0]):
        for own, (rows, _) in zip(stand_ins, parts, strict=True):
            for start in range(0, len(rows), batch_size):
                yield own, take(data.arrays, rows[start : start + batch_size])
        return
    find, recognized, size = folds.finder(), 0, 0
    for batch in _batches(data, batch_size, steps):
        batch = tuple(in_place(part) for part in _parts_of(batch))
        found = find(row_checksums(batch[0]))
        recognized, size = recognized + (found >= 0).sum(), size + len(found)
        for fold in np.unique(found):
            yield (
                stand_ins[fold] if fold >= 0 else members,
                take(batch, np.flatnonzero(found == fold)),
            )
    folds.check_recognized(recognized, size)


def _parts_of(batch: Nested) -> tuple[Nested, ...]:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    _check_targets(y)
    return (x, y) if weights is None else (x, y, weights)


def _as_dataset(data: tuple[Data, Nested, Nested], batch_size: int) -> Data:
    x, y, weights = data
    if isinstance(x, tuple) and y is None and weights is None:  # As `validation_data` is given.
        x, y, weights = keras.utils.unpack_x_y_sample_weight(x)
    if not isinstance(x, Batches) and is_arrays(x):
        _check_targets(y)
        x = Batches((x, y) if weights is None else (x, y, weights), batch_size, 0, False)
    else:
        for name, given in ("y", y), ("sample_weight", weights):
            if given is not None:
                _checks.refuse(name, "None when `x` is a dataset, which must hold it", given)
    return x


def _batches(data: Data, batch_size: int, steps: int | None) -> Iterator[Nested]:
    if not isinstance(data, Batches):
        dataset = batch_norm.check_data("x", data) if steps is None else data
        yield from itertools.islice(dataset, steps)
        return
    rows = np.arange(data.size)[: steps and steps * batch_size]
    for start in range(0, len(rows), batch_size):
        yield take(data.arrays, rows[start : start + batch_size])


def _check_targets(y: Nested) -> None:
    if y is None:
        _checks.refuse("y", "the targets, unless `x` is a dataset that holds them", y)


def _chunk(members: Sequence[keras.Model], batch: Nested) -> Chunk:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    _check_targets(y)
    x, y, weights = (a if a is None else to_arrays(a) for a in (x, y, weights))
    x = take(x, np.arange(len(keras.tree.flatten(x)[0])))  # Text becomes tensors again.
    outputs, before, masks = {}, {}, None
    for member in members:
        if id(member) not in outputs:
            output, own = logits.call(member, tensors(x), training=False)
            before[id(member)] = [z if z is None else to_arrays(z) for z in own]
            masks = masks or [models.mask_of(head) for head in keras.tree.flatten(output)]
            wide = keras.tree.map_structure(lambda h: keras.ops.cast(h, "float32"), output)
            outputs[id(member)] = to_arrays(wide)
    masks = [mask if mask is None else to_arrays(mask) for mask in masks or ()]
    each, each_before = ([known[id(member)] for member in members] for known in (outputs, before))
    return Chunk(each, masks, y, weights, each_before)


def _leaves(chunk: Chunk) -> list[np.ndarray | None]:
    return keras.tree.flatten(tuple(chunk))


def _shapes(chunk: Chunk) -> list[tuple[int, ...] | None]:
    return [None if array is None else array.shape[1:] for array in _leaves(chunk)]


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    same = zip(*map(_leaves, chunks), strict=True)
    arrays = [None if parts[0] is None else np.concatenate(parts) for parts in same]
    return Chunk(*keras.tree.pack_sequence_as(tuple(chunks[0]), arrays))
