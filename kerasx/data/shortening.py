"""Leaves the first rows out of a batch, which a run with smaller batches has trained on."""

from typing import Any

import keras
import numpy as np

from kerasx._util._types import Nested
from kerasx.backends import backend
from kerasx.runs.encoding import seal, unseal


def without_rows(model: keras.Model, batch: Nested, rows: int) -> Nested:
    """None if no row is left. A sparse batch stays whole. All workers must call it."""
    parts = backend.local_parts(model, batch)
    leaves = [x for x in keras.tree.flatten(batch if parts is None else parts) if x is not None]
    if not all(map(_is_dense, leaves)):
        return batch
    whole = batch if parts is None else _joined(model, parts)
    if next(x for x in keras.tree.flatten(whole) if x is not None).shape[0] <= rows:
        return None
    return keras.tree.map_structure(lambda x: None if x is None else x[rows:], whole)


def _joined(model: keras.Model, parts: Any) -> Nested:
    """The global batch. Workers take its parts in turn."""
    workers = backend.workers(model)
    each = [[keras.tree.flatten(part) for part in parts]]
    if workers.count > 1:
        each = list(map(unseal, workers.bytes_of(seal(each[0]))))
    in_order = [part for turn in zip(*each, strict=True) for part in turn]
    leaves = [
        None if same[0] is None else keras.ops.convert_to_tensor(np.concatenate(same))
        for same in zip(*in_order, strict=True)
    ]
    return keras.tree.pack_sequence_as(parts[0], leaves)


def _is_dense(array: Any) -> bool:
    is_dense = hasattr(array, "__array__") and not getattr(array, "is_sparse", False)
    return is_dense and len(array.shape) > 0 and not hasattr(array, "row_splits")
