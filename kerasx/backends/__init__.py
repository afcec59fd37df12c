"""One adapter for each Keras backend. `backend` is the one in use; the others stay unimported."""

import importlib

import keras

from kerasx.backends.base import Backend

backend: Backend = (
    importlib.import_module(f"{__name__}.{keras.backend.backend()}.ops").Adapter()
    if keras.backend.backend() in ("tensorflow", "jax", "torch")
    else Backend()
)
