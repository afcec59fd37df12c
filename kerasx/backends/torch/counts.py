"""Remembers the values of counters on the host, so that a step need not wait for the device.

torch counts the changes to each tensor. A remembered value holds only until the next change, so
loading, rewinding or assigning to a counter makes the next step read it again.
"""

from typing import Any

import keras
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from kerasx._keras import changes

# For each tensor, its number of changes and its value then.
_known = WeakTensorKeyDictionary()


def read(counter: keras.Variable) -> Any:
    """The counter's value as a Python number, or as a tensor while torch is compiling."""
    if torch.compiler.is_compiling():
        return counter.value.detach().clone()
    if (count := remembered(counter)) is None:
        count = counter.value.item()
        if changes.are_counted(counter):
            _known[counter.value] = [changes.count(counter.value), count]
    return count


def remembered(counter: keras.Variable) -> Any:
    """The counter's value, or None if only the device has it."""
    if torch.compiler.is_compiling():
        return None
    version, count = _known.get(tensor := counter.value, (None, None))
    return count if version == changes.count(tensor) else None


def note(counter: keras.Variable, count: float) -> None:
    """Records the new value of a counter that `read` has remembered before."""
    if (entry := _known.get(tensor := counter.value)) is not None:
        entry[:] = changes.count(tensor), count


def forget() -> None:
    """Call this after changing counters through `Tensor.data`, which torch does not count."""
    _known.clear()
