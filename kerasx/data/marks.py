"""The state of another library's iterator as text, with its tuples, bytes and tensors."""

import base64
import json
from typing import Any

import numpy as np


def as_text(state: Any) -> str | None:
    """A library's state as text, or None if it holds what only a pickle could."""

    def tagged(value: Any) -> Any:
        if isinstance(value, dict):
            return ["dict", [tagged(list(item)) for item in value.items()]]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", list(map(tagged, value))]
        if isinstance(value, bytes):
            return ["bytes", base64.b64encode(value).decode()]
        if hasattr(value, "dtype"):
            kind = "tensor" if type(value).__module__.startswith("torch") else "array"
            return [kind, [np.asarray(value).tolist(), np.asarray(value).dtype.name]]
        return value

    try:
        return None if state is None else json.dumps(tagged(state))
    except TypeError:
        return None


def from_text(text: str) -> Any:
    def untagged(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, content = value
        if kind == "bytes":
            return base64.b64decode(content)
        if kind in ("array", "tensor"):
            array = np.array(*content)
            return array[()] if kind == "array" else _torch_tensor(array)
        return {"dict": dict, "list": list, "tuple": tuple}[kind](map(untagged, content))

    return untagged(json.loads(text))


def _torch_tensor(array: np.ndarray) -> Any:
    import torch  # The state of a DataLoader, which any backend can read.

    return torch.from_numpy(array)
