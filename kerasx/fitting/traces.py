"""Has `fit` trace anew if a setting of an optimizer has changed. Keras would keep the old one."""

import contextlib
import weakref
from collections.abc import Iterator

import keras

from kerasx import _optimizers
from kerasx._keras.optimizers import schedule_of

_traced = weakref.WeakKeyDictionary[keras.Model, list[object]]()


@contextlib.contextmanager
def kept_current(model: keras.Model, uses_kerasx: bool) -> Iterator[None]:
    """A context around `fit`. It leaves alone a model that has never met kerasx."""
    if model in _traced and _traced[model] != _settings(model):
        model.train_function = None
    try:
        yield
    finally:
        if uses_kerasx or model in _traced:
            _traced[model] = _settings(model)


def _settings(model: keras.Model) -> list[object]:
    found: list[object] = []
    for part in _optimizers.all_optimizers(model):
        source, own = schedule_of(part), vars(part).items()
        found.append(None if isinstance(source, keras.Variable) else id(source))
        found.append({n: x for n, x in own if n[0] != "_" and isinstance(x, int | float | None)})
    return found
