"""One adapter for each Keras backend. `backend` is the one in use; the others stay unimported.

The tests use no GPU or TPU, so NCCL and the set-up of the "tpu" strategy have never been run. In
place of a TPU, they check that a step compiles to one XLA program with static shapes and no host
call, and that replicas sum only types that a TPU can. They also train on a device in another
process. In place of a GPU, tests on torch refuse to convert a tensor to NumPy before `cpu()`, count
the operations that would wait for the device, and check which device a worker asks for.
"""

import importlib

import keras

from kerasx.backends.base import Backend

backend: Backend = (
    importlib.import_module(f"{__name__}.{keras.backend.backend()}.ops").Adapter()
    if keras.backend.backend() in ("tensorflow", "jax", "torch")
    else Backend()
)
