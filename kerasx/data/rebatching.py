"""Finds a saved position in data that has another batch size now."""

from typing import Any, NamedTuple

import keras
import numpy as np

from kerasx._util._types import Nested, State
from kerasx.backends import backend
from kerasx.data import sources
from kerasx.data.feed import Feed
from kerasx.runs.encoding import seal, unseal


class Place(NamedTuple):
    """A position, in batches of the present size.

    Attributes:
        skipped: The batches to skip since the source last restarted.
        rows: The examples to skip after those.
        in_pass: The batches of the current pass that are done.
        in_epoch: Those of the current epoch.
    """

    skipped: int
    rows: int
    in_pass: int
    in_epoch: int


def steps_per_epoch(feed: Feed, source: sources.Source) -> int | None:
    return feed.pass_length if isinstance(source, sources.Stream) else feed.epoch_length


def place(feed: Feed, source: sources.Source, saved: State, batches: int) -> Place:
    """Where `saved` is, the position of a checkpoint from after `batches` of its epoch."""
    done, before, now = batches - saved["lead"], saved["batch_size"], source.batch_size(feed)
    length, steps = saved["pass_length"], steps_per_epoch(feed, source)
    is_resized, count, rows = bool(before and now and before != now), saved["count"] + done, 0
    if steps and saved["steps"] and is_resized:
        done = done * steps // saved["steps"]  # Such as for `steps_per_epoch=size // batch_size`.
    if isinstance(source, sources.Stream):
        return Place(done, 0, done, done)
    if is_resized and saved["examples"] is not None:  # Its batches may be of any size.
        return Place(0, saved["examples"], 0, done)
    # The count runs on through the passes of data that does not restart.
    passes, count = divmod(count, length) if length and feed.pass_length else (0, count)
    if before and now:
        count, rows = divmod(count * before + saved["rows"], now)
    elif length and feed.pass_length:  # As far into the pass as before, or a little less.
        count = count * feed.pass_length // length
    in_pass = count or (feed.pass_length or 0) * bool(passes and done)
    has_own_pass = not steps and (source.restarts or feed.pass_length)
    count += passes * (feed.pass_length or 0)
    return Place(count, rows, in_pass, in_pass if has_own_pass else done)


def without_rows(model: keras.Model, batch: Nested, rows: int) -> tuple[Nested, int]:
    """The rest of a batch, or None, and how many of `rows` lie beyond it.

    A sparse batch stays whole. All workers must call it.
    """
    parts = backend.local_parts(model, batch)
    leaves = [x for x in keras.tree.flatten(batch if parts is None else parts) if x is not None]
    if not all(map(_is_dense, leaves)):
        return batch, 0
    whole = batch if parts is None else _joined(model, parts)
    if (size := next(x for x in keras.tree.flatten(whole) if x is not None).shape[0]) <= rows:
        return None, rows - size
    return keras.tree.map_structure(lambda x: None if x is None else x[rows:], whole), 0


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
