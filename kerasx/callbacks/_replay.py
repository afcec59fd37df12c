"""Runs one batch again and again from the same state, eagerly and with probes.

`Diagnose` uses it once `_watch.py` has found that a call broke something. `_probes.py` notes where
NaN appears, and `_causes.py` tests each place by a replay without it. Each backend's `replaying.py`
has the copies and the eager mode. During a replay `keras.Loss.__call__` is wrapped, and so are
TensorFlow's stateless random functions if the step uses XLA.
"""

import itertools
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np

from kerasx._util import _variables
from kerasx._util._types import Function, Nested
from kerasx.backends import backend
from kerasx.backends.base import WHOLE
from kerasx.backends.cluster import reads_global_batches
from kerasx.backends.portion import Portion
from kerasx.callbacks._probes import Probes
from kerasx.callbacks._trace import Trace, bad_rows
from kerasx.callbacks._watch import Watch, gathered
from kerasx.loop.run import Run

_PARTS = ("x", "y", "sample_weight")


class Replay:
    """The step that the run is about to make on `batch`. Each call changes the run's state.

    All workers must make it and call it together.

    Attributes:
        batch: As NumPy arrays, with the rows of all replicas.
        inputs: Those of its arrays that hold NaN or infinity, by their index among its leaves.
        has_applied: False once the step has run, and has applied no Keras optimizer.
    """

    has_applied = True

    def __init__(self, run: Run, watch: Watch, train: Function, batch: Nested) -> None:
        self.model, self._watch, self._train = run.model, watch, train
        self._steps, self._workers = run.feed.unit, run.workers
        self._parts = list(map(_with_rows, backend.replays.parts(run.model, batch)))
        whole, self._rows = _global_batch(run, self._parts)
        self._size = _size(whole)
        self._leaves = keras.tree.flatten_with_path(whole)
        self.batch = _as_given(whole)
        self.inputs = {i: x for i, (_, x) in enumerate(self._leaves) if _is_bad(x)}
        self.model.reset_metrics()  # The mean of a loss may be NaN since an earlier batch.
        self._start = watch.snapshot()

    def name_of(self, index: int) -> str:
        """What the user calls one of `inputs`, such as `x['age']`."""
        path = self._leaves[index][0]
        has_parts = bool(path) and path[0] in range(len(_PARTS))
        first, rest = (_PARTS[path[0]], path[1:]) if has_parts else ("x", path)
        return first + "".join(f"[{key!r}]" for key in rest)

    def rows_of(self, index: int) -> set[int]:
        array = self.inputs[index]
        has_rows = array.ndim and len(array) == self._size
        return set(bad_rows(array)) if has_rows else set()

    def __call__(
        self, kept: Mapping[int, Collection[int] | None] | None = None, **how: Any
    ) -> Trace:
        """Runs the step, with the arguments `how` for `Probes`.

        If `kept` is given, the batch keeps NaN and infinity only in those `inputs`: in the rows
        that are listed for each, or with None in all.
        """
        kept = dict.fromkeys(self.inputs) if kept is None else kept
        self._watch.restore(self._start)
        parts = [self._keeping(kept, *pair) for pair in zip(self._parts, self._rows, strict=True)]
        portion: Portion = backend.portion(
            iter([backend.replays.joined(self.model, parts)]), 1, self._steps
        )
        portion.read()
        rows = [backend.replays.rows_in_step(read, self._size) for read in self._rows]
        probes = Probes(self.model, rows, bool(kept), **how)
        with (
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            backend.replays.eagerly(self.model),
            probes.installed(),
        ):
            logs = self._train(portion)
        symptoms = self._watch.symptoms(self._start, logs)
        self.has_applied = probes.trace.has_applied
        probes.trace.losses = symptoms.losses
        probes.trace.broken = [variable.path for variable in symptoms.broken]
        if self._workers.count > 1:
            probes.trace.join(gathered(self._workers, probes.trace.as_lists()))
        return probes.trace

    def _keeping(self, kept: Mapping[int, Any], part: Nested, rows: range) -> Nested:
        leaves = keras.tree.flatten(part)
        for index in self.inputs:
            if index in kept and kept[index] is None:
                continue
            array = _as_numpy(leaves[index])
            clean = np.where(np.isfinite(array), array, np.ones_like(array))
            for row in set(kept.get(index, ())) & set(rows):
                clean[row - rows.start] = array[row - rows.start]
            leaves[index] = keras.ops.convert_to_tensor(clean, leaves[index].dtype)
        return keras.tree.pack_sequence_as(part, leaves)


def _global_batch(run: Run, parts: list[Nested]) -> tuple[Nested, list[range]]:
    """The rows of all replicas as NumPy arrays, and the positions of those in each of `parts`."""
    own = [list(map(_as_numpy, keras.tree.flatten(part))) for part in parts]
    each, index = [own], 0
    if run.workers.count > 1 and not reads_global_batches.get():
        sent = keras.tree.map_structure(lambda x: x.astype(bytes) if _is_text(x) else x, own)
        each, index = gathered(run.workers, sent), run.workers.index
    # TensorFlow's workers take the parts of a batch in turn.
    ordered = [part for turn in zip(*each, strict=True) for part in turn]
    ends = [0, *itertools.accumulate(map(_size, ordered))]
    rows = list(itertools.starmap(range, itertools.pairwise(ends)))
    leaves = itertools.starmap(_joined, zip(*ordered, strict=True))
    return keras.tree.pack_sequence_as(parts[0], list(leaves)), rows[index :: len(each)]


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.hasobject


def _with_rows(batch: Nested) -> Nested:
    """A batch with its rows, where it has only their numbers and the `WHOLE` arrays."""
    x, *rest = batch if isinstance(batch, tuple) else (None,)
    if not (isinstance(x, dict) and WHOLE in x):
        return batch

    def take(numbers: Nested, *others: Nested) -> Nested:
        return keras.tree.map_structure(lambda a: keras.ops.take(a, numbers, 0), x[WHOLE]), *others

    return {key: take(*own) for key, own in x.items() if key != WHOLE}, *rest


def _as_numpy(leaf: Any) -> Any:
    is_array = keras.ops.is_tensor(leaf) or isinstance(leaf, np.ndarray)
    return np.array(_variables.to_numpy(leaf)) if is_array else leaf


def _size(batch: Nested) -> int:
    return next((len(x) for x in keras.tree.flatten(batch) if np.ndim(x)), 0)


def _joined(*same: Any) -> Any:
    return np.concatenate(same) if len(same) > 1 and np.ndim(same[0]) else same[0]


def _is_bad(leaf: Any) -> bool:
    is_float = isinstance(leaf, np.ndarray) and "float" in leaf.dtype.name
    return is_float and not np.isfinite(leaf).all()


def _as_given(batch: Nested) -> Nested:
    """`(x,)`, `(x, y)` or `(x, y, sample_weight)`, however a backend has packed them."""
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    while len(parts) > 1 and parts[-1] is None:
        parts.pop()
    return tuple(parts)
