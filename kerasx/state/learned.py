"""What layers have learned by `adapt`. Keras keeps it outside the weights, and in its traces."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from keras.layers import Discretization, IntegerLookup, Normalization, StringLookup

from kerasx._keras import functions, models
from kerasx._keras.models import own_weights
from kerasx._util import _variables, _walk
from kerasx._util._types import Nested, State


def get(model: keras.Layer) -> State:
    """The learned tables by layer index, without what a layer derives from its weights."""
    found = {place: _tables(layer) for place, layer in _adaptable(model).items()}
    return {place: state for place, state in found.items() if state}


def put(model: keras.Layer, state: State) -> None:
    for place, layer in _adaptable(model).items():
        if place in state and not is_same(_tables(layer), state[place]):
            _set_tables(layer, state[place])
            _forget_traces(model)


@contextlib.contextmanager
def following_weights(model: keras.Layer) -> Iterator[None]:
    """A context in which to assign weights. Layers then derive from them what loading would."""
    layers = list(_adaptable(model).values())
    before = [_variables.checksum(own_weights(layer)) for layer in layers]
    yield
    for layer, checksum in zip(layers, before, strict=True):
        if _variables.checksum(own_weights(layer)) != checksum:
            layer.load_own_variables(_store(layer))
            _forget_traces(model)


def is_same(a: Nested, b: Nested) -> bool:
    a, b = (dict(keras.tree.flatten_with_path(state)) for state in (a, b))
    return a.keys() == b.keys() and all(np.array_equal(a[path], b[path]) for path in a)


def _adaptable(model: keras.Layer) -> dict[str, keras.Layer]:
    layers = enumerate(models.all_layers(model))
    return {f"layer {index}": layer for index, layer in layers if hasattr(layer, "adapt")}


def _tables(layer: keras.Layer) -> State:
    if isinstance(layer, Discretization):
        bounds = layer.bin_boundaries
        return {} if bounds is None else {"boundaries": np.array(bounds, "float64")}
    if isinstance(layer, StringLookup | IntegerLookup):
        adapted = layer.input_vocabulary is None and layer.lookup_table.size()
        return _vocabulary(layer) | _store(layer) if adapted else {}
    if isinstance(layer, Normalization) or not _walk.is_users(layer) or not layer.built:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        getattr(layer, "save_assets", str)(folder)
        files = [path for path in Path(folder).iterdir() if path.is_file()]
        return {"store": _store(layer), "assets": {f.name: np.fromfile(f, "uint8") for f in files}}


def _vocabulary(layer: keras.Layer) -> State:
    """The vocabulary, read from the table: `get_vocabulary` cannot give tokens of any bytes."""
    tokens, indices = (x.numpy() for x in layer.lookup_table.export()[:: -1 if layer.invert else 1])
    tokens = tokens[np.argsort(indices)]
    if not tokens.dtype.hasobject:
        return {"vocabulary": tokens}
    ends = np.cumsum([len(token) for token in tokens])
    return {"vocabulary": np.frombuffer(b"".join(tokens), "uint8"), "ends": ends}


def _set_tables(layer: keras.Layer, state: State) -> None:
    if "boundaries" in state:
        layer.bin_boundaries = state["boundaries"].tolist()
    elif "vocabulary" in state:
        tokens, weights = state["vocabulary"], state.get("idf_weights")
        if "ends" in state:
            tokens = np.array([t.tobytes() for t in np.split(tokens, state["ends"][:-1])], object)
        layer.set_vocabulary(tokens, None if weights is None else np.ones(len(tokens)))
        layer.load_own_variables(state)
    else:
        layer.load_own_variables(state["store"])
        with tempfile.TemporaryDirectory() as folder:
            for name, content in state["assets"].items():
                content.tofile(Path(folder, Path(name).name))
            getattr(layer, "load_assets", str)(folder)


def _store(layer: keras.Layer) -> State:
    store: State = {}
    layer.save_own_variables(store)
    return {
        key: np.array(_variables.to_numpy(v) if isinstance(v, keras.Variable) else v)
        for key, v in store.items()
    }


def _forget_traces(model: keras.Layer) -> None:
    for part in models.all_layers(model):
        if isinstance(part, keras.Model):
            functions.forget(part)
