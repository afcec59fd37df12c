"""What a running `fit` knows and does not tell its callbacks or its data.

Keras hands a callback neither the other callbacks nor `fit`'s arguments, and never tells a
`PyDataset` the epoch. They are read from the frames of the calls in progress.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras

from kerasx._patching import patched

_LOOPS = ("fit", "evaluate", "predict")


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _in_keras(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("keras.")


class Loop:
    """A call of Keras's own `fit`, `evaluate` or `predict`."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self.name = frame.f_code.co_name

    @classmethod
    def innermost(cls) -> "Loop | None":
        """The loop that the caller is running in, if any."""
        for frame in _frames(sys._getframe()):
            if frame.f_code.co_name in _LOOPS and _in_keras(frame):
                return cls(frame)
        return None

    def __getitem__(self, name: str) -> Any:
        """One of the call's arguments."""
        return self._frame.f_locals[name]

    @property
    def running(self) -> bool:
        stacks = sys._current_frames().values()
        return any(frame is self._frame for top in stacks for frame in _frames(top))

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0."""
        return self._frame.f_locals.get("epoch", 0)

    @property
    def iterator(self) -> Any:
        return self["epoch_iterator"]

    def validates(self, epoch: int) -> bool:
        """Whether `validation_freq` includes `epoch`."""
        return self["self"]._should_eval(epoch, self["validation_freq"])

    def validate(self, model: keras.Model) -> dict[str, Any]:
        """Evaluates `model` on this fit's validation data."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self["validation_data"])
        return model.evaluate(
            x,
            y,
            sample_weight=sample_weight,
            batch_size=self["validation_batch_size"] or self["batch_size"],
            steps=self["validation_steps"],
            verbose=0,
            return_dict=True,
        )

    def starting_at(self, epoch: int) -> Any:
        """A context in which `fit`, once `on_train_begin` is over, skips to `epoch`."""
        return patched(self["self"], _initial_epoch=epoch)

    @property
    def shuffles(self) -> int:
        """The counter that seeds Keras's own shuffling of arrays and `PyDataset`s."""
        return getattr(self.iterator.data_adapter, "_epoch", 0)

    @shuffles.setter
    def shuffles(self, count: int) -> None:
        self.iterator.data_adapter._epoch = count

    def read_in_order(self, dataset: keras.utils.PyDataset) -> None:
        """Has this epoch read `dataset` from its first batch on, with no shuffling by Keras."""
        if self._reads(dataset):
            self.iterator.data_adapter.shuffle = False
            self.iterator._current_iterator = None

    def read_through(
        self, dataset: keras.utils.PyDataset, source: keras.utils.PyDataset, convert: Any
    ) -> None:
        """On TensorFlow, reads `convert(source as a tf.data.Dataset)` in place of `dataset`."""
        iterator = self.iterator
        adapter = iterator.data_adapter
        if self._reads(dataset) and hasattr(iterator, "_distributed_dataset"):
            if vars(iterator).setdefault("kerasx_source", source) is not source:
                return  # An earlier epoch has done it.
            made = convert(type(adapter)(source, adapter.class_weight).get_tf_dataset())
            strategy = iterator._distribute_strategy
            iterator._distributed_dataset = strategy.experimental_distribute_dataset(made)

    def _reads(self, dataset: keras.utils.PyDataset) -> bool:
        return getattr(self.iterator.data_adapter, "py_dataset", None) is dataset


def list_being_set_up() -> keras.callbacks.CallbackList | None:
    """The outermost `CallbackList` whose `set_model` led to the caller."""
    found = None
    for frame in _frames(sys._getframe()):
        if frame.f_code.co_name in _LOOPS and _in_keras(frame):
            break
        if frame.f_code.co_name == "set_model":
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.callbacks.CallbackList):
                found = owner
    return found


def keeping_logged_rate(tensorboard: keras.callbacks.TensorBoard) -> Any:
    """A context in which TensorBoard writes the rate in the logs, not the optimizer's base."""
    return patched(tensorboard, _collect_learning_rate=lambda logs: logs)


def batch_spec(iterator: Any = None, batch: Any = None) -> Any:
    """`batch`, or the first batch of an epoch iterator, as symbolic tensors."""
    if batch is None and hasattr(iterator, "_distributed_dataset"):
        batch = iterator._distributed_dataset.element_spec
    elif batch is None:
        batch = next(iter(iterator.data_adapter.get_numpy_iterator()))

    def symbolic(leaf: Any) -> Any:
        leaf = getattr(leaf, "_value_specs", [leaf])[0]  # The first replica's share.
        leaf = getattr(leaf, "_element_spec", leaf)  # An optional input.
        if not hasattr(leaf, "dtype"):
            return None
        return keras.KerasTensor(tuple(leaf.shape), keras.backend.standardize_dtype(leaf.dtype))

    return keras.tree.map_structure(symbolic, batch)
